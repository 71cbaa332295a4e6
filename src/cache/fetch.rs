//! Who asks the backend after a miss, who waits for that, and what is kept of the reply.
//!
//! Those who wait are told only that the fetch is over, and look again. So each is given a reply by
//! the same rules as any later request.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::StatusCode;
use tokio::sync::watch;

use super::body::{Body, footprint};
use super::entry::Entry;
use super::fill::Fill;
use super::freshness::{Freshness, Identity, Timing};
use super::key::{self, Key};
use super::lookup::Lookup;
use super::store::{Record, Slots, Store};
use crate::config::Caching;
use crate::failure::{Failure, Reason, Side};
use crate::message::{self, Fields, Response};
use crate::time::Time;

/// How long requests go separately after a reply that they could not have shared.
const SEPARATE_FOR: Duration = Duration::from_secs(60);

/// Says that requests of one key and one [`Identity`] are not to wait for each other. So a reply that
/// is private to a client with a login does not stop the others from sharing theirs.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Separate {
    /// Tells it from one that was made after a purge.
    since: Time,
    until: Time,
    /// A body of unknown length has outgrown the store, and the next would too.
    oversize: bool,
}

/// How a fetch ended, for those who waited.
#[derive(Clone, Debug, Default)]
pub enum Outcome {
    /// The store knows all that there is to know.
    #[default]
    LookAgain,
    /// The backend answered with this error, and a stale reply stays.
    Error(StatusCode),
    /// Any request would have failed so.
    Failed(Failure),
    /// The cause may lie in that one request, or in who made it.
    FailedAlone(Failure),
}

/// Those who wait for one fetch. Mostly there are none, so the first makes the channel.
#[derive(Clone, Default)]
pub struct Followers(Arc<OnceLock<watch::Sender<Outcome>>>);

impl Followers {
    pub fn count(&self) -> usize {
        self.0.get().map_or(0, watch::Sender::receiver_count)
    }

    fn join(&self) -> watch::Receiver<Outcome> {
        self.0.get_or_init(watch::Sender::default).subscribe()
    }
}

pub enum Turn {
    /// Ask a backend.
    Fetch(Box<Fetch>),
    /// Wait until this changes.
    Follow(watch::Receiver<Outcome>),
    /// Something has been stored since the lookup.
    LookAgain,
    /// There is no fetch to follow, and this request may not make one.
    Pass,
}

/// The right to store the reply to one request. A purge takes it away.
pub struct Fetch {
    store: Arc<Store>,
    settings: Caching,
    identity: Identity,
    key: Key,
    base: usize,
    claim: Claim,
    outcome: Outcome,
    /// The store no longer lists it.
    is_settled: bool,
}

enum Claim {
    Leads(Followers),
    Separate(Separate),
}

fn separate_key(key: &[u8], identity: Identity) -> Vec<u8> {
    let class = u8::from(identity.cookie) + 2 * u8::from(identity.credentials);
    [key, &[class]].concat()
}

/// `None` unless the reply may be stored, and could be of use.
fn storable(
    head: &Response,
    timing: Timing,
    identity: Identity,
    settings: &Caching,
) -> Option<Freshness> {
    let freshness = Freshness::of(head, timing)?;
    let has = |name: &[u8]| head.fields.named(name).next().is_some();
    let is_useful = freshness.needs_no_wait(settings, timing.received)
        || freshness.covers_error(settings, timing.received)
        || has(b"etag")
        || has(b"last-modified");
    (is_useful && freshness.is_shared_with(identity, settings)).then_some(freshness)
}

impl Slots {
    fn separate(&self, key: &[u8]) -> Option<Separate> {
        match self.get(key)? {
            Record::Separate(separate) => Some(*separate),
            _ => None,
        }
    }

    fn keep_separate(&mut self, key: Vec<u8>, oversize: bool, now: Time) {
        let separate = Separate {
            since: self.separate(&key).map_or(now, |it| it.since),
            until: now + SEPARATE_FOR,
            oversize,
        };
        self.put(key.into(), Record::Separate(separate));
    }
}

impl Store {
    /// What a request does that cannot use what [`Store::find`] has `found`.
    pub fn turn(
        self: &Arc<Store>,
        lookup: &Lookup,
        found: Option<&Arc<Entry>>,
        may_fetch: bool,
        now: Time,
    ) -> Turn {
        let fetch = |claim| {
            Turn::Fetch(Box::new(Fetch {
                store: self.clone(),
                settings: *lookup.settings,
                identity: lookup.identity,
                key: lookup.key.clone(),
                base: lookup.base,
                claim,
                outcome: Outcome::LookAgain,
                is_settled: false,
            }))
        };
        let separate_key = separate_key(&lookup.key, lookup.identity);
        let without_leading = |slots: &Slots| {
            let is_unchanged = match slots.peek(&lookup.key) {
                Some(Record::Reply(entry)) => found.is_some_and(|it| Arc::ptr_eq(it, entry)),
                Some(_) => false,
                None => found.is_none(),
            };
            let separate = slots.separate(&separate_key).filter(|it| now < it.until);
            match (separate, slots.fetches.get(&*lookup.key)) {
                _ if !is_unchanged => Some(Turn::LookAgain),
                (Some(separate), _) if may_fetch => Some(fetch(Claim::Separate(separate))),
                (None, Some(followers)) => Some(Turn::Follow(followers.join())),
                _ => (!may_fetch).then_some(Turn::Pass),
            }
        };
        let turn = without_leading(&self.read());
        turn.unwrap_or_else(|| {
            let mut slots = self.write();
            without_leading(&slots).unwrap_or_else(|| {
                let followers = Followers::default();
                (slots.fetches).insert(lookup.key[..].into(), followers.clone());
                fetch(Claim::Leads(followers))
            })
        })
    }

    /// Whether all of the content could be stored, going by the reply to a request for a range.
    pub fn could_keep_whole(&self, lookup: &Lookup, reply: &Response, timing: Timing) -> bool {
        let range = reply.fields.named(b"content-range").next();
        let length = match (reply.status, reply.body) {
            (StatusCode::OK, message::Body::Sized(length)) => Some(length),
            (StatusCode::PARTIAL_CONTENT, _) => {
                range.and_then(|it| str::from_utf8(it).ok()?.rsplit_once('/')?.1.parse().ok())
            }
            _ => None,
        };
        let whole = || Response::new(StatusCode::OK, reply.fields.clone());
        length.is_some_and(|length| self.reserve(length, 0).is_some())
            && storable(&whole(), timing, lookup.identity, lookup.settings).is_some()
    }

    pub(super) fn note_oversize(&self, key: &[u8], identity: Identity, now: Time) {
        self.change(|slots| slots.keep_separate(separate_key(key, identity), true, now));
    }
}

impl Fetch {
    /// `None` if the request goes separately.
    pub fn followers(&self) -> Option<Followers> {
        match &self.claim {
            Claim::Leads(followers) => Some(followers.clone()),
            Claim::Separate(_) => None,
        }
    }

    /// Stores nothing, and leaves what is stored.
    pub fn fail(mut self, failure: &Failure) {
        let is_general = match (failure.side, failure.reason) {
            // Each request has a client and a deadline of its own.
            (Side::Client, _) | (_, Reason::Deadline) => return,
            (Side::Backend, _) => !failure.sent || self.is_anonymous(),
            (Side::Proxy, reason) => reason == Reason::NoBackend,
        };
        self.outcome = match is_general {
            true => Outcome::Failed(failure.clone()),
            false => Outcome::FailedAlone(failure.clone()),
        };
    }

    /// The same for a backend's answer with an error.
    pub fn discard(mut self, status: StatusCode) {
        self.outcome = Outcome::Error(status);
    }

    fn is_anonymous(&self) -> bool {
        self.identity == Identity::default()
    }

    /// Stores the reply to `request` if it may be, and gives the sink for its body. It takes the place
    /// of `stale`. `is_delimited` says that an early end of the body would be noticed.
    pub fn keep(
        mut self,
        (request, head, timing): (&Fields, &mut Response, Timing),
        is_delimited: bool,
        stale: Option<&Arc<Entry>>,
    ) -> Option<Fill> {
        let length = match head.body {
            message::Body::None => Some(0),
            message::Body::Sized(length) => Some(length),
            message::Body::Streamed => None,
        };
        let oversize = matches!(self.claim, Claim::Separate(it) if it.oversize) && length.is_none();
        if oversize {
            // It is not made to last any longer, so that the URL gets another try.
            return None;
        }
        let entry = self.admit(head, timing).filter(|_| is_delimited);
        let entry = entry.and_then(|freshness| {
            let stated = length.unwrap_or(0).min(usize::MAX as u64 / 2);
            let memory = self.store.reserve(stated, footprint(stated))?;
            Some(self.entry(request, head, freshness, Body::new(length, memory)))
        });
        let entry = self.settle(entry, head, timing.received, stale)?;
        let previous = stale.filter(|it| it.key == entry.key).cloned();
        let store = self.store.clone();
        Some(Fill::original(store, entry, previous, self.identity))
    }

    /// Gives the head of `stale` as a 304 has updated it. If that may be stored, it replaces `stale`.
    pub fn refresh(
        mut self,
        (request, not_modified, timing): (&Fields, &Response, Timing),
        stale: &mut Arc<Entry>,
    ) -> Response {
        let (mut head, is_same) = stale.updated_head(&not_modified.fields);
        let freshness = self.admit(&mut head, timing).filter(|_| is_same);
        let entry = freshness.map(|it| self.entry(request, &head, it, stale.body.clone()));
        if let Some(entry) = self.settle(entry, &head, timing.received, Some(stale)) {
            *stale = entry;
        }
        head
    }

    /// Whether `stale` is still of more use than an error would be.
    pub fn outlasts_error(&self, stale: &Entry, now: Time) -> bool {
        stale.covers_error(&self.settings, now)
            || stale.freshness.needs_no_wait(&self.settings, now)
    }

    /// Gives a reply that may be stored a `Date`, if it has none.
    fn admit(&self, head: &mut Response, timing: Timing) -> Option<Freshness> {
        let freshness = storable(head, timing, self.identity, &self.settings)?;
        if head.fields.named(b"date").next().is_none() {
            (head.fields).push(
                b"Date",
                httpdate::fmt_http_date(timing.wall_clock).as_bytes(),
            );
        }
        Some(freshness)
    }

    fn entry(
        &self,
        request: &Fields,
        head: &Response,
        freshness: Freshness,
        body: Arc<Body>,
    ) -> Arc<Entry> {
        let mut key = self.key.clone();
        key.truncate(self.base);
        key.add_variant(&key::vary(&head.fields), request);
        Arc::new(Entry::new(&key, head, freshness, body))
    }

    /// Stores `entry`, or else has later requests go separately. Gives it if it was stored.
    fn settle(
        &mut self,
        entry: Option<Arc<Entry>>,
        head: &Response,
        now: Time,
        stale: Option<&Arc<Entry>>,
    ) -> Option<Arc<Entry>> {
        // The usual case on a dynamic site, which so takes no exclusive lock.
        if let (None, None, Claim::Separate(separate)) = (&entry, stale, &self.claim)
            && separate.until.since(now) > SEPARATE_FOR / 2
        {
            return None;
        }
        let own_separate = separate_key(&self.key, self.identity);
        self.is_settled = true;
        self.store.change(|slots| {
            let is_valid = match &self.claim {
                Claim::Leads(_) => self.unlist(slots),
                Claim::Separate(own) => {
                    (slots.separate(&own_separate)).is_some_and(|it| it.since == own.since)
                }
            };
            if !is_valid {
                return None;
            }
            // An error, or a client's private reply, says nothing of what the others would get.
            let is_final = matches!(head.status.as_u16(), ..400 | 404 | 410);
            let is_outdated = entry.is_some() || (is_final && self.is_anonymous());
            let is_replaced = |old: &Entry| entry.as_ref().is_some_and(|new| new.key == old.key);
            if let Some(stale) = stale.filter(|it| is_outdated && !is_replaced(it)) {
                slots.remove(&stale.key);
            }
            let Some(entry) = entry else {
                slots.keep_separate(own_separate, false, now);
                return None;
            };
            if entry.key.len() > self.base {
                let names = key::vary(&head.fields);
                let base = &self.key[..self.base];
                if !matches!(slots.peek(base), Some(Record::Vary(old)) if *old == names) {
                    slots.put(base.into(), Record::Vary(names));
                }
            }
            slots.put(entry.key.clone(), Record::Reply(entry.clone()));
            match entry.freshness.needs_no_wait(&self.settings, now) {
                true => slots.remove(&own_separate),
                // Each request has to validate it for itself.
                false => slots.keep_separate(separate_key(&entry.key, self.identity), false, now),
            }
            Some(entry)
        })
    }

    /// False if a purge has done so already.
    fn unlist(&self, slots: &mut Slots) -> bool {
        let listed = slots.fetches.get(&*self.key);
        matches!((listed, &self.claim), (Some(it), Claim::Leads(own)) if Arc::ptr_eq(&it.0, &own.0))
            && slots.fetches.remove(&*self.key).is_some()
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        if let Claim::Leads(followers) = &self.claim {
            if !self.is_settled {
                self.unlist(&mut self.store.write());
            }
            // Nobody can join a fetch that is no longer listed.
            if let Some(sender) = followers.0.get() {
                sender.send_replace(std::mem::take(&mut self.outcome));
            }
        }
    }
}
