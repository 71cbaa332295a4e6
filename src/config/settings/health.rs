//! How a pool learns which backends are well.

use std::ops::RangeInclusive;
use std::time::Duration;

use http::{HeaderMap, Method, StatusCode, uri::PathAndQuery};

use super::{BackendTls, seconds};

#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    pub probe: Probe,
    /// `None` is the backend's own port.
    pub port: Option<u16>,
    /// What probes use: the pool's, unless the section has its own or says `tls = false`.
    pub tls: Option<BackendTls>,
    pub interval: Duration,
    pub timeout: Option<Duration>,
    pub rise: u32,
    pub fall: u32,
    pub close_on_down: bool,
}

impl Default for Health {
    fn default() -> Health {
        Health {
            probe: Probe::Tcp,
            port: None,
            tls: None,
            interval: Duration::from_secs(2),
            timeout: seconds(2),
            rise: 2,
            fall: 3,
            close_on_down: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Probe {
    Tcp,
    Http(Box<HttpProbe>),
    /// The empty service is the server as a whole.
    Grpc {
        service: String,
    },
    Script(Vec<Step>),
}

impl Probe {
    pub fn is_http(&self) -> bool {
        matches!(self, Probe::Http(_))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct HttpProbe {
    pub method: Method,
    pub path: PathAndQuery,
    /// `Host`, if absent, is the backend's address.
    pub headers: HeaderMap,
    pub expect_status: Vec<RangeInclusive<u16>>,
    /// Looked for anywhere in the body.
    pub expect_body: Option<String>,
}

impl HttpProbe {
    pub fn accepts(&self, status: StatusCode) -> bool {
        let mut ranges = self.expect_status.iter();
        ranges.any(|range| range.contains(&status.as_u16()))
    }
}

impl Default for HttpProbe {
    fn default() -> HttpProbe {
        HttpProbe {
            method: Method::GET,
            path: PathAndQuery::from_static("/"),
            headers: HeaderMap::new(),
            expect_status: vec![200..=299],
            expect_body: None,
        }
    }
}

/// `send` is written, then `expect` is awaited. One of them may be empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    pub send: Vec<u8>,
    pub expect: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Passive {
    /// Failures in a row that eject a backend. With zero, no run does.
    pub failures: u32,
    /// Whether backends are judged against their peers.
    pub outliers: bool,
    pub on: Vec<StatusCode>,
    pub eject: Duration,
    /// At least `eject`.
    pub max_eject: Duration,
}

impl Default for Passive {
    fn default() -> Passive {
        Passive {
            failures: 5,
            outliers: true,
            on: Vec::new(),
            eject: Duration::from_secs(10),
            max_eject: Duration::from_secs(5 * 60),
        }
    }
}
