//! A backend's live state, which all workers share.

pub(super) mod adaptive;
pub(super) mod health;
mod latency;
pub(super) mod member;
pub(super) mod outcomes;
pub(super) mod responses;
pub(super) mod shared;

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;

use self::adaptive::AdaptiveLimit;
use self::health::{Availability, HealthState, State};
use self::latency::{LatencyEwma, Slowdown};
use self::member::{Member, NameHash};
use self::outcomes::Outcomes;
use self::responses::ResponseTotals;
use self::shared::{LeaseKind, PoolShared};
use crate::config::{Address, MaxActive};

/// Names one backend at one address. It outlasts reloads and is never given to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BackendId(u32);

/// The pool's mean in seconds, until there is one.
const UNKNOWN_MEAN: f32 = 0.001;
/// An error counts as at most 2 to this power times the pool's mean.
const MAX_DOUBLINGS: u8 = 10;
/// With this many errors in a row, a backend's light load is no reason to choose it.
const FAILING: u8 = 2;

/// More leases than ever begin during one. Serial numbers wrap, so further apart means later.
const LEASES_IN_FLIGHT: u32 = 1 << 24;

const UNLIMITED: u32 = u32::MAX;
/// Marks a limit that counts only the attempts that have no reply yet.
const ADAPTIVE: u32 = 1 << 31;

/// A place among a backend's work in flight. Only the lease that is made of it frees it.
#[must_use]
pub(super) struct Slot {
    pub serial: u32,
    pub cuts: u16,
    pub kind: LeaseKind,
}

/// One backend of a pool. What a request writes comes first, on the cache line that has the counts of
/// the `Arc` that its lease holds.
#[repr(C)]
pub struct Backend {
    started: AtomicU64,
    pub(super) latency: LatencyEwma,
    pub(super) outcomes: Outcomes,
    limit: AtomicU32,
    pub(super) slowdown: Slowdown,
    availability: AtomicU8,
    /// Failures and 5xx replies in a row.
    pub(super) errors_in_row: AtomicU8,
    /// What passive checks count, in a row.
    pub(super) faults_in_row: AtomicU32,
    /// Rises each time that open connections are cut.
    pub(super) cuts: AtomicU16,
    foreign_load: AtomicU32,
    /// The leases that had begun when a lost connection was last counted.
    begun_at_loss: AtomicU32,
    id: BackendId,
    pub(super) shared: Arc<PoolShared>,
    pub(super) failures: AtomicU64,
    pub(super) name_hash: NameHash,
    /// As first seen. The layout has the current weight and flags.
    pub(super) member: Arc<Member>,
    pub(super) health: Mutex<HealthState>,
    pub(super) adaptive: Mutex<Option<Box<AdaptiveLimit>>>,
}

const CACHE_LINE: usize = 64;
/// The two counts that an `Arc` keeps before its value.
const ARC_COUNTS: usize = 2 * size_of::<usize>();

const _: () = {
    let written = ARC_COUNTS + offset_of!(Backend, outcomes) + Outcomes::WRITTEN;
    assert!(written <= CACHE_LINE, "a request would write a second line");
    let read = ARC_COUNTS + offset_of!(Backend, limit);
    assert!(read >= CACHE_LINE, "selection would read a written line");
    // `align(64)` would part the counts from the rest. mimalloc starts a block this large on a line.
    assert!(ARC_COUNTS + size_of::<Backend>() > 4 * CACHE_LINE);
};

impl Backend {
    pub(super) fn new(member: Arc<Member>, shared: Arc<PoolShared>) -> Backend {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        Backend {
            started: AtomicU64::new(0),
            latency: LatencyEwma::default(),
            outcomes: Outcomes::default(),
            slowdown: Slowdown::default(),
            begun_at_loss: AtomicU32::new(0),
            limit: AtomicU32::new(UNLIMITED),
            availability: AtomicU8::new(Availability::Unavailable as u8),
            errors_in_row: AtomicU8::new(0),
            faults_in_row: AtomicU32::new(0),
            cuts: AtomicU16::new(0),
            foreign_load: AtomicU32::new(0),
            id: BackendId(NEXT_ID.fetch_add(1, Relaxed)),
            shared,
            failures: AtomicU64::new(0),
            name_hash: NameHash::of(&member.name),
            member,
            health: Mutex::default(),
            adaptive: Mutex::default(),
        }
    }

    pub fn id(&self) -> BackendId {
        self.id
    }

    pub fn name(&self) -> &str {
        &self.member.name
    }

    pub fn address(&self) -> &Address {
        &self.member.address
    }

    /// To dial if [`Backend::address`] refuses.
    pub fn fallback(&self) -> Option<&Address> {
        self.member.fallback.as_ref()
    }

    /// The host name that it was looked up by, if any.
    pub fn host(&self) -> Option<&str> {
        self.member.host.as_deref()
    }

    pub fn state(&self) -> State {
        self.health.lock().state()
    }

    /// The leases that are held.
    #[inline]
    pub fn active(&self) -> u32 {
        // In this order, a race can only overstate it.
        let finished = self.outcomes.finished.load(SeqCst);
        (self.selected() as u32).wrapping_sub(finished)
    }

    /// The leases ever given.
    #[inline]
    pub fn selected(&self) -> u64 {
        self.started.load(SeqCst)
    }

    pub fn responses(&self) -> ResponseTotals {
        (self.outcomes.responses).totals(self.selected(), &self.outcomes.replies)
    }

    pub fn limit(&self) -> Option<u32> {
        let limit = self.limit.load(Relaxed);
        (limit != UNLIMITED).then_some(limit & !ADAPTIVE)
    }

    #[inline]
    pub(super) fn has_adaptive_limit(&self) -> bool {
        (ADAPTIVE..UNLIMITED).contains(&self.limit.load(SeqCst))
    }

    /// The leases that have no reply yet.
    #[inline]
    pub(super) fn unanswered(&self) -> u32 {
        let answered = self.outcomes.attempts();
        (self.selected() as u32).wrapping_sub(answered)
    }

    #[inline]
    pub(super) fn is_failing(&self) -> bool {
        self.errors_in_row.load(Relaxed) >= FAILING
    }

    /// False if the lease was in flight at the last such loss, and so may have shared its connection.
    pub(super) fn is_new_loss(&self, serial: u32) -> bool {
        let advance = |begun: u32| {
            (begun.wrapping_sub(serial).wrapping_sub(1) >= LEASES_IN_FLIGHT)
                .then(|| self.selected() as u32)
        };
        self.begun_at_loss
            .fetch_update(Relaxed, Relaxed, advance)
            .is_ok()
    }

    /// Work from other balancers that algorithms should weigh. The simulator knows it; a proxy doesn't.
    pub fn set_foreign_load(&self, load: u32) {
        self.foreign_load.store(load, Relaxed);
    }

    /// What algorithms compare.
    #[inline]
    pub(super) fn load(&self) -> u64 {
        let load = u64::from(self.active()) + u64::from(self.foreign_load.load(Relaxed));
        match self.slowdown.factor() {
            1 => load,
            factor => (load + 1) * factor - 1,
        }
    }

    /// The pool's mean latency in seconds, under `least_latency`.
    pub(super) fn pool_latency(&self) -> f32 {
        self.shared.mean_latency.last().unwrap_or(UNKNOWN_MEAN)
    }

    /// The latency in seconds that an error counts as, or a backend that fails fast would draw all
    /// the traffic. It doubles with each error in a row, so a stray one does little harm.
    pub(super) fn error_latency(&self, errors_in_row: u8, elapsed: Duration) -> f32 {
        let factor = f32::from(1u16 << errors_in_row.min(MAX_DOUBLINGS));
        (self.pool_latency() * factor).max(elapsed.as_secs_f32())
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        let limit = self.limit.load(Relaxed);
        limit == UNLIMITED || self.is_under(limit, self.selected())
    }

    /// Whether `started` leases leave a slot free.
    #[inline]
    fn is_under(&self, limit: u32, started: u64) -> bool {
        let ended = match limit & ADAPTIVE {
            0 => self.outcomes.finished.load(SeqCst),
            _ => self.outcomes.attempts(),
        };
        // Negative if others have come and gone since `started` was read.
        ((started as u32).wrapping_sub(ended) as i32) < (limit & !ADAPTIVE) as i32
    }

    /// Fails if another thread took the last slot, or the trial, since the backend was chosen.
    #[inline]
    pub(super) fn claim(&self, last_resort: bool, is_home: bool) -> Option<Slot> {
        // Before the availability, which ends before a cut: no lease slips between the two.
        let cuts = self.cuts.load(SeqCst);
        let kind = match self.availability() {
            Availability::Available => LeaseKind::Regular,
            Availability::StickyOnly if is_home => LeaseKind::Regular,
            Availability::Trial if self.take_trial() => LeaseKind::Trial,
            Availability::LastResort if last_resort => LeaseKind::LastResort,
            _ => return None,
        };
        let Some(serial) = self.take_slot() else {
            if kind == LeaseKind::Trial {
                self.offer_trial();
            }
            return None;
        };
        self.slowdown.resume();
        Some(Slot {
            serial: serial as u32,
            cuts,
            kind,
        })
    }

    /// Takes a slot if one is free, and gives the lease's number. No mix of threads can pass the limit.
    #[inline]
    fn take_slot(&self) -> Option<u64> {
        let limit = self.limit.load(Relaxed);
        if limit == UNLIMITED {
            return Some(self.started.fetch_add(1, SeqCst));
        }
        let take = |started| self.is_under(limit, started).then_some(started + 1);
        self.started.fetch_update(SeqCst, SeqCst, take).ok()
    }

    #[inline]
    pub(super) fn free_slot(&self) {
        self.outcomes.finished.fetch_add(1, SeqCst);
    }

    /// An adaptive limit that stays adaptive keeps what it has learned.
    pub(super) fn limit_by(&self, max_active: Option<MaxActive>) {
        let mut adaptive = self.adaptive.lock();
        let learned = adaptive.take();
        let limit = match max_active {
            None | Some(MaxActive::OnCollapse) => UNLIMITED,
            Some(MaxActive::Fixed(limit)) => limit,
            Some(MaxActive::Adaptive) => limit_word(adaptive.insert(learned.unwrap_or_default())),
        };
        self.limit.store(limit, SeqCst);
    }

    /// Edits the adaptive limit, if there is one, and applies it. Returns true if it rose.
    pub(super) fn adapt(&self, edit: impl FnOnce(&mut AdaptiveLimit)) -> bool {
        self.adaptive.lock().as_deref_mut().is_some_and(|adaptive| {
            edit(adaptive);
            let limit = limit_word(adaptive);
            limit != self.limit.load(Relaxed) && limit > self.limit.swap(limit, SeqCst)
        })
    }

    /// Has an adaptive limit go on from where another process left it.
    pub(super) fn resume_limit(&self, limit: u32) {
        self.adapt(|adaptive| *adaptive = AdaptiveLimit::at(limit));
    }

    /// Takes over from the backend of the same name at another address.
    pub(super) fn succeed(&mut self, old: &Backend) {
        *self.started.get_mut() = old.selected();
        self.outcomes = Outcomes::after(*self.started.get_mut(), old.responses());
        *self.failures.get_mut() = old.failures.load(Relaxed);
        self.health.get_mut().inherit_drain(&old.health.lock());
    }

    #[inline]
    pub(super) fn availability(&self) -> Availability {
        match self.availability.load(SeqCst) {
            1 => Availability::Available,
            2 => Availability::Trial,
            3 => Availability::LastResort,
            4 => Availability::StickyOnly,
            _ => Availability::Unavailable,
        }
    }

    pub(super) fn set_availability(&self, availability: Availability) {
        self.availability.store(availability as u8, SeqCst);
    }

    /// True for exactly one caller.
    fn take_trial(&self) -> bool {
        let (offered, taken) = (Availability::Trial as u8, Availability::LastResort as u8);
        let swap = self
            .availability
            .compare_exchange(offered, taken, SeqCst, SeqCst);
        swap.is_ok()
    }

    /// Offers the trial again after one that showed nothing.
    pub(super) fn offer_trial(&self) {
        let health = self.health.lock();
        if health.state() == State::Trial {
            self.set_availability(Availability::Trial);
        }
    }
}

fn limit_word(adaptive: &AdaptiveLimit) -> u32 {
    adaptive.limit().map_or(UNLIMITED, |limit| limit | ADAPTIVE)
}

impl std::fmt::Debug for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use std::alloc::{GlobalAlloc, Layout};

    use mimalloc::MiMalloc;

    use super::*;

    #[test]
    #[expect(unsafe_code, reason = "the tests run on another allocator")]
    fn the_allocator_starts_each_backend_on_a_cache_line() {
        let (in_arc, _) = (Layout::new::<[usize; 2]>().extend(Layout::new::<Backend>())).unwrap();
        for _ in 0..1000 {
            // SAFETY: the size is not zero.
            let block = unsafe { MiMalloc.alloc(in_arc) };
            assert_eq!(block.addr() % CACHE_LINE, 0);
        }
    }
}
