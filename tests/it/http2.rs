//! What is particular to HTTP/2: streams, their limits, and GOAWAY.

use futures_util::future::join_all;
use h2::Reason;

use crate::support::*;

const MAX_STREAMS: u32 = 256;

fn http2_client_pairs() -> impl Iterator<Item = Pair> {
    pairs_where(|pair| pair.client.is_http2())
}

#[tokio::test]
async fn streams_are_served_side_by_side_and_answered_in_any_order() {
    for pair in http2_client_pairs() {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.client(pair.client).await;
        let (mut replies, mut calls) = (Vec::new(), Vec::new());
        for n in 0..20 {
            replies.push(Reply::of(client.start_get(&format!("/{n}")).await));
            calls.push(backend.next().await);
        }
        for (seen, responder) in calls.into_iter().rev() {
            responder.send(ok(seen.target().to_owned()));
        }
        for (n, reply) in join_all(replies).await.iter().enumerate() {
            assert_eq!(reply.text(), format!("/{n}"));
        }
        // On HTTP/2, one with large windows and one with small ones.
        assert_eq!(
            backend.connections(),
            if pair.backend.is_http2() { 2 } else { 20 }
        );
    }
}

#[tokio::test]
async fn a_reset_stream_cancels_its_request_and_no_other() {
    for pair in http2_client_pairs() {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.client(pair.client).await;
        let (kept, (_, keeps)) = (client.start_get("/").await, backend.next().await);
        let (reset, (_, loses)) = (client.start_get("/").await, backend.next().await);
        drop(reset);
        loses.cancelled().await;
        keeps.send(ok("kept"));
        assert_eq!(Reply::of(kept).await.text(), "kept");
    }
}

/// Feeds a body until nobody takes more, and says how much that was.
async fn fill(feed: &Feed) -> usize {
    let mut sent = 0;
    while !stays_pending(feed.offer(noise(64 * KIB))).await {
        sent += 64 * KIB;
        assert!(sent < 64 * MIB, "there is no backpressure");
    }
    sent
}

#[tokio::test]
async fn a_reply_that_is_never_read_holds_up_no_other() {
    at_once(
        pairs_where(|pair| pair.client.is_http2() || pair.backend.is_http2()),
        async |pair| {
            let (proxy, backend) = manual_with(pair, Config::in_turn).await;
            let mut client = proxy.client(pair.client).await;
            let pending = client.start_get("/unread").await;
            let (feed, body) = streamed();
            backend.answer(response(200, &[], body)).await;
            let _unread = pending.await.unwrap();
            fill(&feed).await;

            let mut other = proxy.client(pair.client).await;
            for client in [&mut other]
                .into_iter()
                .chain(pair.client.is_http2().then_some(&mut client))
            {
                let pending = client.start_get("/").await;
                backend.answer(ok(noise(3 * MIB))).await;
                assert_same(&Reply::of(pending).await.body, &noise(3 * MIB));
            }
        },
    )
    .await;
}

#[tokio::test]
async fn an_upload_that_is_never_read_holds_up_no_other() {
    at_once(http2_client_pairs(), async |pair| {
        let (proxy, listener) = scripted(pair).await;
        let _backend = listener.serve(move |wire| async move {
            let handler = |request: http::Request<_>| async {
                if request.uri().path() == "/unread" {
                    std::future::pending::<()>().await;
                }
                Ok::<_, hyper::Error>(ok(Seen::read(request).await?.body))
            };
            let service = hyper::service::service_fn(handler);
            let io = hyper_util::rt::TokioIo::new(wire.stream);
            // By default, one unread stream would use up the backend's own connection window.
            let mut builder =
                hyper_util::server::conn::auto::Builder::new(hyper_util::rt::TokioExecutor::new());
            builder
                .http2()
                .initial_connection_window_size(16 * MIB as u32);
            let _ = builder.serve_connection(io, service).await;
        });
        let mut client = proxy.client(pair.client).await;
        let (feed, body) = streamed();
        let _pending = client.start(request("POST", "/unread", &[], body)).await;
        fill(&feed).await;
        assert_same(
            &client.post("/", full(noise(3 * MIB))).await.body,
            &noise(3 * MIB),
        );
    })
    .await;
}

#[tokio::test]
async fn many_tiny_frames_reach_a_reader_that_starts_late() {
    const PIECES: usize = 5000;
    let pair = Pair::HTTP1_TO_2;
    let (proxy, backend) = manual(pair).await;
    let mut client = proxy.client(pair.client).await;
    let pending = client.start_get("/").await;
    let (feed, body) = streamed();
    backend.answer(response(200, &[], body)).await;
    let unread = pending.await.unwrap();
    let filled = fill(&feed).await;
    let chatter = tokio::spawn(async move {
        for _ in 0..PIECES {
            feed.send("tiny").await;
        }
    });
    let reply = Reply::read(unread).await.unwrap();
    chatter.await.unwrap();
    assert_eq!(reply.body.len(), filled + 4 * PIECES);
}

#[tokio::test]
async fn a_backends_stream_limit_does_not_limit_the_pool() {
    let (proxy, listener) = scripted(Pair::HTTP2).await;
    let (sender, mut calls) = tokio::sync::mpsc::unbounded_channel();
    let _backend = listener.serve(move |wire| {
        let sender = sender.clone();
        async move {
            let mut builder = h2::server::Builder::new();
            let handshake = builder
                .max_concurrent_streams(2)
                .handshake::<_, bytes::Bytes>(wire.stream);
            let mut connection = handshake.await.unwrap();
            while let Some(Ok(call)) = connection.accept().await {
                sender.send(call).unwrap();
            }
        }
    });
    let mut client = proxy.client(Http2).await;
    let mut open = Vec::new();
    for _ in 0..5 {
        open.push((
            client.start_get("/").await,
            soon(calls.recv()).await.unwrap(),
        ));
    }
    for (pending, (_, mut responder)) in open {
        responder
            .send_response(http::Response::new(()), true)
            .unwrap();
        assert_eq!(Reply::of(pending).await.outcome(), "200");
    }
}

#[tokio::test]
async fn a_stream_past_the_announced_limit_is_refused() {
    let (proxy, _backend) = manual(Pair::HTTP2_TO_1).await;
    let mut client = proxy.wire().await;
    let settings = client.greet_http2_server().await;
    let announced = |id: u8| {
        let index = settings.payload.chunks(6).position(|s| s[..2] == [0, id])?;
        Some(settings.number(index * 6 + 2))
    };
    assert_eq!(announced(3), Some(MAX_STREAMS), "concurrent streams");
    assert!(
        announced(6).unwrap() <= 128 * KIB as u32,
        "header list size"
    );

    for n in 0..=MAX_STREAMS {
        client.send_frame(RawFrame::get(2 * n + 1, "/")).await;
    }
    let reset = client.frame_of(RawFrame::RST_STREAM).await;
    assert_eq!(
        (reset.stream, reset.number(0).into()),
        (2 * MAX_STREAMS + 1, Reason::REFUSED_STREAM)
    );
    proxy
        .wait_for_metric("backend_active", MAX_STREAMS.into())
        .await;
    drop(client);
    proxy.wait_until_idle().await;
}

#[tokio::test]
async fn a_flood_of_resets_ends_the_connection_and_others_are_served() {
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(Config::http([backend.address()])).await;
    let mut client = proxy.wire().await;
    client.greet_http2_server().await;
    let flood = (0..5000).flat_map(|n| {
        let frames = [
            RawFrame::get(2 * n + 1, "/"),
            RawFrame::reset(2 * n + 1, Reason::CANCEL),
        ];
        frames.into_iter().flat_map(|frame| frame.encode())
    });
    // The proxy may hang up before it has read them all.
    let _ = soon(client.offer(flood.collect::<Vec<u8>>())).await;
    client.read_to_end().await;
    assert_eq!(proxy.get("/").await.text(), "a");
    proxy.wait_until_idle().await;
}

#[tokio::test]
async fn a_malformed_stream_never_reaches_an_http1_backend_whole() {
    let (proxy, listener) = scripted(Pair::HTTP2_TO_1).await;
    let (sender, mut complete) = tokio::sync::mpsc::unbounded_channel();
    let _backend = Backend::on(listener, Http1, move |request| {
        let sender = sender.clone();
        async move {
            sender.send(Seen::read(request).await.ok()?.uri).unwrap();
            Some(ok(""))
        }
    });
    for (method, path, fields) in [
        ("POST", "/short", &[("content-length", "5")][..]),
        ("POST", "/long", &[("content-length", "3")]),
        (
            "POST",
            "/two",
            &[("content-length", "4"), ("content-length", "0")],
        ),
        ("POST", "/coded", &[("transfer-encoding", "chunked")]),
        ("POST", "/hop", &[("connection", "close")]),
        ("POST", "/value", &[("x", "a\r\nx-injected: 1")]),
        ("POST", "/a b", &[]),
        ("POST /a", "/method", &[]),
    ] {
        let mut client = proxy.wire().await;
        client.greet_http2_server().await;
        let data = RawFrame::new(RawFrame::DATA, RawFrame::END_STREAM, 1, "body");
        client
            .send(
                [
                    RawFrame::request(1, 0, method, path, fields).encode(),
                    data.encode(),
                ]
                .concat(),
            )
            .await;
        let verdicts = [RawFrame::HEADERS, RawFrame::RST_STREAM, RawFrame::GOAWAY];
        while !verdicts.contains(&client.frame().await.kind) {}
    }
    proxy.get("/sound").await;
    assert_eq!(complete.recv().await.unwrap(), "/sound");
}

#[tokio::test]
async fn a_drain_sends_goaway_in_two_steps_and_serves_the_stream_between() {
    let (mut proxy, backend) = manual(Pair::HTTP2_TO_1).await;
    let mut client = proxy.wire().await;
    client.greet_http2_server().await;
    client.send_frame(RawFrame::get(1, "/before")).await;
    let (_, before) = backend.next().await;

    proxy.signal(Signal::SIGTERM);
    let warning = client.frame_of(RawFrame::GOAWAY).await;
    assert_eq!((warning.number(0), warning.number(4)), (i32::MAX as u32, 0));
    let ping = client.frame_of(RawFrame::PING).await;
    client.send_frame(RawFrame::get(3, "/between")).await;
    client
        .send_frame(RawFrame {
            flags: RawFrame::ACK,
            ..ping
        })
        .await;
    let last = client.frame_of(RawFrame::GOAWAY).await;
    assert_eq!((last.number(0), last.number(4)), (3, 0));

    backend.answer(ok("between")).await;
    assert_eq!(client.frame_of(RawFrame::DATA).await.payload, b"between");
    before.send(ok("before"));
    while client.frame_of(RawFrame::DATA).await.payload != b"before" {}
    client.read_to_end().await;
    drop(client);
    assert!(proxy.wait_for_exit().await.success());
}

#[tokio::test]
async fn a_short_body_never_leaves_a_backend_waiting_for_the_next_request() {
    let (proxy, listener) = scripted(Pair::HTTP2_TO_1).await;
    let mut client = proxy.wire().await;
    client.greet_http2_server().await;
    // With no window for the reply, the stream outlives the error that its trailers cause.
    let no_window = [0, 4, 0, 0, 0, 0];
    for frame in [
        RawFrame::new(RawFrame::SETTINGS, 0, 0, no_window),
        RawFrame::request(1, 0, "POST", "/", &[("content-length", "99999")]),
        RawFrame::new(RawFrame::DATA, 0, 1, "hi"),
    ] {
        client.send_frame(frame).await;
    }
    let mut backend = listener.accept().await;
    backend.head().await;
    backend.expect("hi").await;
    backend.send(raw_ok("early")).await;
    client.frame_of(RawFrame::HEADERS).await;

    // Streams that depend on themselves use up the resets that `h2` will send.
    for stream in (3u32..).step_by(2).take(1024) {
        let on_itself = [&stream.to_be_bytes()[..], &[1]].concat();
        (client.send_frame(RawFrame::new(RawFrame::PRIORITY, 0, stream, on_itself))).await;
        client.frame_of(RawFrame::RST_STREAM).await;
    }
    (client.send_frame(RawFrame::headers(1, RawFrame::END_STREAM, &[("t", "1")]))).await;
    assert!(!backend.has_more().await);
}

#[tokio::test]
async fn spaces_around_a_value_do_not_get_it_past_a_route() {
    let route = "headers = { x-tenant = 'acme' }\nrespond = { status = 403, body = 'routed' }";
    let (proxy, _backend) = manual_with(Pair::HTTP2_TO_1, |config| config.route(route)).await;
    let mut client = proxy.wire().await;
    client.greet_http2_server().await;
    let fields = [("x-tenant", " acme\t")];
    (client.send_frame(RawFrame::request(
        1,
        RawFrame::END_STREAM,
        "GET",
        "/",
        &fields,
    )))
    .await;
    assert_eq!(client.frame_of(RawFrame::DATA).await.payload, b"routed");
}

#[tokio::test]
async fn a_head_that_is_too_large_is_refused_in_the_form_that_was_asked_for() {
    let limit = |config: Config| config.frontend("max_header_size = '4KiB'");
    let (proxy, _backend) = manual_with(Pair::HTTP2, limit).await;
    let (mut client, large) = (proxy.client(Http2).await, "x".repeat(5000));
    let head = (client.send(request("HEAD", "/", &[("large", &large)], empty()))).await;
    assert_eq!((head.status.as_u16(), head.text()), (431, ""));
    let fields = [("content-type", "application/grpc"), ("large", &large)];
    let call = client.send(request("POST", "/", &fields, empty())).await;
    assert_eq!(call.header("grpc-status"), Some("8"));
}

#[tokio::test]
async fn a_backend_is_sent_no_stream_before_it_has_said_how_many_it_takes() {
    let (proxy, listener) = scripted(Pair::HTTP2).await;
    let mut client = proxy.client(Http2).await;
    let _waiting = client.start_get("/").await;
    let mut backend = listener.accept().await;
    backend.read_until("SM\r\n\r\n").await;
    assert!(stays_pending(backend.frame_of(RawFrame::HEADERS)).await);
    (backend.send_frame(RawFrame::new(RawFrame::SETTINGS, 0, 0, []))).await;
    assert_eq!(backend.frame_of(RawFrame::HEADERS).await.stream, 1);
}

#[tokio::test]
async fn a_drain_lets_a_slow_client_read_what_the_kernel_still_holds() {
    const SIZE: usize = 200 * KIB;
    let (proxy, backend) = manual(Pair::HTTP2_TO_1).await;
    let mut client = proxy.wire().await;
    client.greet_http2_server().await;
    let more_window = |stream| RawFrame::new(RawFrame::WINDOW_UPDATE, 0, stream, [0, 64, 0, 0]);
    for frame in [RawFrame::get(1, "/"), more_window(0), more_window(1)] {
        client.send_frame(frame).await;
    }
    let (_, responder) = backend.next().await;
    proxy.signal(Signal::SIGTERM);
    let ping = client.frame_of(RawFrame::PING).await;
    (client.send_frame(RawFrame::new(
        RawFrame::PING,
        RawFrame::ACK,
        0,
        ping.payload,
    )))
    .await;
    client.frame_of(RawFrame::GOAWAY).await;

    responder.send(ok(noise(SIZE)));
    proxy.wait_for_metric("backend_active", 0).await;
    let mut body = Vec::new();
    while body.len() < SIZE {
        client.send_frame(more_window(0)).await;
        body.extend(client.frame_of(RawFrame::DATA).await.payload);
    }
    assert_same(&body, &noise(SIZE));
}

#[tokio::test]
async fn a_backend_that_accepts_a_request_early_gets_the_rest_of_it_until_it_resets() {
    let (proxy, listener) = scripted(Pair::HTTP1_TO_2).await;
    let mut client = proxy.wire().await;
    (client.send("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 99999\r\n\r\nstart")).await;
    let mut backend = listener.accept().await;
    backend.greet_http2_client().await;
    let stream = backend.frame_of(RawFrame::DATA).await.stream;
    let accepted = RawFrame::headers(stream, RawFrame::END_STREAM, &[(":status", "200")]);
    backend.send_frame(accepted).await;
    assert_eq!(client.message().await.status(), 200);
    client.send("rest").await;
    assert_eq!(backend.frame_of(RawFrame::DATA).await.payload, b"rest");
    backend
        .send_frame(RawFrame::reset(stream, Reason::NO_ERROR))
        .await;
    proxy.wait_for_metric("backend_active", 0).await;
}

#[tokio::test]
async fn an_upload_that_was_accepted_early_arrives_to_its_last_byte() {
    let (proxy, backend) = manual(Pair::HTTP1_TO_2).await;
    let (mut client, upload) = (proxy.wire().await, noise(70_000));
    (client.send("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 70000\r\n\r\n")).await;
    client.send(&upload[..69_996]).await;
    let (request, responder) = backend.next_head().await;
    responder.send(ok(""));
    assert_eq!(client.message().await.status(), 200);
    let mut body = request.into_body();
    expect_data(&mut body, &upload[..69_996]).await;
    client.send(&upload[69_996..]).await;
    assert_same(&read_body(body).await.unwrap().0, &upload[69_996..]);
}
