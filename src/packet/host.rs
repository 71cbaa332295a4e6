//! What the machine must provide. It is only read: no setting of the kernel is ever changed.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{DefaultNla, parse_u32};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::{InterfaceFlags, if_nametoindex};

use super::netlink::{self, Netlink, Request};
use super::service::{Family, ServiceId, octets};
use crate::config::is_routable;

const RTM_GETROUTE: u16 = 26;
const RTA_DST: u16 = 1;
const RTA_OIF: u16 = 4;
const RTA_GATEWAY: u16 = 5;
const RTA_VIA: u16 = 18;
const RTN_UNICAST: u8 = 1;
/// Where `struct rtmsg` has the route's type.
const RTM_TYPE: usize = 7;

fn sysctl(name: &str) -> Option<usize> {
    let text = fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")));
    text.ok()?.trim().parse().ok()
}

/// The fault and its cure, if the service needs IP forwarding and that is off.
pub fn forwarding_fault(id: ServiceId) -> Option<String> {
    let name = id
        .family()
        .choose("net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding");
    (id.is_nat() && sysctl(name) == Some(0)).then(|| {
        format!("\"nat\" needs IP forwarding, which is off; run `sysctl -w {name}=1`, and keep it in /etc/sysctl.d")
    })
}

pub fn conntrack_limit() -> Option<usize> {
    sysctl("net.netfilter.nf_conntrack_max")
}

/// The kernel makes room by dropping unanswered flows, so a full table stays just under its limit.
pub fn conntrack_fault() -> Option<String> {
    let (count, limit) = (
        sysctl("net.netfilter.nf_conntrack_count")?,
        conntrack_limit()?,
    );
    (limit > 0 && count >= limit - limit / 20).then(|| {
        format!("the connection table is nearly full, and past {limit} flows new ones are dropped; raise `net.netfilter.nf_conntrack_max`")
    })
}

/// The interfaces that have an address, by index. That leaves out the members of a bond. Those
/// whose names `nft` could misread are left out too.
pub fn interfaces() -> io::Result<BTreeMap<u32, String>> {
    let is_plain = |name: &str| {
        name.bytes()
            .all(|it| it.is_ascii_alphanumeric() || b"-_.@+".contains(&it))
    };
    let found = getifaddrs()?.filter_map(|it| {
        let has_ip = it
            .address
            .is_some_and(|it| it.as_sockaddr_in().is_some() || it.as_sockaddr_in6().is_some());
        // An address may have a label, as in `eth0:1`.
        let name = it.interface_name.split(':').next()?;
        let is_wanted =
            has_ip && is_plain(name) && !it.flags.contains(InterfaceFlags::IFF_LOOPBACK);
        is_wanted.then(|| Some((if_nametoindex(name).ok()?, name.to_owned())))?
    });
    Ok(found.collect())
}

/// Asks for routes, each once. It opens its socket when first needed.
#[derive(Default)]
pub struct Routes {
    netlink: Option<Netlink>,
    links: BTreeMap<IpAddr, Option<u32>>,
}

impl Routes {
    /// Why the service's packets cannot go to a backend of its IP version, and the cure.
    pub fn fault(&mut self, id: ServiceId, backend: SocketAddr) -> io::Result<Option<String>> {
        let fault = if !is_routable(backend.ip()) {
            "is not an address on the network; give the one that other machines use"
        } else if id.is_nat() {
            return Ok(None);
        } else if backend.port() != id.address.port() {
            "has another port, and \"direct\" changes none; give it the frontend's, or use \"nat\""
        } else if self.link(backend.ip())?.is_none() {
            "is not another machine on this one's link, as \"direct\" needs; put it on the same network, or use \"nat\""
        } else {
            return Ok(None);
        };
        Ok(Some(format!("{backend} {fault}")))
    }

    /// The index of the interface that leads to `ip`, if that is another machine with no router between.
    pub fn link(&mut self, ip: IpAddr) -> io::Result<Option<u32>> {
        if let Some(&known) = self.links.get(&ip) {
            return Ok(known);
        }
        let netlink = match &mut self.netlink {
            Some(open) => open,
            none => none.insert(Netlink::open(netlink::ROUTE)?),
        };
        let (family, mut header) = (Family::of(ip), [0; 12]);
        header[..2].copy_from_slice(&[family.number(), family.choose(32, 128)]);
        let attributes = &[DefaultNla::new(RTA_DST, octets(ip))];
        let request = Request {
            kind: RTM_GETROUTE,
            dump: false,
            header: &header,
            attributes,
        };
        let mut link = None;
        // An error means that there is no route.
        let answered = netlink.ask(request, |header, route| {
            let router = route.at(&[RTA_GATEWAY]).or(route.at(&[RTA_VIA]));
            let is_neighbour = header[RTM_TYPE] == RTN_UNICAST && router.is_none();
            link = route
                .at(&[RTA_OIF])
                .filter(|_| is_neighbour)
                .and_then(|it| parse_u32(it.0).ok());
        });
        Ok(*self.links.entry(ip).or_insert(answered.ok().and(link)))
    }
}
