//! What sharing a backend connection must never do: fail, stall or log in another client.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::join_all;
use h2::Reason;

use crate::support::*;

const GRPC: &[(&str, &str)] = &[("content-type", "application/grpc"), ("te", "trailers")];

#[tokio::test]
async fn a_request_that_could_close_a_connection_gets_one_of_its_own() {
    let cookie = "c".repeat(20_000);
    // HPACK takes over three bytes for each of these.
    let expanding = "\u{e9}".repeat(1500);
    let many: String = (0..200).map(|n| format!("X-{n}: 1\r\n")).collect();
    for fields in [
        format!("Cookie: {cookie}\r\n"),
        format!("X: {expanding}\r\n"),
        many,
        "Transfer-Encoding: chunked\r\n\r\n0\r\nX-Trailer: 1\r\n".into(),
    ] {
        let (proxy, listener) = scripted_with(Pair::HTTP1_TO_2, Config::in_turn).await;
        let mut other = proxy.client(Http1).await;
        let reply = other.start(request("POST", "/", &[], full("x"))).await;
        let mut shared = listener.accept().await;
        shared.greet_http2_client().await;
        let stream = shared.frame_of(RawFrame::DATA).await.stream;

        let mut odd = proxy.wire().await;
        (odd.send(format!("POST / HTTP/1.1\r\nHost: h\r\n{fields}\r\n"))).await;
        let mut own = listener.accept().await;
        own.greet_http2_client().await;
        own.frame_of(RawFrame::HEADERS).await;
        own.reset();
        assert_eq!(odd.message().await.status(), 502);

        let accepted = RawFrame::headers(stream, RawFrame::END_STREAM, &[(":status", "200")]);
        shared.send_frame(accepted).await;
        assert_eq!(Reply::of(reply).await.outcome(), "200");
    }
}

#[tokio::test]
async fn uploads_that_a_backend_leaves_unread_hold_up_nobody_else() {
    // hyper's connection window is 1 MiB.
    for (count, size, fields) in [
        (1, 3 * MIB, &[][..]),
        (1, 3 * MIB, GRPC),
        (90, 16 * KIB, &[]),
    ] {
        let (proxy, backend) = manual_with(Pair::HTTP2, Config::in_turn).await;
        let (mut greedy, mut unread) = (proxy.client(Http2).await, Vec::new());
        for _ in 0..count {
            let reply = greedy
                .start(request("POST", "/", fields, full(noise(size))))
                .await;
            unread.push((reply, backend.next_head().await));
        }
        for size in [10, 100 * KIB] {
            let mut other = proxy.client(Http2).await;
            let post = other.send(request("POST", "/", fields, full(noise(size))));
            let (reply, seen) = tokio::join!(post, backend.answer(ok("")));
            assert_eq!((reply.outcome(), seen.body.len()), ("200".into(), size));
        }
    }
}

#[tokio::test]
async fn a_silent_connection_is_found_and_its_request_sent_on_a_new_one() {
    let (proxy, listener) = scripted_with(Pair::HTTP1_TO_2, Config::in_turn).await;
    let mut client = proxy.client(Http1).await;
    let mut backends = Vec::new();
    for _ in 0..2 {
        let reply = client.start_get("/").await;
        let mut backend = listener.accept().await;
        backend.greet_http2_client().await;
        let stream = backend.frame_of(RawFrame::HEADERS).await.stream;
        let head = RawFrame::headers(stream, RawFrame::END_STREAM, &[(":status", "200")]);
        backend.send_frame(head).await;
        assert_eq!(Reply::of(reply).await.outcome(), "200");
        // It stays open, and never says another word.
        backends.push(backend);
    }
    assert_eq!(proxy.count("backend_failures_total").await, 0);
}

#[tokio::test]
async fn a_backend_that_sends_no_data_is_pinged_twice_at_most() {
    let (proxy, listener) = scripted_with(Pair::HTTP2, Config::in_turn).await;
    let mut client = proxy.client(Http2).await;
    let mut calls = vec![client.start_get("/").await];
    let mut backend = listener.accept().await;
    backend.greet_http2_client().await;
    for _ in 0..2 {
        let ping = backend.frame_of(RawFrame::PING).await.payload;
        (backend.send_frame(RawFrame::new(RawFrame::PING, RawFrame::ACK, 0, ping))).await;
        calls.push(client.start_get("/").await);
    }
    // The third request could not be tested with a ping, so it does not go there.
    listener.accept().await;
}

#[tokio::test]
async fn a_reset_call_gets_the_status_that_grpc_gives_its_code() {
    let codes = [
        (Reason::CANCEL, "1", 0),
        (Reason::ENHANCE_YOUR_CALM, "8", 1),
        (Reason::INTERNAL_ERROR, "13", 1),
    ];
    for (code, status, blame) in codes {
        for responds in [false, true] {
            let (proxy, listener) = scripted(Pair::HTTP2).await;
            let mut client = proxy.client(Http2).await;
            let reply = client.start(request("POST", "/", GRPC, empty())).await;
            let mut backend = listener.accept().await;
            backend.greet_http2_client().await;
            let stream = backend.frame_of(RawFrame::HEADERS).await.stream;
            let reply = if responds {
                (backend.send_frame(RawFrame::headers(stream, 0, &[(":status", "200")]))).await;
                let head = reply.await.unwrap();
                backend.send_frame(RawFrame::reset(stream, code)).await;
                Reply::read(head).await.unwrap().trailers
            } else {
                backend.send_frame(RawFrame::reset(stream, code)).await;
                Reply::of(reply).await.headers
            };
            assert_eq!(reply["grpc-status"], status);
            assert_eq!(proxy.count("backend_failures_total").await, blame);
        }
    }
}

/// Logs a connection in with two requests, as NTLM does, and from then on answers with the user.
fn login_server() -> Server {
    Listener::bind().serve(|wire| {
        let step = Arc::new(AtomicUsize::new(0));
        serve_http(Http1, wire.stream, move |request| {
            let said = only_value(request.headers(), "authorization");
            let (from, to) = match said {
                Some("NTLM hello") => (0, 1),
                Some("NTLM proof") => (1, 2),
                _ => (0, 0),
            };
            let _ = step.compare_exchange(from, to, Relaxed, Relaxed);
            let status = if step.load(Relaxed) == 2 { 200 } else { 401 };
            async move { response(status, &[], empty()) }
        })
    })
}

/// The statuses of a login's two requests, and of the two that follow.
async fn log_in(client: &mut Client) -> Vec<u16> {
    let mut statuses = Vec::new();
    for said in ["NTLM hello", "NTLM proof", "", ""] {
        let fields = [("authorization", said)];
        let reply = client
            .get_with("/", &fields[..usize::from(!said.is_empty())])
            .await;
        statuses.push(reply.status.as_u16());
    }
    statuses
}

#[tokio::test]
async fn a_login_stays_with_its_client_connection_alone() {
    let servers = [login_server(), login_server()];
    let config = Config::http(servers.iter().map(Server::address)).in_turn();
    let proxy = Proxy::start(config.clone().pool("timeouts.idle = '1ms'")).await;
    let before = proxy.sockets();
    let mut users = join_all([(); 3].map(|()| proxy.client(Http1))).await;
    for statuses in join_all(users.iter_mut().map(log_in)).await {
        assert_eq!(statuses, [401, 200, 200, 200]);
    }
    for _ in &servers {
        assert_eq!(proxy.get("/").await.status, 401);
    }
    drop(users);
    eventually_eq("sockets", before, async || proxy.sockets()).await;

    // These connections may each carry many people's requests.
    assert_eq!(log_in(&mut proxy.client(Http2).await).await, [401; 4]);
    (proxy.reload(config.frontend("trusted_proxies = ['127.0.0.1']"))).await;
    assert_eq!(log_in(&mut proxy.client(Http1).await).await, [401; 4]);
}
