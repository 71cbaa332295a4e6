//! What all of a pool's backends share, and the way back from a lease to its pool.

use std::fmt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use crossbeam_utils::CachePadded;
use http::StatusCode;

use super::Backend;
use super::latency::LatencyEwma;
use crate::config::{self, MaxActive};
use crate::time::Time;

/// What the outcome means for the circuit breaker.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::balance) enum LeaseKind {
    Regular,
    Trial,
    LastResort,
}

/// What a lease tells its pool. The usual request tells it nothing.
pub(in crate::balance) trait LeaseEvents: Send + Sync {
    /// Makes room on `backend` by calling `free`, and offers it to the waiters.
    fn offer(&self, backend: &Backend, free: &dyn Fn());

    /// Counts a fault, the last of `in_row`, toward the backend's ejection.
    fn blame(
        &self,
        backend: &Backend,
        kind: LeaseKind,
        what: fmt::Arguments,
        in_row: u32,
        now: Time,
    );

    /// Returns a backend that served although it had been ejected.
    fn recover(&self, backend: &Backend, now: Time);

    /// Points a key of the sticky table at another backend.
    fn move_entry(&self, key: u64, to: &Backend, now: Time);
}

/// What a lease needs of its pool, without the cost of holding it.
pub(in crate::balance) struct PoolShared {
    pub pool: Weak<dyn LeaseEvents>,
    /// The queue's length.
    pub waiting: AtomicUsize,
    pub adaptive: AtomicBool,
    /// One bit for each status that passive checks count.
    faults: [AtomicU64; 16],
    /// Kept only for `least_latency`.
    pub mean_latency: CachePadded<LatencyEwma>,
    /// Kept only for bounded loads.
    pub in_flight: CachePadded<AtomicU64>,
}

impl PoolShared {
    pub fn new(pool: Weak<dyn LeaseEvents>) -> PoolShared {
        PoolShared {
            pool,
            waiting: AtomicUsize::new(0),
            adaptive: AtomicBool::new(false),
            faults: Default::default(),
            mean_latency: CachePadded::default(),
            in_flight: CachePadded::default(),
        }
    }

    #[inline]
    pub fn pool_with_waiters(&self) -> Option<Arc<dyn LeaseEvents>> {
        (self.waiting.load(SeqCst) > 0).then(|| self.pool.upgrade())?
    }

    #[inline]
    pub fn is_fault(&self, status: StatusCode) -> bool {
        let code = usize::from(status.as_u16());
        self.faults[code / 64].load(Relaxed) >> (code % 64) & 1 == 1
    }

    pub fn configure(&self, settings: &config::Pool) {
        let max_active = settings
            .admission
            .as_ref()
            .map(|admission| admission.max_active);
        let adaptive = max_active == Some(MaxActive::Adaptive);
        self.adaptive.store(adaptive, Relaxed);
        for (word, faults) in (0..).zip(&self.faults) {
            let codes = settings.passive.on.iter().map(StatusCode::as_u16);
            let here = codes.filter(|code| code / 64 == word);
            faults.store(here.fold(0, |bits, code| bits | 1 << (code % 64)), Relaxed);
        }
    }
}
