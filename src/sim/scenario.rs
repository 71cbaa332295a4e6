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
    /// Each kind of request. Never empty.
    pub arrivals: Vec<Arrivals>,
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

pub struct Arrivals {
    /// With one, its share of replies in time is shown by itself.
    pub name: Option<String>,
    pub from: Duration,
    pub until: Option<Duration>,
    pub patience: Duration,
    pub endpoint: Endpoint,
    /// In place of the backend's.
    pub service: Option<Service>,
    /// A second.
    pub rate: f64,
    pub burst: Option<Burst>,
    pub keys: Option<Keys>,
    /// Shares of all requests.
    pub critical: f64,
    pub optional: f64,
}

/// What every backend does with a kind of request.
#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Normal,
    /// Answers 500 at once.
    Error,
    /// Closes the connection.
    Drop,
    /// Holds it, at no cost, until the client leaves.
    LongPoll,
    /// Answers, and goes on at no cost until the client leaves.
    Stream,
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
    /// The share of requests that it answers with 500 at once.
    pub errors: f64,
    /// The share of requests that take longer, and by how much.
    pub pauses: Option<(f64, Duration)>,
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
    /// It takes requests, and never answers.
    Hang,
    Recover,
    /// It is added to the pool, and was not in it at the start unless it left first.
    Join,
    Leave,
}
