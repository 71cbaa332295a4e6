//! Limits on sizes and counts: all is well up to each, and past it comes a clear refusal.

use crate::support::*;

fn padded(start: &str, size: usize) -> String {
    let padding = "p".repeat(size - start.len() - "X-Pad: \r\n\r\n".len());
    format!("{start}X-Pad: {padding}\r\n\r\n")
}

const LIMITS: [(&str, usize); 2] = [("", 64 * KIB), ("max_header_size = '4KiB'", 4 * KIB)];

#[tokio::test]
async fn an_http1_request_head_may_be_exactly_as_large_as_the_limit() {
    for (setting, limit) in LIMITS {
        let (proxy, backend) = manual_with(Pair::HTTP1, |config| config.frontend(setting)).await;
        let mut client = proxy.wire().await;
        client
            .send(padded("GET / HTTP/1.1\r\nHost: h\r\n", limit))
            .await;
        backend.answer(ok("")).await;
        assert_eq!(client.message().await.outcome(), "200");
        let reply = client
            .exchange(padded("GET / HTTP/1.1\r\nHost: h\r\n", limit + 1))
            .await;
        assert_eq!(reply.outcome(), "431 headers_too_large sent=?0");
        assert_eq!(client.ending().await, Ending::Closed);
    }
}

#[tokio::test]
async fn large_heads_pass_and_larger_ones_are_refused() {
    let (fits, too_large) = ("v".repeat(60 * KIB), "v".repeat(70 * KIB));
    for pair in pairs() {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client
            .start(request("GET", "/", &[("x-big", &fits)], empty()))
            .await;
        let seen = backend
            .answer(response(200, &[("x-big", &fits)], empty()))
            .await;
        assert!(seen.header("x-big") == Some(&fits));
        assert!(Reply::of(pending).await.header("x-big") == Some(&fits));

        let pending = client.start(request("POST", "/", &[], empty())).await;
        backend
            .answer(response(200, &[("x-big", &too_large)], empty()))
            .await;
        assert_eq!(
            Reply::of(pending).await.outcome(),
            "502 bad_response sent=?1"
        );

        assert_eq!(
            client.get_with("/", &[("x-big", &too_large)]).await.status,
            431
        );
    }
}

#[tokio::test]
async fn a_head_of_many_small_fields_passes() {
    let fields: String = (0..200).map(|n| format!("X-{n}: v\r\n")).collect();
    let (proxy, listener) = scripted(Pair::HTTP1).await;
    let mut client = proxy.wire().await;
    client
        .send(format!("GET / HTTP/1.1\r\nHost: h\r\n{fields}\r\n"))
        .await;
    let reply = format!("HTTP/1.1 204 No Content\r\n{fields}\r\n");
    assert!(
        listener
            .accept()
            .await
            .answer(reply)
            .await
            .head
            .contains(&fields)
    );
    assert!(client.head().await.head.contains(&fields));
}

#[tokio::test]
async fn endless_chunk_lines_and_trailers_are_refused() {
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(Config::http([backend.address()])).await;
    let head = "POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n";
    for (start, status) in [("1;extension=", 400), ("0\r\nX-Trailer: ", 431)] {
        let request = format!("{head}{start}{}", "v".repeat(70 * KIB));
        assert_eq!(proxy.wire().await.exchange(request).await.status(), status);
    }
}

#[tokio::test]
async fn max_body_refuses_a_declared_length_before_any_backend_is_asked() {
    for pair in pairs() {
        let backend = Backend::echo(pair.backend);
        let config = Config::http([backend.address()]).over(pair);
        let proxy = Proxy::start(config.frontend("max_body = '1KiB'")).await;
        for size in [KIB + 1, 8 * MIB] {
            let reply = proxy
                .client(pair.client)
                .await
                .post("/", full(vec![0; size]))
                .await;
            assert_eq!(reply.outcome(), "413 body_too_large sent=?0");
        }
        assert_eq!(backend.connections(), 0);
        for framing in [full, chunked] {
            let reply = proxy
                .client(pair.client)
                .await
                .post("/", framing(noise(KIB)))
                .await;
            assert_same(&reply.body, &noise(KIB));
        }
    }
}

#[tokio::test]
async fn max_body_cuts_a_body_of_unknown_length() {
    for pair in pairs() {
        let (proxy, backend) =
            manual_with(pair, |config| config.frontend("max_body = '1KiB'")).await;
        let mut client = proxy.client(pair.client).await;
        let (feed, body) = streamed();
        let pending = client.start(request("POST", "/", &[], body)).await;
        feed.send(noise(KIB)).await;
        let (request, _responder) = backend.next_head().await;
        feed.send("!").await;
        drop(feed);
        assert_eq!(
            Reply::of(pending).await.outcome(),
            "413 body_too_large sent=?1"
        );
        Seen::read(request).await.unwrap_err();
    }
}

#[tokio::test]
async fn a_routes_max_body_wins_whether_larger_or_smaller() {
    let backend = Backend::echo(Http1);
    let config = Config::http([backend.address()])
        .frontend("max_body = '2KiB'")
        .route("path = '/small'\npool = 'app'\nmax_body = '1KiB'")
        .route("path = '/large'\npool = 'app'\nmax_body = '4KiB'");
    let proxy = Proxy::start(config).await;
    for (path, limit) in [("/small", KIB), ("/", 2 * KIB), ("/large", 4 * KIB)] {
        let mut client = proxy.client(Http1).await;
        assert_eq!(client.post(path, full(noise(limit))).await.status, 200);
        assert_eq!(client.post(path, full(noise(limit + 1))).await.status, 413);
    }
}
