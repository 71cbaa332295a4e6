//! What all of a pool's backends share, and the way back from a lease to its pool.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use http::StatusCode;
use parking_lot::Mutex;

use super::latency::{LatencyEwma, Percentile95};
use super::{Backend, BackendId};
use crate::config::{self, Priority};
use crate::time::Time;

/// What the outcome means for the circuit breaker.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LeaseKind {
    Regular,
    Trial,
    LastResort,
}

/// How sure it is that a fault is the backend's, and not the request's.
#[derive(Clone, Copy, PartialEq)]
pub enum Proof {
    NoConnection,
    Certain,
    Unproven,
}

/// A fault, the last of `in_row`.
pub struct Blame<'a> {
    pub kind: LeaseKind,
    pub what: &'a str,
    pub in_row: u32,
    pub proof: Proof,
}

/// A fault on another backend is forgotten after this long, or this many since on one alone.
const SHARED_FAULT_MEMORY: Duration = Duration::from_secs(60);
const CONCLUSIVE_STREAK: u32 = 32;

/// Where the pool's latest faults were, of those that a request may have caused.
#[derive(Default)]
pub struct FaultStreak {
    /// The backend of the latest, when that was, and how many it has had with none elsewhere.
    latest: Option<(BackendId, Time, u32)>,
    elsewhere_until: Time,
}

impl FaultStreak {
    pub fn add(&mut self, backend: BackendId, now: Time) {
        let mut length = 1;
        match self.latest {
            Some((same, _, before)) if same == backend => length = before.saturating_add(1),
            Some((_, then, _)) => self.elsewhere_until = then + SHARED_FAULT_MEMORY,
            None => {}
        }
        self.latest = Some((backend, now, length));
    }

    /// Whether no other backend has had such a fault of late.
    pub fn is_only(&self, backend: BackendId, now: Time) -> bool {
        self.latest.is_none_or(|(latest, _, length)| {
            latest == backend && (length >= CONCLUSIVE_STREAK || now >= self.elsewhere_until)
        })
    }
}

/// What a lease tells its pool. The usual request tells it nothing.
pub trait LeaseEvents: Send + Sync {
    /// Makes room on `backend` by calling `free`, and offers it to the waiters.
    fn offer(&self, backend: &Backend, free: &dyn Fn());

    /// Counts a fault toward the backend's ejection.
    fn blame(&self, backend: &Backend, blame: Blame, now: Time);

    /// A backend that had been ejected has answered, perhaps with a 5xx.
    fn recover(&self, backend: &Backend, with_error: bool, now: Time);

    /// A request that came through the queue was given up after `waited` at its backend.
    fn gave_up(&self, priority: Priority, waited: Duration, now: Time);

    /// Points a key of the sticky table at another backend.
    fn move_entry(&self, key: u64, to: &Backend, now: Time);
}

/// What a lease needs of its pool, without the cost of holding it.
pub struct PoolShared {
    pub pool: Weak<dyn LeaseEvents>,
    /// The queue's length.
    pub waiting: AtomicUsize,
    /// Whether replies feed the backends' adaptive limits.
    pub adaptive: AtomicBool,
    /// The seconds above which a reply counts as slow, as the bits of an `f32`.
    slow: AtomicU32,
    /// Kept only for `retry.hedge = true`.
    pub p95: Percentile95,
    /// One bit for each status that passive checks count.
    faults: [AtomicU64; 16],
    pub fault_streak: CachePadded<Mutex<FaultStreak>>,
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
            slow: AtomicU32::new(f32::INFINITY.to_bits()),
            p95: Percentile95::default(),
            fault_streak: CachePadded::default(),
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

    #[inline]
    pub fn is_slow(&self, seconds: f32) -> bool {
        seconds > f32::from_bits(self.slow.load(Relaxed))
    }

    pub fn set_slow(&self, seconds: f32) {
        self.slow.store(seconds.to_bits(), Relaxed);
    }

    pub fn configure(&self, settings: &config::Pool) {
        for (word, faults) in (0..).zip(&self.faults) {
            let codes = settings.passive.on.iter().map(StatusCode::as_u16);
            let here = codes.filter(|code| code / 64 == word);
            faults.store(here.fold(0, |bits, code| bits | 1 << (code % 64)), Relaxed);
        }
    }
}
