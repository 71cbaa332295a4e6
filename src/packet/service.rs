//! What the table should hold. Nothing in it is named by the configuration, so no user's text reaches `nft`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use xxhash_rust::xxh3::xxh3_64;

use crate::config::{Forwarding, Protocol};

/// Each names a counter for the whole service, and a set with one for each backend.
pub const COUNTERS: [&str; 3] = ["opened", "received", "sent"];

/// How long `direct` keeps a flow after the client's last packet, once the client has closed it.
pub const CLOSED_SECONDS: u64 = 60;

pub type Services = BTreeMap<ServiceId, Service>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Family; 2] = [Family::V4, Family::V6];

    pub fn of(ip: IpAddr) -> Family {
        if ip.is_ipv4() { Family::V4 } else { Family::V6 }
    }

    /// Linux's `AF_INET` or `AF_INET6`.
    pub fn number(self) -> u8 {
        self.choose(2, 10)
    }

    pub fn choose<T>(self, v4: T, v6: T) -> T {
        match self {
            Family::V4 => v4,
            Family::V6 => v6,
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.choose("ip", "ip6"))
    }
}

/// The nftables families in which an instance may have a table. They all have one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Ip(Family),
    /// As packets leave the driver. Forwarding from here costs half as much, as nothing is copied or
    /// routed. But fragments are not yet reassembled, so it suits only TCP.
    Ingress,
}

impl Layer {
    pub const ALL: [Layer; 3] = [Layer::Ip(Family::V4), Layer::Ip(Family::V6), Layer::Ingress];

    /// Linux's `NFPROTO_*`.
    pub fn number(self) -> u8 {
        match self {
            Layer::Ip(family) => family.number(),
            Layer::Ingress => 5,
        }
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Layer::Ip(family) => family.fmt(f),
            Layer::Ingress => f.write_str("netdev"),
        }
    }
}

/// One address of one frontend. It starts the name of each of its chains and sets, as in
/// `nat_tcp_c000020a_5432_slots`, so their state is kept whatever the frontend is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServiceId {
    pub forwarding: Forwarding,
    pub protocol: Protocol,
    pub address: SocketAddr,
}

impl ServiceId {
    pub fn family(self) -> Family {
        Family::of(self.address.ip())
    }

    pub fn layer(self) -> Layer {
        match self.is_tcp() && !self.is_nat() {
            true => Layer::Ingress,
            false => Layer::Ip(self.family()),
        }
    }

    pub fn is_nat(self) -> bool {
        self.forwarding == Forwarding::Nat
    }

    pub fn is_tcp(self) -> bool {
        self.protocol == Protocol::Tcp
    }

    /// The protocol's number in an IP header.
    pub fn protocol_number(self) -> u8 {
        if self.is_tcp() { 6 } else { 17 }
    }

    /// Whether the two would take the same packets.
    pub fn overlaps(self, other: ServiceId) -> bool {
        (self.protocol, self.address) == (other.protocol, other.address)
    }

    pub fn hex_address(self) -> String {
        match self.address.ip() {
            IpAddr::V4(ip) => format!("{:08x}", ip.to_bits()),
            IpAddr::V6(ip) => format!("{:032x}", ip.to_bits()),
        }
    }

    /// The service of a set's name, and the rest of that name.
    pub fn parse(name: &str) -> Option<(ServiceId, &str)> {
        let mut words = name.splitn(5, '_');
        let [forwarding, protocol, ip, port, rest] = std::array::from_fn(|_| words.next());
        let ip: IpAddr = match ip? {
            ip if ip.len() == 8 => Ipv4Addr::from_bits(u32::from_str_radix(ip, 16).ok()?).into(),
            ip => Ipv6Addr::from_bits(u128::from_str_radix(ip, 16).ok()?).into(),
        };
        let id = ServiceId {
            forwarding: *Forwarding::ALL
                .iter()
                .find(|it| Some(it.name()) == forwarding)?,
            protocol: *Protocol::ALL
                .iter()
                .find(|it| Some(it.name()) == protocol)?,
            address: SocketAddr::new(ip, port?.parse().ok()?),
        };
        Some((id, rest?))
    }
}

impl fmt::Display for ServiceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ip, port) = (self.hex_address(), self.address.port());
        write!(f, "{}_{}_{ip}_{port}", self.forwarding, self.protocol)
    }
}

/// What slots, flows and sticky entries hold in place of a backend's address: its number, and a
/// generation. A new generation voids all entries with the old one at once.
///
/// nftables has no variables, so rules carry a tag in the packet's priority, on which no routing or
/// firewall depends. To stay out of the way of queueing, numbers avoid the usual qdisc handles, and
/// the four bits that choose a band are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u32);

impl Tag {
    const FIRST: u32 = 0x1000;
    pub const NUMBERS: u32 = 0x7000;

    /// The first tag whose number is not `taken`. A backend that returns tends to get its old one.
    pub fn allocate(address: SocketAddr, taken: impl Fn(Tag) -> bool) -> Option<Tag> {
        let start = xxh3_64(address.to_string().as_bytes()) as u32 % Tag::NUMBERS;
        let numbers = (0..Tag::NUMBERS).map(|step| Tag::FIRST + (start + step) % Tag::NUMBERS);
        numbers
            .map(|number| Tag(number << 16))
            .find(|&tag| !taken(tag))
    }

    /// Without the generation, as counters are kept.
    pub fn number(self) -> Tag {
        Tag(self.0 & !0xffff)
    }

    pub fn next_generation(self) -> Tag {
        Tag(self.number().0 | self.0.wrapping_add(16) & 0xffff)
    }

    pub fn from_kernel(bytes: &[u8]) -> Option<Tag> {
        Some(Tag(u32::from_ne_bytes(bytes.try_into().ok()?)))
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}:{:x}", self.0 >> 16, self.0 & 0xffff)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Service {
    /// `None` once it is retired: its flows go on, and other packets pass as if it were not there.
    pub new_flows: Option<NewFlows>,
    /// Every backend that a flow may be on.
    pub backends: BTreeMap<Tag, SocketAddr>,
    /// At [`Layer::Ingress`]: the index of the interface that leads to each of them.
    pub links: BTreeMap<Tag, u32>,
    /// At [`Layer::Ingress`]: the interfaces on which packets may arrive, by index.
    pub interfaces: BTreeMap<u32, String>,
    /// Those that take new flows.
    pub usable: BTreeSet<Tag>,
    /// `None` if it is not known what the kernel has.
    pub slots: Option<Arc<[Tag]>>,
    pub sticky: Option<Limits>,
    /// Only `direct` applies the size.
    pub flows: Limits,
}

impl Service {
    /// It was read from the kernel, and this process has not written it yet.
    pub fn is_adopted(&self) -> bool {
        self.slots.is_none()
    }
}

/// Of a table whose entries the kernel adds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub size: usize,
    pub idle_seconds: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NewFlows {
    /// Networks of the service's family that do not overlap. `None` allows everyone.
    pub allow: Option<Vec<IpNet>>,
    pub spread: Spread,
    pub masquerade: bool,
    /// With no usable backend, drop in place of refusing, so that clients try again.
    pub awaits_probe: bool,
}

/// How a new flow's slot is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spread {
    FlowHash,
    AddressHash,
    RoundRobin,
    Random,
}

impl Spread {
    pub fn is_hash(self) -> bool {
        matches!(self, Spread::FlowHash | Spread::AddressHash)
    }
}

/// The seed of the hash that chooses a slot. All instances, of any release, must have the same.
pub const SEED: u32 = 0x6b65_656c;

/// The slot that [`Spread::AddressHash`] gives a client: nftables' `jhash`, which is Jenkins's lookup3.
pub fn slot_of(client: IpAddr, slots: usize) -> usize {
    let bytes = octets(client);
    let mut words = (bytes.as_chunks().0.iter()).map(|word| u32::from_ne_bytes(*word));
    let mut state = [(0xdead_beef + bytes.len() as u32).wrapping_add(SEED); 3];
    if client.is_ipv6() {
        for (part, word) in state.iter_mut().zip(words.by_ref().take(3)) {
            *part = part.wrapping_add(word);
        }
        for (step, bits) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
            let [a, b, c] = [step % 3, (step + 1) % 3, (step + 2) % 3];
            state[a] = state[a].wrapping_sub(state[c]) ^ state[c].rotate_left(bits);
            state[c] = state[c].wrapping_add(state[b]);
        }
    }
    state[0] = words.fold(state[0], u32::wrapping_add);
    for (step, bits) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let (to, from) = ((step + 2) % 3, state[(step + 1) % 3]);
        state[to] = (state[to] ^ from).wrapping_sub(from.rotate_left(bits));
    }
    ((u64::from(state[2]) * slots as u64) >> 32) as usize
}

pub fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}
