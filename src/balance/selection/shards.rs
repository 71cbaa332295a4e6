//! Shards: a key goes to one of its owners, and never to another backend.
//!
//! Owners follow from the settings and the list of members alone. Health, drains and slow start
//! decide only which owner serves.

use rand::{Rng, RngExt};
use smallvec::SmallVec;

use super::algorithm::Candidates;
use super::choice::{Choice, Selection, WaitFor};
use super::layout::Layout;
use crate::balance::backend::health::State;
use crate::balance::request::Request;
use crate::config::Algorithm;

pub type Owners = SmallVec<[usize; 4]>;

impl Layout {
    /// The only members that may serve the request. `None` if any may.
    pub fn owners_of(&self, request: &Request) -> Option<Owners> {
        let key = self
            .is_sharded
            .then(|| request.keys(&self.settings).ring)??;
        Some(self.owners(key))
    }

    pub(super) fn owners(&self, key: u64) -> Owners {
        match self.named_owners.get(&key) {
            Some(named) => Owners::from_slice(named),
            None => self.nearest_members(key, self.settings.hash_replicas.unwrap_or(0)),
        }
    }

    /// The first `count` members that the ring gives `key`, at their configured weights.
    pub fn nearest_members(&self, key: u64, count: usize) -> Owners {
        let mut owners = Owners::new();
        for _ in 0..count.min(self.members.len()) {
            let weight = |index| (!owners.contains(&index)).then(|| self.members[index].weight);
            owners.extend(self.nearest(key, self.heaviest, weight));
        }
        owners
    }
}

impl Selection<'_> {
    #[inline(never)]
    pub(super) fn choose_owner(&self, key: u64, rng: &mut impl Rng) -> Choice {
        let (set, mut owners) = (self.set, self.set.layout.owners(key));
        // A tie goes to the first. A range's owners have no order, and one that fails fast is
        // always idle, so then any may be first.
        let is_failing = |&index: &usize| set.entries[index].backend.is_failing();
        if owners.len() > 1
            && (set.layout.settings.algorithm == Algorithm::Range || is_failing(&owners[0]))
        {
            let first = rng.random_range(0..owners.len());
            owners.rotate_left(first);
        }
        let is_pending = |&index: &usize| set.entries[index].state == State::Pending;
        let chosen = (self.candidate_groups()).find_map(|group| self.least_loaded(group, &owners));
        chosen.unwrap_or_else(|| match owners.iter().any(is_pending) {
            true => Choice::Wait(WaitFor::FirstProbe),
            false => Choice::Nobody,
        })
    }

    /// `None` if no owner is among the candidates.
    fn least_loaded(&self, candidates: Candidates, owners: &[usize]) -> Option<Choice> {
        let mut usable = Owners::from_slice(owners);
        usable.retain(|index| candidates.includes(*index));
        if let Some(home) = self.home.filter(|home| usable.contains(home)) {
            usable = Owners::from_slice(&[home]);
        }
        let backend = |index| &candidates.entry(index).backend;
        let wins = |rival, best| candidates.is_lighter(rival, best) && !backend(rival).is_failing();
        let with_room = usable.iter().copied().filter(|&it| backend(it).has_room());
        let best = with_room.reduce(|best, rival| if wins(rival, best) { rival } else { best });
        match (best, &usable[..]) {
            (Some(best), _) => Some(Choice::Take(best, candidates.tier)),
            (None, []) => None,
            (None, &[only]) => Some(Choice::Wait(WaitFor::Backend(backend(only).id()))),
            (None, _) => Some(Choice::Wait(WaitFor::Some)),
        }
    }
}
