//! One timer for all of a task's deadlines.
//!
//! Deadlines mostly move later, on every request or byte. The timer is left alone when they do: it
//! fires early, finds that the deadline has moved, and only then is set again.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use tokio::task::coop::unconstrained;
use tokio::time::{Sleep, sleep_until};

use super::clock;
use crate::time::Time;

/// Belongs to one task, whose waker it keeps.
#[derive(Default)]
pub struct Timer {
    sleep: Option<Pin<Box<Sleep>>>,
    set_for: Time,
}

impl Timer {
    /// Ready once `deadline` has passed.
    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>, deadline: Time) -> Poll<()> {
        let running = self.sleep.as_ref().is_some_and(|sleep| !sleep.is_elapsed());
        if deadline == Time::NEVER || (running && self.set_for <= deadline) {
            return Poll::Pending;
        }
        self.set(cx, deadline)
    }

    /// Runs `work`, or gives `None` at `deadline`.
    pub async fn limit<T>(&mut self, deadline: Time, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Ready(done) => Poll::Ready(Some(done)),
            Poll::Pending => self.poll(cx, deadline).map(|()| None),
        })
        .await
    }

    fn set(&mut self, cx: &mut Context<'_>, deadline: Time) -> Poll<()> {
        if clock::now() >= deadline {
            return Poll::Ready(());
        }
        self.set_for = deadline;
        let timer = sleep_until(clock::instant(deadline));
        let sleep = match &mut self.sleep {
            Some(sleep) => {
                sleep.set(timer);
                sleep
            }
            none => none.insert(Box::pin(timer)),
        };
        // This poll is the only one, so it must store the waker even when the task is due to yield.
        Pin::new(&mut unconstrained(sleep)).poll(cx)
    }
}
