//! Sharing a worker with a transfer that never has to wait.

use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::clock;
use crate::time::Time;

/// A turn grows by its shortest length for each of these that the task has waited for it.
const WAIT_PER_GROWTH: Duration = Duration::from_micros(200);
const MOST_GROWTH: u128 = 7;

/// Counts a task's work, and lets the worker's other tasks run after `SHORTEST` of it, which
/// should take 100 to 200 µs. So an occasional request hardly waits. On a busy worker the turns
/// are longer, or the task would crawl, and its state would leave the CPU's cache each time.
#[derive(Clone)]
pub struct Turn<const SHORTEST: usize> {
    left: usize,
    yielded_at: Option<Time>,
}

impl<const SHORTEST: usize> Default for Turn<SHORTEST> {
    fn default() -> Self {
        Turn {
            left: SHORTEST,
            yielded_at: None,
        }
    }
}

impl<const SHORTEST: usize> Turn<SHORTEST> {
    pub fn spend(&mut self, work: usize) {
        self.left = self.left.saturating_sub(work);
    }

    pub fn is_over(&self) -> bool {
        self.left == 0
    }

    /// Pending once if the turn is over. The task is woken after the worker has looked for events.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(yielded_at) = self.yielded_at.take() {
            let growth = clock::now().since(yielded_at).as_nanos() / WAIT_PER_GROWTH.as_nanos();
            self.left = SHORTEST * (1 + growth.min(MOST_GROWTH) as usize);
        } else if self.is_over() {
            self.yielded_at = Some(clock::now());
            return pin!(tokio::task::yield_now()).poll(cx);
        }
        Poll::Ready(())
    }
}
