//! HTTP/1 connections: old clients, pipelining, split and malformed messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::support::*;

/// Answers with the request's target and body, with a length unless the target is `/chunked`.
fn describing(protocol: Protocol) -> Backend {
    Backend::start(protocol, |request| async {
        let seen = Seen::read(request).await.ok()?;
        let text = [seen.target().as_bytes(), &seen.body].concat();
        let framing = if seen.target() == "/chunked" {
            chunked
        } else {
            full
        };
        Some(response(200, &[], framing(text)))
    })
}

#[tokio::test]
async fn an_http_1_0_client_is_served_and_never_with_chunks() {
    for pair in http1_client_pairs() {
        let backend = describing(pair.backend);
        let proxy = Proxy::start(Config::http([backend.address()]).over(pair)).await;
        for fields in ["", "Host: h\r\n", "Connection: keep-alive\r\n"] {
            let mut client = proxy.wire_over(pair.client).await;
            client
                .send(format!("GET /chunked HTTP/1.0\r\n{fields}\r\n"))
                .await;
            let head = client.head().await;
            assert_eq!(
                (head.status(), head.header("transfer-encoding")),
                (200, None)
            );
            assert_ne!(head.header("connection"), Some("keep-alive"));
            assert_eq!(
                client.read_to_end().await,
                (b"/chunked".into(), Ending::Closed)
            );
        }
    }
}

#[tokio::test]
async fn a_connection_is_kept_or_closed_as_its_client_asks() {
    for pair in http1_client_pairs() {
        let backend = describing(pair.backend);
        let proxy = Proxy::start(Config::http([backend.address()]).over(pair)).await;
        for last in ["HTTP/1.0", "HTTP/1.1\r\nHost: h\r\nConnection: Close"] {
            let mut client = proxy.wire_over(pair.client).await;
            let kept = client
                .exchange("GET /1 HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n")
                .await;
            assert_eq!(
                (kept.text(), kept.header("connection")),
                ("/1", Some("keep-alive"))
            );
            assert_eq!(
                client
                    .exchange(format!("GET /2 {last}\r\n\r\n"))
                    .await
                    .text(),
                "/2"
            );
            assert_eq!(client.ending().await, Ending::Closed);
        }
    }
}

#[tokio::test]
async fn an_http_1_0_client_can_tell_a_broken_body_from_a_whole_one() {
    let (proxy, listener) = scripted(Pair::HTTP1).await;
    let mut client = proxy.wire().await;
    client.send("GET / HTTP/1.0\r\n\r\n").await;
    let mut backend = listener.accept().await;
    backend
        .answer("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nbegun\r\n")
        .await;
    client.read_until("begun").await;
    drop(backend);
    assert_eq!(client.ending().await, Ending::Reset);
}

#[tokio::test]
async fn ten_pipelined_requests_get_ten_replies_in_order() {
    let bodies = [
        ("\r\n", ""),
        ("Content-Length: 2\r\n\r\nab", "ab"),
        (
            "Transfer-Encoding: chunked\r\n\r\n1\r\nc\r\n1\r\nd\r\n0\r\n\r\n",
            "cd",
        ),
        // Old clients send an empty line after a body.
        ("Content-Length: 1\r\n\r\ne\r\n", "e"),
    ];
    for pair in http1_client_pairs() {
        let backend = describing(pair.backend);
        let proxy = Proxy::start(Config::http([backend.address()]).over(pair)).await;
        let mut client = proxy.wire_over(pair.client).await;
        let request = |n: usize| format!("POST /{n} HTTP/1.1\r\nHost: h\r\n{}", bodies[n % 4].0);
        client.send((0..10).map(request).collect::<String>()).await;
        for n in 0..10 {
            assert_eq!(
                client.message().await.text(),
                format!("/{n}{}", bodies[n % 4].1)
            );
        }
    }
}

#[tokio::test]
async fn a_request_pipelined_behind_a_waiting_one_is_kept() {
    let (proxy, backend) = manual(Pair::HTTP1).await;
    let mut client = proxy.wire().await;
    client.send(raw_get("/1")).await;
    let (_, first) = backend.next().await;
    client.send(raw_get("/2")).await;
    assert!(backend.stays_idle().await);
    first.send(ok("1"));
    assert_eq!(backend.answer(ok("2")).await.target(), "/2");
    assert_eq!(client.message().await.text(), "1");
    assert_eq!(client.message().await.text(), "2");
}

/// The pause makes it likely that the proxy reads the parts apart. `framing` has the exact test.
async fn send_in_two(wire: &mut Wire, message: &str, at: usize) {
    let (first, second) = message.split_at(at.min(message.len() - 1));
    wire.send(first).await;
    tokio::time::sleep(Duration::from_millis(1)).await;
    wire.send(second).await;
}

#[tokio::test]
async fn messages_split_at_any_byte_give_the_same_result() {
    let rest =
        "Transfer-Encoding: chunked\r\n\r\n2;x=y\r\nab\r\nA\r\n0123456789\r\n0\r\nT: v\r\n\r\n";
    let request = format!("POST /p HTTP/1.1\r\nHost: h\r\n{rest}");
    let reply = format!("HTTP/1.1 103 E\r\n\r\nHTTP/1.1 200 OK\r\n{rest}");
    at_once(http1_pairs(), async |pair| {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.wire_over(pair.client).await;
        client.send(raw_get("/")).await;
        let mut backend = listener.accept().await;
        backend.answer(raw_ok("")).await;
        client.message().await;
        for at in 1..reply.len() {
            send_in_two(&mut client, &request, at).await;
            let seen = backend.message().await;
            assert_eq!(seen.first_line(), "POST /p HTTP/1.1");
            send_in_two(&mut backend, &reply, at).await;
            assert_eq!(client.head().await.status(), 103);
            for message in [seen, client.message().await] {
                assert_eq!(
                    (message.text(), &*message.trailers),
                    ("ab0123456789", "T: v\r\n")
                );
            }
        }
    })
    .await;
}

#[tokio::test]
async fn a_malformed_request_gets_400_and_no_backend_sees_it_whole() {
    let after_host = [
        "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
        "Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "Content-Length: 1, 2\r\n\r\nab",
        "Content-Length: +5\r\n\r\nhello",
        "Content-Length: 0x5\r\n\r\nhello",
        "Content-Length:\r\n\r\n",
        "Content-Length: 18446744073709551621\r\n\r\nhello",
        "Content-Length : 5\r\n\r\nhello",
        "X-Folded: a\r\n b\r\n\r\n",
        "X-Nul: a\0b\r\n\r\n",
        "X-Return: a\rb\r\n\r\n",
        "Host: other\r\n\r\n",
        "Transfer-Encoding: identity\r\n\r\n",
        "Transfer-Encoding: chunked, gzip\r\n\r\n0\r\n\r\n",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    ];
    let chunks = [
        "zz\r\nhello\r\n0\r\n\r\n",
        "\r\n\r\n",
        "+5\r\nhello\r\n0\r\n\r\n",
        "5\nhello\r\n0\r\n\r\n",
        "5;a\nb\r\nhello\r\n0\r\n\r\n",
        "5\r\nhelloXX0\r\n\r\n",
        "10000000000000005\r\nhello\r\n0\r\n\r\n",
        "5\r\nhello\r\n0\r\nno colon\r\n\r\n",
    ];
    let whole = [
        "GET / HTTP/1.1\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: a b\r\n\r\n",
        "GET /a b HTTP/1.1\r\nHost: h\r\n\r\n",
        "GET relative HTTP/1.1\r\nHost: h\r\n\r\n",
        "POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    ];
    let post = |rest: &str| format!("POST / HTTP/1.1\r\nHost: h\r\n{rest}");
    let mut requests = Vec::from(whole.map(String::from));
    requests.extend(after_host.map(post));
    requests.extend(chunks.map(|body| post(&format!("Transfer-Encoding: chunked\r\n\r\n{body}"))));

    for pair in http1_client_pairs() {
        let complete = Arc::new(AtomicUsize::new(0));
        let count = complete.clone();
        let backend = Backend::start(pair.backend, move |request| {
            let count = count.clone();
            async move {
                Seen::read(request).await.ok()?;
                count.fetch_add(1, Relaxed);
                Some(ok(""))
            }
        });
        let proxy = Proxy::start(Config::http([backend.address()]).over(pair)).await;
        for request in &requests {
            let mut client = proxy.wire_over(pair.client).await;
            let reply = client.exchange(request.clone() + &raw_get("/behind")).await;
            assert!(
                reply.outcome().starts_with("400 bad_request"),
                "{request:?}: {reply:?}"
            );
            assert_eq!(client.ending().await, Ending::Closed, "{request:?}");
        }
        assert_eq!(
            proxy.client(pair.client).await.get("/").await.outcome(),
            "200"
        );
        assert_eq!(complete.load(Relaxed), 1);
        assert_eq!(proxy.count("backend_failures_total").await, 0);
    }
}

#[tokio::test]
async fn connect_is_refused() {
    let (proxy, listener) = scripted(Pair::HTTP1).await;
    let target = listener.address();
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n");
    let reply = proxy.wire().await.exchange(request).await;
    assert_eq!(reply.outcome(), "400 bad_request sent=?0");
    assert!(listener.stays_unvisited().await);
}

#[tokio::test]
async fn a_malformed_reply_becomes_502() {
    let replies = [
        "SSH-2.0-OpenSSH\r\n\r\n",
        "HTTP/1.1 20 OK\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
        "HTTP/1.1 200 OK\r\nno colon\r\n\r\n",
        "HTTP/1.1 101 Unasked\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    ];
    for pair in http1_backend_pairs() {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.client(pair.client).await;
        for reply in replies {
            let pending = client.start(request("POST", "/", &[], empty())).await;
            let mut backend = listener.accept().await;
            backend.answer(reply).await;
            assert_eq!(
                Reply::of(pending).await.outcome(),
                "502 bad_response sent=?1",
                "{reply:?}"
            );
            backend.ending().await;
        }
    }
}

#[tokio::test]
async fn bytes_beyond_a_reply_cost_the_connection_and_reach_nobody() {
    let large = "x".repeat(200 * KIB);
    let chunks = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nmine\r\n0\r\n\r\n";
    let forged = raw_ok("forged");
    for pair in http1_backend_pairs() {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.client(pair.client).await;
        for (body, with_it, later) in [
            ("mine", raw_ok("mine") + &forged, ""),
            ("mine", chunks.to_owned() + &forged, ""),
            (&large, raw_ok(&large) + &forged, ""),
            ("mine", raw_ok("mine"), &forged),
        ] {
            let reply = tokio::spawn(Reply::of(client.start_get("/").await));
            let mut backend = listener.accept().await;
            backend.answer(with_it).await;
            assert_same(&reply.await.unwrap().body, body.as_bytes());
            if !later.is_empty() {
                backend.send(later).await;
            }
            backend.ending().await;
        }
    }
}

#[tokio::test]
async fn a_backend_connection_that_was_logged_in_serves_no_other_client() {
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(Config::http([backend.address()]).in_turn().reusing()).await;
    let mut client = proxy.client(Http1).await;
    client
        .get_with("/", &[("authorization", "Negotiate dGlja2V0")])
        .await;
    proxy.get("/").await;
    assert_eq!(backend.connections(), 2);
}
