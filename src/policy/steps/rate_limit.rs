//! The step that limits rates, by the generic cell rate algorithm: a key's whole state is the time at which its
//! burst will have been earned back.
//!
//! A frontend's routes share one bounded table. A key that is absent has its whole burst, so
//! forgetting one errs on the client's side.

use std::hash::BuildHasher;
use std::net::IpAddr;
use std::ops::ControlFlow;
use std::sync::OnceLock;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use foldhash::{fast, quality};
use parking_lot::Mutex;
use schnellru::{ByLength, LruMap};

use super::StepContext;
use crate::config::{Key, RateLimit, Route};
use crate::failure::{Failure, Reason};
use crate::policy::extract::{self, KeyValues};
use crate::policy::{Reply, subscriber};
use crate::time::Time;

const SHARDS: usize = 64;
const KEYS_IN_SHARD: u32 = 14_000;
/// Each value takes a place in the table, and no honest request has more.
const MOST_VALUES: usize = 8;

type Shard = CachePadded<Mutex<LruMap<u64, Time, ByLength, fast::FixedState>>>;

#[derive(Default)]
pub struct Limiter {
    hasher: quality::RandomState,
    shards: OnceLock<Box<[Shard; SHARDS]>>,
}

impl Limiter {
    pub fn run(&self, route: Option<&Route>, context: &StepContext) -> ControlFlow<Reply> {
        let (request, client_ip) = (&*context.request, context.decision.client_ip);
        let values = |key: &_| extract::key_values(key, request);
        let route = route.filter(|_| !context.dry_run);
        match self.admit(route, values, client_ip, context.now) {
            Ok(()) => ControlFlow::Continue(()),
            Err((failure, wait)) => {
                ControlFlow::Break(Reply::failure_for(failure, request.is_grpc(), wait))
            }
        }
    }

    /// Counts work against its route's limit, or says how long it should have waited.
    ///
    /// Work that gives its key several values counts against each, as a backend may read any one.
    pub fn admit<'k>(
        &self,
        route: Option<&Route>,
        values_of: impl FnOnce(&Key) -> KeyValues<'k>,
        client_ip: IpAddr,
        now: Time,
    ) -> Result<(), (Failure, Duration)> {
        let Some((name, limit)) = route.and_then(|r| Some((&r.name, r.rate_limit.as_ref()?)))
        else {
            return Ok(());
        };
        let values = values_of(&limit.key);
        if values.len() > MOST_VALUES {
            let cause = "the rate limit's key has more than 8 different values";
            return Err((Failure::new(Reason::BadRequest, cause), Duration::ZERO));
        }
        // The limit is part of the key, so a changed limit inherits no debt.
        let key = |who: Result<&[u8], u64>| {
            (self.hasher).hash_one((name, limit.interval, limit.burst, who))
        };
        let keys = || values.iter().map(|value| key(Ok(value)));
        let spend = |key| self.wait_for(key, limit, now, true);
        let wait = match values.len() {
            0 => spend(key(Err(subscriber(client_ip)))),
            1 => keys().find_map(spend),
            // Looked at first, so that a refused request spends none of them.
            _ => (keys().find_map(|key| self.wait_for(key, limit, now, false)))
                .or_else(|| keys().find_map(spend)),
        };
        let refused = |wait| Err((Failure::new(Reason::RateLimited, "too many requests"), wait));
        wait.map_or(Ok(()), refused)
    }

    /// How long until `key` may send again. If it may now, `spend` counts a request.
    fn wait_for(&self, key: u64, limit: &RateLimit, now: Time, spend: bool) -> Option<Duration> {
        let shards = self.shards.get_or_init(empty_shards);
        let mut shard = shards[key as usize % SHARDS].lock();
        if shard.peek_oldest().is_some_and(|(_, full)| *full <= now) {
            shard.pop_oldest();
        }
        let full_at = match spend {
            true => shard.get_or_insert(key, || now)?,
            false => shard.get(&key)?,
        };
        let tolerance = limit.interval.saturating_mul(limit.burst.saturating_sub(1));
        let wait = full_at.since(now).saturating_sub(tolerance);
        if wait.is_zero() && spend {
            *full_at = now.max(*full_at) + limit.interval;
        }
        (!wait.is_zero()).then_some(wait)
    }
}

fn empty_shards() -> Box<[Shard; SHARDS]> {
    let table = || LruMap::with_hasher(ByLength::new(KEYS_IN_SHARD), Default::default());
    Box::new(std::array::from_fn(|_| Mutex::new(table()).into()))
}
