//! What a source of backends finds, and how it says so.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, SetOnce, mpsc};

use crate::config::Target;

/// One address that a target stands for. It is part of the upgrade's handover.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub service: Option<SrvRecord>,
    /// The full DNS name that it was found under, with any search domain.
    #[serde(default)]
    pub found_as: Option<Arc<str>>,
    /// Why it can take no work, if its source knows that it cannot.
    #[serde(skip)]
    pub down: Option<&'static str>,
}

/// What an SRV record adds to an address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SrvRecord {
    pub priority: u16,
    pub weight: u16,
    pub host: String,
}

/// One target's latest endpoints. Its source writes it, and any thread may read it.
pub struct Feed {
    pub target: Target,
    endpoints: Mutex<Vec<Endpoint>>,
    problem: Mutex<Option<String>>,
    reported: SetOnce<()>,
    seeded: Notify,
    changes: mpsc::UnboundedSender<Target>,
}

impl Feed {
    pub fn new(target: Target, changes: mpsc::UnboundedSender<Target>) -> Arc<Feed> {
        Arc::new(Feed {
            target,
            endpoints: Mutex::default(),
            problem: Mutex::default(),
            reported: SetOnce::new(),
            seeded: Notify::new(),
            changes,
        })
    }

    /// Ends an attempt, good or bad. `endpoints` replaces the list, so a source that has failed
    /// passes the one that it had. If the list differs, the pools that use it are updated.
    pub fn report(&self, endpoints: Vec<Endpoint>, problem: Option<String>) {
        let mut current = self.endpoints.lock();
        if *current != endpoints {
            *current = endpoints;
            self.changes.send(self.target.clone()).ok();
        }
        *self.problem.lock() = problem;
        self.reported.set(()).ok();
    }

    /// Takes the answer from before a reload or an upgrade, unless that is empty. It replaces a first
    /// answer of the source's own, which had nothing to fall back on, and so may be a partial one.
    pub fn seed(&self, endpoints: Vec<Endpoint>) {
        let mut current = self.endpoints.lock();
        if !endpoints.is_empty() && *current != endpoints {
            *current = endpoints;
            self.seeded.notify_waiters();
        }
    }

    /// Returns when [`Feed::seed`] next changes the endpoints, which the source should then check.
    pub async fn seeded(&self) {
        self.seeded.notified().await;
    }

    pub fn endpoints(&self) -> Vec<Endpoint> {
        self.endpoints.lock().clone()
    }

    /// Why the latest attempt failed, if it did.
    pub fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    /// Returns once the source has made its first attempt.
    pub async fn reported(&self) {
        self.reported.wait().await;
    }
}
