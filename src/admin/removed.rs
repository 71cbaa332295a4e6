//! Frontends and pools that a reload has removed. They are reported until their work ends.

use std::sync::Arc;

use foldhash::HashSet;

use crate::balance::{PoolReport, State};
use crate::net::clock;
use crate::proxy::{FrontendPlan, PoolPlan, Snapshot};
use crate::time::Time;

/// It reports no name that the current snapshot has.
#[derive(Default)]
pub struct Removed {
    frontends: Vec<Arc<FrontendPlan>>,
    /// Each with the time of its removal.
    pools: Vec<(Arc<PoolPlan>, Time)>,
    /// Earlier plans of any frontend, until no request has them. To free a large one would hold up
    /// that request's worker.
    replaced: Vec<Arc<FrontendPlan>>,
}

impl Removed {
    /// Takes in what `new` drops from `old`, and gives up what it brings back.
    pub fn follow(&mut self, old: &Snapshot, new: &Snapshot) {
        if std::ptr::eq(old, new) {
            return;
        }
        let kept = HashSet::from_iter(new.frontends.iter().map(|it| &it.settings.name));
        self.frontends.extend(old.frontends.iter().cloned());
        let is_kept = |plan: &mut Arc<FrontendPlan>| kept.contains(&plan.settings.name);
        (self.replaced).extend(self.frontends.extract_if(.., is_kept));

        let kept = HashSet::from_iter(new.pools.iter().map(|it| &it.settings.name));
        let now = clock::now();
        (self.pools).extend(old.pools.iter().map(|plan| (plan.clone(), now)));
        (self.pools).retain(|(plan, _)| !kept.contains(&plan.settings.name));
    }

    /// A pool stays while a request holds it, as that request may yet take a backend.
    pub fn forget_finished(&mut self) {
        self.frontends.retain(has_connections);
        self.replaced.retain(|plan| Arc::strong_count(plan) > 1);
        (self.pools).retain(|it| Arc::strong_count(&it.0) > 1 || report(it).is_some());
    }

    /// Those with open connections.
    pub fn frontends(&self) -> impl Iterator<Item = &Arc<FrontendPlan>> {
        self.frontends.iter().filter(|it| has_connections(it))
    }

    /// Those with work, each with a report that lists only the backends that have it.
    pub fn pools(&self) -> impl Iterator<Item = (&Arc<PoolPlan>, PoolReport)> {
        (self.pools.iter()).filter_map(|it| Some((&it.0, report(it)?)))
    }
}

fn has_connections(plan: &Arc<FrontendPlan>) -> bool {
    plan.connections.get() > 0
}

fn report((plan, since): &(Arc<PoolPlan>, Time)) -> Option<PoolReport> {
    let mut report = plan.balance.report(clock::now());
    report.backends.retain(|backend| backend.active > 0);
    for backend in &mut report.backends {
        (backend.state, backend.since) = (State::Removed, *since);
        backend.cause = "its pool is no longer configured".into();
    }
    (!report.backends.is_empty() || report.queue_length > 0).then_some(report)
}
