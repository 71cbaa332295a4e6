//! Smooth weighted round-robin: weights 5:1:1 give `a a b a c a a`.
//!
//! One cycle is laid out ahead, so a pick is one step of a counter that all workers share.

use foldhash::HashMap;

use super::{Candidates, MISSES};

/// Weights are scaled down if a cycle would be longer than this, or than this for each backend.
const LONGEST_CYCLE: u64 = 1 << 17;
const TURNS_EACH: u64 = 64;

#[inline]
pub(super) fn pick(candidates: Candidates, mut next_turn: impl FnMut() -> u64) -> Option<usize> {
    let tier = candidates.tier_index();
    let mut turn = 0;
    for _ in 0..MISSES {
        turn = next_turn();
        let index = tier.schedule[(turn % tier.schedule.len() as u64) as usize] as usize;
        if candidates.admits(index) {
            return Some(index);
        }
    }
    let first = (turn / MISSES as u64 % tier.indices.len() as u64) as usize;
    candidates
        .indices_from(first)
        .find(|&index| candidates.admits(index))
}

/// Spaces each backend's turns evenly over the cycle, and staggers backends of equal weight.
pub fn schedule(indices: &[u32], weights: &[u64]) -> Box<[u32]> {
    let total: u64 = weights.iter().sum();
    let divisor = weights.iter().copied().fold(0, gcd).max(1);
    let length = (total / divisor).min(LONGEST_CYCLE.max(TURNS_EACH * weights.len() as u64));
    let turns = |weight: u64| ((weight * length + total / 2) / total).max(1);

    let mut peers: HashMap<u64, (u32, u32)> = HashMap::default();
    for &weight in weights {
        peers.entry(turns(weight)).or_default().1 += 1;
    }
    let mut cycle = Vec::with_capacity(length as usize);
    for (&index, &weight) in indices.iter().zip(weights) {
        let turns = turns(weight);
        let (placed, count) = peers.entry(turns).or_default();
        *placed += 1;
        let phase = f64::from(*placed) / f64::from(*count + 1);
        let moment = |turn| ((turn as f64 + phase) / turns as f64 * f64::from(u32::MAX)) as u64;
        cycle.extend((0..turns).map(|turn| moment(turn) << 32 | u64::from(index)));
    }
    cycle.sort_unstable();
    cycle.into_iter().map(|turn| turn as u32).collect()
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
