//! Keeping the pools current: their members, their probes and their timers.

use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashSet;
use tokio::sync::Mutex;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::plans::{self, Commits};
use crate::admin::AdminState;
use crate::config::Target;
use crate::net::clock;
use crate::proxy::Snapshot;
use crate::upstream::discovery::{Changes, Sources};
use crate::upstream::probe::Probes;
use crate::{allocator, balance, blocking};

/// Whoever changes a pool holds this lock: a reload, a source's change, a drain, a handover.
/// Nobody holds it while the settings are read.
pub type SharedPools = Rc<Mutex<Pools>>;

pub struct Pools {
    sources: Sources,
    probes: Probes,
    state: Arc<AdminState>,
    frozen: bool,
}

impl Pools {
    /// Starts the tasks that apply `changes` and move the pools' timers.
    pub fn start(
        sources: Sources,
        mut changes: Changes,
        probes: Probes,
        state: Arc<AdminState>,
    ) -> SharedPools {
        spawn_local(tick(state.clone()));
        let pools = Rc::new(Mutex::new(Pools {
            sources,
            probes,
            state,
            frozen: false,
        }));
        let followed = pools.clone();
        spawn_local(async move {
            while let Some(targets) = changes.next().await {
                followed.lock().await.update(&targets).await;
            }
        });
        pools
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    /// Follows and reports on these pools from now on. Sources that they don't use stop.
    pub fn publish(&mut self, snapshot: Arc<Snapshot>, sources: Sources) {
        (self.probes).follow(snapshot.pools.iter().map(plans::probe_job));
        self.state.publish(snapshot, sources.problems());
        self.sources = sources;
    }

    /// From now on a drain would be lost, as the process is ending.
    pub fn freeze(&mut self) {
        self.frozen = true;
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen
    }

    /// Gives new members to the pools that use any of these targets, and to no other.
    async fn update(&mut self, targets: &HashSet<Target>) {
        let snapshot = self.state.snapshot();
        let touched = snapshot.pools.iter().filter(|plan| {
            let mut backends = plan.settings.backends.iter();
            backends.any(|backend| targets.contains(&backend.address))
        });
        let members = touched
            .clone()
            .map(|plan| (plan.clone(), self.sources.members(&plan.settings)));
        let members = Vec::from_iter(members);
        // Only a panic can fail this, and it logs itself.
        let commits = blocking::run(|| Commits::prepare(members)).await;
        commits.unwrap_or_default().apply();
        for plan in touched {
            self.probes.follow_pool(plans::probe_job(plan));
        }
    }
}

async fn tick(state: Arc<AdminState>) {
    let ticks_per_purge = allocator::PURGE_INTERVAL.as_millis() / balance::TICK.as_millis();
    for tick in 1.. {
        sleep(balance::TICK).await;
        state.forget_finished();
        for pool in state.snapshot().pools.iter().chain(&state.removed().pools) {
            pool.balance.tick(clock::now());
        }
        if tick % ticks_per_purge == 0 {
            allocator::purge();
        }
    }
}
