//! `retry.hedge`: a second attempt beside a slow one.

use crate::support::*;

/// The first request goes to the first backend, and its hedge to the second.
async fn hedging(pair: Pair) -> (Proxy, [Manual; 2]) {
    let backends = [(); 2].map(|()| Backend::manual(pair.backend));
    let config = Config::http(backends.iter().map(|it| it.address())).over(pair);
    let config = config.in_turn().pool("retry.hedge = '10ms'");
    (Proxy::start(config).await, backends)
}

#[tokio::test]
async fn the_first_answer_wins_and_the_other_attempt_is_cancelled() {
    for pair in plain_pairs() {
        for winner in [0, 1] {
            let (proxy, backends) = hedging(pair).await;
            let mut client = proxy.client(pair.client).await;
            let reply = client.start(request("PUT", "/", &[], full("body"))).await;
            let mut calls = vec![backends[0].next().await, backends[1].next().await];
            assert!(calls.iter().all(|(seen, _)| seen.body == "body"));
            calls.remove(winner).1.send(ok(noise(MIB)));
            assert_same(&Reply::of(reply).await.body, &noise(MIB));
            calls.remove(0).1.cancelled().await;
            proxy.wait_for_metric("backend_active", 0).await;
            assert_eq!(proxy.count("retries_total").await, 1);
            assert_eq!(proxy.count("backend_failures_total").await, 0);
        }
    }
}

#[tokio::test]
async fn an_attempt_that_fails_leaves_the_request_to_the_other() {
    for (loser, status) in [(0, None), (1, None), (1, Some(500))] {
        let (proxy, backends) = hedging(Pair::HTTP1).await;
        let mut client = proxy.client(Http1).await;
        let reply = client.start_get("/").await;
        let mut calls = vec![backends[0].next().await.1, backends[1].next().await.1];
        match (calls.remove(loser), status) {
            (responder, Some(status)) => responder.send(response(status, &[], empty())),
            (responder, None) => drop(responder),
        }
        proxy.wait_for_metric("backend_active", 1).await;
        calls.remove(0).send(ok("other"));
        assert_eq!(Reply::of(reply).await.text(), "other");
    }
}

#[tokio::test]
async fn a_server_error_from_the_first_attempt_waits_for_the_second() {
    for (second, outcome) in [(200, "200"), (500, "503")] {
        let (proxy, backends) = hedging(Pair::HTTP1).await;
        let mut client = proxy.client(Http1).await;
        let mut reply = client.start_get("/").await;
        let calls = (backends[0].next().await.1, backends[1].next().await.1);
        calls.0.send(response(503, &[], empty()));
        assert!(stays_pending(&mut reply).await);
        calls.1.send(response(second, &[], empty()));
        assert_eq!(Reply::of(reply).await.outcome(), outcome);
    }
}

#[tokio::test]
async fn a_client_that_leaves_cancels_both_attempts() {
    let (proxy, backends) = hedging(Pair::HTTP1).await;
    let mut client = proxy.wire().await;
    client.send(raw_get("/")).await;
    let calls = [backends[0].next().await.1, backends[1].next().await.1];
    drop(client);
    for responder in calls {
        responder.cancelled().await;
    }
}

#[tokio::test]
async fn what_cannot_be_sent_twice_is_not_hedged() {
    for (method, size) in [("POST", 1), ("PUT", 100 * KIB)] {
        let (proxy, backends) = hedging(Pair::HTTP1).await;
        let mut client = proxy.client(Http1).await;
        let _reply = (client.start(request(method, "/", &[], full(noise(size))))).await;
        let _call = backends[0].next().await;
        assert!(backends[1].stays_idle().await);
    }
}
