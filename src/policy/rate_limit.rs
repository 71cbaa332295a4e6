//! Rate limits, by the generic cell rate algorithm: a key's whole state is the time at which its
//! burst will have been earned back.
//!
//! A frontend's routes share one bounded table. A key that is absent has its whole burst, so
//! forgetting one errs on the client's side.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::OnceLock;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use foldhash::{fast, quality};
use parking_lot::Mutex;
use schnellru::{ByLength, LruMap};

use crate::config::{Key, Route};
use crate::failure::{Failure, Reason};
use crate::time::Time;

const SHARDS: usize = 64;
const KEYS_IN_SHARD: u32 = 14_000;

type Shard = CachePadded<Mutex<LruMap<u64, Time, ByLength, fast::FixedState>>>;

#[derive(Default)]
pub(super) struct Limiter {
    hasher: quality::RandomState,
    shards: OnceLock<Box<[Shard; SHARDS]>>,
}

impl Limiter {
    /// Counts a request against its route's limit, or says how long it should have waited.
    pub fn admit<'k>(
        &self,
        route: Option<&Route>,
        value_of: impl FnOnce(&Key) -> Option<Cow<'k, [u8]>>,
        client_ip: IpAddr,
        now: Time,
    ) -> Result<(), (Failure, Duration)> {
        let Some((name, limit)) = route.and_then(|r| Some((&r.name, r.rate_limit.as_ref()?)))
        else {
            return Ok(());
        };
        let value = value_of(&limit.key);
        let who = value.as_deref().ok_or_else(|| subscriber(client_ip));
        // The limit is part of the key, so a changed limit inherits no debt.
        let key = (self.hasher).hash_one((name, limit.interval, limit.burst, who));

        let shards = self.shards.get_or_init(empty_shards);
        let mut shard = shards[key as usize % SHARDS].lock();
        if shard.peek_oldest().is_some_and(|(_, full)| *full <= now) {
            shard.pop_oldest();
        }
        let Some(full_at) = shard.get_or_insert(key, || now) else {
            return Ok(());
        };
        let tolerance = limit.interval.saturating_mul(limit.burst.saturating_sub(1));
        let wait = full_at.since(now).saturating_sub(tolerance);
        if wait.is_zero() {
            *full_at = now.max(*full_at) + limit.interval;
            return Ok(());
        }
        Err((Failure::new(Reason::RateLimited, "too many requests"), wait))
    }
}

fn empty_shards() -> Box<[Shard; SHARDS]> {
    let table = || LruMap::with_hasher(ByLength::new(KEYS_IN_SHARD), Default::default());
    Box::new(std::array::from_fn(|_| Mutex::new(table()).into()))
}

/// An IPv6 client has a whole /64 to pick addresses from.
fn subscriber(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
        IpAddr::V6(ip) => ip.to_bits() >> 64 << 64,
    }
}
