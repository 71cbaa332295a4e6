//! An open-loop load generator.
//!
//! Arrivals follow their schedule whatever the replies do, and latency counts from the scheduled
//! time. A generator that waits for replies sends less when the server stalls, and so leaves the
//! stall out of its percentiles.

mod client;
mod report;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use http::{HeaderName, HeaderValue, Method};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::behavior::{Spread, parse_delay};
use client::Client;
pub use report::Report;

#[derive(Clone, Debug, Parser)]
pub struct Load {
    /// An http:// URL; {n} in its path or query becomes the request's number
    pub url: String,
    /// Requests a second
    #[arg(short, long, default_value = "100", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub rate: u32,
    /// How long to measure
    #[arg(short, long, default_value = "10s", value_parser = parse_delay)]
    pub duration: Duration,
    /// How long to send before that, uncounted; the load then also lasts until all counted requests end
    #[arg(long, default_value = "0s", value_parser = parse_delay)]
    pub warm_up: Duration,
    /// The gaps between arrivals; exponential gaps make a Poisson process
    #[arg(long, default_value = "exponential")]
    pub gaps: Spread,
    /// A client hangs up this long after its scheduled time
    #[arg(long, default_value = "10s", value_parser = parse_delay)]
    pub patience: Duration,
    /// The address to connect from, such as 127.0.0.2
    #[arg(long, value_name = "IP")]
    pub from: Option<IpAddr>,
    /// The method of every request
    #[arg(short = 'X', long, default_value = "GET")]
    pub method: Method,
    /// A request header, as "Name: value"
    #[arg(short = 'H', long = "header", value_name = "HEADER", value_parser = parse_header)]
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// The body of every request
    #[arg(long, default_value = "", hide_default_value = true)]
    pub body: String,
}

struct Arrival {
    number: u64,
    due: Instant,
    /// Held by a counted request until it has its outcome.
    counted: Option<Arc<()>>,
}

impl Load {
    /// The command line's defaults, at this rate for this long.
    pub fn new(url: &str, rate: u32, duration: Duration) -> Self {
        Self {
            rate,
            duration,
            ..Self::parse_from(["load", "--", url])
        }
    }

    /// Blocks until every request has its outcome. Call it outside any async runtime.
    pub fn run(&self) -> io::Result<Report> {
        self.run_while(|| true)
    }

    /// The same, but the schedule also ends once `go_on` is false.
    pub fn run_while(&self, go_on: impl Fn() -> bool + Send) -> io::Result<Report> {
        let client = Arc::new(Client::new(self)?);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let report = Arc::new(Mutex::new(Report::new()));
        let (schedule, mut arrivals) = mpsc::channel(1024);
        let start = Instant::now();
        let counted_from = start + self.warm_up;
        let patience = self.patience;
        let send_all = async {
            let mut requests = JoinSet::new();
            while let Some(Arrival {
                number,
                due,
                counted,
            }) = arrivals.recv().await
            {
                while requests.try_join_next().is_some() {}
                let (client, report) = (client.clone(), report.clone());
                requests.spawn(async move {
                    let lateness = due.elapsed();
                    let outcome = client.request(number, due + patience).await;
                    if counted.is_some() {
                        report.lock().record(lateness, due.elapsed(), outcome);
                    }
                });
            }
            while requests.join_next().await.is_some() {}
        };
        let end = thread::scope(|scope| {
            let scheduler = scope.spawn(|| self.keep_schedule(start, schedule, go_on));
            runtime.block_on(send_all);
            scheduler
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        let mut report = report.lock().clone();
        report.duration = end.saturating_duration_since(counted_from);
        Ok(report)
    }

    /// Runs on a thread of its own, because tokio's timers are a millisecond coarse.
    /// Returns when the schedule ended.
    fn keep_schedule(
        &self,
        start: Instant,
        schedule: mpsc::Sender<Arrival>,
        go_on: impl Fn() -> bool,
    ) -> Instant {
        let window = start + self.warm_up..start + self.warm_up + self.duration;
        let mean_gap = Duration::from_secs(1) / self.rate.max(1);
        let (mut number, mut due, open) = (0, start, Arc::new(()));
        // Or the last requests would meet an idle server, as the first do without a warm-up.
        let cools_down = || !self.warm_up.is_zero() && Arc::strong_count(&open) > 1;
        loop {
            let until = if cools_down() {
                due
            } else {
                due.min(window.end)
            };
            thread::sleep(until.saturating_duration_since(Instant::now()));
            let counted = window.contains(&due).then(|| open.clone());
            let wanted = go_on() && (due < window.end || cools_down());
            if !wanted
                || schedule
                    .blocking_send(Arrival {
                        number,
                        due,
                        counted,
                    })
                    .is_err()
            {
                return due.min(window.end);
            }
            number += 1;
            due += self.gaps.sample(mean_gap);
        }
    }
}

fn parse_header(line: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let header = line
        .split_once(':')
        .and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?)));
    header.ok_or(r#"expected "Name: value""#)
}
