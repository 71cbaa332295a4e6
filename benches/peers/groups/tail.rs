//! Tail latency when one backend in five is ten times slower, at half the pool's capacity.

use std::time::Duration;

use demo_backends::load::{Load, Report};

use super::Case;
use crate::Result;
use crate::feature::{Algorithm, Feature};
use crate::lab::Lab;
use crate::origin::{addrs, demo_backends};
use crate::proxy::{Kind, Proxy};
use crate::simulator;
use crate::table::{Row, Table};
use crate::traffic::scheduled::failures;

const TABLE: Table = Table {
    title: "Tail latency: four backends at 20 ms, one at 200 ms, 820 requests a second",
    columns: &[
        "Algorithm",
        "p50",
        "p99",
        "p99.9",
        "To the slow one",
        "Goodput",
        "Simulated goodput",
        "Simulated p99",
        "Failures",
    ],
};

// The same as in config/scenarios/one-slow.toml.
const FAST: &str = "delay=20ms,capacity=8";
const SLOW: &str = "delay=200ms,capacity=8";
const RATE: u32 = 820;

/// Round robin and random are left out: they send the slow backend four times what it can serve.
const ALGORITHMS: [Algorithm; 3] = [
    Algorithm::LeastLatency,
    Algorithm::LeastConnections,
    Algorithm::PowerOfTwo,
];

pub fn cases() -> Vec<Case> {
    vec![Case::new("tail/one-slow", TABLE, compare)]
}

fn compare(lab: &Lab) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for algorithm in ALGORITHMS {
        let report = measure(lab, algorithm)?;
        let to_slow = report
            .by_backend
            .get("b5")
            .map_or(0.0, |&count| count as f64 / report.sent() as f64);
        let mut row = vec![format!("`{}`", algorithm.name())];
        row.extend([0.5, 0.99, 0.999].map(|quantile| format!("{:.1?}", report.latency(quantile))));
        row.extend([
            format!("{:.2}%", 100.0 * to_slow),
            format!("{:.0}/s", report.goodput()),
        ]);
        row.extend(simulator::cells(
            "one-slow",
            Some(algorithm.name()),
            &report,
        )?);
        row.push(failures(&report));
        rows.push(row);
    }
    Ok(rows)
}

fn measure(lab: &Lab, algorithm: Algorithm) -> Result<Report> {
    let backends = demo_backends(&[FAST, FAST, FAST, FAST, SLOW])?;
    let proxy = Proxy::start(
        lab,
        Kind::Evenkeel,
        &[Feature::Balance(algorithm)],
        &addrs(&backends),
    )?;
    Ok(Load {
        warm_up: Duration::from_secs(2),
        ..Load::new(&proxy.url("/"), RATE, lab.span)
    }
    .run()?)
}
