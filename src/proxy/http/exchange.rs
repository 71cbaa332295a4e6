//! One request and its response, whatever the version at either end.

use std::future::poll_fn;
use std::io::Write;
use std::task::{Context, Waker};
use std::time::SystemTime;

use http::{Method, StatusCode, Version};

use super::attempt::Attempts;
use super::reply;
use super::transfer::{ClientEnd, Continue, Transfer};
use super::upload::Upload;
use crate::balance::Lease;
use crate::config::{BackendProtocol, Sticky, StickyBy};
use crate::failure::{Failure, Reason};
use crate::message::{Body, Name, Request, Response};
use crate::net::{Timer, clock};
use crate::policy::{Decision, Forward, Reply, Verdict};
use crate::proxy::FrontendSnapshot;
use crate::proxy::client::ClientConnection;
use crate::proxy::direction::State;
use crate::proxy::dispatch::Dispatch;
use crate::proxy::record::{LoggedRequest, RequestRecord};
use crate::proxy::tunnel::Tunnel;
use crate::wire::{BackendCodec, ClientCodec};

pub async fn exchange(
    conn: &ClientConnection,
    snapshot: &FrontendSnapshot,
    client: &mut impl ClientCodec,
    timer: &mut Timer,
    request: &mut Request,
) {
    let (now, policy) = (clock::now(), &snapshot.plan.policy);
    let (decision, verdict) = policy.decide(
        request,
        &conn.client,
        now,
        SystemTime::now,
        &mut *conn.frontend.rng(),
    );
    let mut record = RequestRecord::open(decision.client_ip, now);
    record.route = Some(decision.route);

    let (reply, mut failure) = match verdict {
        Verdict::Reply(reply) => (Some(reply), None),
        Verdict::Refuse(failure, reply) => (Some(reply), Some(failure)),
        Verdict::Forward(forward) => {
            let exchange = Exchange {
                conn,
                snapshot,
                decision: &decision,
                forward: &forward,
            };
            match exchange.forward(client, timer, request, &mut record).await {
                Ok(()) => (None, None),
                Err(failure) if record.status.is_some() || failure.reason == Reason::ClientGone => {
                    client.abort();
                    (None, Some(failure))
                }
                Err(failure) => (Some(Reply::failure(&failure, forward.grpc)), Some(failure)),
            }
        }
    };
    if let Some(mut reply) = reply {
        policy.finish(&decision, &mut reply.response, SystemTime::now);
        if request.method == Method::HEAD {
            reply.response.body = Body::None;
        }
        let last = (failure.as_ref()).is_some_and(|failure| failure.reason == Reason::BadRequest);
        let sent = Box::pin(reply::send(conn, client, timer, &mut record, reply, last)).await;
        failure = failure.or(sent.err());
    }
    let logged = LoggedRequest {
        request,
        target: decision.target(request),
    };
    conn.active_at
        .set(record.close(&conn.frontend, snapshot, Some(logged), failure.as_ref()));
}

#[derive(Clone, Copy)]
struct Exchange<'a> {
    conn: &'a ClientConnection,
    snapshot: &'a FrontendSnapshot,
    decision: &'a Decision,
    forward: &'a Forward,
}

impl Exchange<'_> {
    /// Gets a response from the pool and relays it. `account.status` is set once one has begun.
    async fn forward(
        self,
        client: &mut impl ClientCodec,
        timer: &mut Timer,
        request: &mut Request,
        record: &mut RequestRecord,
    ) -> Result<(), Failure> {
        let dispatch = Dispatch::new(self.conn, self.snapshot, self.forward, record);
        self.fit_to_pool(request, dispatch.upstream.plan.settings.protocol);
        let mut end = ClientEnd {
            upload: Upload::new(
                &self.snapshot.plan.policy,
                self.decision.route,
                self.forward.max_body,
            ),
            expects: Continue::asked_by(request),
            client,
            timer,
        };
        let mut attempts = Attempts::new(dispatch, &self.snapshot.plan.settings, request);
        let answer = attempts.run(&mut end, request).await;
        attempts.dispatch.record.bytes_in = end.upload.taken;
        let (mut lease, mut transfer, response) = answer?;

        let (status, body) = (response.status, response.body);
        attempts.dispatch.record.status = Some(status);
        let whole_upload = self.respond(&mut end, &transfer, &lease, response);
        let limits = &attempts.limits;
        let result =
            poll_fn(|cx| transfer.poll_body(cx, &mut end, limits, &lease, whole_upload)).await;
        let record = &mut *attempts.dispatch.record;
        (record.bytes_in, record.bytes_out) = (end.upload.taken, transfer.down.moved());

        let failure = match result {
            Ok(()) if status == StatusCode::SWITCHING_PROTOCOLS => {
                return Box::pin(self.tunnel(&mut end, &mut transfer.backend, &lease, record))
                    .await;
            }
            Ok(()) => {
                attempts.finish(&lease, transfer);
                return Ok(());
            }
            Err(failure) => failure.after_sending(),
        };
        attempts.dispatch.report(&mut lease, &failure);
        let takes_status =
            self.forward.grpc && request.version == Version::HTTP_2 && body == Body::Streamed;
        break_off(end.client, &failure, takes_status);
        Err(failure)
    }

    fn fit_to_pool(self, request: &mut Request, protocol: BackendProtocol) {
        // HTTP/1.0 may name no host, and the backend is sent HTTP/1.1, which must.
        if request.fields.get(Name::Host).is_none()
            && let Some(addresses) = self.conn.addresses()
        {
            request.fields.add_with(Name::Host, |host| {
                drop(write!(host, "{}", addresses.destination))
            });
        }
        if protocol == BackendProtocol::Http2 {
            request.upgrade = false;
        }
    }

    /// Queues the response's head. Tells whether the rest of the request's body is still wanted.
    fn respond(
        self,
        end: &mut ClientEnd<'_, impl ClientCodec>,
        transfer: &Transfer,
        lease: &Lease,
        mut response: Response,
    ) -> bool {
        self.snapshot
            .plan
            .policy
            .finish(self.decision, &mut response, SystemTime::now);
        let sticky = &self
            .snapshot
            .upstream(self.forward.pool)
            .plan
            .settings
            .sticky;
        // A cookie with a lifetime is sent each time, since that runs from its last use.
        if let (
            Some(token),
            Some(Sticky {
                by: StickyBy::Cookie { name, .. },
                ttl,
                ..
            }),
        ) = (lease.cookie(), sticky)
            && (lease.cookie_is_new() || ttl.is_some())
        {
            self.decision
                .set_sticky_cookie(&mut response, name, &token.to_hex(), *ttl);
        }
        // A backend may accept a request before it has read all of it. A gRPC status ends the call.
        let whole_upload = response.status.as_u16() < 300
            && end.expects != Continue::Awaited
            && !self.forward.grpc;
        let upload_ends = transfer.up.state == State::Done
            || (whole_upload && transfer.up.state == State::Running);
        end.upload.stop_holding();
        end.client.respond(
            &mut response,
            !upload_ends || self.conn.frontend.is_closing(),
        );
        whole_upload
    }

    async fn tunnel(
        self,
        end: &mut ClientEnd<'_, impl ClientCodec>,
        backend: &mut BackendCodec,
        lease: &Lease,
        record: &mut RequestRecord,
    ) -> Result<(), Failure> {
        let (Some(client), Some(backend)) = (end.client.tunnel(), backend.tunnel()) else {
            return Ok(());
        };
        let stall = self.snapshot.plan.settings.timeouts.stall;
        let mut tunnel = Tunnel::new(clock::now(), stall, self.forward.stream_idle);
        let result = poll_fn(|cx| tunnel.poll(cx, (client, backend), end.timer, lease)).await;
        tunnel.add_to_record(record, lease);
        result
    }
}

/// Sends what there is of a failed response, if that needs no wait. A gRPC call gets its status.
fn break_off(client: &mut impl ClientCodec, failure: &Failure, with_grpc_status: bool) {
    if with_grpc_status {
        let mut trailers = Reply::failure(failure, true).response.fields;
        trailers.remove(Name::ContentType);
        client.finish(Some(&trailers));
    }
    let _ = client.poll_flush(&mut Context::from_waker(Waker::noop()));
}
