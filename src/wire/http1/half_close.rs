//! A client that closes its sending half after its last request, as `nc` and some monitors do.
//!
//! That looks the same as a client that has left, until something is written to it.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::net::{Stream, Timer, clock};
use crate::time::Time;

/// How long such a client's reply may take to begin, and how often it is looked at from then on.
const GRACE: Duration = Duration::from_secs(1);

pub struct HalfClose {
    requested_at: Time,
    /// When to look again, once the close has been seen.
    due: Option<Time>,
    timer: Timer,
}

impl HalfClose {
    /// For a request that has just arrived.
    pub fn new() -> HalfClose {
        HalfClose {
            requested_at: clock::now(),
            due: None,
            timer: Timer::default(),
        }
    }

    /// Ready once the client, whose sending half is closed, counts as gone.
    pub fn poll_gone(
        &mut self,
        cx: &mut Context<'_>,
        stream: &Stream,
        responding: bool,
    ) -> Poll<()> {
        // A close in the middle of a long reply is a client that has had enough.
        if self.due.is_none() && responding && clock::now() > self.requested_at + GRACE {
            return Poll::Ready(());
        }
        loop {
            let due = self.due.get_or_insert_with(|| clock::now() + GRACE);
            ready!(self.timer.poll(cx, *due));
            if !responding || stream.is_reset() {
                return Poll::Ready(());
            }
            *due = clock::now() + GRACE;
        }
    }
}
