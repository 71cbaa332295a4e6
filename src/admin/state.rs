//! What the reports are made from.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde::Serialize;

use super::shares::{self, Shares};
use crate::net::clock;
use crate::proxy::Snapshot;
use crate::telemetry::Logs;
use crate::time::Time;
use crate::upstream::dns::Problems;

pub struct State {
    snapshot: ArcSwap<Snapshot>,
    ready: AtomicBool,
    pub(super) started: Time,
    pub(super) reloads: Mutex<Reloads>,
    pub(super) shares: Shares,
    pub(super) logs: Logs,
    pub(super) dns: Problems,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Reloads {
    pub succeeded: u64,
    pub failed: u64,
    /// Why the latest one was refused, if it was.
    pub last_error: Option<String>,
}

impl State {
    /// Needs a runtime, for a task that lasts as long as the state.
    pub fn new(logs: Logs, snapshot: Arc<Snapshot>, dns: Problems) -> Arc<State> {
        let state = Arc::new(State {
            snapshot: ArcSwap::new(snapshot),
            ready: AtomicBool::new(false),
            started: clock::now(),
            reloads: Mutex::default(),
            shares: Shares::default(),
            logs,
            dns,
        });
        let watched = Arc::downgrade(&state);
        tokio::spawn(async move {
            while let Some(state) = watched.upgrade() {
                state.shares.sample(&state.snapshot());
                drop(state);
                tokio::time::sleep(shares::PERIOD).await;
            }
        });
        state
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.load_full()
    }

    pub fn publish(&self, snapshot: Arc<Snapshot>) {
        self.snapshot.store(snapshot);
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Relaxed)
    }

    pub fn set_ready(&self, ready: bool) {
        self.ready.store(ready, Relaxed);
    }

    pub fn reloaded(&self, result: Result<(), String>) {
        let mut reloads = self.reloads.lock();
        match result {
            Ok(()) => reloads.succeeded += 1,
            Err(_) => reloads.failed += 1,
        }
        reloads.last_error = result.err();
    }
}
