//! The replies that the proxy makes itself.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::cookies::write_seconds;
use crate::failure::{Failure, Reason, Side};
use crate::message::{Body, Fields, Name, Response};

/// A whole response. Its fields give the body's length; after `HEAD`, the caller leaves it out.
#[derive(Debug)]
pub struct Reply {
    pub response: Response,
    pub body: Bytes,
    /// What the reply reports, unless it is one that the settings ask for.
    pub failure: Option<Failure>,
}

impl Reply {
    /// For gRPC this is a head alone, which must end the stream.
    #[cold]
    pub fn failure(failure: Failure, grpc: bool) -> Reply {
        Reply::failure_for(failure, grpc, Duration::from_secs(1))
    }

    /// `wait` is the `Retry-After` of those reasons that have one.
    pub(super) fn failure_for(failure: Failure, grpc: bool, wait: Duration) -> Reply {
        let reason = failure.reason;
        let (_, error, grpc_status, summary) = wording(reason);
        // Only a client's own fault is described in full: other causes can name backends.
        let text = match failure.side {
            Side::Client if !failure.cause.is_empty() => &failure.cause,
            _ => summary,
        };
        let line = [reason.name(), ": ", &text.replace(char::is_control, " ")].concat();
        let mut reply = match grpc {
            true => Reply::grpc(
                failure.reset.map_or(grpc_status, grpc_status_of_reset),
                &line,
            ),
            false => Reply::text(status(reason), (line + "\n").into()),
        };
        let fields = &mut reply.response.fields;
        let proxy_status = [
            "evenkeel; error=",
            error,
            "; details=\"",
            reason.name(),
            "\"; sent=",
            if failure.sent { "?1" } else { "?0" },
        ];
        fields.push(b"Proxy-Status", proxy_status.concat().as_bytes());
        // A 404 is cacheable by default, and would outlive the reload that adds its route.
        fields.push(b"Cache-Control", b"no-store");
        if matches!(
            reason,
            Reason::RateLimited
                | Reason::TooManyAtOnce
                | Reason::QueueFull
                | Reason::QueueTimeout
                | Reason::Shed
        ) {
            let mut seconds = Vec::new();
            write_seconds(&mut seconds, wait);
            fields.push(b"Retry-After", &seconds);
        }
        reply.failure = Some(failure);
        reply
    }

    pub fn text(status: StatusCode, body: Bytes) -> Reply {
        let mut response = Response::new(status, Fields::new());
        let fields = &mut response.fields;
        if !body.is_empty() {
            fields.add(Name::ContentType, b"text/plain; charset=utf-8");
        }
        if !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
            let mut digits = itoa::Buffer::new();
            fields.add(Name::ContentLength, digits.format(body.len()).as_bytes());
            response.body = Body::Sized(body.len() as u64);
        }
        Reply {
            response,
            body,
            failure: None,
        }
    }

    pub(super) fn redirect(status: StatusCode, location: &[u8]) -> Reply {
        let mut reply = Reply::text(status, Bytes::new());
        reply.response.fields.push(b"Location", location);
        reply
    }

    fn grpc(status: &str, message: &str) -> Reply {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        let message: String = utf8_percent_encode(message, ESCAPED).collect();
        let mut reply = Reply::text(StatusCode::OK, Bytes::new());
        let fields = &mut reply.response.fields;
        fields.add(Name::ContentType, b"application/grpc");
        fields.push(b"grpc-status", status.as_bytes());
        fields.push(b"grpc-message", message.as_bytes());
        reply
    }
}

/// `client_gone` gets no reply; its 499 is for logs and metrics, as in nginx.
pub fn status(reason: Reason) -> StatusCode {
    StatusCode::from_u16(wording(reason).0).unwrap_or(StatusCode::BAD_GATEWAY)
}

/// What a gRPC client would make of an HTTP/2 error code, by gRPC's own mapping.
fn grpc_status_of_reset(code: u32) -> &'static str {
    match h2::Reason::from(code) {
        h2::Reason::CANCEL => "1",
        h2::Reason::INADEQUATE_SECURITY => "7",
        h2::Reason::ENHANCE_YOUR_CALM => "8",
        h2::Reason::REFUSED_STREAM => "14",
        _ => "13",
    }
}

/// The status, the error type of RFC 9209, the `grpc-status`, and what a client is told.
#[rustfmt::skip]
fn wording(reason: Reason) -> (u16, &'static str, &'static str, &'static str) {
    use Reason::*;
    const CANCELLED: &str = "1";
    const DEADLINE: &str = "4";
    const DENIED: &str = "7";
    const EXHAUSTED: &str = "8";
    const UNIMPLEMENTED: &str = "12";
    const INTERNAL: &str = "13";
    const UNAVAILABLE: &str = "14";
    const UNAUTHENTICATED: &str = "16";
    match reason {
        NoRoute => (404, "destination_not_found", UNIMPLEMENTED, "no route matches"),
        NotFound => (404, "destination_not_found", UNIMPLEMENTED, "there is no such file"),
        MethodNotAllowed => (405, "http_request_error", UNIMPLEMENTED, "files take only GET and HEAD"),
        BadRequest => (400, "http_request_error", INTERNAL, "the request is malformed"),
        ClientTimeout => (408, "http_request_error", DEADLINE, "the request did not arrive in time"),
        BodyTooLarge => (413, "http_request_error", EXHAUSTED, "the body is too large"),
        HeadersTooLarge => (431, "http_request_error", EXHAUSTED, "the headers are too large"),
        ClientGone => (499, "http_request_error", CANCELLED, "the client left"),
        RateLimited => (429, "http_request_error", EXHAUSTED, "too many requests"),
        TooManyAtOnce => (429, "http_request_error", EXHAUSTED, "too many requests at once"),
        Forbidden => (403, "http_request_denied", DENIED, "the request is not allowed"),
        Unauthorized => (401, "http_request_denied", UNAUTHENTICATED, "a name and a password are needed"),
        AuthUnavailable => (503, "destination_unavailable", UNAVAILABLE, "the request could not be authenticated"),
        ConnectFailed => (502, "connection_refused", UNAVAILABLE, "could not connect to a backend"),
        BackendTls => (502, "tls_protocol_error", UNAVAILABLE, "TLS with the backend failed"),
        BackendClosed => (502, "connection_terminated", UNAVAILABLE, "the backend closed the connection"),
        BadResponse => (502, "http_protocol_error", UNAVAILABLE, "the backend's reply is malformed"),
        ConnectTimeout => (504, "connection_timeout", UNAVAILABLE, "could not connect to a backend in time"),
        ResponseTimeout => (504, "http_response_timeout", DEADLINE, "the backend did not reply in time"),
        Deadline => (504, "http_response_timeout", DEADLINE, "the request's deadline passed"),
        NoBackend => (503, "destination_unavailable", UNAVAILABLE, "no backend is available"),
        LocalResources => (503, "proxy_internal_error", UNAVAILABLE, "the proxy is out of resources"),
        QueueFull => (503, "connection_limit_reached", UNAVAILABLE, "the backends are busy and the queue is full"),
        QueueTimeout => (503, "connection_limit_reached", UNAVAILABLE, "no backend became free in time"),
        Shed => (503, "connection_limit_reached", UNAVAILABLE, "the backends are busy with more important work"),
    }
}
