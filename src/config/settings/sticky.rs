//! `[pools.NAME.sticky]`: how a client is kept on one backend.

use super::*;

section! {
    pub struct Sticky {
        /// What tells a client's backend.
        by: StickyBy = StickyBy::Table(Key::ClientIp) => inline(StickyKeys::chosen),
        /// How long a client is remembered after its last use.
        ttl: Option<Duration> = seconds(30 * 60) => timeout(),
        /// The size of `key`'s table. The least recently used entry makes room.
        max_entries: usize = 1_000_000 => integer(1..=100_000_000),
    }
}

impl Rules for Sticky {}

#[derive(Clone, Debug, PartialEq)]
pub enum StickyBy {
    Table(Key),
    /// There is a secret unless every backend has a name of its own.
    Cookie {
        name: String,
        secret: Option<Secret>,
    },
}

section! {
    struct StickyKeys {
        /// Remember a backend for each value of this key.
        key: Key = Key::ClientIp => common::key(),
        /// In place of `key`: the name of a cookie that the proxy issues.
        cookie: Option<String> => text(cookie_name).some().http_only(),
        /// Keys the cookie's hash. Required unless every backend has its own `name`.
        secret: Option<Secret> => text(|value| value.string()).map(Secret).some(),
    }
}

impl Rules for StickyKeys {
    fn before(&mut self, table: &Table, _: &mut Scope) {
        match table.one_of(&["key", "cookie"]).map(Value::key) {
            Some("cookie") => {
                table.refuse(&["max_entries"], "beside `cookie`, which needs no table")
            }
            _ => table.refuse(&["secret"], "without `cookie`"),
        }
    }
}

impl StickyKeys {
    fn chosen(self) -> StickyBy {
        let secret = self.secret;
        (self.cookie).map_or(StickyBy::Table(self.key), |name| StickyBy::Cookie {
            name,
            secret,
        })
    }
}

fn cookie_name(value: Value) -> Option<String> {
    match value.string()? {
        name if common::is_token(&name) => Some(name),
        name => value.fail(format!("`{name}` cannot be the name of a cookie")),
    }
}
