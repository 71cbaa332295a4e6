//! A backend's concurrency limit, found from the gradient of its latency.

use std::time::Duration;

const START: u32 = 8;
const TOLERANCE: f64 = 1.5;

pub(super) struct Adaptive {
    limit: f64,
    baseline: f64,
    samples: u32,
    seconds: f64,
    peak: u32,
}

impl Adaptive {
    pub fn new(active: u32) -> Adaptive {
        Adaptive {
            limit: f64::from(START.max(active)),
            baseline: f64::INFINITY,
            samples: 0,
            seconds: 0.0,
            peak: 0,
        }
    }

    pub fn limit(&self) -> u32 {
        self.limit as u32
    }

    /// Takes a reply's latency, or `None` for work that got no reply in time.
    pub fn record(&mut self, latency: Option<Duration>, active: u32) {
        let Some(latency) = latency else { return };
        self.samples += 1;
        self.seconds += latency.as_secs_f64();
        self.peak = self.peak.max(active);
        if self.samples < self.limit() {
            return;
        }
        let mean = (self.seconds / f64::from(self.samples)).max(1e-6);
        self.baseline = self.baseline.min(mean);
        if f64::from(self.peak) * 2.0 >= self.limit {
            let gradient = (TOLERANCE * self.baseline / mean).clamp(0.5, TOLERANCE);
            self.limit = self.limit * gradient + 1.0;
        }
        (self.samples, self.seconds, self.peak) = (0, 0.0, 0);
    }
}
