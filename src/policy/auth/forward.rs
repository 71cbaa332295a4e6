//! Forward authentication: the question for the other server, and what its answer does.

use std::ops::ControlFlow;

use bytes::Bytes;
use http::{Method, StatusCode};

use crate::config::{ForwardAuth, Frontend, Key};
use crate::failure::{Failure, Reason};
use crate::message::{Body, Fields, Name, Request, Response, is_grpc, same_variable};
use crate::policy::{ClientInfo, Decision, Forward, Policy, Reply, path};
use crate::time::Time;

/// The fields that some `copy` of a frontend names. No route takes them from a client, as routes
/// without `auth` often lead to the same backends.
pub struct Copied(Vec<String>);

impl Copied {
    pub fn new(frontend: &Frontend) -> Copied {
        let auths = frontend
            .all_routes()
            .flat_map(|it| frontend.forward_auths(it));
        let names = auths
            .flat_map(|auth| &auth.copy)
            .map(|name| name.to_ascii_lowercase());
        // The other server needs the client's credentials. They are replaced once it has answered.
        let names = names.filter(|name| name != "authorization" && name != "cookie");
        Copied(Vec::from_iter(std::collections::BTreeSet::from_iter(names)))
    }

    #[inline]
    pub fn screen(&self, fields: &mut Fields) {
        if !self.0.is_empty() {
            remove(fields, &self.0);
        }
    }

    /// Whether the key has a value only once the other server has answered.
    pub fn supplies(&self, key: &Key) -> bool {
        matches!(key, Key::Header(name) if is_among(name.as_bytes(), &self.0))
    }
}

fn is_among(name: &[u8], names: &[String]) -> bool {
    names.iter().any(|it| same_variable(name, it.as_bytes()))
}

/// Removes every spelling of those names.
pub fn remove(fields: &mut Fields, names: &[String]) {
    fields.retain(|name| !is_among(name, names));
}

impl Policy {
    /// The request for the other server, and where it goes.
    pub fn auth_request(
        &self,
        auth: &ForwardAuth,
        decision: &Decision,
        request: &Request,
        now: Time,
    ) -> Result<(Request, Forward), Failure> {
        // That server may let `/public/../admin` by for its start, and a backend resolve it.
        if path::has_parent_segment(request.path()) {
            return Err(Failure::new(Reason::BadRequest, "the path holds `..`"));
        }
        let mut fields = request.fields.clone();
        fields.remove_all(&[Name::ContentLength, Name::Expect, Name::Te, Name::Upgrade]);
        // A proxy before that server would answer a gRPC call with a 200, even to refuse it.
        if request.fields.all(Name::ContentType).any(is_grpc) {
            fields.remove(Name::ContentType);
        }
        // Some servers prefer the last three to the first two.
        let replaced = [
            "x-forwarded-method",
            "x-forwarded-uri",
            "x-original-method",
            "x-original-uri",
            "x-original-url",
        ];
        fields.retain(|name| !replaced.iter().any(|it| same_variable(name, it.as_bytes())));
        fields.push(b"X-Forwarded-Method", request.method.as_str().as_bytes());
        fields.push(b"X-Forwarded-Uri", request.target());
        let question = Request::new(Method::GET, auth.path.as_bytes(), request.version, fields);
        let forward = self.forward(self.route_of(decision), Some(auth.pool), now)?;
        Ok((
            question,
            Forward {
                response: None,
                ..forward
            },
        ))
    }

    /// Lets the request go on if `answer` is a 2xx, or else gives the reply for the client.
    pub fn after_auth(
        &self,
        auth: &ForwardAuth,
        (mut answer, body): (Response, Bytes),
        request: &mut Request,
        client: &ClientInfo,
        decision: &mut Decision,
    ) -> ControlFlow<Reply> {
        if answer.status.is_success() && answer.fields.named(b"grpc-status").any(|it| it != b"0") {
            let failure = Failure::new(Reason::AuthUnavailable, "it answered with a gRPC error");
            return ControlFlow::Break(Reply::failure(failure, request.is_grpc()));
        }
        let to_login = (auth.on_401.as_ref())
            .filter(|_| answer.status == StatusCode::UNAUTHORIZED && !request.is_grpc());
        if !answer.status.is_success() && to_login.is_none() {
            let mut reply = Reply::text(answer.status, body);
            answer.fields.remove(Name::ContentLength);
            answer
                .fields
                .retain(|name| !name.eq_ignore_ascii_case(b"date"));
            if let Body::Sized(length) = reply.response.body {
                answer
                    .fields
                    .add(Name::ContentLength, length.to_string().as_bytes());
            }
            reply.response.fields = answer.fields;
            return ControlFlow::Break(reply);
        }
        // A session that has been renewed or ended.
        for cookie in answer.fields.all(Name::SetCookie) {
            (decision.added_fields.get_or_insert_default()).add(Name::SetCookie, cookie);
        }
        if let Some(to) = to_login {
            return ControlFlow::Break(match self.variables(request, client, decision).url(to) {
                Ok(location) => {
                    let mut reply = Reply::redirect(StatusCode::FOUND, &location);
                    reply.response.fields.push(b"Cache-Control", b"no-store");
                    reply
                }
                Err(failure) => Reply::failure(failure, false),
            });
        }
        remove(&mut request.fields, &auth.copy);
        for (name, value) in answer.fields.iter() {
            if (auth.copy.iter()).any(|it| name.eq_ignore_ascii_case(it.as_bytes())) {
                request.fields.push(name, value);
                decision.note_input(name, value);
            }
        }
        decision.authenticated = true;
        ControlFlow::Continue(())
    }
}
