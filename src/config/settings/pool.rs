//! A pool: its backends, and how work is spread over them.

use std::collections::BTreeMap;
use std::time::Duration;

use http::StatusCode;

use super::{FilePath, Health, Key, Passive, Pattern, Secret, Target, keywords, seconds};
use crate::config::Place;
use crate::failure::Reason;

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub name: String,
    /// Never empty in a loaded file. Names are unique.
    pub backends: Vec<Backend>,
    pub protocol: BackendProtocol,
    pub algorithm: Algorithm,
    pub choices: usize,
    pub hash_key: Key,
    /// Has at least one group.
    pub hash_key_regex: Option<Pattern>,
    /// Above 1.
    pub hash_load_factor: Option<f64>,
    /// From a key to the name of one of `backends`.
    pub pin: BTreeMap<String, String>,
    pub slow_start: Option<Duration>,
    pub timeouts: PoolTimeouts,
    pub tcp_keepalive: Option<Duration>,
    pub tls: Option<BackendTls>,
    pub proxy_protocol: Option<ProxyProtocol>,
    pub health: Option<Health>,
    pub passive: Passive,
    pub sticky: Option<Sticky>,
    /// `None` never limits.
    pub admission: Option<Admission>,
    pub retry: Retry,
}

impl Pool {
    /// An HTTP pool with every default.
    pub fn new(name: impl Into<String>, backends: impl IntoIterator<Item = Backend>) -> Pool {
        Pool {
            name: name.into(),
            backends: backends.into_iter().collect(),
            protocol: BackendProtocol::default(),
            algorithm: Algorithm::default(),
            choices: 2,
            hash_key: Key::ClientIp,
            hash_key_regex: None,
            hash_load_factor: None,
            pin: BTreeMap::new(),
            slow_start: None,
            timeouts: PoolTimeouts::new(BackendProtocol::default()),
            tcp_keepalive: seconds(60),
            tls: None,
            proxy_protocol: None,
            health: None,
            passive: Passive::default(),
            sticky: None,
            admission: Some(Admission::new(MaxActive::OnCollapse)),
            retry: Retry::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Backend {
    pub name: String,
    pub address: Target,
    /// From 1 to [`Backend::MAX_WEIGHT`].
    pub weight: u32,
    pub backup: bool,
    pub drain: bool,
}

impl Backend {
    pub const MAX_WEIGHT: u32 = 65_535;

    pub fn new(name: impl Into<String>, address: Target) -> Backend {
        Backend {
            name: name.into(),
            address,
            weight: 1,
            backup: false,
            drain: false,
        }
    }
}

/// A backend that is named by its address.
impl std::str::FromStr for Backend {
    type Err = String;

    fn from_str(address: &str) -> Result<Backend, String> {
        Ok(Backend::new(address, address.parse()?))
    }
}

keywords! {
    #[derive(Default)]
    pub enum BackendProtocol {
        #[default]
        Http1 = "http1",
        Http2 = "http2",
    }
}

keywords! {
    #[derive(Default)]
    pub enum Algorithm {
        RoundRobin = "round_robin",
        Random = "random",
        LeastConnections = "least_connections",
        #[default]
        PowerOfTwo = "power_of_two",
        LeastLatency = "least_latency",
        IpHash = "ip_hash",
        ConsistentHash = "consistent_hash",
    }
}

keywords! {
    pub enum ProxyProtocol {
        V1 = "v1",
        V2 = "v2",
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PoolTimeouts {
    pub connect: Option<Duration>,
    pub response: Option<Duration>,
    /// Zero never reuses a connection; `None` keeps it for as long as the backend does.
    pub idle: Option<Duration>,
}

impl PoolTimeouts {
    pub fn new(protocol: BackendProtocol) -> PoolTimeouts {
        PoolTimeouts {
            connect: seconds(5),
            response: seconds(60),
            idle: match protocol {
                BackendProtocol::Http1 => seconds(1),
                BackendProtocol::Http2 => seconds(60),
            },
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct BackendTls {
    /// `None` is the system's roots.
    pub ca: Option<FilePath>,
    /// `None` is each backend's host as written.
    pub server_name: Option<String>,
    /// False only for probes.
    pub verify: bool,
    pub place: Place,
}

impl Default for BackendTls {
    fn default() -> BackendTls {
        BackendTls {
            ca: None,
            server_name: None,
            verify: true,
            place: Place::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sticky {
    pub by: StickyBy,
    /// Since last use.
    pub ttl: Option<Duration>,
    /// Of the table.
    pub max_entries: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum StickyBy {
    Table(Key),
    /// There is a secret unless every backend has a name of its own.
    Cookie {
        name: String,
        secret: Option<Secret>,
    },
}

impl Default for Sticky {
    fn default() -> Sticky {
        Sticky {
            by: StickyBy::Table(Key::ClientIp),
            ttl: seconds(30 * 60),
            max_entries: 1_000_000,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Admission {
    pub max_active: MaxActive,
    pub queue: usize,
    pub queue_timeout: Option<Duration>,
    /// What tells the queue's clients apart. With `None` they are all one.
    pub fair_key: Option<Key>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MaxActive {
    /// At least 1.
    Fixed(u32),
    Adaptive,
    /// No limit, but an adaptive one for as long as the pool would otherwise collapse.
    OnCollapse,
}

impl Admission {
    pub fn new(max_active: MaxActive) -> Admission {
        Admission {
            max_active,
            queue: 100,
            queue_timeout: seconds(1),
            fair_key: Some(Key::ClientIp),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Retry {
    pub retries: u32,
    /// A fraction of requests: 0.2 is `"20%"`.
    pub budget: f64,
    /// The reasons among the file's `on`.
    pub on_reasons: Vec<Reason>,
    /// The statuses among the file's `on`.
    pub on_statuses: Vec<StatusCode>,
    pub idempotency_key: bool,
    pub hedge: Option<Hedge>,
}

/// When an idempotent request that has no reply yet is also sent to another backend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hedge {
    /// After the pool's recent 95th percentile.
    AfterP95,
    After(Duration),
}

impl Default for Retry {
    fn default() -> Retry {
        Retry {
            retries: 2,
            budget: 0.2,
            on_reasons: Vec::new(),
            on_statuses: Vec::new(),
            idempotency_key: false,
            hedge: None,
        }
    }
}
