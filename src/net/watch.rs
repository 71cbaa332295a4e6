//! A socket's descriptor, and the runtime's watch on it.
//!
//! A watched socket wakes its worker for every packet, wanted or not. So the watch is lifted while a
//! fast sender is held up by a slow reader, and is set again before any wait.

use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::task::coop;

/// Readiness is the same for a Unix socket, so these types serve for one too.
pub(super) enum Watch {
    On(TcpStream),
    /// The socket counts as ready until a call says otherwise.
    Off(std::net::TcpStream),
    /// Setting the watch failed, which closes the socket.
    Lost,
}

impl Watch {
    #[inline]
    pub fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        match self {
            Watch::On(socket) => Ok(socket.as_fd()),
            Watch::Off(socket) => Ok(socket.as_fd()),
            Watch::Lost => Err(ErrorKind::NotConnected.into()),
        }
    }

    /// Forgets who is waiting, so the task must be polled again. False if it was off already.
    pub fn lift(&mut self) -> bool {
        let was_on = matches!(self, Watch::On(_));
        *self = match mem::replace(self, Watch::Lost) {
            Watch::On(socket) => socket.into_std().map_or(Watch::Lost, Watch::Off),
            other => other,
        };
        was_on
    }

    #[inline]
    pub fn poll_ready(&self, cx: &mut Context<'_>, interest: Interest) -> Poll<io::Result<()>> {
        match self {
            Watch::On(socket) if interest.is_readable() => socket.poll_read_ready(cx),
            Watch::On(socket) => socket.poll_write_ready(cx),
            // Like any ready socket, it lets the worker's other tasks have their turn.
            _ => {
                ready!(coop::poll_proceed(cx)).made_progress();
                Poll::Ready(Ok(()))
            }
        }
    }

    /// Forgets that the socket was ready. Events are gathered on this thread, so none is lost.
    #[inline]
    pub fn await_next(&mut self, interest: Interest) -> io::Result<()> {
        if let Watch::On(socket) = self {
            let _ = socket.try_io(interest, || Err::<(), _>(ErrorKind::WouldBlock.into()));
        } else if let Watch::Off(socket) = mem::replace(self, Watch::Lost) {
            *self = Watch::On(TcpStream::from_std(socket)?);
        }
        Ok(())
    }

    /// Runs `read`, unless there is known to be nothing to read.
    #[inline]
    pub fn try_read<T>(&self, read: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        match self {
            Watch::On(socket) => socket.try_io(Interest::READABLE, read),
            _ => read(),
        }
    }

    /// Whether the peer's close is known to have arrived, perhaps behind bytes that are unread.
    pub fn has_seen_close(&self) -> bool {
        let Watch::On(socket) = self else {
            return false;
        };
        let ready = socket.ready(Interest::READABLE).now_or_never();
        matches!(ready, Some(Ok(ready)) if ready.is_read_closed())
    }
}
