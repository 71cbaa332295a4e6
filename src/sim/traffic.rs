//! The requests of a scenario. They depend on its seed alone, so every variant meets the same ones.

use std::iter::Peekable;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::{Exp1, Zipf};

use super::scenario::{Arrivals, Scenario};
use crate::config::Priority;
use crate::time::Time;

#[derive(Clone, Copy)]
pub struct Arrival {
    pub time: Time,
    /// An index of the scenario's `arrivals`.
    pub kind: usize,
    pub balancer: usize,
    /// With `kind`, it stands for the client's address and for every key. From 0, the most popular first.
    pub key: u32,
    pub priority: Priority,
}

impl Arrival {
    pub fn key_bytes(&self) -> [u8; 4] {
        (self.key ^ (self.kind as u32) << 24).to_be_bytes()
    }
}

/// Every kind of request, in order of time.
pub fn traffic(scenario: &Scenario) -> impl Iterator<Item = Arrival> {
    let source = |kind| Source::new(scenario, kind).peekable();
    let mut sources: Vec<Peekable<_>> = (0..scenario.arrivals.len()).map(source).collect();
    std::iter::from_fn(move || {
        let due = sources
            .iter_mut()
            .filter_map(|source| Some((source.peek()?.time, source)));
        due.min_by_key(|&(time, _)| time)?.1.next()
    })
}

/// One kind of request.
struct Source<'a> {
    arrivals: &'a Arrivals,
    kind: usize,
    balancers: usize,
    seconds: f64,
    keys: Option<Zipf<f64>>,
    rng: Xoshiro256PlusPlus,
}

impl Source<'_> {
    fn new(scenario: &Scenario, kind: usize) -> Source<'_> {
        let arrivals = &scenario.arrivals[kind];
        Source {
            arrivals,
            kind,
            balancers: scenario.balancers,
            seconds: arrivals.from.as_secs_f64(),
            keys: (arrivals.keys).and_then(|keys| Zipf::new(keys.count.into(), keys.zipf).ok()),
            rng: Xoshiro256PlusPlus::seed_from_u64(scenario.seed ^ (kind as u64) << 48),
        }
    }

    /// Moves to the next arrival of a Poisson process whose rate may step up and down.
    fn advance(&mut self) {
        let arrivals = self.arrivals;
        let gap: f64 = self.rng.sample(Exp1);
        let Some(burst) = arrivals.burst else {
            self.seconds += gap / arrivals.rate;
            return;
        };
        // From time to the number of arrivals expected by then, a step on, and back to time.
        let period = burst.period.as_secs_f64();
        let calm = (burst.period - burst.length).as_secs_f64();
        let in_calm = calm * arrivals.rate;
        let in_period = in_calm + (period - calm) * burst.rate;
        let (periods, phase) = (self.seconds.div_euclid(period), self.seconds % period);
        let count = phase.min(calm) * arrivals.rate + (phase - calm).max(0.0) * burst.rate + gap;
        let (more, rest) = (count.div_euclid(in_period), count % in_period);
        let phase = rest.min(in_calm) / arrivals.rate + (rest - in_calm).max(0.0) / burst.rate;
        self.seconds = self.seconds.max((periods + more) * period + phase);
    }
}

impl Iterator for Source<'_> {
    type Item = Arrival;

    fn next(&mut self) -> Option<Arrival> {
        self.advance();
        let arrivals = self.arrivals;
        let arrival = Arrival {
            time: Time::from_nanos((self.seconds * 1e9) as u64),
            kind: self.kind,
            balancer: self.rng.random_range(0..self.balancers),
            key: match self.keys {
                Some(keys) => self.rng.sample(keys) as u32 - 1,
                None => self.rng.random(),
            },
            priority: match self.rng.random::<f64>() {
                draw if draw < arrivals.critical => Priority::Critical,
                draw if draw < arrivals.critical + arrivals.optional => Priority::Optional,
                _ => Priority::Normal,
            },
        };
        (arrival.time < Time::ZERO.deadline(arrivals.until)).then_some(arrival)
    }
}
