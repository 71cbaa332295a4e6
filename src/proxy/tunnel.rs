//! Bytes both ways, unread: a TCP session, or an HTTP connection after a 101.
//!
//! Each direction ends by itself, with a half-close. Any other ending resets both sides, so that
//! neither takes a broken stream for a whole one.

use std::task::{Context, Poll};
use std::time::Duration;

use super::blame;
use super::direction::{Direction, State, Timeout};
use super::record::RequestRecord;
use super::tasks::TaskHandle;
use crate::balance::Lease;
use crate::failure::Failure;
use crate::net::{Stream, Timer};
use crate::time::Time;
use crate::wire::{End, Sink};

pub struct Tunnel {
    up: Direction,
    down: Direction,
    stall: Option<Duration>,
    idle: Option<Duration>,
}

impl Tunnel {
    pub fn new(now: Time, stall: Option<Duration>, idle: Option<Duration>) -> Tunnel {
        Tunnel {
            up: Direction::begin(now),
            down: Direction::begin(now),
            stall,
            idle,
        }
    }

    /// Adds what has passed to `account`.
    pub fn add_to_record(&self, record: &mut RequestRecord, lease: &Lease) {
        record.bytes_in += self.up.moved();
        record.bytes_out += self.down.moved();
        record.backend = Some(lease.backend().clone());
    }

    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        ends: (&mut Stream, &mut Stream),
        task: (&mut Timer, &TaskHandle),
        lease: &Lease,
    ) -> Poll<Result<(), Failure>> {
        self.relay(cx, ends, task, lease)
            .map_err(Failure::after_sending)
    }

    fn relay(
        &mut self,
        cx: &mut Context<'_>,
        (client, backend): (&mut Stream, &mut Stream),
        task: (&mut Timer, &TaskHandle),
        lease: &Lease,
    ) -> Poll<Result<(), Failure>> {
        // Both run before either fails: a peer's last words often come just ahead of its reset.
        let up = self.up.advance(cx, client, backend);
        let down = self.down.advance(cx, backend, client);
        client.set_unfinished(self.down.state != State::Done);
        backend.set_unfinished(self.up.state != State::Done);
        match (up, down) {
            (Err((End::Source, error)), _) | (_, Err((End::Sink, error))) => {
                let _ = Sink::poll_flush(backend, cx);
                backend.set_unfinished(true);
                return Poll::Ready(Err(blame::client(error)));
            }
            (Err((End::Sink, error)), _) | (_, Err((End::Source, error))) => {
                let _ = Sink::poll_flush(client, cx);
                client.set_unfinished(true);
                return Poll::Ready(Err(blame::backend(error)));
            }
            (Ok(()), Ok(())) if client.is_unfinished() || backend.is_unfinished() => {}
            (Ok(()), Ok(())) => return Poll::Ready(Ok(())),
        }
        if lease.is_cut() {
            return Poll::Ready(Err(blame::cut_off()));
        }
        let stalls = [
            (
                self.down.stalled_since(End::Sink),
                Timeout::ClientTakesNothing,
            ),
            (
                self.up.stalled_since(End::Sink),
                Timeout::BackendTakesNothing,
            ),
        ];
        let last_progress = self.up.last_progress.max(self.down.last_progress);
        let idle = (last_progress.deadline(self.idle), Timeout::TunnelIdle);
        Timeout::poll_first(cx, task, (stalls, self.stall), [idle]).map(Err)
    }
}
