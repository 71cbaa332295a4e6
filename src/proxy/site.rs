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

use super::account::Account;
use super::roster::Seat;
use super::visitor::Visitor;
use super::worker::Commons;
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
const LAST_CALL: Duration = Duration::from_secs(2);

/// Outlasts reloads.
pub struct Site {
    commons: Rc<Commons>,
    view: RefCell<Rc<View>>,
    closing_since: Cell<Time>,
}

/// One version of the settings. Work keeps the view that it began with.
pub struct View {
    pub plan: Arc<FrontendPlan>,
    pub counters: FrontendCounters,
    upstreams: Rc<[Upstream]>,
    pub(super) needs_local_address: bool,
}

pub struct Upstream {
    pub plan: Arc<PoolPlan>,
    pub handle: Handle,
    pub counters: PoolCounters,
    pub(super) connections: Rc<Connections>,
}

impl Site {
    pub(super) fn new(commons: Rc<Commons>, view: Rc<View>) -> Rc<Site> {
        Rc::new(Site {
            commons,
            view: RefCell::new(view),
            closing_since: Cell::new(Time::NEVER),
        })
    }

    /// Serves a new, non-blocking connection in a task of its own.
    pub fn serve(self: &Rc<Self>, socket: TcpStream, peer: SocketAddr, permit: Permit) {
        let (view, now) = (self.view(), clock::now());
        let visitor = Visitor::new(self.clone(), peer, permit, now);
        match Socket::accepted(socket, view.counters.meter()).map(Stream::new) {
            Ok(stream) if view.plan.settings.protocol == Protocol::Http => {
                http::spawn(visitor, stream)
            }
            Ok(stream) => tcp::spawn(visitor, stream),
            Err(error) => {
                let failure = Failure::new(Reason::LocalResources, error.to_string());
                Account::open(peer.ip(), now).close(self, &view, None, Some(&failure));
            }
        }
    }

    pub fn view(&self) -> Rc<View> {
        self.view.borrow().clone()
    }

    pub(super) fn show(&self, view: Rc<View>) {
        self.view.replace(view);
    }

    pub(super) fn close(&self) {
        self.closing_since.update(|since| since.min(clock::now()));
    }

    pub(super) fn is_closing(&self) -> bool {
        self.closing_since.get() != Time::NEVER
    }

    /// When a client that has been idle since then is let go because the site is closing.
    pub(super) fn last_call(&self, idle_since: Time) -> Time {
        self.closing_since.get().max(idle_since) + LAST_CALL
    }

    pub(super) fn enrol(&self) -> Seat {
        self.commons.roster.enrol()
    }

    pub(super) fn rng(&self) -> RefMut<'_, SmallRng> {
        self.commons.rng.borrow_mut()
    }

    pub fn log(&self) -> &AccessWriter {
        &self.commons.log
    }
}

impl View {
    pub(super) fn new(plan: Arc<FrontendPlan>, upstreams: Rc<[Upstream]>) -> Rc<View> {
        let announces = |upstream: &Upstream| upstream.plan.settings.proxy_protocol.is_some();
        Rc::new(View {
            needs_local_address: plan.policy.needs_local_port() || upstreams.iter().any(announces),
            counters: plan.metrics.counters(),
            plan,
            upstreams,
        })
    }

    pub fn upstream(&self, pool: PoolId) -> &Upstream {
        &self.upstreams[pool.0]
    }
}

impl Upstream {
    pub(super) fn new(plan: Arc<PoolPlan>, connections: Rc<Connections>) -> Upstream {
        Upstream {
            handle: plan.balance.handle(),
            counters: plan.metrics.counters(),
            plan,
            connections,
        }
    }
}
