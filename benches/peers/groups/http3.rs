//! CPU time for each request over HTTP/3, beside Caddy.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::Case;
use super::cpu::{show_cost, with_ratio};
use crate::Result;
use crate::certificates::{HOST, Key};
use crate::feature::Feature;
use crate::lab::Lab;
use crate::origin::Origin;
use crate::process::output;
use crate::proxy::{Kind, Proxy};
use crate::table::Table;
use crate::traffic::background_runtime;
use crate::traffic::quic::{self, Connection};

const FEATURES: &[Feature] = &[Feature::Tls(Key::Ecdsa), Feature::Http3];
const BROWSERS: usize = 16;

#[rustfmt::skip]
const TABLE: Table = Table {
    title: "CPU per request: HTTP/3",
    columns: &["Workload", "evenkeel", "Caddy", "Ratio", "Range", "Must reach", "Goal"],
};

#[derive(Clone, Copy)]
enum Load {
    /// gtlsclient asks for this path so many times.
    Get(&'static str, u64),
    /// It sends 1 MiB so many times, with a system call for each datagram.
    Upload(u64),
    /// Each browser asks for this path on so many streams at once.
    Browsers(&'static str, usize),
    /// Each browser sends 1 MiB at a time, in batches of datagrams.
    BatchedUpload,
    /// Each browser makes a connection for each request.
    Handshakes,
}

#[rustfmt::skip]
pub fn cases() -> Vec<Case> {
    vec![
        case("small", "Small HTTP/3 to HTTP/1.1", Load::Get("/", 40_000), 4.0, Some(6.0)),
        case("browser-small", "The same with a browser's headers", Load::Browsers("/", 10), 1.0, None),
        case("1m", "1 MiB over HTTP/3", Load::Get("/1m", 512), 2.0, Some(4.0)),
        case("browser-1m", "The same in datagrams of a browser's size", Load::Browsers("/1m", 1), 1.0, None),
        case("upload", "1 MiB upload over HTTP/3", Load::Upload(200), 1.0, None),
        case("batched-upload", "The same from a client that batches its datagrams", Load::BatchedUpload, 1.0, None),
        case("handshake", "Full QUIC handshake and one request", Load::Handshakes, 1.0, None),
    ]
}

fn case(id: &str, title: &'static str, load: Load, must_reach: f64, goal: Option<f64>) -> Case {
    Case::new(&format!("http3/{id}"), TABLE, move |lab: &Lab| {
        let (origin, body) = match load {
            Load::Upload(_) | Load::BatchedUpload => (Origin::demo(FEATURES)?, vec![b'x'; 1 << 20]),
            _ => (Origin::nginx(lab, FEATURES)?, Vec::new()),
        };
        let body = Bytes::from(body);
        let kinds = &[Kind::Evenkeel, Kind::Caddy][..1 + usize::from(lab.has_caddy)];
        let start = |&kind| Proxy::start(lab, kind, FEATURES, &origin.addrs);
        let proxies = kinds.iter().map(start).collect::<Result<Vec<_>>>()?;
        let costs = lab.alternate(&proxies, |proxy| match load {
            Load::Get(path, requests) => gtlsclient(proxy, &origin, &[], path, requests),
            Load::Upload(requests) => {
                let file = proxy.plan.folder.join("upload");
                fs::write(&file, &body)?;
                let options = ["-m", "POST", "-d", &file.to_string_lossy()];
                gtlsclient(proxy, &origin, &options, "/", requests)
            }
            Load::Browsers(path, streams) => {
                browsers(lab, proxy, &origin, (path, &body), Some(streams))
            }
            Load::BatchedUpload => browsers(lab, proxy, &origin, ("/", &body), Some(1)),
            Load::Handshakes => browsers(lab, proxy, &origin, ("/", &body), None),
        })?;
        let cells = costs.iter().map(|costs| show_cost(costs));
        let row = [title.into()].into_iter().chain(cells).collect();
        let costs: Vec<_> = kinds.iter().copied().zip(costs).collect();
        Ok(vec![with_ratio(row, &costs, must_reach, goal)])
    })
}

/// Microseconds for each of the requests that `load` says it has made.
fn cost(proxy: &Proxy, origin: &Origin, load: impl FnOnce() -> Result<u64>) -> Result<f64> {
    let family = proxy.process.family();
    let (count, cpu) = (origin.count()?, family.cpu()?);
    let requests = load()?;
    let (cpu, count) = (family.cpu()? - cpu, origin.count()? - count);
    if count != requests {
        return Err(format!("the origin got {count} of {requests} requests").into());
    }
    Ok(cpu.as_secs_f64() * 1e6 / requests as f64)
}

fn gtlsclient(
    proxy: &Proxy,
    origin: &Origin,
    options: &[&str],
    path: &str,
    requests: u64,
) -> Result<f64> {
    let ask = |more: &[&str]| {
        let (mut command, at) = (Command::new("gtlsclient"), proxy.plan.listen);
        command.arg("--exit-on-all-streams-close");
        command.args(options).args(more);
        command.args([at.ip().to_string(), at.port().to_string()]);
        output(command.arg(format!("https://{HOST}{path}")))
    };
    // It prints either every packet or nothing.
    let report = ask(&["--no-quic-dump", "--no-http-dump"])?;
    if !report.contains("[:status: 200]") {
        return Err(format!("a request failed:\n{report:.2000}").into());
    }
    cost(proxy, origin, || {
        let report = ask(&["--quiet", &format!("--nstreams={requests}")])?;
        report.is_empty().then_some(requests).ok_or(report.into())
    })
}

/// With `streams`, the connections are opened beforehand and kept.
fn browsers(
    lab: &Lab,
    proxy: &Proxy,
    origin: &Origin,
    (path, body): (&'static str, &Bytes),
    streams: Option<usize>,
) -> Result<f64> {
    let (runtime, server) = (background_runtime()?, proxy.plan.listen);
    let (_inside, mut clients) = (runtime.enter(), Vec::new());
    for _ in 0..BROWSERS {
        let endpoint = quic::endpoint(&lab.certificates, server)?;
        let open = |_| runtime.block_on(Connection::open(&endpoint, server));
        let kept = streams.map(open).transpose()?;
        clients.extend(vec![(endpoint, kept, body.clone()); streams.unwrap_or(1)]);
    }
    let end = Instant::now() + lab.round;
    let browse = |(endpoint, kept, body): (_, Option<Connection>, _)| async move {
        let mut requests = 0;
        while Instant::now() < end {
            let mut connection = match kept.clone() {
                Some(connection) => connection,
                None => Connection::open(&endpoint, server).await?,
            };
            connection.ask(path, &body).await?;
            requests += 1;
        }
        drop(kept);
        // Closing is a part of the cost.
        endpoint.wait_idle().await;
        Result::Ok(requests)
    };
    cost(proxy, origin, || {
        let all = try_join_all(clients.into_iter().map(browse).map(tokio::spawn));
        let limit = lab.round + Duration::from_secs(20);
        let counts = runtime.block_on(tokio::time::timeout(limit, all))??;
        counts.into_iter().sum()
    })
}
