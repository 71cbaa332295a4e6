//! From checked settings to a snapshot. State is carried over by name.

use std::sync::Arc;

use arc_swap::ArcSwap;
use foldhash::HashMap;

use super::capacity::Capacity;
use super::changes::{MOST_NAMED, counted};
use super::source::{CheckedConfig, Connectors};
use crate::balance::{self, Member, MovedRange, Prepared};
use crate::cache::FrontendCache;
use crate::config::{self, Config};
use crate::net::clock;
use crate::packet;
use crate::policy::{Policy, SharedRates};
use crate::proxy::{ConnectOptions, FrontendPlan, PoolPlan, Snapshot};
use crate::telemetry::{FrontendMetrics, PoolMetrics};
use crate::trace::Sampler;
use crate::upstream::discovery::Sources;
use crate::upstream::probe::Job;

/// Each pool's members as far as they are known, in the order of the pools.
pub type Members = Vec<Vec<Member>>;

pub fn members(config: &Config, sources: &Sources) -> Members {
    config.pools.iter().map(|it| sources.members(it)).collect()
}

/// What pools are to be given, with the slow work done.
#[derive(Default)]
pub struct Commits(Vec<(Arc<PoolPlan>, Prepared)>);

impl Commits {
    /// This can be slow, and it changes nothing that serves.
    pub fn prepare(pools: impl IntoIterator<Item = (Arc<PoolPlan>, Vec<Member>)>) -> Commits {
        let prepare = |(plan, members): (Arc<PoolPlan>, _)| {
            let prepared = plan.balance.prepare(plan.settings.clone(), members);
            (plan, prepared)
        };
        Commits(pools.into_iter().map(prepare).collect())
    }

    pub fn apply(self) {
        for (plan, prepared) in self.0 {
            // First, so that no new backend is sent in the clear what it should get over TLS.
            plan.latest_connect_options
                .store(plan.connect_options.clone());
            plan.balance.commit(prepared, clock::now());
        }
    }
}

/// This can be slow, and it changes nothing that serves.
pub fn build(
    checked: CheckedConfig,
    members: Members,
    old: &Snapshot,
    capacity: Capacity,
    rates: Option<Arc<SharedRates>>,
) -> (Snapshot, Commits) {
    let old_frontends: HashMap<_, _> = (old.frontends.iter())
        .map(|plan| (&plan.settings.name, plan))
        .collect();
    let sampler = (checked.config.tracing.as_ref()).map(|it| Sampler::new(it.sample));
    let log_fields = checked.config.log.fields.iter();
    let log_fields = Arc::from_iter(log_fields.map(|key| (key.to_string(), key.clone())));
    let cache = old.cache.clone();
    let frontend = |((settings, tls), files): ((Arc<config::Frontend>, _), _)| {
        let old = old_frontends.get(&settings.name);
        let unchanged = old.filter(|old| Arc::ptr_eq(&old.settings, &settings));
        Arc::new(FrontendPlan {
            policy: Policy::new(settings.clone(), old.map(|it| &it.policy))
                .with_files(files)
                .with_shared_rates(rates.clone()),
            log_fields: Arc::clone(&log_fields),
            sampler,
            tls,
            cache: match unchanged {
                Some(old) => old.cache.clone(),
                None => FrontendCache::new(&settings, &cache),
            },
            metrics: match unchanged {
                Some(old) => old.metrics.clone(),
                None => FrontendMetrics::new(settings.route_names(), old.map(|it| &*it.metrics)),
            },
            connections: old.map(|it| it.connections.clone()).unwrap_or_default(),
            max_connections: packet::max_flows(&settings)
                .unwrap_or_else(|| capacity.max_connections(&settings)),
            settings,
        })
    };
    let frontends = checked.config.frontends.into_iter();
    let frontends = frontends
        .zip(checked.terminators)
        .zip(checked.named_files)
        .map(frontend)
        .collect();

    let old_pools = pools_by_name(old);
    let pools = checked.config.pools.into_iter().zip(checked.connectors);
    let pools = pools.map(|(settings, tls)| {
        let old = old_pools.get(&settings.name).copied();
        pool(settings, tls, old)
    });
    let snapshot = Snapshot {
        cache,
        frontends,
        pools: pools.collect(),
    };
    let commits = Commits::prepare(snapshot.pools.iter().cloned().zip(members));
    (snapshot, commits)
}

fn pool(
    settings: Arc<config::Pool>,
    tls: Connectors,
    old: Option<&Arc<PoolPlan>>,
) -> Arc<PoolPlan> {
    let Connectors { traffic, probes } = tls;
    let traffic =
        traffic.map(|new| new.or_unchanged(old.and_then(|it| it.connect_options.tls.as_ref())));
    let probes = probes.map(|new| new.or_unchanged(old.and_then(|it| it.probe_tls.as_ref())));
    let connect_options = Arc::new(ConnectOptions {
        protocol: settings.protocol,
        proxy_protocol: settings.proxy_protocol,
        tls: traffic,
    });
    let (balance, latest_connect_options, metrics) = match old {
        Some(old)
            if (&old.settings, &old.connect_options, &old.probe_tls)
                == (&settings, &connect_options, &probes) =>
        {
            return old.clone();
        }
        Some(old) => (
            old.balance.clone(),
            old.latest_connect_options.clone(),
            old.metrics.clone(),
        ),
        None => (
            balance::Pool::empty(settings.clone(), clock::now()),
            Arc::new(ArcSwap::new(connect_options.clone())),
            PoolMetrics::new(&settings.name),
        ),
    };
    Arc::new(PoolPlan {
        settings,
        balance,
        connect_options,
        latest_connect_options,
        probe_tls: probes,
        metrics,
    })
}

/// A line for each pool in which `config` would send clients to other backends than they have.
pub fn moves(config: &Config, members: Members, old: &Snapshot) -> Vec<String> {
    let old_pools = pools_by_name(old);
    let mut lines = Vec::new();
    for (settings, members) in config.pools.iter().zip(members) {
        let name = &settings.name;
        let Some(old) = old_pools.get(name).filter(|old| old.settings != *settings) else {
            continue;
        };
        let prepared = old.balance.prepare(settings.clone(), members);
        let moved = old.balance.preview(&prepared, clock::now());
        if let Some(share) = moved.ring_share {
            let percent = share * 100.0;
            let orphaned = moved.orphaned_share.map_or(String::new(), |share| {
                let percent = share * 100.0;
                format!(" to a new owner, and {percent:.1}% would keep none of their owners")
            });
            lines.push(format!(
                "pool {name}: {percent:.1}% of ring keys would move{orphaned}"
            ));
        } else if let Some(ranges) = &moved.ranges {
            let moves = range_moves(ranges).into_iter();
            lines.extend(moves.map(|line| format!("pool {name}: {line}")));
        } else if old.settings.is_sharded() || settings.is_sharded() {
            lines.push(format!("pool {name}: any key may move"));
        }
        if let Some(config::StickyBy::Table(_)) = old.settings.sticky.as_ref().map(|it| &it.by) {
            let clients = counted(moved.sticky_clients, "sticky client");
            lines.push(format!("pool {name}: {clients} would move"));
        }
    }
    lines
}

fn range_moves(ranges: &[MovedRange]) -> Vec<String> {
    let mut lines = Vec::from_iter(ranges.iter().take(MOST_NAMED).map(|range| {
        let (from, old, new) = (&range.from, &range.old_owner, &range.new_owner);
        let end = (range.until.as_ref()).map_or("on".into(), |until| format!("up to {until:?}"));
        format!("keys from {from:?} {end} would move from {old} to {new}")
    }));
    match ranges.len() {
        0 => lines.push("no key would move".into()),
        1..=MOST_NAMED => {}
        all => lines.push(format!("and {}", counted(all - MOST_NAMED, "more range"))),
    }
    lines
}

pub fn probe_job(plan: &Arc<PoolPlan>) -> Job {
    Job {
        settings: plan.settings.clone(),
        balance: plan.balance.clone(),
        tls: plan.probe_tls.clone(),
    }
}

fn pools_by_name(snapshot: &Snapshot) -> HashMap<&String, &Arc<PoolPlan>> {
    let pools = snapshot.pools.iter();
    pools.map(|plan| (&plan.settings.name, plan)).collect()
}
