//! The step that sends a copy of a request to the route's `mirror`.
//!
//! The real request never waits for it. A body is copied as it passes, and the copy is sent, from a
//! task of its own, once that has ended. A copy for which there is no room is dropped.

use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use crate::config::Priority;
use crate::message::{Body, Name};
use crate::net::budget::Charge;
use crate::net::{Timer, clock};
use crate::policy::{Forward, Places};
use crate::proxy::FrontendSnapshot;
use crate::proxy::client::ClientConnection;
use crate::proxy::http::exchange::Exchange;
use crate::proxy::http::subrequest::Subrequest;
use crate::proxy::overload::{Kind, Resource, Usage};
use crate::telemetry::MirrorResult;
use crate::wire::NoClient;

const LARGEST_BODY: usize = 1 << 20;
/// For a copy and its whole reply.
const LONGEST: Duration = Duration::from_secs(60);

pub fn run<C>(exchange: &mut Exchange<'_, C>) {
    let (snapshot, request) = (exchange.snapshot, &*exchange.request);
    let Some((forward, place)) =
        (snapshot.plan.policy).mirror(&exchange.decision, request, exchange.now)
    else {
        return;
    };
    let result = Counted(snapshot.clone(), MirrorResult::Dropped);
    let is_large = matches!(request.body, Body::Sized(length) if length > LARGEST_BODY as u64);
    let Some(place) = place.filter(|_| !is_large && !is_short()) else {
        return;
    };
    let mut subrequest = Subrequest::new(exchange, request.clone());
    // The request's trace may end before the copy does.
    subrequest.trace = None;
    let copy = Box::new(PendingCopy {
        conn: exchange.conn.detached(),
        subrequest,
        forward,
        body: Vec::new(),
        charge: Charge::default(),
        _place: place,
        result,
    });
    match request.body.is_empty() {
        true => copy.spawn(),
        false => exchange.end.upload.tee = Tee(Some(copy)),
    }
}

fn is_short() -> bool {
    Resource::ALL.into_iter().any(Resource::is_short)
}

/// Counts a copy's result when it is dropped.
struct Counted(Rc<FrontendSnapshot>, MirrorResult);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.counters.mirrored(self.1);
    }
}

struct PendingCopy {
    conn: ClientConnection,
    subrequest: Subrequest,
    forward: Forward,
    body: Vec<u8>,
    charge: Charge,
    _place: Box<Places>,
    result: Counted,
}

impl PendingCopy {
    fn spawn(mut self: Box<Self>) {
        let (request, forward) = (&mut self.subrequest.request, &mut self.forward);
        if !request.body.is_empty() {
            request
                .fields
                .remove_all(&[Name::ContentLength, Name::Expect]);
            request
                .fields
                .add(Name::ContentLength, self.body.len().to_string().as_bytes());
            request.body = Body::Sized(self.body.len() as u64);
            self.subrequest.client = NoClient::sending(std::mem::take(&mut self.body).into());
        }
        forward.priority = Priority::Optional;
        forward.deadline = forward.deadline.min(clock::now() + LONGEST);
        tokio::task::spawn_local(self.send());
    }

    async fn send(mut self: Box<Self>) {
        let (conn, snapshot) = (&self.conn, self.result.0.clone());
        // Under no client's address, or it would count against the one whose request it copies.
        let task =
            (conn.frontend).register(Kind::Other, Ipv4Addr::UNSPECIFIED.into(), Usage::REQUEST);
        task.attach().await;
        let mut timer = Timer::default();
        let mut exchange = self.subrequest.begin(conn, &snapshot, (&mut timer, &task));
        let sent = exchange.send(self.forward, |_| None);
        self.result.1 = match conn.frontend.unless_closing(sent).await {
            Some(Ok(_)) => MirrorResult::Answered,
            Some(Err(failure)) => {
                tracing::debug!(reason = %failure.reason, cause = &*failure.cause, "mirror failed");
                MirrorResult::Failed
            }
            None => MirrorResult::Dropped,
        };
    }
}

/// Collects a request's body for its copy, if it has one.
#[derive(Default)]
pub struct Tee(Option<Box<PendingCopy>>);

/// A second attempt's upload makes no second copy.
impl Clone for Tee {
    fn clone(&self) -> Tee {
        Tee(None)
    }
}

impl Tee {
    /// Whether it has to see the rest of the body.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.0.is_some()
    }

    /// `data` begins at `offset` in the body, and may have been shown before.
    #[inline]
    pub fn data(&mut self, offset: u64, data: &[u8]) {
        let Some(copy) = &mut self.0 else {
            return;
        };
        let seen = copy.body.len().saturating_sub(offset as usize);
        let new = data.get(seen..).unwrap_or_default();
        if copy.body.len() + new.len() > LARGEST_BODY || is_short() {
            self.0 = None;
        } else {
            copy.body.extend_from_slice(new);
            copy.charge.set(copy.body.capacity());
        }
    }

    #[inline]
    pub fn end(&mut self) {
        if let Some(copy) = self.0.take() {
            copy.spawn();
        }
    }
}
