//! Moves one direction of a body, a tunnel or a TCP session from a source to a sink.
//!
//! Invariants: at most one piece is read while the sink is behind, which is the backpressure;
//! and the sink is flushed before any wait for the source, so no byte waits for a later one.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};

use crate::message::Fields;
use crate::net::{Pipe, Socket, Stream, largest_read};

/// A sink this far behind is flushed before the source is read again.
const BACKLOG: usize = 32 * 1024;
/// However little room a sink has left, a read may take this much.
const SMALLEST_PIECE: usize = 4 * 1024;
/// From this size on, a piece is cheaper to splice than to copy.
const BULK: usize = 32 * 1024;
/// Splicing goes on until a piece is smaller than this, as a large body has its lulls.
const TRICKLE: usize = 4 * 1024;

/// What went wrong at one end. The caller knows whose end it is, and makes a `Failure` of it.
#[derive(Debug, thiserror::Error)]
pub enum TransportError {
    #[error("closed the connection")]
    Closed,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{0}")]
    Malformed(&'static str),
    #[error("{0}")]
    HeadTooLarge(&'static str),
    #[error("the body is larger than max_body")]
    BodyTooLarge,
    #[error("max_memory is used up")]
    OutOfMemory,
    /// The proxy's own doing, such as a file that it cannot read.
    #[error(transparent)]
    Local(io::Error),
    /// The peer promises that it did not act on the request.
    #[error("refused the stream")]
    Refused,
    #[error("reset the stream with HTTP/2 error code {}: {}", u32::from(*.0), .0.description())]
    Reset(h2::Reason),
}

pub enum Piece<'a> {
    Data(&'a [u8]),
    /// The end, with any trailers.
    End(Option<Fields>),
}

pub trait Source {
    /// Data must be consumed, whole, before the next call.
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>>;

    /// Takes data off the front: the last piece, or bytes taken from [`Source::raw`] or
    /// [`Source::file`].
    fn consume(&mut self, count: usize);

    /// Has later pieces, and the reads behind them, take about `bytes` at most.
    fn limit_reads(&mut self, _bytes: usize) {}

    /// The socket, and how many of its next bytes are data that may be taken unseen.
    fn raw(&mut self) -> Option<(&mut Socket, u64)> {
        None
    }

    /// The file and the part of it that are the next data, if that can be read with no wait.
    fn file(&self) -> Option<(&File, Range<u64>)> {
        None
    }
}

pub trait Sink {
    /// Queues data.
    fn write(&mut self, data: &[u8]);

    /// Queues the end.
    fn finish(&mut self, trailers: Option<&Fields>);

    /// Bytes queued and not yet sent.
    fn backlog(&self) -> usize;

    /// How much may be queued for now. It shrinks as memory, or a shared connection, fills up.
    fn capacity(&self) -> usize {
        largest_read()
    }

    /// Ready once it can take more, which for an end means that it is as good as sent.
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>>;

    /// The stream, if data goes to its socket unchanged.
    fn raw(&mut self) -> Option<&mut Stream> {
        None
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum End {
    #[default]
    Source,
    Sink,
}

#[derive(Default)]
pub struct Pump {
    moved: u64,
    at: End,
    progressed: bool,
    ended: bool,
    bulk: bool,
    pipe: Option<Pipe>,
}

impl Pump {
    /// One that has only to flush its sink, which has been given its end.
    pub fn ended() -> Pump {
        Pump {
            ended: true,
            ..Pump::default()
        }
    }

    /// Bytes of data taken from the source.
    pub fn moved(&self) -> u64 {
        self.moved
    }

    /// The end that the last poll waited for, or that failed.
    pub fn at(&self) -> End {
        self.at
    }

    /// Whether a byte has left the source or the sink since this was last asked.
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.progressed)
    }

    /// Ready once the sink has sent everything, the end included.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut impl Source,
        sink: &mut impl Sink,
    ) -> Poll<Result<(), TransportError>> {
        let before = self.moved;
        let polled = self.relay(cx, source, sink);
        let held_up = self.bulk && polled.is_pending() && self.at == End::Sink;
        if held_up
            && self.moved > before
            && let Some((socket, 1..)) = source.raw()
            && socket.pause_events(cx)
        {
            cx.waker().wake_by_ref();
        }
        polled
    }

    fn relay(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut impl Source,
        sink: &mut impl Sink,
    ) -> Poll<Result<(), TransportError>> {
        loop {
            if self.ended {
                return self.poll_flush(cx, sink);
            }
            if self.pipe.is_some() {
                ready!(self.poll_flush(cx, sink))?;
            }
            if self.bulk && ready!(self.poll_splice(cx, source, sink))? {
                continue;
            }
            if ready!(self.poll_send_file(cx, source, sink))? {
                continue;
            }
            let capacity = sink.capacity();
            if sink.backlog() >= capacity.min(BACKLOG) {
                ready!(self.poll_flush(cx, sink))?;
            }
            source.limit_reads(capacity.saturating_sub(sink.backlog()).max(SMALLEST_PIECE));
            match source.poll_piece(cx) {
                Poll::Ready(Ok(Piece::Data(data))) => {
                    let count = data.len();
                    sink.write(data);
                    self.bulk = count >= BULK;
                    self.took(count, source);
                }
                Poll::Ready(Ok(Piece::End(trailers))) => {
                    sink.finish(trailers.as_ref());
                    (self.ended, self.progressed) = (true, true);
                }
                Poll::Ready(Err(error)) => {
                    self.at = End::Source;
                    return Poll::Ready(Err(error));
                }
                Poll::Pending => return self.await_source(cx, sink),
            }
        }
    }

    fn await_source<T>(
        &mut self,
        cx: &mut Context<'_>,
        sink: &mut impl Sink,
    ) -> Poll<Result<T, TransportError>> {
        ready!(self.poll_flush(cx, sink))?;
        self.at = End::Source;
        Poll::Pending
    }

    fn took(&mut self, count: usize, source: &mut impl Source) {
        source.consume(count);
        self.moved += count as u64;
        self.progressed = true;
    }

    /// Takes the next piece into a pipe. False if it has to be copied instead.
    fn poll_splice(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut impl Source,
        sink: &mut impl Sink,
    ) -> Poll<Result<bool, TransportError>> {
        let raw = source
            .raw()
            .filter(|&(_, limit)| limit > 0 && sink.raw().is_some());
        let Some(((socket, limit), mut pipe)) = raw.and_then(|raw| Some((raw, Pipe::take()?)))
        else {
            return Poll::Ready(Ok(false));
        };
        self.at = End::Source;
        let Poll::Ready(count) = pipe.poll_fill(cx, socket, limit)? else {
            return self.await_source(cx, sink);
        };
        if count > 0 {
            self.pipe = Some(pipe);
            self.bulk = count >= TRICKLE;
            self.took(count, source);
        }
        Poll::Ready(Ok(count > 0))
    }

    /// Has the kernel send the next piece from its file. False if it has to be copied instead.
    #[inline]
    fn poll_send_file(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut impl Source,
        sink: &mut impl Sink,
    ) -> Poll<Result<bool, TransportError>> {
        let Some(((file, part), stream)) = source.file().and_then(|it| Some((it, sink.raw()?)))
        else {
            return Poll::Ready(Ok(false));
        };
        self.at = End::Sink;
        let before = stream.backlog();
        let sent = stream.poll_send_file(cx, file, part);
        self.progressed |= stream.backlog() < before;
        let count = ready!(sent)?;
        if count > 0 {
            self.took(count, source);
        }
        Poll::Ready(Ok(count > 0))
    }

    fn poll_flush(
        &mut self,
        cx: &mut Context<'_>,
        sink: &mut impl Sink,
    ) -> Poll<Result<(), TransportError>> {
        self.at = End::Sink;
        if let Some(pipe) = &mut self.pipe
            && let Some(stream) = sink.raw()
        {
            let before = pipe.backlog() + stream.backlog();
            let drained = pipe.poll_drain(cx, stream);
            self.progressed |= pipe.backlog() + stream.backlog() < before;
            ready!(drained)?;
            self.pipe = None;
        }
        let before = sink.backlog();
        let flushed = sink.poll_flush(cx);
        self.progressed |= sink.backlog() != before;
        flushed
    }
}

/// Bytes in memory are a source.
impl Source for Bytes {
    fn poll_piece(&mut self, _: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        Poll::Ready(Ok(match self.len().min(largest_read()) {
            0 => Piece::End(None),
            count => Piece::Data(&self[..count]),
        }))
    }

    fn consume(&mut self, count: usize) {
        self.advance(count);
    }
}

/// A stream is a source of everything that its peer sends until it closes.
impl Source for Stream {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        if self.input.is_empty() && ready!(self.poll_fill(cx))? == 0 {
            return Poll::Ready(Ok(Piece::End(None)));
        }
        Poll::Ready(Ok(Piece::Data(self.input.bytes())))
    }

    fn consume(&mut self, count: usize) {
        self.input.consume(count);
    }

    fn limit_reads(&mut self, bytes: usize) {
        Stream::limit_reads(self, bytes);
    }

    fn raw(&mut self) -> Option<(&mut Socket, u64)> {
        Some((self.plain_socket()?, u64::MAX))
    }
}

/// A stream is a sink whose end is a half-close.
impl Sink for Stream {
    fn write(&mut self, data: &[u8]) {
        self.queue(data);
    }

    fn finish(&mut self, _: Option<&Fields>) {
        self.end();
    }

    fn backlog(&self) -> usize {
        Stream::backlog(self)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        match self.is_ending() {
            true => self.poll_shut_down(cx).map_err(TransportError::Io),
            false => Stream::poll_flush(self, cx).map_err(TransportError::Io),
        }
    }

    fn raw(&mut self) -> Option<&mut Stream> {
        self.tls().is_none().then_some(self)
    }
}
