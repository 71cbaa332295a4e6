//! One request's stream on an HTTP/2 connection to a backend.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use h2::client::ResponseFuture;
use http::Method;

use super::head::{self, ResponseContext};
use super::incoming::Incoming;
use super::outgoing::Outgoing;
use super::{SharedConnection, Window};
use crate::message::{Fields, Name, Request, Response};
use crate::net::budget::Charge;
use crate::wire::{Piece, Sink, Source, TransportError};

/// Dropping it before its end cancels the stream.
pub struct BackendStream {
    connection: Rc<SharedConnection>,
    shared_body: usize,
    context: ResponseContext,
    outgoing: Outgoing,
    response: Option<ResponseFuture>,
    incoming: Option<Incoming>,
    /// The window, which the backend may fill at any time. Until the response begins, a small one
    /// is covered by what every request reserves.
    window: Charge,
}

impl BackendStream {
    pub(super) fn new(connection: Rc<SharedConnection>, shared_body: usize) -> BackendStream {
        let large = (connection.window() == Window::Large).then(|| Window::Large.bytes());
        BackendStream {
            shared_body,
            context: ResponseContext::default(),
            outgoing: Outgoing::request(connection.unsent.clone()),
            response: None,
            incoming: None,
            window: Charge::new(large.unwrap_or(0)),
            connection,
        }
    }

    pub fn send_request(
        &mut self,
        request: &Request,
        max_head: usize,
    ) -> Result<(), TransportError> {
        let (response, stream) = self.connection.send(request)?;
        self.context = ResponseContext {
            head: request.method == Method::HEAD,
            trailers: request.fields.get(Name::Te).is_some(),
            max_head,
        };
        self.outgoing.open(stream, request.body.is_empty());
        self.response = Some(response);
        Ok(())
    }

    pub fn has_sent(&self) -> bool {
        self.outgoing.is_open()
    }

    /// Whether all of the response has been taken.
    pub fn is_spent(&self) -> bool {
        self.response.is_none() && self.incoming.as_ref().is_none_or(Incoming::is_whole)
    }

    pub fn poll_reset(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.outgoing.poll_reset(cx).map(drop)
    }

    pub fn connection(&self) -> &Rc<SharedConnection> {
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
        self.connection.liveness.heard();
        self.window.set(self.connection.window().bytes());
        let mut incoming = Incoming::new(body, self.context.max_head);
        let response = head::read_response(&head, incoming.is_spent(), self.context)?;
        incoming.expect(response.body);
        // Data after a 204 or the like would reach an HTTP/1 client as its next response.
        self.incoming = (!response.body.is_empty()).then_some(incoming);
        Poll::Ready(Ok(response))
    }
}

impl Drop for BackendStream {
    fn drop(&mut self) {
        self.outgoing.cancel();
        self.connection.release(self.shared_body);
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
            self.connection.liveness.heard();
        }
    }

    fn limit_reads(&mut self, bytes: usize) {
        if let Some(incoming) = &mut self.incoming {
            incoming.limit_reads(bytes);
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

    fn capacity(&self) -> usize {
        self.outgoing.capacity()
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        self.outgoing.poll_flush(cx)
    }
}
