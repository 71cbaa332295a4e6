//! The retry budget, which keeps retries from multiplying the load on a failing pool.

use std::time::Duration;

use rand::{Rng, RngExt};

use crate::time::Time;

/// Retries a second that any pool may make, however little traffic it has.
const FLOOR: f64 = 10.0;
/// Unspent credit falls to 1/e in this many seconds.
const MEMORY_SECONDS: f64 = 10.0;

const FIRST_BACKOFF: Duration = Duration::from_millis(25);
const LONGEST_BACKOFF: Duration = Duration::from_millis(250);

pub struct RetryBudget {
    /// Earned by requests.
    credit: f64,
    /// Earned by time: at most one second's worth.
    allowance: f64,
    settled: Time,
}

impl RetryBudget {
    pub fn new(now: Time) -> RetryBudget {
        RetryBudget {
            credit: 0.0,
            allowance: FLOOR,
            settled: now,
        }
    }

    /// Adds what `requests` and the time since the last call have earned.
    pub fn settle(&mut self, requests: u64, fraction: f64, now: Time) {
        let seconds = now.since(self.settled).as_secs_f64();
        self.settled = self.settled.max(now);
        self.credit = self.credit * (-seconds / MEMORY_SECONDS).exp() + requests as f64 * fraction;
        self.allowance = (self.allowance + seconds * FLOOR).min(FLOOR);
    }

    pub fn spend(&mut self) -> bool {
        let mut purses = [&mut self.allowance, &mut self.credit].into_iter();
        let purse = purses.find(|purse| **purse >= 1.0);
        purse.map(|purse| *purse -= 1.0).is_some()
    }
}

/// How long to wait before the same backend is tried again, after `failed` attempts.
pub fn backoff(failed: usize, rng: &mut impl Rng) -> Duration {
    let doublings = failed.saturating_sub(1).min(8);
    let ceiling = (FIRST_BACKOFF * (1 << doublings)).min(LONGEST_BACKOFF);
    rng.random_range(ceiling / 2..=ceiling)
}
