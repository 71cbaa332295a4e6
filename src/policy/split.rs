//! Splits: exact shares over every round of as many requests as the weights add up to, with each
//! pool's turns spread through the round.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;

use crate::config::{Action, PoolId, Route, Share};

/// How many turns each split has given, by route index.
pub(super) struct Splits(Vec<Option<Arc<AtomicU64>>>);

impl Splits {
    /// A route keeps its count for as long as it keeps its name.
    pub fn new(routes: &[Route], previous: Option<(&[Route], &Splits)>) -> Splits {
        let kept: HashMap<_, _> = (previous.into_iter())
            .flat_map(|(routes, splits)| routes.iter().zip(&splits.0))
            .filter_map(|(route, turns)| Some((&route.name, turns.clone()?)))
            .collect();
        let turns = |route: &Route| {
            matches!(route.action, Action::Split(_))
                .then(|| kept.get(&route.name).cloned().unwrap_or_default())
        };
        Splits(routes.iter().map(turns).collect())
    }

    pub fn take_turn(&self, route: usize) -> u64 {
        let turns = self.0[route].as_ref();
        turns.map_or(0, |turns| turns.fetch_add(1, Ordering::Relaxed))
    }
}

/// The first share takes its turns evenly, as a line is drawn on a grid. The turns that it leaves
/// are numbered anew, and dealt to the other shares in the same way.
pub(super) fn pick(shares: &[Share], turn: u64) -> Option<PoolId> {
    let mut total: u64 = shares.iter().map(|share| u64::from(share.weight)).sum();
    let mut turn = turn.checked_rem(total)?;
    for share in shares {
        let weight = u64::from(share.weight);
        let taken = (turn * weight).div_ceil(total);
        if ((turn + 1) * weight).div_ceil(total) > taken {
            return Some(share.pool);
        }
        turn -= taken;
        total -= weight;
    }
    None
}
