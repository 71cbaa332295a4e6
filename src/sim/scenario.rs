//! A scenario as validated, typed data.

use std::sync::Arc;
use std::time::Duration;

use rand::{Rng, RngExt};
use rand_distr::{Exp1, StandardNormal};

use crate::config;

pub struct Scenario {
    pub title: String,
    pub seed: u64,
    /// Requests that arrive before it has passed are not counted.
    pub warm_up: Duration,
    pub duration: Duration,
    pub balancers: usize,
    /// How often each balancer learns the others' load. `None` is never, as in the real proxy.
    pub load_reports: Option<Duration>,
    pub arrivals: Arrivals,
    pub patience: Duration,
    /// In the order of every variant's `backends`.
    pub models: Vec<Model>,
    pub events: Vec<Event>,
    pub variants: Vec<Variant>,
}

/// One row of the results.
pub struct Variant {
    pub name: String,
    pub pool: Arc<config::Pool>,
    /// Whether keys go by `hash % backends`, the baseline that a ring improves on.
    pub modulo: bool,
}

#[derive(Default)]
pub struct Arrivals {
    /// A second.
    pub rate: f64,
    pub burst: Option<Burst>,
    pub keys: Option<Keys>,
    /// Shares of all requests.
    pub critical: f64,
    pub optional: f64,
}

/// Each period ends with `length` at another rate.
#[derive(Clone, Copy)]
pub struct Burst {
    pub rate: f64,
    pub period: Duration,
    pub length: Duration,
}

/// The n-th most popular key has odds in proportion to `1 / n^zipf`.
#[derive(Clone, Copy)]
pub struct Keys {
    pub count: u32,
    pub zipf: f64,
}

/// How a backend behaves.
#[derive(Clone, Copy)]
pub struct Model {
    /// How many it serves at once. The rest wait inside it, in order.
    pub concurrency: Option<usize>,
    pub service: Service,
}

/// A service time, by its mean.
#[derive(Clone, Copy)]
pub enum Service {
    Constant(Duration),
    Exponential(Duration),
    /// Log-normal: one in a hundred takes ten times the mean.
    HeavyTailed(Duration),
}

impl Service {
    pub fn sample(self, rng: &mut impl Rng) -> Duration {
        const SIGMA: f64 = 1.5;
        let (mean, factor) = match self {
            Service::Constant(time) => return time,
            Service::Exponential(mean) => (mean, rng.sample(Exp1)),
            Service::HeavyTailed(mean) => {
                let normal: f64 = rng.sample(StandardNormal);
                (mean, (SIGMA * normal - SIGMA * SIGMA / 2.0).exp())
            }
        };
        Duration::from_nanos((mean.as_nanos() as f64 * factor) as u64)
    }
}

pub struct Event {
    pub at: Duration,
    pub backends: Vec<usize>,
    pub action: Option<Action>,
    pub service: Option<Service>,
    pub concurrency: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    /// Its connections break, and new ones are refused.
    Die,
    /// It answers 503 at once.
    Fail,
    Recover,
    /// It is added to the pool, and was not in it at the start unless it left first.
    Join,
    Leave,
}
