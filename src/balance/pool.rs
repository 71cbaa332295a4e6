//! A pool's shared state, and every change of a backend's health.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use crossbeam_utils::CachePadded;
use http::StatusCode;
use parking_lot::{Mutex, MutexGuard};

use super::admission::Admission;
use super::backend::Backend;
use super::budget::Budget;
use super::handle::Handle;
use super::health::{Breaker, Cause, Health, Probed, State, in_a_row};
use super::latency::Latency;
use super::layout::Layout;
use super::lease::Role;
use super::member::Member;
use super::roster::{Roster, Seat};
use super::sticky::{Entry, Table};
use crate::config::{self, MaxActive, StickyBy};
use crate::time::Time;

/// How often [`Pool::tick`] should be called.
pub const TICK: Duration = Duration::from_millis(100);

/// A roster is rebuilt at once when one in this many of its serving backends has changed, and
/// otherwise at the next tick. A wave of changes in a large pool then costs linear time.
const REBUILD_SHARE: usize = 64;

pub struct Pool {
    pub(super) roster: ArcSwap<Roster>,
    /// Rises after each new roster, so that a handle checks one word.
    pub(super) version: AtomicU64,
    pub(super) signals: Arc<Signals>,
    pub(super) sticky: Table,
    pub(super) rotation: CachePadded<AtomicU64>,
    /// First attempts that the budget has not yet been credited with.
    pub(super) requests: CachePadded<AtomicU64>,
    pub(super) admission: CachePadded<Mutex<Admission>>,
    pub(super) control: Mutex<Control>,
    budget: Mutex<Budget>,
}

/// What a lease needs of its pool, without the cost of holding it.
#[derive(Default)]
pub(super) struct Signals {
    pub pool: Weak<Pool>,
    pub waiting: AtomicUsize,
    pub adaptive: AtomicBool,
    /// One bit for each status that passive checks count.
    faults: [AtomicU64; 16],
    /// Kept only for `least_latency`.
    pub mean_latency: CachePadded<Latency>,
    /// Kept only for bounded loads.
    pub in_flight: CachePadded<AtomicU64>,
}

impl Signals {
    #[inline]
    pub fn pool_with_waiters(&self) -> Option<Arc<Pool>> {
        (self.waiting.load(SeqCst) > 0).then(|| self.pool.upgrade())?
    }

    #[inline]
    pub fn is_fault(&self, status: StatusCode) -> bool {
        let code = usize::from(status.as_u16());
        self.faults[code / 64].load(Relaxed) >> (code % 64) & 1 == 1
    }

    pub fn configure(&self, settings: &config::Pool) {
        let max_active = settings
            .admission
            .as_ref()
            .map(|admission| admission.max_active);
        let adaptive = max_active == Some(MaxActive::Adaptive);
        self.adaptive.store(adaptive, Relaxed);
        for (word, faults) in (0..).zip(&self.faults) {
            let codes = settings.passive.on.iter().map(StatusCode::as_u16);
            let here = codes.filter(|code| code / 64 == word);
            faults.store(here.fold(0, |bits, code| bits | 1 << (code % 64)), Relaxed);
        }
    }
}

/// The truth that rosters are made from.
pub(super) struct Control {
    pub layout: Arc<Layout>,
    /// In the order of the layout's members.
    pub backends: Vec<Arc<Backend>>,
    /// No longer members, and perhaps still at work.
    pub removed: Vec<Arc<Backend>>,
    /// What the operator last said of a configured entry. It covers records that DNS adds later.
    pub drained_by_hand: BTreeMap<String, bool>,
    /// How many backends are up.
    pub up: usize,
    /// Changes of state that the roster does not show yet.
    unpublished: usize,
    /// When an ejection next ends, or slow start next takes a step.
    due: Time,
}

impl Control {
    /// Edits a backend's health. If its state changes, that takes effect and is logged, here alone.
    pub fn change(
        &mut self,
        backend: &Backend,
        now: Time,
        edit: impl FnOnce(&mut Health) -> Option<Cause>,
    ) {
        let mut health = backend.health.lock();
        let before = health.state();
        let cause = edit(&mut health);
        let state = health.state();
        if state == before {
            return;
        }
        backend.set_gate(state.gate());
        health.since = now;
        health.cause = match state {
            State::Down | State::Ejected => health.finding.clone(),
            _ => cause.unwrap_or_default(),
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
    fn roster(&mut self, now: Time) -> Roster {
        let layout = self.layout.clone();
        let backends = self.backends.clone();
        self.due = Time::NEVER;
        let seat = |(backend, member): (Arc<Backend>, &Arc<Member>)| {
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
            Seat {
                backend,
                weight: member.weight * step,
                state,
                backup: member.backup,
                awaited,
            }
        };
        let seats = backends
            .into_iter()
            .zip(&layout.members)
            .map(seat)
            .collect();
        self.unpublished = 0;
        Roster::new(layout, seats)
    }
}

impl Pool {
    pub fn new(settings: Arc<config::Pool>, members: Vec<Member>, now: Time) -> Arc<Pool> {
        let pool = Pool::empty(settings.clone(), now);
        pool.reconcile(settings, members, now);
        pool
    }

    /// A pool with no members, until something is committed to it.
    pub fn empty(settings: Arc<config::Pool>, now: Time) -> Arc<Pool> {
        let layout = Arc::new(Layout::new(settings, Vec::new(), None));
        Arc::new_cyclic(|pool| Pool {
            roster: ArcSwap::from_pointee(Roster::new(layout.clone(), Box::default())),
            version: AtomicU64::new(0),
            signals: Arc::new(Signals {
                pool: pool.clone(),
                ..Signals::default()
            }),
            sticky: Table::default(),
            rotation: CachePadded::default(),
            requests: CachePadded::default(),
            admission: Mutex::new(Admission::new(now)).into(),
            control: Mutex::new(Control {
                layout,
                backends: Vec::new(),
                removed: Vec::new(),
                drained_by_hand: BTreeMap::new(),
                up: 0,
                unpublished: 0,
                due: Time::NEVER,
            }),
            budget: Mutex::new(Budget::new(now)),
        })
    }

    pub fn handle(self: &Arc<Pool>) -> Handle {
        Handle::new(self.clone())
    }

    pub fn settings(&self) -> Arc<config::Pool> {
        self.roster.load().layout.settings.clone()
    }

    /// The current members. One that a reload leaves at its address stays the same `Arc`.
    pub fn backends(&self) -> Vec<Arc<Backend>> {
        self.control.lock().backends.clone()
    }

    /// Moves what only time moves: ejections, slow start, sticky entries. Call it every [`TICK`].
    pub fn tick(&self, now: Time) {
        let mut control = self.control.lock();
        control.removed.retain(|backend| backend.active() > 0);
        let settings = control.layout.settings.clone();
        if control.unpublished > 0 || now >= control.due {
            self.publish(&mut control, now);
        }
        drop(control);
        self.sticky.sweep(table_rules(&settings), now);
        drop(self.settle_budget(settings.retry.budget, now));
        let mut admission = self.admission.lock();
        admission.now = admission.now.max(now);
    }

    /// Takes a probe's result: a pass, or what was wrong. Returns true if `close_on_down` has cut
    /// the backend's leases, whose holders must then be woken to see it.
    pub fn probed(&self, backend: &Backend, result: Result<(), &str>, now: Time) -> bool {
        let mut control = self.control.lock();
        let settings = control.layout.settings.clone();
        let Some(rules) = &settings.health else {
            return false;
        };
        let mut fell = false;
        control.change(backend, now, |health| {
            let cause = health.probe(result, rules)?;
            fell = health.probed == Probed::Failing;
            Some(cause)
        });
        let cut = fell && rules.close_on_down;
        if cut {
            backend.cuts.fetch_add(1, SeqCst);
        }
        self.publish_soon(&mut control, now);
        cut
    }

    /// Drains or enables the backends that answer to `name`, now or once DNS gives them. Returns
    /// those that there are, or `None` if the pool has no such name.
    pub fn set_drained(&self, name: &str, drained: bool, now: Time) -> Option<Vec<Arc<Backend>>> {
        let mut control = self.control.lock();
        let mut named = control.backends.clone();
        named.retain(|backend| backend.member.answers_to(name));
        let entries = &control.layout.settings.backends;
        if entries.iter().any(|entry| entry.name == name) {
            control.drained_by_hand.insert(name.into(), drained);
        } else if named.is_empty() {
            return None;
        }
        let cause = match drained {
            true => "drained by command",
            false => "enabled by command",
        };
        for backend in &named {
            control.change(backend, now, |health| {
                health.drained_by_hand = Some(drained);
                Some(cause.into())
            });
        }
        self.publish(&mut control, now);
        Some(named)
    }

    /// Whether none of the backends that answer to `name` may be given work.
    pub fn is_drained(&self, name: &str) -> bool {
        let control = self.control.lock();
        let mut named = control
            .backends
            .iter()
            .filter(|it| it.member.answers_to(name));
        named.all(|backend| backend.state() == State::Drained)
    }

    /// The work in flight on the backends that answer to `name`, or `None` if none does.
    pub fn active_on(&self, name: &str) -> Option<u64> {
        let control = self.control.lock();
        let all = control.backends.iter().chain(&control.removed);
        all.filter(|backend| backend.member.answers_to(name))
            .map(|backend| u64::from(backend.active()))
            .reduce(|a, b| a + b)
    }

    /// Counts a fault, the last of `in_row`, toward the backend's ejection.
    pub(super) fn blame(
        &self,
        backend: &Backend,
        role: Role,
        what: fmt::Arguments,
        in_row: u32,
        now: Time,
    ) {
        let settings = self.settings();
        let rules = &settings.passive;
        if rules.failures == 0 || (role != Role::Trial && in_row < rules.failures) {
            return;
        }
        let mut control = self.control.lock();
        let others_are_up = control.up > 1;
        control.change(backend, now, |health| {
            let cause = match (health.state(), role) {
                (State::Up, _) if others_are_up => in_a_row("passive", what, in_row),
                (State::Trial, Role::Trial) => in_a_row("trial request", what, 1),
                _ => return None,
            };
            let length = humantime::format_duration(health.eject(rules, now));
            health.finding = format!("{cause}; out for {length}").into();
            None
        });
        self.publish_soon(&mut control, now);
    }

    /// Returns a backend that served although it had been ejected.
    pub(super) fn recover(&self, backend: &Backend, now: Time) {
        let mut control = self.control.lock();
        control.change(backend, now, |health| {
            health.breaker = Breaker::Closed;
            Some("trial request: served".into())
        });
        self.publish_soon(&mut control, now);
    }

    pub(super) fn move_entry(&self, key: u64, to: &Backend, now: Time) {
        if let Some(rules) = table_rules(&self.settings()) {
            let (backend, used) = (to.name_hash, now);
            self.sticky.lock(key).set(Entry { backend, used }, rules);
        }
    }

    pub(super) fn settle_budget(&self, fraction: f64, now: Time) -> MutexGuard<'_, Budget> {
        let mut budget = self.budget.lock();
        budget.settle(self.requests.swap(0, Relaxed), fraction, now);
        budget
    }

    fn publish_soon(&self, control: &mut Control, now: Time) {
        if control.unpublished > 0 && control.unpublished * REBUILD_SHARE >= control.up {
            self.publish(control, now);
        }
    }

    pub(super) fn publish(&self, control: &mut Control, now: Time) {
        self.roster.store(Arc::new(control.roster(now)));
        self.version.fetch_add(1, Release);
        self.reconsider_waiters(now);
    }
}

/// The sticky settings, if they ask for a table.
pub(super) fn table_rules(settings: &config::Pool) -> Option<&config::Sticky> {
    let sticky = settings.sticky.as_ref();
    sticky.filter(|sticky| matches!(sticky.by, StickyBy::Table(_)))
}
