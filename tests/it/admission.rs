//! Admission: the limit on each backend, the queue, priorities and refusals.

use std::time::Duration;

use futures_util::future::join_all;

use crate::support::*;

/// A proxy whose one backend has its one place taken.
struct Full {
    proxy: Proxy,
    backend: Manual,
    protocol: Protocol,
    occupant: Option<(Responder, Waiter)>,
}

struct Waiter(Pending, Client);

impl Waiter {
    async fn reply(self) -> Reply {
        let Waiter(pending, _client) = self;
        Reply::of(pending).await
    }
}

impl Full {
    async fn start(pair: Pair, queue: usize, queue_timeout: &str) -> Full {
        let admission = format!(
            "admission = {{ max_active = 1, queue = {queue}, queue_timeout = '{queue_timeout}' }}"
        );
        let (proxy, backend) = manual_with(pair, |config| {
            config
                .route("path_prefix = '/critical'\npool = 'app'\npriority = 'critical'")
                .route("path_prefix = '/optional'\npool = 'app'\npriority = 'optional'")
                .route("path_prefix = '/hasty'\npool = 'app'\ntimeouts.total = '200ms'")
                .pool(admission)
        })
        .await;
        let mut full = Full {
            proxy,
            backend,
            protocol: pair.client,
            occupant: None,
        };
        let occupant = full.send("/occupant").await;
        full.occupant = Some((full.backend.next().await.1, occupant));
        full
    }

    async fn send(&self, path: &str) -> Waiter {
        let mut client = self.proxy.client(self.protocol).await;
        Waiter(
            client.start(request("POST", path, &[], full("body"))).await,
            client,
        )
    }

    /// Sends requests one after the other, each of which must join the queue.
    async fn enqueue<const N: usize>(&self, paths: [&str; N]) -> [Waiter; N] {
        let mut waiters = Vec::new();
        for path in paths {
            waiters.push(self.send(path).await);
            self.proxy
                .wait_for_metric("queue_length", waiters.len() as u64)
                .await;
        }
        waiters.try_into().ok().unwrap()
    }

    /// Frees the place, and serves exactly these requests in this order.
    async fn serve(&mut self, paths: &[&str]) {
        let (responder, occupant) = self.occupant.take().unwrap();
        responder.send(ok(""));
        occupant.reply().await;
        for path in paths {
            let seen = self.backend.answer(ok("served")).await;
            assert_eq!((seen.target(), &*seen.body), (*path, &b"body"[..]));
        }
    }
}

#[track_caller]
fn assert_refused(reply: Reply, reason: &str) {
    assert_eq!(reply.outcome(), format!("503 {reason} sent=?0"));
    assert!(reply.header("retry-after").unwrap().parse::<u32>().unwrap() > 0);
}

#[tokio::test]
async fn a_waiter_gets_the_place_that_is_freed() {
    for pair in pairs() {
        let mut full = Full::start(pair, 5, "1m").await;
        let [waiter] = full.enqueue(["/waiter"]).await;
        full.serve(&["/waiter"]).await;
        assert_eq!(waiter.reply().await.text(), "served");
        full.proxy.wait_until_idle().await;
        let metrics = full.proxy.metrics().await;
        assert!(metrics.get("queue_wait_seconds_sum").unwrap() > 0.0);
        assert_eq!(metrics.count("backend_response_seconds_count"), 2);
    }
}

#[tokio::test]
async fn with_no_queue_a_refusal_comes_at_once() {
    for pair in plain_pairs() {
        let full = Full::start(pair, 0, "1m").await;
        assert_refused(full.send("/").await.reply().await, "queue_full");
    }
}

#[tokio::test]
async fn a_waiter_is_refused_at_the_queue_timeout() {
    at_once(plain_pairs(), async |pair| {
        let full = Full::start(pair, 5, "200ms").await;
        assert_refused(full.send("/").await.reply().await, "queue_timeout");
        full.proxy.wait_for_metric("queue_length", 0).await;
    })
    .await;
}

#[tokio::test]
async fn a_waiter_whose_deadline_has_passed_never_reaches_a_backend() {
    let mut full = Full::start(Pair::HTTP1, 5, "1m").await;
    assert_eq!(
        full.send("/hasty").await.reply().await.outcome(),
        "504 deadline sent=?0"
    );
    let _next = full.enqueue(["/next"]).await;
    full.serve(&["/next"]).await;
    assert!(full.backend.stays_idle().await);
}

#[tokio::test]
async fn a_waiter_whose_client_has_left_never_reaches_a_backend() {
    for pair in pairs() {
        let mut full = Full::start(pair, 5, "1m").await;
        let [stays, leaves] = full.enqueue(["/stays", "/leaves"]).await;
        drop(leaves);
        full.proxy.wait_for_metric("queue_length", 1).await;
        full.serve(&["/stays"]).await;
        stays.reply().await;
        full.proxy.wait_until_idle().await;
        assert_eq!(full.proxy.count("backend_selected_total").await, 2);
    }
}

#[tokio::test]
async fn the_queue_serves_by_priority_and_in_order_until_a_waiter_gives_up() {
    for (one_leaves, [first, second, third]) in
        [(false, ["/1", "/2", "/3"]), (true, ["/3", "/2", "/1"])]
    {
        let mut full = Full::start(Pair::HTTP1, 6, "1m").await;
        let [oldest, _waiters @ ..] = full
            .enqueue(["/0", "/1", "/critical", "/2", "/optional", "/3"])
            .await;
        eventually("the queue has stood", async || {
            full.proxy
                .metrics()
                .await
                .get("queue_oldest_seconds")
                .unwrap()
                > 2.0
        })
        .await;
        let mut order = vec!["/critical", "/0", first, second, third, "/optional"];
        if one_leaves {
            drop(oldest);
            order.remove(1);
            full.proxy.wait_for_metric("queue_length", 5).await;
        }
        full.serve(&order).await;
    }
}

#[tokio::test]
async fn clients_take_turns_in_the_queue() {
    for (key, order) in [
        ("client_ip", ["/1", "/3", "/2", "/4"]),
        ("header:x-tenant", ["/1", "/4", "/2", "/3"]),
    ] {
        let admission =
            format!("admission = {{ max_active = 1, queue_timeout = '1m', fair_key = '{key}' }}");
        let (proxy, backend) = manual_with(Pair::HTTP1, |config| config.pool(admission)).await;
        let mut occupant = proxy.wire().await;
        occupant.send(raw_get("/")).await;
        let (_, responder) = backend.next().await;
        let mut waiters = Vec::new();
        for (number, host, tenant) in [(1, 1, "x"), (2, 1, "x"), (3, 2, "x"), (4, 1, "y")] {
            let mut wire = Wire::connect_from([127, 0, 0, host], proxy.web()).await;
            wire.send(format!(
                "GET /{number} HTTP/1.1\r\nHost: h\r\nX-Tenant: {tenant}\r\n\r\n"
            ))
            .await;
            proxy.wait_for_metric("queue_length", number).await;
            waiters.push(wire);
        }
        responder.send(ok(""));
        for path in order {
            assert_eq!(backend.answer(ok("")).await.target(), path, "{key}");
        }
    }
}

#[tokio::test]
async fn a_full_queue_gives_up_the_lowest_priority_and_then_the_oldest() {
    let mut full = Full::start(Pair::HTTP1, 3, "1m").await;
    let [old, optional, newer] = full.enqueue(["/old", "/optional", "/newer"]).await;
    let _first = full.send("/critical").await;
    assert_refused(optional.reply().await, "shed");
    assert_refused(full.send("/optional").await.reply().await, "shed");
    let _newest = full.send("/newest").await;
    assert_refused(old.reply().await, "shed");
    full.serve(&["/critical"]).await;
    for _ in 0..2 {
        full.backend.answer(ok("served")).await;
    }
    assert_eq!(newer.reply().await.text(), "served");
}

#[tokio::test]
async fn max_active_is_exact_across_workers() {
    for pair in plain_pairs() {
        let backends = ["a", "b"].map(|name| demo_backends::Backend::start(name).unwrap());
        for backend in &backends {
            backend.change(|behavior| behavior.delay = Duration::from_millis(5));
        }
        let config = Config::http(backends.iter().map(|b| b.addr())).over(pair);
        let admission = "admission = { max_active = 3, queue_timeout = '1m' }";
        let proxy = Proxy::start(config.top("workers = 4").pool(admission)).await;
        join_all((0..24).map(async |_| {
            let mut client = proxy.client(pair.client).await;
            for _ in 0..8 {
                assert_eq!(client.get("/").await.outcome(), "200");
            }
        }))
        .await;
        assert_eq!(backends.iter().map(|b| b.seen().peak_active).max(), Some(3));
        proxy.wait_until_idle().await;
    }
}

#[tokio::test]
async fn tcp_sessions_queue_too() {
    let backend = Server::echo("hello");
    let admission = "admission = { max_active = 1, queue = 1, queue_timeout = '1m' }";
    let proxy = Proxy::start(Config::tcp([backend.address()]).pool(admission)).await;
    let mut occupant = proxy.wire().await;
    occupant.expect("hello").await;

    let leaves = proxy.wire().await;
    proxy.wait_for_metric("queue_length", 1).await;
    leaves.reset();
    proxy.wait_for_metric("queue_length", 0).await;

    let mut displaced = proxy.wire().await;
    proxy.wait_for_metric("queue_length", 1).await;
    let mut waiter = proxy.wire().await;
    waiter.send(", early").await;
    displaced.ending().await;
    proxy.wait_for_failures("queue_full", 1).await;

    drop(occupant);
    waiter.expect("hello, early").await;
    assert_eq!(backend.connections(), 2);
}

#[tokio::test]
async fn a_client_that_left_a_large_body_behind_never_reaches_a_backend() {
    let mut full = Full::start(Pair::HTTP1, 5, "1m").await;
    let mut client = full.proxy.wire().await;
    let head = "POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 130000\r\n\r\n";
    client
        .send([head.as_bytes(), &noise(130_000)].concat())
        .await;
    full.proxy.wait_for_metric("queue_length", 1).await;
    client.half_close().await;
    assert!(client.stays_silent().await);
    let (responder, _occupant) = full.occupant.take().unwrap();
    responder.send(ok(""));
    full.proxy.wait_for_failures("client_gone", 1).await;
    assert!(full.backend.stays_idle().await);
}
