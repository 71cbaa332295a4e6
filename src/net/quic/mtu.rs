//! How large a connection's datagrams may become.
//!
//! Most of the cost of a download is for each datagram, so jumbo frames are worth finding. But a size
//! that fails takes three lost probes to rule out, and the Internet carries none. So they are tried
//! only toward a private address, and only as far as the route to it allows.

use std::io;
use std::net::{IpAddr, SocketAddr};

use quinn_proto::MtuDiscoveryConfig;

const ETHERNET: u16 = 1500;
const JUMBO: u16 = 9000;
/// Of IPv6 and UDP.
const HEADERS: u16 = 48;
/// The largest datagram that is not jumbo.
pub const LARGEST_USUAL: usize = (ETHERNET - HEADERS) as usize;

pub fn discovery(peer: SocketAddr) -> MtuDiscoveryConfig {
    let is_private = match peer.ip() {
        IpAddr::V4(ip) => ip.is_private() || ip.is_loopback(),
        IpAddr::V6(ip) => ip.is_unique_local() || ip.is_loopback(),
    };
    let route = is_private.then(|| of_route(peer).ok()).flatten();
    let largest = route.unwrap_or(0).clamp(ETHERNET.into(), JUMBO.into()) as u16;
    let mut config = MtuDiscoveryConfig::default();
    config.upper_bound(largest - HEADERS);
    config
}

#[cfg(target_os = "linux")]
fn of_route(peer: SocketAddr) -> io::Result<u32> {
    use rustix::net::sockopt::{ip_mtu, ipv6_mtu};
    use socket2::{Domain, Socket, Type};

    let socket = Socket::new(Domain::for_address(peer), Type::DGRAM, None)?;
    socket.connect(&peer.into())?;
    Ok(match peer {
        SocketAddr::V4(_) => ip_mtu(socket)?,
        SocketAddr::V6(_) => ipv6_mtu(socket)?,
    })
}

#[cfg(not(target_os = "linux"))]
fn of_route(_: SocketAddr) -> io::Result<u32> {
    Err(io::ErrorKind::Unsupported.into())
}
