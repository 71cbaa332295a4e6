//! The decision for one attempt: a backend, something to wait for, or nobody.
//!
//! In order: the client's sticky backend, the key's pin, then the algorithm; among primaries,
//! then backups, then ejected backends; first those not yet tried, then any.

use rand::Rng;

use super::algorithm::{self, Field, consistent_hash};
use super::queue::Lane;
use super::request::Tried;
use super::roster::{Rank, Roster};
use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Choice {
    Take(usize, Rank),
    Wait(Lane),
    Nobody,
}

/// What the queue knows about free slots, which spares a search of a full pool.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Room {
    Unknown,
    /// Only this seat has any.
    At(usize),
    /// None among the backends that a first attempt would go to.
    Nowhere,
}

#[derive(Clone, Copy)]
pub(super) struct Selection<'a> {
    pub roster: &'a Roster,
    pub ring_key: Option<u64>,
    /// The seat that the client sticks to.
    pub home: Option<usize>,
    pub tried: &'a Tried,
    pub room: Room,
    pub now: Time,
}

impl<'a> Selection<'a> {
    #[inline]
    pub fn choose(&self, mut next_turn: impl FnMut() -> u64, rng: &mut impl Rng) -> Choice {
        if self.roster.awaiting.is_some() && self.tried.is_empty() && self.awaits_verdict() {
            return Choice::Wait(Lane::Verdict);
        }
        let chosen = |field| self.choose_in(field, &mut next_turn, rng);
        self.fields()
            .find_map(chosen)
            .unwrap_or(match self.roster.awaiting {
                Some(_) => Choice::Wait(Lane::Verdict),
                None => Choice::Nobody,
            })
    }

    /// The fields to turn to, in order.
    #[inline]
    pub fn fields(&self) -> impl Iterator<Item = Field<'a>> + use<'a> {
        const RANKS: [Rank; 3] = [Rank::Primary, Rank::Backup, Rank::LastResort];
        let Selection { roster, tried, .. } = *self;
        // An ejected backend comes before a second try only of one that takes no connections.
        let untried_ranks = match (tried.is_empty(), tried.last_refused()) {
            (true, _) => 0,
            (false, false) => 2,
            (false, true) => 3,
        };
        (0..untried_ranks + RANKS.len()).map(move |step: usize| {
            let (rank, avoid) = match step.checked_sub(untried_ranks) {
                None => (RANKS[step], Some(tried)),
                Some(step) => (RANKS[step], None),
            };
            Field {
                roster,
                rank,
                avoid,
            }
        })
    }

    /// `None` if the field is empty.
    #[inline]
    fn choose_in(
        &self,
        field: Field,
        next_turn: impl FnMut() -> u64,
        rng: &mut impl Rng,
    ) -> Option<Choice> {
        if field.tier().indices.is_empty() {
            return None;
        }
        if let Some(index) = self.bound_in(field) {
            let backend = &field.seat(index).backend;
            return Some(match backend.has_room() {
                true => Choice::Take(index, field.rank),
                false => Choice::Wait(Lane::Backend(backend.id())),
            });
        }
        let load_factor = self.roster.layout.settings.hash_load_factor;
        let pick = match (self.room, self.ring_key.zip(load_factor)) {
            (Room::At(index), _) => Some(index).filter(|&index| field.admits(index)),
            (Room::Nowhere, _) if self.tried.is_empty() => None,
            (_, Some((key, factor))) => consistent_hash::bounded(field, key, factor),
            (_, None) => algorithm::pick(field, next_turn, self.now, rng),
        };
        match pick {
            Some(index) => Some(Choice::Take(index, field.rank)),
            None if field.is_empty() => None,
            None if self.tried.is_empty() => Some(Choice::Wait(Lane::Any)),
            None => Some(Choice::Wait(Lane::Retry)),
        }
    }

    /// The one backend of the field that the request must have, even if it has to wait for it.
    #[inline]
    pub fn bound_in(&self, field: Field) -> Option<usize> {
        if self.home.is_none() && self.ring_key.is_none() || field.is_empty() {
            return None;
        }
        self.bound_among(|index| field.includes(index))
    }

    fn bound_among(&self, wanted: impl Fn(usize) -> bool + Copy) -> Option<usize> {
        if let Some(home) = self.home.filter(|&home| wanted(home)) {
            return Some(home);
        }
        let key = self.ring_key?;
        consistent_hash::pinned(self.roster, key, wanted).or_else(|| {
            let strict = self.roster.layout.settings.hash_load_factor.is_none();
            strict.then(|| consistent_hash::nearest(self.roster, key, wanted))?
        })
    }

    /// Whether a backend that has no verdict yet would get the request if it passed.
    #[cold]
    fn awaits_verdict(&self) -> bool {
        let Some(awaiting) = self.roster.awaiting else {
            return false;
        };
        let seats = &self.roster.seats;
        for field in self.fields() {
            if field.rank == awaiting {
                let awaited =
                    |index: usize| seats[index].awaited && seats[index].rank() == awaiting;
                let hopeful = |index| field.includes(index) || awaited(index);
                return field.is_empty() || self.bound_among(hopeful).is_some_and(awaited);
            }
            if !field.is_empty() {
                break;
            }
        }
        false
    }
}
