//! `[pools.NAME]`.

use std::collections::BTreeMap;

use super::references::Users;
use super::{backends, common, health};
use crate::config::reader::{Table, Value};
use crate::config::{
    Admission, Algorithm, Backend, BackendProtocol, Hedge, MaxActive, Pattern, Pool, PoolTimeouts,
    Retry, Secret, Sticky, StickyBy, Target,
};
use crate::failure::Reason;

const MOST_CHOICES: usize = 1000;
const MOST_STICKY_ENTRIES: usize = 100_000_000;
const MOST_ACTIVE: u32 = 1_000_000;
const LONGEST_QUEUE: usize = 1_000_000;
const MOST_RETRIES: u32 = 100;

pub const WITHOUT_HTTP: &str = "in a pool that no HTTP frontend uses";

/// A pool that stands alone, to be tried under several algorithms: the keys of each are allowed.
///
/// Unless `implied` is empty, they are its backends if it lists none.
pub fn read_pool(name: &str, value: Value, implied: &[Backend]) -> Option<Pool> {
    read(name, value, None, implied)
}

pub fn read(name: &str, value: Value, users: Option<Users>, implied: &[Backend]) -> Option<Pool> {
    let (table, mut pool) = (value.table()?, Pool::new(name, []));
    let algorithm = table.get("algorithm").map(Value::keyword);
    pool.algorithm = algorithm.flatten().unwrap_or_default();
    if users.is_some() && algorithm != Some(None) {
        refuse_other_algorithms(&table, pool.algorithm);
    }
    let users = users.unwrap_or_default();
    let http = users.http || !(users.tcp || users.udp);
    let udp_only = !http && !users.tcp;
    if users.udp {
        table.refuse(&["tls", "proxy_protocol"], "in a pool that UDP uses");
    }
    if udp_only {
        table.refuse(
            &["timeouts", "tcp_keepalive"],
            "in a pool that only UDP uses",
        );
    }

    let listed = match implied {
        [] => table.require("backends", "[\"10.0.0.1:9000\"]"),
        _ => table.get("backends"),
    };
    let backends = match listed {
        Some(all) => backends::read_all(all, users.udp),
        None => (!implied.is_empty()).then(|| implied.to_vec()),
    };
    let names_known = backends.is_some();
    pool.backends = backends.unwrap_or_default();
    pool.tls = table
        .read("tls", |v| backends::tls(v, &pool.backends, false))
        .flatten();
    pool.health = table.read("health", |value| health::active(value, &pool));
    let http_probe = (pool.health.as_ref())
        .is_some_and(|health| health.probe.is_http() && health.port.is_none());
    if !http && !http_probe {
        table.refuse(&["protocol"], WITHOUT_HTTP);
    }
    table.set("protocol", &mut pool.protocol, Value::keyword);
    table.set("choices", &mut pool.choices, |v| {
        v.integer(1..=MOST_CHOICES)
    });
    table.set("hash_key", &mut pool.hash_key, |v| common::key_for(v, http));
    pool.hash_key_regex = table.read("hash_key_regex", key_pattern);
    pool.hash_load_factor = table.read("hash_load_factor", load_factor).flatten();
    table.set("pin", &mut pool.pin, |value| {
        pins(value, names_known.then_some(&pool.backends))
    });
    let slow_start = table.read("slow_start", |value| value.or_off(Value::duration));
    pool.slow_start = slow_start.flatten().filter(|time| !time.is_zero());
    let timeouts = table.read("timeouts", |value| timeouts(value, pool.protocol, http));
    pool.timeouts = timeouts.unwrap_or(PoolTimeouts::new(pool.protocol));
    table.set(
        "tcp_keepalive",
        &mut pool.tcp_keepalive,
        common::tcp_keepalive,
    );
    table.set(
        "proxy_protocol",
        &mut pool.proxy_protocol,
        |value| match value.as_bool() {
            Some(true) => value.fail("say which version to send: \"v1\" or \"v2\""),
            _ => value.or_off(Value::keyword),
        },
    );
    pool.passive.outliers = http;
    table.set("passive", &mut pool.passive, |v| health::passive(v, http));
    pool.sticky = table.read("sticky", |value| sticky(value, &pool.backends, http));
    // Sessions and flows give no sign of a collapse, and a limit would count them.
    pool.admission.take_if(|_| users.tcp || users.udp);
    let default_limit = pool.admission.as_ref().map(|rules| rules.max_active);
    table.set("admission", &mut pool.admission, |value| {
        value.or_off(|value| admission(value, default_limit, http))
    });
    table.set("retry", &mut pool.retry, |value| retry(value, http));
    Some(pool)
}

fn refuse_other_algorithms(table: &Table, algorithm: Algorithm) {
    use Algorithm::*;
    let owners: [(&[&str], &[Algorithm]); 3] = [
        (&["choices"], &[PowerOfTwo, LeastLatency]),
        (&["hash_key", "hash_key_regex"], &[ConsistentHash]),
        (&["hash_load_factor", "pin"], &[ConsistentHash, IpHash]),
    ];
    for (keys, owners) in owners {
        if !owners.contains(&algorithm) {
            let owners = Vec::from_iter(owners.iter().map(|one| one.name())).join("\" or \"");
            table.refuse(
                keys,
                &format!("to \"{algorithm}\"; it is for `algorithm` \"{owners}\""),
            );
        }
    }
}

fn key_pattern(value: Value) -> Option<Pattern> {
    let (source, hir) = common::expression(value)?;
    if hir.properties().explicit_captures_len() == 0 {
        let help = "put parentheses around the part to hash, as in '/rooms/([^/]+)'";
        return value.fail_with("`hash_key_regex` has no group", help);
    }
    Pattern::new(&source).map_or_else(|error| value.fail(error.to_string()), Some)
}

fn load_factor(value: Value) -> Option<Option<f64>> {
    value.or_off(|value| match value.float(f64::MIN..=f64::MAX)? {
        factor if factor > 1.0 && factor <= 100.0 => Some(factor),
        _ => value.fail_with(
            "`hash_load_factor` must be above 1, and at most 100",
            "1.25 lets a backend carry a quarter more than its share",
        ),
    })
}

/// With no `backends`, they were themselves in error and the names go unchecked.
fn pins(value: Value, backends: Option<&Vec<Backend>>) -> Option<BTreeMap<String, String>> {
    let names = || backends.into_iter().flatten().map(|one| one.name.as_str());
    let known: foldhash::HashSet<_> = names().collect();
    let pins = value.entries()?.into_iter().filter_map(|entry| {
        let name = entry.string()?;
        if backends.is_some() && !known.contains(name.as_str()) {
            let message = format!("the pool has no backend named `{name}`");
            return entry.fail_with(message, entry.suggest_name(&name, names()));
        }
        Some((entry.key().to_owned(), name))
    });
    Some(pins.collect())
}

fn timeouts(value: Value, protocol: BackendProtocol, http: bool) -> Option<PoolTimeouts> {
    let (table, mut timeouts) = (value.table()?, PoolTimeouts::new(protocol));
    if !http {
        table.refuse(&["response", "idle"], WITHOUT_HTTP);
    }
    table.refuse(
        &["stream_idle", "total"],
        "on a pool; frontends and routes have it",
    );
    table.set("connect", &mut timeouts.connect, Value::timeout);
    table.set("response", &mut timeouts.response, Value::timeout);
    table.set("idle", &mut timeouts.idle, |v| v.or_off(Value::duration));
    Some(timeouts)
}

fn sticky(value: Value, backends: &[Backend], http: bool) -> Option<Sticky> {
    let (table, mut sticky) = (value.table()?, Sticky::default());
    if !http {
        table.refuse(&["cookie"], WITHOUT_HTTP);
    }
    table.set("ttl", &mut sticky.ttl, Value::timeout);
    let by = table.one_of(&["key", "cookie"]);
    if let Some(cookie) = by.filter(|by| by.key() == "cookie") {
        table.refuse(&["max_entries"], "beside `cookie`, which needs no table");
        sticky.by = sticky_cookie(&table, cookie, backends)?;
        return Some(sticky);
    }
    table.refuse(&["secret"], "without `cookie`");
    table.set("max_entries", &mut sticky.max_entries, |value| {
        value.integer(1..=MOST_STICKY_ENTRIES)
    });
    if let Some(key) = by {
        sticky.by = StickyBy::Table(common::key_for(key, http)?);
    }
    Some(sticky)
}

fn sticky_cookie(table: &Table, cookie: Value, backends: &[Backend]) -> Option<StickyBy> {
    let secret = table.get("secret");
    let named_by_address = |one: &&Backend| one.name.parse::<Target>().is_ok();
    if secret.is_none()
        && let Some(backend) = backends.iter().find(named_by_address)
    {
        let message = "the cookie needs a `secret`, or it could be traced to a backend's address";
        let help = format!(
            "add `secret = \"${{STICKY_SECRET}}\"`, or give every backend a `name`; `{}` has none",
            backend.name
        );
        cookie.fail_with::<()>(message, help);
    }
    let secret = secret.and_then(Value::string).map(Secret);
    match cookie.string()? {
        name if common::is_token(&name) => Some(StickyBy::Cookie { name, secret }),
        name => cookie.fail(format!("`{name}` cannot be the name of a cookie")),
    }
}

/// With no `default_limit`, `max_active` is required.
fn admission(value: Value, default_limit: Option<MaxActive>, http: bool) -> Option<Admission> {
    let table = value.table().filter(|table| !table.is_empty())?;
    let mut admission = Admission::new(MaxActive::Adaptive);
    table.set("queue", &mut admission.queue, |v| {
        v.integer(0..=LONGEST_QUEUE)
    });
    table.set(
        "queue_timeout",
        &mut admission.queue_timeout,
        Value::timeout,
    );
    table.set("fair_key", &mut admission.fair_key, |value| {
        value.or_off(|value| common::key_for(value, http))
    });
    let limit = match default_limit {
        Some(_) => table.get("max_active"),
        None => table.require("max_active", "\"adaptive\""),
    };
    admission.max_active = match limit {
        None => default_limit?,
        Some(limit) if limit.is_worded() => limit.choice(&[("adaptive", MaxActive::Adaptive)])?,
        Some(limit) => MaxActive::Fixed(limit.integer(1..=MOST_ACTIVE)?),
    };
    Some(admission)
}

fn hedge(value: Value) -> Option<Option<Hedge>> {
    match value.as_bool().is_some() || value.is_word("true") || value.is_word("false") {
        true => Some(value.bool()?.then_some(Hedge::AfterP95)),
        false => Some(value.timeout()?.map(Hedge::After)),
    }
}

fn retry(value: Value, http: bool) -> Option<Retry> {
    use Reason::*;
    let (table, mut retry) = (value.table()?, Retry::default());
    if !http {
        table.refuse(&["on", "idempotency_key", "hedge"], WITHOUT_HTTP);
    }
    table.set("retries", &mut retry.retries, |v| {
        v.integer(0..=MOST_RETRIES)
    });
    table.set("budget", &mut retry.budget, |value| {
        value.percentage(10_000)
    });
    table.set("idempotency_key", &mut retry.idempotency_key, Value::bool);
    table.set("hedge", &mut retry.hedge, hedge);
    // All but the first two are retried in any case.
    let reasons = [
        ResponseTimeout,
        BadResponse,
        ConnectFailed,
        ConnectTimeout,
        BackendTls,
        BackendClosed,
    ];
    let reasons = reasons.map(|reason| (reason.name(), reason));
    for item in table.get("on").into_iter().flat_map(Value::items) {
        match item.is_worded() {
            true => retry.on_reasons.extend(item.choice(&reasons)),
            false => retry.on_statuses.extend(common::status(item, 400)),
        }
    }
    Some(retry)
}
