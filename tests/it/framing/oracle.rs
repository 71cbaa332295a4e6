//! An HTTP/1 connection against hyper, on any bytes. The fuzz targets use these files too.
//!
//! Either parser may refuse what the other takes. But a message that both take must be the same
//! message. Whatever is sent onward must be read as it was meant, by hyper and by the strictest
//! reader, and a message that broke off must not look whole to either.

#[path = "relay.rs"]
mod relay;
#[path = "strict.rs"]
mod strict;

use std::cell::RefCell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// The only field that is compared: the codec rewrites or drops several others, by design.
const MARK: &str = "x-mark";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    /// The method or the status.
    pub kind: String,
    pub marks: Vec<Bytes>,
    pub body: Bytes,
}

/// Checks a client's bytes, which arrive in pieces of these sizes, and gives its whole requests.
pub fn check_requests(input: &[u8], pieces: &[usize]) -> Vec<Message> {
    let [requests, in_pieces] = [&[input.len()], pieces].map(|pieces| {
        let (requests, forwarded) = relay::requests(input, pieces);
        let (strictly, with_plain_targets) = strict::requests(&forwarded);
        assert_eq!(strictly, requests, "as forwarded");
        assert_eq!(
            hyper_requests(&with_plain_targets),
            requests,
            "as forwarded to hyper"
        );
        requests
    });
    assert_eq!(in_pieces, requests, "in pieces");
    for (ours, theirs) in requests.iter().zip(hyper_requests(input)) {
        assert_eq!(*ours, theirs, "as sent");
    }
    requests
}

/// Checks a backend's bytes, which end with its close, and gives its final response if it is whole.
pub fn check_response(input: &[u8], pieces: &[usize], to_head: bool) -> Option<Message> {
    let [response, in_pieces] = [&[input.len()], pieces].map(|pieces| {
        let (response, forwarded) = relay::response(input, pieces, to_head);
        assert_eq!(
            strict::response(&forwarded, to_head),
            response,
            "as forwarded"
        );
        assert_eq!(
            hyper_response(&forwarded, to_head),
            response,
            "as forwarded to hyper"
        );
        response
    });
    assert_eq!(in_pieces, response, "in pieces");
    if let (Some(ours), Some(theirs)) = (&response, hyper_response(input, to_head)) {
        assert_eq!(*ours, theirs, "as sent");
    }
    response
}

/// Runs a future whose I/O is all in memory.
fn finish<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    for _ in 0..100_000 {
        if let Poll::Ready(output) = future
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            return output;
        }
    }
    panic!("hyper is stuck");
}

async fn collect(kind: &str, headers: &HeaderMap, body: Incoming) -> hyper::Result<Message> {
    let options = headers
        .get_all("connection")
        .iter()
        .flat_map(|value| value.as_bytes().split(|b| *b == b','));
    let is_for_one_hop =
        { options }.any(|option| option.trim_ascii().eq_ignore_ascii_case(MARK.as_bytes()));
    let marks = headers.get_all(MARK).iter().filter(|_| !is_for_one_hop);
    Ok(Message {
        kind: kind.into(),
        marks: marks
            .map(|mark| Bytes::copy_from_slice(mark.as_bytes()))
            .collect(),
        body: body.collect().await?.to_bytes(),
    })
}

fn hyper_requests(input: &[u8]) -> Vec<Message> {
    let requests = RefCell::new(Vec::new());
    let service = hyper::service::service_fn(|request: Request<Incoming>| async {
        let (head, body) = request.into_parts();
        let request = collect(head.method.as_str(), &head.headers, body).await?;
        requests.borrow_mut().push(request);
        hyper::Result::Ok(Response::new(Empty::<Bytes>::new()))
    });
    let io = TokioIo::new(tokio::io::join(input, tokio::io::sink()));
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.half_close(true).max_headers(1024);
    // An error ends the list, as it does the codec's.
    let _ = finish(builder.serve_connection(io, service));
    requests.into_inner()
}

fn hyper_response(input: &[u8], to_head: bool) -> Option<Message> {
    let (near, mut far) = tokio::io::duplex(input.len() + 1024);
    let mut builder = hyper::client::conn::http1::Builder::new();
    builder.allow_obsolete_multiline_headers_in_responses(true);
    builder.allow_spaces_after_header_name_in_responses(true);
    let handshake = builder.max_headers(1024).handshake(TokioIo::new(near));
    let (mut sender, connection) = finish(handshake).unwrap();
    let backend = async {
        far.read_u8().await.unwrap();
        far.write_all(input).await.unwrap();
        far.shutdown().await.unwrap();
    };
    let client = async move {
        let request = Request::builder().method(if to_head { "HEAD" } else { "GET" });
        let response = sender.send_request(request.body(Empty::<Bytes>::new()).unwrap());
        let (head, body) = response.await.ok()?.into_parts();
        // After any other last coding hyper reads to the close, where the codec drops `identity`
        // and empty list items first.
        let last = head.headers.get_all("transfer-encoding").iter().next_back();
        let last = last.map(|all| {
            all.to_str()
                .unwrap_or("")
                .rsplit(',')
                .next()
                .unwrap()
                .trim()
        });
        if last.is_some_and(|coding| !coding.eq_ignore_ascii_case("chunked")) {
            return None;
        }
        collect(head.status.as_str(), &head.headers, body)
            .await
            .ok()
    };
    finish(async { tokio::join!(client, connection, backend).0 })
}
