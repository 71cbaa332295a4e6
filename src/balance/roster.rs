//! Who takes work and at what weight: the immutable view that selection reads.
//!
//! A roster may still list a backend that has just gone, so selection also checks its gate.

use std::sync::Arc;

use rand::{Rng, RngExt};
use rand_distr::weighted::WeightedAliasIndex;

use super::algorithm::round_robin;
use super::backend::Backend;
use super::health::State;
use super::layout::Layout;
use crate::config::Algorithm;

/// The groups that a request turns to, in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rank {
    Primary,
    Backup,
    /// Ejected backends, which are better than nobody.
    LastResort,
}

pub(super) struct Roster {
    pub layout: Arc<Layout>,
    /// In the order of the layout's members.
    pub seats: Box<[Seat]>,
    tiers: [Tier; 3],
    /// The first rank that has a backend whose first verdict requests wait for.
    pub awaiting: Option<Rank>,
    pub heaviest: u32,
}

pub(super) struct Seat {
    pub backend: Arc<Backend>,
    /// The configured weight times the step that slow start has reached.
    pub weight: u32,
    pub state: State,
    pub backup: bool,
    pub awaited: bool,
}

impl Seat {
    #[inline]
    pub fn is_in(&self, rank: Rank) -> bool {
        match rank {
            Rank::LastResort => matches!(self.state, State::Ejected | State::Trial),
            _ => matches!(self.state, State::Up | State::Trial) && self.rank() == rank,
        }
    }

    #[inline]
    pub fn rank(&self) -> Rank {
        match self.backup {
            true => Rank::Backup,
            false => Rank::Primary,
        }
    }
}

impl Roster {
    pub fn new(layout: Arc<Layout>, seats: Box<[Seat]>) -> Roster {
        let rotates = layout.settings.algorithm == Algorithm::RoundRobin;
        let ranks = [Rank::Primary, Rank::Backup, Rank::LastResort];
        let awaited = |rank: &Rank| seats.iter().any(|s| s.awaited && s.rank() == *rank);
        Roster {
            tiers: ranks.map(|rank| Tier::new(&seats, rank, rotates)),
            awaiting: ranks.into_iter().find(awaited),
            heaviest: seats.iter().map(|seat| seat.weight).max().unwrap_or(1),
            layout,
            seats,
        }
    }

    #[inline]
    pub fn tier(&self, rank: Rank) -> &Tier {
        &self.tiers[rank as usize]
    }

    /// The seat of a backend that is still a member.
    pub fn index_of(&self, backend: &Backend) -> Option<usize> {
        let index = *self.layout.by_name.get(&backend.name_hash)?;
        (self.seats[index].backend.id() == backend.id()).then_some(index)
    }
}

/// The seats of one rank.
pub(super) struct Tier {
    pub indices: Box<[u32]>,
    pub total_weight: u64,
    /// One cycle of turns, for round-robin.
    pub schedule: Box<[u32]>,
    /// `None` if all weigh the same.
    alias: Option<WeightedAliasIndex<u64>>,
}

impl Tier {
    fn new(seats: &[Seat], rank: Rank, rotates: bool) -> Tier {
        let listed = (0..).zip(seats).filter(|(_, seat)| seat.is_in(rank));
        let (indices, weights): (Vec<u32>, Vec<u64>) = listed
            .map(|(index, seat)| (index, u64::from(seat.weight)))
            .unzip();
        let uneven = weights.iter().any(|&weight| weight != weights[0]);
        Tier {
            total_weight: weights.iter().sum(),
            schedule: match rotates {
                true => round_robin::schedule(&indices, &weights),
                false => Box::default(),
            },
            alias: uneven
                .then(|| WeightedAliasIndex::new(weights).ok())
                .flatten(),
            indices: indices.into(),
        }
    }

    /// A position in `indices`, with odds by weight. The tier must not be empty.
    #[inline]
    pub fn draw(&self, rng: &mut impl Rng) -> usize {
        match &self.alias {
            Some(alias) => rng.sample(alias),
            None => ((u64::from(rng.next_u32()) * self.indices.len() as u64) >> 32) as usize,
        }
    }
}
