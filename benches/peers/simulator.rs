//! What `evenkeel simulate` predicts for an experiment that is also run for real.

use demo_backends::load::Report;

use crate::Result;
use crate::process::output;
use crate::proxy::Kind;
use crate::table::verdict;

/// How far a prediction may be from the measurement.
const TOLERANCE: f64 = 0.2;

pub fn agrees(simulated: f64, real: f64) -> bool {
    (simulated - real).abs() <= TOLERANCE * real
}

/// The results of a shipped scenario, as a JSON list.
pub fn rows(scenario: &str) -> Result<serde_json::Value> {
    let file = format!(
        "{}/config/scenarios/{scenario}.toml",
        env!("CARGO_MANIFEST_DIR")
    );
    let json = output(Kind::Evenkeel.program().args(["simulate", &file, "--json"]))?;
    Ok(serde_json::from_str::<serde_json::Value>(&json)?["rows"].take())
}

/// The goodput and p99 in one row of a scenario's results, each judged against the real figure.
pub fn cells(scenario: &str, row: Option<&str>, real: &Report) -> Result<[String; 2]> {
    let Some(name) = row else {
        return Ok(Default::default());
    };
    let rows = rows(scenario)?;
    let row = rows
        .as_array()
        .into_iter()
        .flatten()
        .find(|row| row["name"] == name);
    let row = row.ok_or(format!("{scenario} has no row {name:?}"))?;
    let cell = |field, real: f64, unit| -> Result<String> {
        let Some(simulated) = row[field].as_f64() else {
            // With no reply in time, there is no percentile.
            return Ok(verdict("–", real == 0.0));
        };
        Ok(verdict(
            format_args!("{simulated:.0}{unit}"),
            agrees(simulated, real),
        ))
    };
    Ok([
        cell("goodput", real.goodput(), "/s")?,
        cell("p99_ms", real.latency(0.99).as_secs_f64() * 1e3, "ms")?,
    ])
}
