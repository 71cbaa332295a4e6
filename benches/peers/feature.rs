//! What a case asks of a proxy, in no proxy's syntax.

use std::net::SocketAddr;

use crate::certificates::{HOST, Key};

/// With none of these, a proxy has one worker and balances plain HTTP over three backends.
#[derive(Clone, Debug, PartialEq)]
pub enum Feature {
    Tcp,
    Udp,
    /// HTTP/2 without TLS on both sides.
    Grpc,
    WebSocket,
    Tls(Key),
    /// With `Tls`. The peer is Caddy.
    Http3,
    BackendTls,
    /// Lets the peers tune for large bodies.
    Bulk,
    /// Lets the peers tune for large heads.
    LargeHeads,
    Backends(usize),
    /// Clients at once.
    Connections(usize),
    Workers(usize),
    Balance(Algorithm),
    /// A request that matches none of them fails.
    Routes(Match, usize),
    TextLog,
    JsonLog,
    /// In this encoding. nginx has no zstd, and uses gzip in its place.
    Compress(&'static str),
    /// So many files of so many bytes, at the paths of [`Match::Prefix`]. No request is forwarded.
    Files(usize, usize),
    /// With `Files`: nginx has no `open_file_cache`, and so notices a change at once, as evenkeel does.
    NeverStale,
    /// A folder is tried before the pool, and has no file.
    FilesFirst,
    Buffer,
    /// The origin's replies are fresh for an hour.
    Cache,
    Sticky,
    RateLimit,
    /// Of [`USER`] and [`PASSWORD`].
    BasicAuth,
    /// That server is asked for `/auth`, and its `X-User` is passed on.
    ForwardAuth(SocketAddr),
    /// From the paths of [`Match::Regex`] to `/echo/`. It sets `X-Real-IP`, removes `Referer`, and adds
    /// two headers to the response.
    Rewrite,
    Mirror(SocketAddr),
    /// The collector, and the percent that is sampled. HAProxy and nginx have none, and run without.
    Traces(SocketAddr, u8),
    /// A rate limit and stickiness, both by path. Only evenkeel shares them, through that Redis.
    Cluster(SocketAddr),
    /// `/static/` is a folder, with compressed copies. `/api/` is rewritten to `/private/`, is not
    /// cached, and has the [`Feature::ForwardAuth`] of that server.
    Site(SocketAddr),
    /// For each backend, with a queue timeout of one second.
    MaxActive(usize),
    QueueTimeoutMs(u32),
    /// Changes the first backend's weight, and is sent in `x-generation` so that a reload shows.
    Generation(usize),
    /// Tables added to evenkeel's file, for an experiment on it alone.
    Toml(String),
    /// Settings in the syntax of the one proxy that is given them.
    Native(Section, &'static str),
}

pub const USER: &str = "alice";
pub const PASSWORD: &str = "correct-horse-battery";

/// What a native setting applies to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Section {
    Proxy,
    Pool,
    Backend,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    RoundRobin,
    Random,
    LeastConnections,
    PowerOfTwo,
    IpHash,
    /// By path.
    ConsistentHash,
    /// The peers have none, and use least connections.
    LeastLatency,
}

impl Algorithm {
    pub const ALL: [Self; 7] = [
        Self::RoundRobin,
        Self::Random,
        Self::LeastConnections,
        Self::PowerOfTwo,
        Self::IpHash,
        Self::ConsistentHash,
        Self::LeastLatency,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::RoundRobin => "round_robin",
            Self::Random => "random",
            Self::LeastConnections => "least_connections",
            Self::PowerOfTwo => "power_of_two",
            Self::IpHash => "ip_hash",
            Self::ConsistentHash => "consistent_hash",
            Self::LeastLatency => "least_latency",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Match {
    Host,
    Prefix,
    Regex,
}

impl Match {
    /// What route number `n` matches.
    pub fn pattern(self, n: usize) -> String {
        match self {
            Self::Host => format!("site{n}.bench.test"),
            Self::Prefix => format!("/service{n}/"),
            Self::Regex => format!("^/service{n}/items/[0-9]+$"),
        }
    }

    /// The host and path of a request for it.
    pub fn request(self, n: usize) -> (String, String) {
        match self {
            Self::Host => (self.pattern(n), "/".into()),
            Self::Prefix | Self::Regex => (HOST.into(), format!("/service{n}/items/42")),
        }
    }
}

/// The value in the first feature that fits a pattern, if there is one.
macro_rules! find {
    ($features:expr, $pattern:pat => $value:expr) => {
        $features.iter().find_map(|feature| match *feature {
            $pattern => Some($value),
            _ => None,
        })
    };
}
pub(crate) use find;

pub fn backends(features: &[Feature]) -> usize {
    find!(features, Feature::Backends(count) => count).unwrap_or(3)
}

pub fn connections(features: &[Feature]) -> usize {
    find!(features, Feature::Connections(count) => count).unwrap_or(64)
}

pub fn workers(features: &[Feature]) -> usize {
    find!(features, Feature::Workers(count) => count).unwrap_or(1)
}

pub fn tls(features: &[Feature]) -> Option<Key> {
    find!(features, Feature::Tls(key) => key)
}
