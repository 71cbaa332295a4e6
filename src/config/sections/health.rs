//! `[pools.NAME.health]` and `[pools.NAME.passive]`.

use std::ops::RangeInclusive;
use std::time::Duration;

use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue, Method};

use super::{backends, common, headers, pool};
use crate::config::reader::{Table, Value};
use crate::config::{Health, HttpProbe, Passive, Pool, Probe, Step};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);
const LONGEST_RUN: u32 = 1_000_000;
const MOST_HEADERS: usize = 100;

/// Each type of probe, and the keys that are its alone.
const TYPES: [(&str, &[&str]); 4] = [
    ("tcp", &[]),
    (
        "http",
        &["path", "method", "headers", "expect_status", "expect_body"],
    ),
    ("grpc", &["service"]),
    ("script", &["steps"]),
];

pub fn active(value: Value, pool: &Pool) -> Option<Health> {
    let (table, mut health) = (value.table()?, Health::default());
    health.port = table.read("port", |value| {
        if pool.backends.iter().any(backends::is_unix) {
            return value.fail("`port` means nothing to a backend on a Unix socket");
        }
        value.integer(1..=u16::MAX)
    });
    health.tls = pool.tls.clone();
    table.set("tls", &mut health.tls, |v| {
        backends::tls(v, &pool.backends, true)
    });
    table.set("interval", &mut health.interval, |value| {
        match value.period()? {
            interval if interval < SHORTEST_INTERVAL => value.fail("`interval` is under \"1ms\""),
            interval => Some(interval),
        }
    });
    table.set("timeout", &mut health.timeout, Value::timeout);
    table.set("rise", &mut health.rise, |v| v.integer(1..=LONGEST_RUN));
    table.set("fall", &mut health.fall, |v| v.integer(1..=LONGEST_RUN));
    table.set("close_on_down", &mut health.close_on_down, Value::bool);
    health.probe = probe(&table)?;
    Some(health)
}

fn probe(table: &Table) -> Option<Probe> {
    let kind = match table.get("type") {
        Some(stated) => stated.choice(&TYPES.map(|(name, _)| (name, name))),
        None if table.get("path").is_some() => Some("http"),
        None if table.has_misspelt(&["type", "path"]) => None,
        None => Some("tcp"),
    };
    for (owner, keys) in TYPES {
        match kind {
            Some(kind) if kind != owner => {
                let here = format!("to a probe of type \"{kind}\"; it is for `type = \"{owner}\"`");
                table.refuse(keys, &here);
            }
            // With the type in doubt, none of its keys is reported as unknown.
            _ => keys.iter().for_each(|key| _ = table.get(key)),
        }
    }
    match kind? {
        "http" => Some(Probe::Http(http(table).into())),
        "grpc" => {
            let service = table.read("service", Value::verbatim).unwrap_or_default();
            let service = service.trim().into();
            Some(Probe::Grpc { service })
        }
        "script" => {
            let example = r#"[{ send = "PING\r\n", expect = "+PONG" }]"#;
            let steps = table.require("steps", example)?.filled_list(step)?;
            Some(Probe::Script(steps))
        }
        _ => Some(Probe::Tcp),
    }
}

fn http(table: &Table) -> HttpProbe {
    let mut probe = HttpProbe::default();
    table.set("path", &mut probe.path, |value| match value.string()? {
        path if !path.starts_with('/') => value.fail("a path starts with `/`"),
        _ => value.parse::<PathAndQuery>("a path"),
    });
    table.set("method", &mut probe.method, common::method);
    table.set("headers", &mut probe.headers, header_map);
    table.set("expect_status", &mut probe.expect_status, |all| {
        all.filled_list(statuses)
    });
    if probe.method == Method::HEAD {
        table.refuse(&["expect_body"], "with `HEAD`, whose reply has no body");
    }
    probe.expect_body = table.read("expect_body", |value| match value.verbatim()? {
        text if text.is_empty() => value.fail("`expect_body` is empty"),
        text => Some(text.into()),
    });
    probe
}

fn header_map(all: Value) -> Option<HeaderMap> {
    let entries = headers::fields(all)?;
    if entries.len() > MOST_HEADERS {
        return all.fail(format!("a probe has at most {MOST_HEADERS} headers"));
    }
    let fields = entries.into_iter().filter_map(|entry| {
        let value = HeaderValue::try_from(headers::field_value(entry)?).ok()?;
        Some((HeaderName::try_from(entry.key()).ok()?, value))
    });
    Some(fields.collect())
}

fn statuses(value: Value) -> Option<RangeInclusive<u16>> {
    if value.is_worded() {
        let first = value.choice(&[("2xx", 200), ("3xx", 300), ("4xx", 400), ("5xx", 500)])?;
        return Some(first..=first + 99);
    }
    common::status(value, 200).map(|status| status.as_u16()..=status.as_u16())
}

fn step(value: Value) -> Option<Step> {
    let table = value.table()?;
    let bytes = |key| table.get(key).map_or(Some("".into()), Value::verbatim);
    let (send, expect) = (bytes("send"), bytes("expect"));
    let step = Step {
        send: send?.as_bytes().into(),
        expect: expect?.as_bytes().into(),
    };
    if step == Step::default() && !table.has_unknown() {
        return value.fail("a step needs `send`, `expect` or both");
    }
    Some(step)
}

pub fn passive(value: Value, http: bool) -> Option<Passive> {
    let (table, mut passive) = (value.table()?, Passive::default());
    if !http {
        table.refuse(&["on", "outliers"], pool::WITHOUT_HTTP);
    }
    table.set("failures", &mut passive.failures, |v| {
        v.integer(0..=LONGEST_RUN)
    });
    passive.outliers = http && passive.failures > 0;
    table.set("outliers", &mut passive.outliers, Value::bool);
    table.set("on", &mut passive.on, |all| {
        all.list(|value| common::status(value, 400))
    });
    table.set("eject", &mut passive.eject, Value::period);
    passive.max_eject = passive.max_eject.max(passive.eject);
    table.set("max_eject", &mut passive.max_eject, |value| {
        match value.period()? {
            most if most < passive.eject => {
                let eject = humantime::format_duration(passive.eject);
                value.fail(format!(
                    "`max_eject` is shorter than `eject`, which is {eject}"
                ))
            }
            most => Some(most),
        }
    });
    Some(passive)
}
