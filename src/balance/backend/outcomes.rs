//! How a backend's attempts end, as counters that leases raise and the tick gathers.

use std::ops::AddAssign;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use super::latency::{from_log, to_log};
use super::responses::{Replies, ResponseTotals, Responses};

/// Each attempt is counted once, in `timed` or in `untimed`: at its reply's head, or else at its end.
#[derive(Default)]
#[repr(C)]
pub struct Outcomes {
    /// A count in the low half, and the sum of their latencies' logarithms in the high. Both wrap.
    timed: AtomicU64,
    untimed: AtomicU32,
    slow: AtomicU32,
    /// The leases that have ended. It wraps.
    pub finished: AtomicU32,
    pub replies: Replies,
    pub responses: Responses,
    gathered_timed: AtomicU64,
    gathered_untimed: AtomicU32,
    errors: AtomicU32,
    silent: AtomicU32,
    silent_micros: AtomicU64,
    failed_keys: AtomicU64,
    repeated_errors: AtomicU32,
    repeated_silences: AtomicU32,
    /// The last three different keys that failed, a byte each. A race loses one, which is harmless.
    recent_keys: AtomicU32,
}

/// The outcomes of some span of time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub attempts: u64,
    /// Replies below 400. Only their latency says how fast a backend works.
    pub timed: u64,
    /// Those of `timed` that were slow for the pool.
    pub slow: u64,
    pub errors: u64,
    /// Waits for a reply that were given up.
    pub silent: u64,
    /// One bit for each key among the errors and silences, of 64 that keys hash to.
    pub failed_keys: u64,
    /// Those of `errors`, and of `silent`, whose key had [failed lately](Outcomes::failed_lately).
    pub repeated_errors: u64,
    pub repeated_silences: u64,
    log_latencies: u64,
    silent_micros: u64,
}

impl Outcomes {
    /// How many of its first bytes a request may write, unless it fails or gets a 5xx.
    pub const WRITTEN: usize = std::mem::offset_of!(Outcomes, replies) + Replies::BELOW_500;

    /// Goes on from `attempts` that are over.
    pub fn after(attempts: u64, totals: ResponseTotals) -> Outcomes {
        Outcomes {
            finished: AtomicU32::new(attempts as u32),
            replies: totals.into(),
            responses: totals.into(),
            untimed: AtomicU32::new(attempts as u32),
            gathered_untimed: AtomicU32::new(attempts as u32),
            ..Outcomes::default()
        }
    }

    /// The attempts ever counted. It wraps.
    #[inline]
    pub fn attempts(&self) -> u32 {
        (self.timed.load(SeqCst) as u32).wrapping_add(self.untimed.load(SeqCst))
    }

    #[inline]
    pub fn count_timed(&self, seconds: f32, is_slow: bool) {
        self.timed
            .fetch_add(u64::from(to_log(seconds)) << 32 | 1, SeqCst);
        if is_slow {
            self.slow.fetch_add(1, Relaxed);
        }
    }

    #[inline]
    pub fn count_untimed(&self) {
        self.untimed.fetch_add(1, SeqCst);
    }

    pub fn count_error(&self, key: u8) {
        self.errors.fetch_add(1, Relaxed);
        self.count_key(key, &self.repeated_errors);
    }

    pub fn count_silence(&self, key: u8, waited: Duration) {
        self.silent.fetch_add(1, Relaxed);
        self.silent_micros
            .fetch_add(waited.as_micros() as u64, Relaxed);
        self.count_key(key, &self.repeated_silences);
    }

    fn count_key(&self, key: u8, repeats: &AtomicU32) {
        self.failed_keys.fetch_or(1 << (key % 64), Relaxed);
        if self.failed_lately(key) {
            repeats.fetch_add(1, Relaxed);
        } else {
            let recent = self.recent_keys.load(Relaxed) << 8 | u32::from(key);
            self.recent_keys.store(recent, Relaxed);
        }
    }

    /// Whether `key` is among the last three that failed.
    pub fn failed_lately(&self, key: u8) -> bool {
        self.recent_keys.load(Relaxed).to_le_bytes()[..3].contains(&key)
    }

    /// What has been counted since the last call, if any attempt has. For one caller at a time.
    pub fn gather(&self) -> Option<Counts> {
        let (timed, untimed) = (self.timed.load(Relaxed), self.untimed.load(Relaxed));
        let new_timed = timed.wrapping_sub(self.gathered_timed.load(Relaxed));
        let new_untimed = untimed.wrapping_sub(self.gathered_untimed.load(Relaxed));
        if new_timed == 0 && new_untimed == 0 {
            return None;
        }
        self.gathered_timed.store(timed, Relaxed);
        self.gathered_untimed.store(untimed, Relaxed);
        let timed = u64::from(new_timed as u32);
        let counts = Counts {
            attempts: timed + u64::from(new_untimed),
            timed,
            slow: self.slow.swap(0, Relaxed).into(),
            errors: self.errors.swap(0, Relaxed).into(),
            silent: self.silent.swap(0, Relaxed).into(),
            failed_keys: self.failed_keys.swap(0, Relaxed),
            repeated_errors: self.repeated_errors.swap(0, Relaxed).into(),
            repeated_silences: self.repeated_silences.swap(0, Relaxed).into(),
            log_latencies: new_timed >> 32,
            silent_micros: self.silent_micros.swap(0, Relaxed),
        };
        self.responses.add(&counts, &self.replies);
        Some(counts)
    }
}

impl Counts {
    /// Attempts that ended in neither an error nor silence.
    pub fn answered(&self) -> u64 {
        self.attempts.saturating_sub(self.errors + self.silent)
    }

    /// The geometric mean of the timed replies, in seconds.
    pub fn latency(&self) -> Option<f64> {
        let log = self.log_latencies.checked_div(self.timed)?;
        Some(from_log(log as u32).into())
    }

    /// The mean of the waits that were given up, in seconds.
    pub fn patience(&self) -> Option<f64> {
        Some(self.silent_micros.checked_div(self.silent)? as f64 / 1e6)
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Counts) {
        self.attempts += more.attempts;
        self.timed += more.timed;
        self.slow += more.slow;
        self.errors += more.errors;
        self.silent += more.silent;
        self.failed_keys |= more.failed_keys;
        self.repeated_errors += more.repeated_errors;
        self.repeated_silences += more.repeated_silences;
        self.log_latencies += more.log_latencies;
        self.silent_micros = self.silent_micros.saturating_add(more.silent_micros);
    }
}

/// Whether replies had grown as slow as a queue makes them, just before clients start giving up.
/// A hang or a long poll gives no such warning.
pub fn was_queueing(last_latency: f64, patience: f64) -> bool {
    3.0 * last_latency >= patience
}
