//! What the reports are made from.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use super::history::History;
use super::recent;
use super::removed::Removed;
use super::shares::Shares;
use crate::balance::PoolReport;
use crate::cluster::Cluster;
use crate::config::Inputs;
use crate::net::clock;
use crate::packet::{Published, Traffic};
use crate::proxy::{FrontendPlan, PoolPlan, Snapshot};
use crate::telemetry::Logs;
use crate::time::Time;
use crate::upstream::discovery::Problems;
use crate::{acme, blocking};

/// How long a report waits for the configuration's files, which may be on a hung mount.
const FILE_PATIENCE: Duration = Duration::from_millis(500);

/// The running proxy as reports see it. The control thread writes it, and any thread reads it.
pub struct AdminState {
    snapshot: ArcSwap<Snapshot>,
    /// Locked while `snapshot` is replaced, so that a report finds each name once.
    removed: Mutex<Removed>,
    packets: ArcSwap<Published>,
    cluster: watch::Sender<Option<Arc<Cluster>>>,
    ready: AtomicBool,
    pub(super) started: Time,
    pub(super) reloads: Mutex<Reloads>,
    pub(super) shares: Shares,
    pub(super) history: History,
    /// What is running was read from these, with those of them that differed when last compared.
    files: Mutex<(Arc<Inputs>, Vec<String>)>,
    pub(super) logs: Logs,
    pub(super) problems: ArcSwap<Problems>,
    pub(super) acme: ArcSwap<Vec<Arc<acme::Host>>>,
}

/// What one report covers: all that is configured, then what is removed and still at work.
pub(super) struct Subjects {
    pub frontends: Vec<(Arc<FrontendPlan>, Listing)>,
    pub pools: Vec<(Arc<PoolPlan>, PoolReport, Listing)>,
    pub packets: Traffic,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Listing {
    Configured,
    Removed,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Reloads {
    pub succeeded: u64,
    pub failed: u64,
    /// Why the latest one was refused, if it was.
    pub last_error: Option<String>,
}

impl AdminState {
    /// Needs a runtime, for a task that lasts as long as the state.
    pub fn new(logs: Logs, snapshot: Arc<Snapshot>) -> Arc<AdminState> {
        let state = Arc::new(AdminState {
            snapshot: ArcSwap::new(snapshot),
            packets: ArcSwap::default(),
            cluster: watch::Sender::new(None),
            ready: AtomicBool::new(false),
            started: clock::now(),
            reloads: Mutex::default(),
            shares: Shares::default(),
            history: History::new(clock::now()),
            files: Mutex::default(),
            logs,
            problems: ArcSwap::default(),
            acme: ArcSwap::default(),
            removed: Mutex::default(),
        });
        let watched = Arc::downgrade(&state);
        tokio::spawn(async move {
            while let Some(state) = watched.upgrade() {
                state.sample();
                drop(state);
                tokio::time::sleep(recent::PERIOD).await;
            }
        });
        state
    }

    fn sample(&self) {
        let snapshot = self.snapshot();
        self.shares.sample(&snapshot);
        (self.history).sample([&snapshot, &self.removed()], clock::now());
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.load_full()
    }

    pub fn publish(&self, snapshot: Arc<Snapshot>, problems: Problems) {
        let mut removed = self.removed.lock();
        removed.follow(&self.snapshot.swap(snapshot.clone()), &snapshot);
        self.problems.store(Arc::new(problems));
    }

    pub fn publish_files(&self, files: Arc<Inputs>) {
        *self.files.lock() = (files, Vec::new());
    }

    /// Call it before a report, which otherwise gives the last comparison.
    pub async fn compare_files(self: &Arc<Self>) {
        static THREADS: Semaphore = Semaphore::const_new(1);
        let state = self.clone();
        let compared = blocking::among(&THREADS, move || {
            let files = state.files.lock().0.clone();
            let changed = files.changed();
            let mut current = state.files.lock();
            if Arc::ptr_eq(&files, &current.0) {
                current.1 = changed;
            }
        });
        timeout(FILE_PATIENCE, compared).await.ok();
    }

    pub(super) fn changed_files(&self) -> Vec<String> {
        self.files.lock().1.clone()
    }

    pub fn publish_acme(&self, hosts: Vec<Arc<acme::Host>>) {
        self.acme.store(Arc::new(hosts));
    }

    pub fn cluster(&self) -> Option<Arc<Cluster>> {
        self.cluster.borrow().clone()
    }

    /// Changes when this instance joins another cluster, or none.
    pub fn clusters(&self) -> watch::Receiver<Option<Arc<Cluster>>> {
        self.cluster.subscribe()
    }

    /// Gives the one before.
    pub fn publish_cluster(&self, cluster: Option<Arc<Cluster>>) -> Option<Arc<Cluster>> {
        self.cluster.send_replace(cluster)
    }

    /// What the kernel forwards.
    pub fn packets(&self) -> Arc<Published> {
        self.packets.load_full()
    }

    pub fn publish_packets(&self, published: Published) {
        self.packets.store(Arc::new(published));
    }

    /// The frontends and pools that are no longer configured, and still have work.
    pub fn removed(&self) -> Snapshot {
        let removed = self.removed.lock();
        Snapshot {
            cache: self.snapshot().cache.clone(),
            frontends: removed.frontends().cloned().collect(),
            pools: removed.pools().map(|(plan, _)| plan.clone()).collect(),
        }
    }

    /// Frees the removed frontends and pools that can have no more work.
    pub fn forget_finished(&self) {
        self.removed.lock().forget_finished();
    }

    /// Blocks while it asks the kernel about forwarded packets.
    pub(super) fn subjects(&self) -> Subjects {
        use Listing::{Configured, Removed};
        let removed = self.removed.lock();
        let snapshot = self.snapshot();
        let old_frontends = Vec::from_iter(removed.frontends().map(|it| (it.clone(), Removed)));
        let old_pools = removed
            .pools()
            .map(|(it, report)| (it.clone(), report, Removed));
        let old_pools = Vec::from_iter(old_pools);
        drop(removed);

        let now = clock::now();
        let frontends = snapshot.frontends.iter().map(|it| (it.clone(), Configured));
        let pools =
            (snapshot.pools.iter()).map(|it| (it.clone(), it.balance.report(now), Configured));
        let mut subjects = Subjects {
            frontends: frontends.chain(old_frontends).collect(),
            pools: pools.chain(old_pools).collect(),
            packets: self.packets().traffic(),
        };
        subjects.add_flows();
        subjects
    }

    pub fn tails(&self) -> &crate::telemetry::Tails {
        self.logs.tails()
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Relaxed)
    }

    pub fn set_ready(&self, ready: bool) {
        self.ready.store(ready, Relaxed);
    }

    /// Counts a reload, with the cause if it was refused.
    pub fn reloaded(&self, result: Result<(), String>) {
        let mut reloads = self.reloads.lock();
        match result {
            Ok(()) => reloads.succeeded += 1,
            Err(_) => reloads.failed += 1,
        }
        reloads.last_error = result.err();
    }
}
