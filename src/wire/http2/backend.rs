//! HTTP/2 toward backends.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use h2::client::{Builder, ResponseFuture, SendRequest};
use http::Method;
use http::uri::Scheme;

use super::body::{Incoming, Outgoing};
use super::head::{self, ResponseContext};
use super::{STREAM_WINDOW, library_head_limit};
use crate::message::{Fields, Name, Request, Response};
use crate::net::Stream;
use crate::wire::{Piece, Sink, Source, TransportError};

/// Past this many streams, or the backend's own limit, another connection is opened.
const MOST_STREAMS: usize = 100;
/// Room for every stream's window: one client that stops reading can't hold up another.
const CONNECTION_WINDOW: u32 = 2 * MOST_STREAMS as u32 * STREAM_WINDOW;

/// A connection that many exchanges share. Each of its streams holds one reference.
pub struct SharedConnection {
    sender: SendRequest<Bytes>,
    scheme: Scheme,
    retired: Cell<bool>,
}

impl SharedConnection {
    /// The connection runs in a task of its own until its last reference and stream are gone.
    pub async fn start(
        stream: Stream,
        max_head: usize,
    ) -> Result<Rc<SharedConnection>, TransportError> {
        let scheme = if stream.tls().is_some() {
            Scheme::HTTPS
        } else {
            Scheme::HTTP
        };
        let (sender, mut connection) = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(0)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            // The windows are the bound. A guard that tripped would cut every client's stream.
            .data_frame_budget(usize::MAX)
            .max_local_error_reset_streams(None)
            .max_header_list_size(library_head_limit(max_head))
            .handshake(stream)
            .await?;
        // Until the backend's settings say how many streams it takes, any number is a guess.
        poll_fn(|cx| match Pin::new(&mut connection).poll(cx) {
            Poll::Ready(ended) => Poll::Ready(
                ended
                    .map_err(TransportError::from)
                    .and(Err(TransportError::Closed)),
            ),
            Poll::Pending if sender.current_max_send_streams() == 0 => Poll::Pending,
            Poll::Pending => Poll::Ready(Ok(())),
        })
        .await?;
        tokio::task::spawn_local(connection);
        Ok(Rc::new(SharedConnection {
            sender,
            scheme,
            retired: Cell::new(false),
        }))
    }

    /// Whether it may still take new streams.
    pub fn is_open(&self) -> bool {
        let ready = || {
            self.sender
                .clone()
                .poll_ready(&mut Context::from_waker(Waker::noop()))
        };
        !self.retired.get() && matches!(ready(), Poll::Ready(Ok(())))
    }

    /// Sends later requests over another connection.
    pub fn retire(&self) {
        self.retired.set(true);
    }

    /// How many streams it has, if one reference is the pool's.
    pub fn streams(self: &Rc<Self>) -> usize {
        Rc::strong_count(self) - 1
    }

    pub fn has_room(self: &Rc<Self>) -> bool {
        self.streams() < self.sender.current_max_send_streams().min(MOST_STREAMS)
    }

    pub fn stream(self: &Rc<Self>) -> Box<BackendStream> {
        Box::new(BackendStream {
            connection: self.clone(),
            context: ResponseContext::default(),
            outgoing: Outgoing::default(),
            response: None,
            incoming: None,
        })
    }
}

/// Dropping it before its end cancels the stream.
pub struct BackendStream {
    connection: Rc<SharedConnection>,
    context: ResponseContext,
    outgoing: Outgoing,
    response: Option<ResponseFuture>,
    incoming: Option<Incoming>,
}

impl BackendStream {
    pub fn send_request(
        &mut self,
        request: &Request,
        max_head: usize,
    ) -> Result<(), TransportError> {
        let head = head::write_request(request, self.connection.scheme.clone())?;
        let ended = request.body.is_empty();
        let sent = self.connection.sender.clone().send_request(head, ended);
        let (response, stream) = sent.map_err(|_| {
            self.connection.retire();
            TransportError::Refused
        })?;
        let trailers = request.fields.get(Name::Te).is_some();
        self.context = ResponseContext {
            head: request.method == Method::HEAD,
            trailers,
            max_head,
        };
        self.outgoing.open(stream, ended);
        self.response = Some(response);
        Ok(())
    }

    pub fn has_sent(&self) -> bool {
        self.outgoing.stream.is_some()
    }

    pub fn poll_reset(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let stream = self.outgoing.stream.as_mut();
        stream.map_or(Poll::Pending, |stream| stream.poll_reset(cx).map(drop))
    }

    pub fn connection(&self) -> &SharedConnection {
        &self.connection
    }

    pub fn poll_response(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response, TransportError>> {
        let response = self.response.as_mut().ok_or(TransportError::Closed)?;
        if let Some(interim) = ready!(response.poll_informational(cx)) {
            return Poll::Ready(head::read_response(
                &interim?.into_parts().0,
                true,
                self.context,
            ));
        }
        let (head, body) = ready!(Pin::new(response).poll(cx))?.into_parts();
        self.response = None;
        let mut incoming = Incoming::new(body, self.context.max_head);
        let response = head::read_response(&head, incoming.is_spent(), self.context)?;
        incoming.expect(response.body);
        // Data after a 204 or the like would reach an HTTP/1 client as its next response.
        self.incoming = (!response.body.is_empty()).then_some(incoming);
        Poll::Ready(Ok(response))
    }
}

impl Source for BackendStream {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        match &mut self.incoming {
            Some(incoming) => incoming.poll_piece(cx),
            None => Poll::Ready(Ok(Piece::End(None))),
        }
    }

    fn consume(&mut self, count: usize) {
        if let Some(incoming) = &mut self.incoming {
            incoming.consume(count);
        }
    }
}

impl Sink for BackendStream {
    fn write(&mut self, data: &[u8]) {
        self.outgoing.write(data);
    }

    fn finish(&mut self, trailers: Option<&Fields>) {
        self.outgoing.finish(trailers);
    }

    fn backlog(&self) -> usize {
        self.outgoing.backlog()
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        self.outgoing.poll_flush(cx)
    }
}
