//! An operator's commands at 10,000 backends.

mod tenfold;

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::Case;
use crate::Result;
use crate::feature::{Algorithm, Feature};
use crate::lab::Lab;
use crate::origin::Origin;
use crate::process::{output, wait_for};
use crate::proxy::{Kind, Proxy};
use crate::table::{Row, Table, by_proxy, median};
use crate::traffic::get;
use crate::traffic::scheduled::under_load;

const TABLE: Table = Table {
    title: "At 10,000 backends",
    columns: &["Wall time", "evenkeel", "HAProxy", "nginx"],
};
const RELOADS: usize = 3;

/// Each figure's name and its seconds.
type Timings = Vec<(&'static str, f64)>;

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("scale/plain", TABLE, |lab| {
            compare(lab, Algorithm::PowerOfTwo, "")
        }),
        Case::new("scale/ring", TABLE, |lab| {
            compare(lab, Algorithm::ConsistentHash, "Ring: ")
        }),
    ];
    cases.extend(tenfold::cases());
    cases
}

fn compare(lab: &Lab, algorithm: Algorithm, prefix: &str) -> Result<Vec<Row>> {
    let features = [
        Feature::Backends(10_000),
        Feature::Balance(algorithm),
        Feature::Generation(0),
    ];
    let origin = Origin::nginx(lab, &features)?;
    let mut results = Vec::new();
    for &kind in &lab.kinds {
        results.push((
            kind,
            operate(Proxy::start(lab, kind, &features, &origin.addrs)?)?,
        ));
    }
    let row = |&(name, _): &(&str, f64)| {
        by_proxy(&format!("{prefix}{name}"), &results, |timings: &Timings| {
            let timing = timings.iter().find(|timing| timing.0 == name);
            timing.map_or("–".into(), |(_, seconds)| {
                format!("{:.0} ms", seconds * 1e3)
            })
        })
    };
    Ok(results[0].1.iter().map(row).collect())
}

fn operate(mut proxy: Proxy) -> Result<Timings> {
    get(proxy.plan.listen, "/")?;
    let mut timings = vec![(
        "Start to first reply",
        proxy.started.elapsed().as_secs_f64(),
    )];
    timings.push((
        "Check",
        timed(|| output(&mut proxy.kind.invocation(&proxy.plan.folder, true)))?,
    ));
    if proxy.kind != Kind::Nginx {
        let status = || match proxy.kind {
            Kind::Evenkeel => proxy.control(&["status"]),
            _ => get(proxy.plan.admin, "/status;csv"),
        };
        timings.push(("Status", timed(status)?));
        timings.push(("Scrape", timed(|| get(proxy.plan.admin, "/metrics"))?));
    }

    let (mut reloads, mut pauses) = (Vec::new(), Vec::new());
    for generation in 1..=RELOADS {
        proxy.write_generation(generation)?;
        let (reload, pause) = reload_under_load(&proxy, generation)?;
        reloads.push(reload);
        pauses.push(pause);
    }
    timings.push(("Reload to first reply", median(reloads)));
    timings.push(("Slowest request during a reload", median(pauses)));
    Ok(timings)
}

/// The time from the signal until the new settings answer, and the worst latency meanwhile.
fn reload_under_load(proxy: &Proxy, generation: usize) -> Result<(f64, f64)> {
    let reload = || timed(|| reload(proxy, "/", generation));
    let (seconds, report) = under_load(&proxy.url("/{n}"), reload)?;
    // The peers close kept-alive connections as they reload, which a request may race.
    if proxy.kind == Kind::Evenkeel && report.failed() > 0 {
        return Err(format!("requests failed during a reload:\n{report}").into());
    }
    Ok((seconds, report.latency(1.0).as_secs_f64()))
}

/// Signals a reload, and waits until the settings of that `generation` answer.
fn reload(proxy: &Proxy, path: &str, generation: usize) -> Result<()> {
    proxy.process.signal(match proxy.kind {
        Kind::Haproxy => Signal::SIGUSR2,
        _ => Signal::SIGHUP,
    })?;
    let marker = format!("x-generation: {generation}\r\n");
    let applied = || get(proxy.plan.listen, path).is_ok_and(|reply| reply.contains(&marker));
    wait_for(Duration::from_secs(60), applied)
        .then_some(())
        .ok_or("the reload did not take effect".into())
}

fn timed<T>(action: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    action()?;
    Ok(start.elapsed().as_secs_f64())
}
