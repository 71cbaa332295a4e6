//! The origin of the proxy's own replies.

use std::time::SystemTime;

use bytes::Bytes;

use super::{Answer, OriginBody};
use crate::failure::{Failure, Reason};
use crate::message::Body;
use crate::net::clock;
use crate::policy::Reply;
use crate::proxy::direction::Direction;
use crate::proxy::http::client_end::{ClientEnd, Timeouts};
use crate::proxy::http::discard;
use crate::wire::ClientCodec;

/// Fails if the reply's failure is that the client has gone.
pub async fn open(
    end: &mut ClientEnd<'_, impl ClientCodec>,
    reply: Reply,
) -> Result<Answer<'static>, Failure> {
    let Reply {
        response: mut head,
        body,
        mut failure,
    } = reply;
    if let Some(gone) = failure.take_if(|it| it.reason == Reason::ClientGone) {
        return Err(gone);
    }
    // A client that pipelines requests could otherwise keep the worker to itself.
    tokio::task::coop::consume_budget().await;
    (end.up, end.timeouts) = (
        Direction::default(),
        Timeouts::stall_only(end.timeouts.stall),
    );
    let date = httpdate::fmt_http_date(SystemTime::now());
    head.fields.push(b"Date", date.as_bytes());
    let malformed = (failure.as_ref()).is_some_and(|it| it.reason == Reason::BadRequest);
    Ok(Answer {
        body: OriginBody::Fixed(if head.body == Body::None {
            Bytes::new()
        } else {
            body
        }),
        at: clock::now(),
        last: malformed || !discard::arrived(end.client),
        head,
        failure,
    })
}
