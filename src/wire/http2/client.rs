//! HTTP/2 toward clients.

use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use h2::server::{Builder, SendResponse};
use h2::{Reason, RecvStream};

use super::incoming::Incoming;
use super::outgoing::{Chunk, Outgoing, Unsent};
use super::{CONNECTION_WINDOW, Corked, STREAM_WINDOW, head, library_head_limit};
use crate::message::{Body, Fields, Request, Response};
use crate::net::Stream;
use crate::wire::{ClientCodec, Piece, Sink, Source, StreamCodec, TransportError};

pub const MOST_CLIENT_STREAMS: u32 = 256;
/// What `h2` may spend on the bookkeeping of tiny unread frames. A stream's whole window of empty
/// gRPC messages costs 13 MiB by its reckoning.
const SMALL_FRAME_BUDGET: usize = 32 * 1024 * 1024;

pub type ServerConnection = h2::server::Connection<Corked, Chunk>;
pub type Responder = SendResponse<Chunk>;

pub async fn accept(stream: Corked, max_head: usize) -> Result<ServerConnection, TransportError> {
    let handshake = Builder::new()
        .max_concurrent_streams(MOST_CLIENT_STREAMS)
        // A browser that leaves a page cancels all that it has just asked for.
        .max_pending_accept_reset_streams(MOST_CLIENT_STREAMS as usize)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        .max_header_list_size(library_head_limit(max_head))
        .handshake(stream);
    Ok(handshake.await?)
}

/// Answers a stream with a head alone.
pub fn refuse(mut responder: Responder, response: &Response) {
    // A stream that can't be answered has been reset already.
    let _ = head::write_response(response).map(|head| responder.send_response(head, true));
}

pub struct ClientStream {
    incoming: Incoming,
    responder: Responder,
    outgoing: Outgoing,
    /// Why the head could not be sent, for the next flush to report.
    unsent: Option<TransportError>,
    siblings: usize,
}

impl ClientStream {
    /// `connection` counts for all of the connection's streams, of which `siblings` others are open.
    pub fn new(
        request: http::Request<RecvStream>,
        responder: Responder,
        connection: Rc<Unsent>,
        siblings: usize,
        max_head: usize,
    ) -> (ClientStream, Result<Request, TransportError>) {
        let (head, body) = request.into_parts();
        let mut incoming = Incoming::new(body, max_head);
        // Some clients end a request that has no body with an empty frame. An error here recurs.
        let _ = incoming.poll_data(&mut Context::from_waker(Waker::noop()));
        let request = head::read_request(&head, incoming.is_spent(), max_head);
        incoming.expect(request.as_ref().map_or(Body::None, |request| request.body));
        let outgoing = Outgoing::response(connection);
        (
            ClientStream {
                incoming,
                responder,
                outgoing,
                unsent: None,
                siblings,
            },
            request,
        )
    }
}

impl StreamCodec for ClientStream {
    fn is_still_sending(&self) -> bool {
        !self.incoming.is_spent()
    }
}

impl Source for ClientStream {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        self.incoming.poll_piece(cx)
    }

    fn consume(&mut self, count: usize) {
        self.incoming.consume(count);
    }

    fn limit_reads(&mut self, bytes: usize) {
        self.incoming.limit_reads(bytes);
    }
}

impl Sink for ClientStream {
    fn write(&mut self, data: &[u8]) {
        self.outgoing.write(data);
    }

    fn finish(&mut self, trailers: Option<&Fields>) {
        self.outgoing.finish(trailers);
    }

    fn backlog(&self) -> usize {
        self.outgoing.backlog()
    }

    fn capacity(&self) -> usize {
        self.outgoing.capacity()
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        if let Some(error) = self.unsent.take() {
            return Poll::Ready(Err(error));
        }
        let flushed = self.outgoing.poll_flush(cx);
        if flushed.is_pending() {
            self.incoming.read_ahead(cx)?;
        }
        flushed
    }
}

impl ClientCodec for ClientStream {
    fn inform(&mut self, response: &mut Response) {
        let sent = head::write_response(response)
            .and_then(|head| Ok(self.responder.send_informational(head)?));
        self.unsent = sent.err();
    }

    fn respond(&mut self, response: &mut Response, _: bool) {
        let ended = response.body.is_empty();
        match head::write_response(response)
            .and_then(|head| Ok(self.responder.send_response(head, ended)?))
        {
            Ok(stream) => self.outgoing.open(stream, ended),
            Err(error) => self.unsent = Some(error),
        }
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<TransportError> {
        if let Err(error) = self.incoming.read_ahead(cx) {
            return Poll::Ready(error);
        }
        let reset = match self.outgoing.is_open() {
            true => self.outgoing.poll_reset(cx).map(drop),
            false => self.responder.poll_reset(cx).map(drop),
        };
        reset.map(|()| TransportError::Closed)
    }

    fn siblings(&self) -> usize {
        self.siblings
    }

    fn abort(&mut self) {
        if !self.outgoing.has_ended() {
            self.responder.send_reset(Reason::INTERNAL_ERROR);
        }
    }

    fn tunnel(&mut self) -> Option<&mut Stream> {
        None
    }
}
