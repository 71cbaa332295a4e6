//! The process's monotonic clock.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::time::Time;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The time at [`START`]. State taken over in an upgrade is older than the process.
const FIRST: Time = Time::from_nanos(Duration::from_hours(10 * 365 * 24).as_nanos() as u64);

#[inline]
pub fn now() -> Time {
    FIRST + START.elapsed()
}

/// The same moment, for tokio's timers.
pub fn instant(time: Time) -> tokio::time::Instant {
    (*START + time.since(FIRST)).into()
}
