//! Sending a reply of the proxy's own.

use std::future::poll_fn;
use std::time::SystemTime;

use super::discard;
use crate::failure::{Failure, Reason};
use crate::message::Body;
use crate::net::{Alarm, clock};
use crate::policy::Reply;
use crate::proxy::account::Account;
use crate::proxy::blame;
use crate::proxy::flow::Timeout;
use crate::proxy::visitor::Visitor;
use crate::wire::Client;

/// With `last`, or if the request's body has not all arrived, an HTTP/1 connection then closes.
pub async fn send(
    visitor: &Visitor,
    client: &mut impl Client,
    alarm: &mut Alarm,
    account: &mut Account,
    mut reply: Reply,
    last: bool,
) -> Result<(), Failure> {
    // A client that pipelines requests could otherwise keep the worker to itself.
    tokio::task::coop::consume_budget().await;
    let last = last || !discard::arrived(client) || visitor.site.is_closing();
    account.status = Some(reply.response.status);
    let fields = &mut reply.response.fields;
    if fields.named(b"Date").next().is_none() {
        fields.push(
            b"Date",
            httpdate::fmt_http_date(SystemTime::now()).as_bytes(),
        );
    }
    client.respond(&mut reply.response, last);
    if reply.response.body != Body::None {
        account.bytes_out = reply.body.len() as u64;
        client.write(&reply.body);
    }
    client.finish(None);
    let deadline = clock::now().deadline(visitor.site.view().plan.settings.timeouts.stall);
    match alarm
        .limit(deadline, poll_fn(|cx| client.poll_flush(cx)))
        .await
    {
        Some(flushed) => flushed.map_err(blame::client),
        None => Err(Timeout::ClientTakesNothing.failure()),
    }
}

/// Answers for a request that could not be read, if there is a client to tell.
pub async fn refuse(
    visitor: &Visitor,
    client: Option<&mut impl Client>,
    alarm: &mut Alarm,
    failure: &Failure,
    reply: Reply,
) {
    let mut account = Account::open(visitor.client.peer, clock::now());
    if let Some(client) = client.filter(|_| failure.reason != Reason::ClientGone) {
        // The first failure is the one to log.
        let _ = send(visitor, client, alarm, &mut account, reply, true).await;
    }
    account.close(&visitor.site, &visitor.site.view(), None, Some(failure));
}
