//! A moving average of latency that fades with time, in one word.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::time::Time;

/// The time over which a sample's weight falls to 1/e.
const DECAY_MILLIS: f32 = 10_000.0;
/// How far another thread's clock may be ahead of the caller's.
const SKEW_MILLIS: u32 = 60_000;

/// Seconds as an `f32`, and the millisecond at which they were set. Zero is "unmeasured".
///
/// Racing writers may lose a sample, which an average can bear.
#[derive(Default)]
pub struct LatencyEwma(AtomicU64);

impl LatencyEwma {
    /// In seconds, as of the last sample.
    #[inline]
    pub fn last(&self) -> Option<f32> {
        self.read(Time::ZERO).map(|(seconds, _)| seconds)
    }

    /// In seconds, fading toward zero, so that a backend that was slow is tried again in time.
    #[inline]
    pub fn faded(&self, now: Time) -> Option<f32> {
        self.read(now).map(|(seconds, age)| seconds * decay(age))
    }

    pub fn duration(&self) -> Option<Duration> {
        Duration::try_from_secs_f32(self.last()?).ok()
    }

    /// Jumps up to a slow sample, and comes down by degrees.
    #[inline]
    pub fn record_peak(&self, sample: f32, now: Time) {
        match self.read(now) {
            Some((seconds, age)) if sample <= seconds => self.blend(seconds, age, sample, now),
            _ => self.write(sample, now),
        }
    }

    /// Takes a wait that was given up, which shows only that the latency is no less.
    pub fn record_at_least(&self, waited: f32, now: Time) {
        if self.faded(now).is_none_or(|seconds| seconds < waited) {
            self.write(waited, now);
        }
    }

    #[inline]
    pub fn record_mean(&self, sample: f32, now: Time) {
        match self.read(now) {
            Some((seconds, age)) => self.blend(seconds, age, sample, now),
            None => self.write(sample, now),
        }
    }

    pub fn forget(&self) {
        self.0.store(0, Relaxed);
    }

    /// Writes at most once a millisecond, however many samples come.
    #[inline]
    fn blend(&self, seconds: f32, age: u32, sample: f32, now: Time) {
        if age > 0 {
            self.write(sample + (seconds - sample) * decay(age), now);
        }
    }

    #[inline]
    fn read(&self, now: Time) -> Option<(f32, u32)> {
        let word = self.0.load(Relaxed);
        let age = millis(now).wrapping_sub(word as u32);
        let age = if age > u32::MAX - SKEW_MILLIS { 0 } else { age };
        (word != 0).then(|| (f32::from_bits((word >> 32) as u32), age))
    }

    fn write(&self, seconds: f32, now: Time) {
        let bits = u64::from(seconds.max(1e-6).to_bits());
        self.0.store(bits << 32 | u64::from(millis(now)), Relaxed);
    }
}

/// Wraps after 49 days, which only ages are taken across.
#[inline]
fn millis(time: Time) -> u32 {
    (time.as_nanos() / 1_000_000) as u32
}

#[inline]
fn decay(age: u32) -> f32 {
    match age {
        0 => 1.0,
        _ => (age as f32 / -DECAY_MILLIS).exp(),
    }
}
