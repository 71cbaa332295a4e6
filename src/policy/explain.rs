//! The serving code's decision with its reasons, and no change of state.

use std::net::IpAddr;
use std::ops::ControlFlow;
use std::time::SystemTime;

use super::{ClientInfo, Forward, Mismatch, Origin, Policy, Reply, StepContext, extract};
use crate::config::{Action, Share};
use crate::failure::Failure;
use crate::message::Request;
use crate::time::Time;

#[derive(Debug)]
pub struct Explanation {
    /// As `Decision::route`.
    pub route: usize,
    /// Why each earlier route does not match, by route index.
    pub passed_over: Vec<Mismatch>,
    pub client_ip: IpAddr,
    pub outcome: Outcome,
}

#[derive(Debug)]
pub enum Outcome {
    /// Its deadline counts from `Time::ZERO`.
    Forward(Forward),
    /// To the pool of `after_write`: this is a write, or a read that closely follows one.
    AfterWrite(Forward),
    /// To one of the shares, in place of the `Forward`'s own pool.
    Split(Forward, Vec<Share>),
    Reply(Reply),
    Refuse(Failure),
}

impl Policy {
    /// Rewrites `request` as serving it would. Rate limits are not consulted.
    pub fn explain(
        &self,
        request: &mut Request,
        client: &ClientInfo,
        now: SystemTime,
    ) -> Explanation {
        let (mut decision, routed) = self.route(request, client);
        let (index, client_ip, mut steps) = (decision.route, decision.client_ip, decision.steps);
        let passed_over = match routed {
            Ok(()) => self
                .router
                .mismatches(&self.settings.routes[..index], request),
            Err(_) => Vec::new(),
        };
        let mut context = StepContext {
            request,
            decision: &mut decision,
            client,
            now: Time::ZERO,
            wall_clock: &|| now,
            is_usable: &|_| true,
            dry_run: true,
        };
        let origin = match routed {
            Err(failure) => Origin::Reply(Reply::failure(failure, false)),
            Ok(()) => match steps.try_for_each(|step| self.run_step(step, &mut context)) {
                ControlFlow::Break(reply) => Origin::Reply(reply),
                ControlFlow::Continue(()) => self.origin(&decision, request, client, Time::ZERO),
            },
        };
        let outcome = match origin {
            Origin::Pool(forward) if decision.follows_write => Outcome::AfterWrite(forward),
            Origin::Pool(forward) => self.describe(index, forward),
            Origin::Reply(Reply {
                failure: Some(failure),
                ..
            }) => Outcome::Refuse(failure),
            Origin::Reply(mut reply) => {
                self.finish(&decision, &mut reply.response, || now);
                Outcome::Reply(reply)
            }
        };
        Explanation {
            route: index,
            passed_over,
            client_ip,
            outcome,
        }
    }

    /// The same for a TCP session or a UDP flow.
    pub fn explain_stream(&self, server_name: Option<&str>, client_ip: IpAddr) -> Explanation {
        let host = server_name.map(|name| extract::fold_host(name.as_bytes()));
        let index = self.router.route_stream(host.as_deref());
        let route = self.settings.routes.get(index);
        let side = self.splits.pool(route, index, &|_| true, true);
        Explanation {
            route: index,
            passed_over: vec![Mismatch::Host; index],
            client_ip,
            outcome: match self.forward(route, side.or(self.fixed_pool(route)), Time::ZERO) {
                Ok(forward) => self.describe(index, forward),
                Err(failure) => Outcome::Refuse(failure),
            },
        }
    }

    fn describe(&self, index: usize, forward: Forward) -> Outcome {
        match self.settings.routes.get(index).map(|route| &route.action) {
            Some(Action::Split(shares)) => Outcome::Split(forward, shares.clone()),
            _ => Outcome::Forward(forward),
        }
    }
}
