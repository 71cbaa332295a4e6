//! A connection as two queues of plaintext, over a socket and perhaps TLS.

use std::fs::File;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::mem;
use std::net::SocketAddr;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use rustls::CommonState;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::records::{Records, Then, TlsSession};
use super::socket::{LARGEST_READ, SMALL_READ, largest_read, send_file};
use super::watch::Watch;
use super::{Buffer, Socket, batch};

/// Less is better copied, to share a record with what is around it.
const LEAST_ENCRYPTED_AT_ONCE: usize = 32 * 1024;

pub struct Stream {
    pub(super) socket: Socket,
    tls: Option<Box<Records>>,
    pub input: Buffer,
    pub output: Buffer,
    sending: Sending,
    read_limit: u16,
    /// Since [`Stream::forget_writes`]. It saturates.
    writes: u8,
    batches: bool,
    unfinished: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Sending {
    Open,
    /// Nothing follows what is queued.
    Ending,
    /// That, and `close_notify` is queued behind it.
    Sealed,
    ShutDown,
}

impl Stream {
    pub fn new(socket: Socket) -> Stream {
        Stream {
            socket,
            tls: None,
            input: Buffer::default(),
            output: Buffer::default(),
            sending: Sending::Open,
            read_limit: u16::MAX,
            writes: 0,
            batches: true,
            unfinished: false,
        }
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.socket.local_address()
    }

    /// The socket, if its next bytes are the stream's next bytes.
    pub fn plain_socket(&mut self) -> Option<&mut Socket> {
        (self.tls.is_none() && self.input.is_empty()).then_some(&mut self.socket)
    }

    /// Whether the socket has taken a byte since [`Stream::forget_writes`].
    pub fn has_written(&self) -> bool {
        self.writes > 1 || (self.writes == 1 && !self.socket.last_write_was_refused())
    }

    pub fn forget_writes(&mut self) {
        self.writes = 0;
    }

    /// Has later flushes wait until the kernel has every byte. Call it once a close is in sight.
    pub fn stop_batching(&mut self) {
        self.batches = false;
    }

    /// Whether the peer would take a close for the end of the data. A drop then resets instead.
    pub fn is_unfinished(&self) -> bool {
        self.unfinished
    }

    pub fn set_unfinished(&mut self, unfinished: bool) {
        self.unfinished = unfinished;
    }

    /// Has each later read take `bytes` at most.
    #[inline]
    pub fn limit_reads(&mut self, bytes: usize) {
        self.read_limit = bytes.try_into().unwrap_or(u16::MAX);
    }

    /// As [`Socket::is_reset`].
    pub fn is_reset(&self) -> bool {
        self.socket.is_reset()
    }

    pub fn tls(&self) -> Option<&CommonState> {
        self.tls.as_deref().map(Records::state)
    }

    /// Switches to TLS. What is in `input` is the start of the handshake, and `output` goes before it.
    pub async fn handshake(&mut self, session: TlsSession) -> io::Result<()> {
        let mut records = Records::new(session, mem::take(&mut self.input));
        records.outgoing = mem::take(&mut self.output);
        self.tls = Some(Box::new(records));
        self.decrypt()?;
        // The last flight stays queued, to share a packet with the first plaintext.
        while self.tls().is_some_and(CommonState::is_handshaking) {
            if poll_fn(|cx| self.poll_records(cx)).await? == 0 {
                return Err(io::Error::new(
                    ErrorKind::UnexpectedEof,
                    "closed during the TLS handshake",
                ));
            }
        }
        Ok(())
    }

    /// Adds to `input`, and gives the count: 0 at the end of the stream.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let limit = self.read_limit.into();
        if self.tls.is_none() {
            return self.socket.poll_read(cx, &mut self.input, limit);
        }
        let before = self.input.len();
        self.input.park();
        while self.input.len() == before && ready!(self.poll_records(cx))? > 0 {}
        if limit.min(largest_read()) <= SMALL_READ {
            self.input.park();
        }
        Poll::Ready(Ok(self.input.len() - before))
    }

    /// Reads what a waiting peer sends, up to a limit, so as to learn if it closes. Ready if it has.
    pub fn poll_read_ahead(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.input.is_empty() || self.input.len() < largest_read() {
            if ready!(self.poll_fill(cx))? == 0 {
                return Poll::Ready(Ok(()));
            }
        }
        match self.socket.watch.has_seen_close() {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }

    /// Whether the peer sends faster than its bytes can be passed on.
    pub fn is_held_up(&self) -> bool {
        matches!(self.socket.watch, Watch::Off(_))
    }

    /// Whether the peer has neither sent nor closed.
    pub fn is_quiet(&self) -> bool {
        let has_input = |tls: &Records| tls.peer_closed || !tls.incoming.is_empty();
        self.input.is_empty()
            && !self.tls.as_deref().is_some_and(has_input)
            && self.socket.is_quiet()
    }

    /// Reads and decrypts, and gives the count of bytes read from the socket.
    fn poll_records(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let limit = self.read_limit.into();
        let Some(tls) = self.tls.as_deref_mut().filter(|tls| !tls.peer_closed) else {
            return Poll::Ready(Ok(0));
        };
        let Poll::Ready(count) = self.socket.poll_read(cx, &mut tls.incoming, limit)? else {
            // The peer may be waiting for a handshake message before it says more.
            // If that fails, what it has already said is still to be read.
            let _ = self.poll_send(cx, false);
            return Poll::Pending;
        };
        // Many peers omit `close_notify`, so only an end within a record counts as a break.
        if count == 0 && !tls.incoming.is_empty() {
            return Poll::Ready(Err(ErrorKind::UnexpectedEof.into()));
        }
        Poll::Ready(self.decrypt().map(|()| count))
    }

    fn decrypt(&mut self) -> io::Result<()> {
        let Some(tls) = &mut self.tls else {
            return Ok(());
        };
        if tls.state().is_handshaking() {
            batch::send();
        }
        let result = tls.advance(&mut self.input, Then::Nothing);
        if result.is_err() {
            // The alert is a courtesy, sent only if it goes at once.
            let _ = self.poll_send(&mut Context::from_waker(Waker::noop()), false);
        }
        result
    }

    /// Queues `data` behind `output`. A large piece is encrypted at once, which saves a copy.
    #[inline]
    pub fn queue(&mut self, data: &[u8]) {
        // A failure recurs at the flush.
        if data.len() < LEAST_ENCRYPTED_AT_ONCE || !matches!(self.encrypt(data), Ok(true)) {
            self.output.extend(data);
        }
    }

    /// Encrypts `output`, and then `more`. False if the stream has no TLS.
    fn encrypt(&mut self, more: &[u8]) -> io::Result<bool> {
        let Some(tls) = &mut self.tls else {
            return Ok(false);
        };
        if !self.output.is_empty() {
            tls.advance(&mut self.input, Then::Encrypt(self.output.bytes()))?;
            self.output.clear();
        }
        if !more.is_empty() {
            tls.advance(&mut self.input, Then::Encrypt(more))?;
        }
        Ok(true)
    }

    /// Bytes queued and not yet taken by the socket.
    pub fn backlog(&self) -> usize {
        self.output.len() + self.tls.as_ref().map_or(0, |tls| tls.outgoing.len())
    }

    /// Says that nothing follows `output`. Once it is flushed, shut the stream down or drop it.
    pub fn end(&mut self) {
        if self.sending == Sending::Open {
            self.sending = Sending::Ending;
        }
    }

    pub fn is_ending(&self) -> bool {
        self.sending != Sending::Open
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.tls.is_some() {
            self.encrypt(&[])?;
        }
        if let (Some(tls), Sending::Ending) = (&mut self.tls, self.sending) {
            self.sending = Sending::Sealed;
            tls.advance(&mut self.input, Then::CloseNotify)?;
        }
        self.poll_send(cx, self.is_ending())
    }

    /// With `more`, the last bytes wait to share a packet with what the caller sends next.
    pub(super) fn poll_send(&mut self, cx: &mut Context<'_>, more: bool) -> Poll<io::Result<()>> {
        let queue = self
            .tls
            .as_mut()
            .map_or(&mut self.output, |tls| &mut tls.outgoing);
        while !queue.is_empty() {
            let Poll::Ready(count) = self.socket.poll_write(cx, queue.bytes(), more)? else {
                queue.park();
                return Poll::Pending;
            };
            queue.consume(count);
            self.writes = self.writes.saturating_add(1);
        }
        match self.batches {
            true => Poll::Ready(Ok(())),
            false => self.socket.poll_batch(cx),
        }
    }

    /// Sends what is queued, and then some of `part` with no copy. Only for a stream without TLS.
    pub fn poll_send_file(
        &mut self,
        cx: &mut Context<'_>,
        file: &File,
        part: Range<u64>,
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_send(cx, true))?;
        (self.socket).poll_send(cx, |socket| send_file(socket, file, part.clone()))
    }

    /// Flushes, then closes the sending half.
    pub fn poll_shut_down(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.end();
        ready!(self.poll_flush(cx))?;
        if self.sending != Sending::ShutDown {
            let shut_down = ready!(self.socket.poll_shut_down(cx));
            self.sending = Sending::ShutDown;
            shut_down?;
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.unfinished {
            self.socket.reset_on_close();
        } else if self.tls.is_some() && !self.is_ending() && self.backlog() == 0 {
            // `close_notify` goes if it can without a wait.
            self.end();
            let _ = self.poll_flush(&mut Context::from_waker(Waker::noop()));
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.input.is_empty() {
            ready!(self.poll_fill(cx))?;
        }
        let count = self.input.len().min(into.remaining());
        into.put_slice(&self.input.bytes()[..count]);
        self.input.consume(count);
        Poll::Ready(Ok(()))
    }
}

/// Writes gather until a flush, so that many HTTP/2 frames share one record and one system call.
impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let stream = self.get_mut();
        if stream.backlog() >= LARGEST_READ {
            ready!(stream.poll_flush(cx))?;
        }
        let count = bytes.len().min(LARGEST_READ - stream.backlog());
        stream.output.extend(&bytes[..count]);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_shut_down(cx)
    }
}
