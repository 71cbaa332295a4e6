//! Addresses: to listen on, to dial, and to look up.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use super::Listing;

/// An address to listen on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Listen {
    /// `":PORT"`: every IPv4 and IPv6 address.
    Any(u16),
    /// That address alone, so `[::]:PORT` is IPv6 only.
    At(SocketAddr),
}

impl Listen {
    pub fn port(self) -> u16 {
        match self {
            Listen::Any(port) => port,
            Listen::At(address) => address.port(),
        }
    }

    /// Whether the two could not both be bound. Port 0 asks for any free port.
    pub fn overlaps(self, other: Listen) -> bool {
        let same_address = match (self, other) {
            (Listen::At(a), Listen::At(b)) => {
                let wildcard = a.ip().is_unspecified() || b.ip().is_unspecified();
                a.ip() == b.ip() || (wildcard && a.is_ipv4() == b.is_ipv4())
            }
            _ => true,
        };
        same_address && self.port() == other.port() && self.port() != 0
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Listen, String> {
        if let Ok(address) = text.parse() {
            return Ok(Listen::At(address));
        }
        if text.parse::<u16>().is_ok() {
            return Err(format!("a port alone is written \":{text}\""));
        }
        match split_port(text)? {
            ("", port) => Ok(Listen::Any(port)),
            (host, port) if host.eq_ignore_ascii_case("localhost") => {
                Ok(Listen::At(([127, 0, 0, 1], port).into()))
            }
            (host, port) => Err(format!(
                "`{host}` is not an IP address; \":{port}\" listens on every address"
            )),
        }
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Listen::Any(port) => write!(f, ":{port}"),
            Listen::At(address) => address.fmt(f),
        }
    }
}

/// What can be dialled. In a pool that a UDP frontend uses, `Tcp` holds the UDP address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Tcp(address) => address.fmt(f),
            Address::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// A backend's address as written. Names are in lower case.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Fixed(Address),
    /// Each A and AAAA record is a backend.
    Host {
        name: String,
        port: u16,
    },
    /// Such as `_http._tcp.app.internal`, whose records carry the ports.
    Srv(String),
    Listed(Arc<Listing>),
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Target, String> {
        if let Ok(address) = text.parse::<SocketAddr>()
            && address.port() != 0
        {
            return Ok(Target::Fixed(Address::Tcp(address)));
        }
        if let Some(path) = text.strip_prefix("unix:") {
            return match path {
                "" => Err("the socket's path is missing after `unix:`".into()),
                _ => Ok(Target::Fixed(Address::Unix(path.into()))),
            };
        }
        if let Some((scheme, _)) = text.split_once("://") {
            let tls = match scheme {
                "https" => ", and set `tls = {}` on the pool",
                _ => "",
            };
            return Err(format!("write HOST:PORT with no `{scheme}://`{tls}"));
        }
        let name = text.to_ascii_lowercase();
        if name.starts_with('_') && name.contains("._") && is_host_name(&name) {
            return Ok(Target::Srv(name));
        }
        match split_port(&name)? {
            (_, 0) => Err("port 0 cannot be dialled".into()),
            ("", port) => Err(format!("the host is missing, as in \"127.0.0.1:{port}\"")),
            (host, port) if is_host_name(host) && !is_numeric(host) => Ok(Target::Host {
                name: host.into(),
                port,
            }),
            (host, _) => Err(format!("`{host}` is neither an IP address nor a host name")),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Target::Fixed(address) => address.fmt(f),
            Target::Host { name, port } => write!(f, "{name}:{port}"),
            Target::Srv(name) => f.write_str(name),
            Target::Listed(listing) => listing.fmt(f),
        }
    }
}

fn split_port(text: &str) -> Result<(&str, u16), String> {
    if text.parse::<Ipv6Addr>().is_ok() {
        return Err("an IPv6 address takes brackets and a port, as in \"[::1]:8080\"".into());
    }
    match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => match port.parse() {
            Ok(port) => Ok((host, port)),
            Err(_) => Err(format!("`{port}` is not a port from 1 to 65535")),
        },
        _ => Err(format!("the port is missing, as in \"{text}:8080\"")),
    }
}

/// Underscores are no part of a proper host name, but container runtimes hand them out.
pub(crate) fn is_host_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    let mut labels = name.strip_suffix('.').unwrap_or(name).split('.');
    name.len() <= 254
        && labels.all(|label| (1..=63).contains(&label.len()) && label.bytes().all(allowed))
}

/// A mistyped IPv4 address, which DNS should not be asked about.
fn is_numeric(name: &str) -> bool {
    name.bytes()
        .all(|byte| byte.is_ascii_digit() || byte == b'.')
}
