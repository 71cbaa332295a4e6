//! A draw with odds by weight.

use rand::Rng;

use super::{Candidates, MISSES};

#[inline]
pub(super) fn pick(candidates: Candidates, rng: &mut impl Rng) -> Option<usize> {
    draw_where(candidates, rng, |index| candidates.admits(index))
}

/// Draws until `wanted` holds. It finds a backend if there is one, however few are wanted.
#[inline]
pub(super) fn draw_where(
    candidates: Candidates,
    rng: &mut impl Rng,
    wanted: impl Fn(usize) -> bool,
) -> Option<usize> {
    for _ in 0..MISSES {
        let index = candidates.draw(rng);
        if wanted(index) {
            return Some(index);
        }
    }
    let mut rest = candidates.indices_from(candidates.tier_index().draw(rng));
    rest.find(|&index| wanted(index))
}
