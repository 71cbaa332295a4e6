//! Flows, packets and bytes, read from the kernel when somebody asks.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::AddAssign;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::conntrack;
use super::plan::{ServicePlan, Verdict};
use super::service::{CLOSED_SECONDS, COUNTERS, Family, ServiceId, Tag, octets};
use super::table::{self, Counter, Reader};
use crate::balance::Member;
use crate::proxy::{FrontendPlan, PoolPlan};
use crate::time::Time;

const CLOSED_TIME: Duration = Duration::from_secs(CLOSED_SECONDS);

/// A client that has closed its half, and acknowledges data this often, is still waited for.
const STILL_SENDING: Duration = Duration::from_secs(1);

/// The services as they were last applied, for any thread to report on. Without a frontend that
/// forwards packets it is empty, and asks the kernel nothing.
#[derive(Default)]
pub struct Published {
    pub(super) table: String,
    pub(super) plans: BTreeMap<ServiceId, ServicePlan>,
    /// What is wrong now, each with its cure.
    pub faults: Vec<String>,
}

/// `received` is from clients, and `sent` is to them. Bytes include IP headers.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Counts {
    pub flows_active: u64,
    pub flows_total: u64,
    pub received_packets: u64,
    pub received_bytes: u64,
    pub sent_packets: u64,
    pub sent_bytes: u64,
}

impl Counts {
    fn set(&mut self, name: &str, Counter { packets, bytes }: Counter) {
        match name {
            "opened" => self.flows_total = packets,
            "received" => (self.received_packets, self.received_bytes) = (packets, bytes),
            _ => (self.sent_packets, self.sent_bytes) = (packets, bytes),
        }
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Counts) {
        self.flows_active += other.flows_active;
        self.flows_total += other.flows_total;
        self.received_packets += other.received_packets;
        self.received_bytes += other.received_bytes;
        self.sent_packets += other.sent_packets;
        self.sent_bytes += other.sent_bytes;
    }
}

/// One reading, summed by name over all addresses.
#[derive(Default)]
pub struct Traffic {
    pub frontends: BTreeMap<String, (Arc<FrontendPlan>, Counts)>,
    pub pools: BTreeMap<String, PoolTraffic>,
    pub faults: Vec<String>,
}

pub struct PoolTraffic {
    pub plan: Arc<PoolPlan>,
    pub backends: BTreeMap<String, BackendTraffic>,
    pub sticky_entries: usize,
}

pub struct BackendTraffic {
    pub member: Arc<Member>,
    pub removed: Option<Time>,
    pub counts: Counts,
}

type FlowCounts = BTreeMap<(ServiceId, SocketAddr), u64>;

impl Published {
    pub fn is_empty(&self) -> bool {
        self.plans.is_empty()
    }

    /// The flows on each backend that has any, of the services that are `wanted`.
    ///
    /// `direct` sees only the client close a flow, and the backend may still be sending. Such a flow
    /// counts if its client has sent a packet within `closed_within`.
    fn flows(
        &self,
        wanted: impl Fn(&ServicePlan) -> bool,
        closed_within: Option<Duration>,
    ) -> io::Result<FlowCounts> {
        let plans = Vec::from_iter(self.plans.values().filter(|plan| wanted(plan)));
        let mut counts = FlowCounts::new();
        for family in Family::ALL {
            if plans
                .iter()
                .any(|plan| plan.id.is_nat() && plan.id.family() == family)
            {
                conntrack::for_each(family, |flow, _| {
                    let plan = self.plans.get(&flow.service).filter(|_| flow.is_open());
                    if plan.is_some_and(|plan| plan.endpoints.contains_key(&flow.backend)) {
                        *counts.entry((flow.service, flow.backend)).or_default() += 1;
                    }
                })?;
            }
        }
        for ServicePlan { id, service, .. } in plans.into_iter().filter(|plan| !plan.id.is_nat()) {
            let closed = closed_within.map(|within| ("closed", CLOSED_TIME - within));
            for (set, least_left) in closed.into_iter().chain([("flows", Duration::ZERO)]) {
                Reader::open(&self.table)?.elements((*id, set), None, |flow| {
                    let tag =
                        Tag::from_kernel(flow.value()).filter(|_| flow.expires_in() >= least_left);
                    if let Some(at) = tag.and_then(|tag| service.backends.get(&tag)) {
                        *counts.entry((*id, *at)).or_default() += 1;
                    }
                })?;
            }
        }
        Ok(counts)
    }

    /// The flows on the backends that `wanted` accepts, given their pool's name.
    pub fn count_flows(&self, wanted: impl Fn(&str, &Member) -> bool) -> io::Result<u64> {
        let mut keys = Vec::new();
        for plan in self.plans.values() {
            let found = plan.endpoints.iter().filter(|(_, it)| {
                wanted(
                    it.pool.as_ref().map_or("", |pool| &pool.settings.name),
                    &it.member,
                )
            });
            keys.extend(found.map(|(at, _)| (plan.id, *at)));
        }
        let count = |closed_within| {
            let flows = self.flows(
                |plan| keys.iter().any(|(id, _)| *id == plan.id),
                closed_within,
            )?;
            Ok(keys.iter().filter_map(|key| flows.get(key)).sum())
        };
        // A reading can miss a flow while others come and go, so none is not believed at once.
        count(None).and_then(|open| {
            if open == 0 {
                count(Some(STILL_SENDING))
            } else {
                Ok(open)
            }
        })
    }

    /// A reading that fails says so among its faults.
    pub fn traffic(&self) -> Traffic {
        let mut traffic = Traffic {
            faults: self.faults.clone(),
            ..Traffic::default()
        };
        if !self.is_empty()
            && let Err(error) = self.read(&mut traffic)
        {
            traffic
                .faults
                .push(format!("cannot count forwarded packets: {error}"));
        }
        traffic
    }

    fn read(&self, traffic: &mut Traffic) -> io::Result<()> {
        let (flows, mut reader) = (self.flows(|_| true, None)?, Reader::open(&self.table)?);
        for (&id, plan) in &self.plans {
            let by_number =
                BTreeMap::from_iter(plan.endpoints.iter().map(|(at, it)| (it.tag.number(), *at)));
            let (mut total, mut by_address) = (Counts::default(), BTreeMap::<_, Counts>::new());
            for name in COUNTERS {
                total.set(name, reader.counter((id, name))?);
                reader.elements((id, name), None, |element| {
                    let at = match Tag::from_kernel(element.key()) {
                        Some(number) => by_number.get(&number).copied(),
                        None => table::backend_address(id, element.key()),
                    };
                    by_address
                        .entry(at)
                        .or_default()
                        .set(name, element.counter());
                })?;
            }
            let mut sticky_entries = reader.len((id, "sticky"))?;
            for (&at, endpoint) in &plan.endpoints {
                let mut counts = by_address.remove(&Some(at)).unwrap_or_default();
                counts.flows_active = flows.get(&(id, at)).copied().unwrap_or(0);
                total.flows_active += counts.flows_active;
                let Some(pool) = &endpoint.pool else { continue };
                let pool = traffic
                    .pools
                    .entry(pool.settings.name.clone())
                    .or_insert_with(|| PoolTraffic {
                        plan: pool.clone(),
                        backends: BTreeMap::new(),
                        sticky_entries: 0,
                    });
                if endpoint.removed.is_none() {
                    pool.sticky_entries += std::mem::take(&mut sticky_entries);
                }
                let (member, removed) = (endpoint.member.clone(), endpoint.removed);
                let backend = pool.backends.entry(member.name.clone());
                backend
                    .or_insert(BackendTraffic {
                        member,
                        removed,
                        counts: Counts::default(),
                    })
                    .counts += counts;
            }
            match (&plan.frontend, total.flows_active) {
                (Some(frontend), _) => {
                    let entry = traffic.frontends.entry(frontend.settings.name.clone());
                    entry
                        .or_insert_with(|| (frontend.clone(), Counts::default()))
                        .1 += total;
                }
                (None, 0) => {}
                (None, left) => traffic.faults.push(format!(
                    "{} is no longer configured, and has open flows: {left}",
                    id.address
                )),
            }
        }
        Ok(())
    }

    /// Where a client's next flow to a frontend would go.
    pub fn verdict(&self, frontend: &FrontendPlan, client: IpAddr) -> io::Result<Verdict> {
        let mut ids = super::plan::service_ids(&frontend.settings);
        let id = ids.find(|id| id.family() == Family::of(client));
        let Some(plan) = id.and_then(|id| self.plans.get(&id)) else {
            return Ok(Verdict::Refuse(
                "the frontend has no address of the client's IP version",
            ));
        };
        let mut sticky = None;
        let found = |entry: table::Element| sticky = Tag::from_kernel(entry.value());
        Reader::open(&self.table)?.elements((plan.id, "sticky"), Some(octets(client)), found)?;
        Ok(plan.verdict(client, sticky))
    }

    /// Reads nothing unless some backend is removed.
    pub fn idle_backends(&self) -> io::Result<IdleBackends> {
        let has_removed =
            |plan: &ServicePlan| plan.endpoints.values().any(|it| it.removed.is_some());
        let flows = self.flows(has_removed, Some(CLOSED_TIME))?;
        let idle = self.plans.values().flat_map(|plan| {
            let removed = plan
                .endpoints
                .iter()
                .filter_map(|(at, it)| Some(((plan.id, *at), it.removed?)));
            removed.filter(|(key, _)| !flows.contains_key(key))
        });
        Ok(IdleBackends(idle.collect()))
    }
}

/// The removed backends on which a reading found no flow, each with the time of its removal.
pub struct IdleBackends(pub(super) BTreeMap<(ServiceId, SocketAddr), Time>);
