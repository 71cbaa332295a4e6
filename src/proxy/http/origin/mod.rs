//! The third stage: where a response comes from. Each origin gives a head and the source of a body.

mod attempt;
pub mod cached;
mod detached;
pub mod files;
pub mod fixed;
mod hedge;
mod pool;

use std::fs::File;
use std::ops::Range;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Method;

use super::client_end::ClientEnd;
use super::exchange::Exchange;
use crate::balance::Token;
use crate::disk::FileReader;
use crate::failure::Failure;
use crate::message::{Body, Response};
use crate::net::Socket;
use crate::policy::{Origin, Reply};
use crate::proxy::WorkerPool;
use crate::proxy::record::RequestRecord;
use crate::time::Time;
use crate::wire::{ClientCodec, Piece, Source, TransportError};
use cached::CachedBody;
pub use detached::DetachedBody;
pub use pool::PoolBody;

/// A response that has yet to be filtered and relayed.
pub struct Answer<'a> {
    pub head: Response,
    pub body: OriginBody<'a>,
    /// When the head was had.
    pub at: Time,
    /// No request may follow on an HTTP/1 connection, as this one has not been read to its end.
    pub last: bool,
    /// What a reply of the proxy's own reports.
    pub failure: Option<Failure>,
}

/// The source of a response's body.
pub enum OriginBody<'a> {
    Fixed(Bytes),
    File(Box<FileReader>),
    Pool(PoolBody<'a>),
    Cached(CachedBody<'a>),
}

/// A pool that fails is answered for with a fixed reply. So this fails only if the client has gone.
pub async fn open<'a>(
    exchange: &mut Exchange<'a, impl ClientCodec>,
    origin: Origin,
) -> Result<Answer<'a>, Failure> {
    let mut reply = match origin {
        Origin::Reply(reply) => reply,
        Origin::Pool(forward) => {
            let cache = exchange.snapshot.plan.cache.as_ref();
            let opened = match cache.filter(|_| exchange.decision.meets_cache) {
                Some(cache) => cached::open(exchange, &forward, cache).await,
                None => pool::open(exchange, &forward).await,
            };
            match opened {
                Ok(answer) => return Ok(answer),
                Err(failure) => Reply::failure(failure, forward.grpc),
            }
        }
    };
    (exchange.snapshot.plan.policy).apply_error_page(exchange.decision.route, &mut reply);
    if exchange.request.method == Method::HEAD {
        reply.response.body = Body::None;
    }
    fixed::open(&mut exchange.end, reply).await
}

impl<'a> OriginBody<'a> {
    /// The sticky cookie that the client is due, and the pool that issues it.
    #[inline]
    pub fn sticky_token(&self) -> Option<(&'a WorkerPool, Token)> {
        match self {
            OriginBody::Pool(body) => {
                let (pool, lease) = body.lease()?;
                let (token, sticky) = (lease.cookie()?, pool.plan.settings.sticky.as_ref()?);
                // A cookie with a lifetime is sent each time, since that runs from its last use.
                (lease.cookie_is_new() || sticky.ttl.is_some()).then_some((pool, token))
            }
            OriginBody::Cached(body) => body.sticky,
            _ => None,
        }
    }

    /// Does what the origin has to beside giving its body, such as to take the rest of the request's.
    /// Ready once nothing of that is left. `now` is when a byte of the response last moved.
    pub fn poll_upkeep(
        &mut self,
        cx: &mut Context<'_>,
        end: &mut ClientEnd<'_, impl ClientCodec>,
        now: Time,
        relayed: bool,
    ) -> Poll<Result<(), Failure>> {
        match self {
            OriginBody::Fixed(_) | OriginBody::File(_) | OriginBody::Cached(_) => {
                Poll::Ready(Ok(()))
            }
            OriginBody::Pool(body) => body.poll_upkeep(cx, end, now, relayed),
        }
    }

    /// Takes the failure of the relay, which is the origin's own if it came from this source.
    pub fn failed(&mut self, record: &mut RequestRecord, failure: Failure) -> Failure {
        match self {
            OriginBody::Fixed(_) | OriginBody::File(_) | OriginBody::Cached(_) => failure,
            OriginBody::Pool(body) => body.failed(record, failure),
        }
    }
}

macro_rules! each_origin {
    ($origin:expr, $body:ident => $call:expr) => {
        match $origin {
            OriginBody::Fixed($body) => $call,
            OriginBody::File($body) => $call,
            OriginBody::Pool($body) => $call,
            OriginBody::Cached($body) => $call,
        }
    };
}

impl Source for OriginBody<'_> {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        each_origin!(self, body => body.poll_piece(cx))
    }

    fn consume(&mut self, count: usize) {
        each_origin!(self, body => body.consume(count))
    }

    fn limit_reads(&mut self, bytes: usize) {
        each_origin!(self, body => body.limit_reads(bytes))
    }

    fn raw(&mut self) -> Option<(&mut Socket, u64)> {
        each_origin!(self, body => body.raw())
    }

    fn file(&self) -> Option<(&File, Range<u64>)> {
        each_origin!(self, body => body.file())
    }
}
