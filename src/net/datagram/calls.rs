//! Many datagrams to a system call: Linux's `recvmmsg` and `sendmmsg`.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use nix::sys::socket::{MsgFlags, MultiHeaders, SockaddrStorage, recvmmsg, sendmmsg};
use smallvec::SmallVec;

use super::{BATCH, packet_info};

/// The headers of both calls. Each leaves lengths and pointers in its own that would mislead the
/// other, or a socket with other control messages.
pub struct Calls {
    receiving: MultiHeaders<SockaddrStorage>,
    sending: MultiHeaders<SockaddrStorage>,
}

impl Calls {
    /// For a socket that is bound to `wildcard`, or for any that are not.
    pub fn new(wildcard: Option<IpAddr>) -> Calls {
        let headers = || MultiHeaders::preallocate(BATCH, wildcard.map(packet_info::space));
        Calls {
            receiving: headers(),
            sending: headers(),
        }
    }

    /// Fills slots in order, and gives `each` the length, the sender and the local address.
    pub fn receive<'a>(
        &mut self,
        socket: &impl AsRawFd,
        slots: impl Iterator<Item = &'a mut [u8]>,
        mut each: impl FnMut(usize, Option<SocketAddr>, Option<IpAddr>),
    ) -> io::Result<()> {
        let mut slices: [_; BATCH] = std::array::from_fn(|_| [IoSliceMut::new(&mut [])]);
        let filled = slices.iter_mut().zip(slots).map(|(slice, slot)| {
            *slice = [IoSliceMut::new(slot)];
            slice
        });
        let (socket, flags) = (socket.as_raw_fd(), MsgFlags::empty());
        for message in recvmmsg(socket, &mut self.receiving, filled, flags, None)? {
            let (sender, local) = (packet_info::sender(&message), packet_info::local(&message));
            each(message.bytes, sender, local);
        }
        Ok(())
    }

    /// Sends one or more of `datagrams`, from the first on, and says how many.
    pub fn send<'a>(
        &mut self,
        socket: &impl AsRawFd,
        source: Option<IpAddr>,
        datagrams: impl Iterator<Item = (Option<SocketAddr>, &'a [u8])>,
    ) -> io::Result<usize> {
        let mut addresses = SmallVec::<[_; BATCH]>::new();
        let mut slices = SmallVec::<[_; BATCH]>::new();
        for (address, payload) in datagrams {
            addresses.push(address.map(SockaddrStorage::from));
            slices.push([IoSlice::new(payload)]);
        }
        packet_info::sending_from(source, |control| {
            let (socket, headers, flags) =
                (socket.as_raw_fd(), &mut self.sending, MsgFlags::empty());
            Ok(sendmmsg(socket, headers, &slices[..], &addresses[..], control, flags)?.count())
        })
    }
}
