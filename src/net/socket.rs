//! A non-blocking stream socket, TCP or Unix, that makes no system call it can do without.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem::{self, MaybeUninit};
use std::net::{Shutdown, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::task::{Context, Poll, ready};
use std::time::Duration;

// It calls the kernel directly, without the C library's work for thread cancellation.
use rustix::net::{RecvFlags, SendFlags, recv, send};
use socket2::{SockAddr, SockRef, Type};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::budget::{self, Descriptor, Level};
use super::buffer::BLOCK;
use super::watch::Watch;
use super::{Buffer, batch, listen};
use crate::telemetry::Meter;

/// A read takes at most this much, so that it fits one block even once framed and encrypted.
pub(super) const LARGEST_READ: usize = BLOCK - 4 * 1024;

/// Reads are this small when memory is to be spared, so what one brings is not left in a whole block.
pub(super) const SMALL_READ: usize = 16 * 1024;

/// The pauses before a Unix socket with a full backlog is tried again.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// The most that one read may take now. A transfer holds about one read, so that shrinks with the
/// memory that is left.
#[inline]
pub fn largest_read() -> usize {
    match budget::memory() {
        memory if !memory.reaches(Level::Half) => LARGEST_READ,
        memory if !memory.reaches(Level::Short) => SMALL_READ,
        _ => 4 * 1024,
    }
}

/// Holds a write back so that what follows at once, a close or more data, shares its packet.
#[cfg(target_os = "linux")]
const MORE: SendFlags = SendFlags::MORE;
#[cfg(not(target_os = "linux"))]
const MORE: SendFlags = SendFlags::empty();

pub struct Socket {
    pub(super) watch: Watch,
    meter: Option<Meter>,
    /// A write has taken the kernel's one report of a break. Reads would now show a clean end.
    broken: bool,
    /// The batch may hold bytes for it. The watch stays on meanwhile, which keeps the descriptor.
    batched: bool,
    /// The last write was large, or found no room, so the batch would not suit the next.
    in_bulk: bool,
    _descriptor: Descriptor,
}

impl Socket {
    /// Takes a non-blocking socket from a listener, and counts its bytes on `meter`.
    pub fn accepted(socket: std::net::TcpStream, meter: Meter) -> io::Result<Socket> {
        Ok(Socket::new(
            TcpStream::from_std(socket)?,
            Some(meter),
            Descriptor::count(),
        ))
    }

    fn new(fd: TcpStream, meter: Option<Meter>, descriptor: Descriptor) -> Socket {
        Socket {
            watch: Watch::On(fd),
            meter,
            broken: false,
            batched: false,
            in_bulk: false,
            _descriptor: descriptor,
        }
    }

    /// The caller sets the time limit.
    pub async fn connect(address: &SockAddr, keepalive: Option<Duration>) -> io::Result<Socket> {
        let (socket, descriptor) = (open(address)?, Descriptor::count());
        if !address.is_unix() {
            socket.set_tcp_nodelay(true)?;
            if let Some(time) = keepalive {
                socket.set_tcp_keepalive(&listen::keepalive(time))?;
            }
        }
        let mut pause = FIRST_PAUSE;
        while let Err(error) = socket.connect(address) {
            if error.raw_os_error() == Some(nix::libc::EINPROGRESS) {
                break;
            }
            // The backlog is full. TCP would send its SYN again; here no event says when to.
            if !(address.is_unix() && error.kind() == ErrorKind::WouldBlock) {
                return Err(error);
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        let fd = TcpStream::from_std(socket.into())?;
        let failed = fd.ready(Interest::WRITABLE).await?.is_write_closed();
        match failed.then(|| fd.take_error()).transpose()?.flatten() {
            Some(error) => Err(error),
            None => Ok(Socket::new(fd, None, descriptor)),
        }
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.with_raw(|raw| raw.local_addr()).ok()?.as_socket()
    }

    /// Whether the peer has neither sent nor closed. Makes no system call in the usual case.
    pub fn is_quiet(&self) -> bool {
        let peek = || self.with_raw(|raw| raw.peek(&mut [MaybeUninit::uninit()]));
        let peeked = self.watch.try_read(peek);
        peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// Whether the peer has answered with a reset since it closed its sending half.
    pub fn is_reset(&self) -> bool {
        !matches!(self.with_raw(|raw| raw.take_error()), Ok(None))
    }

    /// Spares the worker a wake-up for each packet until the next read has to wait. The task must
    /// then be polled again. False if events were paused already, or can't be yet.
    pub fn pause_events(&mut self, cx: &mut Context<'_>) -> bool {
        matches!(self.poll_batch(cx), Poll::Ready(Ok(()))) && self.watch.lift()
    }

    /// Adds up to `limit` bytes to `buffer`, which takes no memory until there is something for it.
    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut Buffer,
        mut limit: usize,
    ) -> Poll<io::Result<usize>> {
        let read = self.poll_receive(cx, |socket| {
            limit = limit.min(largest_read());
            // A short read has emptied the socket, which saves the read that would say so.
            buffer.fill(limit, |room| Ok(recv(socket, room, RecvFlags::empty())?.0))
        });
        if limit <= SMALL_READ || !matches!(read, Poll::Ready(Ok(1..))) {
            buffer.park();
        }
        read
    }

    /// Runs `receive` when there is something to take. It gives a count, and whether that was all.
    pub(super) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        mut receive: impl FnMut(BorrowedFd) -> io::Result<(usize, bool)>,
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.watch.poll_ready(cx, Interest::READABLE))?;
            match receive(self.watch.fd()?) {
                Ok((0, _)) if self.is_broken(cx) => {
                    return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
                }
                Ok((count, emptied)) => {
                    if count > 0 && emptied {
                        self.watch.await_next(Interest::READABLE)?;
                    }
                    if let Some(meter) = &self.meter {
                        meter.received(count as u64);
                    }
                    return Poll::Ready(Ok(count));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.watch.await_next(Interest::READABLE)?;
                }
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
    }

    #[cold]
    fn is_broken(&mut self, cx: &mut Context<'_>) -> bool {
        let _ = self.poll_batch(cx);
        self.broken
    }

    /// With `more`, the caller must next write again, shut the socket down or close it.
    #[inline]
    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[u8],
        more: bool,
    ) -> Poll<io::Result<usize>> {
        if !(more || self.in_bulk)
            && let Watch::On(socket) = &self.watch
            && batch::add(socket.as_fd(), bytes)
        {
            self.batched = true;
            return Poll::Ready(Ok(self.count_sent(bytes.len())));
        }
        let flags = if more { MORE } else { SendFlags::empty() };
        let count = ready!(self.poll_send(cx, |socket| Ok(send(socket, bytes, flags)?)))?;
        self.in_bulk = count < bytes.len() || count > batch::LARGEST_WRITE;
        Poll::Ready(Ok(count))
    }

    /// Runs `write` at once, since there is nearly always room, and again whenever there is more.
    pub(super) fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        mut write: impl FnMut(BorrowedFd) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        self.in_bulk = true;
        // Other sockets' writes must not wait for a long one.
        batch::send();
        ready!(self.poll_batch(cx))?;
        loop {
            match write(self.watch.fd()?) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.watch.await_next(Interest::WRITABLE)?;
                    ready!(self.watch.poll_ready(cx, Interest::WRITABLE))?;
                }
                Err(error) => return Poll::Ready(Err(self.note_failure(error))),
                Ok(count) => return Poll::Ready(Ok(self.count_sent(count))),
            }
        }
    }

    /// Ready once the kernel has all that was written.
    pub(super) fn poll_batch(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.batched {
            let sent = ready!(batch::poll_sent(cx, self.watch.fd()?));
            sent.map_err(|error| self.note_failure(error))?;
            self.batched = false;
        }
        Poll::Ready(Ok(()))
    }

    /// Whether a write that seemed to succeed has since failed with no byte sent.
    pub(super) fn last_write_was_refused(&self) -> bool {
        self.batched && self.watch.fd().is_ok_and(batch::was_refused)
    }

    #[inline]
    fn count_sent(&self, count: usize) -> usize {
        if let Some(meter) = &self.meter {
            meter.sent(count as u64);
        }
        count
    }

    fn note_failure(&mut self, of_write: io::Error) -> io::Error {
        // A reset that follows the peer's own clean end is a broken pipe.
        self.broken |= of_write.kind() != ErrorKind::BrokenPipe;
        of_write
    }

    fn with_raw<T>(&self, call: impl FnOnce(SockRef) -> io::Result<T>) -> io::Result<T> {
        call(SockRef::from(&self.watch.fd()?))
    }

    pub fn poll_shut_down(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_batch(cx))?;
        Poll::Ready(self.with_raw(|raw| raw.shutdown(Shutdown::Write)))
    }

    /// Makes the coming close a reset, which the peer can't take for a clean end.
    pub fn reset_on_close(&mut self) {
        self.leave_batch(true);
        // This fails only if the connection is already dead.
        let _ = self.with_raw(|raw| raw.set_linger(Some(Duration::ZERO)));
    }

    fn leave_batch(&mut self, reset: bool) {
        if mem::take(&mut self.batched)
            && let Ok(socket) = self.watch.fd()
        {
            batch::release(socket, reset);
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.leave_batch(false);
    }
}

#[cfg(target_os = "linux")]
pub(super) fn send_file(to: BorrowedFd, file: &File, mut part: Range<u64>) -> io::Result<usize> {
    let count = (part.end - part.start) as usize;
    Ok(rustix::fs::sendfile(
        to,
        file,
        Some(&mut part.start),
        count,
    )?)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn send_file(_: BorrowedFd, _: &File, _: Range<u64>) -> io::Result<usize> {
    Ok(0)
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
