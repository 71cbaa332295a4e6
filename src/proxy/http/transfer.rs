//! One attempt on the wire: the request's body goes up while the response comes down.

use std::task::{Context, Poll};
use std::time::Duration;

use http::StatusCode;

use super::upload::Upload;
use crate::balance::Lease;
use crate::failure::Failure;
use crate::message::{Fields, Name, Request, Response};
use crate::net::Timer;
use crate::proxy::blame;
use crate::proxy::direction::{Direction, State, Timeout};
use crate::proxy::dispatch::Waiter;
use crate::time::Time;
use crate::wire::{BackendCodec, ClientCodec, End, TransportError};

/// A backend that ignores `Expect: 100-continue` would leave its client waiting. curl waits 1 s.
const CONTINUE_AFTER: Duration = Duration::from_millis(500);
/// They are queued whether or not the client reads, so each KiB of one counts as another.
const MOST_INTERIM_RESPONSES: usize = 1000;

#[derive(Clone, Copy)]
pub struct Limits {
    pub deadline: Time,
    pub stall: Option<Duration>,
    pub response: Option<Duration>,
    pub stream_idle: Option<Duration>,
    /// Either side of a gRPC call may rightly be silent for long.
    pub grpc: bool,
}

/// Where a client is with `Expect: 100-continue`.
#[derive(Clone, Copy, PartialEq)]
pub enum Continue {
    NotAsked,
    Awaited,
    Sent,
}

impl Continue {
    pub fn asked_by(request: &Request) -> Continue {
        let asked = request
            .fields
            .list(Name::Expect)
            .any(|what| what.eq_ignore_ascii_case(b"100-continue"));
        if asked && !request.body.is_empty() {
            Continue::Awaited
        } else {
            Continue::NotAsked
        }
    }
}

/// What an exchange lends to each of its attempts.
pub struct ClientEnd<'a, C> {
    pub client: &'a mut C,
    pub timer: &'a mut Timer,
    pub upload: Upload<'a>,
    pub expects: Continue,
}

pub struct Transfer {
    pub backend: BackendCodec,
    pub up: Direction,
    pub down: Direction,
    /// How many interim responses the backend has sent.
    pub interim: usize,
    /// The backend has promised that it did not act on the request.
    pub refused: bool,
}

impl Transfer {
    pub fn new(backend: BackendCodec, now: Time) -> Transfer {
        Transfer {
            backend,
            up: Direction::begin(now),
            down: Direction::default(),
            interim: 0,
            refused: false,
        }
    }

    /// Queues the request's head. `max_head` limits the response's.
    pub fn send(
        &mut self,
        request: &mut Request,
        keep_alive: bool,
        max_head: usize,
    ) -> Result<(), Failure> {
        self.backend
            .send(request, keep_alive, max_head)
            .map_err(|error| {
                self.refused = matches!(error, TransportError::Refused);
                if self.refused {
                    blame::backend(error)
                } else {
                    blame::client(error)
                }
            })
    }

    pub fn begin_response(&mut self, now: Time) {
        self.down = Direction::begin(now);
    }

    /// Sends the request and relays interim responses, until the final response's head.
    pub fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        end: &mut ClientEnd<'_, impl ClientCodec>,
        limits: &Limits,
        lease: &Lease,
    ) -> Poll<Result<Response, Failure>> {
        self.send_body(cx, end)?;
        while let Poll::Ready(response) = self.backend.poll_response(cx) {
            let mut response = response.map_err(|error| {
                self.refused = matches!(error, TransportError::Refused);
                blame::backend(error)
            })?;
            if !response.status.is_informational()
                || response.status == StatusCode::SWITCHING_PROTOCOLS
            {
                return Poll::Ready(Ok(response));
            }
            self.interim += 1 + response.fields.lines().map(<[u8]>::len).sum::<usize>() / 1024;
            if self.interim > MOST_INTERIM_RESPONSES {
                return Poll::Ready(Err(blame::backend(TransportError::Malformed(
                    "over 1,000 interim responses, or 1 MiB of them",
                ))));
            }
            end.inform(&mut response);
        }
        if end.expects == Continue::Awaited
            && end
                .timer
                .poll(cx, self.up.last_progress + CONTINUE_AFTER)
                .is_ready()
        {
            end.inform(&mut Response::new(StatusCode::CONTINUE, Fields::new()));
        }
        if end.client.backlog() > 0
            && let Poll::Ready(Err(error)) = end.client.poll_flush(cx)
        {
            return Poll::Ready(Err(blame::client(error)));
        }
        self.poll_failure(cx, end, limits, lease).map(Err)
    }

    /// Relays the response's body. With `whole_upload`, also waits for the request's to end.
    pub fn poll_body(
        &mut self,
        cx: &mut Context<'_>,
        end: &mut ClientEnd<'_, impl ClientCodec>,
        limits: &Limits,
        lease: &Lease,
        whole_upload: bool,
    ) -> Poll<Result<(), Failure>> {
        self.down
            .advance(cx, &mut self.backend, end.client)
            .map_err(|(at, error)| match at {
                End::Source => blame::backend(error),
                End::Sink => blame::client(error),
            })?;
        if self.down.state == State::Done && !whole_upload {
            return Poll::Ready(Ok(()));
        }
        self.send_body(cx, end)?;
        let mut upload_is_over =
            || self.up.state != State::Running || self.backend.poll_reset(cx).is_ready();
        if self.down.state == State::Done && upload_is_over() {
            return Poll::Ready(Ok(()));
        }
        self.poll_failure(cx, end, limits, lease).map(Err)
    }

    fn send_body(
        &mut self,
        cx: &mut Context<'_>,
        end: &mut ClientEnd<'_, impl ClientCodec>,
    ) -> Result<(), Failure> {
        let sent = self
            .up
            .advance(cx, &mut end.upload.from(end.client), &mut self.backend);
        if end.expects == Continue::Awaited && end.upload.taken > 0 {
            end.expects = Continue::NotAsked;
        }
        match sent {
            Err((End::Source, error)) => Err(blame::client(error)),
            // A backend that stops taking the body may have said why, so its response decides.
            Err((End::Sink, _)) | Ok(()) => Ok(()),
        }
    }

    /// Ready once the client has left or a timeout has passed.
    fn poll_failure(
        &self,
        cx: &mut Context<'_>,
        end: &mut ClientEnd<'_, impl ClientCodec>,
        limits: &Limits,
        lease: &Lease,
    ) -> Poll<Failure> {
        let (up, down) = (&self.up, &self.down);
        // A direction that is waiting for the client hears of its leaving by itself.
        let watched =
            up.waits_for(End::Source) || down.waits_for(End::Sink) || down.state == State::Done;
        if !watched && end.client.poll_gone(cx).is_ready() {
            return Poll::Ready(blame::hung_up());
        }
        let begun = down.state != State::NotBegun;
        let owes_body = !limits.grpc && end.expects != Continue::Awaited;
        let silence = match (begun || limits.grpc, up.state) {
            (true, _) => (
                up.last_progress
                    .max(down.last_progress)
                    .deadline(limits.stream_idle),
                Timeout::ResponseIdle,
            ),
            (false, State::Running) => (Time::NEVER, Timeout::NoResponse),
            (false, _) => (
                up.last_progress.deadline(limits.response),
                Timeout::NoResponse,
            ),
        };
        let timeouts = [
            (limits.deadline, Timeout::Deadline),
            (
                down.stalls_at(End::Sink, limits.stall),
                Timeout::ClientTakesNothing,
            ),
            (
                up.stalls_at(End::Source, limits.stall.filter(|_| owes_body)),
                Timeout::ClientSendsNothing,
            ),
            (
                up.stalls_at(End::Sink, limits.stall),
                Timeout::BackendTakesNothing,
            ),
            silence,
        ];
        Timeout::poll_first(cx, end.timer, lease, timeouts)
    }
}

impl<C: ClientCodec> Waiter for ClientEnd<'_, C> {
    fn timer(&mut self) -> &mut Timer {
        self.timer
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.client.poll_gone(cx)
    }
}

impl<C: ClientCodec> ClientEnd<'_, C> {
    fn inform(&mut self, response: &mut Response) {
        if response.status == StatusCode::CONTINUE
            && std::mem::replace(&mut self.expects, Continue::Sent) == Continue::Sent
        {
            return;
        }
        self.client.inform(response);
    }
}
