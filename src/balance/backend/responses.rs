//! A backend's replies and errors since it was added, for reports. Balancing does not read them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use http::StatusCode;
use parking_lot::Mutex;

use super::outcomes::Counts;
use crate::failure::ErrorKind;

/// The low halves of the counts of replies, from 2xx to 5xx. So they fit beside what a request
/// writes anyway.
#[derive(Default)]
pub struct Replies([AtomicU32; 4]);

#[derive(Default)]
pub struct Responses {
    /// The whole counts of [`Replies`], as of the last tick.
    by_class: [AtomicU64; 4],
    errors: AtomicU64,
    timed: AtomicU64,
    timed_micros: AtomicU64,
    last_error: Mutex<Option<ErrorKind>>,
}

/// What [`Responses`] has counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct ResponseTotals {
    pub attempts: u64,
    /// From 2xx to 5xx. A 101 is among the first.
    pub by_class: [u64; 4],
    /// Attempts that got a 5xx or a gRPC status of that class, or that failed by the backend's fault.
    pub errors: u64,
    pub last_error: Option<ErrorKind>,
    /// The replies below 400 up to the last tick, and about how long they took together.
    pub timed: u64,
    pub timed_micros: u64,
}

impl Replies {
    /// The bytes that count the classes below 500.
    pub const BELOW_500: usize = size_of::<[AtomicU32; 3]>();

    #[inline]
    pub fn count(&self, status: StatusCode) {
        let class = (status.as_u16() / 100).clamp(2, 5);
        self.0[usize::from(class - 2)].fetch_add(1, Relaxed);
    }
}

impl Responses {
    #[cold]
    pub fn count_error(&self, kind: ErrorKind) {
        // If it is locked, another error is being noted, or this one's predecessor read.
        if let Some(mut last) = self.last_error.try_lock() {
            *last = Some(kind);
        }
        self.errors.fetch_add(1, Relaxed);
    }

    fn replies_of(&self, class: usize, replies: &Replies) -> u64 {
        let known = self.by_class[class].load(Acquire);
        known + u64::from(replies.0[class].load(Relaxed).wrapping_sub(known as u32))
    }

    /// Takes in what a tick has gathered.
    pub fn add(&self, counts: &Counts, replies: &Replies) {
        for (class, total) in self.by_class.iter().enumerate() {
            total.store(self.replies_of(class, replies), Release);
        }
        if let Some(seconds) = counts.latency() {
            let micros = seconds * 1e6 * counts.timed as f64;
            self.timed.fetch_add(counts.timed, Relaxed);
            self.timed_micros.fetch_add(micros as u64, Relaxed);
        }
    }

    pub fn totals(&self, attempts: u64, replies: &Replies) -> ResponseTotals {
        let errors = self.errors.load(Relaxed);
        ResponseTotals {
            attempts,
            by_class: std::array::from_fn(|class| self.replies_of(class, replies)),
            errors,
            last_error: (errors > 0).then(|| *self.last_error.lock()).flatten(),
            timed: self.timed.load(Relaxed),
            timed_micros: self.timed_micros.load(Relaxed),
        }
    }
}

impl From<ResponseTotals> for Replies {
    fn from(totals: ResponseTotals) -> Replies {
        Replies(totals.by_class.map(|count| AtomicU32::new(count as u32)))
    }
}

impl From<ResponseTotals> for Responses {
    fn from(totals: ResponseTotals) -> Responses {
        Responses {
            by_class: totals.by_class.map(AtomicU64::new),
            errors: totals.errors.into(),
            timed: totals.timed.into(),
            timed_micros: totals.timed_micros.into(),
            last_error: Mutex::new(totals.last_error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_goes_on_past_its_low_half() {
        let before = ResponseTotals {
            by_class: [u32::MAX.into(), 0, 0, 0],
            ..ResponseTotals::default()
        };
        let (replies, responses) = (Replies::from(before), Responses::from(before));
        for expected in [1 << 32, (1 << 32) + 1] {
            replies.count(StatusCode::OK);
            assert_eq!(responses.totals(0, &replies).by_class, [expected, 0, 0, 0]);
            responses.add(&Counts::default(), &replies);
        }
    }
}
