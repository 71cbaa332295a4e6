//! Small messages, where the kernel has most of the cost, beside a relay that does nothing else.

use super::Case;
use super::cpu::{measure, ratio, show_cost, show_ratio};
use crate::Result;
use crate::feature::Feature;
use crate::lab::Lab;
use crate::proxy::{Kind, Proxy};
use crate::table::{Row, Table, by_proxy, median, verdict};
use crate::traffic::Traffic;

#[rustfmt::skip]
const TABLE: Table = Table {
    title: "CPU per request: small messages",
    columns: &[
        "Workload", "evenkeel", "HAProxy", "nginx", "Ratio", "Range", "Floor", "Over the floor", "Must reach", "Goal",
    ],
};

#[derive(Clone, Copy)]
enum Target {
    Ratio(f64),
    PercentOver(f64),
}

#[rustfmt::skip]
pub fn cases() -> Vec<Case> {
    use Target::{PercentOver, Ratio};
    let case = |id, title, traffic, features: &'static [Feature], targets| {
        Case::new(id, TABLE, move |lab| Ok(vec![compare(lab, title, traffic, features, targets)?]))
    };
    let (http, tunnel) = ([PercentOver(8.0), PercentOver(4.0)], [Ratio(1.0), PercentOver(2.0)]);
    vec![
        case("target/small", "HTTP/1.1 keep-alive, small body", Traffic::Get("/"), &[], http),
        case("target/tcp", "TCP, small messages", Traffic::Get("/"), &[Feature::Tcp], tunnel),
        case("target/websocket", "WebSocket message and its echo", Traffic::WebSocketMessages, &[Feature::WebSocket], tunnel),
    ]
}

fn compare(
    lab: &Lab,
    title: &str,
    traffic: Traffic,
    features: &[Feature],
    targets: [Target; 2],
) -> Result<Row> {
    let origin = traffic.origin(lab, features)?;
    let mut proxies = Proxy::start_all(lab, features, &origin.addrs)?;
    proxies.push(Proxy::start(lab, Kind::Relay, features, &origin.addrs)?);
    let mut costs = measure(lab, traffic, &proxies, &origin)?;
    let (_, floor) = costs.pop().ok_or("the relay was not measured")?;
    let mut row = by_proxy(title, &costs, |costs| show_cost(costs));
    let ratio = ratio(&costs);
    row.extend(ratio.map(show_ratio).unwrap_or_default());
    row.push(show_cost(&floor));
    if let Some((Kind::Evenkeel, ours)) = costs.first() {
        let rounds = ours.iter().zip(&floor);
        let over = median(rounds.map(|(ours, floor)| 100.0 * (ours / floor - 1.0)));
        row.push(format!("**{over:.1}%**"));
        row.extend(targets.map(|target| match target {
            Target::PercentOver(most) => verdict(format_args!("{most}%"), over <= most),
            Target::Ratio(least) => ratio.map_or(String::new(), |ratio| {
                verdict(format_args!("{least}x"), ratio.median >= least)
            }),
        }));
    }
    Ok(row)
}
