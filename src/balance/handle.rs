//! A worker's way into a pool. The usual request takes no lock here, and allocates nothing.

use std::cell::{Cell, Ref, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use rand::Rng;

use super::admission::Ticket;
use super::algorithm::Field;
use super::lease::Lease;
use super::pool::Pool;
use super::queue::Lane;
use super::request::{Keys, Request, StickyKey, Tried};
use super::roster::{Rank, Roster};
use super::select::{Choice, Room, Selection};
use super::sticky::Entry;
use crate::failure::{Failure, Reason};
use crate::time::Time;

/// Requests are added to the pool's count in batches of this many.
const BATCH: u64 = 32;

#[derive(Debug)]
pub enum Acquired {
    Lease(Lease),
    Queued(Ticket),
    Refused(Failure),
}

/// Belongs to one thread, and follows the pool through reloads by itself.
pub struct Handle {
    pool: Arc<Pool>,
    roster: RefCell<Arc<Roster>>,
    version: Cell<u64>,
    uncounted_requests: Cell<u64>,
}

impl Handle {
    pub fn new(pool: Arc<Pool>) -> Handle {
        Handle {
            version: Cell::new(pool.version.load(Acquire)),
            roster: RefCell::new(pool.roster.load_full()),
            uncounted_requests: Cell::new(0),
            pool,
        }
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    #[inline]
    pub fn acquire(&self, request: &Request, now: Time, rng: &mut impl Rng) -> Acquired {
        if now >= request.deadline {
            return Acquired::Refused(deadline_passed());
        }
        if request.tried.is_empty() {
            self.uncounted_requests.update(|count| count + 1);
            if self.uncounted_requests.get() >= BATCH {
                self.count_requests();
            }
        }
        let roster = self.roster();
        let keys = request.keys(&roster.layout.settings);
        if self.pool.signals.waiting.load(SeqCst) == 0 {
            let attempt = Attempt {
                keys,
                tried: request.tried,
                room: Room::Unknown,
                now,
            };
            if let Ok(lease) = self.pool.place(&roster, attempt, rng) {
                return Acquired::Lease(lease);
            }
        }
        match self.pool.enqueue(request, keys, now) {
            Acquired::Refused(failure) if failure.reason == Reason::NoBackend => {
                // A reload may have shut the old backends and not yet listed the new: let it finish.
                drop(self.pool.control.lock());
                self.pool.enqueue(request, keys, now)
            }
            acquired => acquired,
        }
    }

    /// Whether `retries` and the budget allow another attempt after those `tried`. A yes is spent.
    ///
    /// A refused connection cost the pool nothing, so it moves on for free while some other
    /// backend is known to work. With every backend failing, none is, and the budget holds.
    pub fn try_retry(&self, tried: &Tried, now: Time) -> bool {
        let roster = self.roster();
        let rules = &roster.layout.settings.retry;
        if tried.len() > rules.retries as usize {
            return false;
        }
        let has_working_backend = |rank| {
            let field = Field {
                roster: &roster,
                rank,
                avoid: Some(tried),
            };
            let works = |index| field.seat(index).backend.faults_in_row.load(Relaxed) == 0;
            field.indices_from(0).any(|i| field.includes(i) && works(i))
        };
        let mut ranks = [Rank::Primary, Rank::Backup].into_iter();
        if tried.last_refused() && ranks.any(has_working_backend) {
            return true;
        }
        self.count_requests();
        self.pool.settle_budget(rules.budget, now).spend()
    }

    /// Lets go of an outdated roster, and so of its ring. For a worker that may get no traffic.
    #[inline]
    pub fn refresh(&self) {
        let version = self.pool.version.load(Acquire);
        if version != self.version.get() {
            self.version.set(version);
            self.roster.replace(self.pool.roster.load_full());
        }
    }

    #[inline]
    fn roster(&self) -> Ref<'_, Arc<Roster>> {
        self.refresh();
        self.roster.borrow()
    }

    fn count_requests(&self) {
        let count = self.uncounted_requests.take();
        self.pool.requests.fetch_add(count, Relaxed);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.count_requests();
    }
}

#[derive(Clone, Copy)]
pub(super) struct Attempt<'a> {
    pub keys: Keys,
    pub tried: &'a Tried,
    pub room: Room,
    pub now: Time,
}

impl<'a> Attempt<'a> {
    #[inline]
    pub fn selection(&self, roster: &'a Roster, home: Option<usize>) -> Selection<'a> {
        Selection {
            roster,
            ring_key: self.keys.ring.filter(|_| roster.layout.ring.is_some()),
            home,
            tried: self.tried,
            room: self.room,
            now: self.now,
        }
    }
}

/// A lease, or the lane to wait in, or `None` if there is nobody to wait for.
pub(super) type Placed = Result<Lease, Option<Lane>>;

impl Pool {
    /// Chooses a backend, takes a slot on it, and sees to stickiness.
    ///
    /// A client moves at once if its backend is unusable or gone. If that refused the connection,
    /// it moves when another has served it. After any other failure it stays.
    #[inline]
    pub(super) fn place(&self, roster: &Roster, attempt: Attempt, rng: &mut impl Rng) -> Placed {
        let Attempt { tried, now, .. } = attempt;
        let layout = &*roster.layout;
        let (Some(key), Some(rules)) = (attempt.keys.sticky, &layout.settings.sticky) else {
            return Ok(self.claim(attempt.selection(roster, None), rng)?.0);
        };
        let id = |index: usize| roster.seats[index].backend.id();
        match key {
            StickyKey::Table(key) => {
                let mut slot = self.sticky.lock(key);
                let entry = slot.touch(rules, now);
                let home = entry.and_then(|name| layout.by_name.get(&name).copied());
                let (mut lease, index) = self.claim(attempt.selection(roster, home), rng)?;
                match home {
                    Some(home) if home == index => {}
                    Some(home) if tried.refused_by(id(home)) => lease.move_entry(key),
                    Some(home) if tried.contains(id(home)) => {}
                    _ => {
                        let backend = lease.backend().name_hash;
                        slot.set(Entry { backend, used: now }, rules);
                    }
                }
                Ok(lease)
            }
            StickyKey::Cookie(token) => {
                let home = token.and_then(|token| layout.by_token.get(&token).copied());
                let (mut lease, index) = self.claim(attempt.selection(roster, home), rng)?;
                let stays = |&home: &usize| tried.contains(id(home)) && !tried.refused_by(id(home));
                let owner = home.filter(stays).unwrap_or(index);
                if let Some(&token) = layout.tokens.get(owner) {
                    lease.give_cookie(token, Some(owner) != home);
                }
                Ok(lease)
            }
        }
    }

    #[inline]
    fn claim(
        &self,
        selection: Selection,
        rng: &mut impl Rng,
    ) -> Result<(Lease, usize), Option<Lane>> {
        // A claim fails only because another thread's succeeded, or a gate moved.
        loop {
            match selection.choose(|| self.rotation.fetch_add(1, Relaxed), rng) {
                Choice::Take(index, rank) => {
                    if let Some(lease) = Lease::claim(selection.roster, index, rank) {
                        return Ok((lease, index));
                    }
                }
                Choice::Wait(lane) => return Err(Some(lane)),
                Choice::Nobody => return Err(None),
            }
        }
    }
}

pub(super) fn deadline_passed() -> Failure {
    Failure::new(Reason::Deadline, "it passed before a backend was free")
}

pub(super) fn no_backend(roster: &Roster) -> Failure {
    let cause = match roster.seats.is_empty() {
        true => "no backend's name has resolved",
        false => "every backend is down or drained",
    };
    Failure::new(Reason::NoBackend, cause)
}
