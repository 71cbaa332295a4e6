//! A waiter's side of the queue.

use std::sync::Arc;
use std::task::{Context, Poll};

use super::AdmissionControl;
use super::queue::WaiterId;
use crate::balance::lease::Lease;
use crate::balance::selection::choice::WaitFor;
use crate::balance::selection::deadline_passed;
use crate::failure::{Failure, Reason};
use crate::time::Time;

/// A place in a pool's queue. Dropping it leaves the queue.
///
/// The holder owns the timer: poll on each wake-up, and call [`Ticket::expire`] at
/// [`Ticket::expires`].
pub struct Ticket {
    pub(super) control: Arc<AdmissionControl>,
    /// `None` once it has had its answer.
    pub(super) id: Option<WaiterId>,
    pub(super) timeout: Time,
    pub(super) deadline: Time,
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
        if let Some((answer, _)) = answer {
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
            if let Some(waiter) = &waiter {
                state.turned_away += 1;
                state
                    .queue
                    .gave_up(id.priority, state.now.since(waiter.arrived), state.now);
            }
            (waiter, state.answers.remove(&id))
        });
        drop(unwanted_answer);
        waiter.map(|waiter| waiter.wait_for)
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
