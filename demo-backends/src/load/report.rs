//! What a run of the load generator saw.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde_json::json;

use super::client::Outcome;

const QUANTILES: [(&str, f64); 5] = [
    ("p50", 0.5),
    ("p90", 0.9),
    ("p99", 0.99),
    ("p99.9", 0.999),
    ("max", 1.0),
];

#[derive(Clone, Debug)]
pub struct Report {
    /// Whole replies below status 400 that came in time, by the backend that they name.
    pub by_backend: BTreeMap<String, u64>,
    /// All other requests, by the reason in `Proxy-Status`, or else by what the client saw.
    pub by_failure: BTreeMap<String, u64>,
    pub(super) duration: Duration,
    latency_ns: Histogram<u64>,
    lateness_ns: Histogram<u64>,
}

impl Report {
    pub(super) fn new() -> Self {
        let histogram = Histogram::new(3).expect("three digits is a valid precision");
        Self {
            by_backend: BTreeMap::new(),
            by_failure: BTreeMap::new(),
            duration: Duration::ZERO,
            latency_ns: histogram.clone(),
            lateness_ns: histogram,
        }
    }

    pub(super) fn record(&mut self, lateness: Duration, latency: Duration, outcome: Outcome) {
        self.lateness_ns += lateness.as_nanos() as u64;
        match outcome {
            Ok(backend) => {
                self.latency_ns += latency.as_nanos() as u64;
                *self.by_backend.entry(backend).or_default() += 1;
            }
            Err(reason) => *self.by_failure.entry(reason).or_default() += 1,
        }
    }

    pub fn sent(&self) -> u64 {
        self.lateness_ns.len()
    }

    pub fn served(&self) -> u64 {
        self.latency_ns.len()
    }

    pub fn failed(&self) -> u64 {
        self.sent() - self.served()
    }

    /// Requests served for each second of the schedule.
    pub fn goodput(&self) -> f64 {
        self.served() as f64 / self.duration.as_secs_f64().max(f64::MIN_POSITIVE)
    }

    /// From a served request's scheduled time to the end of its reply.
    pub fn latency(&self, quantile: f64) -> Duration {
        Duration::from_nanos(self.latency_ns.value_at_quantile(quantile))
    }

    /// How far the generator itself ran behind its schedule. This is part of the latency.
    pub fn lateness(&self, quantile: f64) -> Duration {
        Duration::from_nanos(self.lateness_ns.value_at_quantile(quantile))
    }

    pub fn to_json(&self) -> serde_json::Value {
        let seconds = |of: fn(&Self, f64) -> Duration| {
            BTreeMap::from(
                QUANTILES.map(|(name, quantile)| (name, of(self, quantile).as_secs_f64())),
            )
        };
        json!({
            "sent": self.sent(),
            "served": self.served(),
            "failed": self.failed(),
            "goodput": self.goodput(),
            "latency_seconds": seconds(Self::latency),
            "lateness_seconds": seconds(Self::lateness),
            "by_backend": self.by_backend,
            "by_failure": self.by_failure,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (sent, served, failed) = (self.sent(), self.served(), self.failed());
        writeln!(
            f,
            "sent {sent}, served {served}, failed {failed}, goodput {:.1}/s",
            self.goodput()
        )?;
        let mut row = |title, cells: [String; 5]| {
            writeln!(
                f,
                "{title:<10}{}",
                cells.map(|cell| format!("{cell:>10}")).concat()
            )
        };
        row("", QUANTILES.map(|(name, _)| name.into()))?;
        if served > 0 {
            row(
                "latency",
                QUANTILES.map(|(_, quantile)| format!("{:.1?}", self.latency(quantile))),
            )?;
        }
        row(
            "lateness",
            QUANTILES.map(|(_, quantile)| format!("{:.1?}", self.lateness(quantile))),
        )?;
        for (title, counts) in [
            ("served by", &self.by_backend),
            ("failed", &self.by_failure),
        ] {
            for (name, &count) in counts {
                let share = 100.0 * count as f64 / sent as f64;
                writeln!(f, "{title:<10}{count:>10}{share:>9.1}%  {name}")?;
            }
        }
        Ok(())
    }
}
