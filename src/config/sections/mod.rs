//! The file's sections, each read into its settings.

mod backends;
mod common;
mod conditions;
mod frontend;
mod headers;
mod health;
mod pool;
mod references;
mod route;
mod shadow;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub use pool::read_pool;

use super::reader::{Table, Value};
use super::{AccessLog, Admin, Config, Dns, Log, Shutdown};
use references::{Addresses, Pools};

const MOST_WORKERS: usize = 1024;
const LEAST_MEMORY: u64 = 1 << 20;

pub(super) fn read_config(root: Table) -> Config {
    let named = |key| root.read(key, common::named_tables).unwrap_or_default();
    let (frontends, pool_sections) = (named("frontends"), named("pools"));
    let has_frontends = root.get("frontends").is_some_and(|all| {
        !all.is_table() || all.entries().is_some_and(|entries| !entries.is_empty())
    });
    if !has_frontends && !root.has_misspelt(&["frontends"]) {
        let help = "add a `[frontends.web]` table with `listen` and `pool`";
        root.report(root.place().error("the file has no frontend").help(help));
    }

    // Frontends come first: what a pool's keys mean depends on the protocols that use it.
    let (mut pools, mut addresses) = (Pools::new(&pool_sections), Addresses::default());
    let read_frontend = |value| frontend::read(value, &mut pools, &mut addresses).map(Arc::new);
    let frontends = frontends.into_iter().filter_map(read_frontend).collect();
    let pools = pools.with_users().filter_map(|(value, users)| {
        pool::read(value.key(), value, Some(users), &[]).map(Arc::new)
    });

    let mut config = Config {
        frontends,
        pools: pools.collect(),
        workers: root.read("workers", |value| value.integer(1..=MOST_WORKERS)),
        max_memory: root.read("max_memory", max_memory),
        ..Config::default()
    };
    root.set("watch", &mut config.watch, Value::bool);
    root.set("admin", &mut config.admin, |v| admin(v, &mut addresses));
    root.set("dns", &mut config.dns, dns);
    root.set("log", &mut config.log, log);
    root.set("shutdown", &mut config.shutdown, shutdown);
    config
}

fn max_memory(value: Value) -> Option<u64> {
    match value.size()? {
        ..LEAST_MEMORY => value.fail("`max_memory` must be at least \"1MiB\""),
        bytes => Some(bytes),
    }
}

fn admin(value: Value, addresses: &mut Addresses) -> Option<Admin> {
    let table = value.table()?;
    Some(Admin {
        listen: table.read("listen", |value| addresses.claim(value, false)),
        socket: table.read("socket", |v| common::socket_path(v, v.path()?.path)),
    })
}

fn dns(value: Value) -> Option<Dns> {
    let server = |value: Value| {
        let text = value.string()?;
        let usual_port = |_| text.parse().map(|ip: IpAddr| SocketAddr::new(ip, 53));
        let address = text.parse().or_else(usual_port).ok();
        address.or_else(|| value.fail(format!("`{text}` is neither IP nor IP:PORT")))
    };
    let (table, mut dns) = (value.table()?, Dns::default());
    table.set("servers", &mut dns.servers, |all| all.list(server));
    table.set("hold", &mut dns.hold, |value| value.or_off(Value::duration));
    Some(dns)
}

fn log(value: Value) -> Option<Log> {
    let (table, mut log) = (value.table()?, Log::default());
    table.set("level", &mut log.level, Value::keyword);
    table.set("format", &mut log.format, Value::keyword);
    table.set("access", &mut log.access, |value| {
        if value.is_word("stdout") {
            return Some(AccessLog::Stdout);
        }
        if value.as_bool() == Some(true) || ["on", "stderr"].iter().any(|w| value.is_word(w)) {
            return value.fail("`access` takes \"off\", \"stdout\" or a file's path");
        }
        let file = value.or_off(Value::path)?;
        Some(file.map_or(AccessLog::Off, AccessLog::File))
    });
    Some(log)
}

fn shutdown(value: Value) -> Option<Shutdown> {
    let (table, mut shutdown) = (value.table()?, Shutdown::default());
    table.set("delay", &mut shutdown.delay, Value::duration);
    table.set("timeout", &mut shutdown.timeout, |value| {
        value.or_off(Value::duration)
    });
    Some(shutdown)
}
