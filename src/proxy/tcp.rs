//! A TCP session: read what the client says first, find it a backend, and relay until both sides have ended.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use super::client::{ClientConnection, HandshakeError};
use super::dispatch::{Dispatch, Keys, Work};
use super::overload::{Resource, Usage};
use super::record::RequestRecord;
use super::tasks::TaskHandle;
use super::tunnel::Tunnel;
use super::wait::Waiter;
use super::{FrontendSnapshot, blame};
use crate::balance::Lease;
use crate::failure::{Failure, Reason, Side};
use crate::net::{Stream, Timer, clock};
use crate::policy::{NewSession, Places};
use crate::time::Time;

struct TcpSession {
    conn: ClientConnection,
    client: Stream,
    timer: Timer,
    task: TaskHandle,
    record: RequestRecord,
}

struct Relay {
    backend: Stream,
    lease: Lease,
    tunnel: Tunnel,
    _places: Option<Box<Places>>,
}

pub fn spawn(conn: ClientConnection, client: Stream) {
    let (task, snapshot) = (
        conn.frontend.register_connection(conn.client.peer),
        conn.frontend.snapshot(),
    );
    let record = RequestRecord::open(conn.client.peer, conn.active_at.get());
    let mut session = TcpSession {
        conn,
        client,
        timer: Timer::default(),
        task,
        record,
    };
    tokio::task::spawn_local(async move {
        session.task.attach().await;
        // A quiet session keeps none of the memory that opening it took.
        let mut relay = match Box::pin(session.open(&snapshot)).await {
            Ok(relay) => relay,
            Err(HandshakeError::Silent) => return,
            Err(HandshakeError::Failed(failure)) => return session.refuse(&snapshot, &failure),
        };
        session.timer = Timer::default();
        let result = poll_fn(|cx| {
            let Relay {
                backend,
                lease,
                tunnel,
                ..
            } = &mut relay;
            tunnel.poll(
                cx,
                (&mut session.client, backend),
                (&mut session.timer, &session.task),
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
            task,
            record,
        } = self;
        let policy = &snapshot.plan.policy;
        let handshake = conn.handshake(snapshot, client, timer, policy.needs_server_name());
        let outcome = task.awaiting_client(record.opened, handshake).await;
        record.client = conn.client.peer;
        let server_name = outcome.ok_or_else(blame::evicted)??;
        if snapshot.needs_local_address {
            conn.learn_local_address(client);
        }
        record.opened = clock::now();
        task.begin(record.client, Usage::SESSION);
        record.certificate.clone_from(&conn.client.certificate);
        let (route, admitted) = policy.route_stream(&NewSession {
            server_name: server_name.as_deref(),
            client: &conn.client,
            now: record.opened,
            is_usable: &|pool| snapshot.is_usable(pool),
            dry_run: false,
        });
        record.route = Some(route);
        let (forward, places) = admitted?;

        let mut connecting = Connecting {
            client,
            timer,
            deadline: forward.deadline,
        };
        if Resource::Memory.is_short() {
            (connecting.wait_for_room(&conn.frontend, Resource::Memory, record.client)).await?;
        }
        let now = record.opened;
        let mut dispatch = Dispatch::new(conn, snapshot, &forward, record, now);
        let (lease, (backend, now)) = dispatch.run(&mut connecting).await?;
        let stall = snapshot.plan.settings.timeouts.stall;
        Ok(Relay {
            backend,
            lease,
            tunnel: Tunnel::new(now, stall, forward.stream_idle),
            _places: places,
        })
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

/// A session that has no backend yet.
struct Connecting<'a> {
    client: &'a mut Stream,
    timer: &'a mut Timer,
    deadline: Time,
}

impl Work for Connecting<'_> {
    /// The connection, and when it was made.
    type Answer = (Stream, Time);

    fn waiter(&mut self) -> &mut impl Waiter {
        self
    }

    fn keys(&self) -> Keys<'_> {
        Keys::default()
    }

    async fn attempt(
        &mut self,
        dispatch: &mut Dispatch<'_>,
        mut lease: Lease,
    ) -> (Lease, Result<Self::Answer, Failure>) {
        let (to, backend) = (dispatch.to, lease.backend());
        let options = to.connect_options();
        let connected = to.connect(self, backend, to.dial(backend, &options)).await;
        let answer = connected.map(|stream| {
            let now = clock::now();
            lease.succeeded(
                dispatch.attempts.answered(to.pool, dispatch.record, now),
                now,
            );
            (stream, now)
        });
        (lease, answer)
    }

    fn wants_retry(&self, outcome: &Result<Self::Answer, Failure>) -> bool {
        outcome.as_ref().is_err_and(|it| it.side == Side::Backend)
    }
}

impl Waiter for Connecting<'_> {
    fn timer(&mut self) -> &mut Timer {
        self.timer
    }

    fn deadline(&self) -> Time {
        self.deadline
    }

    /// Only a reset counts: a client that has closed its sending half may still want the reply.
    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<Failure> {
        match ready!(self.client.poll_read_ahead(cx)) {
            Ok(()) => Poll::Pending,
            Err(error) => Poll::Ready(blame::client(error.into())),
        }
    }
}
