//! The two directions of an HTTP/2 stream's data.
//!
//! Window is given back only as data moves on, and data is handed to `h2` only as the peer's window
//! allows, so a stream holds a bounded amount however slow its reader.

use std::mem;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use h2::{RecvStream, SendStream};

use super::head;
use crate::message::{Body, Fields};
use crate::wire::{Piece, TransportError};

/// A stream's last data, up to this size, is handed over without asking for window.
const SMALL_END: usize = 16 * 1024;

pub struct Incoming {
    stream: RecvStream,
    data: Bytes,
    ended: bool,
    /// What is left of a stated length. `h2` counts too, but some of its errors read as a clean end,
    /// and an HTTP/1 peer would take the next message for the rest of this one.
    owed: Option<u64>,
    max_trailers: usize,
}

impl Incoming {
    pub fn new(stream: RecvStream, max_trailers: usize) -> Incoming {
        let ended = stream.is_end_stream();
        Incoming {
            stream,
            data: Bytes::new(),
            ended,
            owed: None,
            max_trailers,
        }
    }

    /// Holds the stream to what its head has said.
    pub fn expect(&mut self, body: Body) {
        if let Body::Sized(length) = body {
            self.owed = Some(length);
        }
    }

    /// Whether the stream has ended with nothing left to give.
    pub fn is_spent(&self) -> bool {
        self.ended && self.data.is_empty()
    }

    pub fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        ready!(self.poll_data(cx))?;
        let count = self.data.len() as u64;
        if (self.owed).is_some_and(|owed| count > owed || (count == 0 && owed > 0)) {
            return Poll::Ready(Err(TransportError::Malformed(
                "the body's length is not its Content-Length",
            )));
        }
        if count > 0 {
            return Poll::Ready(Ok(Piece::Data(&self.data)));
        }
        let trailers = if self.ended {
            None
        } else {
            ready!(self.stream.poll_trailers(cx))?
        };
        self.ended = true;
        let trailers = trailers.map(|trailers| head::read_trailers(&trailers, self.max_trailers));
        Poll::Ready(trailers.transpose().map(Piece::End))
    }

    /// Ready once there is data, or there will be no more.
    pub fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        while self.data.is_empty() && !self.ended {
            let Some(data) = ready!(self.stream.poll_data(cx)) else {
                break;
            };
            self.data = data?;
            self.ended = self.stream.is_end_stream();
        }
        Poll::Ready(Ok(()))
    }

    pub fn consume(&mut self, count: usize) {
        self.data = Bytes::new();
        self.owed = self.owed.map(|owed| owed - count as u64);
        // This fails only for more than was received.
        let _ = self.stream.flow_control().release_capacity(count);
    }
}

/// Has a stream once the head is sent.
#[derive(Default)]
pub struct Outgoing {
    pub stream: Option<SendStream<Bytes>>,
    queued: BytesMut,
    end: End,
}

#[derive(Default)]
enum End {
    #[default]
    NotYet,
    Plain,
    Trailers(Box<Result<http::HeaderMap, TransportError>>),
    Sent,
}

impl Outgoing {
    pub fn open(&mut self, stream: SendStream<Bytes>, ended: bool) {
        self.stream = Some(stream);
        self.end = if ended { End::Sent } else { End::NotYet };
    }

    pub fn write(&mut self, data: &[u8]) {
        self.queued.extend_from_slice(data);
    }

    pub fn finish(&mut self, trailers: Option<&Fields>) {
        if let End::NotYet = self.end {
            self.end = trailers.map_or(End::Plain, |fields| {
                End::Trailers(Box::new(head::write_fields(fields)))
            });
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.end, End::Sent)
    }

    pub fn backlog(&self) -> usize {
        self.queued.len()
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        let Some(stream) = &mut self.stream else {
            return Poll::Ready(Ok(()));
        };
        while !self.queued.is_empty() {
            let mut count = self.queued.len();
            if count > SMALL_END || matches!(self.end, End::NotYet) {
                stream.reserve_capacity(count);
                count = count.min(stream.capacity());
            }
            if count == 0 {
                ready!(stream.poll_capacity(cx)).ok_or(TransportError::Closed)??;
                continue;
            }
            let data = match count == self.queued.len() {
                true => mem::take(&mut self.queued),
                false => self.queued.split_to(count),
            };
            let last = self.queued.is_empty() && matches!(self.end, End::Plain);
            stream.send_data(data.freeze(), last)?;
            if last {
                self.end = End::Sent;
            }
        }
        match mem::replace(&mut self.end, End::Sent) {
            End::NotYet => self.end = End::NotYet,
            End::Plain => stream.send_data(Bytes::new(), true)?,
            End::Trailers(trailers) => stream.send_trailers((*trailers)?)?,
            End::Sent => {}
        }
        Poll::Ready(Ok(()))
    }
}
