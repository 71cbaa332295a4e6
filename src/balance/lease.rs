//! A slot on a backend, held for as long as the work runs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::StatusCode;

use super::backend::adaptive::Sample;
use super::backend::shared::{LeaseKind, Proof};
use super::backend::{Backend, Slot};
use super::blame::{Fault, HeldFaults};
use super::cookie::Token;
use crate::config::{self, Algorithm, Hedge, Priority};
use crate::failure::{ErrorKind, Failure, Reason, Side};
use crate::time::Time;

/// Report the outcome when the reply's head arrives, and drop the lease when the work is over.
/// A reply that then breaks off may be reported as failed. Without a report, nobody is blamed.
pub struct Lease {
    backend: Arc<Backend>,
    /// What `stickiness` applies to: a table key's hash, or a cookie's token.
    sticky: u64,
    /// Shared with the request's other attempts.
    pub(super) held_faults: Option<Arc<HeldFaults>>,
    /// Its number among the backend's leases. It wraps.
    serial: u32,
    /// The attempts that awaited a reply as it began, itself included. Zero unless the limit adapts.
    concurrency: u32,
    cuts: u16,
    /// The runs that this reply's head ended, which resume if the reply then fails.
    faults_cleared: u16,
    errors_cleared: u8,
    /// Some bits of the key that chose the backend. `None` if any backend would have done.
    pub(super) bound_by: Option<u8>,
    /// Its priority, if it had to wait.
    pub(super) queued: Option<Priority>,
    /// Later attempts are no fair sample of the requests: they have failed elsewhere.
    pub(super) is_first_attempt: bool,
    counted: Counted,
    feeds_p95: bool,
    is_keyed: bool,
    stickiness: Stickiness,
    kind: LeaseKind,
    tracks: Tracks,
    outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Unknown,
    Served,
    /// A 5xx that passive checks don't count.
    Error,
    Fault,
}

/// Whether the backend's outcomes include the attempt yet.
#[derive(Clone, Copy, PartialEq)]
enum Counted {
    No,
    /// The class of a gRPC call's reply is known only from its trailers.
    ButForClass,
    Yes,
}

#[derive(Clone, Copy, PartialEq)]
enum Stickiness {
    Nothing,
    MoveEntry,
    SetCookie,
    KeepCookie,
}

/// The measure that the pool's algorithm needs, which only that algorithm pays for.
#[derive(Clone, Copy, PartialEq)]
enum Tracks {
    Nothing,
    MeanLatency,
    InFlight,
}

impl Lease {
    /// `slot` must have been taken on `backend`.
    #[inline(always)]
    pub(super) fn new(backend: &Arc<Backend>, settings: &config::Pool, slot: Slot) -> Lease {
        let Slot { serial, cuts, kind } = slot;
        let tracks = if settings.algorithm == Algorithm::LeastLatency {
            Tracks::MeanLatency
        } else if settings.hash_load_factor.is_some() {
            backend.shared.in_flight.fetch_add(1, Relaxed);
            Tracks::InFlight
        } else {
            Tracks::Nothing
        };
        Lease {
            backend: backend.clone(),
            sticky: 0,
            held_faults: None,
            serial,
            concurrency: match backend.shared.adaptive.load(Relaxed) {
                true => backend.unanswered(),
                false => 0,
            },
            cuts,
            faults_cleared: 0,
            errors_cleared: 0,
            bound_by: None,
            queued: None,
            is_first_attempt: true,
            counted: Counted::No,
            feeds_p95: settings.retry.hedge == Some(Hedge::AfterP95),
            is_keyed: settings.algorithm.is_keyed(),
            stickiness: Stickiness::Nothing,
            kind,
            tracks,
            outcome: Outcome::Unknown,
        }
    }

    /// The key's entry moves to this backend if it serves.
    pub(super) fn move_entry(&mut self, key: u64) {
        (self.stickiness, self.sticky) = (Stickiness::MoveEntry, key);
    }

    pub(super) fn give_cookie(&mut self, token: Token, is_new: bool) {
        self.sticky = token.0;
        self.stickiness = match is_new {
            true => Stickiness::SetCookie,
            false => Stickiness::KeepCookie,
        };
    }

    #[inline]
    pub fn backend(&self) -> &Arc<Backend> {
        &self.backend
    }

    /// Whether `close_on_down` has cut the backend's connections since this lease began.
    #[inline]
    pub fn is_cut(&self) -> bool {
        self.backend.cuts.load(Relaxed) != self.cuts
    }

    /// The value that the client's sticky cookie should have, if the pool issues one.
    #[inline]
    pub fn cookie(&self) -> Option<Token> {
        matches!(
            self.stickiness,
            Stickiness::SetCookie | Stickiness::KeepCookie
        )
        .then_some(Token(self.sticky))
    }

    /// Whether [`Lease::cookie`] differs from what the client sent.
    #[inline]
    pub fn cookie_is_new(&self) -> bool {
        self.stickiness == Stickiness::SetCookie
    }

    /// The backend answered with `status` after `latency`.
    #[inline]
    pub fn replied(&mut self, status: StatusCode, latency: Duration, now: Time) {
        if self.backend.shared.is_fault(status) {
            self.count_reply(status, Some(ErrorKind::Status(status)));
            self.listed_status(status, latency, now);
        } else {
            self.count_reply(status, ErrorKind::of_status(status));
            self.head(status, latency, now);
        }
    }

    /// In place of [`Lease::replied`], for a head that holds a gRPC status.
    pub fn replied_grpc(&mut self, code: u32, latency: Duration, now: Time) {
        self.count_reply(grpc_class(code), ErrorKind::of_grpc(code));
        self.head(grpc_class(code), latency, now);
    }

    /// In place of [`Lease::replied`], for the 200 of a gRPC call whose status is yet to come.
    pub fn call_began(&mut self, latency: Duration, now: Time) {
        self.head(StatusCode::OK, latency, now);
        self.counted = Counted::ButForClass;
    }

    /// After [`Lease::replied`]: the reply ended with this gRPC status.
    pub fn grpc_trailers(&mut self, code: u32, now: Time) {
        if self.counted == Counted::ButForClass {
            self.counted = Counted::Yes;
            self.count_reply(grpc_class(code), None);
        }
        if let Some(error) = ErrorKind::of_grpc(code)
            && self.outcome == Outcome::Served
        {
            self.backend.outcomes.responses.count_error(error);
            self.outcome = Outcome::Error;
            self.record_error(Duration::ZERO, now);
            self.count_error_status();
        }
    }

    /// The backend took a TCP connection, or answered a datagram, after `latency`.
    #[inline]
    pub fn succeeded(&mut self, latency: Duration, now: Time) {
        if self.outcome == Outcome::Unknown {
            self.record_success(latency.as_secs_f32(), now);
            self.served(Outcome::Served, now);
        }
    }

    /// A hedge was answered first, when this attempt had waited for `elapsed`.
    pub fn superseded(&mut self, elapsed: Duration, now: Time) {
        if self.outcome == Outcome::Unknown {
            self.record_silence(elapsed, now);
        }
    }

    /// The attempt failed after `elapsed` of waiting for the backend, which is zero if it was the
    /// client that was awaited. It is a fault only if the backend is to blame.
    pub fn failed(&mut self, failure: &Failure, elapsed: Duration, now: Time) {
        use Reason::*;
        let given_up = matches!(failure.reason, ResponseTimeout | Deadline | ClientGone);
        let unanswered = self.outcome == Outcome::Unknown;
        let is_same_key =
            (self.bound_by).is_some_and(|key| self.backend.outcomes.failed_lately(key));
        if given_up && unanswered && !elapsed.is_zero() {
            self.record_silence(elapsed, now);
            if let Some((priority, pool)) = self.queued.zip(self.backend.shared.pool_with_waiters())
            {
                pool.gave_up(priority, elapsed, now);
            }
        }
        if failure.side != Side::Backend {
            return;
        }
        if matches!(self.outcome, Outcome::Unknown | Outcome::Served) {
            (self.backend.outcomes.responses).count_error(ErrorKind::Failure(failure.reason));
        }
        let Some(mut fault) = self.fault(failure.to_string(), elapsed, now) else {
            return;
        };
        // Requests in flight together may have shared a connection, or one key's own trouble.
        let may_share_cause = failure.reason == BackendClosed || (given_up && is_same_key);
        if may_share_cause && !self.backend.is_new_loss(self.serial) {
            fault.run -= 1;
        }
        // A refused connection harms no request, since it is always tried again.
        if !given_up && failure.reason != ConnectFailed && self.is_first_attempt {
            fault.error = Some(self.key());
        }
        match failure.reason {
            ConnectFailed | ConnectTimeout => fault.count(Proof::NoConnection),
            _ if !failure.sent => fault.count(Proof::Certain),
            _ => {
                let backend = &self.backend;
                backend.shared.fault_streak.lock().add(backend.id(), now);
                match unanswered && fault.kind == LeaseKind::Regular {
                    true => self.held_faults.get_or_insert_default().hold(fault),
                    false => fault.count(Proof::Unproven),
                }
            }
        }
    }

    #[inline]
    fn count_reply(&self, status: StatusCode, error: Option<ErrorKind>) {
        let outcomes = &self.backend.outcomes;
        outcomes.replies.count(status);
        if let Some(error) = error {
            outcomes.responses.count_error(error);
        }
    }

    #[inline]
    fn head(&mut self, status: StatusCode, latency: Duration, now: Time) {
        if self.outcome != Outcome::Unknown {
            return;
        }
        if status.is_server_error() {
            self.record_error(latency, now);
            self.count_error_status();
            self.served(Outcome::Error, now);
            return self.count_head(None);
        }
        let seconds = latency.as_secs_f32();
        self.record_success(seconds, now);
        self.served(Outcome::Served, now);
        self.count_head((!status.is_client_error()).then_some(seconds));
    }

    /// Counts the attempt among the outcomes, which frees its slot under an adaptive limit.
    #[inline]
    fn count_head(&mut self, seconds: Option<f32>) {
        self.counted = Counted::Yes;
        let backend = &*self.backend;
        let count = || match seconds {
            Some(seconds) => {
                (backend.outcomes).count_timed(seconds, backend.shared.is_slow(seconds))
            }
            None => backend.outcomes.count_untimed(),
        };
        release(backend, || backend.has_adaptive_limit(), count);
    }

    /// A range of a ring's keys may well get nothing but 5xx, from whichever backend has it.
    fn count_error_status(&self) {
        if self.is_first_attempt && !(self.is_keyed && self.bound_by.is_some()) {
            self.backend.outcomes.count_error(self.key());
        }
    }

    /// Requests that are bound to no backend each count as a key of their own.
    fn key(&self) -> u8 {
        self.bound_by.unwrap_or((self.serial % 61) as u8)
    }

    #[inline]
    fn record_success(&mut self, seconds: f32, now: Time) {
        let backend = &*self.backend;
        backend.latency.record_peak(seconds, now);
        if self.tracks == Tracks::MeanLatency {
            backend.shared.mean_latency.record_mean(seconds, now);
        }
        if backend.errors_in_row.load(Relaxed) > 0 {
            self.errors_cleared = backend.errors_in_row.swap(0, Relaxed);
        }
        self.record_wait(seconds, true);
    }

    fn record_error(&mut self, elapsed: Duration, now: Time) {
        let backend = &*self.backend;
        let before =
            (backend.errors_in_row.load(Relaxed)).max(std::mem::take(&mut self.errors_cleared));
        let in_row = before.saturating_add(1);
        backend.errors_in_row.store(in_row, Relaxed);
        if self.tracks == Tracks::MeanLatency {
            let penalty = backend.error_latency(in_row, elapsed);
            backend.latency.record_peak(penalty, now);
        }
    }

    fn record_silence(&self, elapsed: Duration, now: Time) {
        let seconds = elapsed.as_secs_f32();
        self.record_wait(seconds, false);
        // Or a backend that hangs would keep the estimate that it had, and with it all the work.
        self.backend.latency.record_at_least(seconds, now);
        self.backend.outcomes.count_silence(self.key(), elapsed);
    }

    /// Feeds the hedging delay and the adaptive limit, if the pool has them.
    #[inline]
    fn record_wait(&self, seconds: f32, answered: bool) {
        let backend = &*self.backend;
        if self.feeds_p95 && self.is_first_attempt {
            backend.shared.p95.record(seconds);
        }
        if self.concurrency == 0 {
            return;
        }
        let sample = Sample {
            seconds: seconds.max(1e-6).into(),
            answered,
            concurrency: self.concurrency,
        };
        let raised = backend.adapt(|limit| limit.record(sample, backend.unanswered()));
        if raised && let Some(pool) = backend.shared.pool_with_waiters() {
            pool.offer(backend, &|| ());
        }
    }

    #[inline]
    fn served(&mut self, outcome: Outcome, now: Time) {
        let backend = &*self.backend;
        self.outcome = outcome;
        if let Some(faults) = &self.held_faults
            && outcome == Outcome::Served
        {
            faults.confirm(now);
        }
        if backend.faults_in_row.load(Relaxed) > 0 {
            let cleared = backend.faults_in_row.swap(0, Relaxed);
            self.faults_cleared = cleared.try_into().unwrap_or(u16::MAX);
        }
        let kind = std::mem::replace(&mut self.kind, LeaseKind::Regular);
        if kind == LeaseKind::Regular && self.stickiness != Stickiness::MoveEntry {
            return;
        }
        let Some(pool) = backend.shared.pool.upgrade() else {
            return;
        };
        if kind != LeaseKind::Regular {
            pool.recover(backend, outcome == Outcome::Error, now);
        }
        if self.stickiness == Stickiness::MoveEntry {
            pool.move_entry(self.sticky, backend, now);
        }
    }

    /// A status that `passive.on` lists.
    #[cold]
    fn listed_status(&mut self, status: StatusCode, latency: Duration, now: Time) {
        if let Some(fault) = self.fault(format!("status {}", status.as_u16()), latency, now) {
            self.count_error_status();
            fault.count(Proof::Certain);
        }
    }

    /// `None` if the lease has had its fault.
    #[cold]
    fn fault(&mut self, what: String, elapsed: Duration, now: Time) -> Option<Fault> {
        match std::mem::replace(&mut self.outcome, Outcome::Fault) {
            Outcome::Unknown => self.record_error(elapsed, now),
            // The time that a stream had run is no latency.
            Outcome::Served | Outcome::Error => self.record_error(Duration::ZERO, now),
            Outcome::Fault => return None,
        }
        self.backend.failures.fetch_add(1, Relaxed);
        Some(Fault {
            backend: self.backend.clone(),
            kind: std::mem::replace(&mut self.kind, LeaseKind::Regular),
            what,
            at: now,
            run: u32::from(self.faults_cleared) + 1,
            error: None,
        })
    }
}

/// A status of the class that Google's APIs map a gRPC code to.
fn grpc_class(code: u32) -> StatusCode {
    match code {
        0 => StatusCode::OK,
        _ if ErrorKind::of_grpc(code).is_some() => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::BAD_REQUEST,
    }
}

/// Calls `free`, and offers the slot to any waiter if `frees_slot`.
#[inline(always)]
fn release(backend: &Backend, frees_slot: impl Fn() -> bool, free: impl Fn()) {
    let pool_with_waiters = || frees_slot().then(|| backend.shared.pool_with_waiters())?;
    // With waiters, the slot is freed under the queue's lock, or a newcomer could take it.
    if let Some(pool) = pool_with_waiters() {
        return pool.offer(backend, &free);
    }
    free();
    // One may have joined the queue after the check, having seen the slot still taken.
    if let Some(pool) = pool_with_waiters() {
        pool.offer(backend, &|| ());
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        // First, so that no waiter is given a backend that this fault ejects.
        self.held_faults = None;
        let backend = &*self.backend;
        if self.tracks == Tracks::InFlight {
            backend.shared.in_flight.fetch_sub(1, Relaxed);
        }
        if self.kind == LeaseKind::Trial {
            backend.offer_trial();
        }
        let free = || {
            if self.counted == Counted::No {
                backend.outcomes.count_untimed();
            }
            backend.free_slot();
        };
        release(backend, || true, free);
    }
}

impl std::fmt::Debug for Lease {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Lease({})", self.backend.name())
    }
}
