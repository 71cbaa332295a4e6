//! A route: which requests it takes, and what becomes of them.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};

use super::{Key, PoolId, keywords};

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// Unique in its frontend. Defaults to the route's position, counted from 1.
    pub name: String,
    pub conditions: Conditions,
    pub action: Action,
    pub strip_prefix: bool,
    pub request_headers: HeaderRules,
    pub response_headers: HeaderRules,
    pub priority: Priority,
    pub timeouts: RouteTimeouts,
    /// `Some(None)` lifts the frontend's limit.
    pub max_body: Option<Option<u64>>,
    pub rate_limit: Option<RateLimit>,
    pub after_write: Option<AfterWrite>,
}

impl Route {
    /// The name under which work that matches no route is counted.
    pub const DEFAULT: &str = "default";

    /// A route that matches everything.
    pub fn new(name: impl Into<String>, action: Action) -> Route {
        Route {
            name: name.into(),
            conditions: Conditions::default(),
            action,
            strip_prefix: false,
            request_headers: HeaderRules::default(),
            response_headers: HeaderRules::default(),
            priority: Priority::default(),
            timeouts: RouteTimeouts::default(),
            max_body: None,
            rate_limit: None,
            after_write: None,
        }
    }

    pub fn pools(&self) -> impl Iterator<Item = PoolId> {
        let (single, shares) = match &self.action {
            Action::Pool(pool) => (Some(*pool), &[][..]),
            Action::Split(shares) => (None, &shares[..]),
            Action::Redirect { .. } | Action::Respond { .. } => (None, &[][..]),
        };
        let primary = self.after_write.as_ref().map(|after| after.pool);
        let shares = shares.iter().map(|share| share.pool);
        shares.chain(single).chain(primary)
    }
}

/// Every list that is not empty must have a match; `headers` and `query` must all hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conditions {
    /// In lower case, with no final dot. `*.example.com` stands for one label.
    pub hosts: Vec<String>,
    /// All of one kind.
    pub paths: Vec<PathMatch>,
    pub methods: Vec<Method>,
    /// Names are in lower case.
    pub headers: Vec<(String, Expect)>,
    pub query: Vec<(String, Expect)>,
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

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Pool(PoolId),
    /// The weights add up to more than zero.
    Split(Vec<Share>),
    Redirect {
        to: Template,
        status: StatusCode,
    },
    Respond {
        status: StatusCode,
        body: Bytes,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub pool: PoolId,
    pub weight: u32,
}

/// `remove` applies first, then `set`, which replaces every field of its name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HeaderRules {
    pub set: Vec<(String, Template)>,
    pub remove: Vec<String>,
}

/// Text with `{placeholders}`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Template(pub Vec<Piece>);

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Text(String),
    Variable(Variable),
}

keywords! {
    pub enum Variable {
        ClientIp = "client_ip",
        Scheme = "scheme",
        Host = "host",
        Port = "port",
        Uri = "uri",
    }
}

keywords! {
    /// In rising order: the least is shed first.
    #[derive(Default)]
    pub enum Priority {
        Optional = "optional",
        #[default]
        Normal = "normal",
        Critical = "critical",
    }
}

/// The outer `None` leaves the pool's or the frontend's timeout in force.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RouteTimeouts {
    pub response: Option<Option<Duration>>,
    pub stream_idle: Option<Option<Duration>>,
    pub total: Option<Option<Duration>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RateLimit {
    /// The time in which one request is earned.
    pub interval: Duration,
    pub burst: u32,
    pub key: Key,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AfterWrite {
    pub pool: PoolId,
    /// The file's `for`.
    pub window: Duration,
    /// Named after the pool, so that routes with the same primary share it.
    pub cookie: String,
}
