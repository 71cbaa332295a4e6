//! Giving a pool new settings and members. State carries over by name.

use std::sync::Arc;

use foldhash::HashMap;

use super::Pool;
use crate::balance::backend::Backend;
use crate::balance::backend::health::State;
use crate::balance::backend::member::{Member, NameHash, WHOLE_POOL};
use crate::balance::selection::layout::Layout;
use crate::balance::selection::sticky::table_rules;
use crate::config;
use crate::time::Time;

/// Settings and members with their ring built, which no pool uses yet.
#[derive(Clone)]
pub struct Prepared(pub(super) Arc<Layout>);

impl Prepared {
    /// Slow for a large ring. [`Pool::prepare`] can often reuse the pool's own.
    pub fn new(settings: Arc<config::Pool>, members: Vec<Member>) -> Prepared {
        Prepared(Arc::new(Layout::new(settings, members, None)))
    }
}

impl Pool {
    pub fn reconcile(&self, settings: Arc<config::Pool>, members: Vec<Member>, now: Time) {
        self.commit(self.prepare(settings, members), now);
    }

    /// The slow half of [`Pool::reconcile`]. It changes nothing and holds no lock.
    pub fn prepare(&self, settings: Arc<config::Pool>, members: Vec<Member>) -> Prepared {
        let old = self.selector.set.load().layout.clone();
        // A pool with no members may never have had a commit.
        let is_same = !members.is_empty()
            && Arc::ptr_eq(&old.settings, &settings)
            && old.members.iter().map(Arc::as_ref).eq(&members);
        Prepared(match is_same {
            true => old,
            false => Arc::new(Layout::new(settings, members, Some(&old))),
        })
    }

    /// The quick half of [`Pool::reconcile`].
    pub fn commit(&self, Prepared(layout): Prepared, now: Time) {
        let settings = &*layout.settings;
        let mut tracker = self.health.lock();
        let previous = std::mem::replace(&mut tracker.layout, layout.clone());
        if Arc::ptr_eq(&previous, &layout) {
            return;
        }
        tracker.replaced.push(self.selector.set.load_full());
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
        let removed = HashMap::from_iter(tracker.removed.iter().map(|b| (b.name_hash, b)));
        let known = |name| match previous.by_name.get(&name) {
            Some(&index) => Some(&old[index]),
            None => removed.get(&name).copied(),
        };
        let backend_for = |member: &Arc<Member>| match known(NameHash::of(&member.name)) {
            Some(known) if known.member.same_endpoint(member) => known.clone(),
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

        let has_same_probes = previous.settings.health == settings.health;
        let nobody_serves = !backends.iter().any(|b| b.state() == State::Up);
        self.admission.configure(settings, &backends);
        for (backend, member) in backends.iter().zip(&layout.members) {
            let said = |name: &str| tracker.drained_by_hand.get(name).copied();
            let by_hand = said(&member.group).or_else(|| said(WHOLE_POOL)?.of_member(member.drain));
            tracker.change(backend, now, |health| {
                if !health.listed && health.drained_by_hand.is_none() {
                    (health.drained_by_file, health.drained_by_hand) = (member.drain, by_hand);
                }
                health.has_passed &= health.listed && has_same_probes;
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
}

fn drain_flags(settings: &config::Pool) -> HashMap<&str, bool> {
    let entries = settings.backends.iter();
    entries
        .map(|entry| (entry.name.as_str(), entry.drain))
        .collect()
}
