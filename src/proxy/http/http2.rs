//! A client's HTTP/2 connection: each stream is an exchange, in a task of its own.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;

use super::{discard, streams};
use crate::net::{Stream, Timer, clock};
use crate::proxy::blame;
use crate::proxy::client::ClientConnection;
use crate::proxy::record::RequestRecord;
use crate::wire::TransportError;
use crate::wire::http2::{self, MOST_CLIENT_STREAMS, ServerConnection};

/// How long a client with no streams has to acknowledge a `GOAWAY`.
const GOAWAY_TIMEOUT: Duration = Duration::from_secs(2);

struct Http2Driver<'a> {
    /// Each exchange under way holds one reference.
    conn: &'a Rc<ClientConnection>,
    connection: ServerConnection<'a>,
    timer: &'a mut Timer,
    /// No stream has been opened yet.
    fresh: bool,
    going_away: bool,
}

pub async fn serve(mut conn: ClientConnection, stream: &mut Stream, timer: &mut Timer) {
    conn.learn_local_address(stream);
    let conn = Rc::new(conn);
    // A connection that merely breaks is a failure only of the exchanges on it, which say so.
    if let Err(error @ TransportError::Malformed(_)) = serve_streams(&conn, stream, timer).await {
        let ClientConnection {
            frontend, client, ..
        } = &*conn;
        let record = RequestRecord::open(client.peer, clock::now());
        record.close(
            frontend,
            &frontend.snapshot(),
            None,
            Some(&blame::client(error)),
        );
    }
    // A client acknowledges what it reads, and the kernel may still hold the end of a response.
    discard::close(stream, timer).await;
}

async fn serve_streams(
    conn: &Rc<ClientConnection>,
    stream: &mut Stream,
    timer: &mut Timer,
) -> Result<(), TransportError> {
    let settings = conn.frontend.snapshot().plan.settings.clone();
    let deadline = conn.active_at.get().deadline(settings.timeouts.header);
    let accepting = http2::accept(stream, settings.max_header_size);
    drop(settings);
    let Some(Ok(connection)) = Box::pin(timer.limit(deadline, accepting)).await else {
        return Ok(());
    };
    let mut driver = Http2Driver {
        conn,
        connection,
        timer,
        fresh: true,
        going_away: false,
    };
    poll_fn(|cx| driver.poll(cx)).await
}

impl Http2Driver<'_> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        loop {
            if self.conn.frontend.is_closing() {
                self.go_away();
            }
            while let Poll::Ready(stream) = self.connection.poll_accept(cx) {
                let Some((request, responder)) = stream.transpose()? else {
                    return Poll::Ready(Ok(()));
                };
                self.accept(request, responder);
            }
            let timeouts = self.conn.frontend.snapshot().plan.settings.timeouts;
            let exchanges = Rc::strong_count(self.conn) > 1;
            let timeout = match (self.going_away, self.fresh) {
                // What is left of finished exchanges is waiting for the client to take it.
                (true, _) if !exchanges && self.connection.has_streams() => timeouts.stall,
                (true, _) => Some(GOAWAY_TIMEOUT),
                (false, true) => timeouts.header,
                (false, false) => timeouts.idle,
            };
            std::task::ready!(
                self.timer
                    .poll(cx, self.conn.active_at.get().deadline(timeout))
            );
            match (exchanges, self.going_away) {
                (true, _) => self.conn.active_at.set(clock::now()),
                (false, false) => self.go_away(),
                (false, true) => return Poll::Ready(Ok(())),
            }
        }
    }

    /// `h2` sends `GOAWAY` in two steps, a round trip apart, so that no stream on its way is lost.
    fn go_away(&mut self) {
        if !std::mem::replace(&mut self.going_away, true) {
            self.connection.graceful_shutdown();
            self.conn.active_at.set(clock::now());
        }
    }

    fn accept(&mut self, request: http::Request<RecvStream>, mut responder: SendResponse<Bytes>) {
        self.fresh = false;
        // A stream that its client resets stops counting at once, but its task has yet to end.
        if Rc::strong_count(self.conn) > 2 * MOST_CLIENT_STREAMS as usize {
            return responder.send_reset(h2::Reason::REFUSED_STREAM);
        }
        streams::serve(self.conn.clone(), request, responder);
    }
}
