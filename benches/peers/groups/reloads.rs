//! Reloads and upgrades under load, with long-lived connections open.

use std::time::{Duration, Instant};

use super::Case;
use crate::Result;
use crate::feature::Feature;
use crate::lab::{Lab, free_addr};
use crate::origin::{addrs, demo_backends};
use crate::process::wait_for;
use crate::proxy::{Kind, Proxy};
use crate::table::{Row, Table, thousands, verdict};
use crate::traffic::clients::{self, Clients};
use crate::traffic::get;
use crate::traffic::scheduled::{failures, under_load};

const TABLE: Table = Table {
    title: "Reloads and upgrades at 1,000 requests a second",
    columns: &[
        "Change",
        "Each",
        "Requests",
        "Failed",
        "Slowest",
        "Connections closed",
        "Memory after 10%, 50%, 100%",
    ],
};
/// Of each kind.
const CONNECTIONS: usize = 50;
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Change {
    Reload,
    Upgrade,
}

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("change/reloads", TABLE, |lab| {
            repeat(lab, Change::Reload, "reloads", 1000)
        }),
        Case::new("change/upgrades", TABLE, |lab| {
            repeat(lab, Change::Upgrade, "upgrades", 20)
        }),
    ]
}

fn repeat(lab: &Lab, change: Change, title: &str, times: usize) -> Result<Vec<Row>> {
    let backends = demo_backends(&["delay=5ms"; 3])?;
    let (tcp, echo) = (free_addr(), backends[0].tcp_addr());
    let tcp_frontend = format!(
        "[frontends.tcp]\nprotocol = 'tcp'\nlisten = '{tcp}'\npool = 'echo'\n[pools.echo]\nbackends = ['{echo}']"
    );
    let mut proxy = Proxy::start(
        lab,
        Kind::Evenkeel,
        &[Feature::Toml(tcp_frontend)],
        &addrs(&backends),
    )?;
    let web = proxy.plan.listen;
    let mut held = vec![
        Clients::start(CONNECTIONS, |_, tally| {
            clients::websocket(web, PAUSE, tally)
        })?,
        Clients::start(CONNECTIONS, |_, tally| {
            clients::tcp_session(tcp, PAUSE, tally)
        })?,
    ];
    // An upgrade ends kept-alive connections by design, each after one last answer.
    if change == Change::Reload {
        held.push(Clients::start(CONNECTIONS, |_, tally| {
            clients::keep_alive(web, PAUSE, tally)
        })?);
    }
    if !wait_for(Duration::from_secs(10), || {
        held.iter()
            .all(|clients| clients.count() >= 2 * CONNECTIONS as u64)
    }) {
        return Err("the long-lived connections did not open".into());
    }

    let ((each, memory), report) = under_load(&proxy.url("/"), || {
        let (start, mut memory) = (Instant::now(), Vec::new());
        for n in 1..=times {
            proxy.write_generation(n)?;
            if change == Change::Reload {
                proxy.control(&["reload"])?;
            } else {
                proxy.control(&["upgrade"])?;
                proxy.process.follow_successor()?;
            }
            if [times / 10, times / 2, times].contains(&n) {
                memory.push(format!(
                    "{:.1}",
                    proxy.process.family().memory_kib() / 1024.0
                ));
            }
        }
        Ok((start.elapsed() / times as u32, memory))
    })?;
    if !get(web, "/")?.contains(&format!("x-generation: {times}\r\n")) {
        return Err("the last change did not take effect".into());
    }
    let open = held.len() * CONNECTIONS;
    let closed = held.into_iter().flat_map(Clients::stop).count();
    Ok(vec![vec![
        format!("{} {title}", thousands(times)),
        format!("{each:.1?}"),
        thousands(report.sent() as usize),
        verdict(failures(&report), report.failed() == 0),
        format!("{:.1?}", report.latency(1.0)),
        verdict(format_args!("{closed} of {open}"), closed == 0),
        format!("{} MiB", memory.join(", ")),
    ]])
}
