//! A route's conditions. One that no request could meet is an error.

use std::net::Ipv6Addr;

use http::Method;
use percent_encoding::percent_decode_str;
use regex_syntax::hir::Look;
use regex_syntax::hir::literal::Extractor;

use super::*;

section! {
    /// Every list that is not empty must have a match; `headers` and `query` must all hold.
    /// Hosts and headers' names are in lower case, and hosts have no final dot.
    pub struct Conditions {
        /// `example.com`, or `*.example.com` for one label. On TCP, the TLS server name.
        hosts: Vec<String> => text(host).filled_list().named("host"),
        /// All of one kind.
        paths: Vec<PathMatch> => inline(|keys: PathKeys| {
            keys.path.or(keys.path_prefix).or(keys.path_regex).unwrap_or_default()
        }),
        /// The request's method.
        methods: Vec<Method> => common::method().filled_list().http_only(),
        /// For each field, its value, `true` (present) or `false` (absent).
        headers: Vec<(String, Expect)> => expectations(header_name),
        /// The same for query parameters.
        query: Vec<(String, Expect)> => expectations(|entry| Some(entry.key().into())),
        /// The networks that the client may be in.
        client_ip: Networks => networks::some(),
        /// The subject of the client's certificate, as in `CN=alice,O=Acme`.
        client_subject: Vec<String> => of_certificate(),
        /// Any alternative name in the client's certificate, such as a SPIFFE URI.
        client_san: Vec<String> => of_certificate(),
    }
}

impl Rules for Conditions {
    fn after(&mut self, table: &Table, scope: &mut Scope) {
        let groups = |path: &PathMatch| match path {
            PathMatch::Regex(source) if source.contains('(') => Pattern::syntax(source)
                .map_or(0, |hir| 1 + hir.properties().explicit_captures_len()),
            PathMatch::Regex(_) => 1,
            _ => 0,
        };
        scope.captures = match table.failed("path_regex") {
            true => usize::MAX,
            false => self.paths.iter().map(groups).min().unwrap_or(0),
        };
    }
}

fn of_certificate() -> Format<Vec<String>> {
    let format = Format::scoped(Kind::Text, |value, scope| match scope.verifies_clients {
        true => value.string(),
        false => value.fail_with(
            format!("`{}` can never match", value.key()),
            "clients are asked for a certificate only if the frontend has `tls.client_ca`",
        ),
    });
    format.filled_list()
}

section! {
    struct PathKeys {
        /// The whole path.
        path: Option<Vec<PathMatch>> => text(path).filled_list().some().http_only(),
        /// The path's first whole segments.
        path_prefix: Option<Vec<PathMatch>> => text(path).filled_list().some().http_only(),
        /// An expression found anywhere in the path, unless anchored.
        path_regex: Option<Vec<PathMatch>> => Format::scoped(Kind::Text, path_regex)
            .filled_list().some().http_only(),
    }
}

impl Rules for PathKeys {
    fn before(&mut self, table: &Table, _: &mut Scope) {
        table.one_of(Self::keys());
    }
}

/// Compared with the normalised path.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PathMatch {
    Exact(Vec<u8>),
    /// Whole segments, with no final slash: `/` is the empty prefix.
    Prefix(Vec<u8>),
    /// Known to be valid.
    Regex(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expect {
    Present,
    Absent,
    Value(String),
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

fn path_regex(value: Value, scope: &mut Scope) -> Option<PathMatch> {
    if let Some(source) = scope.valid_expressions.get(&*value.printable()?) {
        return Some(PathMatch::Regex(source.clone()));
    }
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

fn expectations(name: fn(Value) -> Option<String>) -> Format<Vec<(String, Expect)>> {
    let format = Format::new(Kind::Text.or(Kind::Bool).map(), move |all| {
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
    });
    format.http_only()
}
