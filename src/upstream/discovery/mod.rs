//! Where pools' members come from.
//!
//! A fixed address comes from the configuration file. Any other target has a source: a task that
//! reports the target's endpoints to a [`Feed`]. Every feed sends its changes down one channel,
//! [`Changes`], and [`Sources::members`] then gives the members of each pool that they touch.
//! The channel carries targets and not members, because a target can serve several pools, and a
//! pool's settings can be reloaded while a change is on its way.
//!
//! A new kind of source is a `Target`, a module like `dns`, and an arm in [`Sources::start`].
//! One that lists its backends one by one is a `Listing`, and a module in `listing`.

mod dns;
mod feed;
mod listing;

use std::net::{Ipv4Addr, Ipv6Addr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::balance::Member;
use crate::config::{self, Address, Config, Listing, Target};
pub use dns::connect_failed;
use dns::is_localhost;
use feed::{Condition, Endpoint, Feed, Instance, Source, first_answers};
pub use listing::check_files;

/// Changes that come within this time are applied together.
const GATHER: Duration = Duration::from_millis(100);

/// The running sources of one configuration. Each stops when the last `Sources` that has it is
/// dropped, so a refused reload leaves none behind. It needs a local runtime.
#[derive(Clone)]
pub struct Sources {
    by_target: HashMap<Target, Rc<Source>>,
    resolver: Option<Rc<dns::Resolver>>,
    changes: mpsc::UnboundedSender<Target>,
}

/// The receiving end of every source's changes.
pub struct Changes(mpsc::UnboundedReceiver<Target>);

impl Changes {
    /// The next targets whose endpoints have changed. `None` once no source can be started.
    pub async fn next(&mut self) -> Option<HashSet<Target>> {
        let first = self.0.recv().await?;
        sleep(GATHER).await;
        let others = std::iter::from_fn(|| self.0.try_recv().ok());
        Some(others.chain([first]).collect())
    }
}

/// Why sources fail. It stays current, on any thread.
#[derive(Default)]
pub struct Problems(HashMap<Target, Arc<Feed>>);

impl Problems {
    pub fn of(&self, target: &Target) -> Option<String> {
        self.0.get(target)?.problem()
    }

    /// Whether the target's source is well, if it has one.
    pub fn is_up(&self, target: &Target) -> Option<bool> {
        let feed = self.0.get(target)?;
        Some(feed.has_reported() && feed.problem().is_none())
    }
}

/// The endpoints by target, for a successor that may not be able to get its own.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedEndpoints(HashMap<String, Vec<Endpoint>>);

impl Sources {
    /// No source yet, and the channel of all that are started from it.
    pub fn empty() -> (Sources, Changes) {
        let (changes, receiver) = mpsc::unbounded_channel();
        let sources = Sources {
            by_target: HashMap::default(),
            resolver: None,
            changes,
        };
        (sources, Changes(receiver))
    }

    /// The sources that `config` needs. It shares those that stay the same, and waits a little for
    /// the first answers about new targets. `self` is not disturbed.
    pub async fn follow(&self, config: &Config) -> Sources {
        let resolver = (self.resolver.clone()).filter(|it| it.settings == config.dns);
        let unchanged = resolver.is_some();
        let mut next = Sources {
            by_target: HashMap::default(),
            resolver,
            changes: self.changes.clone(),
        };
        let mut new = Vec::new();
        let backends = config.pools.iter().flat_map(|pool| &pool.backends);
        let targets = backends.map(|it| &it.address);
        for target in HashSet::from_iter(targets.filter(|it| !matches!(it, Target::Fixed(_)))) {
            let old = self.by_target.get(target);
            let kept = old.filter(|_| unchanged).cloned();
            let Some(source) = kept.or_else(|| next.start(target, config)) else {
                continue;
            };
            match old {
                Some(old) if !unchanged => source.feed.seed(old.feed.endpoints()),
                Some(_) => {}
                None => new.push(source.feed.clone()),
            }
            next.by_target.insert(target.clone(), source);
        }
        next.resolver.take_if(|_| next.by_target.is_empty());
        first_answers(&new).await;
        next
    }

    /// `None` for a target that needs no source.
    fn start(&mut self, target: &Target, config: &Config) -> Option<Rc<Source>> {
        let feed = Feed::new(target.clone(), self.changes.clone());
        let new = || Rc::new(dns::Resolver::new(config.dns.clone()));
        let mut resolver = || self.resolver.get_or_insert_with(new).clone();
        Some(Rc::new(match target {
            Target::Fixed(_) => return None,
            Target::Host { name, .. } if is_localhost(name) => return None,
            Target::Host { .. } | Target::Srv(_) => {
                Source::spawn(feed.clone(), dns::follow(feed, resolver()))
            }
            Target::Listed(it) => {
                Source::spawn(feed.clone(), listing::follow(feed, it.clone(), resolver()))
            }
        }))
    }

    /// Fails if a pool that `has_backends` now would have none, for a fault of a source that lists them.
    pub fn check(
        &self,
        config: &Config,
        has_backends: impl Fn(&str) -> bool,
    ) -> Result<(), String> {
        for pool in &config.pools {
            let mut listed = pool.backends.iter().filter(|it| it.is_listed());
            let fault = listed.find_map(|backend| {
                let feed = &self.by_target.get(&backend.address)?.feed;
                let silence = || (!feed.has_reported()).then(|| "it has not answered yet".into());
                Some(format!(
                    "{}: {}",
                    feed.target,
                    feed.problem().or_else(silence)?
                ))
            });
            if let Some(fault) = fault
                && has_backends(&pool.name)
                && self.members(pool).is_empty()
            {
                return Err(format!(
                    "pool {} would lose all its backends: {fault}",
                    pool.name
                ));
            }
        }
        Ok(())
    }

    /// All of a pool's backends, as far as they are known.
    pub fn members(&self, pool: &config::Pool) -> Vec<Member> {
        let mut members = Vec::with_capacity(pool.backends.len());
        for backend in &pool.backends {
            match &backend.address {
                Target::Fixed(address) => members.push(Member::new(backend, address.clone())),
                Target::Host { name, port } if is_localhost(name) => members.push(Member {
                    fallback: Some(Address::Tcp((Ipv6Addr::LOCALHOST, *port).into())),
                    ..Member::new(backend, Address::Tcp((Ipv4Addr::LOCALHOST, *port).into()))
                }),
                target => {
                    if let Some(source) = self.by_target.get(target) {
                        members.extend(discovered(backend, &source.feed.endpoints()));
                    }
                }
            }
        }
        members
    }

    pub fn problems(&self) -> Problems {
        let feeds = self.by_target.iter();
        Problems(
            feeds
                .map(|(to, it)| (to.clone(), it.feed.clone()))
                .collect(),
        )
    }

    pub fn save(&self) -> SavedEndpoints {
        let feeds = self.by_target.values().map(|source| &source.feed);
        let saved = feeds.map(|feed| (feed.target.to_string(), feed.endpoints()));
        SavedEndpoints(saved.collect())
    }

    /// Gives each source its predecessor's answer to start from.
    pub fn restore(&self, SavedEndpoints(mut saved): SavedEndpoints) {
        for (target, source) in &self.by_target {
            let mut endpoints = saved.remove(&target.to_string()).unwrap_or_default();
            dns::mark_unroutable(&mut endpoints);
            source.feed.seed(endpoints);
        }
    }
}

/// Of SRV records, those with the lowest priority number serve, and the others are backups.
fn discovered(backend: &config::Backend, endpoints: &[Endpoint]) -> impl Iterator<Item = Member> {
    let services = endpoints.iter().filter_map(|it| it.service.as_ref());
    let preferred = services.map(|service| service.priority).min();
    endpoints.iter().map(move |endpoint| {
        let mut member = Member::record(backend, Address::Tcp(endpoint.address));
        member.down = endpoint.down;
        if let Some(instance) = &endpoint.instance {
            describe(&mut member, backend, instance);
        }
        if let (Some(service), Target::Srv(name)) = (&endpoint.service, &backend.address) {
            let weight = member.weight.saturating_mul(service.weight.max(1).into());
            member.weight = weight.min(config::Backend::MAX_WEIGHT);
            member.backup |= Some(service.priority) != preferred;
            // What TLS verifies is the domain as configured, not a target that DNS supplied.
            member.host = name.splitn(3, '.').last().map(str::to_owned);
        }
        member
    })
}

/// Gives a member what its list says of it.
fn describe(member: &mut Member, entry: &config::Backend, instance: &Instance) {
    // A file's names stand as they are, so a backend that moves there from the configuration keeps its keys.
    member.name = match &entry.address {
        Target::Listed(listing) if matches!(**listing, Listing::File(_)) => instance.id.clone(),
        _ => format!("{}/{}", entry.name, instance.id),
    };
    match (&instance.host, &member.address) {
        (Some(host), Address::Tcp(at)) if is_localhost(host) => {
            member.fallback = Some(Address::Tcp((Ipv6Addr::LOCALHOST, at.port()).into()));
        }
        (Some(_), address) => member.name += &format!("/{address}"),
        (None, _) => {}
    }
    (member.alias, member.host) = (instance.alias.clone(), instance.host.clone());
    member.weight = member.weight.saturating_mul(instance.weight);
    member.zone = instance.zone.clone().or(member.zone.take());
    match instance.condition {
        Condition::Ready => {}
        Condition::NotReady => member.down = Some("Kubernetes says that it is not ready"),
        Condition::NotPassing => member.down = Some("a Consul check is not passing"),
        Condition::Terminating => member.leaving = Some("its pod is terminating"),
        Condition::Maintenance => member.leaving = Some("Consul has it in maintenance"),
    }
}
