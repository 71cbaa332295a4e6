//! A client's connection, from its first byte: HTTP/1 requests in turn, unless it speaks HTTP/2.
//!
//! Between requests the task holds little more than its socket. All else is in a box that lasts
//! for one request.

use std::future::poll_fn;
use std::task::{Context, Poll};

use super::exchange::{exchange, refuse_unread};
use super::{discard, http2};
use crate::failure::Failure;
use crate::message::Name;
use crate::net::{Stream, Timer, clock};
use crate::policy::Reply;
use crate::proxy::blame;
use crate::proxy::client::{ClientConnection, HandshakeError, read_until};
use crate::proxy::overload::{Activity, Usage};
use crate::proxy::tasks::TaskHandle;
use crate::wire::http1::Connection;
use crate::wire::http2::PREFACE;

struct Http1Driver {
    conn: ClientConnection,
    connection: Connection,
    timer: Timer,
    task: TaskHandle,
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

pub fn spawn(conn: ClientConnection, stream: Stream) {
    let task = conn.frontend.register_connection(conn.client.peer);
    let connection = Connection::new(stream);
    let mut driver = Http1Driver {
        conn,
        connection,
        timer: Timer::default(),
        task,
    };
    // A task's size is rounded up to a power of two. With this box, the two take 384 bytes, not 512.
    tokio::task::spawn_local(Box::pin(async move {
        driver.task.attach().await;
        let mut next = Next::Request;
        while next == Next::Request && poll_fn(|cx| driver.poll_next_request(cx)).await {
            next = match driver.connection.is_fresh() {
                true => Box::pin(driver.open()).await,
                // Built in its box: `Box::pin` would copy all of it there.
                false => Box::into_pin(Box::write(Box::new_uninit(), driver.serve())).await,
            };
            driver.timer = Timer::default();
        }
        if next == Next::Http2 {
            Box::pin(driver.serve_http2()).await;
        } else if next == Next::Close && driver.connection.should_linger() {
            Box::pin(driver.linger()).await;
        }
    }));
}

impl Http1Driver {
    /// True once the client begins to send. False if it leaves, is idle for too long, or is evicted.
    fn poll_next_request(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        loop {
            // A PROXY header may begin with one.
            if !self.connection.is_fresh() {
                self.connection.skip_empty_lines();
            }
            let stream = &mut self.connection.stream;
            if !stream.input.is_empty() {
                return Poll::Ready(true);
            }
            match stream.poll_fill(cx) {
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(_) => return Poll::Ready(false),
                Poll::Pending => break,
            }
        }
        let (frontend, since) = (&self.conn.frontend, self.conn.active_at.get());
        let timeouts = frontend.snapshot().plan.settings.timeouts;
        // A client would not send its first request again if its connection closed under it.
        let (timeout, activity) = match self.connection.is_fresh() {
            true => (timeouts.header, Activity::Stalled),
            false => (timeouts.idle, Activity::Idle),
        };
        if self.task.is_evicted_while(activity, since) {
            return Poll::Ready(false);
        }
        let deadline = since.deadline(timeout).min(frontend.close_deadline(since));
        (self.task.poll_deadline(cx, &mut self.timer, deadline)).map(|()| false)
    }

    async fn serve_http2(mut self) {
        let task = (&mut self.timer, &self.task);
        http2::serve(self.conn, self.connection.stream, task).await;
    }

    async fn linger(&mut self) {
        discard::close(&mut self.connection.stream, (&mut self.timer, &self.task)).await;
    }

    /// Makes any handshake, learns which version it speaks, and serves its first request.
    async fn open(&mut self) -> Next {
        match self.speaks_http2().await {
            Ok(true) => Next::Http2,
            Ok(false) => self.serve().await,
            Err(HandshakeError::Silent) => Next::Leave,
            Err(HandshakeError::Failed(failure)) => self.refuse(failure).await,
        }
    }

    async fn speaks_http2(&mut self) -> Result<bool, HandshakeError> {
        let (snapshot, stream) = (self.conn.frontend.snapshot(), &mut self.connection.stream);
        let (since, timer) = (self.conn.active_at.get(), &mut self.timer);
        if snapshot.plan.settings.proxy_protocol.is_some() || snapshot.plan.tls.is_some() {
            let handshake = self.conn.handshake(&snapshot, stream, timer, false);
            let outcome = Box::pin(self.task.awaiting_client(since, handshake)).await;
            outcome.ok_or_else(blame::evicted)??;
            self.task.begin(self.conn.client.peer, Usage::default());
        }
        if stream.tls().and_then(|tls| tls.alpn_protocol()) == Some(b"h2") {
            return Ok(true);
        }
        let deadline = since.deadline(snapshot.plan.settings.timeouts.header);
        let is_preface = |input: &[u8]| {
            let undecided = input.len() < PREFACE.len() && PREFACE.starts_with(input);
            (!undecided).then(|| input.starts_with(PREFACE))
        };
        let reading = read_until(stream, timer, deadline, is_preface);
        (self.task.awaiting_client(since, reading).await).ok_or_else(blame::evicted)?
    }

    /// Reads the request that has begun to arrive, and answers it.
    async fn serve(&mut self) -> Next {
        let Http1Driver {
            conn,
            connection,
            timer,
            task,
        } = self;
        let snapshot = conn.frontend.snapshot();
        connection.limit_head(snapshot.plan.settings.max_header_size);
        // The first head's time runs from the connection's start, a later one's from its first byte.
        let mut began = connection.is_fresh().then(|| conn.active_at.get());
        let head = poll_fn(|cx| match connection.poll_request(cx) {
            Poll::Ready(head) => Poll::Ready(head.map_err(blame::client)),
            Poll::Pending => {
                let since = *began.get_or_insert_with(clock::now);
                if task.is_evicted_if_stalled(since) {
                    return Poll::Ready(Err(blame::evicted()));
                }
                let deadline = since.deadline(snapshot.plan.settings.timeouts.header);
                timer.poll(cx, deadline).map(|()| Err(blame::late_head()))
            }
        });
        let mut request = match head.await {
            Ok(request) => request,
            Err(failure) => return Box::pin(self.refuse(failure)).await,
        };
        // A reload may have come while the head did.
        let snapshot = conn.frontend.snapshot();
        if snapshot.needs_local_address || request.fields.get(Name::Host).is_none() {
            conn.learn_local_address(&connection.stream);
        }
        exchange(conn, &snapshot, connection, (timer, task), &mut request).await;
        task.hold(Usage::default());
        if connection.is_reusable() {
            Next::Request
        } else {
            Next::Close
        }
    }

    async fn refuse(&mut self, failure: Failure) -> Next {
        let conn = &self.conn;
        if self.connection.stream.tls().is_some() && !conn.client.tls {
            // In the middle of a TLS handshake there is no way to tell the client.
            conn.log_failure(&failure);
            return Next::Leave;
        }
        let (task, reply) = (
            (&mut self.timer, &self.task),
            Reply::failure(failure, false),
        );
        refuse_unread(conn, &mut self.connection, task, reply).await;
        Next::Close
    }
}
