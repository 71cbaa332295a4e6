//! A worker's small writes, made together once the tasks that were ready have run.
//!
//! The kernel's send path and the proxy's own code push each other out of the CPU's caches, so both
//! are cheaper in runs. No write waits for an event, or for a later byte.
//!
//! The batch acts as a part of each socket's send buffer: what it takes is delivered in order, even
//! after the socket is closed, and a failure shows at a later call.
//! Invariant: every descriptor in it is open, as a socket calls [`release`] before it closes.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use foldhash::HashMap;
use rustix::net::SendFlags;
use socket2::SockRef;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{oneshot, watch};
use tokio::task::coop::unconstrained;
use tokio::task::{JoinHandle, spawn_local};

use super::Buffer;
use super::budget::{self, Descriptor, Level};

/// A larger write would lose more by the copy than it gains.
pub(super) const LARGEST_WRITE: usize = 8 * 1024;
const MOST_BYTES: usize = 64 * 1024;
const MOST_WRITES: usize = 128;
/// While this many remainders are being sent, the batch takes no write.
const MOST_REMAINDERS: usize = 256;
/// How long a peer has to take a remainder once its socket is closed: the default `stall` timeout.
const LINGER: Duration = Duration::from_secs(60);

thread_local! {
    /// `None` on a thread that makes each write at once.
    static BATCH: RefCell<Option<Batch>> = const { RefCell::new(None) };
}

struct Batch {
    /// No socket is here twice, or here and in `remainders`.
    sockets: Vec<RawFd>,
    /// Where each one's write ends in `bytes`.
    ends: Vec<usize>,
    bytes: Vec<u8>,
    remainders: HashMap<RawFd, Remainder>,
    /// Each task that sends a remainder holds a receiver.
    sending: watch::Sender<()>,
    /// Of the task that sends the batch.
    waker: Waker,
}

/// What the kernel did not take of a write.
enum Remainder {
    Sending {
        task: JoinHandle<io::Result<()>>,
        /// Its end tells the task that the socket is closed.
        _open: oneshot::Sender<()>,
    },
    /// None of the write was sent.
    Refused(ErrorKind),
    /// Some of it may have been.
    Failed(ErrorKind),
}

#[inline]
fn with_batch<T>(work: impl FnOnce(&mut Batch) -> T) -> Option<T> {
    // It is already gone if the thread is exiting.
    let outcome = BATCH.try_with(|batch| batch.borrow_mut().as_mut().map(work));
    outcome.ok().flatten()
}

/// Has this thread gather its writes, until [`stop`].
pub fn start() {
    spawn_local(async {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        BATCH.set(Some(Batch {
            sockets: Vec::new(),
            ends: Vec::new(),
            bytes: Vec::new(),
            remainders: HashMap::default(),
            sending: watch::Sender::new(()),
            waker,
        }));
        poll_fn(|_| with_batch(Batch::send).map_or(Poll::Ready(()), |()| Poll::Pending)).await
    });
}

/// Call it before the thread's runtime ends.
pub fn stop() {
    send();
    BATCH.take();
}

/// Makes the writes now. Call it before work that takes long, so that they don't wait for it.
#[inline]
pub fn send() {
    with_batch(Batch::send);
}

/// Returns once the kernel has taken, or the peers have forfeited, all that was written.
pub async fn emptied() {
    send();
    if let Some(sending) = with_batch(|batch| batch.sending.clone()) {
        sending.closed().await;
    }
}

/// False if the caller has to make the write itself, once [`poll_sent`] is ready.
#[inline]
pub(super) fn add(socket: BorrowedFd, bytes: &[u8]) -> bool {
    bytes.len() <= LARGEST_WRITE
        && with_batch(|batch| batch.add(socket.as_raw_fd(), bytes)) == Some(true)
}

/// Ready once the kernel has all that was added for `socket`. An error recurs.
pub(super) fn poll_sent(cx: &mut Context<'_>, socket: BorrowedFd) -> Poll<io::Result<()>> {
    let socket = socket.as_raw_fd();
    let sent = with_batch(|batch| {
        batch.send();
        let Some(remainder) = batch.remainders.get_mut(&socket) else {
            return Poll::Ready(Ok(()));
        };
        let failure = match remainder {
            Remainder::Refused(kind) | Remainder::Failed(kind) => {
                return Poll::Ready(Err((*kind).into()));
            }
            // A task that is due to yield must still learn of a failure.
            Remainder::Sending { task, .. } => {
                match ready!(Pin::new(&mut unconstrained(task)).poll(cx)) {
                    Ok(Ok(())) => {
                        batch.remainders.remove(&socket);
                        return Poll::Ready(Ok(()));
                    }
                    Ok(Err(error)) => error.kind(),
                    Err(_) => ErrorKind::ConnectionAborted,
                }
            }
        };
        *remainder = Remainder::Failed(failure);
        Poll::Ready(Err(failure.into()))
    });
    sent.unwrap_or(Poll::Ready(Ok(())))
}

/// Whether the last write that was added for `socket` has failed with no byte sent.
pub(super) fn was_refused(socket: BorrowedFd) -> bool {
    let refused = with_batch(|batch| {
        batch.send();
        let remainder = batch.remainders.get(&socket.as_raw_fd());
        matches!(remainder, Some(Remainder::Refused(_)))
    });
    refused == Some(true)
}

/// Forgets a socket that is about to be closed. Unless that is a `reset`, its remainder is still sent.
pub(super) fn release(socket: BorrowedFd, reset: bool) {
    with_batch(|batch| {
        if batch.sockets.contains(&socket.as_raw_fd()) {
            batch.send();
        }
        if let Some(Remainder::Sending { task, .. }) = batch.remainders.remove(&socket.as_raw_fd())
            && reset
        {
            task.abort();
        }
    });
}

impl Batch {
    fn add(&mut self, socket: RawFd, bytes: &[u8]) -> bool {
        if self.sockets.len() == MOST_WRITES
            || self.bytes.len() + bytes.len() > MOST_BYTES
            || self.sockets.contains(&socket)
        {
            self.send();
        }
        if self.remainders.contains_key(&socket)
            || self.sending.receiver_count() >= MOST_REMAINDERS
            || budget::descriptors().reaches(Level::Short)
        {
            return false;
        }
        if self.sockets.is_empty() {
            self.waker.wake_by_ref();
        }
        self.bytes.extend_from_slice(bytes);
        self.sockets.push(socket);
        self.ends.push(self.bytes.len());
        true
    }

    #[expect(unsafe_code)]
    fn send(&mut self) {
        let mut start = 0;
        for (raw, end) in self.sockets.drain(..).zip(self.ends.drain(..)) {
            // SAFETY: it is open, by this file's invariant.
            let socket = unsafe { BorrowedFd::borrow_raw(raw) };
            let bytes = &self.bytes[std::mem::replace(&mut start, end)..end];
            let remainder = match rustix::net::send(socket, bytes, SendFlags::empty()) {
                Ok(count) if count == bytes.len() => continue,
                Ok(count) => Remainder::begin(socket, &bytes[count..], &self.sending),
                Err(rustix::io::Errno::AGAIN) => Remainder::begin(socket, bytes, &self.sending),
                Err(error) => Remainder::Refused(error.kind()),
            };
            self.remainders.insert(raw, remainder);
        }
        self.bytes.clear();
    }
}

impl Remainder {
    /// The task has a descriptor of its own, and so goes on whatever the socket's owner does.
    #[cold]
    fn begin(socket: BorrowedFd, bytes: &[u8], sending: &watch::Sender<()>) -> Remainder {
        // Until all is sent, a close is a reset, which can't pass for the end of the data.
        let _ = SockRef::from(&socket).set_linger(Some(Duration::ZERO));
        let own = (socket.try_clone_to_owned()).and_then(|it| TcpStream::from_std(it.into()));
        let Ok(mut own) = own else {
            // The end of its input wakes the owner.
            let _ = SockRef::from(&socket).shutdown(Shutdown::Read);
            return Remainder::Failed(ErrorKind::ConnectionAborted);
        };
        let mut rest = Buffer::default();
        rest.extend(bytes);
        rest.park();
        let ((_open, closed), held) = (
            oneshot::channel(),
            (sending.subscribe(), Descriptor::count()),
        );
        let task = spawn_local(async move {
            let _held = held;
            let lingering = async {
                closed.await.ok();
                tokio::time::sleep(LINGER).await
            };
            tokio::select! {
                sent = own.write_all(rest.bytes()) => sent?,
                () = lingering => return Err(ErrorKind::TimedOut.into()),
            }
            SockRef::from(&own).set_linger(None)
        });
        Remainder::Sending { task, _open }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use tokio::io::AsyncReadExt;
    use tokio::runtime::LocalRuntime;

    use super::*;
    use crate::net::Socket;

    /// A socket and its peer. The socket has taken the given count of zeros, and can take no more.
    async fn full_socket() -> (Socket, tokio::net::UnixStream, usize) {
        start();
        tokio::task::yield_now().await;
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let listener = tokio::net::UnixListener::bind(&path).unwrap();
        let address = socket2::SockAddr::unix(path).unwrap();
        let socket = Socket::connect(&address, None).await.unwrap();
        let mut same =
            std::fs::File::from(socket.watch.fd().unwrap().try_clone_to_owned().unwrap());
        let zeros = std::iter::from_fn(|| same.write(&[0; 1024]).ok()).sum();
        (socket, listener.accept().await.unwrap().0, zeros)
    }

    async fn write(socket: &mut Socket, bytes: &[u8]) -> io::Result<usize> {
        poll_fn(|cx| socket.poll_write(cx, bytes, false)).await
    }

    async fn text_after(mut peer: tokio::net::UnixStream, zeros: usize) -> String {
        let mut all = String::new();
        peer.read_to_string(&mut all).await.unwrap();
        all.split_off(zeros)
    }

    #[test]
    fn a_write_to_a_full_socket_is_delivered_after_its_close() {
        LocalRuntime::new().unwrap().block_on(async {
            let (mut socket, peer, zeros) = full_socket().await;
            assert_eq!(write(&mut socket, b"last").await.unwrap(), 4);
            drop(socket);
            assert!(futures_util::FutureExt::now_or_never(emptied()).is_none());
            assert_eq!(text_after(peer, zeros).await, "last");
            emptied().await;
        });
    }

    #[test]
    fn later_writes_and_the_shutdown_wait_behind_a_remainder() {
        LocalRuntime::new().unwrap().block_on(async {
            let (mut socket, peer, zeros) = full_socket().await;
            assert_eq!(write(&mut socket, b"one ").await.unwrap(), 4);
            let idle = &mut Context::from_waker(Waker::noop());
            assert!(socket.poll_write(idle, b"two", false).is_pending());
            assert!(socket.poll_shut_down(idle).is_pending());
            let writing = async {
                assert_eq!(write(&mut socket, b"two").await.unwrap(), 3);
                poll_fn(|cx| socket.poll_shut_down(cx)).await.unwrap();
            };
            assert_eq!(tokio::join!(text_after(peer, zeros), writing).0, "one two");
        });
    }

    #[test]
    fn a_failed_write_fails_every_later_one() {
        LocalRuntime::new().unwrap().block_on(async {
            let (mut socket, peer, _) = full_socket().await;
            drop(peer);
            assert_eq!(write(&mut socket, b"lost").await.unwrap(), 4);
            assert!(socket.last_write_was_refused());
            assert!(write(&mut socket, b"next").await.is_err());
            assert!(write(&mut socket, b"next").await.is_err());
        });
    }
}
