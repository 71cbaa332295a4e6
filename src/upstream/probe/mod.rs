//! Active health checks: one task for each probed backend, whatever the number of workers.
//!
//! A probe only reports what it saw. `balance` applies `rise` and `fall`, and logs the verdict.

mod check;
mod http;
mod script;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{Instant, sleep_until};

use crate::balance::{self, Backend, BackendId, State};
use crate::config;
use crate::net::clock;
use crate::net::tls::Connector;
pub use check::protocol;
use check::{Check, Miss};

/// First probes start this far apart, so that a large pool does not open all its sockets at once.
const FIRST_PROBE_SPACING: Duration = Duration::from_micros(100);

/// How soon a first probe is tried again if it could not be made. Requests may be waiting for it.
const FIRST_PROBE_RETRY: Duration = Duration::from_millis(100);

/// How often the log may say that probes cannot be made.
const WARNING_PERIOD: Duration = Duration::from_secs(10);

/// A pool to probe, if its settings ask for that.
pub struct Job {
    pub settings: Arc<config::Pool>,
    pub balance: Arc<balance::Pool>,
    /// From `health.tls`, for [`protocol`].
    pub tls: Option<Connector>,
}

/// The running probes, which stop when it is dropped. It needs a local runtime.
pub struct Probes {
    pools: HashMap<String, PoolProbes>,
    shared: Rc<Shared>,
}

type PoolProbes = (Rc<Check>, HashMap<BackendId, Running>);

struct Shared {
    on_cut: Box<dyn Fn()>,
    quiet_until: Cell<Instant>,
}

struct Running(AbortHandle);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Probes {
    /// `on_cut` is called when `close_on_down` has cut a backend's leases.
    pub fn new(on_cut: impl Fn() + 'static) -> Probes {
        Probes {
            pools: HashMap::default(),
            shared: Rc::new(Shared {
                on_cut: Box::new(on_cut),
                quiet_until: Cell::new(Instant::now()),
            }),
        }
    }

    /// Probes exactly the current backends of these pools. Where neither a backend nor the way
    /// to probe it has changed, its schedule carries on.
    pub fn follow(&mut self, jobs: impl IntoIterator<Item = Job>) {
        let (mut old, mut start) = (std::mem::take(&mut self.pools), Instant::now());
        for job in jobs {
            let running = old.remove(&job.settings.name);
            self.start(job, running, &mut start);
        }
    }

    /// The same for one pool, which leaves the others alone.
    pub fn follow_pool(&mut self, job: Job) {
        let running = self.pools.remove(&job.settings.name);
        self.start(job, running, &mut Instant::now());
    }

    /// New probes begin from `start` on, which is moved past them.
    fn start(&mut self, job: Job, old: Option<PoolProbes>, start: &mut Instant) {
        let Some(check) = Check::new(&job) else {
            return;
        };
        let unchanged = old.filter(|(old, _)| **old == check);
        let (check, mut kept) = unchanged.unwrap_or((Rc::new(check), HashMap::default()));
        let mut running = HashMap::default();
        for backend in job.balance.backends() {
            let id = backend.id();
            let task = kept.remove(&id).unwrap_or_else(|| {
                let (pool, shared) = (job.balance.clone(), self.shared.clone());
                let task = spawn_local(watch(check.clone(), pool, backend, *start, shared));
                *start += FIRST_PROBE_SPACING;
                Running(task.abort_handle())
            });
            running.insert(id, task);
        }
        (self.pools).insert(job.settings.name.clone(), (check, running));
    }
}

async fn watch(
    check: Rc<Check>,
    pool: Arc<balance::Pool>,
    backend: Arc<Backend>,
    mut due: Instant,
    shared: Rc<Shared>,
) {
    // The first wait is drawn so that the later probes fall evenly over the interval.
    let mut wait = check.interval.mul_f64(rand::random_range(0.5..1.5));
    loop {
        sleep_until(due).await;
        let report = |result: Result<(), &str>| {
            if pool.probed(&backend, result, clock::now()) {
                (shared.on_cut)();
            }
        };
        // Boxed, so that a task between probes is small.
        match Box::pin(check.run(&backend)).await {
            Ok(()) => report(Ok(())),
            Err(Miss::Backend(cause)) => report(Err(&cause)),
            Err(Miss::Local(cause)) => {
                shared.warn(&cause);
                if backend.state() == State::Pending {
                    due = Instant::now() + FIRST_PROBE_RETRY;
                    continue;
                }
            }
        }
        // A probe that outlasts the interval delays the next; missed ones are not made up.
        due = (due + wait).max(Instant::now());
        wait = check.interval;
    }
}

impl Shared {
    fn warn(&self, cause: &str) {
        let now = Instant::now();
        if now >= self.quiet_until.get() {
            self.quiet_until.set(now + WARNING_PERIOD);
            tracing::warn!(cause, "probes are skipped for want of local resources");
        }
    }
}
