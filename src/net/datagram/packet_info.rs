//! The local address of a datagram, on a socket that is bound to all of them.
//!
//! A dual-stack socket reports and takes IPv4 addresses in their mapped form.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use nix::libc::{in_addr, in_pktinfo, in6_addr, in6_pktinfo};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, RecvMsg, SockaddrStorage};
use nix::sys::socket::{setsockopt, sockopt};

pub fn enable(socket: &UdpSocket, wildcard: IpAddr) -> io::Result<()> {
    Ok(match wildcard {
        IpAddr::V4(_) => setsockopt(socket, sockopt::Ipv4PacketInfo, &true),
        IpAddr::V6(_) => setsockopt(socket, sockopt::Ipv6RecvPacketInfo, &true),
    }?)
}

/// Room for exactly one message: `sendmmsg` hands the kernel all of it.
pub fn space(wildcard: IpAddr) -> Vec<u8> {
    match wildcard {
        IpAddr::V4(_) => nix::cmsg_space!(in_pktinfo),
        IpAddr::V6(_) => nix::cmsg_space!(in6_pktinfo),
    }
}

pub fn sender(message: &RecvMsg<'_, '_, SockaddrStorage>) -> Option<SocketAddr> {
    let address = message.address.as_ref()?;
    let v4 = address.as_sockaddr_in().map(|&address| address.into());
    v4.or_else(|| address.as_sockaddr_in6().map(|&address| address.into()))
}

/// `None` for a group's address, which no reply can come from.
pub fn local(message: &RecvMsg<'_, '_, SockaddrStorage>) -> Option<IpAddr> {
    let address: IpAddr = match message.cmsgs().ok()?.next()? {
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            Ipv4Addr::from(info.ipi_addr.s_addr.to_ne_bytes()).into()
        }
        ControlMessageOwned::Ipv6PacketInfo(info) => Ipv6Addr::from(info.ipi6_addr.s6_addr).into(),
        _ => return None,
    };
    let plain = address.to_canonical();
    (!plain.is_multicast() && plain != Ipv4Addr::BROADCAST).then_some(address)
}

/// Calls `send` with the control messages that make `source` the sender.
pub fn sending_from<T>(source: Option<IpAddr>, send: impl FnOnce(&[ControlMessage]) -> T) -> T {
    match source {
        None => send(&[]),
        Some(IpAddr::V4(source)) => send(&[ControlMessage::Ipv4PacketInfo(&in_pktinfo {
            ipi_ifindex: 0,
            ipi_spec_dst: in_addr {
                s_addr: u32::from_ne_bytes(source.octets()),
            },
            ipi_addr: in_addr { s_addr: 0 },
        })]),
        Some(IpAddr::V6(source)) => send(&[ControlMessage::Ipv6PacketInfo(&in6_pktinfo {
            ipi6_ifindex: 0,
            ipi6_addr: in6_addr {
                s6_addr: source.octets(),
            },
        })]),
    }
}
