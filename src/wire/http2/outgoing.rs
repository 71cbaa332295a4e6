//! The data that an HTTP/2 stream sends.
//!
//! `h2` takes any amount, and a peer's windows may be huge, so the bound is kept here. A stream may
//! have a quarter of what is left of its connection's allowance unsent, and always a little: a few
//! streams move large pieces, many move small ones, and none waits for another.

use std::cell::Cell;
use std::mem;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes, BytesMut};
use h2::{Reason, SendStream};

use super::head;
use crate::message::Fields;
use crate::net::budget::{self, Charge, Level};
use crate::net::largest_read;
use crate::wire::TransportError;

const CONNECTION_ALLOWANCE: usize = 1024 * 1024;
const LARGEST_SHARE: usize = 256 * 1024;
const SMALLEST_SHARE: usize = 8 * 1024;
/// A response does not wait for this much of its end to leave.
const SMALL_END: usize = 16 * 1024;

/// Counts the bytes that `h2` has yet to send, for one stream or for a whole connection.
#[derive(Default)]
pub struct Unsent {
    bytes: Cell<usize>,
    waker: Cell<Option<Waker>>,
}

impl Unsent {
    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }
}

/// Data in `h2`'s hands, which counts as unsent until `h2` has written or dropped it.
pub struct Chunk {
    data: Bytes,
    connection: Rc<Unsent>,
    stream: Option<Rc<Unsent>>,
    _charge: Charge,
}

impl Chunk {
    fn new(data: Bytes, connection: &Rc<Unsent>, stream: Option<&Rc<Unsent>>) -> Chunk {
        for unsent in [connection].into_iter().chain(stream) {
            unsent.bytes.update(|bytes| bytes + data.len());
        }
        Chunk {
            connection: connection.clone(),
            stream: stream.cloned(),
            _charge: Charge::new(data.len()),
            data,
        }
    }
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.data.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.data
    }

    fn advance(&mut self, count: usize) {
        self.data.advance(count);
        self.connection.bytes.update(|bytes| bytes - count);
        if let Some(stream) = &self.stream {
            stream.bytes.update(|bytes| bytes - count);
            stream.waker.take().into_iter().for_each(Waker::wake);
        }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if !self.data.is_empty() {
            self.advance(self.data.len());
        }
    }
}

/// Has a stream once the head is sent.
pub struct Outgoing {
    stream: Option<SendStream<Chunk>>,
    connection: Rc<Unsent>,
    /// Made with the first piece that is not a small end.
    unsent: Option<Rc<Unsent>>,
    /// `unsent` as of the last flush, so that the next one shows what has left meanwhile.
    last_unsent: usize,
    queued: BytesMut,
    end: End,
    /// How much may still be unsent when the end counts as flushed.
    unsent_at_end: usize,
}

enum End {
    NotYet,
    Plain,
    Trailers(Box<Result<http::HeaderMap, TransportError>>),
    Sent,
}

impl Outgoing {
    pub fn response(connection: Rc<Unsent>) -> Outgoing {
        Outgoing {
            unsent_at_end: SMALL_END,
            ..Outgoing::request(connection)
        }
    }

    /// It waits for its last byte to leave, as it is [cancelled](Outgoing::cancel) when dropped.
    pub fn request(connection: Rc<Unsent>) -> Outgoing {
        Outgoing {
            stream: None,
            connection,
            unsent: None,
            last_unsent: 0,
            queued: BytesMut::new(),
            end: End::NotYet,
            unsent_at_end: 0,
        }
    }

    pub fn open(&mut self, stream: SendStream<Chunk>, ended: bool) {
        self.stream = Some(stream);
        self.end = if ended { End::Sent } else { End::NotYet };
    }

    pub fn is_open(&self) -> bool {
        self.stream.is_some()
    }

    pub fn write(&mut self, data: &[u8]) {
        self.queued.extend_from_slice(data);
    }

    pub fn finish(&mut self, trailers: Option<&Fields>) {
        if let End::NotYet = self.end {
            let trailers = trailers.filter(|fields| fields.iter().len() > 0);
            self.end = trailers.map_or(End::Plain, |fields| {
                End::Trailers(Box::new(head::write_fields(fields)))
            });
        }
    }

    /// Whether the end is with `h2`, behind little data or none.
    pub fn has_ended(&self) -> bool {
        matches!(self.end, End::Sent) && self.last_unsent <= self.unsent_at_end
    }

    pub fn backlog(&self) -> usize {
        self.queued.len() + self.last_unsent
    }

    pub fn capacity(&self) -> usize {
        if budget::memory().reaches(Level::Half) {
            return largest_read().min(self.share());
        }
        self.share()
    }

    fn share(&self) -> usize {
        let left = CONNECTION_ALLOWANCE.saturating_sub(self.connection.bytes());
        (left / 4).clamp(SMALLEST_SHARE, LARGEST_SHARE)
    }

    /// Ready once the peer has reset the stream, or the connection has failed.
    pub fn poll_reset(&mut self, cx: &mut Context<'_>) -> Poll<TransportError> {
        let Some(stream) = &mut self.stream else {
            return Poll::Pending;
        };
        (stream.poll_reset(cx)).map(|reset| reset.map_or_else(Into::into, TransportError::Reset))
    }

    /// Cancels the stream if it has data unsent. `h2` would keep that until the peer gives window.
    pub fn cancel(&mut self) {
        if let (Some(stream), Some(unsent)) = (&mut self.stream, &self.unsent)
            && unsent.bytes() > 0
        {
            stream.send_reset(Reason::CANCEL);
        }
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        // A reset drops what was unsent, which must not pass for its having left.
        if self.last_unsent > 0
            && let Poll::Ready(error) = self.poll_reset(cx)
        {
            return Poll::Ready(Err(error));
        }
        self.hand_over()?;
        let Some(unsent) = &self.unsent else {
            return Poll::Ready(Ok(()));
        };
        self.last_unsent = unsent.bytes();
        if self.has_ended()
            || (matches!(self.end, End::NotYet) && self.last_unsent < self.capacity())
        {
            return Poll::Ready(Ok(()));
        }
        unsent.waker.set(Some(cx.waker().clone()));
        Poll::Pending
    }

    fn hand_over(&mut self) -> Result<(), TransportError> {
        let Some(stream) = &mut self.stream else {
            return Ok(());
        };
        let plain_end = matches!(self.end, End::Plain);
        if !self.queued.is_empty() || plain_end {
            if self.queued.len() > SMALL_END || matches!(self.end, End::NotYet) {
                self.unsent.get_or_insert_default();
            }
            let data = mem::take(&mut self.queued).freeze();
            let chunk = Chunk::new(data, &self.connection, self.unsent.as_ref());
            stream.send_data(chunk, plain_end)?;
        }
        match mem::replace(&mut self.end, End::Sent) {
            End::NotYet => self.end = End::NotYet,
            End::Trailers(trailers) => stream.send_trailers((*trailers)?)?,
            End::Plain | End::Sent => {}
        }
        Ok(())
    }
}
