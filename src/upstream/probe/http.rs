//! The `http` and `grpc` probes.

use std::cell::RefCell;
use std::error::Error;
use std::pin::pin;
use std::rc::Rc;

use bytes::{BufMut, Bytes};
use http::header::{CONNECTION, CONTENT_TYPE, HOST, TE, USER_AGENT};
use http::uri::Scheme;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;

use super::script::Reply;
use crate::config::HttpProbe;
use crate::net::Stream;

const AGENT: HeaderValue = HeaderValue::from_static("evenkeel-probe");

/// A health service's reply is a few bytes.
const MAX_GRPC_REPLY: usize = 4096;

/// A connection to a backend, and how to address a request on it.
pub struct Peer {
    pub stream: Stream,
    pub authority: String,
    pub http2: bool,
}

pub async fn http(peer: Peer, probe: &HttpProbe, reply: &mut Reply) -> Result<(), String> {
    let mut request = Request::new(Full::default());
    *request.method_mut() = probe.method.clone();
    *request.uri_mut() = probe.path.clone().into();
    *request.headers_mut() = probe.headers.clone();
    exchange(peer, request, async |response| {
        if !probe.accepts(response.status()) {
            return Err(format!("status {}", response.status().as_u16()));
        }
        reply.expect(probe.expect_body.as_deref().unwrap_or("").as_bytes());
        let mut body = response.into_body();
        while !reply.is_satisfied()? {
            match body.frame().await.transpose().map_err(describe)? {
                Some(frame) => reply.push(frame.data_ref().map_or(&[], |data| data)),
                None => return Err(reply.explain("the body ended")),
            }
        }
        Ok(())
    })
    .await
}

/// Calls `grpc.health.v1.Health/Check`.
pub async fn grpc(peer: Peer, service: &str) -> Result<(), String> {
    let request = Request::builder()
        .method(Method::POST)
        .uri("/grpc.health.v1.Health/Check")
        .header(CONTENT_TYPE, "application/grpc")
        .header(TE, "trailers")
        .body(Full::new(check_request(service)));
    exchange(peer, request.map_err(describe)?, async |response| {
        let (head, body) = response.into_parts();
        if head.status != StatusCode::OK {
            return Err(format!("status {}", head.status.as_u16()));
        }
        let body = Limited::new(body, MAX_GRPC_REPLY).collect().await;
        let body = body.map_err(|error| error.to_string())?;
        // A call that fails at once has its status in the head.
        let fields = body.trailers().unwrap_or(&head.headers);
        match fields.get("grpc-status").map(HeaderValue::as_bytes) {
            Some(b"0") => serving(&body.to_bytes()),
            Some(b"5") => Err("grpc-status 5: the service is unknown".into()),
            Some(b"12") => Err("grpc-status 12: there is no health service".into()),
            Some(code) => Err(format!(
                "grpc-status {:.8}",
                code.escape_ascii().to_string()
            )),
            None => Err("the reply has no grpc-status".into()),
        }
    })
    .await
}

/// A `HealthCheckRequest`, whose field 1 is the service, in a gRPC frame.
fn check_request(service: &str) -> Bytes {
    let mut message = vec![0x0a];
    let mut length = service.len();
    while length >= 0x80 {
        message.push(length as u8 | 0x80);
        length >>= 7;
    }
    message.push(length as u8);
    message.put_slice(service.as_bytes());
    let length = (message.len() as u32).to_be_bytes();
    [&[0][..], &length, &message].concat().into()
}

/// Reads a `HealthCheckResponse`, whose only field is the status, from a gRPC frame.
fn serving(frame: &[u8]) -> Result<(), String> {
    match frame {
        [0, _, _, _, _, 0x08, 1, ..] => Ok(()),
        [0, _, _, _, _, 0x08, 2, ..] => Err("NOT_SERVING".into()),
        [0, _, _, _, _, 0x08, 3, ..] => Err("SERVICE_UNKNOWN".into()),
        [0, _, _, _, _, 0x08, 0, ..] | [0, 0, 0, 0, 0] => Err("UNKNOWN".into()),
        _ => Err("the reply is no HealthCheckResponse".into()),
    }
}

async fn exchange(
    peer: Peer,
    mut request: Request<Full<Bytes>>,
    judge: impl AsyncFnOnce(Response<Incoming>) -> Result<(), String>,
) -> Result<(), String> {
    let headers = request.headers_mut();
    headers.entry(USER_AGENT).or_insert(AGENT);
    let host = match headers.remove(HOST) {
        Some(host) => host,
        None => peer.authority.parse().map_err(describe)?,
    };
    let tls = peer.stream.tls().is_some();
    let io = TokioIo::new(peer.stream);
    if peer.http2 {
        let mut uri = std::mem::take(request.uri_mut()).into_parts();
        uri.scheme = Some(if tls { Scheme::HTTPS } else { Scheme::HTTP });
        uri.authority = Some(host.as_bytes().try_into().map_err(describe)?);
        *request.uri_mut() = Uri::from_parts(uri).map_err(describe)?;
        let tasks = Tasks::default();
        let handshake = http2::handshake(tasks.clone(), io);
        let (mut sender, connection) = handshake.await.map_err(describe)?;
        let reply = async { judge(sender.send_request(request).await.map_err(describe)?).await };
        beside(connection, reply).await
    } else {
        headers.insert(HOST, host);
        headers
            .entry(CONNECTION)
            .or_insert(HeaderValue::from_static("close"));
        let handshake = http1::Builder::new()
            .title_case_headers(true)
            .handshake(io)
            .await;
        let (mut sender, connection) = handshake.map_err(describe)?;
        let reply = async { judge(sender.send_request(request).await.map_err(describe)?).await };
        beside(connection, reply).await
    }
}

/// Awaits `reply` while driving `connection`, whose errors reach it through hyper.
async fn beside<T>(connection: impl Future, reply: impl Future<Output = T>) -> T {
    let mut reply = pin!(reply);
    tokio::select! {
        verdict = &mut reply => return verdict,
        _ = connection => {}
    }
    reply.await
}

/// hyper's HTTP/2 tasks. They end with the probe, even if the backend never reads its `GOAWAY`.
#[derive(Clone, Default)]
struct Tasks(Rc<RefCell<JoinSet<()>>>);

impl<F: Future<Output = ()> + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        self.0.borrow_mut().spawn_local(task);
    }
}

/// The innermost error, which is the one that says what happened.
fn describe(error: impl Error) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes
        .last()
        .map_or_else(|| error.to_string(), ToString::to_string)
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn a_request_is_what_protobuf_reads() {
        for length in [0, 1, 127, 128, 20_000] {
            let service = "s".repeat(length);
            let frame = check_request(&service);
            assert_eq!(frame[1..5], (frame.len() as u32 - 5).to_be_bytes());
            // A bare string is encoded as field 1 of a message.
            assert_eq!(String::decode(&frame[5..]).unwrap(), service);
        }
    }

    #[test]
    fn only_serving_passes() {
        for status in 0..300u32 {
            let message = status.encode_to_vec();
            let frame = [&[0, 0, 0, 0, message.len() as u8][..], &message].concat();
            assert_eq!(serving(&frame).is_ok(), status == 1);
        }
    }
}
