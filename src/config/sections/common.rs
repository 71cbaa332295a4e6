//! Values that several sections take.

use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderName, Method, StatusCode};
use regex_syntax::hir::{Hir, HirKind};

use crate::config::reader::{Value, suggest};
use crate::config::{Key, Pattern};

const LONGEST_NAME: usize = 255;

/// The `[frontends.NAME]` or `[pools.NAME]` tables.
pub fn named_tables(all: Value<'_>) -> Option<Vec<Value<'_>>> {
    let help = || format!("each has a name of your choice: `[{}.NAME]`", all.key());
    if all.is_list() {
        return all.fail_with(format!("`{}` is not a list", all.key()), help());
    }
    let mut entries = all.entries()?;
    entries.retain(|entry| {
        if !entry.is_table() {
            let message = format!("`{}` stands outside any named table", entry.key());
            all.report(entry.key_place().error(message).help(help()));
        } else if let Err(cause) = check_name(entry.key()) {
            all.report(entry.key_place().error(cause));
        }
        entry.is_table()
    });
    Some(entries)
}

/// The name of a route or a backend.
pub fn name(value: Value) -> Option<String> {
    let name = value.string()?;
    check_name(&name).map_or_else(|cause| value.fail(cause), |()| Some(name))
}

fn check_name(name: &str) -> Result<(), String> {
    if name.is_empty() || name.len() > LONGEST_NAME {
        return Err(format!("a name has from 1 to {LONGEST_NAME} bytes"));
    }
    if name.contains(char::is_control) || name.trim() != name {
        return Err("a name has no control characters, and no spaces at its ends".into());
    }
    Ok(())
}

/// Whether a list has at most `most` items.
pub fn at_most(value: Value, most: usize) -> bool {
    let count = value.items().len();
    if count > most {
        let message = format!("there are {count} {}; the limit is {most}", value.key());
        value.report(value.key_place().error(message));
    }
    count <= most
}

/// What RFC 9110 allows in the name of a field or a method, and RFC 6265 in a cookie's.
pub fn is_token(text: &str) -> bool {
    HeaderName::from_bytes(text.as_bytes()).is_ok()
}

pub fn key(value: Value) -> Option<Key> {
    const KINDS: [&str; 6] = [
        "client_ip",
        "host",
        "path",
        "header:NAME",
        "cookie:NAME",
        "query:NAME",
    ];
    let text = value.string()?;
    let (kind, name) = text.split_once(':').unwrap_or((&text, ""));
    let (kind, name) = (kind.trim().to_ascii_lowercase(), name.trim());
    match (kind.as_str(), name) {
        ("client_ip", "") => Some(Key::ClientIp),
        ("host", "") => Some(Key::Host),
        ("path", "") => Some(Key::Path),
        ("header" | "cookie" | "query", "") => {
            value.fail(format!("the name is missing, as in \"{kind}:NAME\""))
        }
        ("header" | "cookie", _) if !is_token(name) => {
            value.fail(format!("`{name}` cannot be the name of a {kind}"))
        }
        ("header", _) => Some(Key::Header(name.to_ascii_lowercase())),
        ("cookie", _) => Some(Key::Cookie(name.into())),
        ("query", _) => Some(Key::Query(name.into())),
        _ => value.fail_with(format!("`{text}` is not a key"), suggest(&kind, KINDS)),
    }
}

/// A key, where only HTTP has any but the client's address.
pub fn key_for(value: Value, http: bool) -> Option<Key> {
    match key(value)? {
        key if http || key == Key::ClientIp => Some(key),
        key => value.fail_with(
            format!("the key `{key}` means nothing without HTTP"),
            "TCP and UDP have only `client_ip`",
        ),
    }
}

pub fn method(value: Value) -> Option<Method> {
    let text = value.string()?.to_ascii_uppercase();
    let help = "a list of methods is written [\"GET\", \"HEAD\"]";
    (text.parse().ok()).or_else(|| value.fail_with(format!("`{text}` is not a method"), help))
}

pub fn status(value: Value, least: u16) -> Option<StatusCode> {
    StatusCode::from_u16(value.integer(least..=599)?).ok()
}

/// The kernel counts it in seconds, and Linux in 15 bits.
pub fn tcp_keepalive(value: Value) -> Option<Option<Duration>> {
    match value.timeout()? {
        Some(idle) if !(1..=9 * 3600).contains(&idle.as_secs()) => {
            value.fail("`tcp_keepalive` must be from \"1s\" to \"9h\", or \"off\"")
        }
        idle => Some(idle),
    }
}

pub fn max_body(value: Value) -> Option<Option<u64>> {
    let limit = value.or_off(Value::size)?;
    if limit == Some(0) && (value.is_number() || value.is_word("0")) {
        let help = "write \"off\" for no limit, or \"0B\" to allow no body";
        return value.fail_with("a `max_body` of 0 is ambiguous", help);
    }
    Some(limit)
}

pub fn socket_path(value: Value, path: PathBuf) -> Option<PathBuf> {
    match std::os::unix::net::SocketAddr::from_pathname(&path) {
        Ok(_) => Some(path),
        Err(_) => value.fail_with(
            format!("`{}` cannot be a Unix socket's path", path.display()),
            "the system allows about 100 bytes, the folder included",
        ),
    }
}

/// An expression that is sure to compile. Only a large one is compiled to find that out.
pub fn expression(value: Value) -> Option<(String, Hir)> {
    const SURELY_SMALL: u64 = 2000;
    let source = value.verbatim()?.into_owned();
    let hir = Pattern::syntax(&source).map_err(|error| match *error {
        regex_syntax::Error::Parse(error) => error.kind().to_string(),
        regex_syntax::Error::Translate(error) => error.kind().to_string(),
        other => other.to_string(),
    });
    let checked = hir.and_then(|hir| match size(&hir) {
        ..=SURELY_SMALL => Ok(hir),
        _ => Pattern::new(&source)
            .map(|_| hir)
            .map_err(|e| e.to_string()),
    });
    match checked {
        Ok(hir) => Some((source, hir)),
        Err(cause) => value.fail(format!("invalid regular expression: {cause}")),
    }
}

/// About how many states an expression compiles to.
fn size(hir: &Hir) -> u64 {
    let subs = hir.kind().subs().iter().map(size);
    let inner = subs.fold(1, u64::saturating_add);
    match hir.kind() {
        HirKind::Literal(text) => text.0.len() as u64,
        HirKind::Class(regex_syntax::hir::Class::Unicode(_)) => 1000,
        HirKind::Repetition(repeat) => {
            inner.saturating_mul(repeat.max.unwrap_or(repeat.min).max(1).into())
        }
        _ => inner,
    }
}
