//! The origin that is the cache, in front of a pool. It comes after every step, so no reply is
//! looked up for a request that a guard refuses.

mod fetch;
pub mod fill;
mod miss;
mod status;

use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Method, StatusCode};

use super::{Answer, OriginBody};
use crate::balance::Token;
use crate::cache::{Bypass, Entry, FrontendCache, Lookup, Reader, Reuse, set_length};
use crate::failure::Failure;
use crate::message::{Body, Name, Request, Response};
use crate::policy::Forward;
use crate::policy::conditional::{self, Selection};
use crate::proxy::WorkerPool;
use crate::proxy::http::exchange::Exchange;
use crate::wire::{ClientCodec, Piece, Source, TransportError};
use status::CacheStatus;

/// A client's way through a stored body.
pub struct CachedBody<'a> {
    pub entry: Arc<Entry>,
    pub reader: Reader,
    /// The sticky cookie of the client whose request fetched it.
    pub sticky: Option<(&'a WorkerPool, Token)>,
}

#[inline]
pub async fn open<'a>(
    exchange: &mut Exchange<'a, impl ClientCodec>,
    forward: &Forward,
    cache: &'a FrontendCache,
) -> Result<Answer<'a>, Failure> {
    // A client that pipelines requests could otherwise keep the worker to itself.
    tokio::task::coop::consume_budget().await;
    let pool = &exchange.snapshot.pool(forward.pool).plan.settings;
    exchange.end.limit(exchange.request, forward, pool);
    let mut lookup = lookup(exchange, forward, cache);
    if let Ok(lookup) = &mut lookup
        && let Some(answer) = hit(exchange, lookup, cache)
    {
        return Ok(answer);
    }
    Box::pin(miss::open(exchange, forward, cache, lookup)).await
}

/// The answer if a fresh reply is stored, with no wait and no allocation.
fn hit<'a, C>(
    exchange: &Exchange<'a, C>,
    lookup: &mut Lookup,
    cache: &FrontendCache,
) -> Option<Answer<'a>> {
    let entry = cache.store.find(lookup, &exchange.request.fields)?;
    (lookup.reuse(&entry, exchange.now)).filter(|reuse| *reuse == Reuse::Fresh)?;
    from_store(exchange, lookup, entry, CacheStatus::Hit)
}

#[inline]
fn lookup<'a, C>(
    exchange: &Exchange<'a, C>,
    forward: &Forward,
    cache: &'a FrontendCache,
) -> Result<Lookup<'a>, Bypass> {
    let (conn, pool) = (exchange.conn, exchange.snapshot.pool(forward.pool));
    let is_known =
        conn.client.certificate.is_some() || conn.logged_in_to(&pool.connections).is_some();
    let request = (&*exchange.request, &exchange.decision);
    let opened = exchange.record.opened;
    Lookup::new(cache, request, &pool.plan.settings.name, is_known, opened)
}

/// `None` if the entry's body can no longer be read from its start.
#[inline]
fn from_store<'a, C>(
    exchange: &Exchange<'a, C>,
    lookup: &Lookup,
    entry: Arc<Entry>,
    status: CacheStatus,
) -> Option<Answer<'a>> {
    let body = CachedBody::new(entry)?;
    let head = body.entry.head(exchange.now);
    Some(answer(exchange, lookup, head, body, status))
}

/// `head` is that of all of `body`, of which the request may want less.
#[inline]
fn answer<'a, C>(
    exchange: &Exchange<'a, C>,
    lookup: &Lookup,
    mut head: Response,
    mut body: CachedBody<'a>,
    status: CacheStatus,
) -> Answer<'a> {
    if lookup.is_conditional && head.status == StatusCode::OK {
        select(exchange.request, lookup, &mut head, &mut body.reader);
    }
    if exchange.request.method == Method::HEAD || head.body == Body::None {
        head.body = Body::None;
        body.reader.select(0..0);
    }
    let ttl = body.entry.ttl(lookup.settings, exchange.now);
    status.report(exchange.snapshot, &mut head, Some(ttl));
    Answer {
        head,
        body: OriginBody::Cached(body),
        at: exchange.now,
        last: false,
        failure: None,
    }
}

/// Applies the request's conditions and range (RFC 9111, 4.3.2).
fn select(request: &Request, lookup: &Lookup, head: &mut Response, reader: &mut Reader) {
    let first = |name: &[u8]| head.fields.named(name).next();
    // `If-Range` needs an exact time, which `Date` is not.
    let modified = first(b"last-modified").or(first(b"date").filter(|_| !lookup.has_range));
    let (etag, modified) = (
        first(b"etag").unwrap_or_default(),
        modified.and_then(conditional::date),
    );
    // With no length yet, a range is ignored.
    let length = reader.length().unwrap_or(0);
    let (status, part, range) = match conditional::select(request, etag, modified, length) {
        Selection::Whole | Selection::PreconditionFailed => return,
        Selection::NotModified => {
            (head.fields).remove_all(&[Name::ContentLength, Name::ContentType]);
            (head.fields).retain(|name| !name.eq_ignore_ascii_case(b"content-encoding"));
            *head = Response::new(StatusCode::NOT_MODIFIED, std::mem::take(&mut head.fields));
            return;
        }
        Selection::Part(part) => {
            let range = format!("{}-{}", part.start, part.end - 1);
            (StatusCode::PARTIAL_CONTENT, part, range)
        }
        Selection::Unsatisfiable => {
            // The stored fields would let a cache nearer the client keep this as the content.
            head.fields
                .retain(|name| name.eq_ignore_ascii_case(b"date"));
            (StatusCode::RANGE_NOT_SATISFIABLE, 0..0, "*".into())
        }
    };
    *head = Response::new(status, std::mem::take(&mut head.fields));
    (head.fields).push(
        b"Content-Range",
        format!("bytes {range}/{length}").as_bytes(),
    );
    set_length(head, Some(part.end - part.start));
    reader.select(part);
}

impl CachedBody<'_> {
    #[inline]
    fn new(entry: Arc<Entry>) -> Option<Self> {
        Some(CachedBody {
            reader: entry.reader()?,
            entry,
            sticky: None,
        })
    }
}

impl Source for CachedBody<'_> {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        self.reader.poll_piece(cx)
    }

    fn consume(&mut self, count: usize) {
        self.reader.consume(count);
    }

    fn limit_reads(&mut self, bytes: usize) {
        self.reader.limit_reads(bytes);
    }
}
