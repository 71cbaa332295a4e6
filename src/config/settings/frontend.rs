//! A frontend: where clients connect, and how they are treated.

use std::time::Duration;

use ipnet::IpNet;

use super::{FilePath, HeaderRules, Listen, PoolId, Route, keywords, seconds};

#[derive(Clone, Debug, PartialEq)]
pub struct Frontend {
    pub name: String,
    pub protocol: Protocol,
    pub listen: Vec<Listen>,
    /// Where work goes that matches no route. A UDP frontend always has one.
    pub pool: Option<PoolId>,
    /// Flows, on UDP. `None` is a share of the descriptor limit.
    pub max_connections: Option<usize>,
    pub max_header_size: usize,
    pub trusted_proxies: Vec<IpNet>,
    pub proxy_protocol: bool,
    pub timeouts: FrontendTimeouts,
    pub tcp_keepalive: Option<Duration>,
    pub max_body: Option<u64>,
    pub request_headers: HeaderRules,
    pub response_headers: HeaderRules,
    pub udp: Udp,
    pub tls: Option<FrontendTls>,
    pub routes: Vec<Route>,
}

impl Frontend {
    /// A frontend with every default, no address and no pool.
    pub fn new(name: impl Into<String>, protocol: Protocol) -> Frontend {
        Frontend {
            name: name.into(),
            protocol,
            listen: Vec::new(),
            pool: None,
            max_connections: None,
            max_header_size: 64 * 1024,
            trusted_proxies: Vec::new(),
            proxy_protocol: false,
            timeouts: FrontendTimeouts::default(),
            tcp_keepalive: seconds(60),
            max_body: None,
            request_headers: HeaderRules::default(),
            response_headers: HeaderRules::default(),
            udp: Udp::default(),
            tls: None,
            routes: Vec::new(),
        }
    }

    /// The `route` label of metrics and logs for each route index: every route's name, and then
    /// [`Route::DEFAULT`] for work that matched none.
    pub fn route_names(&self) -> impl Iterator<Item = &str> {
        let names = self.routes.iter().map(|route| route.name.as_str());
        names.chain([Route::DEFAULT])
    }

    /// Every pool that this frontend can send to, with repeats.
    pub fn pools(&self) -> impl Iterator<Item = PoolId> {
        self.routes.iter().flat_map(Route::pools).chain(self.pool)
    }
}

keywords! {
    #[derive(Default)]
    pub enum Protocol {
        #[default]
        Http = "http",
        Tcp = "tcp",
        Udp = "udp",
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FrontendTimeouts {
    pub header: Option<Duration>,
    pub idle: Option<Duration>,
    pub stall: Option<Duration>,
    pub stream_idle: Option<Duration>,
    /// For requests whose route sets none.
    pub total: Option<Duration>,
}

impl Default for FrontendTimeouts {
    fn default() -> FrontendTimeouts {
        FrontendTimeouts {
            header: seconds(10),
            idle: seconds(75),
            stall: seconds(60),
            stream_idle: seconds(3600),
            total: None,
        }
    }
}

/// When a UDP flow ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Udp {
    pub idle: Option<Duration>,
    /// Replies expected for each datagram. `None` is any number.
    pub replies: Option<u32>,
}

impl Default for Udp {
    fn default() -> Udp {
        Udp {
            idle: seconds(30),
            replies: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct FrontendTls {
    /// Never empty.
    pub certificates: Vec<Certificate>,
    pub client_ca: Option<FilePath>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Certificate {
    pub cert: FilePath,
    /// The same as `cert` when the file names no key.
    pub key: FilePath,
}
