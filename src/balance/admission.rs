//! Waiting for a backend: joining the queue, being served from it, and leaving it.
//!
//! Invariants, whenever the lock is free:
//! - No slot is free that a waiter could use, unless whoever freed it is about to offer it.
//! - `Signals::waiting` is the queue's length. A newcomer raises it *before* its last look for a
//!   slot, and a lease reads it *after* freeing one, so at least one of them sees the other.
//! - A ticket's place is either in the queue or among the answers, until the ticket takes it.
//!
//! No lease is dropped under the lock, since dropping one takes the lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use foldhash::HashMap;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use smallvec::SmallVec;

use super::backend::{Backend, Gate};
use super::handle::{Acquired, Attempt, deadline_passed, no_backend};
use super::lease::Lease;
use super::pool::Pool;
use super::queue::{Lane, Place, Queue, Waiter};
use super::request::{Keys, Request};
use super::roster::Roster;
use super::select::Room;
use crate::config;
use crate::failure::{Failure, Reason};
use crate::time::Time;

/// How many requests may wait for a pool's first probes, beside its queue.
const MAX_AWAITING_VERDICT: usize = 65_536;
/// How long they wait for a probe that has no timeout.
const UNTIMED_PROBE: Duration = Duration::from_secs(30);

pub(super) struct Admission {
    pub queue: Queue,
    answers: HashMap<Place, Result<Lease, Failure>>,
    /// Woken once the lock is released.
    answered: SmallVec<[Waker; 2]>,
    /// The latest time that any caller gave. A lease that is dropped has none to give.
    pub now: Time,
    rng: SmallRng,
}

impl Admission {
    pub fn new(now: Time) -> Admission {
        Admission {
            queue: Queue::default(),
            answers: HashMap::default(),
            answered: SmallVec::new(),
            now,
            rng: SmallRng::seed_from_u64(now.as_nanos()),
        }
    }

    fn answer(&mut self, place: Place, waiter: Waiter, answer: Result<Lease, Failure>) {
        self.answers.insert(place, answer);
        self.answered.extend(waiter.waker);
    }

    /// Refuses waiters until the queue is within its length.
    fn shed(&mut self, settings: &config::Pool) {
        let length = settings
            .admission
            .as_ref()
            .map_or(0, |admission| admission.queue);
        while self.queue.len() - self.queue.for_verdict() > length
            && let Some(place) = self.queue.first_to_shed()
            && let Some(waiter) = self.queue.remove(place)
        {
            let failure = match self.queue.highest_priority() > Some(place.priority) {
                true => Failure::new(Reason::Shed, "more important work filled the queue"),
                false => Failure::new(Reason::QueueFull, "no slot is free and the queue is full"),
            };
            self.answer(place, waiter, Err(failure));
        }
    }
}

impl Pool {
    fn with_admission<T>(&self, work: impl FnOnce(&mut Admission) -> T) -> T {
        let mut admission = self.admission.lock();
        let result = work(&mut admission);
        self.signals.waiting.store(admission.queue.len(), SeqCst);
        let answered = std::mem::take(&mut admission.answered);
        drop(admission);
        answered.into_iter().for_each(Waker::wake);
        result
    }

    /// The way in when the pool is full or others are waiting.
    pub(super) fn enqueue(self: &Arc<Pool>, request: &Request, keys: Keys, now: Time) -> Acquired {
        self.with_admission(|admission| {
            admission.now = admission.now.max(now);
            let queue = &mut admission.queue;
            self.signals.waiting.store(queue.len() + 1, SeqCst);
            let roster = self.roster.load();
            let settings = &*roster.layout.settings;
            let attempt = Attempt {
                keys,
                tried: request.tried,
                room: match queue.is_saturated() {
                    true => Room::Nowhere,
                    false => Room::Unknown,
                },
                now,
            };
            let lane = match self.place(&roster, attempt, &mut admission.rng) {
                Ok(lease) => return Acquired::Lease(lease),
                Err(None) => return Acquired::Refused(no_backend(&roster)),
                Err(Some(Lane::Verdict)) if queue.for_verdict() >= MAX_AWAITING_VERDICT => {
                    let cause = "too many requests wait for the first probe";
                    return Acquired::Refused(Failure::new(Reason::QueueFull, cause));
                }
                Err(Some(lane)) => lane,
            };
            let waiter = Waiter {
                keys,
                tried: request.tried.clone(),
                lane,
                arrived: now,
                deadline: request.deadline,
                waker: None,
            };
            let place = queue.push(request.priority, waiter);
            admission.shed(settings);
            if admission.queue.get_mut(place).is_none()
                && let Some(Err(failure)) = admission.answers.remove(&place)
            {
                return Acquired::Refused(failure);
            }
            Acquired::Queued(Ticket {
                pool: self.clone(),
                place: Some(place),
                timeout: now.deadline(patience(settings, lane)),
                deadline: request.deadline,
            })
        })
    }

    /// Makes room on `backend` by calling `free`, and offers it to the waiters.
    pub(super) fn offer(&self, backend: &Backend, free: impl FnOnce()) {
        self.with_admission(|admission| {
            free();
            // A trial changes who is usable, both when it is offered and when it is taken.
            if backend.gate() == Gate::Trial {
                return self.serve_all(admission);
            }
            let roster = self.roster.load();
            let Some(index) = roster.index_of(backend) else {
                return;
            };
            let lanes = [Lane::Any, Lane::Retry, Lane::Backend(backend.id())];
            let mut last = None;
            while backend.has_room()
                && backend.gate() != Gate::Shut
                && let Some(place) = admission.queue.next_in(&lanes, last, admission.now)
            {
                self.serve(admission, &roster, place, Room::At(index));
                last = Some(place);
            }
        });
    }

    /// Looks afresh at every waiter, after a change of members, health or limits.
    pub(super) fn reconsider_waiters(&self, now: Time) {
        self.with_admission(|admission| {
            admission.now = admission.now.max(now);
            self.serve_all(admission);
        });
    }

    fn serve_all(&self, admission: &mut Admission) {
        let roster = self.roster.load();
        let mut room = Room::Unknown;
        for place in admission.queue.in_order(admission.now) {
            if self.serve(admission, &roster, place, room) == Some(Lane::Any) {
                room = Room::Nowhere;
            }
        }
        admission.shed(&roster.layout.settings);
    }

    /// Answers a waiter if it can, or else returns the lane that it now waits in.
    fn serve(
        &self,
        admission: &mut Admission,
        roster: &Roster,
        place: Place,
        room: Room,
    ) -> Option<Lane> {
        let mut waiter = admission.queue.remove(place)?;
        let attempt = Attempt {
            keys: waiter.keys,
            tried: &waiter.tried,
            room,
            now: admission.now,
        };
        let answer = match attempt.now < waiter.deadline {
            false => Err(deadline_passed()),
            true => match self.place(roster, attempt, &mut admission.rng) {
                Ok(lease) => Ok(lease),
                Err(None) => Err(no_backend(roster)),
                Err(Some(lane)) => {
                    waiter.lane = lane;
                    admission.queue.insert(place, waiter);
                    return Some(lane);
                }
            },
        };
        admission.answer(place, waiter, answer);
        None
    }
}

/// How long a request may wait. A first probe is due within an interval, and may then time out.
fn patience(settings: &config::Pool, lane: Lane) -> Option<Duration> {
    match (&settings.health, lane) {
        (Some(health), Lane::Verdict) => {
            let probe = health.timeout.unwrap_or(UNTIMED_PROBE);
            Some(health.interval.saturating_add(probe).saturating_mul(2))
        }
        _ => settings.admission.as_ref()?.queue_timeout,
    }
}

/// A place in a pool's queue. Dropping it leaves the queue.
///
/// The holder owns the timer: poll on each wake-up, and call [`Ticket::expire`] at
/// [`Ticket::expires`].
pub struct Ticket {
    pool: Arc<Pool>,
    /// `None` once it has had its answer.
    place: Option<Place>,
    timeout: Time,
    deadline: Time,
}

impl Ticket {
    /// The earlier of `queue_timeout` and the request's deadline.
    pub fn expires(&self) -> Time {
        self.timeout.min(self.deadline)
    }

    /// Gives the refusal by itself from [`Ticket::expires`] on, but is not woken for it.
    pub fn poll(&mut self, cx: &mut Context, now: Time) -> Poll<Result<Lease, Failure>> {
        let answer = self.place.and_then(|place| {
            let mut admission = self.pool.admission.lock();
            admission.now = admission.now.max(now);
            if let Some(waiter) = admission.queue.get_mut(place) {
                waiter.waker = Some(cx.waker().clone());
            }
            admission.answers.remove(&place)
        });
        if let Some(answer) = answer {
            self.place = None;
            return Poll::Ready(answer.and_then(|lease| match now < self.deadline {
                true => Ok(lease),
                false => Err(deadline_passed()),
            }));
        }
        match now < self.expires() {
            true => Poll::Pending,
            false => Poll::Ready(Err(self.expire())),
        }
    }

    /// Leaves the queue, and says why the wait ran out.
    pub fn expire(&mut self) -> Failure {
        match self.leave() {
            _ if self.deadline <= self.timeout => deadline_passed(),
            Some(Lane::Verdict) => Failure::new(Reason::NoBackend, "no probe has finished yet"),
            _ => Failure::new(Reason::QueueTimeout, "no slot came free in time"),
        }
    }

    fn leave(&mut self) -> Option<Lane> {
        let place = self.place.take()?;
        let (waiter, unwanted_answer) = self.pool.with_admission(|admission| {
            let waiter = admission.queue.remove(place);
            (waiter, admission.answers.remove(&place))
        });
        drop(unwanted_answer);
        waiter.map(|waiter| waiter.lane)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.leave();
    }
}

impl std::fmt::Debug for Ticket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Ticket({:?})", self.place)
    }
}
