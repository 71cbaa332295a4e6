//! What a run adds up to. Its memory does not depend on the run's length.

use std::collections::BTreeMap;
use std::ops::Range;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::fleet::Fleet;
use super::scenario::Scenario;
use super::traffic::Arrival;
use crate::config::Priority;
use crate::time::Time;

/// A run is divided into this many steps, for its progress and its plot.
pub const STEPS: usize = 60;

#[derive(Clone, Copy)]
pub enum End {
    /// In time, by the backend of that index.
    Served(usize),
    Refused,
    Failed,
    GaveUp,
}

/// Shares are from 0 to 1. Latencies are those of the replies that came in time.
#[derive(Debug, PartialEq, Serialize)]
pub struct Row {
    pub name: String,
    pub requests: u64,
    /// Replies in time, a second.
    pub goodput: f64,
    pub mean_ms: Option<f64>,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub p999_ms: Option<f64>,
    /// By the proxy: no backend, or no room.
    pub refused: f64,
    /// With a backend's error, after any retries.
    pub failed: f64,
    pub gave_up: f64,
    pub critical_served: Option<f64>,
    /// In time, of each named kind of arrivals.
    pub served: BTreeMap<String, f64>,
    /// These two are over the whole run, with its warm-up.
    pub ejections: u64,
    pub collapses: u64,
    /// Of all attempts.
    pub busiest_share: f64,
    pub attempts_per_request: f64,
    /// Of the keys that were served, those that more than one backend served.
    pub keys_moved: Option<f64>,
    /// The requests under way, as an arrival finds them.
    pub mean_in_flight: f64,
    /// One reply in this many took more than this many milliseconds.
    #[serde(skip)]
    pub tail: Vec<(f64, f64)>,
    /// Seconds, and the goodput of the requests that arrived about then.
    #[serde(skip)]
    pub timeline: Vec<(f64, f64)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Whereabouts {
    Unseen,
    At(u32),
    Moved,
}

pub struct Tally<'a> {
    scenario: &'a Scenario,
    window: Range<Time>,
    step: usize,
    requests: u64,
    found_in_flight: u64,
    refused: u64,
    failed: u64,
    gave_up: u64,
    critical: u64,
    critical_served: u64,
    /// For each kind, those served and all.
    kinds: Vec<(u64, u64)>,
    nanos: Histogram<u64>,
    attempts: Vec<u64>,
    keys: Vec<Whereabouts>,
    served: [u64; STEPS],
}

impl Tally<'_> {
    pub fn new(scenario: &Scenario) -> Tally<'_> {
        let keys = scenario.arrivals[0].keys.map_or(0, |keys| keys.count);
        let start = Time::ZERO + scenario.warm_up;
        Tally {
            scenario,
            window: start..start + scenario.duration,
            step: 0,
            requests: 0,
            found_in_flight: 0,
            refused: 0,
            failed: 0,
            gave_up: 0,
            critical: 0,
            critical_served: 0,
            kinds: vec![(0, 0); scenario.arrivals.len()],
            nanos: Histogram::new_with_max(u64::MAX, 3).expect("the bounds are valid"),
            attempts: vec![0; scenario.models.len()],
            keys: vec![Whereabouts::Unseen; keys as usize],
            served: [0; STEPS],
        }
    }

    /// `None` for a request that is not counted.
    fn step_of(&self, arrival: &Arrival) -> Option<usize> {
        let elapsed = arrival.time.since(self.window.start);
        let share = elapsed.div_duration_f64(self.scenario.duration);
        let step = ((share * STEPS as f64) as usize).min(STEPS - 1);
        self.window.contains(&arrival.time).then_some(step)
    }

    /// Whether every request that counts has come before `now`, and has ended.
    pub fn is_complete(&self, now: Time) -> bool {
        now >= self.window.end
            && self.requests == self.refused + self.failed + self.gave_up + self.nanos.len()
    }

    /// Returns the step that the run has reached, if that is news.
    pub fn arrived(&mut self, arrival: &Arrival, in_flight: usize) -> Option<usize> {
        let step = self.step_of(arrival)?;
        self.requests += 1;
        self.kinds[arrival.kind].1 += 1;
        self.found_in_flight += in_flight as u64;
        self.critical += u64::from(arrival.priority == Priority::Critical);
        (std::mem::replace(&mut self.step, step) != step).then_some(step)
    }

    pub fn sent(&mut self, arrival: &Arrival, backend: usize) {
        self.attempts[backend] += u64::from(self.window.contains(&arrival.time));
    }

    pub fn ended(&mut self, arrival: &Arrival, end: End, now: Time) {
        let Some(step) = self.step_of(arrival) else {
            return;
        };
        match end {
            End::Refused => self.refused += 1,
            End::Failed => self.failed += 1,
            End::GaveUp => self.gave_up += 1,
            End::Served(backend) => {
                self.served[step] += 1;
                self.kinds[arrival.kind].0 += 1;
                (self.nanos).saturating_record(now.as_nanos() - arrival.time.as_nanos());
                self.critical_served += u64::from(arrival.priority == Priority::Critical);
                let here = Whereabouts::At(backend as u32);
                if let Some(key) = self
                    .keys
                    .get_mut(arrival.key as usize)
                    .filter(|_| arrival.kind == 0)
                {
                    let stays = *key == Whereabouts::Unseen || *key == here;
                    *key = if stays { here } else { Whereabouts::Moved };
                }
            }
        }
    }

    pub fn into_row(self, name: &str, fleet: &Fleet) -> Row {
        let ratio = |part: u64, whole: u64| (whole > 0).then(|| part as f64 / whole as f64);
        let per_request = |count| ratio(count, self.requests).unwrap_or_default();
        let millis = |nanos: f64| (!self.nanos.is_empty()).then_some(nanos / 1e6);
        let quantile = |share| millis(self.nanos.value_at_quantile(share) as f64);
        let keys = |wanted| self.keys.iter().filter(|&&key| key == wanted).count() as u64;
        let seen = self.keys.len() as u64 - keys(Whereabouts::Unseen);
        let (attempts, busiest) = (self.attempts.iter().sum(), self.attempts.iter().max());
        let one_in = (0..=STEPS).map(|point| 2.0 * 500f64.powf(point as f64 / STEPS as f64));
        let seconds = self.scenario.duration.as_secs_f64();
        let step = seconds / STEPS as f64;
        let first = self.scenario.warm_up.as_secs_f64() + step / 2.0;
        let (mut ejections, mut collapses) = (0, 0);
        for report in fleet.pools().map(|pool| pool.report(self.window.end)) {
            ejections += report.ejections;
            collapses += report.collapses;
        }
        Row {
            name: name.into(),
            requests: self.requests,
            goodput: self.nanos.len() as f64 / seconds,
            mean_ms: millis(self.nanos.mean()),
            p50_ms: quantile(0.5),
            p99_ms: quantile(0.99),
            p999_ms: quantile(0.999),
            refused: per_request(self.refused),
            failed: per_request(self.failed),
            gave_up: per_request(self.gave_up),
            critical_served: ratio(self.critical_served, self.critical),
            served: (self.scenario.arrivals.iter().zip(&self.kinds))
                .filter_map(|(kind, &(served, all))| kind.name.clone().zip(ratio(served, all)))
                .collect(),
            ejections,
            collapses,
            busiest_share: (busiest.and_then(|&most| ratio(most, attempts))).unwrap_or_default(),
            attempts_per_request: per_request(attempts),
            keys_moved: ratio(keys(Whereabouts::Moved), seen),
            mean_in_flight: per_request(self.found_in_flight),
            tail: one_in
                .filter_map(|one_in| Some((one_in, quantile(1.0 - 1.0 / one_in)?)))
                .collect(),
            timeline: (0..)
                .zip(self.served)
                .map(|(index, served)| (first + f64::from(index) * step, served as f64 / step))
                .collect(),
        }
    }
}
