//! A request as the cache sees it: its key, who made it, and how old a reply it takes.

use std::sync::Arc;

use http::Method;
use xxhash_rust::xxh3::xxh3_128;

use super::directives::Directives;
use super::entry::Entry;
use super::freshness::{Identity, seconds};
use super::key::{Key, Url};
use super::store::Store;
use crate::config::{Caching, Frontend, Route};
use crate::message::{Name, Request};
use crate::policy::Decision;
use crate::time::Time;

/// The store, and each route's use of it.
#[derive(Clone)]
pub struct FrontendCache {
    pub store: Arc<Store>,
    /// By route index.
    routes: Arc<[Option<(Caching, RouteId)>]>,
}

/// What stands for a frontend and a route in a key.
type RouteId = [u8; 16];

impl FrontendCache {
    /// `None` if no part of the frontend caches.
    pub fn new(frontend: &Frontend, store: &Arc<Store>) -> Option<FrontendCache> {
        let plan = |route: Option<&Route>| {
            let settings = frontend.caching(route)?;
            // Not by name: that is a position by default, which a reload can give to another route.
            let text = format!("{:?}", (&frontend.name, route.map(|it| &it.conditions)));
            Some((*settings, xxh3_128(text.as_bytes()).to_le_bytes()))
        };
        frontend.caches().then(|| FrontendCache {
            store: store.clone(),
            routes: frontend.all_routes().map(plan).collect(),
        })
    }
}

/// Why a request passes the cache by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bypass {
    /// Its route does not cache.
    Off,
    Method,
    /// It has a body, asks for an upgrade, or the like.
    Request,
    /// It has to see the client's own write.
    AfterWrite,
}

/// What a stored reply is good for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reuse {
    Fresh,
    /// Stale, but it may be used while a new one is fetched.
    WhileRevalidating,
    Stale,
    /// Fresh, but not as fresh as the request asks.
    Declined,
}

pub struct Lookup<'a> {
    pub settings: &'a Caching,
    pub directives: Directives,
    pub has_range: bool,
    /// It has a range or a condition, which a stored reply has to be tried against.
    pub is_conditional: bool,
    pub(super) identity: Identity,
    /// After [`Store::find`], with the lines of any variant.
    pub(super) key: Key,
    /// The key's length without those.
    pub(super) base: usize,
    /// When the request arrived.
    opened: Time,
}

impl<'a> Lookup<'a> {
    /// For a request that has passed its steps, and would go to `pool`. `is_known` says that its
    /// connection tells who the client is.
    #[inline]
    pub fn new(
        cache: &'a FrontendCache,
        (request, decision): (&Request, &Decision),
        pool: &str,
        is_known: bool,
        opened: Time,
    ) -> Result<Lookup<'a>, Bypass> {
        let (settings, route) = cache.routes[decision.route].as_ref().ok_or(Bypass::Off)?;
        if !matches!(request.method, Method::GET | Method::HEAD) {
            return Err(Bypass::Method);
        } else if !request.body.is_empty() || request.upgrade {
            return Err(Bypass::Request);
        } else if decision.follows_write {
            return Err(Bypass::AfterWrite);
        }
        let (url, fields) = (Url::of(request, decision), &request.fields);
        let mut lookup = Lookup {
            settings,
            directives: Directives::default(),
            has_range: false,
            is_conditional: false,
            identity: Identity {
                cookie: fields.get(Name::Cookie).is_some(),
                credentials: is_known
                    || decision.authenticated
                    || fields.get(Name::Authorization).is_some(),
            },
            key: Key::of(url),
            base: 0,
            opened,
        };
        let rewritten = Some(request.target()).filter(|sent| *sent != url.target);
        let scheme = if decision.secure { b"s" } else { b"p" };
        (lookup.key).line([route, scheme, pool.as_bytes()]);
        (lookup.key).line([b"@", url.authority, b" ", rewritten.unwrap_or_default()]);
        for (name, value) in fields.iter() {
            lookup.read(name, value)?;
        }
        for (name, value) in decision.backend_inputs.iter().flat_map(|it| it.iter()) {
            lookup.key.line([b"+", name, b":", value]);
        }
        lookup.key.line([]);
        lookup.base = lookup.key.len();
        Ok(lookup)
    }

    #[inline]
    fn read(&mut self, name: &[u8], value: &[u8]) -> Result<(), Bypass> {
        let is = |other: &str| name.eq_ignore_ascii_case(other.as_bytes());
        match name.first().map(u8::to_ascii_lowercase) {
            Some(b'c') if is("cache-control") => self.directives.add(value),
            Some(b'r') if is("range") => (self.has_range, self.is_conditional) = (true, true),
            Some(b'i') if is("if-none-match") || is("if-modified-since") => {
                self.is_conditional = true;
            }
            // These are for the origin alone (RFC 9111, 4.3.2).
            Some(b'i') if is("if-match") || is("if-unmodified-since") => {
                return Err(Bypass::Request);
            }
            Some(b'f') if is("forwarded") => {
                let pairs = value.split(|byte| b",;".contains(byte));
                for pair in pairs.map(<[u8]>::trim_ascii) {
                    if !starts_with(pair, "for=") && !starts_with(pair, "by=") {
                        self.key.line([b";", pair]);
                    }
                }
            }
            // The scheme, the host, and any port or prefix that a trusted proxy has added.
            Some(b'x') if starts_with(name, "x-forwarded-") && !is("x-forwarded-for") => {
                self.key.line([&name["x-forwarded".len()..], b":", value]);
            }
            // The reply to another method would be stored for everybody's `GET`.
            Some(b'x')
                if is("x-http-method-override")
                    || is("x-http-method")
                    || is("x-method-override") =>
            {
                return Err(Bypass::Request);
            }
            _ => {}
        }
        Ok(())
    }

    /// `None` if the entry is not for this client.
    #[inline]
    pub fn reuse(&self, entry: &Entry, now: Time) -> Option<Reuse> {
        let (freshness, asked) = (&entry.freshness, &self.directives);
        if !freshness.is_shared_with(self.identity, self.settings) {
            return None;
        }
        let (age, lifetime) = (freshness.age(now), freshness.lifetime(self.settings));
        // What has come since the request did is as new as any that it could get.
        let declined = freshness.received < self.opened
            && (asked.no_cache
                || asked.max_age.is_some_and(|most| age >= seconds(most))
                || (asked.min_fresh).is_some_and(|least| age + seconds(least) > lifetime));
        Some(match (age < lifetime, declined) {
            (true, false) => Reuse::Fresh,
            (true, true) => Reuse::Declined,
            (false, false) if freshness.needs_no_wait(self.settings, now) => {
                Reuse::WhileRevalidating
            }
            (false, _) => Reuse::Stale,
        })
    }

    /// Whether the URL is known to have variants.
    pub fn varies(&self) -> bool {
        self.key.len() > self.base
    }
}

impl<'r> Url<'r> {
    /// As the client sent it.
    pub fn of(request: &'r Request, decision: &Decision) -> Url<'r> {
        Url {
            authority: decision.authority(request),
            target: decision.target(request),
        }
    }
}

fn starts_with(text: &[u8], prefix: &str) -> bool {
    (text.get(..prefix.len())).is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}
