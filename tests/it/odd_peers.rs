//! Clients and backends that bend the rules in ways that have one meaning.

use futures_util::future::join_all;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::support::*;

#[tokio::test]
async fn a_response_with_one_meaning_is_repaired_and_its_connection_dropped() {
    const CHUNKS: &str = "2\r\nok\r\n0\r\n\r\n";
    let cases = [
        ("1.1", "X-A: a\r\n \t b\r\nContent-Length: 2", "ok"),
        ("1.1", "X-A: a b\r\nContent-Length:\r\n 2", "ok"),
        (
            "1.1",
            "X-A: a b\r\nContent-Length: 9\r\nTransfer-Encoding: chunked",
            CHUNKS,
        ),
        (
            "1.1",
            "X-A: a b\r\nTransfer-Encoding: chunked\r\nContent-Length: no",
            CHUNKS,
        ),
        (
            "1.1",
            "X-A: a b\r\nTransfer-Encoding: identity\r\nContent-Length: 2",
            "ok",
        ),
        (
            "1.1",
            "X-A: a b\r\nTransfer-Encoding: chunked",
            "2\nok\n0\n\n",
        ),
        (
            "1.0",
            "X-A: a b\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked",
            CHUNKS,
        ),
    ];
    for pair in [Pair::HTTP1, Pair::HTTP2_TO_1] {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.client(pair.client).await;
        for (version, fields, body) in cases {
            println!("--- {fields:?}");
            let reply = client.start_get("/").await;
            let mut backend = listener.accept().await;
            (backend.answer(format!("HTTP/{version} 200 OK\r\n{fields}\r\n\r\n{body}"))).await;
            let reply = Reply::of(reply).await;
            assert_eq!((reply.text(), reply.header("x-a")), ("ok", Some("a b")));
            backend.ending().await;
        }
        assert_eq!(proxy.count("failures_total").await, 0);
    }
}

#[tokio::test]
async fn probes_take_every_reply_that_traffic_takes_even_before_the_request_is_read() {
    for reply in [
        "HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok",
        "HTTP/1.1  200  OK\nX-A : a\n b\nContent-Length: 9\nTransfer-Encoding: chunked\n\n2\nok\n0\n\n",
    ] {
        let script =
            Listener::bind().serve(move |mut wire| async move { drop(wire.offer(reply).await) });
        let config = Config::http([script.address()]).pool("timeouts.idle = '0s'");
        let health = "health = { path = '/', expect_body = 'ok', interval = '1ms', timeout = '1m', fall = 1 }";
        let proxy = Proxy::start(config.pool(health)).await;
        eventually("many probes", async || script.connections() > 200).await;
        assert_eq!(proxy.get("/").await.text(), "ok");
        assert!(!proxy.log().contains("backend is down"), "{}", proxy.log());
    }
}

#[tokio::test]
async fn a_raw_target_is_escaped_only_where_http2_needs_that() {
    let cases: [(&[u8], &str); 4] = [
        (b"/s?q=\xd6\xd0\xce\xc4", "/s?q=%D6%D0%CE%C4"),
        (b"/caf\xe9?a=%20", "/caf%E9?a=%20"),
        (br#"/?filter={"id":1}"#, "/?filter={%22id%22:1}"),
        (b"/<a>`", "/%3Ca%3E%60"),
    ];
    let ((http1, listener), (http2, backend)) =
        (scripted(Pair::HTTP1).await, manual(Pair::HTTP1_TO_2).await);
    for (target, escaped) in cases {
        let line = [b"GET ", target, b" HTTP/1.1\r\n"].concat();
        let request = [&line[..], b"Host: h\r\n\r\n"].concat();
        let mut client = http1.wire().await;
        client.send(&request).await;
        listener.accept().await.expect(line).await;

        let mut client = http2.wire().await;
        client.send(&request).await;
        assert_eq!(backend.answer(ok("")).await.target(), escaped);
        assert_eq!(client.message().await.status(), 200);
    }
    let bad_method = b"G\xc9T /\xe9 HTTP/1.1\r\nHost: h\r\n\r\n";
    assert_eq!(http1.wire().await.exchange(bad_method).await.status(), 400);
}

#[tokio::test]
async fn empty_lines_before_a_request_are_dropped_as_they_come() {
    let backend = Backend::named(Http1, "a");
    let config = Config::http([backend.address()]).frontend("max_header_size = '1KiB'");
    let proxy = Proxy::start(config).await;
    let mut client = proxy.wire().await;
    for ending in ["\n", "\r\n"] {
        client.send(ending.repeat(60_000)).await;
        assert_eq!(client.exchange(raw_get("/")).await.text(), "a");
    }
}

#[tokio::test]
async fn an_upgrade_is_asked_for_in_the_usual_letter_case() {
    let (proxy, listener) = scripted(Pair::HTTP1).await;
    let mut client = proxy.wire().await;
    let fields = "Connection: upgrade\r\nUpgrade: websocket\r\n\r\n";
    (client.send(format!("GET / HTTP/1.1\r\nHost: h\r\n{fields}"))).await;
    let mut backend = listener.accept().await;
    let request = backend.answer(format!("HTTP/1.1 101 Go\r\n{fields}")).await;
    for message in [request, client.head().await] {
        assert_eq!(message.header("connection"), Some("Upgrade"));
    }
}

const LAST_REQUESTS: [&str; 2] = [
    "GET / HTTP/1.0\r\n\r\n",
    "GET / HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n",
];

#[tokio::test]
async fn a_client_that_half_closes_after_its_last_request_gets_the_reply() {
    for pair in pairs_where(|pair| !pair.client.is_http2() && pair.backend == Http1) {
        let (proxy, listener) = scripted(pair).await;
        for request in LAST_REQUESTS {
            let mut client = proxy.wire_over(pair.client).await;
            client.send(request).await;
            client.half_close().await;
            let mut backend = listener.accept().await;
            let head = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 4\r\n\r\n";
            backend.answer(format!("{head}be")).await;
            assert_eq!(client.head().await.status(), 200);
            assert!(backend.stays_silent().await);
            backend.send("en").await;
            client.expect("been").await;
        }
    }
}

#[tokio::test]
async fn a_half_closed_client_is_gone_if_no_reply_begins_or_it_takes_none() {
    let (proxy, listener) = scripted(Pair::HTTP1).await;
    for (request, reply) in LAST_REQUESTS
        .into_iter()
        .zip(["", "HTTP/1.1 200 OK\r\n\r\n"])
    {
        let mut client = proxy.wire().await;
        client.send(request).await;
        let mut backend = listener.accept().await;
        drop(client);
        backend.answer(reply).await;
        backend.ending().await;
    }
    proxy.wait_for_failures("client_gone", 2).await;
}

#[tokio::test]
async fn clients_wait_for_a_unix_socket_whose_backlog_is_full() {
    let folder = Folder::new();
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
    (socket.bind(&SockAddr::unix(folder.path("app.sock")).unwrap())).unwrap();
    socket.listen(16).unwrap();
    let config = Config::http(["unix:app.sock"]).pool("timeouts.connect = '1m'");
    let proxy = folder.start(config).await;
    let replies = join_all((0..40).map(|_| proxy.get("/")));
    let serve = async {
        proxy.wait_for_metric("backend_active", 40).await;
        let listener = tokio::net::UnixListener::from_std(socket.into()).unwrap();
        for _ in 0..40 {
            let (stream, _) = soon(listener.accept()).await.unwrap();
            tokio::spawn(serve_http(Http1, stream, |_| async { ok("a") }));
        }
    };
    let (replies, ()) = tokio::join!(replies, serve);
    assert!(replies.iter().all(|reply| reply.text() == "a"));
}

#[tokio::test]
async fn a_bad_preface_after_alpn_gets_a_clean_close() {
    let pair = Pair {
        client: Http2Tls,
        backend: Http1,
    };
    let (proxy, _listener) = scripted(pair).await;
    let mut client = proxy.wire_over(Http2Tls).await;
    client.send("INVALID CONNECTION PREFACE\r\n\r\n").await;
    let (said, ending) = client.read_to_end().await;
    assert!(!said.starts_with(b"HTTP/"));
    assert_eq!(ending, Ending::Closed);
}
