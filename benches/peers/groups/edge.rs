//! CPU time for each request with the features of an edge proxy. Each row checks that its feature
//! has acted, in every proxy.

use std::fs;
use std::io::Write;
use std::time::Duration;

use flate2::write::GzEncoder;

use super::Case;
use super::cpu::{Costs, round, show_cost, with_ratio};
use crate::Result;
use crate::certificates::Key::Ecdsa;
use crate::feature::Feature::{self, *};
use crate::lab::Lab;
use crate::origin::{Origin, SMALL_BODY, text};
use crate::process::wait_for;
use crate::proxy::Kind::{self, Evenkeel, Haproxy, Nginx, Traefik};
use crate::proxy::Proxy;
use crate::services::{Collector, Redis};
use crate::table::{Row, Table, by_proxy};
use crate::traffic::Traffic::{self, *};
use crate::traffic::{SITE, browse};

#[rustfmt::skip]
const TABLE: Table = Table {
    title: "CPU per request: at the edge",
    columns: &["Workload", "evenkeel", "HAProxy", "nginx", "Traefik", "Ratio", "Range", "Must reach", "Goal"],
};

#[rustfmt::skip]
pub fn cases() -> Vec<Case> {
    vec![
        case("miss", "Cache misses, each stored under a new key", |lab| cache(lab, "/?n=", 1)),
        case("miss-16k", "The same, of 16 KiB", |lab| cache(lab, "/16k?n=", 1)),
        case("private", "Private replies through a cache, each to a new URL", |lab| cache(lab, "/private/?n=", 2)),
        case("basic-auth", "Basic auth: bcrypt, against the peers' plain text", basic_auth),
        case("forward-auth", "Forward auth", forward_auth),
        case("rewrite", "A rewrite by regex, and four header rules", rewrite),
        case("mirror", "Every request mirrored", mirror),
        case("traces-none", "Traces, none sampled, against no tracing", |lab| traces(lab, 0, &[Haproxy, Nginx])),
        case("traces-all", "Traces, all sampled", |lab| traces(lab, 100, &[Traefik])),
        case("cluster", "A rate limit and stickiness for 10,000 keys: shared through Redis, against local", cluster),
        case("site", "A whole site, over HTTP/2 and TLS", site),
    ]
}

fn case(id: &str, title: &'static str, measure: fn(&Lab) -> Result<Vec<Costs>>) -> Case {
    Case::new(&format!("edge/{id}"), TABLE, move |lab| {
        let costs = measure(lab)?;
        let mut row: Row = by_proxy(title, &costs, |costs| show_cost(costs));
        let traefik = costs.iter().find(|(kind, _)| *kind == Traefik);
        row.push(traefik.map_or("–".into(), |(_, costs)| show_cost(costs)));
        Ok(vec![with_ratio(row, &costs, 1.0, None)])
    })
}

/// evenkeel and its peers, in front of one origin.
struct Contest<'a> {
    lab: &'a Lab,
    proxies: Vec<Proxy<'a>>,
    origin: Origin,
}

impl<'a> Contest<'a> {
    fn start(lab: &'a Lab, peers: &[Kind], features: &[Feature]) -> Result<Self> {
        let origin = Origin::nginx(lab, features)?;
        let is_there = |kind: &&Kind| match kind {
            Traefik => lab.has_traefik,
            _ => lab.kinds.contains(kind),
        };
        let kinds = [Evenkeel].iter().chain(peers).filter(is_there);
        let proxies = kinds.map(|&kind| Proxy::start(lab, kind, features, &origin.addrs));
        Ok(Self {
            lab,
            proxies: proxies.collect::<Result<_>>()?,
            origin,
        })
    }

    /// The reply to `path`, less the header `without`, must have `wanted` in any letter case.
    fn expect(&self, path: &str, without: &str, wanted: &str) -> Result<()> {
        self.proxies.iter().try_for_each(|proxy| {
            let reply = browse(proxy, path, without)?.to_lowercase();
            let lacks = format_args!("the reply to {path} lacks {wanted:?}: {reply:.1000}");
            ensure(reply.contains(wanted), proxy, lacks)
        })
    }

    /// Of two requests for `path`, so many must reach the origin.
    fn expect_forwarded(&self, path: &str, wanted: u64) -> Result<()> {
        self.proxies.iter().try_for_each(|proxy| {
            let before = self.origin.count()?;
            (0..2).try_for_each(|_| browse(proxy, path, "").map(drop))?;
            let count = self.origin.count()? - before;
            let differs = format_args!("it forwarded {count} of 2 requests for {path}");
            ensure(count == wanted, proxy, differs)
        })
    }

    fn measure(&self, traffic: Traffic) -> Result<Vec<Costs>> {
        self.measure_with(traffic, 0, || Ok(0))
    }

    /// In each round, `count` must rise by `each` for a request. A few are under way as it ends.
    fn measure_with(
        &self,
        traffic: Traffic,
        each: u64,
        count: impl Fn() -> Result<u64>,
    ) -> Result<Vec<Costs>> {
        let costs = self.lab.alternate(&self.proxies, |proxy| {
            let (requests, before) = (self.origin.count()?, count()?);
            let cost = round(self.lab, traffic, proxy, &self.origin)?;
            let due = each * (self.origin.count()? - requests);
            let has_come = || count().is_ok_and(|count| count - before >= due * 98 / 100);
            let has_come = wait_for(Duration::from_secs(10), has_come);
            let came = count()? - before;
            ensure(has_come, proxy, format_args!("it sent {came} of {due}"))?;
            Ok(cost)
        })?;
        Ok(self.proxies.iter().map(|it| it.kind).zip(costs).collect())
    }
}

fn ensure(holds: bool, proxy: &Proxy, otherwise: std::fmt::Arguments) -> Result<()> {
    match holds {
        true => Ok(()),
        false => Err(format!("{}: {otherwise}", proxy.plan.folder.display()).into()),
    }
}

/// nginx writes a file for each reply, so HAProxy is the one to beat.
fn cache(lab: &Lab, prefix: &'static str, forwarded: u64) -> Result<Vec<Costs>> {
    let contest = Contest::start(lab, &[Haproxy, Nginx], &[Cache])?;
    contest.expect_forwarded(prefix, forwarded)?;
    contest.measure(Unique(prefix))
}

/// The peers remember no result, and would take milliseconds over bcrypt for each request.
fn basic_auth(lab: &Lab) -> Result<Vec<Costs>> {
    let contest = Contest::start(lab, &[Haproxy, Nginx], &[BasicAuth])?;
    contest.expect("/", "Authorization", " 401 ")?;
    contest.expect("/", "", SMALL_BODY)?;
    contest.measure(Get("/"))
}

fn forward_auth(lab: &Lab) -> Result<Vec<Costs>> {
    let server = Origin::nginx(lab, &[])?;
    let contest = Contest::start(lab, &[Nginx], &[ForwardAuth(server.addrs[0])])?;
    contest.expect("/", "Cookie", " 401 ")?;
    contest.expect("/echo/", "", "user=alice")?;
    contest.measure_with(Get("/"), 1, || server.count())
}

fn rewrite(lab: &Lab) -> Result<Vec<Costs>> {
    const PATH: &str = "/service7/items/42";
    let contest = Contest::start(lab, &[Haproxy, Nginx], &[Rewrite])?;
    contest.expect(PATH, "", "/echo/7/42 user= client=127.0.0.1 referer= ")?;
    contest.expect(PATH, "", "strict-transport-security: max-age=")?;
    contest.expect(PATH, "", "x-frame-options: deny")?;
    contest.measure(Get(PATH))
}

fn mirror(lab: &Lab) -> Result<Vec<Costs>> {
    let shadow = Origin::nginx(lab, &[])?;
    let contest = Contest::start(lab, &[Nginx], &[Mirror(shadow.addrs[0])])?;
    contest.measure_with(Get("/"), 1, || shadow.count())
}

/// A traced request has a span of its own, and one for its attempt.
fn traces(lab: &Lab, percent: u8, peers: &[Kind]) -> Result<Vec<Costs>> {
    let collector = Collector::start()?;
    let contest = Contest::start(lab, peers, &[Traces(collector.addr, percent)])?;
    let each = 2 * u64::from(percent) / 100;
    let costs = contest.measure_with(Get("/"), each, || Ok(collector.spans()))?;
    match (percent, collector.spans()) {
        (0, 1..) => Err("spans were sent, though none was to be sampled".into()),
        _ => Ok(costs),
    }
}

/// Redis runs beside the load, and its CPU time is not counted.
fn cluster(lab: &Lab) -> Result<Vec<Costs>> {
    let redis = Redis::start(lab)?;
    let contest = Contest::start(lab, &[Haproxy, Nginx], &[Cluster(redis.addr)])?;
    for proxy in &contest.proxies {
        let backend = || browse(proxy, "/echo/", "");
        let (first, second) = (backend()?, backend()?);
        let sticks = first.rsplit(' ').next() == second.rsplit(' ').next();
        ensure(sticks, proxy, format_args!("a key changed its backend"))?;
    }
    let costs = contest.measure(Spread)?;
    match (redis.members("*:rates")?, redis.members("*:sticky:*:used")?) {
        (1.., 10_000..) => Ok(costs),
        counts => Err(format!("Redis has {counts:?} debts and sticky keys").into()),
    }
}

fn site(lab: &Lab) -> Result<Vec<Costs>> {
    let server = Origin::nginx(lab, &[])?;
    #[rustfmt::skip]
    let features = [
        Tls(Ecdsa), Connections(16), RateLimit, Cache, Compress("gzip"), JsonLog, Site(server.addrs[0]),
    ];
    let contest = Contest::start(lab, &[Nginx], &features)?;
    for proxy in &contest.proxies {
        let folder = proxy.plan.folder.join("static");
        fs::create_dir(&folder)?;
        for kib in [4, 24, 100] {
            fs::write(folder.join(format!("{kib}k.png")), vec![0; kib << 10])?;
        }
        for (name, length) in [("site.css", 20_000), ("app.js", 150_000)] {
            fs::write(folder.join(name), text(length))?;
            let copy = fs::File::create(folder.join(format!("{name}.gz")))?;
            GzEncoder::new(copy, flate2::Compression::best()).write_all(&text(length))?;
        }
    }
    contest.expect("/api/cart", "Cookie", " 401 ")?;
    for path in ["/static/app.js", "/text", "/api/text"] {
        contest.expect(path, "", "content-encoding: gzip")?;
    }
    let is_forwarded = |path: &str| path.starts_with("/api/");
    for (path, _) in SITE {
        contest.expect(path, "", " 200 ")?;
        contest.expect_forwarded(path, if is_forwarded(path) { 2 } else { 0 })?;
    }
    let mut costs = contest.measure_with(Mix, 1, || server.count())?;
    for proxy in &contest.proxies {
        let logged = fs::metadata(proxy.plan.folder.join("access.log"))?.len();
        ensure(logged > 0, proxy, format_args!("it logged nothing"))?;
    }
    // Requests are counted at the origin, which sees only this share of them.
    let forwarded = SITE.iter().filter(|(path, _)| is_forwarded(path));
    let share = forwarded.map(|(_, percent)| *percent as f64).sum::<f64>() / 100.0;
    (costs.iter_mut().flat_map(|(_, rounds)| rounds)).for_each(|cost| *cost *= share);
    Ok(costs)
}
