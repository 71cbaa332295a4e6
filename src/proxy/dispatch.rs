//! Getting a backend, and another after a failure: the same for HTTP and TCP.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::client::ClientConnection;
use super::record::RequestRecord;
use super::{ConnectOptions, FrontendSnapshot, WorkerFrontend, WorkerPool, blame};
use crate::balance::{self, Acquired, Backend, Lease, Ticket, Tried};
use crate::failure::{Failure, Reason, Side};
use crate::net::proxy_protocol::{self, Addresses};
use crate::net::{Stream, Timer, clock};
use crate::policy::Forward;
use crate::time::Time;
use crate::upstream;

/// A client that is waiting for a backend.
pub trait Waiter {
    fn timer(&mut self) -> &mut Timer;

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()>;
}

/// The values that a pool hashes or sticks by.
#[derive(Clone, Copy, Default)]
pub struct Keys<'a> {
    pub hash: Option<&'a [u8]>,
    pub sticky: Option<&'a [u8]>,
}

pub struct Dispatch<'a> {
    frontend: &'a WorkerFrontend,
    pub upstream: &'a WorkerPool,
    pub forward: &'a Forward,
    pub record: &'a mut RequestRecord,
    /// What the PROXY header says, if the pool sends one.
    pub announced: Option<Addresses>,
    tried: Tried,
    /// When the current attempt got its lease.
    pub began: Time,
    /// When it last sent some of a body: a client's slow upload is no latency of the backend's.
    pub uploaded: Time,
}

impl<'a> Dispatch<'a> {
    pub fn new(
        conn: &'a ClientConnection,
        snapshot: &'a FrontendSnapshot,
        forward: &'a Forward,
        record: &'a mut RequestRecord,
    ) -> Self {
        let upstream = snapshot.upstream(forward.pool);
        record.pool = Some(forward.pool);
        Dispatch {
            frontend: &conn.frontend,
            announced: upstream
                .plan
                .settings
                .proxy_protocol
                .and_then(|_| conn.addresses()),
            tried: Tried::new(),
            began: record.opened,
            uploaded: Time::ZERO,
            upstream,
            forward,
            record,
        }
    }

    /// A slot on a backend, after any wait in the queue and any pause before trying one again.
    pub async fn lease(
        &mut self,
        waiter: &mut impl Waiter,
        keys: Keys<'_>,
    ) -> Result<Lease, Failure> {
        let request = balance::Request {
            hash_key: keys.hash,
            sticky_key: keys.sticky,
            priority: self.forward.priority,
            deadline: self.forward.deadline,
            tried: &self.tried,
            ..balance::Request::new(self.record.client)
        };
        let acquired =
            self.upstream
                .handle
                .acquire(&request, self.began, &mut *self.frontend.rng());
        let lease = match acquired {
            Acquired::Lease(lease) => lease,
            Acquired::Queued(ticket) => Box::pin(self.queue(waiter, ticket)).await?,
            Acquired::Refused(failure) => return Err(failure),
        };
        if self.tried.contains(lease.backend().id()) {
            let pause = balance::backoff(self.tried.len(), &mut *self.frontend.rng());
            Box::pin(self.wait(waiter, self.began + pause, std::future::pending::<()>())).await?;
            self.began = clock::now();
        }
        if self.frontend.log().enabled() {
            self.record.backend = Some(lease.backend().clone());
        }
        Ok(lease)
    }

    async fn queue(
        &mut self,
        waiter: &mut impl Waiter,
        mut ticket: Ticket,
    ) -> Result<Lease, Failure> {
        let expires = ticket.expires();
        let answer = self
            .wait(waiter, expires, poll_fn(|cx| ticket.poll(cx, clock::now())))
            .await;
        let joined = std::mem::replace(&mut self.began, clock::now());
        self.record.waiting += self.began.since(joined);
        self.upstream.counters.queue_wait(self.began.since(joined));
        answer?.unwrap_or_else(|| Err(ticket.expire()))
    }

    /// Runs `work`, which makes a connection, within the pool's `connect` timeout.
    pub async fn connect<T>(
        &self,
        waiter: &mut impl Waiter,
        backend: &Backend,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let until = clock::now().deadline(self.upstream.plan.settings.timeouts.connect);
        let waited = self.wait(waiter, until, work).await;
        let made = waited.map_err(|failure| self.blame_for_deadline(failure, self.began))?;
        made.unwrap_or_else(|| {
            let cause = format!(
                "{}: no connection within the connect timeout",
                backend.address()
            );
            Err(Failure::new(Reason::ConnectTimeout, cause))
        })
    }

    pub fn connect_options(&self) -> Arc<ConnectOptions> {
        self.upstream.plan.latest_connect_options.load_full()
    }

    /// A new connection, with the dialect's PROXY header and TLS.
    pub async fn dial(
        &self,
        backend: &Backend,
        connect_options: &ConnectOptions,
    ) -> Result<Stream, Failure> {
        let announce = |version| proxy_protocol::encode(version, self.announced);
        let preamble = connect_options
            .proxy_protocol
            .map(announce)
            .unwrap_or_default();
        let keepalive = self.upstream.plan.settings.tcp_keepalive;
        let tls = connect_options
            .tls
            .as_ref()
            .map(|tls| (tls, backend.host()));
        let dial = async |address: &_| upstream::dial(address, keepalive, &preamble, tls).await;
        upstream::at_either_address(backend, dial).await
    }

    /// Holds a passed deadline against a backend that was waited for since `since`, if that was most
    /// of the time. Not so in gRPC, where the client may have chosen the deadline.
    pub fn blame_for_deadline(&self, mut failure: Failure, since: Time) -> Failure {
        let had_most = self.forward.deadline.since(since) > since.since(self.record.opened);
        if failure.reason == Reason::Deadline && had_most && !self.forward.grpc {
            failure.side = Side::Backend;
        }
        failure
    }

    /// `None` if `until` comes first. The client is looked at before `work`, so one that has left
    /// never goes further.
    async fn wait<T>(
        &self,
        waiter: &mut impl Waiter,
        until: Time,
        work: impl Future<Output = T>,
    ) -> Result<Option<T>, Failure> {
        let (mut work, deadline) = (pin!(work), self.forward.deadline);
        poll_fn(|cx| {
            if waiter.poll_gone(cx).is_ready() {
                return Poll::Ready(Err(blame::hung_up()));
            }
            if let Poll::Ready(done) = work.as_mut().poll(cx) {
                return Poll::Ready(Ok(Some(done)));
            }
            let passed = waiter.timer().poll(cx, until.min(deadline));
            passed.map(|()| {
                if until < deadline {
                    Ok(None)
                } else {
                    Err(blame::deadline())
                }
            })
        })
        .await
    }

    /// Notes that the backend has answered, or taken the connection. Gives how long it took, and the time.
    pub fn answered(&mut self) -> (Duration, Time) {
        let now = clock::now();
        let latency = now.since(self.began);
        self.record.at_backend = Some(latency);
        self.upstream.counters.backend_response(latency);
        (self.latency(now), now)
    }

    fn latency(&self, now: Time) -> Duration {
        now.since(self.began.max(self.uploaded))
    }

    /// Tells the pool of a failure on the lease's backend.
    pub fn report(&mut self, lease: &mut Lease, failure: &Failure) {
        let now = clock::now();
        lease.failed(failure, self.latency(now), now);
        self.record.backend = Some(lease.backend().clone());
        self.record.at_backend.get_or_insert(now.since(self.began));
    }

    /// Whether the pool's `retries` and budget allow another attempt after this one.
    pub fn retry(&mut self, lease: &Lease, sent: bool) -> bool {
        let now = clock::now();
        self.tried.add(lease, sent);
        let allowed =
            now < self.forward.deadline && self.upstream.handle.try_retry(&self.tried, now);
        if allowed {
            self.count_retry();
            (self.began, self.uploaded, self.record.at_backend) = (now, now, None);
        }
        allowed
    }

    pub fn count_retry(&mut self) {
        self.record.retries += 1;
        self.upstream.counters.retry();
    }
}
