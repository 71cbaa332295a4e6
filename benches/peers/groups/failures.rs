//! What clients see, and what backends get, when backends fail.

use std::collections::HashSet;
use std::thread;

use demo_backends::Backend;
use demo_backends::load::Load;
use http::Method;

use super::Case;
use crate::Result;
use crate::feature::Feature;
use crate::lab::Lab;
use crate::origin::{addrs, demo_backends};
use crate::proxy::{Kind, Proxy};
use crate::table::{Row, Table, thousands, verdict};
use crate::traffic::scheduled::{failures, together};

const KILL: Table = Table {
    title: "One of three backends killed under load",
    columns: &[
        "Health checks",
        "GETs",
        "GETs failed",
        "POSTs",
        "POSTs failed",
        "POSTs seen twice",
    ],
};
const RETRIES: Table = Table {
    title: "Retries with every backend failing",
    columns: &[
        "Backends",
        "Requests",
        "Attempts added",
        "Budget",
        "Clients saw",
    ],
};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("kill/passive", KILL, |lab| kill(lab, "Passive only", "")),
        Case::new("kill/probes", KILL, |lab| {
            kill(lab, "Probes", "[pools.app.health]\npath = '/healthz'")
        }),
        Case::new("retries/status", RETRIES, |lab| {
            retries(lab, "Answer 503", "fail=1,fault=503")
        }),
        Case::new("retries/close", RETRIES, |lab| {
            retries(lab, "Close without a reply", "fail=1,fault=close")
        }),
    ]
}

fn kill(lab: &Lab, title: &str, health: &str) -> Result<Vec<Row>> {
    let mut backends = demo_backends(&["delay=20ms"; 3])?;
    let proxy = Proxy::start(
        lab,
        Kind::Evenkeel,
        &[Feature::Toml(health.into())],
        &addrs(&backends),
    )?;
    let gets = Load::new(&proxy.url("/{n}"), 1000, lab.span);
    let posts = Load {
        method: Method::POST,
        body: "order".into(),
        ..gets.clone()
    };
    let ((gets, posts), ()) = together(
        || together(|| gets.run(), || posts.run()),
        || {
            thread::sleep(lab.span / 4);
            backends[0].kill();
        },
    );
    let (gets, posts) = (gets?, posts?);
    let mut seen = HashSet::new();
    let history = backends.iter().flat_map(Backend::history);
    let twice = history
        .filter(|request| request.starts_with("POST") && !seen.insert(request.clone()))
        .count();
    Ok(vec![vec![
        title.into(),
        thousands(gets.sent() as usize),
        verdict(failures(&gets), gets.failed() == 0),
        thousands(posts.sent() as usize),
        failures(&posts),
        verdict(twice, twice == 0),
    ]])
}

fn retries(lab: &Lab, title: &str, fault: &str) -> Result<Vec<Row>> {
    let backends = demo_backends(&[fault; 3])?;
    let retry = Feature::Toml("[pools.app.retry]\non = [503]".into());
    let proxy = Proxy::start(lab, Kind::Evenkeel, &[retry], &addrs(&backends))?;
    let report = Load::new(&proxy.url("/"), 1000, lab.span).run()?;
    let attempts: u64 = backends.iter().map(|backend| backend.seen().requests).sum();
    let sent = report.sent() as f64;
    let added = attempts as f64 / sent - 1.0;
    // The default: 20% of requests, plus 10 a second with one second's worth in hand at the start.
    let budget = 0.2 + 10.0 * (proxy.started.elapsed().as_secs_f64() + 1.0) / sent;
    Ok(vec![vec![
        title.into(),
        thousands(report.sent() as usize),
        format!("{:.1}%", 100.0 * added),
        verdict(format_args!("{:.1}%", 100.0 * budget), added <= budget),
        failures(&report),
    ]])
}
