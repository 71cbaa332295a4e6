//! A pool's backends, and TLS to them.

use foldhash::HashMap;

use super::common;
use crate::config::reader::Value;
use crate::config::{Address, Backend, BackendTls, Target, is_host_name};

const MOST_BACKENDS: usize = 200_000;

pub fn read_all(all: Value, udp: bool) -> Option<Vec<Backend>> {
    if all.items().len() == 0 {
        return all.fail_with("the pool has no backends", "list at least one address");
    }
    if !common::at_most(all, MOST_BACKENDS) {
        return None;
    }
    let mut names = HashMap::with_capacity_and_hasher(all.items().len(), Default::default());
    all.list(|value| {
        let backend = backend(value)?;
        if udp && is_unix(&backend) {
            return value.fail("UDP cannot be sent to a Unix socket");
        }
        if let Some(first) = names.insert(backend.name.clone(), value) {
            let message = format!("backend `{}` is listed twice", backend.name);
            let help = "give it a `weight` for a larger share, or give each its own `name`";
            let error = value.place().error(message).help(help);
            value.report(error.related(&first.place(), "first listed here"));
        }
        Some(backend)
    })
}

fn backend(value: Value) -> Option<Backend> {
    if value.is_string() {
        return address(value);
    }
    if !value.is_table() {
        return value.mismatch("addresses such as \"10.0.0.1:9000\", or tables");
    }
    let table = value.table()?;
    let name = table.read("name", common::name);
    let weight = table.read("weight", |value| {
        match value.integer(i64::MIN..=i64::MAX)? {
            0 => value.fail_with(
                "a backend's `weight` cannot be zero",
                "to send it nothing, write `drain = true`",
            ),
            _ => value.integer(1..=Backend::MAX_WEIGHT),
        }
    });
    let backup = table.read("backup", Value::bool);
    let drain = table.read("drain", Value::bool);
    let plain = address(table.require("address", "\"10.0.0.1:9000\"")?)?;
    Some(Backend {
        name: name.unwrap_or(plain.name),
        address: plain.address,
        weight: weight.unwrap_or(plain.weight),
        backup: backup.unwrap_or(plain.backup),
        drain: drain.unwrap_or(plain.drain),
    })
}

fn address(value: Value) -> Option<Backend> {
    let mut backend: Backend = value.parse("a backend's address")?;
    if let Target::Fixed(Address::Unix(path)) = &mut backend.address {
        *path = common::socket_path(value, value.resolve(path))?;
    }
    Some(backend)
}

pub fn is_unix(backend: &Backend) -> bool {
    matches!(backend.address, Target::Fixed(Address::Unix(_)))
}

/// `true` is `{}`, and `false` is no TLS.
pub fn tls(value: Value, backends: &[Backend], probe: bool) -> Option<Option<BackendTls>> {
    let mut tls = BackendTls {
        place: value.key_place(),
        ..BackendTls::default()
    };
    match value.as_bool() {
        Some(false) => return Some(None),
        Some(true) => {}
        None => {
            let table = value.table()?;
            table.set("verify", &mut tls.verify, |value| match value.bool()? {
                false if !probe => value.fail_with(
                    "only probes may skip verification",
                    "to trust a private or self-signed certificate, name its file in `ca`",
                ),
                verify => Some(verify),
            });
            if !tls.verify {
                table.refuse(&["ca"], "with `verify = false`");
            }
            tls.ca = table.read("ca", Value::path);
            if let Some(name) = table.get("server_name") {
                tls.server_name = Some(server_name(name)?);
            }
        }
    }
    if tls.verify && tls.server_name.is_none() && backends.iter().any(is_unix) {
        let message = "a Unix socket has no name to verify its certificate against";
        return value.fail_with(message, "add `server_name`");
    }
    Some(Some(tls))
}

fn server_name(value: Value) -> Option<String> {
    let name = value.string()?.to_ascii_lowercase();
    if !is_host_name(&name) && name.parse::<std::net::IpAddr>().is_err() {
        return value.fail(format!("`{name}` is neither a host name nor an IP address"));
    }
    Some(name)
}
