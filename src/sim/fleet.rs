//! The simulated backends, and the balancers in front of them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use rand::{Rng, RngExt};

use super::scenario::{Action, Arrivals, Endpoint, Event, Model, Scenario};
use crate::balance::{Backend, Handle, Member, Pool, Prepared};
use crate::config::{self, Address};
use crate::time::Time;

/// How long a refusal or an error takes to come back.
const ROUND_TRIP: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Served,
    /// With this status, a 5xx.
    Error(StatusCode),
    /// Nothing comes before the wait ends.
    Silence,
    Refused,
    /// The connection broke while the backend had the request.
    TransportError,
}

/// A backend. Like most real ones, it finishes work whose client has left.
struct Server {
    /// Its model from each time on. Work meets the one in force when its turn comes.
    models: Vec<(Time, Model)>,
    answer: Answer,
    is_member: bool,
    /// When each busy slot comes free. Work is given its start as it arrives, so a backlog of any
    /// length takes no memory.
    busy_until: BinaryHeap<Reverse<Time>>,
    last_start: Time,
}

impl Server {
    fn model_at(&self, time: Time) -> Model {
        self.models[self.models.partition_point(|&(from, _)| from <= time) - 1].1
    }
}

pub struct Fleet {
    settings: Arc<config::Pool>,
    servers: Vec<Server>,
    pub members: Vec<Member>,
    pub balancers: Vec<Handle>,
}

/// A simulated backend's address is its index.
pub fn index_of(backend: &Backend) -> usize {
    match backend.address() {
        Address::Tcp(SocketAddr::V4(address)) => address.ip().to_bits() as usize,
        _ => unreachable!("the fleet gives out IPv4 addresses"),
    }
}

impl Fleet {
    pub fn new(scenario: &Scenario, settings: &Arc<config::Pool>) -> Fleet {
        let server = |&model| Server {
            models: vec![(Time::ZERO, model)],
            answer: Answer::Served,
            is_member: true,
            busy_until: BinaryHeap::new(),
            last_start: Time::ZERO,
        };
        let balancer = |_| Pool::empty(settings.clone(), Time::ZERO).handle();
        let mut fleet = Fleet {
            settings: settings.clone(),
            servers: scenario.models.iter().map(server).collect(),
            members: Vec::new(),
            balancers: (0..scenario.balancers).map(balancer).collect(),
        };
        for event in &scenario.events {
            for &index in &event.backends {
                let (server, from) = (&mut fleet.servers[index], Time::ZERO + event.at);
                let before = server.model_at(from);
                let model = Model {
                    service: event.service.unwrap_or(before.service),
                    concurrency: event.concurrency.or(before.concurrency),
                    ..before
                };
                server.models.push((from, model));
            }
        }
        for event in scenario.events.iter().rev() {
            if let Some(action @ (Action::Join | Action::Leave)) = event.action {
                for &index in &event.backends {
                    fleet.servers[index].is_member = action == Action::Leave;
                }
            }
        }
        fleet.reconcile(Time::ZERO);
        fleet
    }

    fn reconcile(&mut self, now: Time) {
        let member = |(index, entry)| {
            let address = SocketAddr::from((Ipv4Addr::from_bits(index), 0));
            Member::new(entry, Address::Tcp(address))
        };
        let entries = (0..).zip(&self.settings.backends);
        let listed = entries.filter(|&(index, _)| self.servers[index as usize].is_member);
        self.members = listed.map(member).collect();
        let prepared = Prepared::new(self.settings.clone(), self.members.clone());
        self.pools().for_each(|p| p.commit(prepared.clone(), now));
    }

    pub fn pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.balancers.iter().map(Handle::pool)
    }

    /// What the backend will answer to a request that it gets now, and when.
    pub fn send(
        &mut self,
        backend: &Backend,
        kind: &Arrivals,
        now: Time,
        rng: &mut impl Rng,
    ) -> (Answer, Time) {
        let server = &mut self.servers[index_of(backend)];
        let Model { errors, pauses, .. } = server.model_at(now);
        let error = Answer::Error(StatusCode::INTERNAL_SERVER_ERROR);
        let answer = match (server.answer, kind.endpoint) {
            (Answer::Served, _) if errors > 0.0 && rng.random_bool(errors) => error,
            (Answer::Served, Endpoint::Error) => error,
            (Answer::Served, Endpoint::Drop) => Answer::TransportError,
            (Answer::Served, Endpoint::LongPoll) => Answer::Silence,
            (answer, _) => answer,
        };
        match answer {
            Answer::Served => {}
            Answer::Silence => return (answer, Time::NEVER),
            _ => return (answer, now + ROUND_TRIP),
        }

        let mut start = now.max(server.last_start);
        while let Some(&Reverse(free)) = server.busy_until.peek()
            && (free <= start
                || server.busy_until.len()
                    >= server.model_at(start).concurrency.unwrap_or(usize::MAX))
        {
            start = start.max(free);
            server.busy_until.pop();
        }
        let service = kind.service.unwrap_or(server.model_at(start).service);
        let pause = pauses.filter(|&(share, _)| rng.random_bool(share));
        let done = start + service.sample(rng) + pause.map_or(Duration::ZERO, |(_, length)| length);
        server.last_start = start;
        server.busy_until.push(Reverse(done));
        (Answer::Served, done)
    }

    pub fn apply(&mut self, event: &Event, now: Time) {
        for &index in &event.backends {
            let server = &mut self.servers[index];

            match event.action {
                Some(Action::Die) => {
                    server.answer = Answer::Refused;
                    server.busy_until.clear();
                    server.last_start = now;
                }
                Some(Action::Fail) => {
                    server.answer = Answer::Error(StatusCode::SERVICE_UNAVAILABLE)
                }
                Some(Action::Hang) => server.answer = Answer::Silence,
                Some(Action::Recover) => server.answer = Answer::Served,
                Some(Action::Join) => server.is_member = true,
                Some(Action::Leave) => server.is_member = false,
                None => {}
            }
        }
        if let Some(Action::Join | Action::Leave) = event.action {
            self.reconcile(now);
        }
    }

    /// Probes answer at once, however busy the backend is.
    pub fn probe(&self, now: Time) {
        for pool in self.pools() {
            for backend in pool.backends() {
                let passes = self.servers[index_of(&backend)].answer == Answer::Served;
                pool.probed(&backend, passes.then_some(()).ok_or("failed"), now);
            }
        }
    }

    /// Tells each balancer how much the others have in flight on each backend.
    pub fn report_loads(&self) {
        let mut totals = vec![0; self.servers.len()];
        let everyone = || self.pools().flat_map(|pool| pool.backends());
        for backend in everyone() {
            totals[index_of(&backend)] += backend.active();
        }
        for backend in everyone() {
            backend.set_foreign_load(totals[index_of(&backend)] - backend.active());
        }
    }
}
