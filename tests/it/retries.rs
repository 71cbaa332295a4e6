//! When a request is sent again, and when it must not be.

use std::collections::HashSet;
use std::time::Instant;

use demo_backends::Fault;
use futures_util::future::join_all;

use crate::support::*;

/// A proxy that tries a backend of the test's first, and next one that echoes.
async fn with_spare(pair: Pair, pool: &str) -> (Proxy, Manual, Backend) {
    let (first, spare) = (Backend::manual(pair.backend), Backend::echo(pair.backend));
    let config = Config::http([first.address(), spare.address()]).over(pair);
    (
        Proxy::start(config.in_turn().pool(pool)).await,
        first,
        spare,
    )
}

/// Leaves the proxy with one idle backend connection, and gives its other end.
async fn warm_up(client: &mut Client, listener: &Listener) -> Wire {
    let pending = client.start_get("/").await;
    let mut backend = listener.accept().await;
    backend.answer(raw_ok("")).await;
    Reply::of(pending).await;
    backend
}

#[tokio::test]
async fn an_idempotent_request_survives_the_close_of_a_reused_connection() {
    for pair in http1_backend_pairs() {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.client(pair.client).await;
        let mut backend = warm_up(&mut client, &listener).await;
        for (method, body, close) in [("GET", "", drop as fn(Wire)), ("PUT", "held", Wire::reset)] {
            let pending = client.start(request(method, "/", &[], full(body))).await;
            backend.message().await;
            close(backend);
            backend = listener.accept().await;
            assert_eq!(backend.answer(raw_ok("again")).await.text(), body);
            assert_eq!(Reply::of(pending).await.text(), "again");
        }
        assert_eq!(
            proxy.metrics().await.get("backend_failures_total"),
            Some(0.0)
        );
    }
}

#[tokio::test]
async fn a_post_written_to_a_reused_connection_is_never_sent_again() {
    for pair in http1_backend_pairs() {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.client(pair.client).await;
        let mut backend = warm_up(&mut client, &listener).await;
        let pending = client.start(request("POST", "/", &[], full("once"))).await;
        backend.message().await;
        drop(backend);
        assert_eq!(
            Reply::of(pending).await.outcome(),
            "502 backend_closed sent=?1"
        );
        assert_eq!(proxy.count("backend_selected_total").await, 2);
    }
}

#[tokio::test]
async fn a_connection_that_was_closed_while_idle_is_not_used() {
    for pair in http1_backend_pairs() {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.client(pair.client).await;
        warm_up(&mut client, &listener).await.half_close().await;
        let pending = client.start(request("POST", "/", &[], full("once"))).await;
        listener.accept().await.answer(raw_ok("fresh")).await;
        assert_eq!(Reply::of(pending).await.text(), "fresh");
    }
}

#[tokio::test]
async fn a_large_post_moves_on_whole_from_a_backend_that_refuses() {
    for pair in pairs() {
        let (refusing, spare) = (Port::reserve(), Backend::echo(pair.backend));
        let config = Config::http([refusing.address(), spare.address()]);
        let proxy = Proxy::start(config.over(pair).in_turn()).await;
        let reply = proxy
            .client(pair.client)
            .await
            .post("/", full(noise(5 * MIB)))
            .await;
        assert_same(&reply.body, &noise(5 * MIB));
        assert_eq!(proxy.count("retries_total").await, 1);
        assert_eq!(
            proxy.count(r#"backend_failures_total{backend="a"}"#).await,
            1
        );
    }
}

#[tokio::test]
async fn sent_covers_every_attempt() {
    for pair in pairs() {
        let (proxy, first, spare) = with_spare(pair, "retry.retries = 1").await;
        spare.kill().await;
        let mut client = proxy.client(pair.client).await;
        let pending = client.start(request("PUT", "/", &[], full("value"))).await;
        drop(first.next().await);
        assert_eq!(
            Reply::of(pending).await.outcome(),
            "502 connect_failed sent=?1"
        );
    }
}

#[tokio::test]
async fn only_a_held_idempotent_request_is_sent_again_after_it_was_read() {
    let key = &[("idempotency-key", "k1")][..];
    let cases = [
        ("PUT", &[][..], 64 * KIB, "", true),
        ("DELETE", &[], 0, "", true),
        ("PUT", &[], 64 * KIB + 1, "", false),
        ("POST", &[], 4, "", false),
        ("PATCH", key, 4, "", false),
        ("POST", key, 4, "retry.idempotency_key = true", true),
        ("POST", &[], 4, "retry.idempotency_key = true", false),
        ("GET", &[], 0, "retry.retries = 0", false),
    ];
    for pair in plain_pairs() {
        for (method, headers, size, pool, again) in cases {
            println!("{method} {headers:?} of {size} bytes, {pool}");
            let (proxy, first, spare) = with_spare(pair, pool).await;
            let mut client = proxy.client(pair.client).await;
            let pending = client
                .start(request(method, "/", headers, full(noise(size))))
                .await;
            drop(first.next().await);
            let reply = Reply::of(pending).await;
            if again {
                assert_eq!(reply.outcome(), "200");
                assert_same(&reply.body, &noise(size));
            } else {
                assert_eq!(reply.outcome(), "502 backend_closed sent=?1");
                assert_eq!(spare.connections(), 0);
            }
        }
    }
}

#[tokio::test]
async fn a_retry_in_mid_upload_sends_what_was_held_and_then_the_rest() {
    for pair in pairs() {
        let (proxy, first, _spare) = with_spare(pair, "").await;
        let mut client = proxy.client(pair.client).await;
        let (feed, body) = streamed();
        let pending = client.start(request("PUT", "/", &[], body)).await;
        feed.send("held, ").await;
        let (mut request, responder) = first.next_head().await;
        expect_data(request.body_mut(), "held, ").await;
        drop((responder, request));
        proxy.wait_for_metric("retries_total", 1).await;
        feed.send("and the rest").await;
        drop(feed);
        assert_eq!(Reply::of(pending).await.text(), "held, and the rest");
    }
}

#[tokio::test]
async fn a_status_is_retried_only_if_listed_and_idempotent() {
    for pair in plain_pairs() {
        for (method, status, outcome) in [
            ("PUT", 503, "200"),
            ("PUT", 500, "500"),
            ("POST", 503, "503"),
        ] {
            let (proxy, first, _spare) = with_spare(pair, "retry.on = [502, 503]").await;
            let mut client = proxy.client(pair.client).await;
            let pending = client.start(request(method, "/", &[], full("body"))).await;
            first.answer(response(status, &[], full("body"))).await;
            let reply = Reply::of(pending).await;
            assert_eq!((&*reply.outcome(), reply.text()), (outcome, "body"));
        }
    }
}

#[tokio::test]
async fn the_last_attempts_own_reply_is_relayed() {
    let (proxy, backend) = manual_with(Pair::HTTP1, |config| config.pool("retry.on = [503]")).await;
    let mut client = proxy.client(Http1).await;
    let pending = client.start_get("/").await;
    for attempt in ["1", "2", "3"] {
        backend.answer(response(503, &[], full(attempt))).await;
    }
    let reply = Reply::of(pending).await;
    assert_eq!((&*reply.outcome(), reply.text()), ("503", "3"));
}

#[tokio::test]
async fn a_response_timeout_is_retried_if_listed() {
    at_once(plain_pairs(), async |pair| {
        let pool = "timeouts.response = '1s'\nretry.on = ['response_timeout']";
        let (proxy, first, _spare) = with_spare(pair, pool).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client.start_get("/").await;
        first.next().await.1.cancelled().await;
        assert_eq!(Reply::of(pending).await.outcome(), "200");
    })
    .await;
}

#[tokio::test]
async fn a_post_that_an_http2_backend_did_not_process_is_sent_again() {
    let refusals: [fn(u32) -> RawFrame; 2] = [
        |_| RawFrame::go_away(0),
        |stream| RawFrame::reset(stream, h2::Reason::REFUSED_STREAM),
    ];
    for pair in pairs_where(|pair| pair.backend.is_http2()) {
        for refusal in refusals {
            let (first, spare) = (
                Listener::bind().over(pair.backend),
                Backend::echo(pair.backend),
            );
            let config = Config::http([first.address(), spare.address()]);
            let proxy = Proxy::start(config.over(pair).in_turn()).await;
            let mut client = proxy.client(pair.client).await;
            let pending = client.start(request("POST", "/", &[], full("order"))).await;
            let mut backend = first.accept().await;
            backend.greet_http2_client().await;
            // The next attempt may use this connection, a new one or the other backend.
            let _first = Backend::on(first, pair.backend, |_| async { ok("order") });
            let refuse_all = async {
                while backend.has_more().await {
                    let frame = backend.frame().await;
                    if frame.kind == RawFrame::DATA {
                        backend.send_frame(refusal(frame.stream)).await;
                    }
                }
                std::future::pending().await
            };
            let reply = tokio::select! {
                reply = Reply::of(pending) => reply,
                never = refuse_all => never,
            };
            assert_eq!(reply.text(), "order");
        }
    }
}

#[tokio::test]
async fn the_start_of_a_long_body_is_held_for_another_attempt() {
    let (proxy, listener) = scripted(Pair::HTTP1_TO_2).await;
    let mut client = proxy.wire().await;
    (client.send("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 9999999\r\n\r\nstart")).await;
    let mut backend = listener.accept().await;
    backend.greet_http2_client().await;
    let stream = backend.frame_of(RawFrame::DATA).await.stream;
    (backend.send_frame(RawFrame::reset(stream, h2::Reason::REFUSED_STREAM))).await;
    assert_eq!(backend.frame_of(RawFrame::DATA).await.payload, b"start");
}

#[tokio::test]
async fn a_post_that_a_goaway_covers_is_not_sent_again() {
    let (proxy, listener) = scripted(Pair::HTTP2).await;
    let mut client = proxy.client(Http2).await;
    let pending = client.start(request("POST", "/", &[], full("order"))).await;
    let mut backend = listener.accept().await;
    backend.greet_http2_client().await;
    let stream = backend.frame_of(RawFrame::DATA).await.stream;
    backend.send_frame(RawFrame::go_away(stream)).await;
    backend.half_close().await;
    assert_eq!(
        Reply::of(pending).await.outcome(),
        "502 backend_closed sent=?1"
    );
}

#[tokio::test]
async fn a_client_that_hangs_up_cancels_its_request_and_blames_nobody() {
    for pair in pairs() {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client.start_get("/").await;
        let (_, responder) = backend.next().await;
        proxy.wait_for_metric("backend_active", 1).await;
        drop((pending, client));
        responder.cancelled().await;
        proxy.wait_until_idle().await;
        proxy.wait_for_failures("client_gone", 1).await;
        assert_eq!(
            proxy.metrics().await.get("backend_failures_total"),
            Some(0.0)
        );
    }
}

#[tokio::test]
async fn a_fin_counts_as_hanging_up() {
    for pair in http1_client_pairs() {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.wire_over(pair.client).await;
        client.send(raw_get("/")).await;
        let (_, responder) = backend.next().await;
        client.half_close().await;
        responder.cancelled().await;
        proxy.wait_until_idle().await;
    }
}

#[tokio::test]
async fn a_client_that_leaves_a_silent_stream_frees_its_backend() {
    for pair in pairs() {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client.start_get("/events").await;
        let (feed, body) = streamed();
        backend.answer(response(200, &[], body)).await;
        drop((pending.await.unwrap(), client));
        feed.cancelled().await;
        proxy.wait_until_idle().await;
    }
}

fn three_demo_backends() -> [demo_backends::Backend; 3] {
    ["a", "b", "c"].map(|name| demo_backends::Backend::start(name).unwrap())
}

#[tokio::test]
async fn killing_a_backend_under_load_fails_no_get_and_repeats_no_post() {
    for (pair, probes) in plain_pairs().flat_map(|pair| [(pair, false), (pair, true)]) {
        let mut backends = three_demo_backends();
        let mut config = Config::http(backends.iter().map(|b| b.addr())).over(pair);
        if probes {
            config =
                config.pool("health = { path = '/healthz', interval = '50ms', timeout = '20s' }");
        }
        let proxy = Proxy::start(config).await;
        let load = join_all((0..8).map(async |number| {
            let mut client = proxy.client(pair.client).await;
            let mut served = Vec::new();
            for round in 0..20 {
                assert_eq!(client.get("/delay/2ms").await.outcome(), "200");
                let target = format!("/delay/2ms?{number}-{round}");
                let reply = client.post(&target, full("order")).await;
                if reply.status == 200 {
                    served.push(format!("POST {target}"));
                } else {
                    assert_eq!(reply.outcome(), "502 backend_closed sent=?1");
                }
            }
            served
        }));
        let kill = async {
            eventually("the victim is busy", async || {
                backends[0].seen().requests >= 10
            })
            .await;
            backends[0].kill();
        };
        let (served, ()) = tokio::join!(load, kill);

        let mut posts = HashSet::new();
        for seen in backends.iter().flat_map(|backend| backend.history()) {
            assert!(
                seen.starts_with("GET") || posts.insert(seen.clone()),
                "{seen} twice"
            );
        }
        assert!(served.iter().flatten().all(|post| posts.contains(post)));
        assert!(served.iter().all(|served| served.len() >= 19));
    }
}

#[tokio::test]
async fn retries_stay_within_the_budget_when_every_backend_fails() {
    const REQUESTS: u64 = 400;
    let backends = three_demo_backends();
    for backend in &backends {
        backend.change(|b| (b.fail, b.fault) = (1.0, Fault::Close));
    }
    let start = Instant::now();
    let config = Config::http(backends.iter().map(|b| b.addr()));
    let proxy = Proxy::start(config.pool("passive.failures = 0")).await;
    join_all((0..8).map(async |_| {
        let mut client = proxy.client(Http1).await;
        for _ in 0..REQUESTS / 8 {
            assert_eq!(
                client.get("/").await.outcome(),
                "502 backend_closed sent=?1"
            );
        }
    }))
    .await;
    let retries = backends.iter().map(|b| b.seen().requests).sum::<u64>() - REQUESTS;
    let budget = REQUESTS / 5 + 10 * (start.elapsed().as_secs() + 2);
    assert!(
        (REQUESTS / 10..=budget).contains(&retries),
        "{retries} of {budget}"
    );
    assert_eq!(proxy.count("retries_total").await, retries);
}

#[tokio::test]
async fn a_url_that_breaks_every_backend_is_sent_a_few_times_and_blames_nobody() {
    let (sender, mut sends) = tokio::sync::mpsc::unbounded_channel();
    let backends = [0, 1, 2, 3].map(|index| {
        let sender = sender.clone();
        Backend::start(Http1, move |request| {
            let breaks = request.uri().path() == "/poison";
            breaks.then(|| sender.send(index));
            async move { (!breaks).then(|| ok("")) }
        })
    });
    let config = Config::http(backends.iter().map(|it| it.address()));
    let proxy = Proxy::start(config.in_turn().reusing()).await;
    let mut client = proxy.client(Http1).await;
    for round in 0..12 {
        // Every other round finds kept connections.
        for _ in 0..round % 2 * 4 {
            assert_eq!(client.get("/").await.outcome(), "200");
        }
        assert_eq!(
            client.get("/poison").await.outcome(),
            "502 backend_closed sent=?1"
        );
        let mut sent = Vec::from_iter(std::iter::from_fn(|| sends.try_recv().ok()));
        let count = sent.len();
        sent.sort_unstable();
        sent.dedup();
        assert!(
            sent.len() <= 3 && count <= sent.len() + 1,
            "{count} sends to {sent:?}"
        );
    }
    assert_eq!(proxy.count("backend_up").await, 4);
}

#[tokio::test]
async fn a_backend_that_gives_up_on_a_stalled_upload_is_not_blamed() {
    for reply in ["", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nbegun"] {
        let (proxy, listener) = scripted(Pair::HTTP1).await;
        let mut client = proxy.wire().await;
        (client.send("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 99999\r\n\r\nsome")).await;
        let mut backend = listener.accept().await;
        backend.read_until("some").await;
        backend.send(reply).await;
        drop(backend);
        proxy.wait_for_failures("backend_closed", 1).await;
        assert_eq!(proxy.count("backend_failures_total").await, 0);
    }
}
