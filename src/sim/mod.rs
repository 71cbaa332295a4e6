//! `balance` under virtual time: a scenario's traffic, run once for each variant of a pool.

mod engine;
mod fleet;
mod modulo;
mod outcome;
mod plot;
mod read;
mod scenario;
mod table;
mod traffic;

use std::io::{self, Write};
use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressStyle};

use crate::config::reader::Document;
use crate::config::{Diagnostics, Place};
use outcome::Row;
use scenario::Scenario;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A scenario file, such as config/scenarios/one-slow.toml
    pub scenario: PathBuf,
    /// Print JSON in place of a table
    #[arg(long)]
    pub json: bool,
    /// Draw tail latency and goodput over time
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
    /// Use this seed in place of the scenario's
    #[arg(long)]
    pub seed: Option<u64>,
}

#[derive(serde::Serialize)]
struct Results<'a> {
    title: &'a str,
    seed: u64,
    rows: &'a [Row],
}

pub fn run(args: Args) -> Result<(), Diagnostics> {
    let (mut scenario, warnings) = read::scenario(&Document::open(&args.scenario)?)?;
    if !warnings.is_empty() {
        anstream::eprintln!("{}", warnings.styled());
    }
    scenario.seed = args.seed.unwrap_or(scenario.seed);
    // The pools would log every change of state, with no virtual time beside it.
    let silence = tracing::subscriber::NoSubscriber::new();
    let rows = tracing::subscriber::with_default(silence, || run_all(&scenario));

    let results = Results {
        title: &scenario.title,
        seed: scenario.seed,
        rows: &rows,
    };
    let mut out = io::stdout().lock();
    let printed = match args.json {
        true => serde_json::to_writer_pretty(&mut out, &results).map_err(io::Error::from),
        false => write!(out, "{}\n\n{}", scenario.title, table::render(&rows)),
    };
    let cannot = |what: String| Diagnostics::from(Place::default().error(what));
    if let Err(error) = printed.and_then(|()| writeln!(out))
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        return Err(cannot(format!("cannot print the results: {error}")));
    }
    if let Some(path) = args.plot {
        let written = plot::svg(&scenario, &rows).and_then(|svg| Ok(std::fs::write(&path, svg)?));
        written.map_err(|error| cannot(format!("cannot write {}: {error}", path.display())))?;
    }
    Ok(())
}

/// Shows progress if standard error is a terminal.
fn run_all(scenario: &Scenario) -> Vec<Row> {
    let style = ProgressStyle::with_template("{msg:20} {wide_bar} {percent:>3}% {eta:>4} left");
    let steps = outcome::STEPS as u64;
    let bar = ProgressBar::new(steps * scenario.variants.len() as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let rows = (0..).zip(&scenario.variants).map(|(done, variant)| {
        bar.set_message(variant.name.clone());
        let progress = |step: usize| bar.set_position(done * steps + step as u64);
        engine::run(scenario, variant, progress)
    });
    let rows = rows.collect();
    bar.finish_and_clear();
    rows
}

#[cfg(test)]
mod tests;
