//! Backends that follow DNS.
//!
//! Each name has a task that looks it up again when its TTL runs out. Only a good answer ever
//! replaces an answer, so trouble with DNS never takes a backend away.

mod lookup;

use std::cell::{Cell, RefCell};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, SetOnce};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::{sleep, timeout};

use crate::balance::Member;
use crate::config::{self, Address, Config, Target};
use lookup::{Endpoint, Resolver};

/// How long a start or a reload waits for first answers.
const FIRST_ANSWER: Duration = Duration::from_secs(2);

/// Answers that change within this time are announced together.
const GATHER: Duration = Duration::from_millis(100);

/// After a failure, the wait doubles from the first of these to the second.
const RETRY: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(5));

/// The names that a configuration uses, and their answers. It needs a local runtime.
#[derive(Default)]
pub struct Names {
    watched: HashMap<Target, Watched>,
    shared: Rc<Shared>,
}

struct Watched {
    entry: Rc<Entry>,
    resolver: Rc<Resolver>,
    /// Its one task, which ends when this is dropped.
    _task: JoinSet<()>,
}

#[derive(Default)]
struct Entry {
    endpoints: RefCell<Vec<Endpoint>>,
    asked: SetOnce<()>,
}

#[derive(Default)]
struct Shared {
    problems: Problems,
    gathering: Cell<bool>,
    changed: Notify,
}

/// Why the last lookup of a name failed. Clones stay current, on any thread.
#[derive(Clone, Default)]
pub struct Problems(Arc<Mutex<HashMap<Target, String>>>);

impl Problems {
    pub fn of(&self, name: &Target) -> Option<String> {
        self.0.lock().get(name).cloned()
    }
}

/// The last good answers by name, for a successor that may not be able to get its own.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Answers(HashMap<String, Vec<Endpoint>>);

impl Names {
    /// Starts on the names that are new in `config`, and waits a little for their first answers.
    /// Names that are already watched are left as they are.
    pub async fn prefetch(&mut self, config: &Config) {
        let resolver = self.resolver(config);
        let mut new = Vec::new();
        for name in names(config) {
            if !self.watched.contains_key(name) {
                let entry = Rc::<Entry>::default();
                self.watch(name, entry.clone(), &resolver);
                new.push(entry);
            }
        }
        let answered = async {
            for entry in new {
                entry.asked.wait().await;
            }
        };
        timeout(FIRST_ANSWER, answered).await.ok();
    }

    /// Watches exactly the names in `config`. Those that were watched before keep their answers.
    pub fn follow(&mut self, config: &Config) {
        let (wanted, resolver) = (names(config), self.resolver(config));
        self.watched.retain(|name, _| wanted.contains(name));
        self.shared
            .problems
            .0
            .lock()
            .retain(|name, _| wanted.contains(name));
        for name in wanted {
            match self.watched.get(name) {
                Some(old) if old.resolver.servers == resolver.servers => {}
                old => {
                    let entry = old.map_or_else(Rc::default, |old| old.entry.clone());
                    self.watch(name, entry, &resolver);
                }
            }
        }
    }

    /// Returns when [`Names::members`] may have something new to say. Safe to cancel.
    pub async fn changed(&self) {
        self.shared.changed.notified().await;
    }

    pub fn answers(&self) -> Answers {
        let answer = |(name, watched): (&Target, &Watched)| {
            (name.to_string(), watched.entry.endpoints.borrow().clone())
        };
        Answers(self.watched.iter().map(answer).collect())
    }

    /// Fills in the watched names that have no answer yet.
    pub fn inherit(&self, Answers(mut answers): Answers) {
        for (name, watched) in &self.watched {
            let mut endpoints = watched.entry.endpoints.borrow_mut();
            if endpoints.is_empty() {
                *endpoints = answers.remove(&name.to_string()).unwrap_or_default();
            }
        }
    }

    pub fn problems(&self) -> Problems {
        self.shared.problems.clone()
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
                name => {
                    if let Some(watched) = self.watched.get(name) {
                        members.extend(records(backend, &watched.entry.endpoints.borrow()));
                    }
                }
            }
        }
        members
    }

    fn resolver(&self, config: &Config) -> Rc<Resolver> {
        let servers = &config.dns.servers;
        let mut in_use = self.watched.values().map(|watched| &watched.resolver);
        let same = in_use
            .find(|resolver| resolver.servers == *servers)
            .cloned();
        same.unwrap_or_else(|| Rc::new(Resolver::new(servers.clone())))
    }

    fn watch(&mut self, name: &Target, entry: Rc<Entry>, resolver: &Rc<Resolver>) {
        let shared = self.shared.clone();
        let mut task = JoinSet::new();
        task.spawn_local(keep_current(
            name.clone(),
            entry.clone(),
            resolver.clone(),
            shared,
        ));
        let watched = Watched {
            _task: task,
            entry,
            resolver: resolver.clone(),
        };
        self.watched.insert(name.clone(), watched);
    }
}

/// The names that need looking up.
fn names(config: &Config) -> HashSet<&Target> {
    let backends = config.pools.iter().flat_map(|pool| &pool.backends);
    let needs_lookup = |target: &&Target| match target {
        Target::Fixed(_) => false,
        Target::Host { name, .. } => !is_localhost(name),
        Target::Srv(_) => true,
    };
    backends
        .map(|backend| &backend.address)
        .filter(needs_lookup)
        .collect()
}

/// RFC 6761, 6.3: these names are this machine, and no server is asked about them.
fn is_localhost(name: &str) -> bool {
    name.trim_end_matches('.').rsplit('.').next() == Some("localhost")
}

/// Of SRV records, those with the lowest priority number serve, and the others are backups.
fn records(backend: &config::Backend, endpoints: &[Endpoint]) -> impl Iterator<Item = Member> {
    let services = endpoints.iter().filter_map(|it| it.service.as_ref());
    let preferred = services.map(|service| service.priority).min();
    endpoints.iter().map(move |endpoint| {
        let mut member = Member::record(backend, Address::Tcp(endpoint.address));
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

async fn keep_current(
    target: Target,
    entry: Rc<Entry>,
    resolver: Rc<Resolver>,
    shared: Rc<Shared>,
) {
    let (name, mut retry) = (target.to_string(), RETRY.0);
    loop {
        let known = entry.endpoints.borrow().clone();
        let answer = match &target {
            Target::Host { name, port } => resolver.host(name, *port, &known).await,
            _ => resolver.service(&name, &known).await,
        };
        let wait = match answer {
            Ok(answer) => {
                let recovered = shared.problems.0.lock().remove(&target).is_some();
                if answer.endpoints != known || recovered {
                    let addresses = answer.endpoints.len();
                    tracing::info!(%name, addresses, before = known.len(), "name resolved");
                    entry.endpoints.replace(answer.endpoints);
                    shared.announce();
                }
                retry = RETRY.0;
                answer.ttl
            }
            Err(error) => {
                let cause = error.to_string();
                let earlier = shared
                    .problems
                    .0
                    .lock()
                    .insert(target.clone(), cause.clone());
                if earlier.is_none() {
                    let then = if entry.endpoints.borrow().is_empty() {
                        "trying again"
                    } else {
                        "keeping the last answer"
                    };
                    tracing::warn!(%name, cause, "name does not resolve; {then}");
                }
                let longer = (retry * 2).min(RETRY.1);
                std::mem::replace(&mut retry, longer)
            }
        };
        entry.asked.set(()).ok();
        sleep(wait).await;
    }
}

impl Shared {
    fn announce(self: &Rc<Shared>) {
        if !self.gathering.replace(true) {
            let shared = self.clone();
            spawn_local(async move {
                sleep(GATHER).await;
                shared.gathering.set(false);
                shared.changed.notify_one();
            });
        }
    }
}
