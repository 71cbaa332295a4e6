//! The client's end of a request that the proxy makes by itself.

use std::task::{Context, Poll};

use super::{ClientCodec, Piece, Sink, Source, TransportError};
use crate::message::{Fields, Response};
use crate::net::Stream;

/// Sends no body, never leaves, and drops whatever it is sent.
pub struct NoClient;

impl Source for NoClient {
    fn poll_piece(&mut self, _: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        Poll::Ready(Ok(Piece::End(None)))
    }

    fn consume(&mut self, _: usize) {}
}

impl Sink for NoClient {
    fn write(&mut self, _: &[u8]) {}

    fn finish(&mut self, _: Option<&Fields>) {}

    fn backlog(&self) -> usize {
        0
    }

    fn poll_flush(&mut self, _: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        Poll::Ready(Ok(()))
    }
}

impl ClientCodec for NoClient {
    fn inform(&mut self, _: &mut Response) {}

    fn respond(&mut self, _: &mut Response, _: bool) {}

    fn poll_gone(&mut self, _: &mut Context<'_>) -> Poll<TransportError> {
        Poll::Pending
    }

    fn abort(&mut self) {}

    fn tunnel(&mut self) -> Option<&mut Stream> {
        None
    }
}
