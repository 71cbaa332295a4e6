//! A slot on a backend, held for as long as the work runs.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use http::StatusCode;

use super::backend::Backend;
use super::backend::health::Availability;
use super::backend::shared::LeaseKind;
use super::cookie::Token;
use crate::config::{self, Algorithm};
use crate::failure::{Failure, Reason, Side};
use crate::time::Time;

/// Report the outcome when the reply's head arrives, and drop the lease when the work is over.
/// A reply that then breaks off may be reported as failed. Without a report, nobody is blamed.
pub struct Lease {
    backend: Arc<Backend>,
    /// What `stick` applies to: a table key's hash, or a cookie's token.
    sticky: u64,
    cuts: u16,
    /// The run of faults that this reply's head ended, which resumes if the reply breaks off.
    faults_cleared: u16,
    stickiness: Stickiness,
    kind: LeaseKind,
    tracks: Tracks,
    outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Unknown,
    Served,
    Fault,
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
    /// Fails if another thread took the last slot, or the trial, since the choice was made.
    #[inline]
    pub(super) fn claim(
        backend: &Arc<Backend>,
        settings: &config::Pool,
        last_resort: bool,
    ) -> Option<Lease> {
        // Before the availability, which shuts before a cut: no lease slips between the two.
        let cuts = backend.cuts.load(SeqCst);
        let kind = match backend.availability() {
            Availability::Available => LeaseKind::Regular,
            Availability::Trial if backend.take_trial() => LeaseKind::Trial,
            Availability::LastResort if last_resort => LeaseKind::LastResort,
            _ => return None,
        };
        if !backend.take_slot() {
            if kind == LeaseKind::Trial {
                backend.return_trial();
            }
            return None;
        }
        let tracks = if settings.algorithm == Algorithm::LeastLatency {
            Tracks::MeanLatency
        } else if settings.hash_load_factor.is_some() {
            backend.shared.in_flight.fetch_add(1, Relaxed);
            Tracks::InFlight
        } else {
            Tracks::Nothing
        };
        Some(Lease {
            backend: backend.clone(),
            sticky: 0,
            cuts,
            stickiness: Stickiness::Nothing,
            kind,
            tracks,
            faults_cleared: 0,
            outcome: Outcome::Unknown,
        })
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
            self.fault(format_args!("status {}", status.as_u16()), latency, now);
        } else if self.outcome == Outcome::Unknown {
            match status.is_server_error() {
                true => self.record_error(latency, now),
                false => self.record_success(latency, now),
            }
            self.served(now);
        }
    }

    /// The backend took a TCP connection, or answered a datagram, after `latency`.
    #[inline]
    pub fn succeeded(&mut self, latency: Duration, now: Time) {
        if self.outcome == Outcome::Unknown {
            self.record_success(latency, now);
            self.served(now);
        }
    }

    /// The attempt failed after `elapsed` of waiting for the backend, which is zero if it was the
    /// client that was awaited. It counts only if the backend is at fault.
    pub fn failed(&mut self, failure: &Failure, elapsed: Duration, now: Time) {
        use Reason::{ClientGone, Deadline, ResponseTimeout};
        let given_up = matches!(failure.reason, ResponseTimeout | Deadline | ClientGone);
        if given_up && self.outcome == Outcome::Unknown && !elapsed.is_zero() {
            self.adapt(elapsed, false);
            // Or a backend that hangs would keep the estimate that it had, and with it all the work.
            self.backend
                .latency
                .record_at_least(elapsed.as_secs_f32(), now);
        }
        if failure.side == Side::Backend {
            self.fault(format_args!("{failure}"), elapsed, now);
        }
    }

    #[inline]
    fn record_success(&self, latency: Duration, now: Time) {
        let backend = &*self.backend;
        let seconds = latency.as_secs_f32();
        backend.latency.record_peak(seconds, now);
        if self.tracks == Tracks::MeanLatency {
            backend.shared.mean_latency.record_mean(seconds, now);
        }
        backend.errors_in_row.store(0, Relaxed);
        self.adapt(latency, true);
    }

    fn record_error(&self, elapsed: Duration, now: Time) {
        let backend = &*self.backend;
        if self.tracks == Tracks::MeanLatency {
            let in_row = backend.errors_in_row.load(Relaxed).saturating_add(1);
            backend.errors_in_row.store(in_row, Relaxed);
            let penalty = backend.error_latency(in_row, elapsed);
            backend.latency.record_peak(penalty, now);
        }
    }

    #[inline]
    fn adapt(&self, elapsed: Duration, answered: bool) {
        let backend = &*self.backend;
        if !backend.shared.adaptive.load(Relaxed) {
            return;
        }
        let raised = backend.adaptive.lock().as_mut().is_some_and(|adaptive| {
            let before = adaptive.limit();
            adaptive.record(elapsed, answered, backend.active());
            backend.set_limit(adaptive.limit());
            adaptive.limit() > before
        });
        if raised && let Some(pool) = backend.shared.pool_with_waiters() {
            pool.offer(backend, &|| ());
        }
    }

    #[inline]
    fn served(&mut self, now: Time) {
        let backend = &*self.backend;
        self.outcome = Outcome::Served;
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
            pool.recover(backend, now);
        }
        if self.stickiness == Stickiness::MoveEntry {
            pool.move_entry(self.sticky, backend, now);
        }
    }

    #[cold]
    fn fault(&mut self, what: std::fmt::Arguments, elapsed: Duration, now: Time) {
        match std::mem::replace(&mut self.outcome, Outcome::Fault) {
            Outcome::Unknown => self.record_error(elapsed, now),
            // The time that a stream had run is no latency.
            Outcome::Served => self.record_error(Duration::ZERO, now),
            Outcome::Fault => return,
        }
        let backend = &*self.backend;
        backend.failures.fetch_add(1, Relaxed);
        let faults = u32::from(self.faults_cleared) + 1;
        let in_row = (backend.faults_in_row.fetch_add(faults, Relaxed)).saturating_add(faults);
        let kind = std::mem::replace(&mut self.kind, LeaseKind::Regular);
        if let Some(pool) = backend.shared.pool.upgrade() {
            pool.blame(backend, kind, what, in_row, now);
        }
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        let backend = &*self.backend;
        let shared = &*backend.shared;
        if self.tracks == Tracks::InFlight {
            shared.in_flight.fetch_sub(1, Relaxed);
        }
        if self.kind == LeaseKind::Trial {
            backend.return_trial();
        }
        // With waiters, the slot is freed under the queue's lock, or a newcomer could take it.
        if let Some(pool) = shared.pool_with_waiters() {
            return pool.offer(backend, &|| backend.free_slot());
        }
        backend.free_slot();
        // One may have joined the queue after the check, having seen the slot still taken.
        if let Some(pool) = shared.pool_with_waiters() {
            pool.offer(backend, &|| ());
        }
    }
}

impl std::fmt::Debug for Lease {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Lease({})", self.backend.name())
    }
}
