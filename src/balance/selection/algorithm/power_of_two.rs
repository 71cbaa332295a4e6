//! The least loaded of a few distinct backends, drawn by weight.
//!
//! A tie goes to the one drawn first, so an idle pool's shares follow its weights.

use rand::Rng;
use smallvec::SmallVec;

use super::{Candidates, random};

/// Past this many choices, rivals are taken in a row from a random place, which keeps them distinct
/// at no cost.
const MOST_DRAWS: usize = 16;

#[inline]
pub(super) fn pick(candidates: Candidates, choices: usize, rng: &mut impl Rng) -> Option<usize> {
    let is_idle = |index| candidates.entry(index).backend.load() == 0;
    best_of(candidates, choices, rng, is_idle, |a, b| {
        candidates.is_lighter(a, b)
    })
}

/// Draws up to `choices` backends with room, and stops early at one that is `unbeatable`.
///
/// A backend that is failing wins only as the first drawn, which is its plain share. A slow one is
/// not counted among the choices, so two slow ones are never all that there is to choose from.
#[inline]
pub(super) fn best_of(
    candidates: Candidates,
    choices: usize,
    rng: &mut impl Rng,
    unbeatable: impl Fn(usize) -> bool,
    is_better: impl Fn(usize, usize) -> bool,
) -> Option<usize> {
    let backend = |index| &candidates.entry(index).backend;
    let is_better = |rival, best| is_better(rival, best) && !backend(rival).is_failing();
    let mut best = random::pick(candidates, rng)?;
    if choices > MOST_DRAWS {
        let others = candidates.indices_from(candidates.tier_index().draw(rng));
        let rivals = others.filter(|&index| index != best && candidates.admits(index));
        let better = |best, rival| if is_better(rival, best) { rival } else { best };
        return Some(rivals.take(choices - 1).fold(best, better));
    }
    let mut drawn = SmallVec::<[usize; MOST_DRAWS]>::new();
    drawn.push(best);
    let most = MOST_DRAWS.min(candidates.tier_index().indices.len());
    let is_slow = |index| backend(index).slowdown.factor() > 1;
    let mut wanted = choices + usize::from(choices > 1 && is_slow(best));
    while drawn.len() < wanted.min(most) && !unbeatable(best) {
        let is_new = |index| !drawn.contains(&index) && candidates.admits(index);
        let Some(rival) = random::draw_where(candidates, rng, is_new) else {
            break;
        };
        drawn.push(rival);
        wanted += usize::from(is_slow(rival));
        if is_better(rival, best) {
            best = rival;
        }
    }
    Some(best)
}
