//! A key's backend: the one it is pinned to, or the nearest on the ring.

use std::sync::atomic::Ordering::Relaxed;

use super::Candidates;
use crate::balance::selection::backend_set::BackendSet;
use crate::balance::selection::ring::mix;

/// The backend that `pin` gives the key, if it is `wanted`. A name's DNS records share its keys.
#[inline]
pub fn pinned(set: &BackendSet, key: u64, wanted: impl Fn(usize) -> bool) -> Option<usize> {
    let layout = &set.layout;
    let group = layout.named_owners.get(&key)?.iter().copied();
    let affinity = |&index: &usize| mix(set.entries[index].backend.name_hash.0, key);
    group.filter(|&index| wanted(index)).max_by_key(affinity)
}

/// The nearest backend that is `wanted`. Some backend should be, or the search is long.
#[inline]
pub fn nearest(set: &BackendSet, key: u64, wanted: impl Fn(usize) -> bool) -> Option<usize> {
    let weight = |index| wanted(index).then(|| set.entries[index].weight);
    set.layout.nearest(key, set.heaviest, weight)
}

/// The nearest backend with room that holds less than `factor` times its share of the pool's work.
pub fn bounded(candidates: Candidates, key: u64, factor: f64) -> Option<usize> {
    let admits = |index| candidates.admits(index);
    let with_room = candidates.indices_from(0).find(|&index| admits(index))?;
    let shared = &candidates.entry(with_room).backend.shared;
    let in_flight = shared.in_flight.load(Relaxed) + 1;
    let per_weight = factor * in_flight as f64 / candidates.tier_index().total_weight as f64;
    let within_bound = |index| {
        let entry = candidates.entry(index);
        f64::from(entry.backend.active()) < per_weight * f64::from(entry.weight) && admits(index)
    };
    // Failing fast keeps a backend under the bound, and must not win it the keys of others.
    let takes_strays = |index| within_bound(index) && !candidates.entry(index).backend.is_failing();
    let owner = nearest(candidates.set, key, |index| candidates.includes(index))?;
    if within_bound(owner) {
        return Some(owner);
    }
    // All can be over the bound when the lightest ones have been tried, are full or are failing.
    match candidates.indices_from(0).any(takes_strays) {
        true => nearest(candidates.set, key, takes_strays).or(Some(with_room)),
        false => nearest(candidates.set, key, admits),
    }
}
