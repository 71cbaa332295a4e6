//! What `calls.rs` does, for systems that move one datagram to a system call.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use nix::sys::socket::{MsgFlags, SockaddrStorage, recvmsg, sendmsg};

use super::packet_info;

pub struct Calls {
    control: Option<Vec<u8>>,
}

impl Calls {
    pub fn new(wildcard: Option<IpAddr>) -> Calls {
        let control = wildcard.map(packet_info::space);
        Calls { control }
    }

    /// Unlike `recvmmsg`, this may fail after it has given `each` some datagrams.
    pub fn receive<'a>(
        &mut self,
        socket: &impl AsRawFd,
        slots: impl Iterator<Item = &'a mut [u8]>,
        mut each: impl FnMut(usize, Option<SocketAddr>, Option<IpAddr>),
    ) -> io::Result<()> {
        for slot in slots {
            let (slices, control) = (&mut [IoSliceMut::new(slot)], self.control.as_deref_mut());
            let message = recvmsg(socket.as_raw_fd(), slices, control, MsgFlags::empty())?;
            let (sender, local) = (packet_info::sender(&message), packet_info::local(&message));
            each(message.bytes, sender, local);
        }
        Ok(())
    }

    pub fn send<'a>(
        &mut self,
        socket: &impl AsRawFd,
        source: Option<IpAddr>,
        mut datagrams: impl Iterator<Item = (Option<SocketAddr>, &'a [u8])>,
    ) -> io::Result<usize> {
        let Some((address, payload)) = datagrams.next() else {
            return Ok(0);
        };
        let (address, slices) = (address.map(SockaddrStorage::from), [IoSlice::new(payload)]);
        packet_info::sending_from(source, |control| {
            let (socket, flags) = (socket.as_raw_fd(), MsgFlags::empty());
            sendmsg(socket, &slices, control, flags, address.as_ref())
        })?;
        Ok(1)
    }
}
