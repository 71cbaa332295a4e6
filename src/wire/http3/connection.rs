//! A client's HTTP/3 connection: its control streams, and the streams that it opens for requests.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use h3::error::Code;
use h3::quic::StreamId;

use super::frames::{Frames, fail};
use super::head::Section;
use super::transport::{Transport, stream_id};
use super::{BROKEN, ClientStream};
use crate::net::quic::Connection;
use crate::wire::TransportError;

/// The highest that a request's stream can have.
const LAST_STREAM: u64 = (1 << 62) - 4;

pub struct ServerConnection {
    h3: RefCell<h3::server::Connection<Transport, Bytes>>,
    transport: Transport,
    /// As the client has been told. A reload may lower the limit, but not raise it past this.
    pub(super) head_limit: usize,
    next_stream: Cell<u64>,
    /// The first stream that a `GOAWAY` has ruled out.
    ruled_out: Cell<Option<StreamId>>,
}

impl ServerConnection {
    pub fn new(connection: Rc<Connection>, max_head: usize) -> Result<Rc<Self>, TransportError> {
        let transport = Transport {
            connection,
            opened: Rc::default(),
            qpack: Rc::default(),
            client_head_limit: Rc::new(u64::MAX.into()),
        };
        // It counts 32 bytes for each field, which `max_head` does not.
        let head_limit = 2 * max_head;
        let mut builder = h3::server::builder();
        builder.max_field_section_size(head_limit as u64);
        let built = builder.send_grease(false).build(transport.clone());
        let h3 = built.now_or_never().and_then(Result::ok).ok_or(BROKEN)?;
        Ok(Rc::new(ServerConnection {
            h3: h3.into(),
            transport,
            head_limit,
            next_stream: Cell::new(0),
            ruled_out: Cell::new(None),
        }))
    }

    /// Reads and writes the control streams. After an error the connection is closed.
    pub fn poll_control(&self, cx: &mut Context<'_>) -> Result<(), TransportError> {
        let polled = self.h3.borrow_mut().poll_accept_request_stream(cx);
        if let Poll::Ready(Err(_)) = polled {
            return Err(BROKEN);
        }
        // With no dynamic table, they say nothing that matters.
        (self.transport.qpack.borrow().iter()).for_each(|it| it.borrow_mut().discard(cx));
        for pipe in self.transport.opened.borrow().iter() {
            let mut sender = pipe.0.borrow_mut();
            if sender.backlog() > 0
                && let Poll::Ready(Err(_)) = sender.poll_flush(cx)
            {
                let connection = &self.transport.connection;
                return Err(fail(connection, Code::H3_CLOSED_CRITICAL_STREAM));
            }
        }
        Ok(())
    }

    /// The next stream that the client has opened, whose head may have yet to come.
    pub fn accept(self: &Rc<Self>) -> Option<ClientStream> {
        loop {
            let (sender, receiver) = self.transport.connection.accept()?;
            let id = sender.id();
            let mut stream = ClientStream::new(self.clone(), sender, Frames::new(receiver));
            if (self.ruled_out.get()).is_none_or(|first| id < first.into_inner()) {
                self.next_stream.set(id + 4);
                return Some(stream);
            }
            stream.reject();
        }
    }

    /// Queues a `GOAWAY` that asks for no new request, and still lets in those on their way.
    pub fn go_away(&self) {
        self.rule_out(LAST_STREAM);
    }

    /// Queues a `GOAWAY` that rules out every request that has not been accepted.
    pub fn accept_no_more(&self) {
        self.rule_out(self.next_stream.get());
    }

    /// `h3`'s own `shutdown` serves the first stream that it rules out, which a client sends again.
    fn rule_out(&self, first: u64) {
        let (mut h3, mut sent) = (self.h3.borrow_mut(), self.ruled_out.get());
        h3.inner
            .shutdown(&mut sent, stream_id(first))
            .now_or_never();
        self.ruled_out.set(sent);
    }

    pub(super) fn section<'a>(&'a self, coded: &'a [u8]) -> Section<'a> {
        Section {
            coded,
            limit: self.head_limit,
            connection: &self.transport.connection,
        }
    }

    /// The largest field section that the client takes.
    pub(super) fn client_head_limit(&self) -> u64 {
        self.transport.client_head_limit.get()
    }
}
