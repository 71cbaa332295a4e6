//! UDP sockets that move datagrams in batches.
//!
//! Sending never waits. What a socket has no room for is dropped, as a router would drop it, so
//! nothing queues in the proxy and no socket is watched for writing.

#[cfg_attr(not(target_os = "linux"), path = "one_by_one.rs")]
mod calls;
mod packet_info;

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::ops::Range;

use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::{AsyncFd, AsyncFdReadyGuard};

use calls::Calls;

/// Datagrams to a system call.
const BATCH: usize = 32;
/// Above the largest payload, so none is ever cut short.
const SLOT: usize = 1 << 16;
/// Rides out a burst from many clients. The kernel caps it at `net.core.rmem_max`.
const LISTENER_BUFFER: usize = 4 << 20;

/// A client, and which of the host's addresses it talks to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Path {
    pub client: SocketAddr,
    pub local: IpAddr,
}

/// Datagrams that have been received and not yet sent on. Only the pages they touch take memory.
pub struct Batch {
    slots: Box<[u8]>,
    /// The path and length of each slot in use.
    held: Vec<(Path, usize)>,
    /// Shared by every [`Link`], which is then no more than its socket.
    link_calls: Calls,
}

impl Default for Batch {
    fn default() -> Batch {
        Batch {
            slots: vec![0; BATCH * SLOT].into(),
            held: Vec::with_capacity(BATCH),
            link_calls: Calls::new(None),
        }
    }
}

impl Batch {
    pub fn is_full(&self) -> bool {
        self.held.len() == BATCH
    }

    pub fn clear(&mut self) {
        self.held.clear();
    }

    pub fn all(&self) -> Range<usize> {
        0..self.held.len()
    }

    /// The path of the datagram at `start`, and the range of those in a row that share it.
    pub fn run_at(&self, start: usize) -> Option<(Path, Range<usize>)> {
        let run = self.held.get(start..)?.chunk_by(|a, b| a.0 == b.0).next()?;
        Some((run[0].0, start..start + run.len()))
    }

    pub fn payloads(&self, range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        datagrams(&self.slots, &self.held, range).map(|(_, payload)| payload)
    }

    /// The total length of the payloads in `range`.
    pub fn bytes(&self, range: Range<usize>) -> usize {
        self.payloads(range).map(<[u8]>::len).sum()
    }
}

fn datagrams<'a>(
    slots: &'a [u8],
    held: &'a [(Path, usize)],
    range: Range<usize>,
) -> impl Iterator<Item = (Path, &'a [u8])> + Clone {
    range.map(|at| (held[at].0, &slots[at * SLOT..][..held[at].1]))
}

/// Proof that a socket had something to read.
pub struct Readable<'a>(AsyncFdReadyGuard<'a, UdpSocket>);

impl Readable<'_> {
    /// Adds to `batch`, which must have room. `path_of` is given each sender and local address.
    fn receive(
        mut self,
        calls: &mut Calls,
        slots: &mut [u8],
        held: &mut Vec<(Path, usize)>,
        path_of: impl Fn(Option<SocketAddr>, Option<IpAddr>) -> Path,
    ) -> io::Result<()> {
        let free = slots[held.len() * SLOT..].chunks_exact_mut(SLOT);
        let received = calls.receive(self.0.get_inner(), free, |length, sender, local| {
            held.push((path_of(sender, local), length));
        });
        match received {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            // Room left over means that the queue ran dry, which saves asking again.
            _ if held.len() < BATCH => self.0.clear_ready(),
            _ => {}
        }
        Ok(())
    }
}

/// tokio's own `UdpSocket` is also watched for writing, and so wakes after every send.
#[expect(unsafe_code)]
fn register(socket: UdpSocket) -> io::Result<AsyncFd<UdpSocket>> {
    // SAFETY: the `AsyncFd` owns the socket, which nothing here replaces or closes.
    Ok(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?)
}

/// Wakes for errors too: that is how a closed port shows.
async fn readable(socket: &AsyncFd<UdpSocket>) -> io::Result<Readable<'_>> {
    let interest = Interest::READABLE | Interest::ERROR;
    socket.ready(interest).await.map(Readable)
}

/// A frontend's socket. It answers from the address that each client sent to.
pub struct Listener {
    socket: AsyncFd<UdpSocket>,
    address: SocketAddr,
    calls: RefCell<Calls>,
}

impl Listener {
    pub fn new(socket: UdpSocket) -> io::Result<Listener> {
        socket.set_nonblocking(true)?;
        SockRef::from(&socket).set_recv_buffer_size(LISTENER_BUFFER)?;
        let address = socket.local_addr()?;
        let wildcard = Some(address.ip()).filter(IpAddr::is_unspecified);
        if let Some(wildcard) = wildcard {
            packet_info::enable(&socket, wildcard)?;
        }
        Ok(Listener {
            socket: register(socket)?,
            address,
            calls: Calls::new(wildcard).into(),
        })
    }

    pub async fn readable(&self) -> io::Result<Readable<'_>> {
        readable(&self.socket).await
    }

    /// Adds what clients have sent to `batch`.
    pub fn receive(&self, ready: Readable<'_>, batch: &mut Batch) -> io::Result<()> {
        let path_of = |client: Option<_>, local: Option<_>| Path {
            client: client.unwrap_or(self.address),
            local: local.unwrap_or(self.address.ip()),
        };
        let calls = &mut self.calls.borrow_mut();
        ready.receive(calls, &mut batch.slots, &mut batch.held, path_of)
    }

    /// Sends each datagram back along its path, and empties `batch`.
    pub fn flush(&self, batch: &mut Batch) {
        let mut next = 0;
        while let Some(&(Path { local, .. }, _)) = batch.held.get(next) {
            // One call has one source address.
            let run = datagrams(&batch.slots, &batch.held, next..batch.held.len())
                .take_while(|(path, _)| path.local == local)
                .map(|(path, payload)| (Some(path.client), payload));
            let source = self.address.ip().is_unspecified().then_some(local);
            let sent = self.calls.borrow_mut().send(&self.socket, source, run);
            // One client's trouble is no reason to drop the replies to the others.
            next += sent.unwrap_or(1);
        }
        batch.clear();
    }
}

/// A socket that is connected to a backend, so the kernel admits nobody else's datagrams.
pub struct Link {
    socket: AsyncFd<UdpSocket>,
    _descriptor: super::budget::Descriptor,
}

impl Link {
    pub fn connect(backend: SocketAddr) -> io::Result<Link> {
        let domain = Domain::for_address(backend);
        #[cfg(target_os = "linux")]
        let socket = Socket::new(domain, Type::DGRAM.nonblocking(), None)?;
        #[cfg(not(target_os = "linux"))]
        let socket = Socket::new(domain, Type::DGRAM, None)?;
        #[cfg(not(target_os = "linux"))]
        socket.set_nonblocking(true)?;
        socket.connect(&backend.into())?;
        Ok(Link {
            socket: register(socket.into())?,
            _descriptor: super::budget::Descriptor::count(),
        })
    }

    pub async fn readable(&self) -> io::Result<Readable<'_>> {
        readable(&self.socket).await
    }

    /// Adds the backend's replies to `batch`, bound for `path`, and says where they are.
    pub fn receive(ready: Readable<'_>, path: Path, batch: &mut Batch) -> io::Result<Range<usize>> {
        let (start, calls) = (batch.held.len(), &mut batch.link_calls);
        match ready.receive(calls, &mut batch.slots, &mut batch.held, |_, _| path) {
            Err(error) if !is_about_one_datagram(&error) => Err(error),
            _ => Ok(start..batch.held.len()),
        }
    }

    /// Fails only if the backend cannot be reached.
    pub fn send(&self, payload: &[u8]) -> io::Result<()> {
        or_dropped(self.socket.get_ref().send(payload)).map(drop)
    }

    /// As [`Link::send`], for the datagrams of `batch` in `range`.
    pub fn send_run(&self, batch: &mut Batch, mut range: Range<usize>) -> io::Result<()> {
        while range.len() > 1 {
            let run = datagrams(&batch.slots, &batch.held, range.clone());
            let run = run.map(|(_, payload)| (None, payload));
            range.start += or_dropped(batch.link_calls.send(&self.socket, None, run))?;
        }
        batch.payloads(range).try_for_each(|last| self.send(last))
    }
}

/// Its size, for the socket or for some router on the way, or a full queue.
fn is_about_one_datagram(error: &io::Error) -> bool {
    use nix::libc::{EAGAIN, EMSGSIZE, ENOBUFS};
    matches!(error.raw_os_error(), Some(EAGAIN | EMSGSIZE | ENOBUFS))
}

fn or_dropped(sent: io::Result<usize>) -> io::Result<usize> {
    match sent {
        Err(error) if is_about_one_datagram(&error) => Ok(1),
        sent => sent,
    }
}
