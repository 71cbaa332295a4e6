//! One thread's share of the proxy. Nothing here is shared with another thread.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use foldhash::HashMap;
use rand::rngs::SmallRng;
use tokio::sync::watch;

use super::overload::{Resource, TaskReport};
use super::spares::Spares;
use super::tasks::TaskRegistry;
use super::{FrontendSnapshot, PoolPlan, Snapshot, WorkerFrontend, WorkerPool};
use crate::net::{self, clock};
use crate::policy::sticky_cookie_name;
use crate::telemetry::AccessWriter;
use crate::time::Time;
use crate::{disk, wire};

const TICK: Duration = Duration::from_millis(100);
const TICKS_PER_SWEEP: u64 = 5;

/// Tells the workers when a [`TICK`] has passed. A worker that kept a timer of its own would have the
/// kernel set and cancel it at every sleep, which is 3% of a lone request's cost.
#[derive(Clone)]
pub struct Ticks(watch::Receiver<()>);

impl Ticks {
    /// Its thread ends with the last clone.
    pub fn start() -> io::Result<Ticks> {
        let (sender, receiver) = watch::channel(());
        thread::Builder::new().name("ticks".into()).spawn(move || {
            while sender.send(()).is_ok() {
                thread::sleep(TICK);
            }
        })?;
        Ok(Ticks(receiver))
    }
}

/// What all of a worker's frontends use.
pub(super) struct WorkerShared {
    pub tasks: Rc<TaskRegistry>,
    pub log: AccessWriter,
    pub rng: RefCell<SmallRng>,
    /// How many client connections have had backend connections of their own.
    pub owners: Cell<u64>,
}

/// One thread's frontends and pools.
pub struct Worker {
    shared: Rc<WorkerShared>,
    frontends: RefCell<HashMap<String, Rc<WorkerFrontend>>>,
    pools: RefCell<Rc<[WorkerPool]>>,
}

impl Worker {
    /// Call it inside the thread's runtime.
    pub fn new(log: AccessWriter, ticks: Ticks) -> Rc<Worker> {
        let rng = RefCell::new(rand::make_rng());
        let worker = Rc::new(Worker {
            shared: Rc::new(WorkerShared {
                tasks: Rc::default(),
                log,
                rng,
                owners: Cell::new(0),
            }),
            frontends: RefCell::default(),
            pools: RefCell::default(),
        });
        net::batch::start();
        tokio::task::spawn_local(maintain(Rc::downgrade(&worker), ticks));
        worker
    }

    /// Open connections follow `snapshot` from their next request on.
    pub fn apply(&self, snapshot: &Snapshot) {
        let pools = self.renew_pools(snapshot);
        let mut removed = self.frontends.take();
        let mut frontends = HashMap::default();
        for plan in &snapshot.frontends {
            let (name, protocol) = (&plan.settings.name, plan.settings.protocol);
            let current = FrontendSnapshot::new(plan.clone(), pools.clone());
            let kept = removed
                .get(name)
                .is_some_and(|frontend| frontend.snapshot().plan.settings.protocol == protocol);
            let frontend = match kept.then(|| removed.remove(name)).flatten() {
                Some(frontend) => {
                    frontend.set_snapshot(current);
                    frontend
                }
                None => WorkerFrontend::new(self.shared.clone(), current),
            };
            frontends.insert(name.clone(), frontend);
        }
        self.frontends.replace(frontends);
        if !removed.is_empty() {
            removed.values().for_each(|frontend| frontend.close());
            self.wake_all();
        }
    }

    fn renew_pools(&self, snapshot: &Snapshot) -> Rc<[WorkerPool]> {
        let before = self.pools.take();
        let mut left: HashMap<_, _> = before
            .iter()
            .map(|old| (&old.plan.settings.name, old))
            .collect();
        let mut cookies = HashMap::<_, usize>::default();
        for name in (snapshot.pools.iter()).filter_map(|plan| sticky_cookie_name(&plan.settings)) {
            *cookies.entry(name).or_default() += 1;
        }
        let mut renew = |plan: &Arc<PoolPlan>| {
            let name = &plan.settings.name;
            let alike = left
                .get(name)
                .is_some_and(|old| old.plan.connect_options == plan.connect_options);
            let old = alike.then(|| left.remove(name)).flatten();
            WorkerPool::new(
                plan.clone(),
                old.map_or_else(Rc::default, |old| old.connections.clone()),
                sticky_cookie_name(&plan.settings).is_some_and(|name| cookies[name] > 1),
            )
        };
        let pools: Rc<[_]> = snapshot.pools.iter().map(&mut renew).collect();
        left.values().for_each(|old| old.connections.close());
        self.pools.replace(pools.clone());
        pools
    }

    /// The same one across reloads, for as long as the frontend keeps its name and protocol.
    pub fn frontend(&self, name: &str) -> Option<Rc<WorkerFrontend>> {
        self.frontends.borrow().get(name).cloned()
    }

    /// Makes every connection look again at whether it has been cut or is to close.
    pub fn wake_all(&self) {
        self.shared.tasks.wake_all();
    }

    /// Gives clients their last answers, and returns once no connection is left.
    pub async fn drain(&self) {
        self.frontends
            .borrow()
            .values()
            .for_each(|frontend| frontend.close());
        self.wake_all();
        self.shared.tasks.emptied().await;
        net::batch::emptied().await;
    }

    /// Gives up what is kept only for speed, and reports every task as worker number `index`.
    pub fn survey(&self, index: usize) -> Vec<TaskReport> {
        if Resource::ALL.into_iter().any(Resource::is_short) {
            (self.pools.borrow().iter()).for_each(|pool| pool.connections.close_idle());
            net::close_spare_pipes();
            net::free_spare_buffers();
            wire::free_spare_encoders();
            disk::recent::sweep(Time::NEVER);
        }
        self.shared.tasks.survey(index)
    }

    pub fn evict(&self, tasks: &[TaskReport]) {
        tasks.iter().for_each(|task| self.shared.tasks.evict(task));
    }

    pub fn flush_log(&self) {
        self.shared.log.flush();
    }

    fn sweep(&self) {
        let now = clock::now();
        for upstream in self.pools.borrow().iter() {
            upstream.handle.refresh();
            upstream
                .connections
                .sweep(upstream.plan.settings.timeouts.idle, now);
        }
        self.shared.tasks.drop_ledger();
        self.shared.tasks.ring_alarms(now);
        disk::recent::sweep(now);
        net::close_spare_pipes();
    }
}

async fn maintain(worker: Weak<Worker>, mut ticks: Ticks) {
    let mut spares = Spares::default();
    for tick in 0.. {
        let (Ok(()), Some(worker)) = (ticks.0.changed().await, worker.upgrade()) else {
            return;
        };
        worker.flush_log();
        if tick % TICKS_PER_SWEEP == 0 {
            worker.sweep();
            spares.sweep(&worker.shared.tasks);
        }
    }
}
