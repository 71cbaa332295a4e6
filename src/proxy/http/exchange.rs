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
use crate::net::{Alarm, clock};
use crate::policy::{Decision, Forward, Reply, Verdict};
use crate::proxy::View;
use crate::proxy::account::{Account, Asked};
use crate::proxy::dispatch::Dispatch;
use crate::proxy::flow::State;
use crate::proxy::tunnel::Tunnel;
use crate::proxy::visitor::Visitor;
use crate::wire::{Backend, Client};

pub async fn exchange(
    visitor: &Visitor,
    view: &View,
    client: &mut impl Client,
    alarm: &mut Alarm,
    request: &mut Request,
) {
    let (now, policy) = (clock::now(), &view.plan.policy);
    let (decision, verdict) = policy.decide(
        request,
        &visitor.client,
        now,
        SystemTime::now,
        &mut *visitor.site.rng(),
    );
    let mut account = Account::open(decision.client_ip, now);
    account.route = Some(decision.route);

    let (reply, mut failure) = match verdict {
        Verdict::Reply(reply) => (Some(reply), None),
        Verdict::Refuse(failure, reply) => (Some(reply), Some(failure)),
        Verdict::Forward(forward) => {
            let exchange = Exchange {
                visitor,
                view,
                decision: &decision,
                forward: &forward,
            };
            match exchange.forward(client, alarm, request, &mut account).await {
                Ok(()) => (None, None),
                Err(failure)
                    if account.status.is_some() || failure.reason == Reason::ClientGone =>
                {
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
        let sent = Box::pin(reply::send(
            visitor,
            client,
            alarm,
            &mut account,
            reply,
            last,
        ))
        .await;
        failure = failure.or(sent.err());
    }
    let asked = Asked {
        request,
        target: decision.target(request),
    };
    visitor
        .active_at
        .set(account.close(&visitor.site, view, Some(asked), failure.as_ref()));
}

#[derive(Clone, Copy)]
struct Exchange<'a> {
    visitor: &'a Visitor,
    view: &'a View,
    decision: &'a Decision,
    forward: &'a Forward,
}

impl Exchange<'_> {
    /// Gets a response from the pool and relays it. `account.status` is set once one has begun.
    async fn forward(
        self,
        client: &mut impl Client,
        alarm: &mut Alarm,
        request: &mut Request,
        account: &mut Account,
    ) -> Result<(), Failure> {
        let dispatch = Dispatch::new(self.visitor, self.view, self.forward, account);
        self.fit_to_pool(request, dispatch.upstream.plan.settings.protocol);
        let mut end = ClientEnd {
            upload: Upload::new(
                &self.view.plan.policy,
                self.decision.route,
                self.forward.max_body,
            ),
            expects: Continue::asked_by(request),
            client,
            alarm,
        };
        let mut attempts = Attempts::new(dispatch, &self.view.plan.settings, request);
        let answer = attempts.run(&mut end, request).await;
        attempts.dispatch.account.bytes_in = end.upload.taken;
        let (mut lease, mut transfer, response) = answer?;

        let (status, body) = (response.status, response.body);
        attempts.dispatch.account.status = Some(status);
        let whole_upload = self.respond(&mut end, &transfer, &lease, response);
        let limits = &attempts.limits;
        let result =
            poll_fn(|cx| transfer.poll_body(cx, &mut end, limits, &lease, whole_upload)).await;
        let account = &mut *attempts.dispatch.account;
        (account.bytes_in, account.bytes_out) = (end.upload.taken, transfer.down.moved());

        let failure = match result {
            Ok(()) if status == StatusCode::SWITCHING_PROTOCOLS => {
                return Box::pin(self.tunnel(&mut end, &mut transfer.backend, &lease, account))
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
            && let Some(addresses) = self.visitor.addresses()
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
        end: &mut ClientEnd<'_, impl Client>,
        transfer: &Transfer,
        lease: &Lease,
        mut response: Response,
    ) -> bool {
        self.view
            .plan
            .policy
            .finish(self.decision, &mut response, SystemTime::now);
        let sticky = &self.view.upstream(self.forward.pool).plan.settings.sticky;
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
        end.upload.let_go();
        end.client.respond(
            &mut response,
            !upload_ends || self.visitor.site.is_closing(),
        );
        whole_upload
    }

    async fn tunnel(
        self,
        end: &mut ClientEnd<'_, impl Client>,
        backend: &mut Backend,
        lease: &Lease,
        account: &mut Account,
    ) -> Result<(), Failure> {
        let (Some(client), Some(backend)) = (end.client.tunnel(), backend.tunnel()) else {
            return Ok(());
        };
        let stall = self.view.plan.settings.timeouts.stall;
        let mut tunnel = Tunnel::new(clock::now(), stall, self.forward.stream_idle);
        let result = poll_fn(|cx| tunnel.poll(cx, (client, backend), end.alarm, lease)).await;
        tunnel.settle(account, lease);
        result
    }
}

/// Sends what there is of a failed response, if that needs no wait. A gRPC call gets its status.
fn break_off(client: &mut impl Client, failure: &Failure, with_grpc_status: bool) {
    if with_grpc_status {
        let mut trailers = Reply::failure(failure, true).response.fields;
        trailers.remove(Name::ContentType);
        client.finish(Some(&trailers));
    }
    let _ = client.poll_flush(&mut Context::from_waker(Waker::noop()));
}
