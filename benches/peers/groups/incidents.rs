//! Six incidents. evenkeel has its defaults unless a row says more, and each peer its best remedy.

use std::net::Ipv4Addr;
use std::time::Duration;

use demo_backends::load::{Load, Report};

use super::Case;
use crate::Result;
use crate::feature::Feature::{self, Balance, MaxActive, Native, QueueTimeoutMs};
use crate::feature::{Algorithm, Section};
use crate::lab::Lab;
use crate::origin::{addrs, demo_backends};
use crate::proxy::{Kind, Proxy};
use crate::simulator;
use crate::table::{Row, Table, verdict};
use crate::traffic::scheduled::together;

const TABLE: Table = Table {
    title: "Incidents",
    columns: &[
        "Incident",
        "evenkeel",
        "Must reach",
        "Simulated",
        "HAProxy",
        "nginx",
        "Traefik",
    ],
};

/// It serves 200 a second.
const SMALL_POOL: &[&str] = &["delay=40ms,capacity=4"; 2];
const FAST: &str = "delay=20ms,capacity=8";
const HASTY: Duration = Duration::from_millis(250);
const PATIENT: Duration = Duration::from_secs(10);

/// The same as its file in config/scenarios.
struct Incident {
    id: &'static str,
    scenario: &'static str,
    title: &'static str,
    backends: &'static [&'static str],
    rate: u32,
    /// Unmeasured requests a second, from another address.
    rival_rate: Option<u32>,
    patience: Duration,
    figure: Figure,
    must_reach: f64,
    /// For evenkeel, HAProxy, nginx and Traefik.
    settings: [&'static [Feature]; 4],
}

#[derive(Clone, Copy, PartialEq)]
enum Figure {
    /// Replies in time, as a percentage of this many a second.
    Goodput(f64),
    P99,
    /// Percentages of the requests.
    Errors,
    Served,
}

const TOLD_THE_CAPACITY: [&[Feature]; 4] = [
    &[],
    &[MaxActive(4), QueueTimeoutMs(100)],
    &[MaxActive(4)],
    &[
        Native(Section::Proxy, "inFlightReq.amount = 8"),
        Native(Section::Pool, "strategy = 'p2c'"),
    ],
];

#[rustfmt::skip]
static INCIDENTS: [Incident; 6] = [
    Incident {
        id: "overload", scenario: "incident-overload",
        title: "Twice the capacity: replies in time, of that capacity",
        backends: SMALL_POOL, rate: 400, rival_rate: None, patience: HASTY,
        figure: Figure::Goodput(200.0), must_reach: 80.0,
        settings: TOLD_THE_CAPACITY,
    },
    Incident {
        id: "slow", scenario: "incident-slow",
        title: "One backend in five is ten times slower: p99",
        backends: &[FAST, FAST, FAST, FAST, "delay=200ms,capacity=8"], rate: 820, rival_rate: None, patience: PATIENT,
        figure: Figure::P99, must_reach: 60.0,
        settings: [
            &[],
            &[Balance(Algorithm::LeastConnections)],
            &[Native(Section::Pool, "least_time header inflight;")],
            &[Native(Section::Pool, "strategy = 'leasttime'")],
        ],
    },
    Incident {
        id: "errors", scenario: "incident-errors",
        title: "One backend in three fails half of its requests: errors",
        backends: &["delay=10ms", "delay=10ms", "delay=10ms,fail=0.5,fail-fast=true"], rate: 600, rival_rate: None, patience: PATIENT,
        figure: Figure::Errors, must_reach: 1.0,
        settings: [
            &[],
            &[Native(Section::Pool, "retry-on 500\noption redispatch 1")],
            &[Native(Section::Proxy, "proxy_next_upstream error timeout http_500;")],
            &[Native(Section::Proxy, "retry = { attempts = 3, status = ['500'] }")],
        ],
    },
    Incident {
        id: "pauses", scenario: "incident-pauses",
        title: "3% of 10 ms requests pause for 300 ms: p99, with `retry.hedge = true`",
        backends: &["delay=10ms,pauses=0.03,pause=300ms"; 3], rate: 600, rival_rate: None, patience: PATIENT,
        figure: Figure::P99, must_reach: 40.0,
        settings: [
            &[Native(Section::Pool, "retry.hedge = true")],
            &[Native(Section::Pool, "timeout server 15ms\nretry-on response-timeout\noption redispatch 1")],
            &[Native(Section::Proxy, "proxy_read_timeout 15ms;"), Native(Section::Backend, "max_fails=0")],
            &[
                Native(Section::Proxy, "retry = { attempts = 3, status = ['504'] }"),
                Native(Section::Backend, "forwardingTimeouts.responseHeaderTimeout = '15ms'"),
            ],
        ],
    },
    Incident {
        id: "greedy", scenario: "incident-greedy",
        title: "One address sends twice the capacity, another a tenth: the modest one's share served, with `max_active = 4`",
        backends: SMALL_POOL, rate: 20, rival_rate: Some(400), patience: HASTY,
        figure: Figure::Served, must_reach: 95.0,
        settings: [
            &[MaxActive(4)],
            &[
                MaxActive(4), QueueTimeoutMs(100),
                Native(Section::Proxy, "stick-table type ip size 1k expire 1m store http_req_rate(1s)
                    http-request track-sc0 src
                    http-request set-priority-class sc_http_req_rate(0)"),
            ],
            &[
                Balance(Algorithm::LeastConnections),
                Native(Section::Proxy, "limit_conn_zone $binary_remote_addr zone=each:1m;\nlimit_conn each 8;"),
            ],
            &[
                Native(Section::Proxy, "inFlightReq = { amount = 8, sourceCriterion.ipStrategy.depth = 0 }"),
                Native(Section::Pool, "strategy = 'p2c'"),
            ],
        ],
    },
    Incident {
        id: "none", scenario: "no-alarm-busy",
        title: "80% of capacity, and nothing wrong: served, with the first row's settings",
        backends: SMALL_POOL, rate: 160, rival_rate: None, patience: HASTY,
        figure: Figure::Served, must_reach: 100.0,
        settings: TOLD_THE_CAPACITY,
    },
];

pub fn cases() -> Vec<Case> {
    let case = |incident: &'static Incident| {
        Case::new(&format!("incident/{}", incident.id), TABLE, |lab| {
            Ok(vec![incident.row(lab)?])
        })
    };
    INCIDENTS.iter().map(case).collect()
}

impl Incident {
    fn row(&self, lab: &Lab) -> Result<Row> {
        let mut row = vec![self.title.to_owned()];
        let kinds = Kind::ALL.into_iter().chain([Kind::Traefik]);
        for (kind, features) in kinds.zip(self.settings) {
            let is_wanted = lab.kinds.contains(&kind) || (kind == Kind::Traefik && lab.has_traefik);
            let report = is_wanted
                .then(|| self.run(lab, kind, features))
                .transpose()?;
            match report {
                Some(report) if kind == Kind::Evenkeel => row.extend(self.our_cells(&report)?),
                Some(report) => row.push(self.cell(&report)),
                None => row.extend(vec![
                    "–".into();
                    if kind == Kind::Evenkeel { 3 } else { 1 }
                ]),
            }
        }
        Ok(row)
    }

    /// The first half of the span is not measured.
    fn run(&self, lab: &Lab, kind: Kind, features: &[Feature]) -> Result<Report> {
        let backends = demo_backends(self.backends)?;
        let kind = match kind {
            Kind::Nginx if lab.has_new_nginx => Kind::NewNginx,
            _ => kind,
        };
        let proxy = Proxy::start(lab, kind, features, &addrs(&backends))?;
        let load = |rate| Load {
            warm_up: lab.span / 2,
            patience: self.patience,
            ..Load::new(&proxy.url("/"), rate, lab.span / 2)
        };
        let measured = load(self.rate);
        let rival = self.rival_rate.map(|rate| Load {
            from: Some(Ipv4Addr::new(127, 0, 0, 2).into()),
            ..load(rate)
        });
        let (rival, report) = together(|| rival.as_ref().map(Load::run), || measured.run());
        rival.transpose()?;
        Ok(report?)
    }

    fn measured(&self, report: &Report) -> f64 {
        match self.figure {
            Figure::Goodput(capacity) => 100.0 * report.goodput() / capacity,
            Figure::P99 => report.latency(0.99).as_secs_f64() * 1e3,
            Figure::Errors => 100.0 * report.failed() as f64 / report.sent() as f64,
            Figure::Served => 100.0 * report.served() as f64 / report.sent() as f64,
        }
    }

    fn simulated(&self) -> Result<Option<f64>> {
        let row = &simulator::rows(self.scenario)?[0];
        let field = |name: &str| row[name].as_f64();
        Ok(match self.figure {
            Figure::Goodput(capacity) => field("goodput").map(|it| 100.0 * it / capacity),
            Figure::P99 => field("p99_ms"),
            Figure::Errors => field("failed").map(|it| 100.0 * it),
            Figure::Served => (["modest", "normal"].iter())
                .find_map(|kind| Some(100.0 * row["served"][kind].as_f64()?)),
        })
    }

    fn show(&self, value: f64) -> String {
        match self.figure {
            Figure::P99 => format!("{value:.0} ms"),
            _ => format!("{}%", (value * 10.0).round() / 10.0),
        }
    }

    /// A percentile leaves out the requests that failed, so it is shown with their number.
    fn cell(&self, report: &Report) -> String {
        let figure = self.show(self.measured(report));
        match report.failed() {
            failed @ 1.. if self.figure == Figure::P99 => format!("{figure}, {failed} failed"),
            _ => figure,
        }
    }

    fn our_cells(&self, report: &Report) -> Result<[String; 3]> {
        let real = self.measured(report);
        let is_met = match self.figure {
            Figure::P99 | Figure::Errors => real <= self.must_reach,
            Figure::Goodput(_) | Figure::Served => real >= self.must_reach,
        };
        let simulated = self.simulated()?.ok_or("the simulator gave no figure")?;
        Ok([
            format!("**{}**", self.cell(report)),
            verdict(self.show(self.must_reach), is_met),
            verdict(self.show(simulated), simulator::agrees(simulated, real)),
        ])
    }
}
