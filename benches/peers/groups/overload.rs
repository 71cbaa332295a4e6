//! Twice the load that a pool can serve, from clients that give up after 250 ms.

use std::num::NonZeroUsize;
use std::thread;
use std::time::Duration;

use demo_backends::load::{Load, Report};

use super::Case;
use crate::Result;
use crate::feature::Feature::{self, MaxActive, Native, QueueTimeoutMs, Toml};
use crate::feature::Section;
use crate::lab::Lab;
use crate::origin::{addrs, demo_backends};
use crate::proxy::{Kind, Proxy};
use crate::simulator;
use crate::table::{Row, Table, verdict};
use crate::traffic::scheduled::{failures, together};

const TABLE: Table = Table {
    title: "Overload: 480 requests a second, capacity for 240",
    columns: &[
        "Proxy and limits",
        "Goodput",
        "Share",
        "Must reach",
        "p99",
        "Simulated goodput",
        "Simulated p99",
        "Failures",
    ],
};

// The same as in config/scenarios/overload.toml.
const BACKENDS: [&str; 2] = ["delay=50ms,capacity=6"; 2];
const SLOTS: usize = 6;
const CAPACITY: f64 = 240.0;
const RATE: u32 = 480;
const WARM_UP: Duration = Duration::from_secs(2);

pub fn cases() -> Vec<Case> {
    let case = |id: &str,
                title,
                kind,
                features: &[Feature],
                must_reach,
                simulated: Option<&'static str>| {
        let features = features.to_vec();
        Case::new(&format!("overload/{id}"), TABLE, move |lab| {
            if !lab.kinds.contains(&kind) {
                return Ok(Vec::new());
            }
            let backends = demo_backends(&BACKENDS)?;
            let proxy = Proxy::start(lab, kind, &features, &addrs(&backends))?;
            let report = load(lab, &proxy, "/", RATE).run()?;
            let simulated = simulator::cells("overload", simulated, &report)?;
            Ok(vec![row(
                title,
                &report,
                report.goodput() / CAPACITY,
                must_reach,
                simulated,
            )])
        })
    };
    let (fixed, tuned) = ([MaxActive(SLOTS)], [MaxActive(SLOTS), QueueTimeoutMs(150)]);
    vec![
        case(
            "unlimited",
            "evenkeel, `admission = \"off\"`",
            Kind::Evenkeel,
            &[Native(Section::Pool, "admission = 'off'")],
            None,
            Some("off"),
        ),
        case(
            "fixed",
            "evenkeel, `max_active = 6`",
            Kind::Evenkeel,
            &fixed,
            Some(0.9),
            Some("max_active"),
        ),
        case(
            "haproxy",
            "HAProxy, `maxconn 6`, queue timeout 1 s",
            Kind::Haproxy,
            &fixed,
            None,
            None,
        ),
        case(
            "haproxy-tuned",
            "HAProxy, `maxconn 6`, queue timeout 150 ms",
            Kind::Haproxy,
            &tuned,
            None,
            None,
        ),
        case(
            "adaptive",
            "evenkeel, adaptive",
            Kind::Evenkeel,
            &[adaptive()],
            Some(0.8),
            Some("adaptive"),
        ),
        Case::new("overload/halved", TABLE, halved),
        Case::new("overload/critical", TABLE, critical),
    ]
}

fn adaptive() -> Feature {
    Toml("[pools.app.admission]\nmax_active = 'adaptive'".into())
}

fn load(lab: &Lab, proxy: &Proxy, path: &str, rate: u32) -> Load {
    Load {
        warm_up: WARM_UP,
        patience: Duration::from_millis(250),
        ..Load::new(&proxy.url(path), rate, lab.span)
    }
}

/// Capacity halves once the limit has settled, and the measurement begins a warm-up later.
fn halved(lab: &Lab) -> Result<Vec<Row>> {
    let backends = demo_backends(&BACKENDS)?;
    let proxy = Proxy::start(lab, Kind::Evenkeel, &[adaptive()], &addrs(&backends))?;
    let load = Load {
        warm_up: 3 * WARM_UP,
        ..load(lab, &proxy, "/", RATE)
    };
    let halve = || {
        thread::sleep(2 * WARM_UP);
        for backend in &backends {
            backend.change(|behavior| behavior.capacity = NonZeroUsize::new(SLOTS / 2));
        }
    };
    let report = together(|| load.run(), halve).0?;
    let share = report.goodput() / (CAPACITY / 2.0);
    Ok(vec![row(
        "evenkeel, adaptive, after capacity halves",
        &report,
        share,
        Some(0.8),
        Default::default(),
    )])
}

/// A fifth of the same load is critical. The share is of those requests, not of capacity.
fn critical(lab: &Lab) -> Result<Vec<Row>> {
    let backends = demo_backends(&BACKENDS)?;
    let route =
        "[[frontends.web.routes]]\npath_prefix = '/pay'\npool = 'app'\npriority = 'critical'";
    let proxy = Proxy::start(
        lab,
        Kind::Evenkeel,
        &[MaxActive(SLOTS), Toml(route.into())],
        &addrs(&backends),
    )?;
    let (critical, normal) = (
        load(lab, &proxy, "/pay", RATE / 5),
        load(lab, &proxy, "/", RATE - RATE / 5),
    );
    let (report, normal) = together(|| critical.run(), || normal.run());
    let report = normal.and(report)?;
    let share = report.served() as f64 / report.sent() as f64;
    Ok(vec![row(
        "evenkeel, `max_active = 6`: the critical fifth",
        &report,
        share,
        Some(0.99),
        Default::default(),
    )])
}

fn row(
    title: &str,
    report: &Report,
    share: f64,
    must_reach: Option<f64>,
    [goodput, p99]: [String; 2],
) -> Row {
    vec![
        title.into(),
        format!("{:.0}/s", report.goodput()),
        format!("**{:.1}%**", 100.0 * share),
        must_reach
            .map(|least| verdict(format_args!("{:.0}%", 100.0 * least), share >= least))
            .unwrap_or_default(),
        if report.served() > 0 {
            format!("{:.0?}", report.latency(0.99))
        } else {
            "–".into()
        },
        goodput,
        p99,
        failures(report),
    ]
}
