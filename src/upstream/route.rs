//! Whether this host can send to an address at all.

use std::net::SocketAddr;

use nix::errno::Errno;
use socket2::{Domain, Socket, Type};

/// False if the host lacks the address's family, a source address in it, or a route. Connecting a
/// UDP socket makes the kernel look for those. It sends nothing, and needs no TCP port.
pub fn has_route(address: SocketAddr) -> bool {
    use Errno::{EADDRNOTAVAIL, EAFNOSUPPORT, ENETUNREACH};
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None);
    let connected = socket.and_then(|socket| socket.connect(&address.into()));
    let error = connected.err().and_then(|error| error.raw_os_error());
    !matches!(
        error.map(Errno::from_raw),
        Some(EADDRNOTAVAIL | EAFNOSUPPORT | ENETUNREACH)
    )
}
