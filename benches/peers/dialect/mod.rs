//! One list of features, written out in each proxy's syntax.

pub mod caddy;
pub mod evenkeel;
pub mod haproxy;
pub mod nginx;
pub mod traefik;

use std::net::SocketAddr;
use std::path::PathBuf;

use crate::certificates::Certificates;
use crate::feature::{Feature, find};

/// Requests a second, and a burst, that no load here reaches: the limit is counted but never hit.
const RATE_LIMIT: u32 = 1_000_000;

/// The same, for each of many keys.
const KEY_RATE_LIMIT: u32 = 1000;
const REWRITTEN: &str = "^/service([0-9]+)/items/(.*)";
const HSTS: &str = "max-age=31536000";

pub struct Plan<'a> {
    pub features: Vec<Feature>,
    pub backends: Vec<SocketAddr>,
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub folder: PathBuf,
    pub certificates: &'a Certificates,
}

impl Plan<'_> {
    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    /// Each backend's number, address and weight.
    fn weighted_backends(&self) -> impl Iterator<Item = (usize, SocketAddr, usize)> {
        let first = 1 + find!(self.features, Feature::Generation(n) => n % 2).unwrap_or(0);
        self.backends
            .iter()
            .enumerate()
            .map(move |(n, &addr)| (n, addr, if n == 0 { first } else { 1 }))
    }
}

/// Appends a formatted line to a string.
macro_rules! put {
    ($section:ident, $($format:tt)*) => {{
        $section += &format!($($format)*);
        $section.push('\n');
    }};
}
use put;
