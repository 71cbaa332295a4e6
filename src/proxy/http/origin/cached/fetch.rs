//! Asking a backend for a reply that may be stored, for a client or in the background.

use std::mem;
use std::sync::Arc;
use std::time::SystemTime;

use http::{Method, StatusCode};

use super::CachedBody;
use super::fill::start_fill;
use crate::cache::{Entry, Fetch, Timing};
use crate::failure::Failure;
use crate::message::{Request, Response};
use crate::net::Timer;
use crate::policy::Forward;
use crate::proxy::http::discard;
use crate::proxy::http::exchange::Exchange;
use crate::proxy::http::origin::{Answer, DetachedBody, OriginBody, pool};
use crate::proxy::http::subrequest::Subrequest;
use crate::proxy::overload::{Kind, Usage};
use crate::time::Time;
use crate::wire::ClientCodec;

pub enum Fetched<'a> {
    /// With the head as the backend sent it.
    Stored(Response, CachedBody<'a>),
    /// With the stale reply's head, brought up to date.
    NotModified(Response, CachedBody<'a>),
    NotStored(Answer<'a>),
}

/// The statuses that a stale reply may stand in for (RFC 5861, 4).
pub fn is_error(status: StatusCode) -> bool {
    matches!(status.as_u16(), 500 | 502..=504)
}

pub fn timing(sent: Time, received: Time) -> Timing {
    Timing {
        received,
        wall_clock: SystemTime::now(),
        delay: received.since(sent),
    }
}

/// Those who wait for `fetch` are released when this returns. Till then it goes on for them, even if
/// its own client leaves.
pub async fn run<'a>(
    exchange: &mut Exchange<'a, impl ClientCodec>,
    forward: &Forward,
    fetch: Fetch,
    stale: Option<&Arc<Entry>>,
) -> Result<Fetched<'a>, Failure> {
    let (began, request) = (exchange.now, &*exchange.request);
    let may_change = stale.is_some()
        || request.method != Method::GET
        || request.fields.names().any(is_narrowing);
    let original = may_change.then(|| request.clone());
    exchange.end.followers = fetch.followers();
    // A request that goes separately, with nothing stored, may as well get a 304 of its own.
    if stale.is_some() || (may_change && exchange.end.followers.is_some()) {
        ask_for_whole(exchange.request);
    }
    let validated = stale.filter(|it| it.add_validators(&mut exchange.request.fields));
    let opened = pool::open(exchange, forward).await;
    exchange.end.followers = None;
    if let Some(original) = original {
        *exchange.request = original;
    }
    let mut answer = match opened {
        Ok(answer) => answer,
        Err(failure) => {
            fetch.fail(&failure);
            return Err(failure);
        }
    };
    exchange.now = answer.at;
    let (request, timing) = (&exchange.request.fields, timing(began, answer.at));
    let (status, sticky) = (answer.head.status, answer.body.sticky_token());
    let stored =
        |entry: &Arc<Entry>| CachedBody::new(entry.clone()).map(|it| CachedBody { sticky, ..it });

    if status == StatusCode::NOT_MODIFIED {
        let Some(mut body) = validated.and_then(stored) else {
            return Ok(Fetched::NotStored(answer));
        };
        discard::arrived(&mut detach(&mut answer));
        let head = fetch.refresh((request, &answer.head, timing), &mut body.entry);
        return Ok(Fetched::NotModified(head, body));
    }
    if is_error(status) && stale.is_some_and(|it| fetch.outlasts_error(it, answer.at)) {
        fetch.discard(status);
        return Ok(Fetched::NotStored(answer));
    }
    let is_delimited = matches!(&answer.body, OriginBody::Pool(body) if body.is_delimited());
    let fill = fetch.keep((request, &mut answer.head, timing), is_delimited, stale);
    let Some((body, fill)) = fill.and_then(|fill| Some((stored(fill.entry())?, fill))) else {
        return Ok(Fetched::NotStored(answer));
    };
    start_fill(exchange, fill, detach(&mut answer));
    Ok(Fetched::Stored(answer.head, body))
}

/// Leaves the answer with no body.
pub fn detach(answer: &mut Answer<'_>) -> DetachedBody {
    match mem::replace(&mut answer.body, OriginBody::Fixed(Default::default())) {
        OriginBody::Pool(body) => body.detach(),
        _ => DetachedBody::default(),
    }
}

fn ask_for_whole(request: &mut Request) {
    request.method = Method::GET;
    request.fields.retain(|name| !is_narrowing(name));
}

/// Whether such a field makes the reply of use to this client alone.
fn is_narrowing(name: &[u8]) -> bool {
    const NARROWING: [&[u8]; 4] = [
        b"if-none-match",
        b"if-modified-since",
        b"if-range",
        b"range",
    ];
    NARROWING.iter().any(|it| name.eq_ignore_ascii_case(it))
}

/// Runs `fetch` in a task of its own, with a copy of the request.
pub fn spawn<C>(
    exchange: &Exchange<'_, C>,
    forward: &Forward,
    fetch: Fetch,
    stale: Option<Arc<Entry>>,
) {
    let (conn, snapshot) = (exchange.conn.detached(), exchange.snapshot.clone());
    let (mut subrequest, forward) = (
        Subrequest::new(exchange, exchange.request.clone()),
        *forward,
    );
    let client = exchange.decision.client_ip;
    let task = (conn.frontend).register(Kind::Other, client, Usage::NEW_REQUEST);
    tokio::task::spawn_local(async move {
        task.attach().await;
        let mut timer = Timer::default();
        let mut exchange = subrequest.begin(&conn, &snapshot, (&mut timer, &task));
        let fetched = run(&mut exchange, &forward, fetch, stale.as_ref());
        if let Some(Err(failure)) = conn.frontend.unless_closing(fetched).await {
            exchange.record.route = Some(exchange.decision.route);
            (exchange.record).close(&conn.frontend, &snapshot, None, Some(&failure));
        }
    });
}
