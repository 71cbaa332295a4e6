//! A client's HTTP/2 connection: each stream is an exchange, in a task of its own.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use h2::RecvStream;

use super::discard;
use super::streams::{self, Admission, Multiplexed, Opened};
use crate::net::budget::{self, Level};
use crate::net::{Stream, Timer, clock};
use crate::proxy::blame;
use crate::proxy::client::ClientConnection;
use crate::proxy::overload::Usage;
use crate::proxy::tasks::TaskHandle;
use crate::wire::TransportError;
use crate::wire::http2::{self, Corked, MOST_CLIENT_STREAMS, Responder, ServerConnection, Unsent};

/// How long a client with no streams has to acknowledge a `GOAWAY`.
const GOAWAY_TIMEOUT: Duration = Duration::from_secs(2);
/// About what `h2` keeps, in KiB, for a connection, and for each stream that has ever been open on
/// it at the same time.
const CONNECTION_COST: usize = 32;
const STREAM_COST: usize = 2;

struct Http2Driver<'a> {
    /// Each exchange under way holds one reference.
    client: &'a Rc<Multiplexed>,
    connection: ServerConnection,
    stream: &'a Corked,
    unsent: Rc<Unsent>,
    timer: &'a mut Timer,
    task: &'a TaskHandle,
    /// The most streams that have been open at once.
    peak_streams: usize,
    going_away: bool,
}

enum Ending {
    Finished,
    /// To make room, with no stream open.
    Evicted,
    /// To make room, whatever it had under way.
    Cut,
}

pub async fn serve(
    mut conn: ClientConnection,
    stream: Stream,
    (timer, task): (&mut Timer, &TaskHandle),
) {
    conn.learn_local_address(&stream);
    task.hold(Usage::new(CONNECTION_COST, 0));
    let client = Multiplexed::new(conn, task).await;
    let stream = Corked::new(stream);
    let ending = serve_streams(&client, &stream, timer, task).await;
    task.hold(Usage::default());
    let Some(stream) = &mut stream.into_stream() else {
        return;
    };
    match ending {
        Ok(Ending::Cut) => return,
        Ok(Ending::Evicted) => {
            let stall = client.conn.frontend.snapshot().plan.settings.timeouts.stall;
            // Its place is free at once. A slow client may still be reading its last response.
            drop(client);
            stream.stop_batching();
            let (now, flushing) = (clock::now(), poll_fn(|cx| stream.poll_flush(cx)));
            task.awaiting_client(now, timer.limit(now.deadline(stall), flushing))
                .await;
        }
        Err(error @ TransportError::Malformed(_)) => client.conn.log_failure(&blame::client(error)),
        // A connection that merely breaks is a failure only of the exchanges on it, which say so.
        Ok(Ending::Finished) | Err(_) => {}
    }
    // A client acknowledges what it reads, and the kernel may still hold the end of a response.
    discard::close(stream, (timer, task)).await;
}

async fn serve_streams(
    client: &Rc<Multiplexed>,
    stream: &Corked,
    timer: &mut Timer,
    task: &TaskHandle,
) -> Result<Ending, TransportError> {
    let (settings, since) = (
        client.conn.frontend.snapshot().plan.settings.clone(),
        client.conn.active_at.get(),
    );
    let deadline = since.deadline(settings.timeouts.header);
    let accepting = timer.limit(
        deadline,
        http2::accept(stream.clone(), settings.max_header_size),
    );
    drop(settings);
    let Some(Some(Ok(connection))) = Box::pin(task.awaiting_client(since, accepting)).await else {
        return Ok(Ending::Finished);
    };
    let mut driver = Http2Driver {
        client,
        connection,
        stream,
        unsent: Rc::default(),
        timer,
        task,
        peak_streams: 0,
        going_away: false,
    };
    poll_fn(|cx| driver.poll(cx)).await
}

impl Http2Driver<'_> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Ending, TransportError>> {
        let conn = &self.client.conn;
        loop {
            if conn.frontend.is_closing() {
                self.go_away();
            }
            let (mut open, mut refused) = (self.client.exchanges(), false);
            let was_idle = open == 0;
            while let Poll::Ready(stream) = self.connection.poll_accept(cx) {
                let Some((request, responder)) = stream.transpose()? else {
                    return Poll::Ready(Ok(Ending::Finished));
                };
                open = (open + 1).min(MOST_CLIENT_STREAMS as usize);
                if open > self.peak_streams {
                    self.peak_streams = open;
                    self.task
                        .hold(Usage::new(CONNECTION_COST + STREAM_COST * open, 0));
                }
                refused |= !self.accept(request, responder);
            }
            let is_sent = self.stream.send(cx)?;
            let awaits_reader = !is_sent || self.unsent.bytes() > 0;
            let (busy, fresh) = (self.client.exchanges() > 0, self.peak_streams == 0);
            // Only closing it frees what a flood of streams has made `h2` set aside.
            let floods = refused && was_idle && budget::memory().reaches(Level::Full);
            if floods || self.client.is_evicted(self.task, fresh || awaits_reader) {
                // The `GOAWAY` tells the client that it may send its next request elsewhere.
                self.connection.abrupt_shutdown(h2::Reason::NO_ERROR);
                let _ = self.connection.poll_closed(cx);
                let cuts = floods || busy || self.unsent.bytes() > 0;
                return Poll::Ready(Ok(if cuts { Ending::Cut } else { Ending::Evicted }));
            }
            let timeouts = conn.frontend.snapshot().plan.settings.timeouts;
            let timeout = match (self.going_away, fresh) {
                // What is left of finished exchanges is waiting for the client to take it.
                (true, _) if !busy && (!is_sent || self.connection.has_streams()) => timeouts.stall,
                (true, _) => Some(GOAWAY_TIMEOUT),
                (false, true) => timeouts.header,
                (false, false) => timeouts.idle,
            };
            let deadline = conn.active_at.get().deadline(timeout);
            ready!(self.task.poll_deadline(cx, self.timer, deadline));
            match (busy, self.going_away) {
                (true, _) => conn.active_at.set(clock::now()),
                (false, false) => self.go_away(),
                (false, true) => return Poll::Ready(Ok(Ending::Finished)),
            }
        }
    }

    /// `h2` sends `GOAWAY` in two steps, a round trip apart, so that no stream on its way is lost.
    fn go_away(&mut self) {
        if !std::mem::replace(&mut self.going_away, true) {
            self.connection.graceful_shutdown();
            self.stream.stop_batching();
            self.client.conn.active_at.set(clock::now());
        }
    }

    /// False if the budget has no room for the stream.
    fn accept(&mut self, request: http::Request<RecvStream>, mut responder: Responder) -> bool {
        match self.client.admit(|| streams::is_grpc(request.headers())) {
            Admission::Serve => {
                let opened = Opened::Http2(request, responder, self.unsent.clone());
                streams::serve(self.client.clone(), opened);
            }
            Admission::Reject => responder.send_reset(h2::Reason::REFUSED_STREAM),
            Admission::Refuse(head) => {
                http2::refuse(responder, &head);
                return false;
            }
        }
        true
    }
}
