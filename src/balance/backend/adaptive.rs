//! A backend's concurrency limit, found from the gradient of its latency.
//!
//! There is no limit until latency has risen, and a test cut has shown that it follows the
//! concurrency. Slow replies, costlier requests and bursts fail that test. From then on, after each
//! window of replies, `limit *= TOLERANCE * baseline / mean latency`. A backend that queues inside
//! settles at half as much again as it can serve at once, so it is never idle.
//!
//! The baseline is the least mean seen. It rises only when a cut has shown that the latency did
//! not come from the load.

use crate::time::Time;

/// A backend with no more than this in flight is not tested, and none is held to less untested.
const UNTESTED: u32 = 8;
/// Replies that began among no more than this many met little queue.
const LIGHT_LOAD: u32 = 4;
/// The replies in a row that show a backend to have worked off its backlog.
const DRAINED_AFTER: u32 = 5;
const HIGHEST: f64 = 1_000_000.0;
const TOLERANCE: f64 = 1.5;
const DEEPEST_CUT: f64 = 0.6;
const SLOWEST_GROWTH: f64 = 1.05;
/// A window holds at least the limit's worth of samples, and at least this many.
const FEWEST_SAMPLES: u32 = 20;
/// Past this many it closes however noisy it is.
const MOST_SAMPLES: u32 = 500;
/// The standard error, over the mean, at which a window has measured well enough.
const PRECISION: f64 = 0.05;
/// The same before there is a limit, and the fewest samples that are then compared with the baseline.
const TEST_PRECISION: f64 = 0.1;
const FEWEST_TEST_SAMPLES: u32 = 10;
/// A mean this many times the last is a change in the backend, not an effect of the limit.
const SHIFT: f64 = 1.2;
/// Concurrency must fall to this share before its effect on latency is judged.
const TELLING_CUT: f64 = 0.75;
/// A queue delays all requests alike, so their deviation is less than this share of their mean.
const UNEVEN: f64 = 0.8;
/// In samples.
const THROUGHPUT_MEMORY: f64 = 1000.0;
const RAISE_MEMORY: f64 = 100.0;

/// The time until a reply or, if not `answered`, until the wait for one was given up.
#[derive(Clone, Copy)]
pub struct Sample {
    pub seconds: f64,
    pub answered: bool,
    /// The attempts without a reply as this one began, itself included.
    pub concurrency: u32,
}

#[derive(Clone, Copy, Default)]
enum Phase {
    #[default]
    Unlimited,
    /// Still unlimited, after one window of high latency.
    Suspect,
    /// Cut once, from this measure, to see whether latency follows.
    Testing(Measure),
    /// One at a time, until the backlog of a collapse is gone. It has served this many a second.
    Draining(f64),
    Limiting,
}

#[derive(Default)]
pub struct AdaptiveLimit {
    phase: Phase,
    limit: f64,
    /// In seconds.
    baseline: Option<f64>,
    /// A moving mean of the replies under a light load.
    light: Option<f64>,
    /// A moving mean, a second, while limiting.
    throughput: Option<f64>,
    window: Window,
    /// Samples still to come from work that began under the previous limit.
    stale: u32,
    last_mean: f64,
    /// Where the present run of cuts began.
    before_cuts: Option<Measure>,
    /// Long polls and uploads, which the limit leaves out.
    lingering: u32,
    /// Since when it has been at its limit with no sample.
    full_since: Option<Time>,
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
    fn add(&mut self, sample: Sample) {
        self.samples += 1;
        self.abandoned += u32::from(!sample.answered);
        self.seconds += sample.seconds;
        self.squares += sample.seconds * sample.seconds;
        self.active += f64::from(sample.concurrency);
        self.peak = self.peak.max(sample.concurrency);
    }

    /// Its mean then shows only how patient the clients are.
    fn is_mostly_abandoned(&self) -> bool {
        self.abandoned * 2 > self.samples
    }

    /// Its measure, once that is good enough to test by.
    fn rough_measure(&self, fewest: u32) -> Option<Measure> {
        let is_ready =
            |now: &Measure| now.error <= TEST_PRECISION * now.mean || self.samples >= MOST_SAMPLES;
        (self.samples >= fewest)
            .then(|| self.measure())
            .filter(is_ready)
    }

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
    /// Limiting, from `limit`.
    pub fn at(limit: u32) -> AdaptiveLimit {
        AdaptiveLimit {
            phase: Phase::Limiting,
            limit: f64::from(limit).clamp(1.0, HIGHEST),
            ..AdaptiveLimit::default()
        }
    }

    /// For a backend that is still at work on abandoned requests, and can serve `capacity` a second.
    pub fn after_collapse(capacity: f64) -> AdaptiveLimit {
        AdaptiveLimit {
            phase: Phase::Draining(capacity),
            ..AdaptiveLimit::at(1)
        }
    }

    pub fn limit(&self) -> Option<u32> {
        (!matches!(self.phase, Phase::Unlimited | Phase::Suspect))
            .then(|| self.limit.ceil() as u32 + self.lingering)
    }

    /// Leaves the `unanswered` attempts out of the limit once they have filled it for `seconds`.
    pub fn excuse_lingering(&mut self, unanswered: u32, seconds: f64, now: Time) {
        self.lingering = self.lingering.min(unanswered);
        if self.limit().is_none_or(|limit| unanswered < limit) {
            self.full_since = None;
        } else if now.since(*self.full_since.get_or_insert(now)).as_secs_f64() > seconds {
            (self.lingering, self.full_since) = (unanswered, None);
        }
    }

    /// Whether it has a limit that is more than a test.
    pub fn is_limiting(&self) -> bool {
        matches!(self.phase, Phase::Draining(_) | Phase::Limiting)
    }

    /// Starts limiting without a test, at the `unanswered` attempts that it has.
    pub fn hold(&mut self, unanswered: u32) {
        self.limit = f64::from(unanswered.max(UNTESTED)).min(HIGHEST);
        self.enter(Phase::Limiting, 0);
    }

    pub fn lift(&mut self) {
        self.lingering = 0;
        self.enter(Phase::Unlimited, 0);
    }

    fn enter(&mut self, phase: Phase, stale: u32) {
        (self.phase, self.stale, self.before_cuts) = (phase, stale, None);
        self.window = Window::default();
    }

    /// `unanswered` is the attempts that have no reply now.
    pub fn record(&mut self, mut sample: Sample, unanswered: u32) {
        sample.concurrency = sample.concurrency.saturating_sub(self.lingering).max(1);
        let unanswered = unanswered.saturating_sub(self.lingering);
        self.full_since = None;
        if sample.answered
            && sample.concurrency <= LIGHT_LOAD
            && !matches!(self.phase, Phase::Draining(_))
        {
            let light = self.light.unwrap_or(sample.seconds);
            self.light = Some(light + (sample.seconds - light) / f64::from(LIGHT_LOAD));
        }
        if self.stale > 0 {
            self.stale -= 1;
            return;
        }
        match self.phase {
            // Long polls are abandoned too. The collapse guard tells them from overload.
            Phase::Unlimited | Phase::Suspect if !sample.answered => {}
            Phase::Unlimited | Phase::Suspect => self.watch(sample, unanswered),
            Phase::Testing(before) => self.test(sample, before),
            Phase::Draining(capacity) => self.drain(sample, capacity),
            Phase::Limiting => self.follow(sample, unanswered),
        }
    }

    fn watch(&mut self, sample: Sample, unanswered: u32) {
        self.window.add(sample);
        let fewest = self
            .baseline
            .map_or(FEWEST_SAMPLES, |_| FEWEST_TEST_SAMPLES);
        let Some(now) = self.window.rough_measure(fewest) else {
            return;
        };
        let baseline = self.lowered(self.baseline.unwrap_or(now.mean + now.error), now);
        self.baseline = Some(baseline);
        // When load arrives, quick replies come back first, and uneven ones seem to slow down.
        let tolerance = TOLERANCE * (1.0 + (now.deviation / now.mean).powi(2));
        match self.phase {
            _ if now.mean <= tolerance * baseline || now.concurrency <= f64::from(UNTESTED) => {
                self.lift()
            }
            Phase::Unlimited => self.enter(Phase::Suspect, 0),
            _ => {
                // The more even the latencies, the smaller the cut that shows in them.
                let cut = (TELLING_CUT - now.deviation / now.mean).max(DEEPEST_CUT);
                self.limit = (cut * now.concurrency).min(HIGHEST);
                self.enter(Phase::Testing(now), unanswered);
            }
        }
    }

    fn test(&mut self, sample: Sample, before: Measure) {
        self.window.add(sample);
        let Some(now) = self.window.rough_measure(FEWEST_TEST_SAMPLES) else {
            return;
        };
        if now.mean < before.halfway_to(now) || self.window.is_mostly_abandoned() {
            // The backend may have had a queue from the very first window.
            let unqueued = now.unqueued(self.light);
            self.baseline = self.baseline.map(|baseline| baseline.min(unqueued));
            (self.phase, self.last_mean) = (Phase::Limiting, before.mean);
        } else {
            self.baseline = Some(now.mean + now.error);
            self.lift();
        }
    }

    fn drain(&mut self, sample: Sample, capacity: f64) {
        if !sample.answered || sample.concurrency > 1 {
            (self.window, self.light) = (Window::default(), None);
        } else if self.light.replace(sample.seconds).is_some() {
            // Not the first, which waited behind the last of the backlog.
            self.window.add(sample);
        }
        if self.window.samples + 1 >= DRAINED_AFTER {
            let latency = self.window.measure().mean;
            (self.limit, self.light) = ((capacity * latency).clamp(2.0, HIGHEST), Some(latency));
            self.enter(Phase::Limiting, self.limit as u32);
        }
    }

    fn follow(&mut self, mut sample: Sample, unanswered: u32) {
        if !sample.answered {
            // It may have spent its patience in the queue, and is no sign of a quick backend.
            sample.seconds = sample.seconds.max(self.last_mean);
        }
        let window = &mut self.window;
        window.add(sample);
        if window.samples < FEWEST_SAMPLES.max(window.peak) {
            return;
        }
        let now = window.measure();
        let baseline = self.baseline.unwrap_or_else(|| now.unqueued(self.light));
        let excess = (now.mean - now.tolerance() * baseline) / now.error;
        let is_clear = !(-1.5..3.0).contains(&excess);
        if is_clear || now.error <= PRECISION * now.mean || window.samples >= MOST_SAMPLES {
            let before = self.limit();
            self.adjust(now, baseline);
            self.last_mean = now.mean;
            self.window = Window::default();
            self.stale = match self.limit() == before {
                true => 0,
                false => unanswered.min(MOST_SAMPLES),
            };
        }
    }

    /// The baseline, moved toward a lower mean. A short window may just have missed the slow requests.
    fn lowered(&self, baseline: f64, now: Measure) -> f64 {
        let trust = (f64::from(self.window.samples) / f64::from(MOST_SAMPLES)).min(1.0);
        baseline - trust * (baseline - now.mean - 2.0 * now.error).max(0.0)
    }

    /// The baseline, moved toward a higher mean if throughput has dropped while latencies are as
    /// uneven as those that meet no queue. They are too noisy for [`Self::cuts_were_useless`].
    fn raised(&mut self, baseline: f64, now: Measure) -> f64 {
        let weight = |memory: f64| (f64::from(self.window.samples) / memory).min(1.0);
        let throughput = now.concurrency / now.mean;
        let usual = self.throughput.unwrap_or(throughput);
        self.throughput = Some(usual + weight(THROUGHPUT_MEMORY) * (throughput - usual));
        match throughput < TELLING_CUT * usual && now.deviation > UNEVEN * now.mean {
            true => baseline + weight(RAISE_MEMORY) * (now.mean - baseline).max(0.0),
            false => baseline,
        }
    }

    fn adjust(&mut self, now: Measure, baseline: f64) {
        let peak = f64::from(self.window.peak);
        let mut baseline = self.raised(self.lowered(baseline, now), now);
        let mostly_abandoned = self.window.is_mostly_abandoned();
        if !mostly_abandoned && (peak <= 1.0 || self.cuts_were_useless(now)) {
            baseline = now.mean + now.error;
            let undone = self.before_cuts.map_or(0.0, |before| before.concurrency);
            self.limit = self.limit.max(undone);
        }
        self.baseline = Some(baseline);
        // With many abandoned already, more latency costs replies.
        let abandoned = f64::from(self.window.abandoned) / f64::from(self.window.samples);
        let steepest = (TOLERANCE - 2.5 * abandoned).max(SLOWEST_GROWTH);
        let gradient = match mostly_abandoned {
            true => DEEPEST_CUT,
            false => (now.tolerance() * baseline / now.mean).clamp(DEEPEST_CUT, steepest),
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

    /// The latency without a queue, from that under a `light` load. That rests on few replies, so it
    /// counts only as far as the window is even, as a queue makes it.
    fn unqueued(&self, light: Option<f64>) -> f64 {
        let least = self.deviation.max(self.mean / self.concurrency.max(1.0));
        (self.mean + self.error).min(light.map_or(f64::MAX, |light| light.max(least)))
    }

    /// Between no change and the latency to expect at `later`'s concurrency if all of it is queueing.
    fn halfway_to(&self, later: Measure) -> f64 {
        self.mean * (later.concurrency / self.concurrency).sqrt()
    }
}
