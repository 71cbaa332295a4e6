//! A non-blocking stream socket, TCP or Unix, that makes no system call it can do without.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
// It calls the kernel directly, without the C library's work for thread cancellation.
use rustix::net::{RecvFlags, SendFlags, recv, send};
use socket2::{SockAddr, SockRef, Type};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::listen;
use crate::telemetry::Meter;

/// Holds a write back so that what follows at once, a close or more data, shares its packet.
#[cfg(target_os = "linux")]
const MORE: SendFlags = SendFlags::MORE;
#[cfg(not(target_os = "linux"))]
const MORE: SendFlags = SendFlags::empty();

pub struct Socket {
    /// Only a source of readiness, which is the same for a Unix socket.
    fd: TcpStream,
    meter: Option<Meter>,
    /// A write has taken the kernel's one report of a break. Reads would now show a clean end.
    broken: Cell<bool>,
}

impl Socket {
    /// Takes a non-blocking socket from a listener, and counts its bytes on `meter`.
    pub fn accepted(socket: std::net::TcpStream, meter: Meter) -> io::Result<Socket> {
        Ok(Socket::new(TcpStream::from_std(socket)?, Some(meter)))
    }

    fn new(fd: TcpStream, meter: Option<Meter>) -> Socket {
        let broken = Cell::new(false);
        Socket { fd, meter, broken }
    }

    pub async fn connect(address: &SockAddr, keepalive: Option<Duration>) -> io::Result<Socket> {
        let socket = open(address)?;
        if !address.is_unix() {
            socket.set_tcp_nodelay(true)?;
            if let Some(time) = keepalive {
                socket.set_tcp_keepalive(&listen::keepalive(time))?;
            }
        }
        match socket.connect(address) {
            Err(error) if error.raw_os_error() != Some(nix::libc::EINPROGRESS) => {
                return Err(error);
            }
            _ => {}
        }
        let fd = TcpStream::from_std(socket.into())?;
        let failed = fd.ready(Interest::WRITABLE).await?.is_write_closed();
        match failed.then(|| fd.take_error()).transpose()?.flatten() {
            Some(error) => Err(error),
            None => Ok(Socket::new(fd, None)),
        }
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.fd.local_addr().ok()
    }

    /// Whether a read might give something. Makes no system call.
    pub fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.fd.poll_read_ready(cx).map(drop)
    }

    /// Whether the peer's close has arrived, behind bytes that are still unread.
    pub fn has_closed(&self) -> bool {
        let ready = self.fd.ready(Interest::READABLE).now_or_never();
        matches!(ready, Some(Ok(ready)) if ready.is_read_closed())
    }

    /// Whether the peer has neither sent nor closed. Makes no system call in the usual case.
    pub fn is_quiet(&self) -> bool {
        let peek = || self.raw().peek(&mut [MaybeUninit::uninit()]);
        let peeked = self.fd.try_io(Interest::READABLE, peek);
        peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    pub fn poll_read(&self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        // A short read has emptied the socket, which saves the read that would say so.
        let room = into.len();
        let read = |socket: &_| Ok(recv(socket, &mut *into, RecvFlags::empty())?.0);
        self.poll_receive(cx, read, |count| count < room)
    }

    /// Runs `receive` when there is something to take. `emptied` tells from its count if that was all.
    pub(super) fn poll_receive(
        &self,
        cx: &mut Context<'_>,
        mut receive: impl FnMut(&TcpStream) -> io::Result<usize>,
        emptied: impl Fn(usize) -> bool,
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.fd.poll_read_ready(cx))?;
            match receive(&self.fd) {
                Ok(0) if self.broken.get() => {
                    return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
                }
                Ok(count) => {
                    if count > 0 && emptied(count) {
                        self.await_next(Interest::READABLE);
                    }
                    if let Some(meter) = &self.meter {
                        meter.received(count as u64);
                    }
                    return Poll::Ready(Ok(count));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.await_next(Interest::READABLE)
                }
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
    }

    /// With `last`, the caller must shut the socket down or close it next.
    pub fn poll_write(
        &self,
        cx: &mut Context<'_>,
        bytes: &[u8],
        last: bool,
    ) -> Poll<io::Result<usize>> {
        let flags = if last { MORE } else { SendFlags::empty() };
        self.poll_send(cx, |socket| Ok(send(socket, bytes, flags)?))
    }

    /// Runs `write` at once, since there is nearly always room, and again whenever there is more.
    pub(super) fn poll_send(
        &self,
        cx: &mut Context<'_>,
        mut write: impl FnMut(&TcpStream) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        loop {
            match write(&self.fd) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.await_next(Interest::WRITABLE);
                    ready!(self.fd.poll_write_ready(cx))?;
                }
                Err(error) => {
                    // A reset that follows the peer's own clean end is a broken pipe.
                    self.broken
                        .update(|was| was || error.kind() != ErrorKind::BrokenPipe);
                    return Poll::Ready(Err(error));
                }
                Ok(count) => {
                    if let Some(meter) = &self.meter {
                        meter.sent(count as u64);
                    }
                    return Poll::Ready(Ok(count));
                }
            }
        }
    }

    /// Forgets that the socket was ready. Events are gathered on this thread, so none is lost.
    fn await_next(&self, interest: Interest) {
        let _ = self
            .fd
            .try_io(interest, || Err::<(), _>(ErrorKind::WouldBlock.into()));
    }

    fn raw(&self) -> SockRef<'_> {
        SockRef::from(&self.fd)
    }

    pub fn shut_down(&self) -> io::Result<()> {
        self.raw().shutdown(Shutdown::Write)
    }

    /// Makes the coming close a reset, which the peer can't take for a clean end.
    pub fn reset_on_close(&self) {
        // This fails only if the connection is already dead.
        let _ = self.raw().set_linger(Some(Duration::ZERO));
    }
}

#[cfg(target_os = "linux")]
fn open(address: &SockAddr) -> io::Result<socket2::Socket> {
    socket2::Socket::new(address.domain(), Type::STREAM.nonblocking(), None)
}

#[cfg(not(target_os = "linux"))]
fn open(address: &SockAddr) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(address.domain(), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}
