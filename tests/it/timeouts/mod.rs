//! Each timeout fires on what it limits, and on nothing else.

mod stall;

use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::support::*;
use crate::tunnels::{KINDS, tunnel};

/// Every timeout that is meant to fire is set to this. None may fire sooner.
const SHORT: Duration = Duration::from_millis(300);

fn frontend(timeout: &str) -> impl FnOnce(Config) -> Config {
    move |config| config.frontend(format!("timeouts.{timeout} = '{SHORT:?}'"))
}

fn pool(timeout: &str) -> impl FnOnce(Config) -> Config {
    move |config| config.pool(format!("timeouts.{timeout} = '{SHORT:?}'"))
}

fn route(timeout: &str) -> impl FnOnce(Config) -> Config {
    move |config| {
        config.route(format!(
            "path = '/'\npool = 'app'\ntimeouts.{timeout} = '{SHORT:?}'"
        ))
    }
}

#[track_caller]
fn assert_waited(since: Instant) {
    // The proxy's clock is coarse.
    let waited = since.elapsed();
    assert!(
        waited > SHORT - Duration::from_millis(20),
        "fired after {waited:?}"
    );
}

#[tokio::test]
async fn header_limits_a_head_however_steadily_it_trickles() {
    let (proxy, listener) = scripted_with(Pair::HTTP1, frontend("header")).await;
    let start = Instant::now();
    let mut client = proxy.wire().await;
    client.send("GET / HTTP/1.1\r\nX-Slow: ").await;
    eventually("the proxy answers", async || {
        client.offer("z").await.is_err() || !client.stays_silent().await
    })
    .await;
    assert_eq!(
        client.message().await.outcome(),
        "408 client_timeout sent=?0"
    );
    assert_waited(start);
    client.ending().await;
    assert!(listener.stays_unvisited().await);
}

#[tokio::test]
async fn header_limits_a_later_head_too() {
    let (proxy, backend) = manual_with(Pair::HTTP1, frontend("header")).await;
    let mut client = proxy.wire().await;
    client.send(raw_get("/")).await;
    backend.answer(ok("")).await;
    client.message().await;
    sleep(SHORT * 2).await;
    let start = Instant::now();
    assert_eq!(
        client.exchange("GET / HT").await.outcome(),
        "408 client_timeout sent=?0"
    );
    assert_waited(start);
}

#[tokio::test]
async fn header_limits_silence_and_handshakes() {
    at_once(
        pairs_where(|pair| pair.backend == Http1 && pair.client != Http3),
        async |pair| {
            let (proxy, _listener) = scripted_with(pair, frontend("header")).await;
            let opening: &[u8] = match pair.client {
                Http1 => b"",
                Http2 => b"PRI * HTTP/2.0\r\n",
                Http1Tls | Http2Tls | Http3 => b"\x16\x03\x01\x02\x00\x01",
            };
            let start = Instant::now();
            let mut client = proxy.wire().await;
            client.send(opening).await;
            client.read_to_end().await;
            assert_waited(start);
        },
    )
    .await;
}

#[tokio::test]
async fn idle_closes_a_client_between_requests_but_not_during_one() {
    at_once(pairs(), async |pair| {
        let (proxy, backend) = manual_with(pair, frontend("idle")).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client.start_get("/").await;
        let (_, responder) = backend.next().await;
        sleep(SHORT * 2).await;
        let start = Instant::now();
        responder.send(ok("late"));
        assert_eq!(Reply::of(pending).await.text(), "late");
        eventually("the client is let go", async || client.is_closed()).await;
        assert_waited(start);
        proxy.wait_until_idle().await;
        assert_eq!(proxy.count("failures_total").await, 0);
    })
    .await;
}

#[tokio::test]
async fn stream_idle_limits_silence_in_a_tunnel() {
    let timeout = format!("timeouts.stream_idle = '{SHORT:?}'");
    at_once(http1_pairs(), async |pair| {
        for kind in KINDS {
            let start = Instant::now();
            let (proxy, mut client, mut server) = tunnel(kind, pair, &timeout).await;
            client.ending().await;
            server.ending().await;
            assert_waited(start);
            proxy.wait_until_idle().await;
        }
    })
    .await;
}

/// A deadline of a few seconds or more is kept by an alarm, and takes a timer only at its end.
#[tokio::test]
async fn a_longer_timeout_fires_too_and_no_sooner() {
    const LONG: Duration = Duration::from_millis(4500);
    let timeout = format!("timeouts.stream_idle = '{LONG:?}'");
    let start = Instant::now();
    let (_proxy, mut client, _server) = tunnel(KINDS[0], Pair::HTTP1, &timeout).await;
    client.ending().await;
    assert!(start.elapsed() >= LONG);
}

#[tokio::test]
async fn stream_idle_and_total_cut_a_begun_response_visibly() {
    async fn is_cut(pair: Pair, tune: impl FnOnce(Config) -> Config) {
        let (proxy, backend) = manual_with(pair, tune).await;
        let mut client = proxy.client(pair.client).await;
        let start = Instant::now();
        let pending = client.start_get("/").await;
        let (feed, body) = streamed();
        backend.answer(response(200, &[], body)).await;
        Reply::read(pending.await.unwrap()).await.unwrap_err();
        assert_waited(start);
        feed.cancelled().await;
    }
    at_once(plain_pairs(), async |pair| {
        let total = "path = '/'\npool = 'app'\ntimeouts.total = '1s'";
        tokio::join!(
            is_cut(pair, frontend("stream_idle")),
            is_cut(pair, route("stream_idle")),
            is_cut(pair, |config| config.route(total)),
        );
    })
    .await;
}

#[tokio::test]
async fn connect_limits_a_backend_that_never_accepts() {
    let blackhole = Blackhole::new().await;
    at_once(plain_pairs(), async |pair| {
        let config = Config::http([blackhole.address()]).over(pair);
        let proxy = Proxy::start(pool("connect")(config).pool("retry.retries = 0")).await;
        let start = Instant::now();
        let reply = proxy
            .client(pair.client)
            .await
            .post("/", full("order"))
            .await;
        assert_eq!(reply.outcome(), "504 connect_timeout sent=?0");
        assert_waited(start);
    })
    .await;
}

#[tokio::test]
async fn connect_covers_the_tls_handshake() {
    at_once(pairs_where(|pair| pair.backend.is_tls()), async |pair| {
        let tune = |config| pool("connect")(config).pool("retry.retries = 0");
        let (proxy, _never_accepted) = scripted_with(pair, tune).await;
        let reply = proxy.client(pair.client).await.get("/").await;
        assert_eq!(reply.outcome(), "504 connect_timeout sent=?0");
    })
    .await;
}

#[tokio::test]
async fn a_tcp_session_moves_on_after_a_connect_timeout() {
    let (blackhole, spare) = (Blackhole::new().await, Server::echo("b"));
    let config = Config::tcp([blackhole.address(), spare.address()]).in_turn();
    let proxy = Proxy::start(pool("connect")(config)).await;
    proxy.wire().await.expect("b").await;
    assert_eq!(
        proxy.count(r#"backend_failures_total{backend="a"}"#).await,
        1
    );
}

#[tokio::test]
async fn response_and_total_limit_the_wait_for_a_head() {
    async fn outcome(pair: Pair, tune: impl FnOnce(Config) -> Config) -> String {
        let (proxy, backend) = manual_with(pair, tune).await;
        let mut client = proxy.client(pair.client).await;
        let start = Instant::now();
        let pending = client.start_get("/").await;
        backend.next().await.1.cancelled().await;
        assert_waited(start);
        Reply::of(pending).await.outcome()
    }
    at_once(plain_pairs(), async |pair| {
        let total = "path = '/'\npool = 'app'\ntimeouts.total = '1s'";
        let (of_pool, of_route, of_total) = tokio::join!(
            outcome(pair, pool("response")),
            outcome(pair, route("response")),
            outcome(pair, |config| config.route(total)),
        );
        assert_eq!([of_pool, of_route], ["504 response_timeout sent=?1"; 2]);
        assert_eq!(of_total, "504 deadline sent=?1");
    })
    .await;
}

#[tokio::test]
async fn a_route_can_turn_timeouts_off() {
    let off = "path = '/'\npool = 'app'\ntimeouts = { response = 'off', stream_idle = 'off' }";
    at_once(plain_pairs(), async |pair| {
        let tune = |config| pool("response")(frontend("stream_idle")(config)).route(off);
        let (proxy, backend) = manual_with(pair, tune).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client.start_get("/").await;
        let ((_, responder), (feed, body)) = (backend.next().await, streamed());
        sleep(SHORT * 2).await;
        responder.send(response(200, &[], body));
        sleep(SHORT * 2).await;
        feed.send("patient").await;
        drop(feed);
        assert_eq!(Reply::of(pending).await.text(), "patient");
    })
    .await;
}

/// Minutes are scaled down to seconds here, and the timeouts with them.
#[tokio::test]
async fn no_timeout_limits_the_age_of_what_keeps_moving() {
    const ALL: &str = "timeouts = { header = '2s', idle = '2s', stall = '2s', stream_idle = '2s' }";
    async fn trickle(mut step: impl AsyncFnMut()) {
        for _ in 0..25 {
            step().await;
            sleep(Duration::from_millis(100)).await;
        }
    }
    async fn exchange(pair: Pair, slow_upload: bool) {
        let tune = |config: Config| config.frontend(ALL).pool("timeouts.response = '2s'");
        let (proxy, backend) = manual_with(pair, tune).await;
        let mut client = proxy.client(pair.client).await;
        let (feed, body) = streamed();
        let (up, down) = if slow_upload {
            (body, empty())
        } else {
            (empty(), body)
        };
        let reply = tokio::spawn(Reply::of(client.start(request("POST", "/", &[], up)).await));
        let feed = async move { trickle(async || feed.send(".").await).await };
        let (seen, ()) = tokio::join!(backend.answer(response(200, &[], down)), feed);
        let reply = reply.await.unwrap();
        assert_eq!(
            (&*reply.outcome(), seen.body.len() + reply.body.len()),
            ("200", 25)
        );
    }
    let one_way = async |kind| {
        let (_proxy, mut client, mut server) =
            tunnel(kind, Pair::HTTP1, "timeouts.stream_idle = '2s'").await;
        trickle(async || server.send(".").await).await;
        client.send("still here").await;
        server.expect("still here").await;
    };
    tokio::join!(
        at_once(plain_pairs(), async |pair| exchange(pair, true).await),
        at_once(plain_pairs(), async |pair| exchange(pair, false).await),
        one_way(KINDS[0]),
        one_way(KINDS[1]),
    );
}

#[tokio::test]
async fn pool_idle_closes_an_unused_backend_connection() {
    at_once(plain_pairs(), async |pair| {
        let (proxy, listener) = scripted_with(pair, pool("idle")).await;
        let mut client = proxy.client(pair.client).await;
        let start = Instant::now();
        let pending = client.start_get("/").await;
        let stream = listener.accept().await.stream;
        soon(serve_http(pair.backend, stream, |_| async { ok("a") })).await;
        assert_waited(start);
        assert_eq!(Reply::of(pending).await.text(), "a");
    })
    .await;
}

#[tokio::test]
async fn pool_idle_of_zero_never_reuses() {
    for pair in http1_backend_pairs() {
        let backend = Backend::named(pair.backend, "a");
        let config = Config::http([backend.address()]).over(pair);
        let proxy = Proxy::start(config.pool("timeouts.idle = '0s'")).await;
        let mut client = proxy.client(pair.client).await;
        for _ in 0..3 {
            assert_eq!(client.get("/").await.text(), "a");
        }
        assert_eq!(backend.connections(), 3);
    }
}

#[tokio::test]
async fn a_backend_that_uses_up_the_total_is_blamed_and_one_that_awaits_a_body_is_not() {
    let total = |config: Config| config.frontend("timeouts.total = '1s'");
    let (proxy, _silent) = manual_with(Pair::HTTP1, total).await;
    let unfinished = "POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 99999\r\n\r\n1";
    for (asked, failures) in [(unfinished.into(), 0), (raw_get("/"), 1)] {
        let reply = proxy.wire().await.exchange(asked).await;
        assert_eq!(reply.outcome(), "504 deadline sent=?1");
        assert_eq!(proxy.count("backend_failures_total").await, failures);
    }
}
