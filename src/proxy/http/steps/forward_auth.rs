//! The step that asks another server whether a request may pass. Only a 2xx lets it.

use std::future::poll_fn;
use std::ops::ControlFlow;

use bytes::Bytes;

use crate::config::ForwardAuth;
use crate::failure::{Failure, Reason};
use crate::message::Response;
use crate::net::clock;
use crate::policy::Reply;
use crate::proxy::blame;
use crate::proxy::http::exchange::Exchange;
use crate::proxy::http::subrequest::Subrequest;
use crate::wire::ClientCodec;

/// Of a reply that goes to the client, such as a login page.
const LARGEST_REPLY: usize = 1 << 20;

pub async fn run(exchange: &mut Exchange<'_, impl ClientCodec>) -> ControlFlow<Reply> {
    let plan = &exchange.snapshot.plan;
    let route = plan.settings.routes.get(exchange.decision.route);
    for auth in plan.settings.forward_auths(route) {
        let answer = ask(exchange, auth).await;
        exchange.now = clock::now();
        let answer = match answer {
            Ok(answer) => answer,
            Err(failure) => return exchange.refuse(failure),
        };
        let (client, decision) = (&exchange.conn.client, &mut exchange.decision);
        (plan.policy).after_auth(auth, answer, exchange.request, client, decision)?;
    }
    ControlFlow::Continue(())
}

async fn ask(
    exchange: &mut Exchange<'_, impl ClientCodec>,
    auth: &ForwardAuth,
) -> Result<(Response, Bytes), Failure> {
    let (conn, snapshot) = (exchange.conn, exchange.snapshot);
    let (policy, opened) = (&snapshot.plan.policy, exchange.record.opened);
    let (request, mut forward) =
        policy.auth_request(auth, &exchange.decision, exchange.request, opened)?;
    // For the whole question, with its queue and retries.
    let timeout = snapshot.pool(auth.pool).plan.settings.timeouts.response;
    forward.deadline = forward.deadline.min(exchange.now.deadline(timeout));
    let (mut question, end) = (Subrequest::new(exchange, request), &mut exchange.end);
    let mut question = question.begin(conn, snapshot, (end.timer, end.task));
    let most_kept = |head: &Response| (!head.status.is_success()).then_some(LARGEST_REPLY);
    let answer = tokio::select! {
        biased;
        gone = poll_fn(|cx| end.client.poll_gone(cx)) => return Err(blame::client(gone)),
        answer = question.send(forward, most_kept) => answer,
    };
    drop(question);
    answer.map_err(|failure| {
        exchange.record.pool = Some(auth.pool);
        let cause = match failure.reason {
            Reason::BodyTooLarge => "its reply is larger than 1 MiB".into(),
            _ => failure.to_string(),
        };
        Failure::new(Reason::AuthUnavailable, cause)
    })
}
