//! Kernel pipes, which move bytes between sockets without copying them (Linux's `splice`).

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::{Context, Poll, ready};

use super::budget::{self, Charge, Descriptor, Level};
use super::{Socket, Stream};

const CAPACITY: usize = 1024 * 1024;
/// Slow readers hold their pipes. Past this many in a thread, bytes are copied instead.
const MOST_IN_USE: usize = 32;

thread_local! {
    static SPARE: RefCell<Vec<Ends>> = const { RefCell::new(Vec::new()) };
    static IN_USE: Cell<usize> = const { Cell::new(0) };
}

struct Ends {
    read: OwnedFd,
    write: OwnedFd,
    _descriptors: [Descriptor; 2],
}

/// Goes back to the spares only when empty: no stream ever sees another's bytes.
pub struct Pipe {
    ends: Option<Ends>,
    len: u32,
    _charge: Charge,
}

impl Pipe {
    /// `None` if bytes have to be copied instead.
    pub fn take() -> Option<Pipe> {
        let memory = budget::memory();
        if IN_USE.get() >= MOST_IN_USE
            || memory.used + CAPACITY > memory.mark(Level::Half)
            || budget::descriptors().reaches(Level::Short)
        {
            return None;
        }
        let ends = SPARE
            .with_borrow_mut(Vec::pop)
            .or_else(|| system::open().ok())?;
        IN_USE.set(IN_USE.get() + 1);
        Some(Pipe {
            ends: Some(ends),
            len: 0,
            _charge: Charge::new(CAPACITY),
        })
    }

    pub fn backlog(&self) -> usize {
        self.len as usize
    }

    /// Takes up to `limit` bytes into the empty pipe, and gives the count: 0 at the end of the stream.
    pub fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut Socket,
        limit: u64,
    ) -> Poll<io::Result<usize>> {
        if let Some(ends) = &self.ends {
            let limit = limit.min(CAPACITY as u64) as usize;
            // A pipe can run out of slots before bytes, so a short count says nothing of the socket.
            let receive =
                |socket: BorrowedFd| Ok((system::splice(&socket, &ends.write, limit)?, false));
            self.len = ready!(from.poll_receive(cx, receive))? as u32;
        }
        Poll::Ready(Ok(self.backlog()))
    }

    /// Sends what `to` has queued, and then what the pipe holds.
    pub fn poll_drain(&mut self, cx: &mut Context<'_>, to: &mut Stream) -> Poll<io::Result<()>> {
        ready!(to.poll_send(cx, true))?;
        while let (Some(ends), len @ 1..) = (&self.ends, self.backlog()) {
            let send = |socket: BorrowedFd| system::splice(&ends.read, &socket, len);
            self.len -= ready!(to.socket.poll_send(cx, send))? as u32;
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        IN_USE.set(IN_USE.get() - 1);
        if self.len == 0 {
            // The spares are already gone if the thread is exiting.
            let _ = SPARE.try_with(|spare| spare.borrow_mut().extend(self.ends.take()));
        }
    }
}

/// Closes this thread's unused pipes.
pub fn close_spare_pipes() {
    SPARE.with_borrow_mut(Vec::clear);
}

#[cfg(target_os = "linux")]
mod system {
    use std::os::fd::AsFd;

    use nix::fcntl::{self, FcntlArg, OFlag, SpliceFFlags};

    use super::{CAPACITY, Descriptor, Ends, io};

    /// Fails past the user's allowance of pipe memory, where a small pipe would lose to a copy.
    pub fn open() -> io::Result<Ends> {
        let (read, write) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        fcntl::fcntl(&write, FcntlArg::F_SETPIPE_SZ(CAPACITY as i32))?;
        Ok(Ends {
            read,
            write,
            _descriptors: [(); 2].map(|()| Descriptor::count()),
        })
    }

    pub fn splice(from: &impl AsFd, to: &impl AsFd, len: usize) -> io::Result<usize> {
        let flags = SpliceFFlags::SPLICE_F_MOVE | SpliceFFlags::SPLICE_F_NONBLOCK;
        Ok(fcntl::splice(from, None, to, None, len, flags)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{Ends, io};

    pub fn open() -> io::Result<Ends> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn splice<From, To>(_: &From, _: &To, _: usize) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
