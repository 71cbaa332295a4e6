//! The settings that workers serve by, each beside the state that outlives it.

use std::sync::Arc;

use super::Occupancy;
use crate::net::tls::{Connector, Terminator};
use crate::policy::Policy;
use crate::telemetry::{FrontendMetrics, PoolMetrics};
use crate::{balance, config};

/// Never changed: a reload publishes another.
#[derive(Default)]
pub struct Snapshot {
    pub frontends: Vec<Arc<FrontendPlan>>,
    /// By `PoolId`.
    pub pools: Vec<Arc<PoolPlan>>,
}

pub struct FrontendPlan {
    pub settings: Arc<config::Frontend>,
    pub policy: Policy,
    pub tls: Option<Terminator>,
    pub metrics: Arc<FrontendMetrics>,
    pub occupancy: Occupancy,
    pub max_connections: usize,
}

pub struct PoolPlan {
    pub settings: Arc<config::Pool>,
    pub balance: Arc<balance::Pool>,
    pub tls: Option<Connector>,
    pub probe_tls: Option<Connector>,
    pub metrics: Arc<PoolMetrics>,
}

impl PoolPlan {
    /// Whether a backend connection made for one may serve the other.
    pub fn connects_like(&self, other: &PoolPlan) -> bool {
        let (ours, theirs) = (&self.settings, &other.settings);
        (ours.protocol, ours.proxy_protocol, &self.tls)
            == (theirs.protocol, theirs.proxy_protocol, &other.tls)
    }
}
