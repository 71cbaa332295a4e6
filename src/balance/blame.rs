//! Whose fault a failed attempt was: the backend's, or the request's.
//!
//! A request that makes backends drop it looks, to each of them, like a fault of its own. So such a
//! fault is held back until the request's other attempts have shown which it was.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::backend::Backend;
use super::backend::shared::{Blame, LeaseKind, Proof};
use crate::time::Time;

/// One failed attempt, and what it counts toward.
#[derive(Debug)]
pub struct Fault {
    pub backend: Arc<Backend>,
    pub kind: LeaseKind,
    pub what: String,
    pub at: Time,
    /// What it adds to the backend's faults in a row.
    pub run: u32,
    /// The request's key, if it is an error to compare backends by.
    pub error: Option<u8>,
}

impl Fault {
    pub fn count(self, proof: Proof) {
        let backend = &*self.backend;
        if let Some(key) = self.error {
            backend.outcomes.count_error(key);
        }
        let before = backend.faults_in_row.fetch_add(self.run, Relaxed);
        if let Some(pool) = backend.shared.pool.upgrade() {
            let blame = Blame {
                kind: self.kind,
                what: &self.what,
                in_row: before.saturating_add(self.run),
                proof,
            };
            pool.blame(backend, blame, self.at);
        }
    }
}

/// The faults of one request that are held back. Dropping it takes the pool's locks.
#[derive(Debug, Default)]
pub struct HeldFaults(Mutex<Vec<Fault>>);

impl HeldFaults {
    pub fn hold(&self, fault: Fault) {
        self.0.lock().push(fault);
    }

    /// The request has been served, so there was nothing wrong with it.
    pub fn confirm(&self, now: Time) {
        let faults = std::mem::take(&mut *self.0.lock());
        for fault in faults {
            Fault { at: now, ..fault }.count(Proof::Certain);
        }
    }
}

/// A request that several backends failed, and none served, blames nobody.
impl Drop for HeldFaults {
    fn drop(&mut self) {
        let faults = std::mem::take(self.0.get_mut());
        if faults
            .iter()
            .all(|it| it.backend.id() == faults[0].backend.id())
        {
            faults
                .into_iter()
                .for_each(|fault| fault.count(Proof::Unproven));
        }
    }
}
