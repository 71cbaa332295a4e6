//! A key's backend: the one it is pinned to, or the nearest on the ring.

use std::sync::atomic::Ordering::Relaxed;

use super::Field;
use crate::balance::ring::mix;
use crate::balance::roster::Roster;

/// The backend that `pin` gives the key, if it is `wanted`. A name's DNS records share its keys.
#[inline]
pub fn pinned(roster: &Roster, key: u64, wanted: impl Fn(usize) -> bool) -> Option<usize> {
    let layout = &roster.layout;
    let group = layout.pins.get(&key)?.iter().copied();
    let affinity = |&index: &usize| mix(roster.seats[index].backend.name_hash.0, key);
    group.filter(|&index| wanted(index)).max_by_key(affinity)
}

/// The nearest backend that is `wanted`. Some backend should be, or the search is long.
#[inline]
pub fn nearest(roster: &Roster, key: u64, wanted: impl Fn(usize) -> bool) -> Option<usize> {
    let layout = &roster.layout;
    let weight = |rank: usize| {
        let index = layout.ranked[rank] as usize;
        wanted(index).then(|| roster.seats[index].weight)
    };
    let rank = layout
        .ring
        .as_ref()?
        .nearest(key, roster.heaviest, weight)?;
    Some(layout.ranked[rank] as usize)
}

/// The nearest backend with room that holds less than `factor` times its share of the pool's work.
pub fn bounded(field: Field, key: u64, factor: f64) -> Option<usize> {
    let admits = |index| field.admits(index);
    let with_room = field.indices_from(0).find(|&index| admits(index))?;
    let signals = &field.seat(with_room).backend.signals;
    let in_flight = signals.in_flight.load(Relaxed) + 1;
    let per_weight = factor * in_flight as f64 / field.tier().total_weight as f64;
    let within_bound = |index| {
        let seat = field.seat(index);
        f64::from(seat.backend.active()) < per_weight * f64::from(seat.weight) && admits(index)
    };
    // All can be over the bound when the lightest ones have been tried or are full.
    match field.indices_from(0).any(within_bound) {
        true => nearest(field.roster, key, within_bound).or(Some(with_room)),
        false => nearest(field.roster, key, admits),
    }
}
