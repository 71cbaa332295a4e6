//! A request that the proxy sends to a pool by itself. It is balanced, queued, retried and counted
//! against its backend like a client's, but has no steps and no filters.

use std::rc::Rc;

use bytes::Bytes;

use super::client_end::ClientEnd;
use super::exchange::Exchange;
use super::filters::BodyFilters;
use super::{origin, relay};
use crate::failure::Failure;
use crate::message::{Request, Response};
use crate::net::{Timer, clock};
use crate::policy::{Decision, Forward, Origin};
use crate::proxy::FrontendSnapshot;
use crate::proxy::client::ClientConnection;
use crate::proxy::record::RequestRecord;
use crate::proxy::tasks::TaskHandle;
use crate::trace::Trace;
use crate::wire::NoClient;

pub struct Subrequest {
    pub request: Request,
    /// It has the request's body.
    pub client: NoClient,
    /// The trace to which its attempts are added.
    pub trace: Option<Rc<Trace>>,
    decision: Decision,
}

impl Subrequest {
    /// One with no body, on the route and for the client of `parent`.
    pub fn new<C>(parent: &Exchange<'_, C>, request: Request) -> Subrequest {
        Subrequest {
            request,
            client: NoClient::default(),
            trace: parent.record.trace.clone(),
            decision: parent.decision.for_subrequest(),
        }
    }

    /// Its exchange, ready for an origin. `timer` and `task` are those of the task that runs it.
    pub fn begin<'a>(
        &'a mut self,
        conn: &'a ClientConnection,
        snapshot: &'a Rc<FrontendSnapshot>,
        (timer, task): (&'a mut Timer, &'a TaskHandle),
    ) -> Exchange<'a, NoClient> {
        let (decision, now) = (self.decision.for_subrequest(), clock::now());
        let mut record = RequestRecord::open(decision.client_ip, now);
        record.trace = self.trace.take();
        Exchange {
            conn,
            snapshot,
            request: &mut self.request,
            end: ClientEnd::new(&mut self.client, timer, task, snapshot, decision.route),
            record,
            decision,
            now,
        }
    }
}

impl Exchange<'_, NoClient> {
    /// Asks a pool, and reads the whole response. `most_kept` gives, for its head, the size of body
    /// that is kept, or `None` to drop the body. A larger one is a failure.
    pub async fn send(
        &mut self,
        forward: Forward,
        most_kept: impl FnOnce(&Response) -> Option<usize>,
    ) -> Result<(Response, Bytes), Failure> {
        let mut answer = origin::open(self, Origin::Pool(forward)).await?;
        let Exchange {
            conn,
            snapshot,
            end,
            record,
            ..
        } = self;
        if let Some(most) = most_kept(&answer.head) {
            end.client.keep_up_to(most);
        }
        let failure = relay::run(conn, end, &mut answer, &mut BodyFilters::new(), record).await;
        record.count_for_pool(snapshot, failure.as_ref());
        match failure {
            Some(failure) => Err(failure),
            None => Ok((answer.head, end.client.take_kept())),
        }
    }
}
