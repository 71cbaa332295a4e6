//! The origin of the proxy's own replies.

use std::cell::RefCell;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;

use super::{Answer, OriginBody};
use crate::failure::{Failure, Reason};
use crate::message::{Body, Fields};
use crate::net::clock;
use crate::policy::Reply;
use crate::proxy::direction::Direction;
use crate::proxy::http::client_end::{ClientEnd, Timeouts};
use crate::proxy::http::discard;
use crate::time::Time;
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
    let now = clock::now();
    add_date(&mut head.fields, now);
    let malformed = (failure.as_ref()).is_some_and(|it| it.reason == Reason::BadRequest);
    Ok(Answer {
        body: OriginBody::Fixed(if head.body == Body::None {
            Bytes::new()
        } else {
            body
        }),
        at: now,
        last: malformed || !discard::arrived(end.client),
        head,
        failure,
    })
}

fn add_date(fields: &mut Fields, now: Time) {
    thread_local! {
        /// With the end of its second.
        static DATE: RefCell<(String, Time)> = const { RefCell::new((String::new(), Time::ZERO)) };
    }
    DATE.with_borrow_mut(|(date, until)| {
        if now >= *until {
            let wall_clock = SystemTime::now();
            let gone = (wall_clock.duration_since(UNIX_EPOCH)).map_or(0, |it| it.subsec_nanos());
            *until = now + Duration::from_nanos((1_000_000_000 - gone).into());
            *date = httpdate::fmt_http_date(wall_clock);
        }
        fields.push_with(b"Date", |text| text.extend_from_slice(date.as_bytes()));
    });
}
