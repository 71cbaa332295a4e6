//! Finding the client in a packet, or in the packet that an ICMP message quotes.

use crate::packet::service::{Family, SEED, ServiceId, Spread};

/// Where a packet has the client's port and address, in bits. They are read as raw numbers, because
/// `nft` has no names for the fields that an ICMP message quotes, and both must fit one map.
#[derive(Clone, Copy)]
pub struct Client {
    family: Family,
    port: u32,
    header: &'static str,
    address: u32,
}

impl Client {
    /// The packet's source.
    pub fn sender(family: Family) -> Client {
        Client {
            family,
            port: 0,
            header: "nh",
            address: family.choose(96, 64),
        }
    }

    /// The destination of the reply that an ICMP message quotes.
    pub fn quoted(family: Family) -> Client {
        Client {
            family,
            port: family.choose(240, 400),
            header: "th",
            address: family.choose(192, 256),
        }
    }

    fn address(self) -> String {
        format!(
            "@{},{},{}",
            self.header,
            self.address,
            self.family.choose(32, 128)
        )
    }

    /// The key of `flows`. Its pieces are ones that `nft` lists as they were written.
    ///
    /// nft 1.0.6 writes a map's value over the end of a key that is longer than 16 bytes. So an IPv6
    /// address stands as two hashes of 32 bits.
    pub fn key(self) -> String {
        let Client {
            port,
            header,
            address,
            ..
        } = self;
        let hash = |seed| format!("jhash {} mod {} seed {seed}", self.address(), u32::MAX);
        let address = match self.family {
            Family::V4 => format!("@{header},{address},16 . @{header},{},16", address + 16),
            Family::V6 => format!("{} . {}", hash(1), hash(2)),
        };
        format!("@th,{port},8 . @th,{},8 . {address}", port + 8)
    }

    pub fn hash(self, spread: Spread, slots: usize) -> String {
        let hashed = match spread {
            Spread::AddressHash => self.address(),
            _ => format!("@th,{},16 . {}", self.port, self.address()),
        };
        format!("jhash {hashed} mod {slots} seed {SEED}")
    }
}

/// Matches an ICMP error that quotes a reply of the service, with no IP options or extension headers.
pub fn quotes_reply_of(id: ServiceId) -> String {
    let (protocol, address, port) = (id.protocol_number(), id.hex_address(), id.address.port());
    let (ip, to) = (id.family(), id.address.ip());
    let quoted = ip.choose(
        format!("@th,64,8 0x45 @th,136,8 {protocol} @th,160,32 0x{address} @th,224,16 {port}"),
        format!("@th,112,8 {protocol} @th,128,128 0x{address} @th,384,16 {port}"),
    );
    format!("{ip} daddr {to} {quoted}")
}
