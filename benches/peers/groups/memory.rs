//! The memory that an idle connection holds.

use std::any::Any;
use std::net::Ipv4Addr;
use std::thread;
use std::time::Duration;

use rustls::HandshakeKind;
use tokio::net::TcpSocket;

use super::Case;
use crate::Result;
use crate::certificates::Key;
use crate::feature::{self, Feature};
use crate::lab::{Lab, connections_allowed};
use crate::origin::Origin;
use crate::proxy::{Kind, Proxy};
use crate::table::{Row, Table, by_proxy, thousands, verdict};
use crate::traffic::{background_runtime, clients};

const TABLE: Table = Table {
    title: "Memory for each idle connection",
    columns: &[
        "Connections",
        "evenkeel",
        "HAProxy",
        "nginx",
        "Must reach",
        "Goal",
    ],
};

/// These are open before the first reading, so that what is allocated once is left out.
const WARM_UP: usize = 100;

pub fn cases() -> Vec<Case> {
    let case = |id, title, feature: Option<Feature>, targets: &'static [f64]| {
        Case::new(id, TABLE, move |lab| {
            Ok(vec![compare(lab, title, feature.clone(), targets)?])
        })
    };
    vec![
        case("target/idle-http", "HTTP", None, &[0.7, 0.5]),
        case("target/idle-tcp", "TCP", Some(Feature::Tcp), &[1.6, 1.0]),
        case(
            "traffic/idle-tls",
            "HTTP over TLS",
            Some(Feature::Tls(Key::Ecdsa)),
            &[],
        ),
    ]
}

fn compare(lab: &Lab, title: &str, feature: Option<Feature>, targets_kib: &[f64]) -> Result<Row> {
    let count = connections_allowed(100_000);
    // Eight backends, because the ports toward one run out at 28,000 sessions.
    let features: Vec<_> = feature
        .into_iter()
        .chain([Feature::Connections(count), Feature::Backends(8)])
        .collect();
    let origin = Origin::nginx(lab, &features)?;
    let mut results = Vec::new();
    for &kind in &lab.kinds {
        results.push((
            kind,
            kib_each(
                lab,
                &Proxy::start(lab, kind, &features, &origin.addrs)?,
                count,
            )?,
        ));
    }
    let mut row = by_proxy(&format!("{} {title}", thousands(count)), &results, |kib| {
        format!("{kib:.2} KiB")
    });
    if let Some(&(Kind::Evenkeel, ours)) = results.first() {
        row.extend(
            targets_kib
                .iter()
                .map(|&target| verdict(format_args!("{target} KiB"), ours <= target)),
        );
    }
    row.resize(TABLE.columns.len(), String::new());
    Ok(row)
}

/// Each connection makes one request and then stays open.
fn kib_each(lab: &Lab, proxy: &Proxy, count: usize) -> Result<f64> {
    let runtime = background_runtime()?;
    let tls = lab.certificates.client(HandshakeKind::Full)?;
    let open = async |n: usize| -> Result<Box<dyn Any>> {
        let socket = TcpSocket::new_v4()?;
        socket.set_nodelay(true)?;
        socket.bind((Ipv4Addr::new(127, 2, 0, 1 + (n / 5000) as u8), 0).into())?;
        let mut stream = socket.connect(proxy.plan.listen).await?;
        if feature::tls(&proxy.plan.features).is_none() {
            clients::exchange(&mut stream, "keep-alive").await?;
            return Ok(Box::new(stream) as Box<dyn Any>);
        }
        let mut stream = clients::handshake(stream, tls.clone()).await?;
        clients::exchange(&mut stream, "keep-alive").await?;
        Ok(Box::new(stream))
    };
    let (mut held, mut before) = (Vec::new(), 0.0);
    for n in 0..count {
        if n == WARM_UP {
            before = proxy.process.family().memory_kib();
        }
        held.push(runtime.block_on(open(n))?);
    }
    thread::sleep(Duration::from_secs(1));
    let family = proxy.process.family();
    if family.descriptors()? < count {
        return Err(format!("{} closed idle connections", proxy.kind.command()).into());
    }
    Ok((family.memory_kib() - before) / (count - WARM_UP) as f64)
}
