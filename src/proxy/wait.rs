//! Waiting on a client's behalf, for a backend or for room in the budget.

use std::future::{pending, poll_fn};
use std::net::IpAddr;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::overload::{Resource, Verdict};
use super::{WorkerFrontend, blame};
use crate::failure::Failure;
use crate::net::{Timer, clock};
use crate::time::Time;

/// How often the budget is looked at while room is being made, and for how long at most.
const RECHECK: Duration = Duration::from_millis(20);
const LONGEST_WAIT_FOR_ROOM: Duration = Duration::from_secs(5);

/// A client that is waiting.
pub trait Waiter: Sized {
    fn timer(&mut self) -> &mut Timer;

    /// When its whole exchange runs out of time.
    fn deadline(&self) -> Time;

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<Failure>;

    /// `None` if `until` comes first. The client is looked at before `work`, so one that has left
    /// never goes further.
    async fn wait<T>(
        &mut self,
        until: Time,
        work: impl Future<Output = T>,
    ) -> Result<Option<T>, Failure> {
        let (mut work, deadline) = (pin!(work), self.deadline());
        poll_fn(|cx| {
            if let Poll::Ready(failure) = self.poll_gone(cx) {
                return Poll::Ready(Err(failure));
            }
            if let Poll::Ready(done) = work.as_mut().poll(cx) {
                return Poll::Ready(Ok(Some(done)));
            }
            let passed = self.timer().poll(cx, until.min(deadline));
            passed.map(|()| {
                (until < deadline)
                    .then_some(None)
                    .ok_or_else(blame::deadline)
            })
        })
        .await
    }

    async fn pause(&mut self, until: Time) -> Result<(), Failure> {
        self.wait(until, pending::<()>()).await.map(drop)
    }

    /// Waits until the budget admits work of `client`'s that takes more of `resource`.
    async fn wait_for_room(
        &mut self,
        frontend: &WorkerFrontend,
        resource: Resource,
        client: IpAddr,
    ) -> Result<(), Failure> {
        let give_up = clock::now() + LONGEST_WAIT_FOR_ROOM;
        // Other workers may have idle backend connections, which they are about to close.
        let mut second_look = resource == Resource::Descriptors;
        loop {
            match (frontend.verdict(resource, client), clock::now()) {
                (Verdict::Admit, _) => return Ok(()),
                (Verdict::Refuse, _) if std::mem::take(&mut second_look) => {}
                (Verdict::Wait, now) if now < give_up => {}
                (verdict, _) => return Err(resource.failure(verdict)),
            }
            self.pause(clock::now() + RECHECK).await?;
        }
    }
}
