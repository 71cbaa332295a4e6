//! A TCP session: greet the client, find it a backend, and relay until both sides have ended.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use super::FrontendSnapshot;
use super::client::{ClientConnection, HandshakeError};
use super::dispatch::{Dispatch, Keys, Waiter};
use super::record::RequestRecord;
use super::tunnel::Tunnel;
use crate::balance::Lease;
use crate::failure::{Failure, Reason, Side};
use crate::net::{Stream, Timer, clock};

struct TcpSession {
    conn: ClientConnection,
    client: Stream,
    timer: Timer,
    record: RequestRecord,
}

struct Relay {
    backend: Stream,
    lease: Lease,
    tunnel: Tunnel,
}

pub fn spawn(conn: ClientConnection, client: Stream) {
    let (task, snapshot) = (conn.frontend.register(), conn.frontend.snapshot());
    let record = RequestRecord::open(conn.client.peer, conn.active_at.get());
    let mut session = TcpSession {
        conn,
        client,
        timer: Timer::default(),
        record,
    };
    tokio::task::spawn_local(async move {
        task.take().await;
        // Boxed, so that a quiet session doesn't keep the memory that opening it took.
        let mut relay = match Box::pin(session.open(&snapshot)).await {
            Ok(relay) => relay,
            Err(HandshakeError::Silent) => return,
            Err(HandshakeError::Failed(failure)) => return session.refuse(&snapshot, &failure),
        };
        let result = poll_fn(|cx| {
            let Relay {
                backend,
                lease,
                tunnel,
            } = &mut relay;
            tunnel.poll(
                cx,
                (&mut session.client, backend),
                &mut session.timer,
                lease,
            )
        });
        let failure = result.await.err();
        session.close(&snapshot, &relay, failure);
    });
}

impl TcpSession {
    async fn open(&mut self, snapshot: &FrontendSnapshot) -> Result<Relay, HandshakeError> {
        let TcpSession {
            conn,
            client,
            timer,
            record,
        } = self;
        let policy = &snapshot.plan.policy;
        let handshaken = conn
            .handshake(snapshot, client, timer, policy.needs_server_name())
            .await;
        record.client = conn.client.peer;
        let server_name = handshaken?;
        if snapshot.needs_local_address {
            conn.learn_local_address(client);
        }
        record.opened = clock::now();
        let (route, forward) =
            policy.decide_stream(server_name.as_deref(), record.client, record.opened);
        record.route = Some(route);
        let forward = forward?;

        let mut dispatch = Dispatch::new(conn, snapshot, &forward, record);
        let mut waiter = Waiting { client, timer };
        loop {
            let mut lease = dispatch.lease(&mut waiter, Keys::default()).await?;
            let (backend, connect_options) = (lease.backend(), dispatch.connect_options());
            match dispatch
                .connect(
                    &mut waiter,
                    backend,
                    dispatch.dial(backend, &connect_options),
                )
                .await
            {
                Ok(backend) => {
                    let (latency, now) = dispatch.answered();
                    lease.succeeded(latency, now);
                    let tunnel = Tunnel::new(
                        now,
                        snapshot.plan.settings.timeouts.stall,
                        forward.stream_idle,
                    );
                    return Ok(Relay {
                        backend,
                        lease,
                        tunnel,
                    });
                }
                Err(failure) => {
                    dispatch.report(&mut lease, &failure);
                    if failure.side != Side::Backend || !dispatch.retry(&lease, false) {
                        return Err(failure.into());
                    }
                }
            }
        }
    }

    fn refuse(&mut self, snapshot: &FrontendSnapshot, failure: &Failure) {
        let is_probe = failure.reason == Reason::ClientGone && self.client.input.is_empty();
        if !is_probe {
            self.record
                .close(&self.conn.frontend, snapshot, None, Some(failure));
        }
    }

    fn close(&mut self, snapshot: &FrontendSnapshot, relay: &Relay, failure: Option<Failure>) {
        let record = &mut self.record;
        relay.tunnel.add_to_record(record, &relay.lease);
        let is_probe = record.bytes_in == 0
            && failure.as_ref().map_or(record.bytes_out == 0, |failure| {
                failure.reason == Reason::ClientGone
            });
        if !is_probe {
            record.close(&self.conn.frontend, snapshot, None, failure.as_ref());
        }
    }
}

struct Waiting<'a> {
    client: &'a mut Stream,
    timer: &'a mut Timer,
}

impl Waiter for Waiting<'_> {
    fn timer(&mut self) -> &mut Timer {
        self.timer
    }

    /// Only a reset counts: a client that has closed its sending half may still want the reply.
    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match ready!(self.client.poll_read_ahead(cx)) {
            Ok(()) => Poll::Pending,
            Err(_) => Poll::Ready(()),
        }
    }
}
