//! The HTTP/1 codec against hyper, on any bytes. The fuzz targets use this file too.
//!
//! Either parser may refuse what the other takes. But a message that both take must be the same
//! message, and whatever the codec passes on, hyper must read as it was meant.

use std::cell::RefCell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use evenkeel::message::Fields;
use evenkeel::net::Buffer;
use evenkeel::wire::http1::{self, Decoder, Framing, Step};
use http::{HeaderMap, Request, Response, Uri, Version};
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
    let (requests, forwarded) = relay_requests(input, &[]);
    assert_eq!(
        relay_requests(input, pieces),
        (requests.clone(), forwarded.clone()),
        "in pieces"
    );
    for (ours, theirs) in requests.iter().zip(hyper_requests(input)) {
        assert_eq!(*ours, theirs, "as sent");
    }
    assert_eq!(hyper_requests(&forwarded), requests, "as forwarded");
    requests
}

/// Checks a backend's bytes, which end with its close, and gives its final response if it is whole.
pub fn check_response(input: &[u8], pieces: &[usize], to_head: bool) -> Option<Message> {
    let relayed = relay_response(input, &[], to_head);
    assert_eq!(relay_response(input, pieces, to_head), relayed, "in pieces");
    let (response, forwarded) = relayed?;
    if let Some(theirs) = hyper_response(input, to_head) {
        assert_eq!(response, theirs, "as sent");
    }
    assert_eq!(
        hyper_response(&forwarded, to_head).as_ref(),
        Some(&response),
        "as forwarded"
    );
    Some(response)
}

/// Input of which only a part has arrived.
struct Arriving<'a> {
    input: &'a [u8],
    arrived: usize,
    pieces: std::iter::Cycle<std::slice::Iter<'a, usize>>,
}

impl<'a> Arriving<'a> {
    fn new(input: &'a [u8], pieces: &'a [usize]) -> Arriving<'a> {
        Arriving {
            input,
            arrived: 0,
            pieces: pieces.iter().cycle(),
        }
    }

    fn bytes(&self) -> &'a [u8] {
        &self.input[..self.arrived]
    }

    fn more(&mut self) -> Option<()> {
        let left = self.input.len() - self.arrived;
        self.arrived += self.pieces.next().map_or(left, |piece| left.min(*piece));
        (left > 0).then_some(())
    }

    fn take(&mut self, count: usize) -> &'a [u8] {
        self.arrived -= count;
        self.input.split_off(..count).unwrap()
    }

    fn head<Head, Error>(
        &mut self,
        parse: impl Fn(&[u8]) -> Result<Option<http1::Parsed<Head>>, Error>,
    ) -> Option<http1::Parsed<Head>> {
        loop {
            match parse(self.bytes()).ok()? {
                Some(parsed) => {
                    self.take(parsed.len);
                    return Some(parsed);
                }
                None => self.more()?,
            }
        }
    }

    /// Reads a body in one framing, and writes it in another.
    fn relay_body(&mut self, from: Framing, to: Framing, out: &mut Buffer) -> Option<Bytes> {
        let (mut decoder, mut body) = (Decoder::new(from), Vec::new());
        let trailers = loop {
            match decoder.decode(self.bytes(), 8192).ok()? {
                Step::NeedMore if self.more().is_some() => {}
                Step::NeedMore => break decoder.ends_at_close().then_some(None)?,
                Step::Skip(count) => _ = self.take(count),
                Step::Data(count) => {
                    body.extend(self.take(count));
                    decoder.consume(count);
                }
                Step::End(count, trailers) => {
                    self.take(count);
                    break trailers;
                }
            }
        };
        if to == Framing::Chunked {
            http1::write_chunk(out, &body);
            http1::write_last_chunk(out, trailers.as_ref());
        } else {
            out.extend(&body);
        }
        Some(body.into())
    }
}

fn marks(fields: &Fields) -> Vec<Bytes> {
    fields
        .named(MARK.as_bytes())
        .map(Bytes::copy_from_slice)
        .collect()
}

fn relay_requests(input: &[u8], pieces: &[usize]) -> (Vec<Message>, Vec<u8>) {
    let (mut input, mut requests, mut forwarded) =
        (Arriving::new(input, pieces), Vec::new(), Vec::new());
    while let Some(mut parsed) = input.head(http1::parse_request) {
        let (request, mut out) = (&mut parsed.head, Buffer::default());
        // hyper refuses some characters in a target that the codec leaves to the backend.
        if Uri::try_from(request.target()).is_err() {
            break;
        }
        let framing = http1::write_request(&mut out, request, true);
        let Some(body) = input.relay_body(parsed.framing, framing, &mut out) else {
            break;
        };
        forwarded.extend(out.bytes());
        requests.push(Message {
            kind: request.method.to_string(),
            marks: marks(&request.fields),
            body,
        });
        if !parsed.keep_alive {
            break;
        }
    }
    (requests, forwarded)
}

fn relay_response(input: &[u8], pieces: &[usize], to_head: bool) -> Option<(Message, Vec<u8>)> {
    let (mut input, mut out) = (Arriving::new(input, pieces), Buffer::default());
    loop {
        let mut parsed = input.head(|bytes| http1::parse_response(bytes, to_head))?;
        let response = &mut parsed.head;
        let framing = http1::write_response(&mut out, response, Version::HTTP_11, true);
        let body = input.relay_body(parsed.framing, framing, &mut out)?;
        if !response.status.is_informational() || response.status == 101 {
            let message = Message {
                kind: response.status.as_str().into(),
                marks: marks(&response.fields),
                body,
            };
            return Some((message, out.bytes().to_vec()));
        }
    }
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
        let (head, body) = response.await?.into_parts();
        collect(head.status.as_str(), &head.headers, body).await
    };
    finish(async { tokio::join!(client, connection, backend).0.ok() })
}
