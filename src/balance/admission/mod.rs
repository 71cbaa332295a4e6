//! Admission: joining the queue, being served from it, and leaving it.
//!
//! Invariants, whenever the lock is free:
//! - No slot is free that a waiter could use, unless whoever freed it is about to offer it.
//! - `PoolShared::waiting` is the queue's length. A newcomer raises it *before* its last look for a
//!   slot, and a lease reads it *after* freeing one, so at least one of them sees the other.
//! - A ticket's place is either in the queue or among the answers, until the ticket takes it.
//!
//! No lease is dropped under the lock, since dropping one takes the lock.

mod queue;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use foldhash::HashMap;
use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use smallvec::SmallVec;

use self::queue::{Queue, Waiter, WaiterId};
use super::backend::Backend;
use super::backend::health::Availability;
use super::backend::shared::PoolShared;
use super::lease::Lease;
use super::request::{HashedKeys, Request};
use super::selection::backend_set::BackendSet;
use super::selection::choice::{FreeSlots, WaitFor};
use super::selection::{Attempt, Selector, deadline_passed, no_backend};
use crate::config;
use crate::failure::{Failure, Reason};
use crate::time::Time;

/// How many requests may wait for a pool's first probes, beside its queue.
const MAX_AWAITING_PROBE: usize = 65_536;
/// How long they wait for a probe that has no timeout.
const UNTIMED_PROBE: Duration = Duration::from_secs(30);

/// What a request for a backend comes to.
#[derive(Debug)]
pub enum Acquired {
    Lease(Lease),
    Queued(Ticket),
    Refused(Failure),
}

/// A pool's queue, and the serving of it.
pub(super) struct AdmissionControl {
    state: CachePadded<Mutex<QueueState>>,
    selector: Arc<Selector>,
    shared: Arc<PoolShared>,
}

struct QueueState {
    queue: Queue,
    answers: HashMap<WaiterId, Result<Lease, Failure>>,
    /// Woken once the lock is released.
    answered: SmallVec<[Waker; 2]>,
    /// The latest time that any caller gave. A lease that is dropped has none to give.
    now: Time,
    rng: SmallRng,
}

impl QueueState {
    fn new(now: Time) -> QueueState {
        QueueState {
            queue: Queue::default(),
            answers: HashMap::default(),
            answered: SmallVec::new(),
            now,
            rng: SmallRng::seed_from_u64(now.as_nanos()),
        }
    }

    fn answer(&mut self, id: WaiterId, waiter: Waiter, answer: Result<Lease, Failure>) {
        self.answers.insert(id, answer);
        self.answered.extend(waiter.waker);
    }

    /// Refuses waiters until the queue is within its length.
    fn shed(&mut self, settings: &config::Pool) {
        let length = settings
            .admission
            .as_ref()
            .map_or(0, |admission| admission.queue);
        while self.queue.len() - self.queue.for_first_probe() > length
            && let Some(id) = self.queue.first_to_shed()
            && let Some(waiter) = self.queue.remove(id)
        {
            let failure = match self.queue.highest_priority() > Some(id.priority) {
                true => Failure::new(Reason::Shed, "more important work filled the queue"),
                false => Failure::new(Reason::QueueFull, "no slot is free and the queue is full"),
            };
            self.answer(id, waiter, Err(failure));
        }
    }
}

impl AdmissionControl {
    pub fn new(selector: Arc<Selector>, shared: Arc<PoolShared>, now: Time) -> AdmissionControl {
        let state = Mutex::new(QueueState::new(now)).into();
        AdmissionControl {
            state,
            selector,
            shared,
        }
    }

    /// Moves the clock that a dropped lease or ticket goes by.
    pub fn tick(&self, now: Time) {
        let mut state = self.state.lock();
        state.now = state.now.max(now);
    }

    /// The queue's length, and how long its oldest waiter has waited.
    pub fn backlog(&self, now: Time) -> (usize, Duration) {
        let queue = &self.state.lock().queue;
        (
            queue.len(),
            now.since(queue.oldest_arrival().unwrap_or(now)),
        )
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut QueueState) -> T) -> T {
        let mut state = self.state.lock();
        let result = work(&mut state);
        self.shared.waiting.store(state.queue.len(), SeqCst);
        let answered = std::mem::take(&mut state.answered);
        drop(state);
        answered.into_iter().for_each(Waker::wake);
        result
    }

    /// The way in when the pool is full or others are waiting.
    pub(super) fn enqueue(
        self: &Arc<Self>,
        request: &Request,
        keys: HashedKeys,
        now: Time,
    ) -> Acquired {
        self.with_state(|state| {
            state.now = state.now.max(now);
            let queue = &mut state.queue;
            self.shared.waiting.store(queue.len() + 1, SeqCst);
            let set = self.selector.set.load();
            let settings = &*set.layout.settings;
            let attempt = Attempt {
                keys,
                tried: request.tried,
                room: match queue.is_saturated() {
                    true => FreeSlots::Nowhere,
                    false => FreeSlots::Unknown,
                },
                now,
            };
            let lane = match self.selector.place(&set, attempt, &mut state.rng) {
                Ok(lease) => return Acquired::Lease(lease),
                Err(None) => return Acquired::Refused(no_backend(&set)),
                Err(Some(WaitFor::FirstProbe)) if queue.for_first_probe() >= MAX_AWAITING_PROBE => {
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
            let id = queue.push(request.priority, waiter);
            state.shed(settings);
            if state.queue.get_mut(id).is_none()
                && let Some(Err(failure)) = state.answers.remove(&id)
            {
                return Acquired::Refused(failure);
            }
            Acquired::Queued(Ticket {
                control: self.clone(),
                id: Some(id),
                timeout: now.deadline(patience(settings, lane)),
                deadline: request.deadline,
            })
        })
    }

    /// Makes room on `backend` by calling `free`, and offers it to the waiters.
    pub(super) fn offer(&self, backend: &Backend, free: impl FnOnce()) {
        self.with_state(|state| {
            free();
            // A trial changes who is usable, both when it is offered and when it is taken.
            if backend.availability() == Availability::Trial {
                return self.serve_all(state);
            }
            let set = self.selector.set.load();
            let Some(index) = set.index_of(backend) else {
                return;
            };
            let lanes = [WaitFor::Any, WaitFor::Retry, WaitFor::Backend(backend.id())];
            let mut last = None;
            while backend.has_room()
                && backend.availability() != Availability::Unavailable
                && let Some(id) = state.queue.next_in(&lanes, last, state.now)
            {
                self.serve(state, &set, id, FreeSlots::At(index));
                last = Some(id);
            }
        });
    }

    /// Looks afresh at every waiter, after a change of members, health or limits.
    pub(super) fn reconsider_waiters(&self, now: Time) {
        self.with_state(|state| {
            state.now = state.now.max(now);
            self.serve_all(state);
        });
    }

    fn serve_all(&self, state: &mut QueueState) {
        let set = self.selector.set.load();
        let mut room = FreeSlots::Unknown;
        for id in state.queue.in_order(state.now) {
            if self.serve(state, &set, id, room) == Some(WaitFor::Any) {
                room = FreeSlots::Nowhere;
            }
        }
        state.shed(&set.layout.settings);
    }

    /// Answers a waiter if it can, or else returns the lane that it now waits in.
    fn serve(
        &self,
        state: &mut QueueState,
        set: &BackendSet,
        id: WaiterId,
        room: FreeSlots,
    ) -> Option<WaitFor> {
        let mut waiter = state.queue.remove(id)?;
        let attempt = Attempt {
            keys: waiter.keys,
            tried: &waiter.tried,
            room,
            now: state.now,
        };
        let answer = match attempt.now < waiter.deadline {
            false => Err(deadline_passed()),
            true => match self.selector.place(set, attempt, &mut state.rng) {
                Ok(lease) => Ok(lease),
                Err(None) => Err(no_backend(set)),
                Err(Some(lane)) => {
                    waiter.lane = lane;
                    state.queue.insert(id, waiter);
                    return Some(lane);
                }
            },
        };
        state.answer(id, waiter, answer);
        None
    }
}

/// How long a request may wait. A first probe is due within an interval, and may then time out.
fn patience(settings: &config::Pool, lane: WaitFor) -> Option<Duration> {
    match (&settings.health, lane) {
        (Some(health), WaitFor::FirstProbe) => {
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
    control: Arc<AdmissionControl>,
    /// `None` once it has had its answer.
    id: Option<WaiterId>,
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
        let answer = self.id.and_then(|id| {
            let mut state = self.control.state.lock();
            state.now = state.now.max(now);
            if let Some(waiter) = state.queue.get_mut(id) {
                waiter.waker = Some(cx.waker().clone());
            }
            state.answers.remove(&id)
        });
        if let Some(answer) = answer {
            self.id = None;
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
            Some(WaitFor::FirstProbe) => {
                Failure::new(Reason::NoBackend, "no probe has finished yet")
            }
            _ => Failure::new(Reason::QueueTimeout, "no slot came free in time"),
        }
    }

    fn leave(&mut self) -> Option<WaitFor> {
        let id = self.id.take()?;
        let (waiter, unwanted_answer) = self.control.with_state(|state| {
            let waiter = state.queue.remove(id);
            (waiter, state.answers.remove(&id))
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
        write!(f, "Ticket({:?})", self.id)
    }
}
