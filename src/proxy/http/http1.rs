//! A client's connection, from its first byte: HTTP/1 requests in turn, unless it speaks HTTP/2.
//!
//! Between requests the task holds little more than its socket. All else is in a box that lasts
//! for one request.

use std::future::poll_fn;
use std::task::{Context, Poll};

use super::exchange::exchange;
use super::{discard, http2, reply};
use crate::failure::Failure;
use crate::message::Name;
use crate::net::{Alarm, Stream, clock};
use crate::policy::Reply;
use crate::proxy::blame;
use crate::proxy::visitor::{Unserved, Visitor, read_until};
use crate::wire::http1::Connection;
use crate::wire::http2::PREFACE;

struct Session {
    visitor: Visitor,
    connection: Connection,
    alarm: Alarm,
    /// No request has been read yet.
    fresh: bool,
}

#[derive(PartialEq)]
enum Next {
    Request,
    Http2,
    /// After a last response.
    Close,
    /// With nothing said.
    Leave,
}

pub fn spawn(visitor: Visitor, stream: Stream) {
    let seat = visitor.site.enrol();
    let connection = Connection::new(stream);
    let mut session = Session {
        visitor,
        connection,
        alarm: Alarm::default(),
        fresh: true,
    };
    tokio::task::spawn_local(async move {
        seat.take().await;
        let mut next = Next::Request;
        while next == Next::Request && poll_fn(|cx| session.poll_stirring(cx)).await {
            next = match session.fresh {
                true => Box::pin(session.open()).await,
                false => Box::pin(session.serve()).await,
            };
        }
        let (connection, alarm) = (&mut session.connection, &mut session.alarm);
        if next == Next::Http2 {
            Box::pin(http2::serve(session.visitor, &mut connection.stream, alarm)).await;
        } else if next == Next::Close && connection.should_linger() {
            Box::pin(discard::close(&mut connection.stream, alarm)).await;
        }
    });
}

impl Session {
    /// True once the client begins to send. False if it leaves, or is idle for too long.
    fn poll_stirring(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        let stream = &mut self.connection.stream;
        loop {
            // Some clients send a line ending after a body (RFC 9112 section 2.2).
            let blank = stream
                .input
                .bytes()
                .iter()
                .take_while(|byte| matches!(byte, b'\r' | b'\n'));
            stream
                .input
                .consume(if self.fresh { 0 } else { blank.count() });
            if !stream.input.is_empty() {
                return Poll::Ready(true);
            }
            match stream.poll_fill(cx) {
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(_) => return Poll::Ready(false),
                Poll::Pending => break,
            }
        }
        let (site, since) = (&self.visitor.site, self.visitor.active_at.get());
        let timeouts = site.view().plan.settings.timeouts;
        let timeout = if self.fresh {
            timeouts.header
        } else {
            timeouts.idle
        };
        self.alarm
            .poll(cx, since.deadline(timeout).min(site.last_call(since)))
            .map(|()| false)
    }

    /// Greets the client, learns which version it speaks, and serves its first request.
    async fn open(&mut self) -> Next {
        match self.speaks_http2().await {
            Ok(true) => Next::Http2,
            Ok(false) => self.serve().await,
            Err(Unserved::Silent) => Next::Leave,
            Err(Unserved::Failed(failure)) => self.refuse(&failure).await,
        }
    }

    async fn speaks_http2(&mut self) -> Result<bool, Unserved> {
        let (view, stream) = (self.visitor.site.view(), &mut self.connection.stream);
        if view.plan.settings.proxy_protocol || view.plan.tls.is_some() {
            Box::pin(self.visitor.greet(&view, stream, &mut self.alarm, false)).await?;
        }
        let deadline = self
            .visitor
            .active_at
            .get()
            .deadline(view.plan.settings.timeouts.header);
        let is_preface = |input: &[u8]| {
            let undecided = input.len() < PREFACE.len() && PREFACE.starts_with(input);
            (!undecided).then(|| input.starts_with(PREFACE))
        };
        read_until(stream, &mut self.alarm, deadline, is_preface).await
    }

    /// Reads the request that has begun to arrive, and answers it.
    async fn serve(&mut self) -> Next {
        let Session {
            visitor,
            connection,
            alarm,
            fresh,
        } = self;
        let view = visitor.site.view();
        connection.limit_head(view.plan.settings.max_header_size);
        // The first head's time runs from the connection's start, a later one's from its first byte.
        let mut began = std::mem::take(fresh).then(|| visitor.active_at.get());
        let head = poll_fn(|cx| match connection.poll_request(cx) {
            Poll::Ready(head) => Poll::Ready(head.map_err(blame::client)),
            Poll::Pending => {
                let deadline = began
                    .get_or_insert_with(clock::now)
                    .deadline(view.plan.settings.timeouts.header);
                alarm.poll(cx, deadline).map(|()| Err(blame::late_head()))
            }
        });
        let mut request = match head.await {
            Ok(request) => request,
            Err(failure) => return Box::pin(self.refuse(&failure)).await,
        };
        // A reload may have come while the head did.
        let view = visitor.site.view();
        if view.needs_local_address || request.fields.get(Name::Host).is_none() {
            visitor.learn_local_address(&connection.stream);
        }
        exchange(visitor, &view, connection, alarm, &mut request).await;
        if connection.is_reusable() {
            Next::Request
        } else {
            Next::Close
        }
    }

    async fn refuse(&mut self, failure: &Failure) -> Next {
        let mid_handshake = self.connection.stream.tls().is_some() && !self.visitor.client.tls;
        let client = (!mid_handshake).then_some(&mut self.connection);
        let reply = Reply::failure(failure, false);
        reply::refuse(&self.visitor, client, &mut self.alarm, failure, reply).await;
        if mid_handshake {
            Next::Leave
        } else {
            Next::Close
        }
    }
}
