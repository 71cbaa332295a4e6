//! Health: every change of a backend's state, from probes, real work and the operator.

pub mod outliers;
mod passive;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use self::outliers::OutlierDetector;
use super::backend::Backend;
use super::backend::health::{Breaker, Cause, Drain, HealthState, State};
use super::backend::member::Member;
use super::selection::backend_set::{BackendSet, WeightedBackend};
use super::selection::layout::Layout;
use crate::time::Time;

/// A backend set is rebuilt at once when one in this many of its serving backends has changed, and
/// otherwise at the next tick. A wave of changes in a large pool then costs linear time.
const REBUILD_SHARE: usize = 64;

/// A pool's members and their health, from which each backend set is made.
pub(super) struct HealthTracker {
    pub layout: Arc<Layout>,
    /// In the order of the layout's members.
    pub backends: Vec<Arc<Backend>>,
    /// No longer members, and perhaps still at work.
    pub removed: Vec<Arc<Backend>>,
    /// The sets of earlier layouts, until no worker has them. To free a large one would hold it up.
    pub replaced: Vec<Arc<BackendSet>>,
    /// What the operator last said of a configured entry, or of the whole pool. It covers members that
    /// come later.
    pub drained_by_hand: BTreeMap<String, Drain>,
    /// How many backends are up.
    pub up: usize,
    /// How often a backend that was up has been ejected.
    pub ejections: u64,
    pub outliers: OutlierDetector,
    /// When the backends' outcomes are next gathered.
    pub next_gathering: Time,
    /// Changes of state that the backend set does not show yet.
    unpublished: usize,
    /// When an ejection next ends, or slow start next takes a step.
    due: Time,
    /// When a backend that was up was ejected for taking no connections, if since the last tick.
    latest_refusal: Option<Time>,
}

impl HealthTracker {
    pub fn new(layout: Arc<Layout>) -> HealthTracker {
        HealthTracker {
            layout,
            backends: Vec::new(),
            removed: Vec::new(),
            replaced: Vec::new(),
            drained_by_hand: BTreeMap::new(),
            up: 0,
            ejections: 0,
            outliers: OutlierDetector::default(),
            next_gathering: Time::ZERO,
            unpublished: 0,
            due: Time::NEVER,
            latest_refusal: None,
        }
    }

    /// Whether a new backend set would differ from the last.
    pub fn is_outdated(&self, now: Time) -> bool {
        self.unpublished > 0 || now >= self.due
    }

    /// Whether so much has changed that a new backend set cannot wait for the tick.
    pub fn is_far_outdated(&self) -> bool {
        self.unpublished > 0 && self.unpublished * REBUILD_SHARE >= self.up
    }

    /// Edits a backend's health. If its state changes, that takes effect and is logged, here alone.
    pub fn change(
        &mut self,
        backend: &Backend,
        now: Time,
        edit: impl FnOnce(&mut HealthState) -> Option<Cause>,
    ) {
        let mut health = backend.health.lock();
        let (before, was_available) = (health.state(), health.availability());
        let cause = edit(&mut health);
        let state = health.state();
        if (state, health.availability()) == (before, was_available) {
            return;
        }
        backend.set_availability(health.availability());
        health.since = now;
        health.cause = match state {
            State::Down | State::Ejected => {
                (health.down).map_or_else(|| health.finding.clone(), Cause::from)
            }
            _ => cause.unwrap_or_else(|| health.finding.clone()),
        };
        health.warming = state == State::Up && self.up > 0 && !health.awaited;
        health.awaited &= state == State::Pending;
        if state == State::Up {
            backend.faults_in_row.store(0, Relaxed);
            backend.errors_in_row.store(0, Relaxed);
        }
        backend.latency.forget();
        self.up = self.up + usize::from(state == State::Up) - usize::from(before == State::Up);
        self.unpublished += 1;
        self.ejections += u64::from((before, state) == (State::Up, State::Ejected));

        let (pool, cause) = (&self.layout.settings.name, &*health.cause);
        let backend = backend.name();
        match (before, state) {
            (_, State::Down | State::Ejected) => {
                tracing::warn!(%pool, %backend, cause, "backend is {state}");
            }
            // A reload reports the members that it adds and removes.
            (State::Removed, _) | (_, State::Removed) => {
                tracing::debug!(%pool, %backend, cause, "backend is {state}");
            }
            _ => tracing::info!(%pool, %backend, cause, "backend is {state}"),
        }
    }

    /// Ends the ejections that are over, and lists who takes work now.
    pub fn backend_set(&mut self, now: Time) -> BackendSet {
        let layout = self.layout.clone();
        let backends = self.backends.clone();
        self.due = Time::NEVER;
        let entry = |(backend, member): (Arc<Backend>, &Arc<Member>)| {
            self.change(&backend, now, |health| {
                (health.breaker == Breaker::Open && now >= health.ejected_until).then(|| {
                    health.breaker = Breaker::HalfOpen;
                    "passive: the ejection is over, and one request decides".into()
                })
            });
            let mut health = backend.health.lock();
            let (step, next_step) = health.ramp(layout.settings.slow_start, now);
            self.due = self.due.min(next_step);
            if health.breaker == Breaker::Open {
                self.due = self.due.min(health.ejected_until);
            }
            let state = health.state();
            let awaited = health.awaited || (state == State::Pending && self.up == 0);
            drop(health);
            WeightedBackend {
                backend,
                weight: member.weight * step,
                state,
                backup: member.backup,
                is_local: layout.is_local(member),
                awaited,
            }
        };
        let entries = backends
            .into_iter()
            .zip(&layout.members)
            .map(entry)
            .collect();
        self.unpublished = 0;
        BackendSet::new(layout, entries)
    }
}
