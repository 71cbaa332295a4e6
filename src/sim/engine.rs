//! The event loop. Each request takes the path of an idempotent HTTP request through the proxy.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::Ipv4Addr;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use http::StatusCode;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use slab::Slab;

use super::fleet::{Answer, Fleet, index_of};
use super::modulo;
use super::outcome::{End, Row, Tally};
use super::scenario::{Action, Scenario, Variant};
use super::traffic::{Arrival, Traffic};
use crate::balance::{self, Acquired, Lease, Request, Ticket, Tried};
use crate::failure::{Failure, Reason};
use crate::time::Time;

pub fn run(scenario: &Scenario, variant: &Variant, mut progress: impl FnMut(usize)) -> Row {
    let mut engine = Engine::new(scenario, variant);
    for arrival in Traffic::new(scenario) {
        // Load goes on past the end, or the last requests would meet an idle pool.
        while !engine.tally.is_complete(&arrival) && engine.step(arrival.time) {}
        if engine.tally.is_complete(&arrival) {
            break;
        }
        engine.now = arrival.time;
        if let Some(step) = engine.tally.arrived(&arrival, engine.flights.len()) {
            progress(step);
        }
        engine.arrive(arrival);
    }
    engine.tally.into_row(&variant.name)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    Event(u32),
    Probes,
    Tick,
    LoadReports,
    /// The end of a request's stage, unless it has moved on since `stamp`.
    Flight {
        id: u32,
        stamp: u32,
    },
}

/// A request that is under way.
struct Flight {
    arrival: Arrival,
    tried: Tried,
    stage: Stage,
    stamp: u32,
}

enum Stage {
    Choosing,
    Queued(Ticket, Waker),
    BackingOff(Lease),
    Sent {
        lease: Lease,
        at: Time,
        /// `None` if the wait will end before it comes.
        answer: Option<Answer>,
    },
}

struct Wakeup(usize, mpsc::Sender<usize>);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        // Nobody listens once the run is over.
        self.1.send(self.0).ok();
    }
}

struct Engine<'a> {
    scenario: &'a Scenario,
    variant: &'a Variant,
    now: Time,
    agenda: BinaryHeap<Reverse<(Time, Due)>>,
    flights: Slab<Flight>,
    stamps: u32,
    wakeups: (mpsc::Sender<usize>, mpsc::Receiver<usize>),
    fleet: Fleet,
    tally: Tally<'a>,
    rng: Xoshiro256PlusPlus,
}

impl<'a> Engine<'a> {
    fn new(scenario: &'a Scenario, variant: &'a Variant) -> Engine<'a> {
        let events = (0..).zip(&scenario.events);
        let events = events.map(|(index, event)| (Time::ZERO + event.at, Due::Event(index)));
        let periodic = [Due::Probes, Due::Tick, Due::LoadReports].map(|due| (Time::ZERO, due));
        Engine {
            scenario,
            variant,
            now: Time::ZERO,
            agenda: events.chain(periodic).map(Reverse).collect(),
            flights: Slab::new(),
            stamps: 0,
            wakeups: mpsc::channel(),
            fleet: Fleet::new(scenario, &variant.pool),
            tally: Tally::new(scenario),
            rng: Xoshiro256PlusPlus::seed_from_u64(!scenario.seed),
        }
    }

    /// Does the next thing, if it is due by `until`.
    fn step(&mut self, until: Time) -> bool {
        if let Ok(id) = self.wakeups.1.try_recv() {
            if let Some(Stage::Queued(..)) = self.flights.get(id).map(|flight| &flight.stage) {
                self.resume(id);
            }
            return true;
        }
        let Some(&Reverse((now, due))) = self.agenda.peek().filter(|next| next.0.0 <= until) else {
            return false;
        };
        self.agenda.pop();
        self.now = now;
        let again = match due {
            Due::Flight { id, stamp } => {
                let id = id as usize;
                if self.flights.get(id).is_some_and(|f| f.stamp == stamp) {
                    self.resume(id);
                }
                None
            }
            Due::Event(index) => {
                self.happen(index as usize);
                None
            }
            Due::Tick => {
                self.fleet.pools().for_each(|pool| pool.tick(now));
                Some(balance::TICK)
            }
            Due::Probes => (self.variant.pool.health.as_ref())
                .map(|health| health.interval)
                .inspect(|_| self.fleet.probe(now)),
            Due::LoadReports => (self.scenario.load_reports).inspect(|_| self.fleet.report_loads()),
        };
        self.agenda
            .extend(again.map(|gap| Reverse((now + gap, due))));
        true
    }

    fn happen(&mut self, index: usize) {
        let event = &self.scenario.events[index];
        self.fleet.apply(event, self.now);
        if event.action != Some(Action::Die) {
            return;
        }
        let mut broken = Vec::new();
        for (id, flight) in &mut self.flights {
            if let Stage::Sent { lease, answer, .. } = &mut flight.stage
                && (event.backends.binary_search(&index_of(lease.backend()))).is_ok()
            {
                *answer = Some(Answer::TransportError);
                broken.push(id);
            }
        }
        broken.into_iter().for_each(|id| self.resume(id));
    }

    fn arrive(&mut self, arrival: Arrival) {
        let id = self.flights.insert(Flight {
            arrival,
            tried: Tried::new(),
            stage: Stage::Choosing,
            stamp: 0,
        });
        self.acquire(id);
    }

    /// When the client leaves. The proxy does not know it in advance.
    fn gives_up(&self, id: usize) -> Time {
        self.flights[id].arrival.time + self.scenario.patience
    }

    fn enter(&mut self, id: usize, stage: Stage, until: Time) {
        self.stamps = self.stamps.wrapping_add(1);
        let (until, stamp) = (until.min(self.gives_up(id)), self.stamps);
        (self.flights[id].stage, self.flights[id].stamp) = (stage, stamp);
        let id = id as u32;
        self.agenda
            .push(Reverse((until, Due::Flight { id, stamp })));
    }

    fn end(&mut self, id: usize, end: End) {
        let flight = self.flights.remove(id);
        self.tally.ended(&flight.arrival, end, self.now);
    }

    fn acquire(&mut self, id: usize) {
        let Flight { arrival, tried, .. } = &self.flights[id];
        let key = arrival.key.to_be_bytes();
        let request = Request {
            hash_key: match self.variant.modulo {
                true => modulo::pinned_key(&key, &self.fleet.members),
                false => Some(&key),
            },
            sticky_key: Some(&key),
            priority: arrival.priority,
            tried,
            ..Request::new(Ipv4Addr::from(key).into())
        };
        match self.fleet.balancers[arrival.balancer].acquire(&request, self.now, &mut self.rng) {
            Acquired::Lease(lease) => self.leased(id, lease),
            Acquired::Refused(_) => self.end(id, End::Refused),
            Acquired::Queued(ticket) => {
                let waker = Arc::new(Wakeup(id, self.wakeups.0.clone())).into();
                let until = ticket.expires();
                self.enter(id, Stage::Queued(ticket, waker), until);
                self.resume(id);
            }
        }
    }

    fn leased(&mut self, id: usize, lease: Lease) {
        let tried = &self.flights[id].tried;
        if !tried.contains(lease.backend().id()) {
            return self.send(id, lease);
        }
        let until = self.now + balance::backoff(tried.len(), &mut self.rng);
        self.enter(id, Stage::BackingOff(lease), until);
    }

    fn send(&mut self, id: usize, lease: Lease) {
        let (backend, at) = (lease.backend(), self.now);
        (self.tally).sent(&self.flights[id].arrival, index_of(backend));
        let (answer, done) = self.fleet.send(backend, at, &mut self.rng);
        let timeout = at.deadline(self.variant.pool.timeouts.response);
        let answer = (done <= timeout.min(self.gives_up(id))).then_some(answer);
        self.enter(id, Stage::Sent { lease, at, answer }, done.min(timeout));
    }

    /// Carries on after a stage's time is up, or its ticket was woken.
    fn resume(&mut self, id: usize) {
        let has_left = self.now >= self.gives_up(id);
        match std::mem::replace(&mut self.flights[id].stage, Stage::Choosing) {
            Stage::Sent { lease, at, answer } => {
                self.answered(id, lease, answer, self.now.since(at));
            }
            _ if has_left => self.end(id, End::GaveUp),
            Stage::Choosing => self.acquire(id),
            Stage::BackingOff(lease) => self.send(id, lease),
            Stage::Queued(mut ticket, waker) => {
                match ticket.poll(&mut Context::from_waker(&waker), self.now) {
                    Poll::Ready(Ok(lease)) => self.leased(id, lease),
                    Poll::Ready(Err(_)) => self.end(id, End::Refused),
                    Poll::Pending => self.flights[id].stage = Stage::Queued(ticket, waker),
                }
            }
        }
    }

    fn answered(&mut self, id: usize, mut lease: Lease, answer: Option<Answer>, took: Duration) {
        let (now, rules) = (self.now, &self.variant.pool.retry);
        let mut fail = |reason| lease.failed(&Failure::new(reason, ""), took, now);
        let may_retry = match answer {
            Some(Answer::Served) => {
                lease.replied(StatusCode::OK, took, now);
                return self.end(id, End::Served(index_of(lease.backend())));
            }
            Some(Answer::Unavailable) => {
                lease.replied(StatusCode::SERVICE_UNAVAILABLE, took, now);
                rules.on_statuses.contains(&StatusCode::SERVICE_UNAVAILABLE)
            }
            Some(Answer::Refused) => {
                fail(Reason::ConnectFailed);
                true
            }
            Some(Answer::TransportError) => {
                fail(Reason::BackendClosed);
                true
            }
            None if now >= self.gives_up(id) => {
                fail(Reason::ClientGone);
                return self.end(id, End::GaveUp);
            }
            None => {
                fail(Reason::ResponseTimeout);
                rules.on_reasons.contains(&Reason::ResponseTimeout)
            }
        };
        let Flight { arrival, tried, .. } = &mut self.flights[id];
        tried.add(&lease, answer != Some(Answer::Refused));
        drop(lease);
        match may_retry && self.fleet.balancers[arrival.balancer].try_retry(tried, now) {
            true => self.acquire(id),
            false => self.end(id, End::Failed),
        }
    }
}
