//! Attempts at a request, until a backend's response is one to relay.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use http::StatusCode;

use super::transfer::{ClientEnd, Limits, Transfer};
use crate::balance::{self, Lease};
use crate::config::{BackendProtocol, Frontend};
use crate::failure::{Failure, Reason, Side};
use crate::message::{Name, Request, Response};
use crate::net::clock;
use crate::policy::{self, retry};
use crate::proxy::blame;
use crate::proxy::direction::State;
use crate::proxy::dispatch::{Dispatch, Keys};
use crate::time::Time;
use crate::upstream::Key;
use crate::wire::http2::SharedConnection;
use crate::wire::{BackendCodec, ClientCodec, End, TransportError, http1};

/// How often one attempt sends again after losing a race with its connection's end.
const MOST_RESENDS: u32 = 3;

pub struct Attempts<'a> {
    pub dispatch: Dispatch<'a>,
    pub limits: Limits,
    max_head: usize,
    /// Whether the backend's connection may serve another request afterwards.
    keep_alive: bool,
    /// A backend may have seen the request, in any attempt.
    sent: bool,
    /// An interim response has been relayed, so the reply has begun.
    committed: bool,
}

impl<'a> Attempts<'a> {
    pub fn new(dispatch: Dispatch<'a>, frontend: &Frontend, request: &Request) -> Attempts<'a> {
        let (forward, pool) = (dispatch.forward, &dispatch.upstream.plan.settings);
        Attempts {
            limits: Limits {
                deadline: forward.deadline,
                stall: frontend.timeouts.stall,
                response: forward.response_timeout(pool),
                stream_idle: forward.stream_idle,
                grpc: forward.grpc,
            },
            max_head: frontend.max_header_size,
            keep_alive: pool.timeouts.idle != Some(Duration::ZERO)
                && !authenticates_connection(request),
            sent: false,
            committed: false,
            dispatch,
        }
    }

    pub async fn run(
        &mut self,
        end: &mut ClientEnd<'_, impl ClientCodec>,
        request: &mut Request,
    ) -> Result<(Lease, Transfer, Response), Failure> {
        let pool = &self.dispatch.upstream.plan.settings;
        let failure = loop {
            let mut lease = {
                let (hash, sticky) = policy::balancing_keys(pool, request);
                let keys = Keys {
                    hash: hash.as_deref(),
                    sticky: sticky.as_deref(),
                };
                match self.dispatch.lease(end, keys).await {
                    Ok(lease) => lease,
                    Err(failure) => break failure,
                }
            };
            match self.attempt(end, request, &lease).await {
                Ok((mut transfer, response)) => {
                    let (latency, now) = self.dispatch.answered();
                    lease.replied(response.status, latency, now);
                    transfer.begin_response(now);
                    self.sent = true;
                    if !(retry::after_status(&pool.retry, request, response.status)
                        && self.retry(end, &lease, true))
                    {
                        return Ok((lease, transfer, response));
                    }
                }
                Err(failure) => {
                    self.dispatch.report(&mut lease, &failure);
                    if !(retry::after_failure(&pool.retry, request, &failure)
                        && self.retry(end, &lease, failure.sent))
                    {
                        break failure;
                    }
                }
            }
        };
        Err(Failure {
            sent: self.sent,
            ..failure
        })
    }

    fn retry(
        &mut self,
        end: &mut ClientEnd<'_, impl ClientCodec>,
        lease: &Lease,
        sent: bool,
    ) -> bool {
        !self.committed && end.upload.is_held() && self.dispatch.retry(lease, sent)
    }

    /// Asks the lease's backend, up to its final response's head.
    async fn attempt(
        &mut self,
        end: &mut ClientEnd<'_, impl ClientCodec>,
        request: &mut Request,
        lease: &Lease,
    ) -> Result<(Transfer, Response), Failure> {
        let (upstream, key) = (self.dispatch.upstream, self.key(lease));
        let pool = &upstream.plan.settings;
        let (mut now, mut resends) = (self.dispatch.began, 0);
        loop {
            if poll_fn(|cx| Poll::Ready(end.client.poll_gone(cx)))
                .await
                .is_ready()
            {
                return Err(blame::hung_up());
            }
            // If one idle HTTP/1 connection had been closed, the others beside it may have been too.
            let may_reuse =
                self.keep_alive && (resends == 0 || pool.protocol == BackendProtocol::Http2);
            let kept = may_reuse
                .then(|| upstream.connections.take(&key, pool.timeouts.idle, now))
                .flatten();
            let reused = kept.is_some();
            let mut transfer = match kept {
                Some(backend) => Transfer::new(backend, now),
                None => {
                    let connecting = self.dispatch.connect(
                        end,
                        lease.backend(),
                        self.open(lease.backend(), key),
                    );
                    let backend = Box::pin(connecting).await?;
                    now = clock::now();
                    Transfer::new(backend, now)
                }
            };
            end.upload.rewind();
            self.dispatch.forward.update_grpc_timeout(request, now);
            let head = match transfer.send(request, self.keep_alive, self.max_head) {
                Ok(()) => poll_fn(|cx| transfer.poll_head(cx, end, &self.limits, lease)).await,
                Err(failure) => Err(failure),
            };
            self.committed |= transfer.interim > 0;
            if !request.body.is_empty() {
                let awaits_client = head.is_err() && transfer.up.got_stuck_at(End::Source);
                self.dispatch.uploaded = if awaits_client {
                    Time::NEVER
                } else {
                    transfer.up.last_progress
                };
            }
            let failure = match head {
                Ok(response)
                    if response.status != StatusCode::SWITCHING_PROTOCOLS || request.upgrade =>
                {
                    return Ok((transfer, response));
                }
                Ok(_) => blame::backend(TransportError::Malformed("a 101 that was not asked for")),
                Err(failure) => failure,
            };
            let (failure, raced) = self.judge(&transfer, failure, reused);
            let safe = !failure.sent || retry::is_idempotent(&pool.retry, request);
            if !(raced && safe && resends < MOST_RESENDS && !self.committed && end.upload.is_held())
            {
                return Err(failure);
            }
            self.dispatch.count_retry();
            (now, resends) = (clock::now(), resends + 1);
        }
    }

    /// Completes a failure, and tells whether it was only a race with the connection's end.
    fn judge(&mut self, transfer: &Transfer, failure: Failure, reused: bool) -> (Failure, bool) {
        let sent = transfer.backend.has_sent() && !transfer.refused;
        self.sent |= sent;
        // One silent stream may mean a dead path, which TCP would take minutes to notice.
        if let (Reason::ResponseTimeout, BackendCodec::Http2(stream)) =
            (failure.reason, &transfer.backend)
        {
            stream.connection().retire();
        }
        let closed = (failure.reason, failure.side) == (Reason::BackendClosed, Side::Backend);
        let raced = transfer.refused
            || (closed && reused && transfer.interim == 0 && transfer.backend.closed_unanswered());
        let mut failure = Failure { sent, ..failure };
        if transfer.up.state == State::Done {
            failure = (self.dispatch).blame_for_deadline(failure, transfer.up.last_progress);
        }
        (if raced { failure.blameless() } else { failure }, raced)
    }

    async fn open(&self, backend: &balance::Backend, key: Key) -> Result<BackendCodec, Failure> {
        let upstream = self.dispatch.upstream;
        let (pool, connect_options) = (&upstream.plan.settings, self.dispatch.connect_options());
        if connect_options.protocol == BackendProtocol::Http1 {
            return Ok(BackendCodec::Http1(Box::new(http1::Connection::new(
                self.dispatch.dial(backend, &connect_options).await?,
            ))));
        }
        let dialling = if self.keep_alive {
            upstream.connections.dialling(key)
        } else {
            Default::default()
        };
        let _turn = dialling.lock().await;
        if self.keep_alive
            && let Some(shared) = upstream
                .connections
                .take(&key, pool.timeouts.idle, clock::now())
        {
            return Ok(shared);
        }
        let stream = self.dispatch.dial(backend, &connect_options).await?;
        if stream
            .tls()
            .is_some_and(|tls| tls.alpn_protocol() != Some(b"h2"))
        {
            let cause = format!("{}: the backend did not agree to HTTP/2", backend.address());
            return Err(Failure::new(Reason::BackendTls, cause));
        }
        let connection = SharedConnection::start(stream, self.max_head)
            .await
            .map_err(blame::backend)?;
        if self.keep_alive {
            upstream
                .connections
                .share(key, connection.clone(), clock::now());
        }
        Ok(BackendCodec::Http2(connection.stream()))
    }

    /// Keeps the connection of an exchange that has ended, if it can serve another.
    pub fn finish(&self, lease: &Lease, transfer: Transfer) {
        self.dispatch.upstream.connections.give_back(
            self.key(lease),
            transfer.backend,
            transfer.down.last_progress,
        );
    }

    fn key(&self, lease: &Lease) -> Key {
        let announced = self
            .dispatch
            .announced
            .map(|addresses| (addresses.source, addresses.destination));
        Key {
            backend: lease.backend().id(),
            announced,
        }
    }
}

/// NTLM and Negotiate log a whole connection in, which another client must then never get.
fn authenticates_connection(request: &Request) -> bool {
    request.fields.all(Name::Authorization).any(|credentials| {
        let scheme = credentials
            .split(|&byte| byte == b' ')
            .next()
            .unwrap_or_default();
        scheme.eq_ignore_ascii_case(b"NTLM") || scheme.eq_ignore_ascii_case(b"Negotiate")
    })
}
