//! The serving code's decision with its reasons, and no change of state.

use std::net::IpAddr;
use std::time::SystemTime;

use super::{ClientInfo, Forward, Mismatch, Policy, Reply, Verdict, extract};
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
    /// Rewrites `request` as [`Policy::decide`] would. Rate limits are not consulted.
    pub fn explain(
        &self,
        request: &mut Request,
        client: &ClientInfo,
        now: SystemTime,
    ) -> Explanation {
        let (mut decision, routed) = self.begin(request, client);
        let (index, client_ip) = (decision.route, decision.client_ip);
        let routes = &self.settings.routes;
        let passed_over = match routed {
            Ok(()) => self.router.mismatches(&routes[..index], request),
            Err(_) => Vec::new(),
        };
        let route = routes.get(index);
        let primary = self.primary(route, request, &mut decision, || now);
        let outcome = match routed.err().or_else(|| self.check_length(route, request)) {
            Some(failure) => Outcome::Refuse(failure),
            None => match self.act(decision, request, client, Time::ZERO, || now, |_, _| 0) {
                (_, Verdict::Forward(forward)) if primary.is_some() => Outcome::AfterWrite(forward),
                (_, Verdict::Forward(forward)) => self.describe(index, forward),
                (decision, Verdict::Reply(mut reply)) => {
                    self.finish(&decision, &mut reply.response, || now);
                    Outcome::Reply(reply)
                }
                (_, Verdict::Refuse(failure, _)) => Outcome::Refuse(failure),
            },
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
        Explanation {
            route: index,
            passed_over: vec![Mismatch::Host; index],
            client_ip,
            outcome: match self.pool(index, |_, _| 0) {
                Ok(pool) => self.describe(index, self.forward(route, pool, Time::ZERO)),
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
