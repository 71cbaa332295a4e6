//! The client's end of an exchange: its body on the way up, its interim responses, and the timeouts
//! that watch both directions. Every stage after the route reaches the client through this.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::StatusCode;

use super::upload::Upload;
use crate::cache::Followers;
use crate::config::Pool;
use crate::failure::Failure;
use crate::message::{Fields, Name, Request, Response};
use crate::net::Timer;
use crate::policy::{self, Forward, Policy};
use crate::proxy::direction::{Direction, State, Timeout};
use crate::proxy::tasks::TaskHandle;
use crate::proxy::wait::Waiter;
use crate::proxy::{FrontendSnapshot, blame};
use crate::time::Time;
use crate::wire::{ClientCodec, End, Sink};

/// A backend that ignores `Expect: 100-continue` would leave its client waiting. curl waits 1 s.
const CONTINUE_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub struct Timeouts {
    pub deadline: Time,
    pub stall: Option<Duration>,
    pub response: Option<Duration>,
    pub stream_idle: Option<Duration>,
    /// Either side of a gRPC call may rightly be silent for long, also before the response's head.
    pub grpc_call: bool,
}

impl Timeouts {
    /// For a reply of the proxy's own, which waits for nobody but its reader.
    pub fn stall_only(stall: Option<Duration>) -> Timeouts {
        Timeouts {
            deadline: Time::NEVER,
            stall,
            response: None,
            stream_idle: None,
            grpc_call: false,
        }
    }
}

/// Where a client is with `Expect: 100-continue`.
#[derive(Clone, Copy, PartialEq)]
enum Continue {
    NotAsked,
    Awaited,
    Sent,
}

pub struct ClientEnd<'a, C> {
    pub client: &'a mut C,
    pub timer: &'a mut Timer,
    pub task: &'a TaskHandle,
    pub upload: Upload<'a>,
    /// The body's way to the current attempt's backend.
    pub up: Direction,
    pub timeouts: Timeouts,
    /// Other requests that wait for this one's response.
    pub followers: Option<Followers>,
    expects: Continue,
    policy: &'a Policy,
    route: usize,
}

impl<'a, C: ClientCodec> ClientEnd<'a, C> {
    pub fn new(
        client: &'a mut C,
        timer: &'a mut Timer,
        task: &'a TaskHandle,
        snapshot: &'a FrontendSnapshot,
        route: usize,
    ) -> Self {
        let policy = &snapshot.plan.policy;
        ClientEnd {
            client,
            timer,
            task,
            upload: Upload::new(policy, route),
            up: Direction::default(),
            timeouts: Timeouts::stall_only(snapshot.plan.settings.timeouts.stall),
            followers: None,
            expects: Continue::NotAsked,
            policy,
            route,
        }
    }

    /// Notes whether the client waits for a `100 Continue` before it sends the body of `request`.
    pub fn note_expectation(&mut self, request: &Request) {
        let is_continue = |what: &[u8]| what.eq_ignore_ascii_case(b"100-continue");
        if !request.body.is_empty() && request.fields.list(Name::Expect).any(is_continue) {
            self.expects = Continue::Awaited;
        }
    }

    /// Takes the limits of a request that goes to `pool`.
    pub fn limit(&mut self, request: &Request, forward: &Forward, pool: &Pool) {
        self.upload.limit(forward.max_body);
        self.timeouts = Timeouts {
            deadline: forward.deadline,
            stall: self.timeouts.stall,
            response: forward.response_timeout(pool),
            stream_idle: forward.stream_idle,
            grpc_call: forward.grpc && policy::is_grpc_call(request, pool),
        };
    }

    pub fn awaits_continue(&self) -> bool {
        self.expects == Continue::Awaited
    }

    /// Whether the upload is held up by a client that ought to be sending.
    pub fn owes_body(&self) -> bool {
        self.up.waits_for(End::Source)
            && !self.timeouts.grpc_call
            && !self.awaits_continue()
            && !self.upload.has_ended()
    }

    /// Sends the body from its start, to a `backend` that has been given the request's head.
    pub fn begin_upload(&mut self, request: &Request, backend: &mut impl Sink, now: Time) {
        self.upload.rewind();
        self.up = match request.body.is_empty() {
            true => Direction::begin_empty(now, backend),
            false => Direction::begin(now),
        };
    }

    /// Moves what can be moved of the body to `backend`. Fails only by the client's doing.
    pub fn advance_upload(
        &mut self,
        cx: &mut Context<'_>,
        backend: &mut impl Sink,
    ) -> Result<(), Failure> {
        let sent = self
            .up
            .advance(cx, &mut self.upload.from(self.client), backend);
        if self.awaits_continue() && self.upload.taken() > 0 {
            self.expects = Continue::NotAsked;
        }
        match sent {
            Err((End::Source, error)) => Err(blame::client(error)),
            // A backend that stops taking the body may have said why, so its response decides.
            Err((End::Sink, _)) | Ok(()) => Ok(()),
        }
    }

    /// Queues an interim response.
    pub fn inform(&mut self, response: &mut Response) {
        if response.status == StatusCode::CONTINUE
            && std::mem::replace(&mut self.expects, Continue::Sent) == Continue::Sent
        {
            return;
        }
        self.policy
            .screen_response(self.route, &mut response.fields);
        self.client.inform(response);
    }

    /// Sends the interim responses, and a `100 Continue` of the proxy's own if the backend's is late.
    pub fn flush_interim(&mut self, cx: &mut Context<'_>) -> Result<(), Failure> {
        let late = self.up.last_progress + CONTINUE_AFTER;
        if self.awaits_continue() && self.timer.poll(cx, late).is_ready() {
            self.inform(&mut Response::new(StatusCode::CONTINUE, Fields::new()));
        }
        if self.client.backlog() > 0
            && let Poll::Ready(Err(error)) = self.client.poll_flush(cx)
        {
            return Err(blame::client(error));
        }
        Ok(())
    }

    /// Ready once the client has left, a timeout has passed, or the exchange has been evicted.
    /// `down` is the response's body. `watched` says that this same poll has looked at the client.
    pub fn poll_failure(
        &mut self,
        cx: &mut Context<'_>,
        down: &Direction,
        watched: bool,
    ) -> Poll<Failure> {
        // A direction that is waiting for the client hears of its leaving by itself.
        let watched = watched
            || self.up.waits_for(End::Source)
            || down.waits_for(End::Sink)
            || down.state == State::Done;
        if !watched && let Poll::Ready(failure) = self.poll_gone(cx) {
            return Poll::Ready(failure);
        }
        let (up, timeouts) = (&self.up, &self.timeouts);
        let silence = match (
            down.state != State::NotBegun || timeouts.grpc_call,
            up.state,
        ) {
            (true, _) => {
                let since = up.last_progress.max(down.last_progress);
                (since.deadline(timeouts.stream_idle), Timeout::ResponseIdle)
            }
            (false, State::Running) => (Time::NEVER, Timeout::NoResponse),
            (false, _) => (
                up.last_progress.deadline(timeouts.response),
                Timeout::NoResponse,
            ),
        };
        let unsent_since = if self.owes_body() {
            up.last_progress
        } else {
            Time::NEVER
        };
        let stalls = [
            (down.stalled_since(End::Sink), Timeout::ClientTakesNothing),
            (unsent_since, Timeout::ClientSendsNothing),
            (up.stalled_since(End::Sink), Timeout::BackendTakesNothing),
        ];
        let deadlines = [(timeouts.deadline, Timeout::Deadline), silence];
        Timeout::poll_first(
            cx,
            (self.timer, self.task),
            (stalls, timeouts.stall),
            deadlines,
        )
    }
}

impl<C: ClientCodec> Waiter for ClientEnd<'_, C> {
    fn timer(&mut self) -> &mut Timer {
        self.timer
    }

    fn deadline(&self) -> Time {
        self.timeouts.deadline
    }

    /// A request that others wait for goes on without its client.
    #[inline]
    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<Failure> {
        let error = ready!(self.client.poll_gone(cx));
        match self.followers.as_ref().map_or(0, Followers::count) {
            0 => Poll::Ready(blame::client(error)),
            _ => Poll::Pending,
        }
    }
}
