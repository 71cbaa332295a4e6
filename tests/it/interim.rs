//! 1xx replies and `Expect: 100-continue`. hyper hides these, so the peers are h2 and raw bytes.

use std::future::poll_fn;
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::client::ResponseFuture;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{Request, Response};

use crate::support::*;

/// How long the proxy waits for a backend's 100 before it sends its own.
const CONTINUE_DELAY: Duration = Duration::from_millis(500);
const BODY: &str = "upload";

enum Asker {
    Http1(Wire),
    Http2(ResponseFuture, SendStream<Bytes>),
}

impl Asker {
    /// Sends the head of a POST, and none of its body.
    async fn begin(proxy: &Proxy, protocol: Protocol, (name, value): (&str, &str)) -> Asker {
        let mut wire = proxy.wire_over(protocol).await;
        let length = BODY.len();
        if !protocol.is_http2() {
            let fields = format!("Host: h\r\nContent-Length: {length}\r\n{name}: {value}");
            wire.send(format!("POST / HTTP/1.1\r\n{fields}\r\n\r\n"))
                .await;
            return Asker::Http1(wire);
        }
        let (mut sender, connection) = h2::client::handshake(wire.stream).await.unwrap();
        tokio::spawn(connection);
        let head = Request::post("http://h/").header("content-length", length);
        let head = head.header(name, value).body(()).unwrap();
        let (reply, body) = sender.send_request(head, false).unwrap();
        Asker::Http2(reply, body)
    }

    async fn send_body(&mut self) {
        match self {
            Asker::Http1(wire) => wire.send(BODY).await,
            Asker::Http2(_, body) => body.send_data(BODY.into(), true).unwrap(),
        }
    }

    /// The status and the `Link` of the next head.
    async fn head(&mut self) -> (u16, String) {
        match self {
            Asker::Http1(wire) => {
                let head = wire.head().await;
                (head.status(), head.header("link").unwrap_or("").into())
            }
            Asker::Http2(reply, _) => {
                let head = match soon(poll_fn(|cx| reply.poll_informational(cx))).await {
                    Some(head) => head.unwrap(),
                    None => soon(reply).await.unwrap().map(drop),
                };
                let link = only_value(head.headers(), "link").unwrap_or("");
                (head.status().as_u16(), link.into())
            }
        }
    }
}

enum Answerer {
    Http1(Wire),
    Http2(RecvStream, SendResponse<Bytes>),
}

impl Answerer {
    /// Waits for the head of a request, and gives its `Expect`.
    async fn accept(listener: &Listener, protocol: Protocol) -> (Answerer, Option<String>) {
        let mut wire = listener.accept().await;
        if !protocol.is_http2() {
            let expect = wire.head().await.header("expect").map(String::from);
            return (Answerer::Http1(wire), expect);
        }
        let mut connection = soon(h2::server::handshake(wire.stream)).await.unwrap();
        let (request, responder) = soon(connection.accept()).await.unwrap().unwrap();
        tokio::spawn(async move { connection.accept().await });
        let expect = only_value(request.headers(), "expect").map(String::from);
        (Answerer::Http2(request.into_body(), responder), expect)
    }

    async fn send(&mut self, status: u16, link: &str) {
        match self {
            Answerer::Http1(wire) => {
                let length = if status < 200 {
                    ""
                } else {
                    "Content-Length: 0\r\n"
                };
                wire.send(format!(
                    "HTTP/1.1 {status} X\r\nLink: {link}\r\n{length}\r\n"
                ))
                .await;
            }
            Answerer::Http2(_, responder) => {
                let head = Response::builder().status(status).header("link", link);
                let head = head.body(()).unwrap();
                if status < 200 {
                    responder.send_informational(head).unwrap();
                } else {
                    responder.send_response(head, true).unwrap();
                }
            }
        }
    }

    async fn expect_body(&mut self) {
        match self {
            Answerer::Http1(wire) => wire.expect(BODY).await,
            Answerer::Http2(body, _) => assert_eq!(soon(body.data()).await.unwrap().unwrap(), BODY),
        }
    }
}

const EXPECT: (&str, &str) = ("expect", "100-continue");

#[tokio::test]
async fn the_backends_answer_to_expect_is_relayed_before_any_body() {
    for pair in pairs() {
        for status in [100, 401, 417] {
            let (proxy, listener) = scripted(pair).await;
            let start = Instant::now();
            let mut client = Asker::begin(&proxy, pair.client, EXPECT).await;
            let (mut backend, expect) = Answerer::accept(&listener, pair.backend).await;
            assert_eq!(expect.as_deref(), Some(EXPECT.1));
            backend.send(status, "<backend>").await;
            let head = client.head().await;
            if head == (100, String::new()) && start.elapsed() >= CONTINUE_DELAY {
                // The machine stalled for so long that the proxy was right to speak first.
                continue;
            }
            assert_eq!(head, (status, "<backend>".into()));
            if status == 100 {
                client.send_body().await;
                backend.expect_body().await;
                backend.send(200, "<end>").await;
                assert_eq!(client.head().await, (200, "<end>".into()));
            }
        }
    }
}

#[tokio::test]
async fn a_backend_that_ignores_expect_does_not_stall_the_upload() {
    at_once(pairs(), async |pair| {
        let (proxy, listener) = scripted(pair).await;
        let mut client = Asker::begin(&proxy, pair.client, EXPECT).await;
        let (mut backend, _) = Answerer::accept(&listener, pair.backend).await;
        assert_eq!(client.head().await.0, 100);
        client.send_body().await;
        backend.expect_body().await;
        backend.send(200, "<end>").await;
        assert_eq!(client.head().await.0, 200);
    })
    .await;
}

#[tokio::test]
async fn early_hints_arrive_at_once_and_in_order() {
    for pair in pairs() {
        let (proxy, listener) = scripted(pair).await;
        let mut client = Asker::begin(&proxy, pair.client, ("accept", "*/*")).await;
        client.send_body().await;
        let (mut backend, _) = Answerer::accept(&listener, pair.backend).await;
        backend.expect_body().await;
        backend.send(103, "<1>").await;
        assert_eq!(client.head().await, (103, "<1>".into()));
        backend.send(103, "<2>").await;
        backend.send(200, "<3>").await;
        assert_eq!(client.head().await, (103, "<2>".into()));
        assert_eq!(client.head().await, (200, "<3>".into()));
    }
}

#[tokio::test]
async fn an_http_1_0_client_gets_no_interim_reply() {
    for pair in http1_client_pairs() {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.wire_over(pair.client).await;
        client.send("GET / HTTP/1.0\r\n\r\n").await;
        let (mut backend, _) = Answerer::accept(&listener, pair.backend).await;
        for status in [100, 103, 103, 200] {
            backend.send(status, "<link>").await;
        }
        assert_eq!(client.head().await.status(), 200);
    }
}

#[tokio::test]
async fn a_body_that_was_never_asked_for_is_not_taken_for_a_request() {
    let (proxy, listener) = scripted(Pair::HTTP1).await;
    let mut client = proxy.wire().await;
    let body = raw_get("/inside-the-body");
    let fields = format!(
        "Host: h\r\nExpect: 100-continue\r\nContent-Length: {}",
        body.len()
    );
    client
        .send(format!("POST / HTTP/1.1\r\n{fields}\r\n\r\n"))
        .await;
    let mut backend = listener.accept().await;
    backend.head().await;
    backend
        .send("HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n")
        .await;
    while client.head().await.status() != 401 {}
    client.send(&body).await;
    client.half_close().await;
    client.ending().await;
    // Whatever the backend still gets belongs to the first request.
    let (rest, _) = backend.read_to_end().await;
    assert!(body.as_bytes().starts_with(&rest));
    assert_eq!(proxy.count("backend_selected_total").await, 1);
}
