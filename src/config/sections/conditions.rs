//! A route's conditions. One that no request could meet is an error.

use std::net::Ipv6Addr;

use percent_encoding::percent_decode_str;
use regex_syntax::hir::Look;
use regex_syntax::hir::literal::Extractor;

use super::{common, headers};
use crate::config::reader::{Table, Value};
use crate::config::{Conditions, Expect, PathMatch, is_host_name};

pub const PATH_KEYS: [&str; 3] = ["path", "path_prefix", "path_regex"];

/// `None` if any of them is wrong.
pub fn read(table: &Table) -> Option<Conditions> {
    fn or_none<'a, T>(
        value: Option<Value<'a>>,
        read: impl FnOnce(Value<'a>) -> Option<Vec<T>>,
    ) -> Option<Vec<T>> {
        value.map_or(Some(Vec::new()), read)
    }
    let hosts = or_none(table.get("host"), |all| all.filled_list(host));
    let paths = or_none(table.one_of(&PATH_KEYS), |all| all.filled_list(path));
    let methods = or_none(table.get("methods"), |all| all.filled_list(common::method));
    let headers = or_none(table.get("headers"), |all| expectations(all, header_name));
    let query = or_none(table.get("query"), |all| {
        expectations(all, |entry| Some(entry.key().into()))
    });
    Some(Conditions {
        hosts: hosts?,
        paths: paths?,
        methods: methods?,
        headers: headers?,
        query: query?,
    })
}

fn host(value: Value) -> Option<String> {
    let text = value.string()?.to_ascii_lowercase();
    let host = text.strip_suffix('.').unwrap_or(&text);
    let unbracketed = host.trim_start_matches('[').trim_end_matches(']');
    if let Ok(address) = unbracketed.parse::<Ipv6Addr>() {
        return Some(format!("[{address}]"));
    }
    let help = match host.strip_prefix("*.").unwrap_or(host) {
        name if is_host_name(name) => return Some(host.into()),
        "*" => "leave `host` out to match every host",
        name if name.contains('*') => {
            "a wildcard is the whole first label, as in \"*.example.com\""
        }
        name if name.contains('/') => "write the name alone, with no scheme or path",
        name if name.contains(':') => "write the name alone: it matches on any port",
        name if !name.is_ascii() => "write the name as clients send it, in its `xn--` form",
        _ => "several hosts are written [\"a.example.com\", \"b.example.com\"]",
    };
    value.fail_with(format!("host `{text}` can never match"), help)
}

fn path(value: Value) -> Option<PathMatch> {
    if value.key() == "path_regex" {
        return path_regex(value);
    }
    let text = value.string()?;
    let mut path: Vec<u8> = percent_decode_str(&text).collect();
    let is_dots = |segment: &[u8]| matches!(segment, b"." | b"..");
    let help = if !text.starts_with('/') {
        "a path starts with `/`"
    } else if text.contains(['?', '#']) {
        "a path ends before `?` or `#`; `query = { name = \"value\" }` matches a parameter"
    } else if path.windows(2).any(|pair| pair == b"//") || path.split(|&b| b == b'/').any(is_dots) {
        "routes see a path with its `//`, `.` and `..` resolved"
    } else if text.ends_with('*') {
        "`*` is no wildcard: `path_prefix` matches all that is below it, and `%2A` a star"
    } else if value.key() == "path" {
        return Some(PathMatch::Exact(path));
    } else {
        path.pop_if(|last| *last == b'/');
        return Some(PathMatch::Prefix(path));
    };
    value.fail_with(format!("path `{text}` can never match"), help)
}

fn path_regex(value: Value) -> Option<PathMatch> {
    let (source, hir) = common::expression(value)?;
    if hir.properties().look_set_prefix().contains(Look::Start) && !source.starts_with("^/") {
        let starts = Extractor::new().limit_literal_len(1).extract(&hir);
        let is_wrong = |start: &[u8]| !matches!(start, [] | [b'/', ..]);
        if (starts.literals()).is_some_and(|all| all.iter().all(|one| is_wrong(one.as_bytes()))) {
            let message = format!("`{source}` can never match");
            return value.fail_with(message, "a path starts with `/`");
        }
    }
    Some(PathMatch::Regex(source))
}

fn header_name(entry: Value) -> Option<String> {
    let name = entry.key().to_ascii_lowercase();
    let message = if !common::is_token(&name) {
        format!("`{name}` cannot be the name of a header")
    } else if headers::HOP_BY_HOP.contains(&name.as_str()) {
        format!("routes never see `{name}`, which belongs to the connection")
    } else {
        return Some(name);
    };
    entry.report(entry.key_place().error(message));
    None
}

fn expectations(all: Value, name: fn(Value) -> Option<String>) -> Option<Vec<(String, Expect)>> {
    let read = |entry: Value| {
        let expect = match entry.as_bool() {
            Some(true) => Some(Expect::Present),
            Some(false) => Some(Expect::Absent),
            None if !entry.is_string() => entry.mismatch("a string, true or false"),
            None if all.key() == "headers" => headers::field_value(entry).map(Expect::Value),
            None => entry.verbatim().map(|text| Expect::Value(text.into())),
        };
        name(entry).zip(expect)
    };
    let each: Vec<_> = all.entries()?.into_iter().map(read).collect();
    each.into_iter().collect()
}
