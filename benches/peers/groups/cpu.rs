//! The proxy's CPU time for each request.

use std::thread;
use std::time::Duration;

use super::Case;
use crate::Result;
use crate::feature::{self, Feature};
use crate::lab::Lab;
use crate::origin::Origin;
use crate::process::wait_for;
use crate::proxy::{Kind, Proxy};
use crate::table::{Row, Summary, Table, by_proxy, median, thousands, verdict};
use crate::traffic::{Running, Traffic, compressed_size};
use crate::workloads::Workload;

const WARM_UP: Duration = Duration::from_millis(100);

pub fn cases(group: &str, title: &'static str, workloads: Vec<Workload>) -> Vec<Case> {
    let columns = &[
        "Workload",
        "evenkeel",
        "HAProxy",
        "nginx",
        "Ratio",
        "Range",
        "Must reach",
        "Goal",
    ];
    let case = |workload: Workload| {
        let id = format!("{group}/{}", workload.id);
        Case::new(&id, Table { title, columns }, move |lab| {
            Ok(vec![compare(lab, &workload)?])
        })
    };
    workloads.into_iter().map(case).collect()
}

pub fn worker_cases() -> Vec<Case> {
    let table = Table {
        title: "CPU per request: two workers against one",
        columns: &["Small HTTP/1.1", "evenkeel", "HAProxy", "nginx"],
    };
    vec![Case::new("workers/two", table, two_workers)]
}

fn compare(lab: &Lab, workload: &Workload) -> Result<Row> {
    let (traffic, features) = (workload.traffic, &workload.features);
    let origin = traffic.origin(lab, features)?;
    let mut proxies = Proxy::start_all(lab, features, &origin.addrs)?;
    // Its OpenSSL is all that could make it the cheaper nginx.
    if lab.has_new_nginx && feature::tls(features).is_some() {
        proxies.push(Proxy::start(lab, Kind::NewNginx, features, &origin.addrs)?);
    }
    let costs = measure(lab, traffic, &proxies, &origin)?;
    let mut row = by_proxy(&workload.title, &costs, |costs| show_cost(costs));
    let nginxes = (costs.iter()).filter(|(kind, _)| matches!(kind, Kind::Nginx | Kind::NewNginx));
    if let Some((Kind::NewNginx, costs)) = cheapest(nginxes) {
        row[Kind::ALL.len()] = format!("{} †", show_cost(costs));
    }
    if (workload.features.iter()).any(|it| matches!(it, Feature::Compress(_))) {
        let path = workload.traffic.path();
        let size = |proxy: &Proxy| compressed_size(proxy.plan.listen, path).map(thousands);
        let sizes: Vec<_> = proxies.iter().map(size).collect::<Result<_>>()?;
        row[0] += &format!(" (to {} bytes)", sizes.join(" against "));
    }
    Ok(with_ratio(row, &costs, workload.must_reach, workload.goal))
}

/// A proxy's cost in each round.
pub type Costs = (Kind, Vec<f64>);

pub fn measure(
    lab: &Lab,
    traffic: Traffic,
    proxies: &[Proxy],
    origin: &Origin,
) -> Result<Vec<Costs>> {
    let costs = lab.alternate(proxies, |proxy| round(lab, traffic, proxy, origin))?;
    Ok(proxies.iter().map(|proxy| proxy.kind).zip(costs).collect())
}

/// Chosen over the whole run: the cheaper of two in each round would pick their noise.
fn cheapest<'a>(costs: impl IntoIterator<Item = &'a Costs>) -> Option<&'a Costs> {
    (costs.into_iter()).min_by(|a, b| median(a.1.clone()).total_cmp(&median(b.1.clone())))
}

/// The cheapest peer's cost over evenkeel's, if both were measured.
pub fn ratio(costs: &[Costs]) -> Option<Summary> {
    let [(Kind::Evenkeel, ours), peers @ ..] = costs else {
        return None;
    };
    let rounds = cheapest(peers)?.1.iter().zip(ours);
    Some(Summary::of(rounds.map(|(peer, ours)| peer / ours)))
}

pub fn show_ratio(ratio: Summary) -> [String; 2] {
    let Summary {
        median,
        least,
        most,
    } = ratio;
    [format!("**{median:.2}x**"), format!("{least:.2}–{most:.2}")]
}

pub fn with_ratio(mut row: Row, costs: &[Costs], must_reach: f64, goal: Option<f64>) -> Row {
    if let Some(ratio) = ratio(costs) {
        let against = |target: f64| verdict(format_args!("{target}x"), ratio.median >= target);
        row.extend(show_ratio(ratio));
        row.extend([against(must_reach), goal.map(against).unwrap_or_default()]);
    }
    row
}

fn two_workers(lab: &Lab) -> Result<Vec<Row>> {
    let origin = Origin::nginx(lab, &[])?;
    let mut proxies = Proxy::start_all(lab, &[], &origin.addrs)?;
    proxies.extend(Proxy::start_all(
        lab,
        &[Feature::Workers(2)],
        &origin.addrs,
    )?);
    let costs = lab.alternate(&proxies, |proxy| {
        round(lab, Traffic::Get("/"), proxy, &origin)
    })?;
    let (one, two) = costs.split_at(lab.kinds.len());
    let costs: Vec<_> = lab.kinds.iter().copied().zip(one.iter().zip(two)).collect();
    Ok(vec![
        by_proxy("One worker", &costs, |(one, _)| show_cost(one)),
        by_proxy("Two workers", &costs, |(_, two)| show_cost(two)),
        by_proxy("Change (target: under +10%)", &costs, |(one, two)| {
            format!(
                "{:+.0}%",
                median(
                    one.iter()
                        .zip(*two)
                        .map(|(one, two)| 100.0 * (two / one - 1.0))
                )
            )
        }),
    ])
}

/// Microseconds a request.
pub fn round(lab: &Lab, traffic: Traffic, proxy: &Proxy, origin: &Origin) -> Result<f64> {
    let named = |error| format!("{}: {error}", proxy.plan.folder.display());
    // Load that ends by itself is run again for longer if a slow start used up its time.
    for allowance in [250, 1000, 4000].map(Duration::from_millis) {
        let load = traffic.start(lab, proxy, lab.round + allowance)?;
        let cost = window(lab, traffic, &load, proxy, origin);
        let covered = !load.has_ended();
        load.stop().map_err(named)?;
        if covered {
            return Ok(cost.map_err(named)?);
        }
    }
    Err(named("the load ended before the round did".into()).into())
}

/// Measures in the midst of the load, which leaves out opening and closing its connections.
fn window(
    lab: &Lab,
    traffic: Traffic,
    load: &Running,
    proxy: &Proxy,
    origin: &Origin,
) -> Result<f64> {
    let advance = |requests: usize| -> Result<()> {
        let wanted = load.count(origin)? + requests as u64;
        let done = || load.has_ended() || load.count(origin).is_ok_and(|count| count >= wanted);
        wait_for(Duration::from_secs(20), done)
            .then_some(())
            .ok_or("the load has stalled".into())
    };
    let features = &proxy.plan.features;
    advance(
        2 * (feature::connections(features) + feature::backends(features)) + traffic.to_learn(),
    )?;
    // Only now: a peer listens before it has forked its worker.
    let family = proxy.process.family();
    // Both ends of the window fall where a request begins, which matters when they are few.
    let sample = || -> Result<_> {
        advance(1)?;
        Ok((load.count(origin)?, family.cpu()?))
    };
    thread::sleep(WARM_UP);
    let (count_before, cpu_before) = sample()?;
    thread::sleep(lab.round);
    let (count, cpu) = sample()?;
    Ok((cpu - cpu_before).as_secs_f64() * 1e6 / (count - count_before) as f64)
}

pub fn show_cost(costs: &[f64]) -> String {
    match median(costs.iter().copied()) {
        cost @ ..100.0 => format!("{cost:.1} µs"),
        cost => format!("{} µs", thousands(cost.round() as usize)),
    }
}
