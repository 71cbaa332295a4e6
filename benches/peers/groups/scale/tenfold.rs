//! What a start and a reload cost, in time and memory, at ten times the usual size.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use socket2::{Domain, Socket, Type};

use super::{Case, reload, timed};
use crate::Result;
use crate::feature::{Algorithm, Feature, Match, Section};
use crate::lab::Lab;
use crate::origin::Origin;
use crate::process::{Process, wait_for};
use crate::proxy::Kind::{self, Evenkeel, Haproxy, Nginx};
use crate::proxy::Proxy;
use crate::table::{Row, Table};
use crate::traffic::get;
use crate::traffic::scheduled::{together, under_load};

const TABLE: Table = Table {
    title: "At ten times the usual size",
    columns: &[
        "With",
        "Proxy",
        "Start",
        "Memory",
        "Reload, no change",
        "Reload, one more",
        "Slowest request",
        "Memory after",
    ],
};
const COUNT: usize = 100_000;
const CERTIFICATES: usize = 5000;
const REPLIES: usize = 1_000_000;
/// The first route by prefix or by expression takes it.
const PATH: &str = "/service0/items/1";
/// evenkeel has given freed memory back by then.
const SETTLE: Duration = Duration::from_millis(1100);

/// What there are many of.
#[derive(Clone, Copy)]
enum Subject {
    Backends(Algorithm),
    Routes(Match),
    Certificates,
    Replies,
}

/// A peer is left out where it needs more than a few seconds, and where a reload empties its cache.
pub fn cases() -> Vec<Case> {
    use Subject::*;
    let case = |id: &str, title: &'static str, subject, kinds: &'static [Kind]| {
        Case::new(&format!("scale/tenfold/{id}"), TABLE, move |lab| {
            let kinds = kinds.iter().filter(|kind| lab.kinds.contains(kind));
            (kinds.map(|&kind| measure(lab, kind, subject, title))).collect()
        })
    };
    let [plain, ring] = [Algorithm::PowerOfTwo, Algorithm::ConsistentHash].map(Backends);
    let [host, prefix, regex] = [Match::Host, Match::Prefix, Match::Regex].map(Routes);
    let (alone, nginx, haproxy) = (&[Evenkeel], &[Evenkeel, Nginx], &[Evenkeel, Haproxy]);
    vec![
        case("plain", "100,000 backends", plain, nginx),
        case("ring", "The same as a ring", ring, alone),
        case("host", "100,000 routes by host", host, haproxy),
        case("prefix", "By prefix", prefix, haproxy),
        case("regex", "By regex", regex, haproxy),
        case("certificates", "5,000 certificates", Certificates, haproxy),
        case("cache", "A million cached replies", Replies, alone),
    ]
}

fn measure(lab: &Lab, kind: Kind, subject: Subject, title: &str) -> Result<Row> {
    let folder = lab.folder("many")?;
    let origin = Origin::nginx(lab, &[Feature::Cache])?;
    let (mut features, mut backends) = (vec![Feature::Generation(0)], origin.addrs.clone());
    let native = |ours: String, haproxy: String| {
        let lines = if kind == Evenkeel { ours } else { haproxy };
        Feature::Native(Section::Proxy, lines.leak())
    };
    match subject {
        Subject::Backends(algorithm) => {
            features.push(Feature::Balance(algorithm));
            let port = serve_all_of_loopback()?;
            let addr = |n| (Ipv4Addr::from_bits((127 << 24) + 1 + n as u32), port).into();
            backends = (0..=COUNT).map(addr).collect();
        }
        Subject::Routes(by) => {
            let otherwise = native("pool = 'app'".into(), "default_backend app".into());
            features.extend([Feature::Routes(by, COUNT), otherwise]);
        }
        Subject::Certificates => {
            (0..CERTIFICATES).try_for_each(|n| write_certificate(&folder, n))?;
            let (listen, folder) = (crate::lab::free_addr(), folder.display());
            features.push(match kind {
                Evenkeel => Feature::Toml(format!(
                    "[frontends.tls]\nlisten = '{listen}'\npool = 'app'\n\
                     tls.certificates.dir = '{folder}'"
                )),
                _ => native(String::new(), format!("bind {listen} ssl crt {folder}")),
            });
        }
        Subject::Replies => {
            features.extend([
                Feature::Cache,
                Feature::Toml("[cache]\nsize = '2GiB'".into()),
            ]);
        }
    }
    let (first, held_back) = backends.split_at(backends.len().min(COUNT));

    let mut proxy = Proxy::start(lab, kind, &features, first)?;
    get(proxy.plan.listen, PATH)?;
    let start = proxy.started.elapsed().as_secs_f64();
    if let Subject::Replies = subject {
        fill_cache(&proxy, &folder)?;
    }
    let memory = settled_memory(&proxy);
    // The peers do all the same work whatever has changed, and don't say when it is done.
    let unchanged = match kind {
        Evenkeel => with_peak(&proxy, || proxy.control(&["reload"]).map(drop))?,
        _ => "–".into(),
    };

    proxy.plan.backends.extend(held_back);
    for feature in &mut proxy.plan.features {
        if let Feature::Routes(_, count) = feature {
            *count += 1;
        }
    }
    if let Subject::Certificates = subject {
        write_certificate(&folder, CERTIFICATES)?;
    }
    proxy.write_generation(2)?;
    let change = || with_peak(&proxy, || reload(&proxy, PATH, 2));
    let (changed, report) = under_load(&proxy.url(PATH), change)?;
    if kind == Evenkeel && report.failed() > 0 {
        return Err(format!("requests failed during a reload:\n{report}").into());
    }
    Ok(vec![
        title.into(),
        if kind == Haproxy {
            "HAProxy"
        } else {
            kind.command()
        }
        .into(),
        millis(start),
        memory,
        unchanged,
        changed,
        millis(report.latency(1.0).as_secs_f64()),
        settled_memory(&proxy),
    ])
}

fn millis(seconds: f64) -> String {
    format!("{:.0} ms", seconds * 1e3)
}

fn mebibytes(kib: f64) -> String {
    format!("{:.0} MiB", kib / 1024.0)
}

fn settled_memory(proxy: &Proxy) -> String {
    if proxy.kind == Evenkeel {
        thread::sleep(SETTLE);
    }
    mebibytes(proxy.process.family().memory_kib())
}

/// How long the action takes, and the most memory that the proxy has meanwhile.
fn with_peak(proxy: &Proxy, action: impl FnOnce() -> Result<()>) -> Result<String> {
    let is_done = AtomicBool::new(false);
    let sample = || {
        let mut peak = 0.0;
        while !is_done.load(Relaxed) {
            thread::sleep(Duration::from_millis(20));
            peak = proxy.process.family().memory_kib().max(peak);
        }
        peak
    };
    let (peak, seconds) = together(sample, || (timed(action), is_done.store(true, Relaxed)).0);
    Ok(format!("{}, {}", millis(seconds?), mebibytes(peak)))
}

/// Answers on a port of every loopback address, which nginx would need a socket for each of.
fn serve_all_of_loopback() -> Result<u16> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind_device(Some(b"lo"))?;
    socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into())?;
    socket.listen(4096)?;
    let listener = TcpListener::from(socket);
    let port = listener.local_addr()?.port();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut head = BufReader::new(&client).lines().map_while(|line| line.ok());
            if head.any(|line| line.is_empty()) {
                let reply = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
                client.write_all(reply).ok();
            }
        }
    });
    Ok(port)
}

fn write_certificate(folder: &Path, number: usize) -> Result<()> {
    let host = Match::Host.pattern(number);
    let site = rcgen::generate_simple_self_signed([host.clone()])?;
    let text = site.cert.pem() + &site.signing_key.serialize_pem();
    Ok(fs::write(folder.join(host + ".pem"), text)?)
}

fn fill_cache(proxy: &Proxy, folder: &Path) -> Result<()> {
    let script = r"n = 0 function request() n = n + 1 return 'GET /' .. n .. ' HTTP/1.1\r\nHost: a\r\n\r\n' end";
    fs::write(folder.join("fill.lua"), script)?;
    let mut wrk = Command::new("wrk");
    wrk.args([
        "-t1",
        "-c64",
        "-d120s",
        "--script=fill.lua",
        &proxy.url("/"),
    ]);
    let _load = Process::start(&wrk, None, folder)?;
    let stored = || {
        thread::sleep(Duration::from_millis(50));
        let metrics = get(proxy.plan.admin, "/metrics").ok()?;
        let mut lines = metrics.lines();
        (lines
            .find_map(|line| line.strip_prefix("evenkeel_cache_replies "))?
            .parse())
        .ok()
    };
    let is_full = wait_for(Duration::from_secs(120), || stored() >= Some(REPLIES));
    Ok(is_full.then_some(()).ok_or("the cache did not fill")?)
}
