//! The step that refuses a stated length over `max_body`. Other bodies are counted as they pass.

use std::ops::ControlFlow;

use crate::config::{Frontend, Route};
use crate::failure::{Failure, Reason};
use crate::message::{Body, Request};
use crate::policy::Reply;

pub fn limit(frontend: &Frontend, route: Option<&Route>) -> Option<u64> {
    let of_route = route.and_then(|route| route.max_body);
    of_route.unwrap_or(frontend.max_body)
}

pub fn run(limit: Option<u64>, request: &Request) -> ControlFlow<Reply> {
    match (request.body, limit) {
        (Body::Sized(length), Some(limit)) if length > limit => {
            let cause = format!("the body has {length} bytes, and the limit is {limit}");
            let failure = Failure::new(Reason::BodyTooLarge, cause);
            ControlFlow::Break(Reply::failure(failure, request.is_grpc()))
        }
        _ => ControlFlow::Continue(()),
    }
}
