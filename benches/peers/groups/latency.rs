//! The latency that a proxy adds under steady, moderate load.

use std::time::Duration;

use demo_backends::Spread;
use demo_backends::load::{Load, Report};

use super::Case;
use crate::Result;
use crate::lab::Lab;
use crate::origin::Origin;
use crate::proxy::Proxy;
use crate::table::{Row, Table, by_proxy, median};
use crate::traffic::BROWSER_HEADERS;
use crate::traffic::scheduled::run_clean;

pub fn cases() -> Vec<Case> {
    let table = Table {
        title: "Added latency at 5,000 requests a second",
        columns: &[
            "Percentile",
            "evenkeel",
            "HAProxy",
            "nginx",
            "With no proxy",
        ],
    };
    vec![Case::new("latency/added", table, added)]
}

fn added(lab: &Lab) -> Result<Vec<Row>> {
    let origin = Origin::nginx(lab, &[])?;
    let proxies = Proxy::start_all(lab, &[], &origin.addrs)?;
    let mut urls: Vec<_> = proxies.iter().map(|proxy| proxy.url("/")).collect();
    urls.push(format!("http://{}/", origin.addrs[0]));
    let headers = BROWSER_HEADERS
        .iter()
        .map(|(name, value)| Ok((name.parse()?, value.parse()?)));
    let headers: Vec<_> = headers.collect::<Result<_>>()?;
    let mut reports = lab.alternate(&urls, |url| {
        run_clean(&Load {
            gaps: Spread::Constant,
            warm_up: Duration::from_millis(100),
            headers: headers.clone(),
            ..Load::new(url, 5000, lab.round)
        })
    })?;
    let direct = reports.pop().unwrap_or_default();
    let reports: Vec<_> = lab.kinds.iter().copied().zip(reports).collect();
    let row = |(title, quantile)| {
        let micros = |report: &Report| report.latency(quantile).as_secs_f64() * 1e6;
        let mut row = by_proxy(title, &reports, |reports| {
            let added = reports
                .iter()
                .zip(&direct)
                .map(|(through, direct)| micros(through) - micros(direct));
            format!("{:+.0} µs", median(added))
        });
        row.push(format!("{:.0} µs", median(direct.iter().map(micros))));
        row
    };
    Ok([("p50", 0.5), ("p99", 0.99)].map(row).into())
}
