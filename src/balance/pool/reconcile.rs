//! Giving a pool new settings and members. State carries over by name.

use std::sync::Arc;

use foldhash::HashMap;

use super::Pool;
use crate::balance::backend::Backend;
use crate::balance::backend::health::State;
use crate::balance::backend::member::{Member, NameHash};
use crate::balance::selection::layout::Layout;
use crate::balance::selection::sticky::table_rules;
use crate::config::{self, Algorithm, Key, Pattern};
use crate::time::Time;

/// How many keys a preview looks up. The share that it finds is good to about 0.3 points.
const SAMPLE_KEYS: u64 = 100_000;

/// Settings and members with their ring built, which no pool uses yet.
#[derive(Clone)]
pub struct Prepared(Arc<Layout>);

impl Prepared {
    /// Slow for a large ring. [`Pool::prepare`] can often reuse the pool's own.
    pub fn new(settings: Arc<config::Pool>, members: Vec<Member>) -> Prepared {
        Prepared(Arc::new(Layout::new(settings, members, None)))
    }
}

/// Who would go to another backend after a commit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Movement {
    /// From 0 to 1, with every backend taken as healthy. `None` unless both sides have a ring.
    pub ring_share: Option<f64>,
    /// Entries of the sticky table. Cookies can't be counted.
    pub sticky_clients: usize,
}

impl Pool {
    pub fn reconcile(&self, settings: Arc<config::Pool>, members: Vec<Member>, now: Time) {
        self.commit(self.prepare(settings, members), now);
    }

    /// The slow half of [`Pool::reconcile`]. It changes nothing and holds no lock.
    pub fn prepare(&self, settings: Arc<config::Pool>, members: Vec<Member>) -> Prepared {
        let old = self.selector.set.load().layout.clone();
        Prepared(Arc::new(Layout::new(settings, members, Some(&old))))
    }

    /// The quick half of [`Pool::reconcile`].
    pub fn commit(&self, Prepared(layout): Prepared, now: Time) {
        let settings = &*layout.settings;
        let mut tracker = self.health.lock();
        let previous = std::mem::replace(&mut tracker.layout, layout.clone());
        let same_key = table_rules(&previous.settings).map(|rules| &rules.by)
            == table_rules(settings).map(|rules| &rules.by);
        if !same_key {
            self.selector.sticky.sweep(None, now);
        }
        self.shared.configure(settings);
        if !tracker.drained_by_hand.is_empty() {
            let (before, after) = (drain_flags(&previous.settings), drain_flags(settings));
            let stands = |name: &str| before.get(name) == after.get(name);
            tracker.drained_by_hand.retain(|name, _| stands(name));
        }

        let old = std::mem::take(&mut tracker.backends);
        let known = tracker.removed.iter().chain(&old);
        let known: HashMap<NameHash, _> = known.map(|b| (b.name_hash, b)).collect();
        let backend_for = |member: &Arc<Member>| match known.get(&NameHash::of(&member.name)) {
            Some(&known) if known.member.same_endpoint(member) => known.clone(),
            namesake => {
                let mut backend = Backend::new(member.clone(), self.shared.clone());
                if let Some(namesake) = namesake {
                    backend.succeed(namesake);
                }
                Arc::new(backend)
            }
        };
        let backends: Vec<_> = layout.members.iter().map(backend_for).collect();
        let is_member = |backend: &Arc<Backend>| {
            let index = layout.by_name.get(&backend.name_hash);
            index.is_some_and(|&index| Arc::ptr_eq(&backends[index], backend))
        };

        let nobody_serves = !backends.iter().any(|b| b.state() == State::Up);
        self.admission.configure(settings, &backends);
        for (backend, member) in backends.iter().zip(&layout.members) {
            let by_hand = tracker.drained_by_hand.get(&member.group).copied();
            tracker.change(backend, now, |health| {
                if !health.listed && health.drained_by_hand.is_none() {
                    (health.drained_by_file, health.drained_by_hand) = (member.drain, by_hand);
                }
                health.awaited |= nobody_serves;
                Some(health.configure(member, settings))
            });
            let mut health = backend.health.lock();
            health.awaited &= health.state() == State::Pending;
        }
        tracker.removed.retain(|backend| !is_member(backend));
        tracker.backends = backends.clone();
        self.publish(&mut tracker, now);

        // Only now: a worker on the old backend set must find somebody until it sees the new one.
        for backend in old.into_iter().filter(|backend| !is_member(backend)) {
            tracker.change(&backend, now, |health| {
                (health.listed, health.drained_by_hand) = (false, None);
                Some("no longer configured".into())
            });
            tracker.removed.push(backend);
        }
        tracker.outliers.configure(settings);
    }

    /// What committing `prepared` would move. It changes nothing.
    pub fn preview(&self, Prepared(new): &Prepared, now: Time) -> Movement {
        let old = self.selector.set.load().layout.clone();
        let ring_share = (old.ring.is_some() && new.ring.is_some()).then(|| {
            if what_is_hashed(&old.settings) != what_is_hashed(&new.settings) {
                return 1.0;
            }
            let (before, after) = (owners(&old), owners(new));
            let moved = (0..SAMPLE_KEYS).filter(|&key| before(key) != after(key));
            moved.count() as f64 / SAMPLE_KEYS as f64
        });
        let mut sticky_clients = 0;
        if let Some(rules) = table_rules(&old.settings) {
            let keeps_table = table_rules(&new.settings).is_some_and(|new| new.by == rules.by);
            let takes_work = |layout: &Layout, name| {
                let index = layout.by_name.get(&name);
                index.is_some_and(|&index| !layout.members[index].drain)
            };
            self.selector.sticky.for_each(rules.ttl, now, |_, entry| {
                let stays = keeps_table && takes_work(new, entry.backend);
                sticky_clients += usize::from(takes_work(&old, entry.backend) && !stays);
            });
        }
        Movement {
            ring_share,
            sticky_clients,
        }
    }
}

/// From a key's hash to its owner's name, by the configuration alone.
fn owners<'a>(layout: &'a Layout) -> impl Fn(u64) -> Option<&'a str> {
    let undrained = || layout.members.iter().filter(|member| !member.drain);
    let on_backups = undrained().all(|member| member.backup);
    let heaviest = undrained().map(|member| member.weight).max();
    let member = |rank: usize| &*layout.members[layout.ranked[rank] as usize];
    move |key| {
        let serves = |member: &&Member| !member.drain && member.backup == on_backups;
        let weight = |rank| Some(member(rank)).filter(serves).map(|m| m.weight);
        let rank = layout.ring.as_ref()?.nearest(key, heaviest?, weight)?;
        Some(member(rank).name.as_str())
    }
}

fn what_is_hashed(settings: &config::Pool) -> (&Key, Option<&Pattern>) {
    match (settings.algorithm, &settings.hash_key) {
        (Algorithm::IpHash, _) | (_, Key::ClientIp) => (&Key::ClientIp, None),
        (_, key) => (key, settings.hash_key_regex.as_ref()),
    }
}

fn drain_flags(settings: &config::Pool) -> HashMap<&str, bool> {
    let entries = settings.backends.iter();
    entries
        .map(|entry| (entry.name.as_str(), entry.drain))
        .collect()
}
