//! The algorithms. Each picks the index of one seat from a [`Field`], and changes nothing.

pub(super) mod consistent_hash;
mod least_connections;
pub(super) mod least_latency;
mod power_of_two;
mod random;
pub(super) mod round_robin;

use rand::Rng;

use super::backend::Gate;
use super::request::Tried;
use super::roster::{Rank, Roster, Seat, Tier};
use crate::config::Algorithm;
use crate::time::Time;

/// How many draws or turns may miss before the field is searched in order.
const MISSES: usize = 8;

/// The backends that one attempt may go to: those of one rank, less those to avoid.
#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    pub roster: &'a Roster,
    pub rank: Rank,
    pub avoid: Option<&'a Tried>,
}

impl<'a> Field<'a> {
    #[inline]
    pub fn tier(&self) -> &'a Tier {
        self.roster.tier(self.rank)
    }

    #[inline]
    pub fn seat(&self, index: usize) -> &'a Seat {
        &self.roster.seats[index]
    }

    /// Whether the backend is in the field, with or without room.
    #[inline]
    pub fn includes(&self, index: usize) -> bool {
        let seat = self.seat(index);
        let open = match seat.backend.gate() {
            Gate::Open | Gate::Trial => true,
            Gate::LastResort => self.rank == Rank::LastResort,
            Gate::Shut => false,
        };
        let avoided = |tried: &Tried| tried.contains(seat.backend.id());
        open && seat.is_in(self.rank) && !self.avoid.is_some_and(avoided)
    }

    /// Whether the backend can take the attempt now.
    #[inline]
    pub fn admits(&self, index: usize) -> bool {
        self.includes(index) && self.seat(index).backend.has_room()
    }

    /// Every index of the tier once, from the position `first` on.
    pub fn indices_from(&self, first: usize) -> impl Iterator<Item = usize> + use<'a> {
        let (before, after) = self.tier().indices.split_at(first);
        after.iter().chain(before).map(|&index| index as usize)
    }

    pub fn is_empty(&self) -> bool {
        !self.indices_from(0).any(|index| self.includes(index))
    }

    #[inline]
    fn draw(&self, rng: &mut impl Rng) -> usize {
        self.tier().indices[self.tier().draw(rng)] as usize
    }

    /// Whether `a` has less work in flight than `b`, for its weight.
    #[inline]
    fn is_lighter(&self, a: usize, b: usize) -> bool {
        let (a, b) = (self.seat(a), self.seat(b));
        a.backend.load() * u64::from(b.weight) < b.backend.load() * u64::from(a.weight)
    }
}

/// Picks among the backends with room, for a request that no key binds. The tier is not empty.
#[inline]
pub(super) fn pick(
    field: Field,
    next_turn: impl FnMut() -> u64,
    now: Time,
    rng: &mut impl Rng,
) -> Option<usize> {
    let settings = &field.roster.layout.settings;
    match settings.algorithm {
        Algorithm::RoundRobin => round_robin::pick(field, next_turn),
        Algorithm::Random => random::pick(field, rng),
        Algorithm::LeastConnections => least_connections::pick(field, rng),
        Algorithm::LeastLatency => least_latency::pick(field, settings.choices, now, rng),
        // A ring leaves a request without its key to the default.
        Algorithm::PowerOfTwo | Algorithm::IpHash | Algorithm::ConsistentHash => {
            power_of_two::pick(field, settings.choices, rng)
        }
    }
}
