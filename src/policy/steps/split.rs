//! The step that picks a side of a `split`: exact shares over every round of as many requests as the weights add up to, with each
//! pool's turns spread through the round.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;

use super::StepContext;
use crate::config::{Action, PoolId, Route, Share};

/// How many turns each split has given, by route index.
pub struct Splits(Vec<Option<Arc<AtomicU64>>>);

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

    pub fn run(&self, route: Option<&Route>, context: &mut StepContext) {
        let decision = &mut *context.decision;
        if !decision.follows_write {
            decision.pool = self.pool(route, decision.route, context.is_usable, context.dry_run);
        }
    }

    /// The pool whose turn it is on the route of that `index`, if that is a split.
    ///
    /// The turn of a pool with no usable backend goes to the largest share that has one. A smaller
    /// share never takes a larger one's: a canary could not carry it.
    pub fn pool(
        &self,
        route: Option<&Route>,
        index: usize,
        is_usable: &dyn Fn(PoolId) -> bool,
        dry_run: bool,
    ) -> Option<PoolId> {
        let (Action::Split(shares), Some(turns)) = (&route?.action, &self.0[index]) else {
            return None;
        };
        let turn = turns.fetch_add(u64::from(!dry_run), Ordering::Relaxed);
        let picked = pick(shares, turn)?;
        if is_usable(picked.pool) {
            return Some(picked.pool);
        }
        let able = |share: &&Share| share.weight >= picked.weight && is_usable(share.pool);
        let largest = shares.iter().filter(able).max_by_key(|share| share.weight);
        Some(largest.unwrap_or(picked).pool)
    }
}

/// The first share takes its turns evenly, as a line is drawn on a grid. The turns that it leaves
/// are numbered anew, and dealt to the other shares in the same way.
pub fn pick(shares: &[Share], turn: u64) -> Option<&Share> {
    let mut total: u64 = shares.iter().map(|share| u64::from(share.weight)).sum();
    let mut turn = turn.checked_rem(total)?;
    for share in shares {
        let weight = u64::from(share.weight);
        let taken = (turn * weight).div_ceil(total);
        if ((turn + 1) * weight).div_ceil(total) > taken {
            return Some(share);
        }
        turn -= taken;
        total -= weight;
    }
    None
}
