//! The two directions between a client and a backend, and the timeouts that watch them.

use std::mem;
use std::task::{Context, Poll};
use std::time::Duration;

use super::blame;
use crate::balance::Lease;
use crate::failure::{Failure, Reason};
use crate::net::{Timer, clock};
use crate::time::Time;
use crate::wire::{End, Pump, Sink, Source, TransportError};

#[derive(Default)]
pub struct Direction {
    pump: Pump,
    pub state: State,
    /// When a byte last moved.
    pub last_progress: Time,
    /// `last_progress` is as good as now, so the clock need not be read.
    just_begun: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum State {
    #[default]
    NotBegun,
    Running,
    Done,
    Failed,
}

impl Direction {
    pub fn begin(now: Time) -> Direction {
        Direction {
            pump: Pump::default(),
            state: State::Running,
            last_progress: now,
            just_begun: true,
        }
    }

    /// Moves what can be moved now. An error comes with the end that it is from.
    pub fn advance(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut impl Source,
        sink: &mut impl Sink,
    ) -> Result<(), (End, TransportError)> {
        if self.state != State::Running {
            return Ok(());
        }
        let polled = self.pump.poll(cx, source, sink);
        if self.pump.take_progress() & !mem::take(&mut self.just_begun) {
            self.last_progress = clock::now();
        }
        let Poll::Ready(result) = polled else {
            return Ok(());
        };
        self.state = if result.is_ok() {
            State::Done
        } else {
            State::Failed
        };
        result.map_err(|error| (self.pump.at(), error))
    }

    pub fn waits_for(&self, end: End) -> bool {
        self.state == State::Running && self.pump.at() == end
    }

    /// Whether it waits for `end`, or has failed there.
    pub fn got_stuck_at(&self, end: End) -> bool {
        self.state != State::Done && self.pump.at() == end
    }

    pub fn moved(&self) -> u64 {
        self.pump.moved()
    }

    /// When the wait for `end`, if there is one, has lasted `limit`.
    pub fn stalls_at(&self, end: End, limit: Option<Duration>) -> Time {
        if self.waits_for(end) {
            self.last_progress.deadline(limit)
        } else {
            Time::NEVER
        }
    }
}

/// The timeouts of work under way.
#[derive(Clone, Copy, PartialEq)]
pub enum Timeout {
    Deadline,
    ClientTakesNothing,
    ClientSendsNothing,
    BackendTakesNothing,
    NoResponse,
    /// Of a request whose response has begun, or of a gRPC call.
    ResponseIdle,
    /// Of a tunnel or a TCP session.
    TunnelIdle,
}

impl Timeout {
    /// Ready with the first of `timeouts` that has passed, or when probes have cut the backend off.
    pub fn poll_first<const N: usize>(
        cx: &mut Context<'_>,
        timer: &mut Timer,
        lease: &Lease,
        timeouts: [(Time, Timeout); N],
    ) -> Poll<Failure> {
        if lease.is_cut() {
            let cause = "probes marked the backend down, and close_on_down is set";
            return Poll::Ready(Failure::new(Reason::BackendClosed, cause).blameless());
        }
        match timeouts.into_iter().min_by_key(|&(time, _)| time) {
            Some((time, timeout)) => timer.poll(cx, time).map(|()| timeout.failure()),
            None => Poll::Pending,
        }
    }

    pub fn failure(self) -> Failure {
        use Reason::{ClientTimeout, ResponseTimeout};
        const SILENCE: &str = "both sides were silent for the stream_idle timeout";
        match self {
            Timeout::Deadline => blame::deadline(),
            Timeout::ClientTakesNothing => {
                Failure::new(ClientTimeout, "the client stopped reading")
            }
            Timeout::ClientSendsNothing => {
                Failure::new(ClientTimeout, "the request's body stopped arriving")
            }
            Timeout::BackendTakesNothing => {
                Failure::new(ResponseTimeout, "the backend stopped reading")
            }
            Timeout::NoResponse => {
                Failure::new(ResponseTimeout, "no reply within the response timeout")
            }
            Timeout::ResponseIdle => Failure::new(ResponseTimeout, SILENCE).blameless(),
            Timeout::TunnelIdle => Failure::new(ClientTimeout, SILENCE),
        }
    }
}
