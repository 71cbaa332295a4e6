//! `mirror`: copies that never delay or fail the real request.

use crate::support::*;

async fn mirrored(pair: Pair, keys: &str) -> (Proxy, Backend, Manual) {
    let (backend, canary) = (Backend::echo(pair.backend), Backend::manual(Http1));
    let config = Config::http([backend.address()])
        .over(pair)
        .top(format!("pools.canary.backends = '{}'", canary.address()))
        .route(format!(
            "pool = 'app'\nmirror = {{ pool = 'canary', {keys} }}"
        ));
    (Proxy::start(config).await, backend, canary)
}

fn copies(result: &str) -> String {
    format!("evenkeel_mirror_requests_total{{result=\"{result}\"}}")
}

#[tokio::test]
async fn a_copy_has_the_whole_body_and_outlives_its_client() {
    for pair in pairs() {
        let (proxy, _backend, canary) = mirrored(pair, "methods = 'POST'").await;
        let mut client = proxy.client(pair.client).await;
        let (small, large) = (noise(100), noise(MIB));
        for (body, bytes) in [
            (full(small.clone()), small),
            (chunked(large.clone()), large.clone()),
            (full(large.clone()), large),
        ] {
            assert_same(&client.post("/a?b", body).await.body, &bytes);
            let (copy, responder) = canary.next().await;
            assert_eq!(copy.target(), "/a?b");
            assert_same(&copy.body, &bytes);
            client = proxy.client(pair.client).await;
            responder.send(response(500, &[], full("dropped")));
        }
        proxy.wait_for_metric(&copies("answered"), 3).await;
        for body in [full(noise(MIB + 1)), chunked(noise(MIB + 1))] {
            assert_eq!(client.post("/", body).await.body.len(), MIB + 1);
        }
        assert_eq!(client.get("/").await.status, 200);
        assert_eq!(proxy.count(&copies("dropped")).await, 2);
    }
}

#[tokio::test]
async fn a_mirror_that_hangs_or_dies_costs_only_copies() {
    let (proxy, _backend, canary) = mirrored(Pair::HTTP1, "share = '50%'").await;
    let mut client = proxy.client(Http1).await;
    assert_eq!(client.post("/", full("unsafe")).await.status, 200);
    for _ in 0..600 {
        assert_eq!(client.get("/").await.status, 200);
    }
    assert_eq!(proxy.count(&copies("dropped")).await, 300 - 256);
    canary.kill().await;
    proxy.wait_for_metric(&copies("failed"), 256).await;
    assert_eq!(client.get("/").await.status, 200);
    assert_eq!(proxy.count("evenkeel_failures_total").await, 0);
}

#[tokio::test]
async fn a_request_is_copied_even_if_the_cache_answers_it() {
    let (backend, canary) = (Backend::manual(Http1), Backend::echo(Http1));
    let config = Config::http([backend.address()])
        .top(format!("pools.canary.backends = '{}'", canary.address()))
        .route("pool = 'app'\ncache = true\nmirror.pool = 'canary'");
    let proxy = Proxy::start(config).await;
    let mut client = proxy.client(Http1).await;
    let answer = async {
        let fresh = [("cache-control", "max-age=600")];
        (backend.next().await.1).send(response(200, &fresh, full("stored")));
    };
    tokio::join!(client.get("/"), answer);
    assert_eq!(client.get("/").await.text(), "stored");
    proxy.wait_for_metric(&copies("answered"), 2).await;
}
