//! A TCP session: greet the client, find it a backend, and relay until both sides have ended.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use super::View;
use super::account::Account;
use super::dispatch::{Dispatch, Keys, Waiter};
use super::tunnel::Tunnel;
use super::visitor::{Unserved, Visitor};
use crate::balance::Lease;
use crate::failure::{Failure, Reason, Side};
use crate::net::{Alarm, Stream, clock};

struct Session {
    visitor: Visitor,
    client: Stream,
    alarm: Alarm,
    account: Account,
}

struct Relay {
    backend: Stream,
    lease: Lease,
    tunnel: Tunnel,
}

pub fn spawn(visitor: Visitor, client: Stream) {
    let (seat, view) = (visitor.site.enrol(), visitor.site.view());
    let account = Account::open(visitor.client.peer, visitor.active_at.get());
    let mut session = Session {
        visitor,
        client,
        alarm: Alarm::default(),
        account,
    };
    tokio::task::spawn_local(async move {
        seat.take().await;
        // Boxed, so that a quiet session doesn't keep the memory that opening it took.
        let mut relay = match Box::pin(session.open(&view)).await {
            Ok(relay) => relay,
            Err(Unserved::Silent) => return,
            Err(Unserved::Failed(failure)) => return session.refuse(&view, &failure),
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
                &mut session.alarm,
                lease,
            )
        });
        let failure = result.await.err();
        session.close(&view, &relay, failure);
    });
}

impl Session {
    async fn open(&mut self, view: &View) -> Result<Relay, Unserved> {
        let Session {
            visitor,
            client,
            alarm,
            account,
        } = self;
        let policy = &view.plan.policy;
        let greeted = visitor
            .greet(view, client, alarm, policy.needs_server_name())
            .await;
        account.client = visitor.client.peer;
        let server_name = greeted?;
        if view.needs_local_address {
            visitor.learn_local_address(client);
        }
        account.opened = clock::now();
        let (route, forward) =
            policy.decide_stream(server_name.as_deref(), account.client, account.opened);
        account.route = Some(route);
        let forward = forward?;

        let mut dispatch = Dispatch::new(visitor, view, &forward, account);
        let mut waiter = Waiting { client, alarm };
        loop {
            let mut lease = dispatch.lease(&mut waiter, Keys::default()).await?;
            let (backend, dialect) = (lease.backend(), dispatch.dialect());
            match dispatch
                .connect(&mut waiter, backend, dispatch.dial(backend, &dialect))
                .await
            {
                Ok(backend) => {
                    let (latency, now) = dispatch.answered();
                    lease.succeeded(latency, now);
                    let tunnel =
                        Tunnel::new(now, view.plan.settings.timeouts.stall, forward.stream_idle);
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

    fn refuse(&mut self, view: &View, failure: &Failure) {
        let is_probe = failure.reason == Reason::ClientGone && self.client.input.is_empty();
        if !is_probe {
            self.account
                .close(&self.visitor.site, view, None, Some(failure));
        }
    }

    fn close(&mut self, view: &View, relay: &Relay, failure: Option<Failure>) {
        let account = &mut self.account;
        relay.tunnel.settle(account, &relay.lease);
        let is_probe = account.bytes_in == 0
            && failure.as_ref().map_or(account.bytes_out == 0, |failure| {
                failure.reason == Reason::ClientGone
            });
        if !is_probe {
            account.close(&self.visitor.site, view, None, failure.as_ref());
        }
    }
}

struct Waiting<'a> {
    client: &'a mut Stream,
    alarm: &'a mut Alarm,
}

impl Waiter for Waiting<'_> {
    fn alarm(&mut self) -> &mut Alarm {
        self.alarm
    }

    /// Only a reset counts: a client that has closed its sending half may still want the reply.
    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match ready!(self.client.poll_read_ahead(cx)) {
            Ok(()) => Poll::Pending,
            Err(_) => Poll::Ready(()),
        }
    }
}
