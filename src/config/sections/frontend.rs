//! `[frontends.NAME]`.

use std::net::IpAddr;

use ipnet::IpNet;

use super::references::{Addresses, Pools};
use super::{common, headers, route};
use crate::config::reader::{Table, Value};
use crate::config::{Certificate, Frontend, FrontendTimeouts, FrontendTls, Protocol, Udp};

const MOST_CONNECTIONS: usize = 100_000_000;

const HTTP_ONLY: [&str; 4] = [
    "max_header_size",
    "max_body",
    "request_headers",
    "response_headers",
];
const STREAMS_ONLY: [&str; 6] = [
    "trusted_proxies",
    "proxy_protocol",
    "timeouts",
    "tcp_keepalive",
    "tls",
    "routes",
];

pub fn read(value: Value, pools: &mut Pools, addresses: &mut Addresses) -> Option<Frontend> {
    let table = value.table()?;
    let stated = table.get("protocol").map(Value::keyword);
    let protocol = stated.flatten().unwrap_or_default();
    let here = format!("on a frontend whose protocol is \"{protocol}\"");
    match protocol {
        // With the protocol misspelt, there is no telling which keys suit it.
        _ if stated == Some(None) => {}
        Protocol::Http => table.refuse(&["udp"], &here),
        Protocol::Tcp => table.refuse(&[&HTTP_ONLY[..], &["udp"]].concat(), &here),
        Protocol::Udp => table.refuse(&[&HTTP_ONLY[..], &STREAMS_ONLY].concat(), &here),
    }

    let mut frontend = Frontend::new(value.key(), protocol);
    if let Some(listen) = table.require("listen", "\":8080\"") {
        let claim = |value| addresses.claim(value, protocol == Protocol::Udp);
        frontend.listen = listen.filled_list(claim).unwrap_or_default();
    }
    frontend.max_connections = table.read("max_connections", |v| v.integer(1..=MOST_CONNECTIONS));
    table.set(
        "max_header_size",
        &mut frontend.max_header_size,
        header_size,
    );
    table.set(
        "tcp_keepalive",
        &mut frontend.tcp_keepalive,
        common::tcp_keepalive,
    );
    table.set("max_body", &mut frontend.max_body, common::max_body);
    table.set(
        "request_headers",
        &mut frontend.request_headers,
        headers::rules,
    );
    table.set(
        "response_headers",
        &mut frontend.response_headers,
        headers::rules,
    );
    table.set("udp", &mut frontend.udp, udp);
    table.set("timeouts", &mut frontend.timeouts, |value| {
        timeouts(value, protocol, &here)
    });
    frontend.tls = table.read("tls", tls);
    trust(&table, &mut frontend);

    let routes = table.get("routes").filter(|all| all.items().len() > 0);
    let pool = match routes.is_some() || table.has_misspelt(&["routes"]) {
        true => table.get("pool"),
        false => table.require("pool", "\"NAME\""),
    };
    frontend.pool = pool.and_then(|pool| pools.named_by(pool, protocol));
    frontend.routes = routes.map_or(Vec::new(), |all| route::read_all(all, protocol, pools));
    Some(frontend)
}

fn header_size(value: Value) -> Option<usize> {
    match value.size()? {
        size @ 1024..=0x10_0000 => Some(size as usize),
        _ => value.fail("`max_header_size` must be from \"1KiB\" to \"1MiB\""),
    }
}

fn timeouts(value: Value, protocol: Protocol, here: &str) -> Option<FrontendTimeouts> {
    let (table, mut timeouts) = (value.table()?, FrontendTimeouts::default());
    if protocol == Protocol::Tcp {
        table.refuse(&["idle"], &format!("{here}; see `stream_idle`"));
        table.refuse(&["total"], here);
    }
    table.refuse(&["connect", "response"], "on a frontend; a pool has it");
    table.set("header", &mut timeouts.header, Value::timeout);
    table.set("idle", &mut timeouts.idle, Value::timeout);
    table.set("stall", &mut timeouts.stall, Value::timeout);
    table.set("stream_idle", &mut timeouts.stream_idle, Value::timeout);
    table.set("total", &mut timeouts.total, Value::timeout);
    Some(timeouts)
}

fn udp(value: Value) -> Option<Udp> {
    let (table, mut udp) = (value.table()?, Udp::default());
    table.set("idle", &mut udp.idle, Value::timeout);
    udp.replies = table.read("replies", |value| value.integer(0..=1_000_000));
    Some(udp)
}

fn tls(value: Value) -> Option<FrontendTls> {
    let table = value.table()?;
    let client_ca = table.read("client_ca", Value::path);
    let example = "[{ cert = \"site.pem\", key = \"site.key\" }]";
    let certificates = table.require("certificates", example)?;
    Some(FrontendTls {
        certificates: certificates.filled_list(certificate)?,
        client_ca,
    })
}

fn certificate(value: Value) -> Option<Certificate> {
    let table = value.table()?;
    let key = table.read("key", Value::path);
    let cert = table.require("cert", "\"site.pem\"")?.path()?;
    Some(Certificate {
        key: key.unwrap_or_else(|| cert.clone()),
        cert,
    })
}

/// `trusted_proxies` and `proxy_protocol`, which depend on each other.
fn trust(table: &Table, frontend: &mut Frontend) {
    let trusted = table.get("trusted_proxies").filter(|v| v.items().len() > 0);
    frontend.trusted_proxies = trusted.and_then(|v| v.list(network)).unwrap_or_default();
    let stated = table.get("proxy_protocol");
    let enabled = stated.map_or(Some(false), Value::bool);
    frontend.proxy_protocol = enabled == Some(true);
    match (stated, trusted) {
        (Some(stated), None) if frontend.proxy_protocol => {
            let error = stated.place().error("no peer may send a PROXY header");
            let help = "say whose are believed, as in `trusted_proxies = [\"10.0.0.0/8\"]`";
            table.report(error.help(help));
        }
        (_, Some(trusted)) if enabled == Some(false) && frontend.protocol == Protocol::Tcp => {
            let message = "`trusted_proxies` means nothing on TCP without `proxy_protocol = true`";
            table.report(trusted.key_place().error(message));
        }
        _ => {}
    }
}

fn network(value: Value) -> Option<IpNet> {
    let text = value.string()?;
    let single = |_| text.parse().map(|ip: IpAddr| ip.to_canonical().into());
    let network = text.parse::<IpNet>().or_else(single).ok();
    network.map(|network| network.trunc()).or_else(|| {
        let help = "write an address or a network, as in \"10.0.0.0/8\" or \"fd00::/8\"";
        value.fail_with(format!("`{text}` is not a network"), help)
    })
}
