//! The `http` and `grpc` probes.

use bytes::Bytes;
use http::{Method, StatusCode, Version};
use prost::Message;

use super::script::Reply;
use crate::config::{BackendProtocol, HttpProbe};
use crate::message::{Body, Fields, Name, Request};
use crate::net::Stream;
use crate::upstream::{Fetched, fetch};
use crate::wire::TransportError;

/// A health service's reply is a few bytes.
const MAX_GRPC_REPLY: usize = 4096;

/// A connection to a backend, and how to address a request on it.
pub struct Peer {
    pub stream: Stream,
    pub authority: String,
    pub protocol: BackendProtocol,
}

impl Peer {
    async fn fetch(
        self,
        method: Method,
        target: &str,
        mut fields: Fields,
        body: Bytes,
    ) -> Result<Fetched, String> {
        if fields.get(Name::Host).is_none() {
            fields.add(Name::Host, self.authority.as_bytes());
        }
        if fields.named(b"User-Agent").next().is_none() {
            fields.push(b"User-Agent", b"evenkeel-probe");
        }
        let mut request = Request::new(method, target.as_bytes(), Version::HTTP_11, fields);
        if !body.is_empty() {
            request.body = Body::Streamed;
        }
        fetch(self.stream, self.protocol, request, body)
            .await
            .map_err(describe)
    }
}

pub async fn http(peer: Peer, probe: &HttpProbe, reply: &mut Reply) -> Result<(), String> {
    let mut fields = Fields::new();
    for (name, value) in &probe.headers {
        fields.push(&title_case(name.as_str()), value.as_bytes());
    }
    let (method, target) = (probe.method.clone(), probe.path.as_str());
    let mut fetched = peer.fetch(method, target, fields, Bytes::new()).await?;
    if !probe.accepts(fetched.response.status) {
        return Err(format!("status {}", fetched.response.status.as_u16()));
    }
    reply.expect(probe.expect_body.as_deref().unwrap_or("").as_bytes());
    while !reply.is_satisfied()? {
        if !fetched
            .read(|data| reply.push(data))
            .await
            .map_err(describe)?
        {
            return Err(reply.explain("the body ended"));
        }
    }
    Ok(())
}

/// Health scripts often look for a field in its usual spelling.
fn title_case(name: &str) -> Vec<u8> {
    let before = [b'-'].into_iter().chain(name.bytes());
    let letter = |(before, byte): (u8, u8)| match before {
        b'-' => byte.to_ascii_uppercase(),
        _ => byte,
    };
    before.zip(name.bytes()).map(letter).collect()
}

/// Calls `grpc.health.v1.Health/Check`.
pub async fn grpc(peer: Peer, service: &str) -> Result<(), String> {
    let mut fields = Fields::new();
    fields.add(Name::ContentType, b"application/grpc");
    fields.add(Name::Te, b"trailers");
    let target = "/grpc.health.v1.Health/Check";
    let mut fetched = peer
        .fetch(Method::POST, target, fields, check_request(service))
        .await?;
    if fetched.response.status != StatusCode::OK {
        return Err(format!("status {}", fetched.response.status.as_u16()));
    }
    let mut body = Vec::new();
    while fetched
        .read(|data| body.extend(data))
        .await
        .map_err(describe)?
    {
        if body.len() > MAX_GRPC_REPLY {
            return Err("the reply is over 4 KiB".into());
        }
    }
    // A call that fails at once has its status in the head.
    let fields = fetched
        .trailers
        .as_ref()
        .unwrap_or(&fetched.response.fields);
    match fields.named(b"grpc-status").next() {
        Some(b"0") => serving(&body),
        Some(b"5") => Err("grpc-status 5: the service is unknown".into()),
        Some(b"12") => Err("grpc-status 12: there is no health service".into()),
        Some(code) => Err(format!(
            "grpc-status {:.8}",
            code.escape_ascii().to_string()
        )),
        None => Err("the reply has no grpc-status".into()),
    }
}

/// A `HealthCheckRequest` in a gRPC frame. prost encodes a bare value as a message's field 1,
/// which is all that the request and the response have.
fn check_request(service: &str) -> Bytes {
    let message = service.to_owned().encode_to_vec();
    let length = (message.len() as u32).to_be_bytes();
    [&[0][..], &length, &message].concat().into()
}

/// Reads a `HealthCheckResponse` from a gRPC frame.
fn serving(frame: &[u8]) -> Result<(), String> {
    let message = frame.strip_prefix(&[0]).and_then(|rest| rest.get(4..));
    match message.map(u32::decode) {
        Some(Ok(1)) => Ok(()),
        Some(Ok(0)) => Err("UNKNOWN".into()),
        Some(Ok(2)) => Err("NOT_SERVING".into()),
        Some(Ok(3)) => Err("SERVICE_UNKNOWN".into()),
        _ => Err("the reply is no HealthCheckResponse".into()),
    }
}

fn describe(error: TransportError) -> String {
    error.to_string()
}

#[cfg(test)]
mod tests {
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
