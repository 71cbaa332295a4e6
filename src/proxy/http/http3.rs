//! A client's HTTP/3 connection: each stream is an exchange, in a task of its own.

use std::cell::Cell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Method;
use http::header::CONTENT_LENGTH;

use super::streams::{self, Admission, Multiplexed, Opened};
use crate::failure::{Failure, Reason};
use crate::message::Request;
use crate::net::budget::{self, Level};
use crate::net::quic::{self, Attempt, ConnectionError};
use crate::net::{Timer, clock, tls};
use crate::proxy::client::ClientConnection;
use crate::proxy::overload::Usage;
use crate::proxy::tasks::TaskHandle;
use crate::proxy::{FrontendSnapshot, Permit, WorkerFrontend, blame};
use crate::time::Time;
use crate::wire::TransportError;
use crate::wire::http3::{self, ClientStream, ServerConnection};

/// How long after the first `GOAWAY` a request that was on its way is still taken.
const GOAWAY_GRACE: Duration = Duration::from_secs(2);
/// A connection with requests under way is pinged three times in its client's idle timeout, within
/// these bounds. Routers forget a silent one after 30 s.
const SHORTEST_PING_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_PING_INTERVAL: Duration = Duration::from_secs(10);
/// QUIC's own timeout is this much above the idle timeout, so it finds only clients that are gone.
const SILENCE_MARGIN: Duration = Duration::from_secs(30);
/// It stands for an idle timeout that is off: nothing else notices a client that has vanished.
const LONGEST_IDLE: Duration = Duration::from_secs(3600);
/// How long the end of a stream may trail a head that announces no body.
const END_WAIT: Duration = Duration::from_millis(500);
/// About what quinn, rustls and `h3` keep, in KiB, for a connection, and for each stream that has
/// ever been open on it at the same time.
const CONNECTION_COST: usize = 60;
const STREAM_COST: usize = 1;

/// Serves a new connection in a task of its own. It goes away once `closing` is set.
pub fn spawn(
    frontend: &Rc<WorkerFrontend>,
    attempt: Attempt,
    permit: Permit,
    closing: Rc<Cell<bool>>,
) {
    let snapshot = frontend.snapshot();
    let Some(terminator) = &snapshot.plan.tls else {
        return attempt.refuse();
    };
    let mut tls = rustls::ServerConfig::clone(&terminator.config());
    tls.alpn_protocols = vec![http3::ALPN.into()];
    let idle = snapshot.plan.settings.timeouts.idle.unwrap_or(LONGEST_IDLE);
    let limits = http3::limits(idle.saturating_add(SILENCE_MARGIN));

    let mut conn = ClientConnection::new(frontend.clone(), attempt.peer, permit, clock::now());
    conn.set_local(attempt.local());
    let mut quic = match attempt.accept(tls, limits, snapshot.counters.meter()) {
        Ok(quic) => quic,
        Err(error) => return conn.log_failure(&failed_handshake(error)),
    };
    let task = frontend.register_connection(conn.client.peer);
    task.hold(Usage::new(CONNECTION_COST, 0));
    tokio::task::spawn_local(async move {
        task.attach().await;
        let mut timer = Timer::default();
        match handshake(&mut conn, &mut quic, (&mut timer, &task)).await {
            Ok(()) if quic.connection.is_closed() => drop(conn),
            Ok(()) => serve(conn, &mut quic, (&mut timer, &task), &closing).await,
            Err(failure) => { conn }.log_failure(&failure),
        }
        quic.close(http3::NO_ERROR);
        drop(task);
        if !budget::memory().reaches(Level::Half) {
            let _charge = budget::Charge::new(CONNECTION_COST * 1024);
            quic.linger(&mut timer).await;
        }
    });
}

async fn handshake(
    conn: &mut ClientConnection,
    quic: &mut quic::Driver,
    (timer, task): (&mut Timer, &TaskHandle),
) -> Result<(), Failure> {
    let since = conn.active_at.get();
    let deadline = since.deadline(conn.frontend.snapshot().plan.settings.timeouts.header);
    let handshake = timer.limit(deadline, poll_fn(|cx| quic.poll_handshake(cx)));
    (task.awaiting_client(since, handshake).await)
        .ok_or_else(blame::evicted)?
        .ok_or_else(blame::late_head)?
        .map_err(failed_handshake)?;
    conn.set_certificate(quic.connection.certificates().first());
    conn.client.tls = true;
    Ok(())
}

fn failed_handshake(error: ConnectionError) -> Failure {
    let failed = |what: &str, code: u64| {
        let cause = match code {
            0x100..=0x1ff => tls::describe_alert((code as u8).into()),
            _ => format!("QUIC error {code}"),
        };
        Failure::new(Reason::BadRequest, format!("{what}: {cause}"))
    };
    match error {
        ConnectionError::TransportError(error) => {
            failed("the QUIC handshake failed", error.code.into())
        }
        ConnectionError::ConnectionClosed(close) if u64::from(close.error_code) >= 0x100 => failed(
            "the client refused the QUIC handshake",
            close.error_code.into(),
        ),
        ConnectionError::TimedOut => blame::late_head(),
        _ => blame::client(TransportError::Closed),
    }
}

async fn serve(
    conn: ClientConnection,
    quic: &mut quic::Driver,
    (timer, task): (&mut Timer, &TaskHandle),
    closing: &Cell<bool>,
) {
    let max_head = conn.frontend.snapshot().plan.settings.max_header_size;
    let connection = match ServerConnection::new(quic.connection.clone(), max_head) {
        Ok(connection) => connection,
        Err(error) => return conn.log_failure(&blame::client(error)),
    };
    conn.frontend.snapshot().counters.http3_opened();
    let patience = quic.connection.client_timeout().unwrap_or(Duration::MAX);
    let mut driver = Http3Driver {
        ping_interval: (patience / 3).clamp(SHORTEST_PING_INTERVAL, LONGEST_PING_INTERVAL),
        pinged_at: conn.active_at.get(),
        client: Multiplexed::new(conn, task).await,
        connection,
        quic,
        timer,
        task,
        closing,
        peak_streams: 0,
        unacked: 0,
        going_away_since: Time::NEVER,
    };
    // A connection that merely breaks is a failure only of the exchanges on it, which say so.
    if let Err(error) = poll_fn(|cx| driver.poll(cx)).await {
        driver.client.conn.log_failure(&blame::client(error));
    }
}

struct Http3Driver<'a> {
    client: Rc<Multiplexed>,
    connection: Rc<ServerConnection>,
    quic: &'a mut quic::Driver,
    timer: &'a mut Timer,
    task: &'a TaskHandle,
    closing: &'a Cell<bool>,
    /// The most streams that have been open at once.
    peak_streams: usize,
    /// As of the last poll. A change shows that the client is taking its responses.
    unacked: usize,
    pinged_at: Time,
    ping_interval: Duration,
    going_away_since: Time,
}

impl Http3Driver<'_> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        let now = clock::now();
        match self.quic.receive(now) {
            Ok(()) => {}
            Err(ConnectionError::TransportError(_)) => {
                let cause = "the peer broke the rules of QUIC";
                return Poll::Ready(Err(TransportError::Malformed(cause)));
            }
            Err(_) => return Poll::Ready(Ok(())),
        }
        let floods = self.accept_streams(now);
        let usage = Usage::new(CONNECTION_COST + STREAM_COST * self.peak_streams, 0);
        self.task.hold(Usage {
            memory: usage.memory + self.quic.connection.settle_unread(),
            ..usage
        });

        let is_sending = self.quic.connection.is_sending();
        let evicted = (self.client).is_evicted(self.task, self.peak_streams == 0 || is_sending);
        let is_over = floods || evicted || self.poll_timeouts(cx, now, is_sending).is_ready();
        if is_over {
            // It tells the client that it may send its next request elsewhere.
            self.connection.accept_no_more();
        }
        self.connection.poll_control(cx)?;
        self.quic.transmit(cx);
        match is_over {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }

    /// True if the client floods a proxy that has no memory left.
    fn accept_streams(&mut self, now: Time) -> bool {
        let (was_idle, mut refused) = (self.client.exchanges() == 0, false);
        while let Some(mut stream) = self.connection.accept() {
            self.peak_streams = self.peak_streams.max(self.client.exchanges() + 1);
            self.client.conn.active_at.set(now);
            match self.client.admit(|| false) {
                Admission::Serve => {
                    streams::serve(self.client.clone(), Opened::Http3(stream.into()))
                }
                Admission::Reject => stream.reject(),
                Admission::Refuse(response) => {
                    stream.refuse(&response);
                    refused = true;
                }
            }
        }
        refused && was_idle && budget::memory().reaches(Level::Full)
    }

    /// Ready once the connection is to close.
    fn poll_timeouts(&mut self, cx: &mut Context<'_>, now: Time, is_sending: bool) -> Poll<()> {
        let (conn, quic) = (&self.client.conn, &self.quic.connection);
        if std::mem::replace(&mut self.unacked, quic.unacked()) != self.unacked {
            conn.active_at.set(now);
        }
        let timeouts = conn.frontend.snapshot().plan.settings.timeouts;
        let (busy, since) = (self.client.exchanges() > 0, conn.active_at.get());
        let unused_at = match (busy || is_sending, self.peak_streams == 0) {
            (true, _) => Time::NEVER,
            (false, true) => since.deadline(timeouts.header),
            (false, false) => since.deadline(timeouts.idle.or(Some(LONGEST_IDLE))),
        };
        let should_go = now >= unused_at || self.closing.get() || conn.frontend.is_closing();
        if should_go && self.going_away_since == Time::NEVER {
            self.going_away_since = now;
            self.connection.go_away();
        }
        let last_call = self.going_away_since + GOAWAY_GRACE;
        if now >= last_call {
            self.connection.accept_no_more();
        }
        if busy && now >= self.pinged_at + self.ping_interval {
            self.pinged_at = now;
            quic.ping();
        }
        let deadline = match (busy, is_sending) {
            (true, _) => self.pinged_at + self.ping_interval,
            // What is left of finished exchanges is waiting for the client to take it.
            (false, true) => since.deadline(timeouts.stall),
            (false, false) if last_call == Time::NEVER => unused_at,
            (false, false) => last_call,
        };
        if now >= deadline {
            return Poll::Ready(());
        }
        let next = if now < last_call {
            deadline.min(last_call)
        } else {
            deadline
        };
        if self.timer.poll(cx, next).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Drop for Http3Driver<'_> {
    fn drop(&mut self) {
        self.client.conn.frontend.snapshot().counters.http3_closed();
    }
}

/// Waits for a stream's head, in the stream's own task. `None` if no request has come of it.
pub async fn read_request(
    stream: &mut ClientStream,
    snapshot: &FrontendSnapshot,
    (timer, task): (&mut Timer, &TaskHandle),
) -> Option<(Result<Request, Failure>, streams::Asked)> {
    let (settings, mut began) = (&snapshot.plan.settings, None);
    let head = poll_fn(|cx| match stream.poll_head(cx) {
        Poll::Ready(head) => Poll::Ready(head.map_err(blame::client)),
        Poll::Pending => {
            let since = *began.get_or_insert_with(clock::now);
            if task.is_evicted_if_stalled(since) {
                return Poll::Ready(Err(blame::evicted()));
            }
            let late = timer.poll(cx, since.deadline(settings.timeouts.header));
            late.map(|()| Err(blame::late_head()))
        }
    });
    let head = match head.await {
        Ok(head) => head,
        Err(failure) if failure.reason == Reason::ClientGone => return None,
        Err(_) if !stream.has_begun() => {
            stream.reject();
            return None;
        }
        Err(failure) => return Some((Err(failure), streams::Asked::default())),
    };
    // Only the stream's end says that there is no body, and it may come in a later packet. Taken for
    // an upload, a `GET` would reach its backend chunked.
    let may_upload = matches!(head.method, Method::POST | Method::PUT | Method::PATCH)
        || head.headers.contains_key(CONTENT_LENGTH);
    let mut until = None;
    let peeked = poll_fn(|cx| match stream.poll_data(cx) {
        Poll::Pending if may_upload => Poll::Ready(Ok(())),
        Poll::Pending => {
            let until = *until.get_or_insert_with(|| clock::now() + END_WAIT);
            timer.poll(cx, until).map(Ok)
        }
        ready => ready,
    });
    let request = (peeked.await).and_then(|()| stream.request(&head, settings.max_header_size));
    let asked = streams::Asked::new(&head.method, &head.headers);
    Some((request.map_err(blame::client), asked))
}
