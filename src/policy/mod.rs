//! What happens to an HTTP message, whatever its version: routes, header rules, the retry
//! decision and the proxy's own replies.
//!
//! [`Policy::decide`] takes a request, and [`Policy::finish`] its response.

mod cookies;
mod decision;
mod explain;
mod extract;
mod forwarded;
mod grpc;
pub mod path;
mod rate_limit;
mod reply;
pub mod retry;
mod rewrite;
mod router;
mod split;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rand::Rng;

pub use decision::{Decision, Forward, Verdict};
pub use explain::{Explanation, Outcome};
pub use extract::balancing_keys;
pub use forwarded::{CLIENT_SUBJECT, ClientInfo};
pub use reply::{Reply, status};
pub use router::Mismatch;

use crate::config::{Action, Frontend, HeaderRules, Key, PoolId, Priority, Route};
use crate::failure::{Failure, Reason};
use crate::message::{Body, Fields, Request, Response};
use crate::time::Time;
use forwarded::Trusted;
use rate_limit::Limiter;
use rewrite::Variables;
use router::Router;
use split::Splits;

/// One frontend's rules, shared by every worker.
pub struct Policy {
    settings: Arc<Frontend>,
    router: Arc<Router>,
    trusted: Trusted,
    limiter: Arc<Limiter>,
    splits: Splits,
    longest_write_window: Duration,
    needs_local_port: bool,
    limits_by_host: bool,
}

impl Policy {
    /// Rate limits, splits and compiled expressions carry over from `previous`.
    pub fn new(settings: Arc<Frontend>, previous: Option<&Policy>) -> Policy {
        let routes = &settings.routes;
        let same_conditions = previous.filter(|previous| {
            let old = previous.settings.routes.iter().map(|old| &old.conditions);
            old.eq(routes.iter().map(|new| &new.conditions))
        });
        let windows = routes.iter().filter_map(|route| route.after_write.as_ref());
        let mut limits = routes.iter().filter_map(|route| route.rate_limit.as_ref());
        Policy {
            router: same_conditions.map_or_else(
                || Arc::new(Router::new(routes, previous.map(|old| &*old.router))),
                |previous| previous.router.clone(),
            ),
            trusted: Trusted::new(&settings.trusted_proxies),
            limiter: previous.map_or_else(Arc::default, |old| old.limiter.clone()),
            splits: Splits::new(
                routes,
                previous.map(|old| (&old.settings.routes[..], &old.splits)),
            ),
            longest_write_window: windows.map(|after| after.window).max().unwrap_or_default(),
            needs_local_port: rewrite::uses_port(&settings),
            limits_by_host: limits.any(|limit| limit.key == Key::Host),
            settings,
        }
    }

    /// Whether anything reads [`ClientInfo::local_port`].
    pub fn needs_local_port(&self) -> bool {
        self.needs_local_port
    }

    /// Whether a TCP session's route or rate limit depends on its TLS server name.
    pub fn needs_server_name(&self) -> bool {
        self.router.reads_host() || self.limits_by_host
    }

    /// Whether `peer` is among the `trusted_proxies`.
    pub fn trusts(&self, peer: IpAddr) -> bool {
        self.trusted.contains(peer.to_canonical())
    }

    /// Routes the request and, if it is to be forwarded, rewrites it for the backend.
    ///
    /// `wall_clock` is read only for `after_write`.
    pub fn decide(
        &self,
        request: &mut Request,
        client: &ClientInfo,
        now: Time,
        wall_clock: impl FnOnce() -> SystemTime,
        rng: &mut impl Rng,
    ) -> (Decision, Verdict) {
        forwarded::ensure_request_id(&mut request.fields, rng);
        let (decision, routed) = self.begin(request, client);
        let route = self.settings.routes.get(decision.route);
        if let Some(failure) = routed.err().or_else(|| self.check_length(route, request)) {
            let reply = Reply::failure(&failure, request.is_grpc());
            return (decision, Verdict::Refuse(failure, reply));
        }
        let key = |key: &_| extract::key(key, request);
        if let Err((failure, wait)) = self.limiter.admit(route, key, decision.client_ip, now) {
            let reply = Reply::failure_for(&failure, request.is_grpc(), wait);
            return (decision, Verdict::Refuse(failure, reply));
        }
        self.act(
            decision,
            request,
            client,
            now,
            wall_clock,
            Splits::take_turn,
        )
    }

    /// Applies the response header rules and `after_write`'s cookie to a final response, a
    /// backend's or the proxy's own. `decision` comes from this same policy.
    pub fn finish(
        &self,
        decision: &Decision,
        response: &mut Response,
        wall_clock: impl FnOnce() -> SystemTime,
    ) {
        let route = self.settings.routes.get(decision.route);
        if let Some(rendered) = &decision.response_fields {
            rewrite::apply(self.response_rules(route), rendered, &mut response.fields);
        }
        // Whatever the status: a write that failed may still have been made.
        if decision.wrote
            && let Some(after) = route.and_then(|route| route.after_write.as_ref())
        {
            cookies::note_write(&mut response.fields, after, wall_clock(), decision.secure);
        }
    }

    /// Drops the request trailers that would not have got through as headers.
    pub fn screen_trailers(&self, route: usize, trailers: &mut Fields) {
        let rules = self.request_rules(self.settings.routes.get(route));
        trailers.retain(|name| !forwarded::is_claim(name));
        rewrite::apply(rules, &Fields::new(), trailers);
    }

    /// Routes a TCP session. The index is as [`Decision::route`].
    pub fn decide_stream(
        &self,
        server_name: Option<&str>,
        client_ip: IpAddr,
        now: Time,
    ) -> (usize, Result<Forward, Failure>) {
        let host = server_name.map(|name| extract::fold_host(name.as_bytes()));
        let index = self.router.route_stream(host.as_deref());
        let route = self.settings.routes.get(index);
        let key = |key: &_| host.clone().filter(|_| *key == Key::Host);
        let forward = (self
            .limiter
            .admit(route, key, client_ip.to_canonical(), now))
        .map_err(|(failure, _)| failure)
        .and_then(|()| self.pool(index, Splits::take_turn))
        .map(|pool| self.forward(route, pool, now));
        (index, forward)
    }

    /// Finds the client and the route, and changes nothing.
    fn begin(&self, request: &mut Request, client: &ClientInfo) -> (Decision, Result<(), Failure>) {
        let mut decision = self.trusted.identify(&request.fields, client);
        let routed = extract::check_host(request)
            .and_then(|()| self.router.route(&self.settings.routes, request));
        decision.route = *routed.as_ref().unwrap_or(&self.settings.routes.len());
        decision.response_fields = rewrite::render(
            self.response_rules(self.settings.routes.get(decision.route)),
            &Variables::new(request, client, &decision),
        );
        (decision, routed.map(drop))
    }

    /// Carries out the route's action. `turn` picks among the shares of a split.
    fn act(
        &self,
        mut decision: Decision,
        request: &mut Request,
        client: &ClientInfo,
        now: Time,
        wall_clock: impl FnOnce() -> SystemTime,
        turn: fn(&Splits, usize) -> u64,
    ) -> (Decision, Verdict) {
        let route = self.settings.routes.get(decision.route);
        let rules = self.request_rules(route);
        let rendered = rewrite::render(rules, &Variables::new(request, client, &decision));
        if let Some(route) = route.filter(|route| route.strip_prefix) {
            decision.original_target = rewrite::strip_prefix(request, &route.conditions.paths);
        }
        let verdict = match route.map(|route| &route.action) {
            Some(Action::Respond { status, body }) => {
                Ok(Verdict::Reply(Reply::text(*status, body.clone())))
            }
            Some(Action::Redirect { to, status }) => Variables::new(request, client, &decision)
                .location(to)
                .map(|location| Verdict::Reply(Reply::redirect(*status, &location))),
            _ if !forwarded::count_hop(request) => Ok(Verdict::Reply(Reply::last_hop(request))),
            _ => (self.primary(route, request, &mut decision, wall_clock))
                .map_or_else(|| self.pool(decision.route, turn), Ok)
                .map(|pool| {
                    let mut forward = self.forward(route, pool, now);
                    forward.read_grpc(request, now);
                    forwarded::announce(&mut request.fields, client, decision.via_proxy);
                    if let Some(rendered) = &rendered {
                        rewrite::apply(rules, rendered, &mut request.fields);
                    }
                    Verdict::Forward(forward)
                }),
        };
        let verdict = verdict.unwrap_or_else(|failure| {
            let reply = Reply::failure(&failure, request.is_grpc());
            Verdict::Refuse(failure, reply)
        });
        (decision, verdict)
    }

    /// The pool of `after_write`, for a write or for a read that closely follows one.
    fn primary(
        &self,
        route: Option<&Route>,
        request: &Request,
        decision: &mut Decision,
        wall_clock: impl FnOnce() -> SystemTime,
    ) -> Option<PoolId> {
        let after = route?.after_write.as_ref()?;
        decision.wrote = !request.method.is_safe();
        let longest = self.longest_write_window;
        (decision.wrote || cookies::wrote_lately(request, after, longest, wall_clock))
            .then_some(after.pool)
    }

    fn pool(&self, index: usize, turn: fn(&Splits, usize) -> u64) -> Result<PoolId, Failure> {
        let pool = match self.settings.routes.get(index).map(|route| &route.action) {
            Some(Action::Pool(pool)) => Some(*pool),
            Some(Action::Split(shares)) => split::pick(shares, turn(&self.splits, index)),
            Some(Action::Redirect { .. } | Action::Respond { .. }) => None,
            None => self.settings.pool,
        };
        pool.ok_or_else(|| Failure::new(Reason::NoRoute, "no route matches"))
    }

    fn forward(&self, route: Option<&Route>, pool: PoolId, now: Time) -> Forward {
        let frontend = &self.settings.timeouts;
        let timeouts = route.map(|route| route.timeouts).unwrap_or_default();
        Forward {
            pool,
            priority: route.map_or(Priority::Normal, |route| route.priority),
            deadline: now.deadline(timeouts.total.unwrap_or(frontend.total)),
            stream_idle: timeouts.stream_idle.unwrap_or(frontend.stream_idle),
            max_body: self.max_body(route),
            grpc: false,
            response: timeouts.response,
        }
    }

    fn max_body(&self, route: Option<&Route>) -> Option<u64> {
        let of_route = route.and_then(|route| route.max_body);
        of_route.unwrap_or(self.settings.max_body)
    }

    fn check_length(&self, route: Option<&Route>, request: &Request) -> Option<Failure> {
        let Body::Sized(length) = request.body else {
            return None;
        };
        let limit = self.max_body(route).filter(|&limit| length > limit)?;
        let cause = format!("the body has {length} bytes, and the limit is {limit}");
        Some(Failure::new(Reason::BodyTooLarge, cause))
    }

    fn request_rules<'a>(&'a self, route: Option<&'a Route>) -> [Option<&'a HeaderRules>; 2] {
        [
            Some(&self.settings.request_headers),
            route.map(|route| &route.request_headers),
        ]
    }

    fn response_rules<'a>(&'a self, route: Option<&'a Route>) -> [Option<&'a HeaderRules>; 2] {
        [
            Some(&self.settings.response_headers),
            route.map(|route| &route.response_headers),
        ]
    }
}
