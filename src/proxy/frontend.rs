//! A frontend and its pools as one worker sees them.
//!
//! Counts of references and of requests are the worker's own here, so that reading settings and
//! counting write no memory that another core has.

use std::cell::{Cell, RefCell, RefMut};
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::SmallRng;

use super::client::ClientConnection;
use super::record::RequestRecord;
use super::tasks::TaskHandle;
use super::worker::WorkerShared;
use super::{FrontendPlan, Permit, PoolPlan, http, tcp};
use crate::balance::Handle;
use crate::config::{PoolId, Protocol};
use crate::failure::{Failure, Reason};
use crate::net::{Socket, Stream, clock};
use crate::telemetry::{AccessWriter, FrontendCounters, PoolCounters};
use crate::time::Time;
use crate::upstream::Connections;

/// How long an idle client of a closing site has to send a last request. To close on it at once
/// would fail a request that is already on its way.
const CLOSE_GRACE: Duration = Duration::from_secs(2);

/// Outlasts reloads.
pub struct WorkerFrontend {
    shared: Rc<WorkerShared>,
    snapshot: RefCell<Rc<FrontendSnapshot>>,
    closing_since: Cell<Time>,
}

/// One version of the settings. Work keeps the view that it began with.
pub struct FrontendSnapshot {
    pub plan: Arc<FrontendPlan>,
    pub counters: FrontendCounters,
    upstreams: Rc<[WorkerPool]>,
    pub(super) needs_local_address: bool,
}

pub struct WorkerPool {
    pub plan: Arc<PoolPlan>,
    pub handle: Handle,
    pub counters: PoolCounters,
    pub(super) connections: Rc<Connections>,
}

impl WorkerFrontend {
    pub(super) fn new(
        shared: Rc<WorkerShared>,
        snapshot: Rc<FrontendSnapshot>,
    ) -> Rc<WorkerFrontend> {
        Rc::new(WorkerFrontend {
            shared,
            snapshot: RefCell::new(snapshot),
            closing_since: Cell::new(Time::NEVER),
        })
    }

    /// Serves a new, non-blocking connection in a task of its own.
    pub fn serve(self: &Rc<Self>, socket: TcpStream, peer: SocketAddr, permit: Permit) {
        let (snapshot, now) = (self.snapshot(), clock::now());
        let conn = ClientConnection::new(self.clone(), peer, permit, now);
        match Socket::accepted(socket, snapshot.counters.meter()).map(Stream::new) {
            Ok(stream) if snapshot.plan.settings.protocol == Protocol::Http => {
                http::spawn(conn, stream)
            }
            Ok(stream) => tcp::spawn(conn, stream),
            Err(error) => {
                let failure = Failure::new(Reason::LocalResources, error.to_string());
                RequestRecord::open(peer.ip(), now).close(self, &snapshot, None, Some(&failure));
            }
        }
    }

    pub fn snapshot(&self) -> Rc<FrontendSnapshot> {
        self.snapshot.borrow().clone()
    }

    pub(super) fn set_snapshot(&self, snapshot: Rc<FrontendSnapshot>) {
        self.snapshot.replace(snapshot);
    }

    pub(super) fn close(&self) {
        self.closing_since.update(|since| since.min(clock::now()));
    }

    pub(super) fn is_closing(&self) -> bool {
        self.closing_since.get() != Time::NEVER
    }

    /// When a client that has been idle since then is let go because the site is closing.
    pub(super) fn close_deadline(&self, idle_since: Time) -> Time {
        self.closing_since.get().max(idle_since) + CLOSE_GRACE
    }

    pub(super) fn register(&self) -> TaskHandle {
        self.shared.tasks.register()
    }

    pub(super) fn rng(&self) -> RefMut<'_, SmallRng> {
        self.shared.rng.borrow_mut()
    }

    pub fn log(&self) -> &AccessWriter {
        &self.shared.log
    }
}

impl FrontendSnapshot {
    pub(super) fn new(
        plan: Arc<FrontendPlan>,
        upstreams: Rc<[WorkerPool]>,
    ) -> Rc<FrontendSnapshot> {
        let announces = |upstream: &WorkerPool| upstream.plan.settings.proxy_protocol.is_some();
        Rc::new(FrontendSnapshot {
            needs_local_address: plan.policy.needs_local_port() || upstreams.iter().any(announces),
            counters: plan.metrics.counters(),
            plan,
            upstreams,
        })
    }

    pub fn upstream(&self, pool: PoolId) -> &WorkerPool {
        &self.upstreams[pool.0]
    }
}

impl WorkerPool {
    pub(super) fn new(plan: Arc<PoolPlan>, connections: Rc<Connections>) -> WorkerPool {
        WorkerPool {
            handle: plan.balance.handle(),
            counters: plan.metrics.counters(),
            plan,
            connections,
        }
    }
}
