//! The two directions between a client and a backend, and the timeouts that watch them.

use std::mem;
use std::task::{Context, Poll};
use std::time::Duration;

use super::blame;
use super::tasks::TaskHandle;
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

    /// For no bytes at all: only what `sink` has queued is left to send.
    pub fn begin_empty(now: Time, sink: &mut impl Sink) -> Direction {
        sink.finish(None);
        Direction {
            pump: Pump::ended(),
            ..Direction::begin(now)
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

    /// Moves nothing more, and waits for nobody.
    pub fn abandon(&mut self) {
        if self.state == State::Running {
            self.state = State::Failed;
        }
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

    /// Since when it has waited for `end` with no byte moving. `NEVER` if it does not wait for it.
    pub fn stalled_since(&self, end: End) -> Time {
        if self.waits_for(end) {
            self.last_progress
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
    /// Ready with the first timeout that passes, or once the task is evicted for having stalled.
    ///
    /// `stalls` say since when a peer has been waited for, each under the `stall` timeout, and
    /// `deadlines` when the other timeouts run out.
    #[inline]
    pub fn poll_first<const STALLS: usize, const DEADLINES: usize>(
        cx: &mut Context<'_>,
        (timer, task): (&mut Timer, &TaskHandle),
        (stalls, stall): ([(Time, Timeout); STALLS], Option<Duration>),
        deadlines: [(Time, Timeout); DEADLINES],
    ) -> Poll<Failure> {
        let earlier = |one: (Time, Timeout), other: (Time, Timeout)| {
            if other.0 < one.0 { other } else { one }
        };
        let (since, stalled) = stalls
            .into_iter()
            .fold((Time::NEVER, Timeout::Deadline), earlier);
        if task.is_evicted_if_stalled(since) {
            return Poll::Ready(blame::evicted());
        }
        let (time, timeout) = deadlines
            .into_iter()
            .fold((since.deadline(stall), stalled), earlier);
        (task.poll_deadline(cx, timer, time)).map(|()| timeout.failure())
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
