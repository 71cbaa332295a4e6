//! Measures of latency that threads share without a lock.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};
use std::time::Duration;

use crate::time::Time;

/// The time over which a sample's weight falls to 1/e.
const DECAY_MILLIS: f32 = 10_000.0;
/// How far another thread's clock may be ahead of the caller's.
const SKEW_MILLIS: u32 = 60_000;

/// A moving average that fades with time: seconds as an `f32`, and the millisecond at which they were set. Zero is "unmeasured".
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

/// A percentile is taken from at least this many samples, and older ones fade past this many.
const FEWEST_SAMPLES: u64 = 20;
const MOST_SAMPLES: u64 = 2000;
/// Enough for [`to_log`] of ten years.
const BUCKETS: usize = 50 * 16;

/// The 95th percentile of recent samples. It takes no memory until there is one.
#[derive(Default)]
pub struct Percentile95 {
    buckets: OnceLock<Box<[AtomicU32]>>,
    nanos: AtomicU64,
}

impl Percentile95 {
    /// As of the last update, rounded up by at most 6%.
    pub fn get(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.nanos.load(Relaxed))).filter(|it| !it.is_zero())
    }

    pub fn record(&self, seconds: f32) {
        let buckets =
            (self.buckets).get_or_init(|| (0..BUCKETS).map(|_| AtomicU32::new(0)).collect());
        buckets[(to_log(seconds) as usize).min(BUCKETS - 1)].fetch_add(1, Relaxed);
    }

    /// For one caller at a time.
    pub fn update(&self) {
        let buckets = self.buckets.get().map_or(&[][..], |buckets| buckets);
        let counts = || buckets.iter().map(|count| u64::from(count.load(Relaxed)));
        let (total, mut seen) = (counts().sum::<u64>(), 0);
        let reaches_95 = |count| {
            seen += count;
            seen * 100 >= total * 95
        };
        if let Some(bucket) = counts()
            .position(reaches_95)
            .filter(|_| total >= FEWEST_SAMPLES)
        {
            self.nanos
                .store((from_log(bucket as u32 + 1) * 1e9) as u64, Relaxed);
        }
        if total > MOST_SAMPLES {
            // What rounding drops from one bucket is carried to the next, or a thin tail would vanish.
            let mut carried = 0;
            for (bucket, count) in buckets.iter().zip(counts()) {
                carried += count * (total - MOST_SAMPLES / 2);
                bucket.fetch_sub((carried / total).min(count) as u32, Relaxed);
                carried %= total;
            }
        }
    }
}

/// How many times slower than its peers a latency outlier is. Each of its requests then weighs as that many.
#[derive(Default)]
pub struct Slowdown(AtomicU16);

impl Slowdown {
    const SUSPENDED: u16 = 1 << 15;

    pub fn get(&self) -> Option<u16> {
        Some(self.0.load(Relaxed) & !Self::SUSPENDED).filter(|&factor| factor > 1)
    }

    /// What selection goes by: 1 for no slowdown.
    #[inline]
    pub fn factor(&self) -> u64 {
        match self.0.load(Relaxed) {
            factor @ 2..Self::SUSPENDED => factor.into(),
            _ => 1,
        }
    }

    /// A new factor leaves it suspended if it was.
    pub fn set(&self, factor: Option<u16>) {
        let suspended = self.0.load(Relaxed) & Self::SUSPENDED;
        let word = factor.map_or(0, |factor| factor.min(Self::SUSPENDED - 1) | suspended);
        self.0.store(word, Relaxed);
    }

    /// Lets the backend compete as an equal until [`Slowdown::resume`], so that it is measured again.
    pub fn suspend(&self) {
        self.0.fetch_or(Self::SUSPENDED, Relaxed);
    }

    #[inline]
    pub fn resume(&self) {
        if self.0.load(Relaxed) >= Self::SUSPENDED {
            self.0.fetch_and(!Self::SUSPENDED, Relaxed);
        }
    }
}

/// The top bits of 2^-20, about a microsecond, as an `f32`.
const LOG_OF_LEAST: u32 = (127 - 20) * 16;

/// Sixteen steps to each doubling, from about a microsecond: a float's exponent and four bits more.
#[inline]
pub fn to_log(seconds: f32) -> u32 {
    (seconds.to_bits() >> 19).saturating_sub(LOG_OF_LEAST)
}

/// The least seconds that [`to_log`] gives `log` for.
pub fn from_log(log: u32) -> f32 {
    f32::from_bits((log.min(BUCKETS as u32) + LOG_OF_LEAST) << 19)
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
