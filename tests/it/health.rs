//! Probes, passive checks, and what follows from their verdicts.

use std::collections::BTreeSet;

use bytes::Bytes;
use demo_backends::{Backend as Demo, Fault};
use http::HeaderMap;
use hyper::body::Frame;

use crate::support::*;

/// Probes that come quickly, and that a busy machine cannot make late.
const QUICK: &str = "health.interval = '20ms'\nhealth.timeout = '30s'";

/// One probe, and no other while the test runs.
const ONCE: &str = "health.interval = '1h'\nhealth.timeout = '30s'";

const HEALTHZ: &str = "health.path = '/healthz'";

fn demos<const N: usize>(names: [&str; N]) -> [Demo; N] {
    names.map(|name| Demo::start(name).unwrap())
}

fn round_robin(backends: &[Demo]) -> Config {
    Config::http(backends.iter().map(Demo::addr)).pool("algorithm = 'round_robin'")
}

/// The names of the backends that answer a run of requests, in alphabetical order.
async fn serving(proxy: &Proxy) -> String {
    let mut client = proxy.client(Http1).await;
    let mut names = BTreeSet::new();
    for _ in 0..8 {
        let reply = client.get("/").await;
        assert_eq!(reply.status, 200, "{}", reply.outcome());
        names.insert(reply.text().trim().to_owned());
    }
    names.into_iter().collect()
}

#[tokio::test]
async fn http_probes_take_a_backend_out_and_back_and_log_each_change_once() {
    let backends = demos(["a", "b"]);
    let proxy = Proxy::start(round_robin(&backends).pool(QUICK).pool(HEALTHZ)).await;
    proxy.wait_for_metric("backend_up", 2).await;
    assert_eq!(serving(&proxy).await, "ab");

    backends[1].change(|it| it.healthy = false);
    let cause = proxy.wait_for_state("app", "b", "down").await;
    assert_eq!(cause, "probe: status 503, 3 in a row");
    assert_eq!(proxy.count("backend_up").await, 1);
    assert_eq!(serving(&proxy).await, "a");
    let probes = backends[1].seen().probes;
    eventually("more probes fail", async || {
        backends[1].seen().probes > probes + 3
    })
    .await;

    backends[1].change(|it| it.healthy = true);
    proxy.wait_for_state("app", "b", "up").await;
    assert_eq!(serving(&proxy).await, "ab");
    proxy.wait_for_log(&cause).await;
    assert_eq!(proxy.log().matches(&cause).count(), 1);
}

#[tokio::test]
async fn an_http_probe_speaks_the_pools_protocol_and_asks_what_it_is_told() {
    for pair in pairs_where(|pair| pair.client == Http1) {
        let backend = Backend::manual(pair.backend);
        let config = Config::http([backend.address()]).over(pair).pool(ONCE).pool(
            "health.path = '/ready?deep=1'\nhealth.method = 'POST'\nhealth.expect_status = [418]\n\
             health.headers = { host = 'app.test', x-token = 'sesame' }",
        );
        let proxy = Proxy::start(config).await;
        let seen = backend.answer(response(418, &[], empty())).await;
        assert_eq!(
            (seen.method.as_str(), seen.target()),
            ("POST", "/ready?deep=1")
        );
        assert_eq!(seen.header("host").or(seen.uri.host()), Some("app.test"));
        assert_eq!(seen.header("x-token"), Some("sesame"));
        proxy.wait_for_state("app", "a", "up").await;
    }
}

#[tokio::test]
async fn expect_body_is_found_across_chunks_or_the_cause_quotes_the_body() {
    let [a, b] = [(); 2].map(|()| Backend::manual(Http1));
    let config = Config::http([a.address(), b.address()])
        .pool(ONCE)
        .pool(HEALTHZ);
    let proxy = Proxy::start(config.pool("health.expect_body = 'primary'\nhealth.fall = 1")).await;

    let (feed, body) = streamed();
    let seen = a.answer(response(200, &[], body)).await;
    assert_eq!(seen.header("host").unwrap(), a.address().to_string());
    feed.send("role: pri").await;
    feed.send("mary").await;
    proxy.wait_for_state("app", "a", "up").await;

    b.answer(ok("role: replica\n")).await;
    let cause = proxy.wait_for_state("app", "b", "down").await;
    assert!(
        cause.contains(r"expecting 'primary' but got 'role: replica\n'"),
        "{cause}"
    );
}

#[tokio::test]
async fn tcp_probes_notice_a_closed_port_and_a_pool_never_fails_open() {
    let mut backends = demos(["a"]);
    let proxy = Proxy::start(round_robin(&backends).pool(QUICK)).await;
    assert_eq!(serving(&proxy).await, "a");
    backends[0].kill();
    let cause = proxy.wait_for_state("app", "a", "down").await;
    assert!(cause.contains("refused"), "{cause}");
    assert_eq!(proxy.get("/").await.outcome(), "503 no_backend sent=?0");
    backends[0].revive().unwrap();
    proxy.wait_for_state("app", "a", "up").await;
}

#[tokio::test]
async fn a_script_runs_its_steps_in_order() {
    let server = |role: &'static str| {
        Listener::bind().serve(move |mut wire| async move {
            wire.send("hello\r\n").await;
            wire.expect("ROLE\r\n").await;
            wire.send(role).await;
        })
    };
    let (a, b) = (server("you see master\r\n"), server("slave\r\n"));
    let steps = r#"health.type = "script"
        health.steps = [{ expect = "hello\r\n" }, { send = "ROLE\r\n", expect = "master" }]"#;
    let proxy = Proxy::start(
        Config::tcp([a.address(), b.address()])
            .pool(QUICK)
            .pool(steps),
    )
    .await;
    proxy.wait_for_state("app", "a", "up").await;
    let cause = proxy.wait_for_state("app", "b", "down").await;
    assert!(
        cause.contains(r"expecting 'master' but got 'slave\r\n'"),
        "{cause}"
    );
}

#[tokio::test]
async fn grpc_probes_pass_only_on_serving() {
    let health = |status: u8, code: &'static str| {
        Backend::start(Http2, move |request| async move {
            let seen = Seen::read(request).await.ok()?;
            assert_eq!(seen.target(), "/grpc.health.v1.Health/Check");
            assert_eq!(seen.body, &b"\0\0\0\0\x06\x0a\x04shop"[..]);
            let message = Frame::data(Bytes::from(vec![0, 0, 0, 0, 2, 8, status]));
            let mut trailers = HeaderMap::new();
            trailers.insert("grpc-status", code.parse().unwrap());
            let body = framed([message, Frame::trailers(trailers)]);
            Some(response(200, &[("content-type", "application/grpc")], body))
        })
    };
    let backends = [health(1, "0"), health(2, "0"), health(1, "12")];
    let config = Config::http(backends.iter().map(|it| it.address())).pool(QUICK);
    let grpc = "protocol = 'http2'\nhealth.type = 'grpc'\nhealth.service = 'shop'";
    let proxy = Proxy::start(config.pool(grpc)).await;
    proxy.wait_for_state("app", "a", "up").await;
    for (backend, expected) in [("b", "NOT_SERVING"), ("c", "no health service")] {
        let cause = proxy.wait_for_state("app", backend, "down").await;
        assert!(cause.contains(expected), "{cause}");
    }
}

#[tokio::test]
async fn probes_verify_certificates_unless_told_not_to() {
    let stranger = Authority::new("Stranger").issue(&["localhost"]);
    let listener = Listener::bind().with_tls(stranger.server_config());
    let backend = Backend::on(listener, Http1, async |_| ok(""));
    let config = Config::http([backend.address()]).pool(QUICK).pool(HEALTHZ);
    let config = config.pool("tls = { ca = 'ca.pem', server_name = 'localhost' }");
    let proxy = Proxy::start(&config).await;
    let cause = proxy.wait_for_state("app", "a", "down").await;
    assert!(cause.contains("certificate"), "{cause}");
    proxy
        .reload(config.pool("health.tls = { verify = false }"))
        .await;
    proxy.wait_for_state("app", "a", "up").await;
}

#[tokio::test]
async fn probes_announce_themselves_as_local() {
    let version_2 = b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0";
    for (version, header) in [("v1", &b"PROXY UNKNOWN\r\n"[..]), ("v2", version_2)] {
        let listener = Listener::bind();
        let config = Config::tcp([listener.address()]).pool(ONCE);
        let _proxy = Proxy::start(config.pool(format!("proxy_protocol = '{version}'"))).await;
        listener.accept().await.expect(header).await;
    }
}

#[tokio::test]
async fn one_address_in_two_pools_has_a_verdict_in_each() {
    let (database, agent) = (Port::reserve(), Demo::start("agent").unwrap());
    let pool = |name: &str, path: &str| {
        let (address, port) = (database.address(), agent.addr().port());
        format!(
            "[frontends.{name}]\nprotocol = 'tcp'\nlisten = '127.0.0.1:0'\npool = '{name}'\n\
             [pools.{name}]\nbackends = [{{ name = 'db', address = '{address}' }}]\n\
             {QUICK}\nhealth.port = {port}\nhealth.path = '{path}'\n"
        )
    };
    let proxy = Proxy::start(pool("writes", "/status/200") + &pool("reads", "/status/503")).await;
    proxy.wait_for_state("reads", "db", "down").await;
    proxy.wait_for_state("writes", "db", "up").await;
}

#[tokio::test]
async fn requests_wait_for_the_first_verdict_which_one_probe_gives() {
    let backend = Backend::manual(Http1);
    let config = Config::http([backend.address()]).pool(ONCE).pool(HEALTHZ);
    let proxy = Proxy::start(config.clone().top("workers = 4")).await;
    let (probe, verdict) = backend.next().await;
    assert_eq!(probe.target(), "/healthz");

    let mut client = proxy.client(Http1).await;
    let pending = client.start(request("GET", "/early", &[], empty())).await;
    assert!(backend.stays_idle().await);
    verdict.send(ok(""));
    assert_eq!(backend.answer(ok("served")).await.target(), "/early");
    assert_eq!(Reply::of(pending).await.text(), "served");

    // A reload that leaves the probes' settings alone leaves their schedule alone.
    proxy
        .reload(config.top("workers = 4").pool("algorithm = 'random'"))
        .await;
    assert!(backend.stays_idle().await);
}

#[tokio::test]
async fn a_probe_may_outlast_the_interval_but_not_its_timeout() {
    let backend = Backend::manual(Http1);
    let config = Config::http([backend.address()]).pool(HEALTHZ);
    let proxy = Proxy::start(config.clone().pool(QUICK)).await;
    let (_, verdict) = backend.next().await;
    assert!(backend.stays_idle().await, "probes overlapped");
    verdict.send(ok(""));
    proxy.wait_for_state("app", "a", "up").await;

    proxy
        .reload(config.pool("health.interval = '20ms'\nhealth.timeout = '50ms'"))
        .await;
    let cause = proxy.wait_for_state("app", "a", "down").await;
    assert!(cause.contains("after 50ms"), "{cause}");
}

#[tokio::test]
async fn a_removed_backend_is_no_longer_probed() {
    let (kept, removed) = (Demo::start("a").unwrap(), Backend::manual(Http1));
    let config = |addresses: &[_]| Config::http(addresses).pool(QUICK).pool(HEALTHZ);
    let proxy = Proxy::start(config(&[kept.addr(), removed.address()])).await;
    let (_, verdict) = removed.next().await;
    proxy.reload(config(&[kept.addr()])).await;
    soon(verdict.cancelled()).await;
    assert!(removed.stays_idle().await);
}

#[tokio::test]
async fn a_backup_serves_only_while_no_other_backend_can() {
    let [a, b] = demos(["a", "b"]);
    let config = Config::http([a.addr()]).backend(b.addr(), "backup = true");
    let proxy = Proxy::start(config.pool(QUICK).pool(HEALTHZ)).await;
    proxy.wait_for_metric("backend_up", 2).await;
    for (healthy, state, expected) in [(true, "up", "a"), (false, "down", "b"), (true, "up", "a")] {
        a.change(|it| it.healthy = healthy);
        proxy.wait_for_state("app", "a", state).await;
        assert_eq!(serving(&proxy).await, expected);
    }
}

#[tokio::test]
async fn only_close_on_down_cuts_open_sessions() {
    for cut in [false, true] {
        let [a] = demos(["a"]);
        let agent = format!(
            "health.port = {}\nhealth.close_on_down = {cut}",
            a.addr().port()
        );
        let config = Config::tcp([a.tcp_addr()]).pool(QUICK).pool(HEALTHZ);
        let proxy = Proxy::start(config.pool(agent)).await;
        let mut session = proxy.wire().await;
        session.expect("a\n").await;
        a.change(|it| it.healthy = false);
        proxy.wait_for_state("app", "a", "down").await;
        if cut {
            session.ending().await;
            proxy.wait_until_idle().await;
        } else {
            session.send("still here").await;
            session.expect("still here").await;
        }
    }
}

#[tokio::test]
async fn a_failing_backend_is_ejected_and_returns_after_a_trial() {
    let backends = demos(["a", "b"]);
    backends[1].change(|it| (it.fail, it.fault) = (1.0, Fault::Close));
    let passive = |eject: &str| {
        round_robin(&backends).pool(format!("passive = {{ failures = 2, eject = '{eject}' }}"))
    };

    let proxy = Proxy::start(passive("4m")).await;
    assert_eq!(serving(&proxy).await, "a");
    let cause = proxy.wait_for_state("app", "b", "ejected").await;
    assert!(cause.contains("2 in a row"), "{cause}");
    assert_eq!(serving(&proxy).await, "a");
    assert_eq!(backends[1].seen().requests, 2);
    assert_eq!(
        proxy.count(r#"backend_failures_total{backend="b"}"#).await,
        2
    );

    let proxy = Proxy::start(passive("50ms")).await;
    assert_eq!(serving(&proxy).await, "a");
    proxy.wait_for_log("2 in a row").await;
    backends[1].change(|it| it.fail = 0.0);
    eventually_eq("who serves", "ab", async || serving(&proxy).await).await;
    proxy.wait_for_state("app", "b", "up").await;
}

#[tokio::test]
async fn statuses_count_only_if_listed_and_the_last_backend_is_never_ejected() {
    let backends = demos(["a", "b"]);
    let config =
        round_robin(&backends).pool("passive = { failures = 2, on = [503], eject = '4m' }");
    let proxy = Proxy::start(config).await;
    for (status, left) in [(500, 2), (503, 1)] {
        for _ in 0..12 {
            assert_eq!(proxy.get(&format!("/status/{status}")).await.status, status);
        }
        assert_eq!(proxy.count("backend_up").await, left);
    }
    assert_eq!(serving(&proxy).await.len(), 1);
}

#[tokio::test]
async fn running_out_of_descriptors_marks_no_backend_down() {
    let backend = Backend::named(Http1, "a");
    let config = Config::http([backend.address()])
        .pool(QUICK)
        .pool("health.fall = 1");
    let config = config.frontend("max_connections = 1000\ntimeouts.header = '5m'");
    let proxy = Proxy::start(config).await;
    proxy.wait_for_state("app", "a", "up").await;
    proxy.limit_descriptors(64);
    let mut clients = Vec::new();
    for _ in 0..80 {
        clients.push(proxy.wire().await);
    }
    proxy.wait_for_log("probes are skipped").await;
    drop(clients);
    eventually("it serves again", async || {
        proxy.get("/").await.status == 200
    })
    .await;
    assert!(!proxy.log().contains("backend is down"), "{}", proxy.log());
}

#[tokio::test]
async fn localhost_is_one_backend_whichever_family_serves_it() {
    for served in ["127.0.0.1", "[::1]"] {
        let port = Port::reserve_everywhere();
        let listener = Listener::bind_at(format!("{served}:{}", port.number()).parse().unwrap());
        let backend = Backend::on(listener, Http1, async |_| ok("a"));
        let config = Config::http([format!("localhost:{}", backend.address().port())]);
        for config in [config.clone(), config.pool(QUICK)] {
            let proxy = Proxy::start(config).await;
            assert_eq!(serving(&proxy).await, "a");
            assert_eq!(proxy.backends("app").await.len(), 1);
            for counter in ["failures_total", "backend_failures_total", "retries_total"] {
                assert_eq!(proxy.count(counter).await, 0, "{counter}");
            }
            assert!(!proxy.log().contains("WARN"), "{}", proxy.log());
        }
    }
}
