//! The flows of `nat`, which the kernel's connection tracking keeps.

use std::io;
use std::net::SocketAddr;

use netlink_packet_core::{DefaultNla, NLA_F_NESTED};

use super::netlink::{self, Attributes, Netlink, Request, unless_gone};
use super::service::{Family, ServiceId};
use crate::config::{Forwarding, Protocol};

const IPCTNL_MSG_CT_GET: u16 = 0x101;
const IPCTNL_MSG_CT_DELETE: u16 = 0x102;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const TCP_STATE: [u16; 3] = [4, 1, 1];
const TCP_CONNTRACK_SYN_SENT: u64 = 1;
const TCP_CONNTRACK_TIME_WAIT: u64 = 7;
const TCP_CONNTRACK_CLOSE: u64 = 8;

pub struct Flow {
    /// Where the client sent it, whether or not there is such a service.
    pub service: ServiceId,
    /// The service's own address, if the flow was not translated.
    pub backend: SocketAddr,
    tcp_state: Option<u64>,
}

impl Flow {
    fn read(entry: Attributes, family: Family) -> Option<Flow> {
        let (original, reply) = (entry.at(&[CTA_TUPLE_ORIG])?, entry.at(&[CTA_TUPLE_REPLY])?);
        let end = |tuple: Attributes, ip, port| {
            let port = tuple.at(&[CTA_TUPLE_PROTO, port])?.number() as u16;
            Some(SocketAddr::new(tuple.at(&[CTA_TUPLE_IP, ip])?.ip()?, port))
        };
        let (source, destination) = family.choose((1, 2), (3, 4));
        let service = ServiceId {
            forwarding: Forwarding::Nat,
            protocol: match original.at(&[CTA_TUPLE_PROTO, CTA_PROTO_NUM])?.number() {
                6 => Protocol::Tcp,
                17 => Protocol::Udp,
                _ => return None,
            },
            address: end(original, destination, CTA_PROTO_DST_PORT)?,
        };
        Some(Flow {
            service,
            backend: end(reply, source, CTA_PROTO_SRC_PORT)?,
            tcp_state: entry.at(&TCP_STATE).map(Attributes::number),
        })
    }

    pub fn is_open(&self) -> bool {
        !matches!(
            self.tcp_state,
            Some(TCP_CONNTRACK_TIME_WAIT | TCP_CONNTRACK_CLOSE)
        )
    }

    /// Whether it is a TCP connection that the backend has not answered.
    pub fn is_connecting(&self) -> bool {
        self.tcp_state == Some(TCP_CONNTRACK_SYN_SENT)
    }
}

/// Every TCP and UDP flow of the namespace, with its raw entry.
pub fn for_each(family: Family, mut each: impl FnMut(Flow, Attributes)) -> io::Result<()> {
    let header = &[family.number(), 0, 0, 0];
    let request = Request {
        kind: IPCTNL_MSG_CT_GET,
        dump: true,
        header,
        attributes: &[],
    };
    Netlink::open(netlink::NETFILTER)?.ask(request, |_, entry| {
        Flow::read(entry, family)
            .into_iter()
            .for_each(|flow| each(flow, entry));
    })
}

/// Deletes the flows that are `unwanted`, so that their next packets are new.
pub fn forget(family: Family, unwanted: impl Fn(&Flow) -> bool) -> io::Result<()> {
    let mut found = Vec::new();
    for_each(family, |flow, entry| {
        // Every flow has the tuple. A request without one would delete them all.
        let names = [(CTA_TUPLE_ORIG, NLA_F_NESTED), (CTA_ID, 0), (CTA_ZONE, 0)];
        let copy = |(kind, flags)| Some(DefaultNla::new(kind | flags, entry.at(&[kind])?.0.into()));
        if unwanted(&flow) {
            found.push(Vec::from_iter(names.into_iter().filter_map(copy)));
        }
    })?;
    let (mut netlink, header) = (
        Netlink::open(netlink::NETFILTER)?,
        &[family.number(), 0, 0, 0],
    );
    for attributes in &found {
        let request = Request {
            kind: IPCTNL_MSG_CT_DELETE,
            dump: false,
            header,
            attributes,
        };
        unless_gone(netlink.ask(request, |_, _| {}))?;
    }
    Ok(())
}
