//! The requests of a scenario, without end. They depend on its seed alone, so every variant meets the same ones.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::{Exp1, Zipf};

use super::scenario::Scenario;
use crate::config::Priority;
use crate::time::Time;

#[derive(Clone, Copy)]
pub struct Arrival {
    pub time: Time,
    pub balancer: usize,
    /// Stands for the client's address and for every key. From 0, the most popular first.
    pub key: u32,
    pub priority: Priority,
}

pub struct Traffic<'a> {
    scenario: &'a Scenario,
    seconds: f64,
    keys: Option<Zipf<f64>>,
    rng: Xoshiro256PlusPlus,
}

impl Traffic<'_> {
    pub fn new(scenario: &Scenario) -> Traffic<'_> {
        let keys = scenario.arrivals.keys;
        Traffic {
            scenario,
            seconds: 0.0,
            keys: keys.and_then(|keys| Zipf::new(keys.count.into(), keys.zipf).ok()),
            rng: Xoshiro256PlusPlus::seed_from_u64(scenario.seed),
        }
    }

    /// Moves to the next arrival of a Poisson process whose rate may step up and down.
    fn advance(&mut self) {
        let arrivals = &self.scenario.arrivals;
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

impl Iterator for Traffic<'_> {
    type Item = Arrival;

    fn next(&mut self) -> Option<Arrival> {
        self.advance();
        let Scenario { arrivals, .. } = self.scenario;
        let arrival = Arrival {
            time: Time::from_nanos((self.seconds * 1e9) as u64),
            balancer: self.rng.random_range(0..self.scenario.balancers),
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
        Some(arrival)
    }
}
