//! The results, side by side in a terminal.

use super::outcome::Row;
use crate::columns::align;

/// A heading, and a row's cell if it has something to say.
type Column = (&'static str, fn(&Row) -> Option<String>);

const COLUMNS: &[Column] = &[
    ("", |row| Some(row.name.clone())),
    ("p50 ms", |row| row.p50_ms.map(figure)),
    ("p99 ms", |row| row.p99_ms.map(figure)),
    ("p99.9 ms", |row| row.p999_ms.map(figure)),
    ("goodput/s", |row| Some(figure(row.goodput))),
    ("refused", |row| Some(percent(row.refused))),
    ("failed", |row| {
        (row.failed > 0.0).then(|| percent(row.failed))
    }),
    ("gave up", |row| Some(percent(row.gave_up))),
    ("critical served", |row| row.critical_served.map(percent)),
    ("served", |row| {
        let shares = row
            .served
            .iter()
            .map(|(name, &share)| format!("{name} {}", percent(share)));
        Some(Vec::from_iter(shares).join(", ")).filter(|cell| !cell.is_empty())
    }),
    ("ejections", |row| {
        (row.ejections > 0).then(|| row.ejections.to_string())
    }),
    ("collapses", |row| {
        (row.collapses > 0).then(|| row.collapses.to_string())
    }),
    ("attempts", |row| {
        let attempts = row.attempts_per_request;
        (attempts > 1.0).then(|| format!("{attempts:.2}"))
    }),
    ("busiest", |row| Some(percent(row.busiest_share))),
    ("keys moved", |row| row.keys_moved.map(percent)),
];

/// Leaves out a column in which no row has anything to say.
pub fn render(rows: &[Row]) -> String {
    let is_used = |(_, cell): &&Column| rows.iter().any(|row| cell(row).is_some());
    let columns = || COLUMNS.iter().filter(is_used);
    let mut cells = vec![Vec::from_iter(columns().map(|it| it.0.into()))];
    for row in rows {
        let own = columns().map(|(_, cell)| cell(row).unwrap_or_else(|| "-".into()));
        cells.push(own.collect());
    }
    Vec::from_iter(align(&cells, |column| column > 0)).join("\n")
}

/// To three significant digits, or to a whole number if that is more.
pub fn figure(value: f64) -> String {
    let decimals = match value {
        100.0.. | 0.0 => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

/// Only none at all is shown as 0%.
fn percent(share: f64) -> String {
    match share * 100.0 {
        0.0 => "0%".into(),
        ..0.01 => "<0.01%".into(),
        percent @ ..1.0 => format!("{percent:.2}%"),
        percent => format!("{percent:.1}%"),
    }
}
