//! What the kernel has counted, in the reports that otherwise hold the workers' counts.

use super::state::{Listing, Subjects};
use crate::packet::{BackendTraffic, Counts, Traffic};
use crate::proxy::{FrontendPlan, PoolPlan};
use crate::telemetry::TrafficTotals;
use crate::{balance, net::clock};

impl Subjects {
    /// Adds flows to the backends' work, and lists what is removed and has only flows.
    pub(super) fn add_flows(&mut self) {
        let Subjects {
            frontends,
            pools,
            packets,
        } = self;
        for (name, (plan, counts)) in &packets.frontends {
            if counts.flows_active > 0 && !frontends.iter().any(|(it, _)| it.settings.name == *name)
            {
                frontends.push((plan.clone(), Listing::Removed));
            }
        }
        for (name, traffic) in &packets.pools {
            let with_flows = traffic
                .backends
                .values()
                .filter(|it| it.counts.flows_active > 0);
            if with_flows.clone().next().is_some()
                && !pools.iter().any(|(it, ..)| it.settings.name == *name)
            {
                let mut report = traffic.plan.balance.report(clock::now());
                report.backends.clear();
                pools.push((traffic.plan.clone(), report, Listing::Removed));
            }
            let Some((plan, report, _)) =
                pools.iter_mut().find(|(it, ..)| it.settings.name == *name)
            else {
                continue;
            };
            let listed = foldhash::HashSet::from_iter(
                report.backends.iter().map(|it| it.member.name.clone()),
            );
            for BackendTraffic {
                member, removed, ..
            } in with_flows.filter(|it| !listed.contains(&it.member.name))
            {
                report.backends.push(
                    plan.balance
                        .report_removed(member, removed.unwrap_or_else(clock::now)),
                );
            }
            report.sticky_entries += traffic.sticky_entries;
            for row in &mut report.backends {
                let counts = of_backend(packets, plan, row).unwrap_or_default();
                row.active += counts.flows_active as u32;
                row.selected += counts.flows_total;
            }
        }
    }
}

/// A frontend's totals, whether workers or the kernel forwarded its traffic.
pub fn of_frontend(packets: &Traffic, plan: &FrontendPlan) -> TrafficTotals {
    let mut totals = plan.metrics.traffic();
    if let Some((_, counts)) = packets.frontends.get(&plan.settings.name) {
        totals.connections_active += counts.flows_active;
        totals.connections_total += counts.flows_total;
        totals.received_bytes += counts.received_bytes;
        totals.sent_bytes += counts.sent_bytes;
    }
    totals
}

/// `None` unless packets are forwarded to the backend.
pub fn of_backend(
    packets: &Traffic,
    pool: &PoolPlan,
    backend: &balance::BackendReport,
) -> Option<Counts> {
    let backends = &packets.pools.get(&pool.settings.name)?.backends;
    Some(backends.get(&backend.member.name)?.counts)
}
