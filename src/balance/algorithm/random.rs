//! A draw with odds by weight.

use rand::Rng;

use super::{Field, MISSES};

#[inline]
pub(super) fn pick(field: Field, rng: &mut impl Rng) -> Option<usize> {
    draw_where(field, rng, |index| field.admits(index))
}

/// Draws until `wanted` holds. It finds a backend if there is one, however few are wanted.
#[inline]
pub(super) fn draw_where(
    field: Field,
    rng: &mut impl Rng,
    wanted: impl Fn(usize) -> bool,
) -> Option<usize> {
    for _ in 0..MISSES {
        let index = field.draw(rng);
        if wanted(index) {
            return Some(index);
        }
    }
    let mut rest = field.indices_from(field.tier().draw(rng));
    rest.find(|&index| wanted(index))
}
