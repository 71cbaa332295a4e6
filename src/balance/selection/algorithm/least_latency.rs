//! The cheapest of a few backends, at peak-EWMA latency × (work in flight + 1) ÷ weight.

use rand::Rng;

use super::{Candidates, power_of_two};
use crate::time::Time;

#[inline]
pub(super) fn pick(
    candidates: Candidates,
    choices: usize,
    now: Time,
    rng: &mut impl Rng,
) -> Option<usize> {
    let cost = |index| {
        let entry = candidates.entry(index);
        let backend = &entry.backend;
        let latency = backend.latency.faded(now);
        latency.unwrap_or_else(|| backend.pool_latency()) * (backend.load() + 1) as f32
            / entry.weight as f32
    };
    power_of_two::best_of(
        candidates,
        choices,
        rng,
        |_| false,
        |a, b| cost(a) < cost(b),
    )
}
