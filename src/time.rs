//! A point in monotonic time, as a plain number.
//!
//! Decisions take the time as an argument, so that tests and the simulator can supply their own.
//! The running proxy reads it from `net::clock`.

use std::ops::Add;
use std::time::Duration;

/// Nanoseconds since an arbitrary start. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    pub const ZERO: Time = Time(0);
    /// The deadline of a timeout that is off.
    pub const NEVER: Time = Time(u64::MAX);

    pub const fn from_nanos(nanos: u64) -> Time {
        Time(nanos)
    }

    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    /// Zero if `earlier` is in fact later, as another thread's reading can be.
    pub const fn since(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// When a timeout that starts now runs out.
    pub fn deadline(self, timeout: Option<Duration>) -> Time {
        timeout.map_or(Time::NEVER, |timeout| self + timeout)
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, duration: Duration) -> Time {
        let nanos = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
        Time(self.0.saturating_add(nanos))
    }
}
