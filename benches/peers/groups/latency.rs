//! The latency that a proxy adds under steady load, alone and beside a client that keeps its
//! worker busy.

use std::fs;
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use demo_backends::Spread;
use demo_backends::load::{Load, Report};
use rustls::HandshakeKind;

use super::Case;
use crate::Result;
use crate::certificates::Key;
use crate::feature::{Feature, Section};
use crate::lab::{Lab, free_addr};
use crate::origin::Origin;
use crate::process::{output, wait_for};
use crate::proxy::{Kind, Proxy};
use crate::table::{Row, Summary, Table, by_proxy, median, thousands, verdict};
use crate::traffic::scheduled::{run_clean, together};
use crate::traffic::{BROWSER_HEADERS, Traffic};

#[rustfmt::skip]
const TABLE: Table = Table {
    title: "Added latency",
    columns: &["Load and figure", "evenkeel", "HAProxy", "nginx", "With no proxy", "Must reach"],
};

/// A tail needs more rounds than a mean does.
const MORE_ROUNDS: usize = 3;
/// And longer ones, or a few milliseconds of another program's work would decide a round's p99.
const LONGER_ROUNDS: u32 = 3;
const WARM_UP: Duration = Duration::from_millis(30);
const FILE: &str = "/large-file";

/// Another client of the same worker, which sends as fast as it is answered.
#[derive(Clone, Copy, PartialEq)]
enum Neighbour {
    Compressed,
    File,
    Download,
    Handshakes,
}

#[rustfmt::skip]
pub fn cases() -> Vec<Case> {
    let case = |id, title, rate, neighbour| Case::new(id, TABLE, move |lab| compare(lab, title, rate, neighbour));
    vec![
        case("latency/alone", "Alone", 5000, None),
        case("latency/gzip", "Beside gzip of 1 MB", 2000, Some(Neighbour::Compressed)),
        case("latency/file", "Beside a 100 MiB file", 2000, Some(Neighbour::File)),
        case("latency/download", "Beside 1 MiB bodies over TLS", 2000, Some(Neighbour::Download)),
        case("latency/handshakes", "Beside full handshakes", 2000, Some(Neighbour::Handshakes)),
    ]
}

impl Neighbour {
    fn traffic(self) -> Traffic {
        // As `Local`, its requests are counted apart from the measured ones.
        match self {
            Self::Compressed => Traffic::Local(Some("/long-text")),
            Self::File => Traffic::Local(Some(FILE)),
            Self::Download => Traffic::Local(Some("/1m")),
            Self::Handshakes => Traffic::Handshakes(HandshakeKind::Full),
        }
    }

    /// `None` if that proxy cannot serve it.
    fn features(self, kind: Kind) -> Option<Vec<Feature>> {
        use Feature::{Compress, Connections, FilesFirst, Native, Tls};
        let (one, native) = (Connections(1), |lines| Native(Section::Proxy, lines));
        Some(match (self, kind) {
            (Self::Compressed, Kind::Haproxy) => vec![one, native("compression algo gzip")],
            (Self::Compressed, _) => vec![one, Compress("gzip")],
            (Self::File, Kind::Haproxy) => return None,
            (Self::File, Kind::Nginx) => vec![one, FilesFirst, native("sendfile on;")],
            (Self::File, _) => vec![one, FilesFirst],
            (Self::Download, _) => vec![one, Tls(Key::Ecdsa)],
            (Self::Handshakes, _) => vec![Connections(16), Tls(Key::Ecdsa)],
        })
    }

    /// Runs `action` while this client is at work, and gives the client's replies a second too.
    fn beside<T>(
        self,
        lab: &Lab,
        (proxy, origin): (&Proxy, &Origin),
        action: impl FnOnce() -> Result<T>,
    ) -> Result<(T, f64)> {
        let ((started, has_started), (acting, has_acted)) = (mpsc::channel(), mpsc::channel());
        let client = move || -> Result<f64> {
            // It shares a CPU with the measured client and the origin, and must not delay those.
            let thread = nix::unistd::gettid().to_string();
            output(Command::new("chrt").args(["--idle", "--pid", "0", &thread]))?;
            let duration = lab.round + Duration::from_millis(250);
            let load = self.traffic().start(lab, proxy, duration)?;
            let has_begun = || load.count(origin).is_ok_and(|count| count > 1);
            if !wait_for(Duration::from_secs(20), has_begun) {
                return Err("the other client has stalled".into());
            }
            let (before, start) = (load.count(origin)?, Instant::now());
            started.send(())?;
            has_acted.recv()?;
            let rate = (load.count(origin)? - before) as f64 / start.elapsed().as_secs_f64();
            load.stop().map(|()| rate)
        };
        let (rate, outcome) = together(client, move || {
            has_started.recv()?;
            let outcome = action();
            acting.send(())?;
            outcome
        });
        let rate = rate?;
        Ok((outcome?, rate))
    }
}

/// Gives the proxy, and the URL for the measured requests, which are always plain.
fn start<'a>(
    lab: &'a Lab,
    kind: Kind,
    mut features: Vec<Feature>,
    origin: &Origin,
) -> Result<(Proxy<'a>, String)> {
    let plain = free_addr();
    let native = |lines: String| Feature::Native(Section::Proxy, lines.leak());
    features.push(match kind {
        Kind::Evenkeel => Feature::Toml(format!(
            "[frontends.plain]\nlisten = '{plain}'\npool = 'app'"
        )),
        Kind::Haproxy => native(format!("bind {plain}")),
        _ => native(format!(
            "server {{ listen {plain}; location / {{ proxy_pass http://app; }} }}"
        )),
    });
    let proxy = Proxy::start(lab, kind, &features, &origin.addrs)?;
    if proxy.plan.has(Feature::FilesFirst) {
        fs::write(proxy.plan.folder.join(&FILE[1..]), vec![b'x'; 100 << 20])?;
    }
    Ok((proxy, format!("http://{plain}/")))
}

fn compare(lab: &Lab, title: &str, rate: u32, neighbour: Option<Neighbour>) -> Result<Vec<Row>> {
    let origin = Origin::nginx(lab, &[])?;
    let mut targets = Vec::new();
    for &kind in &lab.kinds {
        if let Some(features) = neighbour.map_or(Some(Vec::new()), |it| it.features(kind)) {
            let (proxy, url) = start(lab, kind, features, &origin)?;
            targets.push((Some(proxy), url));
        }
    }
    targets.push((None, format!("http://{}/", origin.addrs[0])));
    // A peer would compress even these small replies.
    let headers = (BROWSER_HEADERS.iter())
        .filter(|(name, _)| *name != "Accept-Encoding")
        .map(|(name, value)| Ok((name.parse()?, value.parse()?)));
    let headers: Vec<_> = headers.collect::<Result<_>>()?;
    let mut rounds = lab.alternate_for(MORE_ROUNDS * lab.rounds, &targets, |(proxy, url)| {
        let load = Load {
            gaps: Spread::Constant,
            warm_up: WARM_UP,
            headers: headers.clone(),
            ..Load::new(url, rate, LONGER_ROUNDS * lab.round)
        };
        match neighbour.zip(proxy.as_ref()) {
            Some((it, proxy)) => it.beside(lab, (proxy, &origin), || run_clean(&load)),
            None => Ok((run_clean(&load)?, 0.0)),
        }
    })?;
    let direct = rounds.pop().unwrap_or_default();
    let kinds = targets.iter().filter_map(|it| Some(it.0.as_ref()?.kind));
    let rounds: Vec<_> = kinds.zip(rounds).collect();

    let percentile = |(name, quantile)| {
        let micros = |(report, _): &(Report, f64)| report.latency(quantile).as_secs_f64() * 1e6;
        let direct = median(direct.iter().map(micros));
        let added = |rounds: &[_]| Summary::of(rounds.iter().map(|it| micros(it) - direct));
        let added: Vec<_> = (rounds.iter().map(|(kind, it)| (*kind, added(it)))).collect();
        let mut row = by_proxy(&format!("{title}: {name}"), &added, |it| {
            format!("{:+.0} µs ({:.0} to {:.0})", it.median, it.least, it.most)
        });
        row.push(format!("{direct:.0} µs"));
        if let [(Kind::Evenkeel, ours), peers @ ..] = &added[..] {
            let is_best = peers.iter().all(|(_, peer)| ours.median <= peer.median);
            row.push(verdict("The least", is_best));
        }
        row
    };
    let mut rows = Vec::from([("p50", 0.5), ("p99", 0.99)].map(percentile));
    if neighbour.is_some() {
        let title = format!("{title}: that client's replies a second");
        rows.push(by_proxy(&title, &rounds, |rounds| {
            thousands(median(rounds.iter().map(|(_, rate)| *rate)).round() as usize)
        }));
    }
    Ok(rows)
}
