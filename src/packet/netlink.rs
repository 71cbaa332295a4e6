//! Questions to the kernel. Kinds and layouts are those of Linux's `uapi` headers.

use std::io::{self, Read};
use std::net::IpAddr;

use netlink_packet_core::{DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST};
use netlink_packet_core::{NetlinkBuffer, NetlinkHeader, NlasIterator};
use socket2::{Socket, Type};

const AF_NETLINK: i32 = 16;
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;

/// The most that the kernel sends at once.
const BATCH: usize = 32 * 1024;

pub const ROUTE: i32 = 0;
pub const NETFILTER: i32 = 12;

pub struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
}

pub struct Request<'a> {
    pub kind: u16,
    /// Asks for all that match, and not for one.
    pub dump: bool,
    /// The fixed part before the attributes. Answers have one of the same length.
    pub header: &'a [u8],
    pub attributes: &'a [DefaultNla],
}

impl Netlink {
    pub fn open(protocol: i32) -> io::Result<Netlink> {
        Ok(Netlink {
            socket: Socket::new(AF_NETLINK.into(), Type::DGRAM, Some(protocol.into()))?,
            buffer: vec![0; BATCH],
        })
    }

    /// Gives each answer's header and attributes to `each`.
    pub fn ask(
        &mut self,
        request: Request,
        mut each: impl FnMut(&[u8], Attributes),
    ) -> io::Result<()> {
        let payload = [request.header, &encode(request.attributes)?].concat();
        let mut message = vec![0; NetlinkHeader::LEN];
        let length = (message.len() + payload.len()) as u32;
        message[..4].copy_from_slice(&length.to_ne_bytes());
        message.extend(payload);
        let mut header = NetlinkBuffer::new(&mut message).map_err(io::Error::other)?;
        header.set_message_type(request.kind);
        header.set_flags(NLM_F_REQUEST | if request.dump { NLM_F_DUMP } else { NLM_F_ACK });
        self.socket.send(&message)?;
        loop {
            let length = self.socket.read(&mut self.buffer)?;
            let mut rest = &self.buffer[..length];
            while !rest.is_empty() {
                let answer = NetlinkBuffer::new(rest).map_err(io::Error::other)?;
                if let NLMSG_ERROR | NLMSG_DONE = answer.message_type() {
                    return match answer
                        .payload()
                        .first_chunk()
                        .copied()
                        .map(i32::from_ne_bytes)
                    {
                        Some(code @ ..0) => Err(io::Error::from_raw_os_error(-code)),
                        _ => Ok(()),
                    };
                }
                if let Some((header, attributes)) =
                    answer.payload().split_at_checked(request.header.len())
                {
                    each(header, Attributes(attributes));
                }
                rest = rest
                    .get((answer.length() as usize).next_multiple_of(4)..)
                    .unwrap_or_default();
            }
        }
    }
}

pub fn encode(attributes: &[DefaultNla]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    attributes.emit(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

/// Takes an error of `ENOENT` as success: what was asked about is gone.
pub fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| match error.kind() {
        io::ErrorKind::NotFound => Ok(()),
        _ => Err(error),
    })
}

/// A list of attributes, or one attribute's value.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn all(self, kind: u16) -> impl Iterator<Item = Attributes<'a>> {
        let all = NlasIterator::new(self.0).into_iter().flatten();
        all.filter(move |it| it.kind_bare() == kind)
            .map(|it| Attributes(it.value()))
    }

    /// The attribute at the end of a path of nested kinds.
    pub fn at(self, path: &[u16]) -> Option<Attributes<'a>> {
        path.iter()
            .try_fold(self, |outer, &kind| outer.all(kind).next())
    }

    /// In network byte order, of any width.
    pub fn number(self) -> u64 {
        self.0
            .iter()
            .fold(0, |sum, &byte| sum << 8 | u64::from(byte))
    }

    pub fn text(self) -> Option<&'a str> {
        std::ffi::CStr::from_bytes_until_nul(self.0)
            .ok()?
            .to_str()
            .ok()
    }

    pub fn ip(self) -> Option<IpAddr> {
        netlink_packet_core::parse_ip(self.0).ok()
    }
}
