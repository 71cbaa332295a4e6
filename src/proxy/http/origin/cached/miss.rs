//! A request for which no fresh reply is stored. It takes a stale one, waits for another request's
//! fetch, or makes its own.

use std::sync::Arc;

use http::{Method, StatusCode};

use super::fetch::{self, Fetched, is_error, timing};
use super::status::{CacheStatus, Why};
use super::{answer, from_store};
use crate::cache::{Bypass, Entry, FrontendCache, Lookup, Outcome, Reuse, Turn, Url};
use crate::failure::{Failure, Side};
use crate::net::clock;
use crate::policy::{Forward, Reply};
use crate::proxy::http::discard;
use crate::proxy::http::exchange::Exchange;
use crate::proxy::http::origin::{Answer, fixed, pool};
use crate::proxy::overload::Usage;
use crate::proxy::wait::Waiter;
use crate::telemetry::CacheResult;
use crate::time::Time;
use crate::wire::ClientCodec;

/// A request may have to wait for the URL's `Vary`, for its own variant, and for a reply that is not
/// private to another kind of client. After this many lookups it goes by itself.
const MOST_LOOKUPS: usize = 6;

struct Miss<'m, 'a, C> {
    exchange: &'m mut Exchange<'a, C>,
    forward: &'m Forward,
    cache: &'a FrontendCache,
    lookup: Lookup<'a>,
    /// What is stored for it, and can be revalidated or stand in for an error.
    stale: Option<Arc<Entry>>,
    why: Why,
}

pub async fn open<'a>(
    exchange: &mut Exchange<'a, impl ClientCodec>,
    forward: &Forward,
    cache: &'a FrontendCache,
    lookup: Result<Lookup<'a>, Bypass>,
) -> Result<Answer<'a>, Failure> {
    let lookup = match lookup {
        Ok(lookup) => lookup,
        Err(why) => return bypass(exchange, forward, cache, why).await,
    };
    let mut miss = Miss {
        exchange,
        forward,
        cache,
        lookup,
        stale: None,
        why: "uri-miss",
    };
    miss.run().await.or_else(|failure| miss.failed(failure))
}

async fn bypass<'a>(
    exchange: &mut Exchange<'a, impl ClientCodec>,
    forward: &Forward,
    cache: &FrontendCache,
    why: Bypass,
) -> Result<Answer<'a>, Failure> {
    let opened = pool::open(exchange, forward).await;
    let counters = &exchange.snapshot.counters;
    let is_on = why != Bypass::Off;
    let mut answer = opened.inspect_err(|_| {
        is_on.then(|| counters.cache(CacheResult::Bypass));
    })?;
    // RFC 9111, 4.4.
    if !exchange.request.method.is_safe() && answer.head.status.as_u16() < 400 {
        let (url, fields) = (
            Url::of(exchange.request, &exchange.decision),
            &answer.head.fields,
        );
        cache.store.invalidate(url);
        let named = [&b"location"[..], b"content-location"].map(|it| fields.named(it).next());
        for target in named.into_iter().filter_map(|it| url.resolve(it?)) {
            let target = &target[..];
            cache.store.invalidate(Url { target, ..url });
        }
    }
    if is_on {
        let why = if why == Bypass::Method {
            "method"
        } else {
            "bypass"
        };
        CacheStatus::Bypassed(why).report(exchange.snapshot, &mut answer.head, None);
    }
    Ok(answer)
}

impl<'a, C: ClientCodec> Miss<'_, 'a, C> {
    async fn run(&mut self) -> Result<Answer<'a>, Failure> {
        let (store, mut waited, mut has_seen_failure) = (&self.cache.store, false, false);
        for _ in 0..MOST_LOOKUPS {
            let found = store.find(&mut self.lookup, &self.exchange.request.fields);
            if let Some(answer) = self.reuse(found.as_ref(), waited) {
                return Ok(answer);
            }
            if self.lookup.directives.only_if_cached {
                return self.refuse_to_forward().await;
            }
            // A range may be a small part of something large, unless the whole has been stored before.
            let may_fetch = self.exchange.request.method == Method::GET
                && (!self.lookup.has_range || self.stale.is_some())
                && !self.lookup.directives.no_store;
            let mut fetched =
                match store.turn(&self.lookup, found.as_ref(), may_fetch, self.exchange.now) {
                    Turn::Fetch(fetch) => {
                        let stale = self.stale.as_ref();
                        let fetched =
                            fetch::run(self.exchange, self.forward, *fetch, stale).await?;
                        return Ok(self.answer_with(fetched));
                    }
                    Turn::Follow(fetched) => fetched,
                    Turn::LookAgain => continue,
                    Turn::Pass => break,
                };
            self.exchange.end.task.hold(Usage::REQUEST);
            let wait = self.exchange.end.wait(Time::NEVER, fetched.changed()).await;
            (self.exchange.now, waited) = (clock::now(), true);
            let outcome = wait.map(|_| fetched.borrow().clone())?;
            match outcome {
                Outcome::LookAgain => {}
                Outcome::Error(status) => match self.stand_in(Some(status)) {
                    Some(answer) => return Ok(answer),
                    None => break,
                },
                // One other request gets a try, unless a stale reply will do.
                Outcome::FailedAlone(_) if !has_seen_failure && self.substitute().is_none() => {
                    has_seen_failure = true;
                }
                Outcome::Failed(failure) | Outcome::FailedAlone(failure) => return Err(failure),
            }
        }
        self.pass().await
    }

    /// The answer if `found` can be used as it is. If not, notes why, and what it is still good for.
    fn reuse(&mut self, found: Option<&Arc<Entry>>, waited: bool) -> Option<Answer<'a>> {
        let reuse = found.and_then(|it| self.lookup.reuse(it, self.exchange.now));
        self.stale = found.filter(|it| reuse.is_some() && it.is_whole()).cloned();
        let status = match reuse {
            Some(Reuse::Fresh | Reuse::WhileRevalidating) if waited => {
                CacheStatus::Collapsed(self.why)
            }
            Some(Reuse::Fresh) => CacheStatus::Hit,
            Some(Reuse::WhileRevalidating) => {
                if self.stale.is_some() {
                    self.fetch_in_background(found);
                }
                CacheStatus::StaleHit
            }
            _ => {
                self.why = match (reuse, found) {
                    (Some(Reuse::Stale), _) => "stale",
                    (_, Some(_)) => "request",
                    _ if self.lookup.varies() => "vary-miss",
                    _ => "uri-miss",
                };
                return None;
            }
        };
        from_store(self.exchange, &self.lookup, found?.clone(), status)
    }

    fn fetch_in_background(&self, found: Option<&Arc<Entry>>) {
        if !self.lookup.directives.no_store
            && let Turn::Fetch(fetch) =
                (self.cache.store).turn(&self.lookup, found, true, self.exchange.now)
            && fetch.followers().is_some()
        {
            fetch::spawn(self.exchange, self.forward, *fetch, self.stale.clone());
        }
    }

    /// Sends the request as it is, and stores nothing.
    async fn pass(&mut self) -> Result<Answer<'a>, Failure> {
        let began = self.exchange.now;
        let answer = pool::open(self.exchange, self.forward).await?;
        self.exchange.now = answer.at;
        if self.lookup.has_range
            && (self.cache.store).could_keep_whole(
                &self.lookup,
                &answer.head,
                timing(began, answer.at),
            )
        {
            self.fetch_in_background(None);
        }
        Ok(self.answer_with(Fetched::NotStored(answer)))
    }

    fn answer_with(&mut self, fetched: Fetched<'a>) -> Answer<'a> {
        let (status, head, body) = match fetched {
            Fetched::Stored(head, body) => (CacheStatus::Stored(self.why, head.status), head, body),
            Fetched::NotModified(head, body) => (CacheStatus::Revalidated(self.why), head, body),
            Fetched::NotStored(mut answer) => {
                let status = Some(answer.head.status).filter(|it| is_error(*it));
                if let Some(stale) = status.and_then(|_| self.stand_in(status)) {
                    // So that its connection can be kept.
                    discard::arrived(&mut fetch::detach(&mut answer));
                    return stale;
                }
                CacheStatus::NotStored(self.why).report(
                    self.exchange.snapshot,
                    &mut answer.head,
                    None,
                );
                return answer;
            }
        };
        answer(self.exchange, &self.lookup, head, body, status)
    }

    /// The failure is logged and counted even if a stale reply stands in for it.
    fn failed(&mut self, failure: Failure) -> Result<Answer<'a>, Failure> {
        (self.exchange.now, self.exchange.record.pool) = (clock::now(), Some(self.forward.pool));
        let stale = (failure.side != Side::Client).then(|| self.stand_in(None));
        let Some(answer) = stale.flatten() else {
            self.exchange.snapshot.counters.cache(CacheResult::Miss);
            return Err(failure);
        };
        Ok(Answer {
            failure: Some(failure),
            ..answer
        })
    }

    /// What may stand in for an error. Not `stale`, which may have been purged or replaced meanwhile.
    fn substitute(&mut self) -> Option<Arc<Entry>> {
        let (now, fields) = (self.exchange.now, &self.exchange.request.fields);
        let entry = self.cache.store.find(&mut self.lookup, fields)?;
        self.lookup.reuse(&entry, now)?;
        entry
            .covers_error(self.lookup.settings, now)
            .then_some(entry)
    }

    fn stand_in(&mut self, error: Option<StatusCode>) -> Option<Answer<'a>> {
        let entry = self.substitute()?;
        // The stale reply gets the time that the backend has used up.
        self.exchange.end.timeouts.deadline = Time::NEVER;
        self.exchange.end.up.abandon();
        let status = CacheStatus::StaleForError(self.why, error);
        from_store(self.exchange, &self.lookup, entry, status)
    }

    /// RFC 9111, 5.2.1.7.
    async fn refuse_to_forward(&mut self) -> Result<Answer<'a>, Failure> {
        self.exchange.snapshot.counters.cache(CacheResult::Miss);
        let reply = Reply::text(StatusCode::GATEWAY_TIMEOUT, Default::default());
        fixed::open(&mut self.exchange.end, reply).await
    }
}
