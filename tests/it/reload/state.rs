//! What a reload leaves as it is, and `drain` and `enable`.

use super::{raw_frontend, served_by};
use crate::cli::assert_has;
use crate::support::*;

#[tokio::test]
async fn a_backend_that_is_down_or_drained_stays_so() {
    let backends = ["a", "b", "c"].map(|name| demo_backends::Backend::start(name).unwrap());
    backends[0].change(|it| it.healthy = false);
    let config = Config::http(backends.iter().map(|it| it.addr()))
        .pool("algorithm = 'round_robin'\nhealth = { path = '/healthz', interval = '1h', timeout = '1m' }");
    let proxy = Proxy::start(&config).await;
    let cause = proxy.wait_for_state("app", "a", "down").await;
    proxy.wait_for_state("app", "c", "up").await;
    proxy.cli(&["drain", "app", "b"]).await.success();

    proxy.reload(config.pool("retry.retries = 1")).await;
    assert_eq!(proxy.backends("app").await[0]["cause"], cause);
    for _ in 0..6 {
        assert_eq!(served_by(&proxy).await, "c\n");
    }
    proxy.cli(&["enable", "app", "b"]).await.success();
    eventually_eq("the backend", "b\n", async || served_by(&proxy).await).await;
}

#[tokio::test]
async fn rotation_stickiness_and_counters_carry_on() {
    let backends = ["a", "b", "c"].map(|name| Backend::named(Http1, name));
    let config = Config::http(backends.iter().map(|it| it.address()))
        .pool("algorithm = 'round_robin'\nsticky.key = 'path'");
    let proxy = Proxy::start(&config).await;
    let mut client = proxy.client(Http1).await;
    let mut owners = String::new();
    for key in 0..6 {
        owners += client.get(&format!("/{key}")).await.text();
        proxy
            .reload(config.clone().pool(format!("retry.retries = {key}")))
            .await;
    }
    assert_eq!(owners, "abcabc");
    for (key, owner) in owners.char_indices().rev() {
        assert_eq!(
            client.get(&format!("/{key}")).await.text(),
            owner.to_string()
        );
    }
    proxy.wait_for_metric("requests_total", 12).await;
    assert_eq!(
        proxy.count("backend_selected_total{backend=\"a\"}").await,
        4
    );
}

#[tokio::test]
async fn the_queue_and_the_work_in_flight_carry_on() {
    let backend = Backend::manual(Http1);
    let config = Config::http([backend.address()])
        .pool("admission = { max_active = 1, queue_timeout = 'off' }");
    let proxy = Proxy::start(&config).await;
    let (mut first, mut second) = (proxy.client(Http1).await, proxy.client(Http1).await);
    let running = first.start(request("GET", "/", &[], empty())).await;
    let (_, responder) = backend.next().await;
    let waiting = second.start(request("GET", "/", &[], empty())).await;
    proxy.wait_for_metric("queue_length", 1).await;

    proxy.reload(config.pool("algorithm = 'random'")).await;
    assert!(backend.stays_idle().await);
    responder.send(ok("first"));
    backend.answer(ok("second")).await;
    assert_eq!(Reply::of(running).await.text(), "first");
    assert_eq!(Reply::of(waiting).await.text(), "second");
}

#[tokio::test]
async fn a_removed_backend_finishes_its_work_and_then_its_series_go() {
    let (kept, removed) = (Backend::named(Http1, "a"), Backend::manual(Http1));
    let both = Config::http([""; 0]).backend(kept.address(), "backup = true");
    let proxy = Proxy::start(both.backend(removed.address(), "")).await;
    let mut client = proxy.client(Http1).await;
    let pending = client.start(request("GET", "/", &[], empty())).await;
    let (_, responder) = removed.next().await;

    proxy.reload(Config::http([kept.address()])).await;
    assert_eq!(served_by(&proxy).await, "a");
    assert_eq!(proxy.count("backend_active{backend=\"b\"}").await, 1);
    responder.send(ok("late"));
    assert_eq!(Reply::of(pending).await.text(), "late");
    let is_gone = async || !proxy.metrics().await.0.contains("backend=\"b\"");
    eventually("the series are gone", is_gone).await;
}

#[tokio::test]
async fn drain_moves_sticky_clients_and_waits_for_running_work() {
    let (a, b) = (Backend::manual(Http1), Backend::named(Http1, "b"));
    let config = Config::http([a.address(), b.address()])
        .pool("algorithm = 'round_robin'\nsticky.key = 'client_ip'");
    let proxy = Proxy::start(config).await;
    let mut client = proxy.client(Http1).await;
    let pending = client.start(request("GET", "/", &[], empty())).await;
    let (_, responder) = a.next().await;

    let wait = || Program::start(&mut proxy.folder.command(&["drain", "app", "a", "--wait"]));
    let mut overruled = wait();
    overruled.wait_for_log("1 in flight").await;
    proxy.cli(&["enable", "app", "a"]).await.success();
    assert_eq!(overruled.wait_for_exit().await.code(), Some(1));

    let mut waiting = wait();
    waiting.wait_for_log("1 in flight").await;
    assert_eq!(served_by(&proxy).await, "b");
    assert!(waiting.is_running());
    responder.send(ok("a"));
    assert_eq!(Reply::of(pending).await.text(), "a");
    assert!(waiting.wait_for_exit().await.success());
    assert_has(&waiting.stdout(), "app/a is drained");

    let said = proxy.cli(&["drain", "app", "b"]).await.success();
    assert_has(&said, "no backend of pool app is up");
}

#[tokio::test]
async fn a_request_that_waits_through_a_reload_speaks_as_its_new_backend_does() {
    let limit = "admission = { max_active = 1, queue_timeout = '1m' }";
    let (proxy, old) = manual_with(Pair::HTTP1, |config| config.pool(limit)).await;
    let (mut first, mut second) = (proxy.client(Http1).await, proxy.client(Http1).await);
    let (_occupant, _held) = (first.start_get("/").await, old.next().await);
    let waiting = second.start_get("/").await;
    proxy.wait_for_metric("queue_length", 1).await;

    let new = Backend::named(Http2Tls, "new");
    let pair = Pair {
        client: Http1,
        backend: Http2Tls,
    };
    (proxy.reload(Config::http([new.address()]).over(pair).pool(limit))).await;
    assert_eq!(Reply::of(waiting).await.text(), "new");
}

#[tokio::test]
async fn a_refused_file_shows_its_secrets_only_to_the_command() {
    let config = || Config::http(["127.0.0.1:1"]);
    let proxy = Folder::new().env("KEY", "hun ter").start(config()).await;
    for faulty in [
        "health.path = '/?key=${KEY}'",
        "sticky = { cookie = 's', secret = 'hun ter and sixteen more', ttl = 'soon' }",
    ] {
        proxy.folder.write_config(config().pool(faulty));
        for command in ["reload", "upgrade"] {
            assert!(proxy.cli(&[command]).await.text().contains("hun ter"));
        }
        assert!(!proxy.status().await.to_string().contains("hun ter"));
    }
    proxy.reload(config()).await;
    proxy.wait_for_log("reloaded").await;
    assert!(!proxy.log().contains("hun ter"));
}

#[tokio::test]
async fn a_removed_pool_and_frontend_are_shown_until_their_work_ends() {
    let server = Server::echo("hi");
    let (without, with) = (
        Config::http(["127.0.0.1:1"]),
        raw_frontend(server.address()),
    );
    let with = without.clone().top(with);
    let proxy = Proxy::start(&with).await;
    let mut session = Wire::connect(proxy.address("raw")).await;
    session.expect("hi").await;
    let (active, open) = (
        r#"backend_active{pool="raw"}"#,
        r#"connections_active{frontend="raw"}"#,
    );
    // What comes back takes its running work with it.
    for (config, removed) in [(&without, true), (&with, false), (&without, true)] {
        proxy.reload(config).await;
        let (status, metrics) = (proxy.status().await, proxy.metrics().await);
        for kind in ["frontends", "pools"] {
            let listed = status[kind].as_array().unwrap().iter();
            let raw = listed.filter(|it| it["name"] == "raw");
            assert_eq!(Vec::from_iter(raw.map(|it| &it["removed"])), [removed]);
        }
        assert_eq!([active, open].map(|it| metrics.count(it)), [1, 1]);
    }
    let backend = proxy.backends("raw").await.remove(0);
    assert_eq!(backend["state"], "removed");
    assert_eq!(
        proxy
            .metrics()
            .await
            .get(r#"backends{pool="raw",state="up"}"#),
        None
    );
    assert_has(&proxy.cli(&["status"]).await.success(), "pool raw: removed");

    let drain = ["drain", "raw", backend["name"].as_str().unwrap(), "--wait"];
    let mut drain = Program::start(&mut proxy.folder.command(&drain));
    drain.wait_for_log("1 in flight").await;
    drop(session);
    assert!(drain.wait_for_exit().await.success());
    eventually("its series are gone", async || {
        !proxy.metrics().await.0.contains("\"raw\"")
    })
    .await;
}
