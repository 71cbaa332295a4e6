//! The cheapest of a few backends, at peak-EWMA latency × (work in flight + 1) ÷ weight.

use std::time::Duration;

use rand::Rng;

use super::{Field, power_of_two};
use crate::balance::backend::Backend;
use crate::time::Time;

/// The pool's mean in seconds, until there is one.
const UNKNOWN_MEAN: f32 = 0.001;
/// An error counts as at most 2 to this power times the pool's mean.
const MAX_DOUBLINGS: u8 = 10;

#[inline]
pub(super) fn pick(field: Field, choices: usize, now: Time, rng: &mut impl Rng) -> Option<usize> {
    let cost = |index| {
        let seat = field.seat(index);
        let backend = &seat.backend;
        let latency = backend.latency.faded(now);
        latency.unwrap_or_else(|| pool_mean(backend)) * (backend.load() + 1) as f32
            / seat.weight as f32
    };
    power_of_two::best_of(field, choices, rng, |_| false, |a, b| cost(a) < cost(b))
}

/// The latency in seconds that an error counts as, or a backend that fails fast would draw all
/// the traffic. It doubles with each error in a row, so a stray one does little harm.
pub fn penalty(backend: &Backend, errors_in_row: u8, elapsed: Duration) -> f32 {
    let factor = f32::from(1u16 << errors_in_row.min(MAX_DOUBLINGS));
    (pool_mean(backend) * factor).max(elapsed.as_secs_f32())
}

fn pool_mean(backend: &Backend) -> f32 {
    backend.signals.mean_latency.last().unwrap_or(UNKNOWN_MEAN)
}
