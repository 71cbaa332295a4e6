//! What a policy makes of a request.

use std::net::IpAddr;
use std::time::Duration;

use super::{Reply, cookies, grpc};
use crate::config::{Pool, PoolId, Priority};
use crate::failure::Failure;
use crate::message::{Fields, Request, Response, Span};
use crate::time::Time;

/// What holds for a request whatever the verdict. It is kept until the response.
#[derive(Debug)]
pub struct Decision {
    /// An index into `Frontend::route_names`: one past the last route if none matched.
    pub route: usize,
    /// The peer, or whoever a trusted peer speaks for.
    pub client_ip: IpAddr,
    /// The client's own connection has TLS, here or at a trusted proxy.
    pub secure: bool,
    pub(super) via_proxy: bool,
    pub(super) wrote: bool,
    pub(super) original_target: Option<Span>,
    /// What the response header rules set, filled in while the request was still the client's.
    pub(super) response_fields: Option<Fields>,
}

impl Decision {
    pub(super) fn new(client_ip: IpAddr, secure: bool, via_proxy: bool) -> Decision {
        Decision {
            route: 0,
            client_ip,
            secure,
            via_proxy,
            wrote: false,
            original_target: None,
            response_fields: None,
        }
    }

    /// The target as the client sent it, before `strip_prefix`.
    pub fn target<'r>(&self, request: &'r Request) -> &'r [u8] {
        match self.original_target {
            Some(span) => request.fields.text(span),
            None => request.target(),
        }
    }

    /// Call it after `Policy::finish`, whose rules may replace `Set-Cookie`.
    pub fn set_sticky_cookie(
        &self,
        response: &mut Response,
        name: &str,
        token: &[u8],
        ttl: Option<Duration>,
    ) {
        cookies::set(&mut response.fields, name, token, ttl, self.secure);
    }
}

#[derive(Debug)]
pub enum Verdict {
    Forward(Forward),
    /// A route's `redirect` or `respond`.
    Reply(Reply),
    Refuse(Failure, Reply),
}

/// Where work goes, and under which limits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Forward {
    pub pool: PoolId,
    pub priority: Priority,
    /// The sooner of `total` and the client's `grpc-timeout`.
    pub deadline: Time,
    pub stream_idle: Option<Duration>,
    /// A `Content-Length` is already known to be within it.
    pub max_body: Option<u64>,
    pub grpc: bool,
    pub(super) response: Option<Option<Duration>>,
}

impl Forward {
    /// A gRPC stream may rightly be silent before its head, so it has only its deadline.
    pub fn response_timeout(&self, pool: &Pool) -> Option<Duration> {
        let timeout = self.response.unwrap_or(pool.timeouts.response);
        timeout.filter(|_| !self.grpc)
    }

    /// Tells a gRPC backend how much time is left. Call it before each attempt.
    pub fn update_grpc_timeout(&self, request: &mut Request, now: Time) {
        if self.grpc && self.deadline != Time::NEVER {
            grpc::set_timeout(&mut request.fields, self.deadline.since(now));
        }
    }

    pub(super) fn read_grpc(&mut self, request: &Request, now: Time) {
        self.grpc = request.is_grpc();
        if self.grpc {
            let asked = now.deadline(grpc::timeout(&request.fields));
            self.deadline = self.deadline.min(asked);
        }
    }
}
