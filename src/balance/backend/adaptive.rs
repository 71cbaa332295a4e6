//! A backend's concurrency limit, found from the gradient of its latency.
//!
//! After each window of replies, `limit *= TOLERANCE * baseline / mean latency`. A backend that
//! queues inside settles at half as much again as it can serve at once, so it is never idle.
//!
//! The baseline is the least mean seen. It rises only when a cut has shown that the latency did
//! not come from the load: the limit is never lowered just to take a measurement.

use std::time::Duration;

pub const START: u32 = 8;
const HIGHEST: f64 = 1_000_000.0;
const TOLERANCE: f64 = 1.5;
const DEEPEST_CUT: f64 = 0.6;
/// A window holds at least the limit's worth of samples, and at least this many.
const FEWEST_SAMPLES: u32 = 20;
/// Past this many it closes however noisy it is.
const MOST_SAMPLES: u32 = 500;
/// The standard error, over the mean, at which a window has measured well enough.
const PRECISION: f64 = 0.05;
/// A mean this many times the last is a change in the backend, not an effect of the limit.
const SHIFT: f64 = 1.2;
/// Concurrency must fall to this share before its effect on latency is judged.
const TELLING_CUT: f64 = 0.75;

pub struct AdaptiveLimit {
    limit: f64,
    /// In seconds.
    baseline: Option<f64>,
    first_reply: Option<f64>,
    window: Window,
    /// Samples still to come from work that began under the previous limit.
    stale: u32,
    last_mean: f64,
    /// Where the present run of cuts began.
    before_cuts: Option<Measure>,
}

#[derive(Default)]
struct Window {
    samples: u32,
    abandoned: u32,
    seconds: f64,
    squares: f64,
    active: f64,
    peak: u32,
}

#[derive(Clone, Copy)]
struct Measure {
    mean: f64,
    deviation: f64,
    /// Of the mean.
    error: f64,
    concurrency: f64,
}

impl Window {
    fn measure(&self) -> Measure {
        let samples = f64::from(self.samples);
        let mean = self.seconds / samples;
        let deviation = (self.squares / samples - mean * mean).max(0.0).sqrt();
        Measure {
            mean,
            deviation,
            error: deviation / samples.sqrt(),
            concurrency: self.active / samples,
        }
    }
}

impl AdaptiveLimit {
    pub fn new(limit: u32) -> AdaptiveLimit {
        AdaptiveLimit {
            limit: f64::from(limit),
            baseline: None,
            first_reply: None,
            window: Window::default(),
            stale: 0,
            last_mean: 0.0,
            before_cuts: None,
        }
    }

    pub fn limit(&self) -> u32 {
        self.limit.ceil() as u32
    }

    /// Takes the time until a reply or, if not `answered`, until the wait for one was given up.
    pub fn record(&mut self, elapsed: Duration, answered: bool, active: u32) {
        if self.stale > 0 {
            self.stale -= 1;
            return;
        }
        let seconds = elapsed.as_secs_f64().max(1e-6);
        let Some(first_reply) = self.first_reply else {
            (self.first_reply, self.stale) = (Some(seconds), active.saturating_sub(1).min(START));
            return;
        };
        let window = &mut self.window;
        window.samples += 1;
        window.abandoned += u32::from(!answered);
        window.seconds += seconds;
        window.squares += seconds * seconds;
        window.active += f64::from(active);
        window.peak = window.peak.max(active);
        if window.samples < FEWEST_SAMPLES.max(window.peak) {
            return;
        }
        let now = window.measure();
        let baseline = self.baseline.unwrap_or_else(|| now.unqueued(first_reply));
        let excess = (now.mean - now.tolerance() * baseline) / now.error;
        let is_clear = !(-1.5..3.0).contains(&excess);
        if is_clear || now.error <= PRECISION * now.mean || window.samples >= MOST_SAMPLES {
            let before = self.limit();
            self.adjust(now, baseline);
            self.last_mean = now.mean;
            self.window = Window::default();
            // `active` cannot be trusted further: some of it may be streams that have replied.
            self.stale = match self.limit() == before {
                true => 0,
                false => active.min(MOST_SAMPLES),
            };
        }
    }

    fn adjust(&mut self, now: Measure, baseline: f64) {
        let peak = f64::from(self.window.peak);
        // A short window may just have missed the slow requests.
        let trust = (f64::from(self.window.samples) / f64::from(MOST_SAMPLES)).min(1.0);
        let mut baseline = baseline - trust * (baseline - now.mean - 2.0 * now.error).max(0.0);
        // Such a mean shows only how patient the clients are.
        let mostly_abandoned = self.window.abandoned * 2 > self.window.samples;
        if !mostly_abandoned && (peak <= 1.0 || self.cuts_were_useless(now)) {
            baseline = now.mean + now.error;
            let undone = self.before_cuts.map_or(0.0, |before| before.concurrency);
            self.limit = self.limit.max(undone);
        }
        self.baseline = Some(baseline);
        let gradient = match mostly_abandoned {
            true => DEEPEST_CUT,
            false => (now.tolerance() * baseline / now.mean).clamp(DEEPEST_CUT, TOLERANCE),
        };
        if gradient >= 1.0 {
            self.before_cuts = None;
            // A limit far above what is used would have to be cut many times before it held.
            self.limit = (self.limit * gradient).min(self.limit.max(2.0 * peak).min(HIGHEST));
            return;
        }
        let latency_followed = |before: &Measure| {
            now.concurrency <= TELLING_CUT * before.concurrency
                && now.mean + now.error < before.halfway_to(now)
        };
        if mostly_abandoned || now.mean - now.error > SHIFT * self.last_mean {
            self.before_cuts = None;
        } else if self.before_cuts.as_ref().is_none_or(latency_followed) {
            self.before_cuts = Some(now);
        }
        self.limit = (self.limit * gradient).clamp(1.0, peak.max(1.0));
    }

    /// Whether concurrency has fallen a good way while latency has stayed where it was.
    fn cuts_were_useless(&self, now: Measure) -> bool {
        self.before_cuts.is_some_and(|before| {
            now.concurrency <= TELLING_CUT * before.concurrency
                && now.mean - now.error > before.halfway_to(now) + before.error
                && now.mean - now.error <= SHIFT * before.mean
        })
    }
}

impl Measure {
    /// Waiting in line delays all requests alike. Latencies that are spread wider than their mean
    /// come from a mix of cheap and costly requests, whose mean wanders by itself.
    fn tolerance(&self) -> f64 {
        TOLERANCE * (self.deviation / self.mean).powi(2).max(1.0)
    }

    /// The first baseline. The very first reply met no queue: if it stands out from a window,
    /// the backend was overloaded from the start.
    fn unqueued(&self, first_reply: f64) -> f64 {
        match first_reply < self.mean - 2.0 * self.deviation {
            true => first_reply.max(self.mean / self.concurrency.max(1.0)),
            false => self.mean + self.error,
        }
    }

    /// Between no change and the latency to expect at `later`'s concurrency if all of it is queueing.
    fn halfway_to(&self, later: Measure) -> f64 {
        self.mean * (later.concurrency / self.concurrency).sqrt()
    }
}
