//! The backend's end of one exchange, in either version.

use std::task::{Context, Poll};

use super::{http1, http2};
use crate::message::{Fields, Request, Response};
use crate::net::{Socket, Stream};
use crate::wire::{Piece, Sink, Source, TransportError};

/// The sink of a request's body and the source of its response's.
pub enum BackendCodec {
    Http1(Box<http1::Connection>),
    Http2(Box<http2::BackendStream>),
}

macro_rules! either {
    ($backend:expr, $end:ident => $call:expr) => {
        match $backend {
            BackendCodec::Http1($end) => $call,
            BackendCodec::Http2($end) => $call,
        }
    };
}

impl BackendCodec {
    /// Queues the request's head. `max_head` limits the response's.
    pub fn send(
        &mut self,
        request: &mut Request,
        keep_alive: bool,
        max_head: usize,
    ) -> Result<(), TransportError> {
        match self {
            BackendCodec::Http1(connection) => {
                connection.limit_head(max_head);
                connection.send_request(request, keep_alive);
                Ok(())
            }
            BackendCodec::Http2(stream) => stream.send_request(request, max_head),
        }
    }

    /// The next head, interim or final.
    pub fn poll_response(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response, TransportError>> {
        either!(self, end => end.poll_response(cx))
    }

    /// Ready once the backend has said that it wants no more of the request. HTTP/1 has no way to.
    pub fn poll_reset(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match self {
            BackendCodec::Http1(_) => Poll::Pending,
            BackendCodec::Http2(stream) => stream.poll_reset(cx),
        }
    }

    /// Whether all of the response has been taken, to its proper end.
    pub fn is_spent(&self) -> bool {
        either!(self, end => end.is_spent())
    }

    /// Whether any of the request may have left this process.
    pub fn has_sent(&self) -> bool {
        match self {
            BackendCodec::Http1(connection) => connection.stream.has_written(),
            BackendCodec::Http2(stream) => stream.has_sent(),
        }
    }

    /// After a break: whether the whole connection went, with no part of a response read.
    pub fn closed_unanswered(&self) -> bool {
        match self {
            BackendCodec::Http1(connection) => connection.stream.input.is_empty(),
            BackendCodec::Http2(stream) => !stream.connection().is_open(),
        }
    }

    /// The connection itself, after a 101.
    pub fn tunnel(&mut self) -> Option<&mut Stream> {
        match self {
            BackendCodec::Http1(connection) => Some(&mut connection.stream),
            BackendCodec::Http2(_) => None,
        }
    }
}

impl Source for BackendCodec {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        either!(self, end => end.poll_piece(cx))
    }

    fn consume(&mut self, count: usize) {
        either!(self, end => end.consume(count))
    }

    fn limit_reads(&mut self, bytes: usize) {
        either!(self, end => end.limit_reads(bytes))
    }

    fn raw(&mut self) -> Option<(&mut Socket, u64)> {
        either!(self, end => Source::raw(&mut **end))
    }
}

impl Sink for BackendCodec {
    fn write(&mut self, data: &[u8]) {
        either!(self, end => end.write(data))
    }

    fn finish(&mut self, trailers: Option<&Fields>) {
        either!(self, end => end.finish(trailers))
    }

    fn backlog(&self) -> usize {
        either!(self, end => end.backlog())
    }

    fn capacity(&self) -> usize {
        either!(self, end => end.capacity())
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        either!(self, end => end.poll_flush(cx))
    }

    fn raw(&mut self) -> Option<&mut Stream> {
        either!(self, end => Sink::raw(&mut **end))
    }
}
