//! What a pool rides out on its defaults, and whom it blames.

use std::cell::Cell;
use std::time::Duration;

use demo_backends::load::Load;
use demo_backends::{Backend as Demo, Fault};
use futures_util::future::join_all;
use tokio::time::timeout;

use crate::support::*;

const MS: Duration = Duration::from_millis(1);
const ADAPTIVE: &str = "admission.max_active = 'adaptive'";
const BY_PATH: &str = "algorithm = 'consistent_hash'\nhash_key = 'path'";

fn demos<const N: usize>(settings: [&str; N]) -> [Demo; N] {
    settings.map(|settings| {
        let backend = Demo::start("demo").unwrap();
        backend.change(|it| it.apply(settings).unwrap());
        backend
    })
}

fn pool(backends: &[Demo]) -> Config {
    Config::http(backends.iter().map(Demo::addr))
}

/// Does `work` while clients ask for one path after another, and hang up after `patience`.
async fn under_load<T>(
    proxy: &Proxy,
    clients: usize,
    patience: Duration,
    work: impl Future<Output = T>,
) -> T {
    let number = Cell::new(0);
    let client = async |_| {
        loop {
            let mut client = proxy.client(Http1).await;
            let path = || format!("/{}", number.replace(number.get() + 1));
            while timeout(patience, client.get(&path())).await.is_ok() {}
        }
    };
    tokio::select! {
        _ = join_all((0..clients).map(client)) => unreachable!(),
        done = work => done,
    }
}

fn in_background(load: Load) -> impl Future<Output = demo_backends::load::Report> {
    let running = tokio::task::spawn_blocking(move || load.run().unwrap());
    async { running.await.unwrap() }
}

#[tokio::test]
async fn a_request_that_breaks_every_backend_ejects_none() {
    for algorithm in ["algorithm = 'round_robin'", BY_PATH] {
        let backends = demos(["fail=1,fault=close"; 4]);
        let proxy = Proxy::start(pool(&backends).pool(algorithm)).await;
        assert_eq!(proxy.get("/").await.status, 502);
        let mut seen = backends.each_ref().map(|it| it.seen().requests);
        seen.sort();
        assert_eq!(seen, [0, 1, 1, 1]);
        // Past the end of the retry budget, and then with requests that are never sent twice.
        for method in [["GET"; 15], ["POST"; 15]].concat() {
            let reply = proxy
                .client(Http1)
                .await
                .send(request(method, "/", &[], full("")))
                .await;
            assert_eq!(reply.status, 502);
        }
        assert_eq!(proxy.count("ejections_total").await, 0, "{algorithm}");
    }
}

#[tokio::test]
async fn a_passing_probe_ends_an_ejection_for_refused_connections() {
    let mut backends = demos(["reset"; 4]);
    let keys =
        "health = { interval = '20ms', timeout = '30s', fall = 1000000 }\npassive.eject = '1h'";
    let proxy = Proxy::start(pool(&backends).pool(keys)).await;
    proxy.wait_for_metric("backend_up", 4).await;
    let traffic = Traffic::start(proxy.web());
    for (backend, name) in backends.iter_mut().zip(["a", "b", "c", "d"]) {
        backend.kill();
        proxy.wait_for_state("app", name, "ejected").await;
        backend.revive().unwrap();
        proxy.wait_for_state("app", name, "up").await;
    }
    traffic.finish().await;
    assert!(proxy.count("ejections_total").await >= 4);
}

#[tokio::test]
async fn a_backend_that_fails_fast_gets_no_more_than_its_share() {
    let bounded = format!("{BY_PATH}\nhash_load_factor = 1.05");
    let algorithms = [
        "",
        "algorithm = 'least_connections'",
        "algorithm = 'least_latency'",
        &bounded,
    ];
    join_all(algorithms.map(async |algorithm| {
        let backends = demos(["delay=10ms", "delay=10ms", "fail=1,fault=503"]);
        let proxy = Proxy::start(
            pool(&backends)
                .pool(algorithm)
                .pool("passive.outliers = false"),
        )
        .await;
        let total = || backends.iter().map(|it| it.seen().requests).sum::<u64>();
        under_load(
            &proxy,
            16,
            PATIENCE,
            eventually("enough is served", async || total() >= 1000),
        )
        .await;
        let share = backends[2].seen().requests as f64 / total() as f64;
        assert!(share < 0.42, "{algorithm}: {share}");
    }))
    .await;
}

#[tokio::test]
async fn a_backend_with_more_errors_than_its_peers_is_ejected_except_from_a_ring() {
    let backends = demos(["delay=5ms", "delay=5ms", "fail=0.5"]);
    let ring = Proxy::start(pool(&backends).pool(BY_PATH)).await;
    let others = async {
        for algorithm in ["power_of_two", "round_robin"] {
            let proxy =
                Proxy::start(pool(&backends).pool(format!("algorithm = '{algorithm}'"))).await;
            let cause = under_load(
                &proxy,
                4,
                PATIENCE,
                proxy.wait_for_state("app", "c", "ejected"),
            )
            .await;
            assert!(cause.contains("of requests failed, against"), "{cause}");
        }
    };
    under_load(&ring, 4, PATIENCE, others).await;
    assert_eq!(ring.count("ejections_total").await, 0);
}

#[tokio::test]
async fn a_backend_that_never_answers_is_ejected_since_its_peers_do() {
    join_all(["", BY_PATH].map(async |algorithm| {
        let backends = demos(["delay=5ms", "delay=5ms", "fail=1,fault=hang"]);
        let proxy = Proxy::start(pool(&backends).pool(algorithm)).await;
        let cause = under_load(
            &proxy,
            16,
            300 * MS,
            proxy.wait_for_state("app", "c", "ejected"),
        )
        .await;
        assert!(cause.contains("got no reply"), "{cause}");
    }))
    .await;
}

#[tokio::test]
async fn grpc_calls_show_an_outlier_by_their_status_or_their_deadline() {
    join_all([Some("14"), None].map(async |status| {
        let answering = |status: Option<&'static str>| {
            Backend::start(Http2, move |_| async move {
                let Some(status) = status else {
                    return std::future::pending().await;
                };
                response(200, &[("content-type", "application/grpc"), ("grpc-status", status)], full(""))
            })
        };
        let backends = [Some("0"), Some("0"), status].map(answering);
        let config = Config::http(backends.iter().map(|it| it.address()));
        let proxy = Proxy::start(config.pool("protocol = 'http2'")).await;
        let headers = [("content-type", "application/grpc"), ("grpc-timeout", "300m")];
        let caller = async |_| {
            let mut client = proxy.client(Http2).await;
            loop {
                client.send(request("POST", "/a.B/C", &headers, full(""))).await;
                tokio::time::sleep(5 * MS).await;
            }
        };
        tokio::select! {
            _ = join_all((0..8).map(caller)) => unreachable!(),
            cause = proxy.wait_for_state("app", "c", "ejected") => assert!(cause.starts_with("outlier"), "{cause}"),
        }
    })).await;
}

#[tokio::test]
async fn a_slow_backend_loses_weight_until_it_is_quick_again() {
    let backends = demos(["delay=5ms", "delay=5ms", "delay=200ms"]);
    let proxy = Proxy::start(pool(&backends)).await;
    let recovers = async {
        proxy.wait_for_log("backend is slow").await;
        assert_eq!(proxy.count("backend_up").await, 3);
        assert!(proxy.count("slow_backends").await > 0);
        assert!(proxy.backends("app").await[2]["slowdown"].as_u64() >= Some(2));
        backends[2].change(|it| it.delay = MS);
        proxy.wait_for_log("backend is no longer slow").await;
    };
    under_load(&proxy, 8, PATIENCE, recovers).await;
}

#[tokio::test]
async fn a_trial_that_is_a_long_request_is_followed_by_another() {
    let backends = demos(["reset", "fail=1,fault=close"]);
    let keys = "passive = { failures = 1, eject = '200ms', max_eject = '200ms' }";
    let proxy = Proxy::start(pool(&backends).pool(keys)).await;
    under_load(
        &proxy,
        1,
        PATIENCE,
        proxy.wait_for_log("backend is ejected"),
    )
    .await;
    backends[1].change(|it| it.fault = Fault::Hang);
    let returns = async {
        eventually("the trial is under way", async || {
            backends[1].seen().active > 0
        })
        .await;
        backends[1].change(|it| it.fail = 0.0);
        proxy.wait_for_state("app", "b", "up").await;
        assert!(backends[1].seen().active > 0);
    };
    under_load(&proxy, 4, 10 * PATIENCE, returns).await;
}

#[tokio::test]
async fn a_pool_limits_itself_while_it_would_collapse() {
    let backends = demos(["delay=50ms,capacity=3"; 2]);
    let proxy = Proxy::start(pool(&backends)).await;
    let url = format!("http://{}/", proxy.web());
    let (overloading, load) = (
        std::sync::Arc::new(()),
        Load {
            patience: 500 * MS,
            ..Load::new(&url, 240, 2 * PATIENCE)
        },
    );
    let watch = std::sync::Arc::downgrade(&overloading);
    let running = tokio::task::spawn_blocking(move || load.run_while(|| watch.strong_count() > 0));

    proxy.wait_for_log("pool has collapsed").await;
    assert_eq!(proxy.count("pool_collapsed").await, 1);
    assert_eq!(proxy.status().await["pools"][0]["collapsed"], true);
    let served = async || proxy.count(r#"requests_total{code="200"}"#).await;
    let before = served().await;
    eventually("replies are in time again", async || {
        served().await >= before + 200
    })
    .await;
    drop(overloading);
    running.await.unwrap().unwrap();
    proxy.wait_for_log("the load has passed").await;
    assert_eq!(proxy.count("pool_collapsed").await, 0);
    assert!(proxy.count("pool_collapses_total").await > 0);
    assert!(proxy.backends("app").await[0]["limit"].is_null());
}

#[tokio::test]
async fn an_adaptive_limit_admits_every_idle_stream() {
    let backends = demos(["reset"; 2]);
    let proxy = Proxy::start(pool(&backends).pool(ADAPTIVE)).await;
    let streams = join_all((0..100).map(async |_| {
        let mut client = proxy.client(Http1).await;
        let head = client
            .open(request("GET", "/events?every=1h", &[], full("")))
            .await;
        (head, client)
    }));
    assert!(streams.await.iter().all(|(head, _)| head.status() == 200));
}

#[tokio::test]
async fn an_adaptive_limit_lets_traffic_move_to_a_slower_endpoint() {
    let backends = demos(["reset"; 2]);
    let proxy = Proxy::start(pool(&backends).pool(ADAPTIVE)).await;
    for (delay, seconds) in [("5ms", 2), ("500ms", 6)] {
        let url = format!("http://{}/delay/{delay}", proxy.web());
        let report = in_background(Load::new(&url, 100, Duration::from_secs(seconds))).await;
        assert!(report.failed() * 20 < report.sent(), "{report}");
    }
}
