//! What only time moves: outliers, the collapse guard, ejections, slow start and sticky entries.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Pool;
use crate::balance::backend::health::EjectedFor;
use crate::balance::backend::outcomes::Counts;
use crate::balance::health::HealthTracker;
use crate::balance::selection::sticky::table_rules;
use crate::time::Time;

/// How often [`Pool::tick`] should be called.
pub const TICK: Duration = Duration::from_millis(100);

/// Outcomes are gathered from about this many backends a tick, so a larger pool's less often.
const GATHERED_PER_TICK: usize = 2000;

impl Pool {
    /// Call it every [`TICK`].
    pub fn tick(&self, now: Time) {
        let mut tracker = self.health.lock();
        tracker.removed.retain(|backend| backend.active() > 0);
        let settings = tracker.layout.settings.clone();
        if now >= tracker.next_gathering {
            tracker.next_gathering =
                now + TICK * (tracker.backends.len() / GATHERED_PER_TICK) as u32;
            self.judge_outcomes(&mut tracker, now);
        }
        let set = self.selector.set.load_full();
        tracker.retry_restarted(&set, now);
        let renewed = tracker.renew_trials(&set, now);
        if tracker.is_outdated(now) {
            self.publish(&mut tracker, now);
        } else if renewed {
            self.admission.reconsider_waiters(now);
        }
        let unused = (tracker.replaced).extract_if(.., |set| Arc::strong_count(set) == 1);
        let unused = Vec::from_iter(unused);
        drop((tracker, unused));
        self.selector.sticky.sweep(table_rules(&settings), now);
        self.shared.p95.update();
        drop(self.settle_budget(settings.retry.budget, now));
    }

    fn judge_outcomes(&self, tracker: &mut HealthTracker, now: Time) {
        let settings = tracker.layout.settings.clone();
        let mut total = Counts::default();
        for backend in &tracker.backends {
            if let Some(counts) = backend.outcomes.gather() {
                total += counts;
                if settings.passive.outliers {
                    tracker.outliers.add(backend, counts);
                }
            }
        }
        let is_collapsed = self
            .admission
            .observe(&settings.name, &tracker.backends, total, now);
        let mut findings = tracker.outliers.judge(&settings, tracker.up, now);
        // Backends work off their backlogs at different times.
        findings
            .outliers
            .retain(|it| !is_collapsed || it.ejected_for != EjectedFor::Silence);
        tracker.eject_outliers(findings.outliers, now);
        if findings.has_suspects {
            // Skip a turn: requests that fail may come in step with round-robin.
            self.selector.rotation.fetch_add(1, Relaxed);
        }
    }
}
