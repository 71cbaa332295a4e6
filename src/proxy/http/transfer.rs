//! One attempt on the wire: the request's body goes up while the response comes down.

use std::task::{Context, Poll};
use std::time::Duration;

use http::StatusCode;

use super::upload::Upload;
use crate::balance::Lease;
use crate::failure::Failure;
use crate::message::{Fields, Name, Request, Response};
use crate::net::{Alarm, Broken, End};
use crate::proxy::blame;
use crate::proxy::dispatch::Waiter;
use crate::proxy::flow::{Direction, State, Timeout};
use crate::time::Time;
use crate::wire::{Backend, Client};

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
    pub alarm: &'a mut Alarm,
    pub upload: Upload<'a>,
    pub expects: Continue,
}

pub struct Transfer {
    pub backend: Backend,
    pub up: Direction,
    pub down: Direction,
    /// How many interim responses the backend has sent.
    pub interim: usize,
    /// The backend has promised that it did not act on the request.
    pub refused: bool,
}

impl Transfer {
    pub fn new(backend: Backend, now: Time) -> Transfer {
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
            .map_err(|broken| {
                self.refused = matches!(broken, Broken::Refused);
                if self.refused {
                    blame::backend(broken)
                } else {
                    blame::client(broken)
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
        end: &mut ClientEnd<'_, impl Client>,
        limits: &Limits,
        lease: &Lease,
    ) -> Poll<Result<Response, Failure>> {
        self.send_body(cx, end)?;
        while let Poll::Ready(response) = self.backend.poll_response(cx) {
            let mut response = response.map_err(|broken| {
                self.refused = matches!(broken, Broken::Refused);
                blame::backend(broken)
            })?;
            if !response.status.is_informational()
                || response.status == StatusCode::SWITCHING_PROTOCOLS
            {
                return Poll::Ready(Ok(response));
            }
            self.interim += 1 + response.fields.lines().map(<[u8]>::len).sum::<usize>() / 1024;
            if self.interim > MOST_INTERIM_RESPONSES {
                return Poll::Ready(Err(blame::backend(Broken::Malformed(
                    "over 1,000 interim responses, or 1 MiB of them",
                ))));
            }
            end.inform(&mut response);
        }
        if end.expects == Continue::Awaited
            && end
                .alarm
                .poll(cx, self.up.stirred_at + CONTINUE_AFTER)
                .is_ready()
        {
            end.inform(&mut Response::new(StatusCode::CONTINUE, Fields::new()));
        }
        if end.client.backlog() > 0
            && let Poll::Ready(Err(broken)) = end.client.poll_flush(cx)
        {
            return Poll::Ready(Err(blame::client(broken)));
        }
        self.poll_trouble(cx, end, limits, lease).map(Err)
    }

    /// Relays the response's body. With `whole_upload`, also waits for the request's to end.
    pub fn poll_body(
        &mut self,
        cx: &mut Context<'_>,
        end: &mut ClientEnd<'_, impl Client>,
        limits: &Limits,
        lease: &Lease,
        whole_upload: bool,
    ) -> Poll<Result<(), Failure>> {
        self.down
            .advance(cx, &mut self.backend, end.client)
            .map_err(|(at, broken)| match at {
                End::Source => blame::backend(broken),
                End::Sink => blame::client(broken),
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
        self.poll_trouble(cx, end, limits, lease).map(Err)
    }

    fn send_body(
        &mut self,
        cx: &mut Context<'_>,
        end: &mut ClientEnd<'_, impl Client>,
    ) -> Result<(), Failure> {
        let sent = self
            .up
            .advance(cx, &mut end.upload.from(end.client), &mut self.backend);
        if end.expects == Continue::Awaited && end.upload.taken > 0 {
            end.expects = Continue::NotAsked;
        }
        match sent {
            Err((End::Source, broken)) => Err(blame::client(broken)),
            // A backend that stops taking the body may have said why, so its response decides.
            Err((End::Sink, _)) | Ok(()) => Ok(()),
        }
    }

    /// Ready once the client has left or a timeout has passed.
    fn poll_trouble(
        &self,
        cx: &mut Context<'_>,
        end: &mut ClientEnd<'_, impl Client>,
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
                up.stirred_at
                    .max(down.stirred_at)
                    .deadline(limits.stream_idle),
                Timeout::ResponseIdle,
            ),
            (false, State::Running) => (Time::NEVER, Timeout::NoResponse),
            (false, _) => (up.stirred_at.deadline(limits.response), Timeout::NoResponse),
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
        Timeout::poll_first(cx, end.alarm, lease, timeouts)
    }
}

impl<C: Client> Waiter for ClientEnd<'_, C> {
    fn alarm(&mut self) -> &mut Alarm {
        self.alarm
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.client.poll_gone(cx)
    }
}

impl<C: Client> ClientEnd<'_, C> {
    fn inform(&mut self, response: &mut Response) {
        if response.status == StatusCode::CONTINUE
            && std::mem::replace(&mut self.expects, Continue::Sent) == Continue::Sent
        {
            return;
        }
        self.client.inform(response);
    }
}
