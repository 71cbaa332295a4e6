//! One request and its response, whatever the version at either end, in five stages.

use std::ops::ControlFlow;
use std::rc::Rc;

use http::StatusCode;

use super::client_end::ClientEnd;
use super::filters::{self, BodyFilters};
use super::{origin, relay, steps};
use crate::acme::challenges;
use crate::failure::Failure;
use crate::message::{Body, Request};
use crate::net::{Timer, clock};
use crate::policy::{self, Decision, Origin, Reply};
use crate::proxy::FrontendSnapshot;
use crate::proxy::client::ClientConnection;
use crate::proxy::record::{LoggedRequest, RequestRecord};
use crate::proxy::tasks::TaskHandle;
use crate::time::Time;
use crate::wire::ClientCodec;

/// What the stages work on.
pub struct Exchange<'a, C> {
    pub conn: &'a ClientConnection,
    pub snapshot: &'a Rc<FrontendSnapshot>,
    pub request: &'a mut Request,
    pub decision: Decision,
    pub end: ClientEnd<'a, C>,
    pub record: RequestRecord,
    /// The time, as of the last stage that had to wait.
    pub now: Time,
}

pub async fn exchange(
    conn: &ClientConnection,
    snapshot: &Rc<FrontendSnapshot>,
    client: &mut impl ClientCodec,
    (timer, task): (&mut Timer, &TaskHandle),
    request: &mut Request,
) {
    let (now, policy) = (clock::now(), &snapshot.plan.policy);

    // Route: clean the head, and match it.
    policy::ensure_request_id(&mut request.fields, &mut *conn.frontend.rng());
    let (decision, routed) = policy.route(request, &conn.client);
    let mut exchange = Exchange {
        conn,
        snapshot,
        end: ClientEnd::new(client, timer, task, snapshot, decision.route),
        record: RequestRecord::open(decision.client_ip, now),
        request,
        decision,
        now,
    };
    exchange.end.note_expectation(exchange.request);
    exchange.sample();

    // Steps: each may wait, and goes on or answers.
    let flow = match routed {
        // An ACME authority must get its answer, whatever the routes and guards are.
        _ if let Some(proof) = challenges::http_answer(exchange.request.target()) => {
            ControlFlow::Break(Reply::text(StatusCode::OK, proof))
        }
        Ok(()) => steps::run(&mut exchange).await,
        Err(failure) => exchange.refuse(failure),
    };

    // Origin: a head, and the source of a body.
    let route = snapshot.plan.settings.routes.get(exchange.decision.route);
    let (origin, file) = match (flow, route.and_then(|it| Some((it, it.files.as_ref()?)))) {
        (ControlFlow::Break(reply), _) => (Origin::Reply(reply), None),
        (_, Some((route, files))) => origin::files::choose(&mut exchange, route, files).await,
        (_, None) => (exchange.origin(), None),
    };
    let failure = match origin::open(&mut exchange, origin).await {
        Ok(mut answer) => {
            if let Some(file) = file {
                answer.body = origin::OriginBody::File(file);
            }

            // Filters: change the head, and wrap the source.
            let mut filters = filters::apply(&exchange, &mut answer);

            // Relay: move both to the client, under the timeouts.
            relay::run(
                conn,
                &mut exchange.end,
                &mut answer,
                &mut filters,
                &mut exchange.record,
            )
            .await
        }
        Err(client_gone) => {
            exchange.end.client.abort();
            Some(client_gone)
        }
    };
    exchange.close(failure);
}

/// Answers for a request that could not be read, and so has no route, no steps and no filters.
pub async fn refuse_unread(
    conn: &ClientConnection,
    client: &mut impl ClientCodec,
    (timer, task): (&mut Timer, &TaskHandle),
    mut reply: Reply,
) {
    let snapshot = &*conn.frontend.snapshot();
    let no_route = snapshot.plan.settings.routes.len();
    let is_head = reply.response.body == Body::None;
    snapshot.plan.policy.apply_error_page(no_route, &mut reply);
    if is_head {
        reply.response.body = Body::None;
    }
    let mut end = ClientEnd::new(client, timer, task, snapshot, no_route);
    let mut record = RequestRecord::open(conn.client.peer, clock::now());
    let failure = match origin::fixed::open(&mut end, reply).await {
        Ok(mut answer) => {
            answer.last = true;
            relay::run(
                conn,
                &mut end,
                &mut answer,
                &mut BodyFilters::new(),
                &mut record,
            )
            .await
        }
        Err(client_gone) => Some(client_gone),
    };
    record.close(&conn.frontend, snapshot, None, failure.as_ref());
}

impl<C> Exchange<'_, C> {
    /// How a step answers with a failure.
    pub fn refuse(&self, failure: Failure) -> ControlFlow<Reply> {
        ControlFlow::Break(Reply::failure(failure, self.request.is_grpc()))
    }

    /// Who would answer the request as it now stands.
    pub fn origin(&self) -> Origin {
        let (policy, client) = (&self.snapshot.plan.policy, &self.conn.client);
        policy.origin(&self.decision, self.request, client, self.record.opened)
    }

    /// Begins a trace, if the request is one that gets one.
    #[inline]
    fn sample(&mut self) {
        if let Some(sampler) = self.snapshot.plan.sampler {
            let (fields, rng) = (&mut self.request.fields, &mut *self.conn.frontend.rng());
            self.record.trace = sampler.sample(fields, self.decision.via_proxy, rng);
        }
    }

    /// Counts the exchange and logs it.
    fn close(&mut self, failure: Option<Failure>) {
        self.record.route = Some(self.decision.route);
        self.record
            .certificate
            .clone_from(&self.conn.client.certificate);
        self.record.bytes_in += self.end.upload.taken();
        let request = Some(LoggedRequest {
            request: self.request,
            target: self.decision.target(self.request),
            is_secure: self.decision.secure,
        });
        let (frontend, failure) = (&self.conn.frontend, failure.as_ref());
        let now = self.record.close(frontend, self.snapshot, request, failure);
        self.conn.active_at.set(now);
    }
}
