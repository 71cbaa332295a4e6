//! The process's monotonic clock.

use std::sync::LazyLock;
use std::time::Instant;

use crate::time::Time;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

pub fn now() -> Time {
    Time::ZERO + START.elapsed()
}

/// The same moment, for tokio's timers.
pub fn instant(time: Time) -> tokio::time::Instant {
    (*START + time.since(Time::ZERO)).into()
}
