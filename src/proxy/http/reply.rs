//! Sending a reply of the proxy's own.

use std::future::poll_fn;
use std::time::SystemTime;

use super::discard;
use crate::failure::{Failure, Reason};
use crate::message::Body;
use crate::net::{Timer, clock};
use crate::policy::Reply;
use crate::proxy::blame;
use crate::proxy::client::ClientConnection;
use crate::proxy::direction::Timeout;
use crate::proxy::record::RequestRecord;
use crate::wire::ClientCodec;

/// With `last`, or if the request's body has not all arrived, an HTTP/1 connection then closes.
pub async fn send(
    conn: &ClientConnection,
    client: &mut impl ClientCodec,
    timer: &mut Timer,
    record: &mut RequestRecord,
    mut reply: Reply,
    last: bool,
) -> Result<(), Failure> {
    // A client that pipelines requests could otherwise keep the worker to itself.
    tokio::task::coop::consume_budget().await;
    let last = last || !discard::arrived(client) || conn.frontend.is_closing();
    record.status = Some(reply.response.status);
    let fields = &mut reply.response.fields;
    if fields.named(b"Date").next().is_none() {
        fields.push(
            b"Date",
            httpdate::fmt_http_date(SystemTime::now()).as_bytes(),
        );
    }
    client.respond(&mut reply.response, last);
    if reply.response.body != Body::None {
        record.bytes_out = reply.body.len() as u64;
        client.write(&reply.body);
    }
    client.finish(None);
    let deadline = clock::now().deadline(conn.frontend.snapshot().plan.settings.timeouts.stall);
    match timer
        .limit(deadline, poll_fn(|cx| client.poll_flush(cx)))
        .await
    {
        Some(flushed) => flushed.map_err(blame::client),
        None => Err(Timeout::ClientTakesNothing.failure()),
    }
}

/// Answers for a request that could not be read, if there is a client to tell.
pub async fn refuse(
    conn: &ClientConnection,
    client: Option<&mut impl ClientCodec>,
    timer: &mut Timer,
    failure: &Failure,
    reply: Reply,
) {
    let mut record = RequestRecord::open(conn.client.peer, clock::now());
    if let Some(client) = client.filter(|_| failure.reason != Reason::ClientGone) {
        // The first failure is the one to log.
        let _ = send(conn, client, timer, &mut record, reply, true).await;
    }
    record.close(
        &conn.frontend,
        &conn.frontend.snapshot(),
        None,
        Some(failure),
    );
}
