//! `[[frontends.NAME.routes]]`.

use std::time::Duration;

use foldhash::HashMap;
use http::StatusCode;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::references::Pools;
use super::{common, conditions, headers, shadow};
use crate::config::reader::{Table, Value};
use crate::config::{Action, AfterWrite, Key, Protocol, RateLimit, Route, RouteTimeouts, Share};

const MOST_ROUTES: usize = 200_000;
const LARGEST_SHARE: u32 = 1_000_000;
const LARGEST_BURST: u32 = 1_000_000_000;

const ACTIONS: [&str; 4] = ["pool", "split", "redirect", "respond"];
const HTTP_ONLY: [&str; 13] = [
    "path",
    "path_prefix",
    "path_regex",
    "methods",
    "headers",
    "query",
    "redirect",
    "respond",
    "strip_prefix",
    "request_headers",
    "response_headers",
    "max_body",
    "after_write",
];
const ON_TCP: &str = "on a route of a TCP frontend";

pub fn read_all(all: Value, protocol: Protocol, pools: &mut Pools) -> Vec<Route> {
    if !common::at_most(all, MOST_ROUTES) {
        return Vec::new();
    }
    let (mut routes, mut sections) = (Vec::new(), Vec::new());
    let mut names = HashMap::default();
    for (position, section) in (1usize..).zip(all.items()) {
        let Some(table) = section.table() else {
            continue;
        };
        let stated = table.get("name");
        let name = stated.and_then(common::name);
        let name = name.unwrap_or_else(|| position.to_string());
        let at = stated.unwrap_or(section);
        if let Some(first) = names.insert(name.clone(), at) {
            let error = at.place().error(format!("two routes are named `{name}`"));
            at.report(error.related(&first.place(), "the other one"));
        }
        if let Some(route) = read(&table, name, protocol, pools) {
            routes.push(route);
            // An unknown key may be a condition, without which the route seems to take everything.
            sections.push((!table.has_unknown()).then_some(section));
        }
    }
    shadow::warn(&routes, &sections);
    routes
}

fn read(table: &Table, name: String, protocol: Protocol, pools: &mut Pools) -> Option<Route> {
    let http = protocol == Protocol::Http;
    if !http {
        table.refuse(&HTTP_ONLY, ON_TCP);
    }
    let conditions = conditions::read(table);
    let action = action(table, protocol, pools);
    let unforwarded = ["request_headers", "priority", "timeouts", "after_write"];
    match action {
        Some(Action::Redirect { .. }) => table.refuse(&unforwarded, "beside `redirect`"),
        Some(Action::Respond { .. }) => {
            table.refuse(&unforwarded, "beside `respond`");
            table.refuse(&["strip_prefix"], "beside `respond`");
        }
        _ => {}
    }

    let mut route = Route::new(name, Action::Split(Vec::new()));
    table.set("strip_prefix", &mut route.strip_prefix, |value| {
        let strip = value.bool()?;
        if strip && table.get("path_prefix").is_none() && !table.has_misspelt(&["path_prefix"]) {
            return value.fail("there is no `path_prefix` to strip");
        }
        Some(strip)
    });
    table.set(
        "request_headers",
        &mut route.request_headers,
        headers::rules,
    );
    table.set(
        "response_headers",
        &mut route.response_headers,
        headers::rules,
    );
    table.set("priority", &mut route.priority, Value::keyword);
    table.set("timeouts", &mut route.timeouts, |v| timeouts(v, http));
    route.max_body = table.read("max_body", common::max_body);
    route.rate_limit = table.read("rate_limit", |value| rate_limit(value, http));
    route.after_write = table.read("after_write", |value| after_write(value, pools));
    (route.conditions, route.action) = (conditions?, action?);
    Some(route)
}

fn action(table: &Table, protocol: Protocol, pools: &mut Pools) -> Option<Action> {
    let Some(value) = table.one_of(&ACTIONS) else {
        if !table.has_misspelt(&ACTIONS) {
            let error = table.place().error("the route has no action");
            table.report(error.help(match protocol {
                Protocol::Http => "add `pool`, `split`, `redirect` or `respond`",
                _ => "add `pool` or `split`",
            }));
        }
        return None;
    };
    match value.key() {
        "pool" => pools.named_by(value, protocol).map(Action::Pool),
        "split" => split(value, protocol, pools),
        "redirect" => redirect(value),
        _ => respond(value),
    }
}

fn split(value: Value, protocol: Protocol, pools: &mut Pools) -> Option<Action> {
    let share = |entry: Value| {
        let pool = pools.named_by_key(entry, protocol);
        let weight = entry.integer(0..=LARGEST_SHARE)?;
        pool.map(|pool| Share { pool, weight })
    };
    let shares: Vec<_> = value.entries()?.into_iter().map(share).collect();
    let shares: Vec<Share> = shares.into_iter().collect::<Option<_>>()?;
    if shares.iter().all(|share| share.weight == 0) {
        return value.fail("`split` needs a pool with a share above zero");
    }
    Some(Action::Split(shares))
}

fn redirect(value: Value) -> Option<Action> {
    let (table, mut status) = (value.table()?, StatusCode::PERMANENT_REDIRECT);
    table.set("status", &mut status, |value| {
        match value.integer(0..=u16::MAX)? {
            code @ (301..=303 | 307 | 308) => StatusCode::from_u16(code).ok(),
            _ => value.fail("a redirect's status is 301, 302, 303, 307 or 308"),
        }
    });
    let to = table.require("to", "\"https://{host}{uri}\"")?;
    match headers::field_value(to)? {
        text if text.is_empty() => to.fail("`to` is empty"),
        text => headers::template(to, &text).map(|to| Action::Redirect { to, status }),
    }
}

fn respond(value: Value) -> Option<Action> {
    let (table, mut status) = (value.table()?, StatusCode::OK);
    table.set("status", &mut status, |value| common::status(value, 200));
    if matches!(status.as_u16(), 204 | 205 | 304)
        && !table.get("body").is_some_and(|body| body.is_word(""))
    {
        table.refuse(&["body"], &format!("with status {}", status.as_u16()));
    }
    let body = table.read("body", Value::verbatim).unwrap_or_default();
    let body = body.into_owned().into();
    Some(Action::Respond { status, body })
}

fn timeouts(value: Value, http: bool) -> Option<RouteTimeouts> {
    let table = value.table()?;
    if !http {
        table.refuse(&["response", "total"], ON_TCP);
    }
    Some(RouteTimeouts {
        response: table.read("response", Value::timeout),
        stream_idle: table.read("stream_idle", Value::timeout),
        total: table.read("total", Value::timeout),
    })
}

fn rate_limit(value: Value, http: bool) -> Option<RateLimit> {
    let table = value.table()?;
    let burst = table.read("burst", |value| value.integer(1..=LARGEST_BURST));
    let key = table.read("key", |v| common::key_for(v, http || v.is_word("host")));
    let (count, time) = table.require("rate", "\"100/s\"")?.rate()?;
    Some(RateLimit {
        interval: Duration::try_from_secs_f64(time.as_secs_f64() / count).ok()?,
        burst: burst.unwrap_or((count as u32).clamp(1, LARGEST_BURST)),
        key: key.unwrap_or(Key::ClientIp),
    })
}

fn after_write(value: Value, pools: &mut Pools) -> Option<AfterWrite> {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    let table = value.table()?;
    let window = table.require("for", "\"5s\"").and_then(Value::period);
    let pool = pools.named_by(table.require("pool", "\"primary\"")?, Protocol::Http)?;
    let name = utf8_percent_encode(pools.name(pool), ESCAPED);
    Some(AfterWrite {
        pool,
        window: window?,
        cookie: format!("evenkeel_wrote_{name}"),
    })
}
