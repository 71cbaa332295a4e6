//! `evenkeel status` and `/status`.

use serde_json::Value;

use crate::support::*;

/// A backend's row of the table, with single spaces.
fn row(table: &str, backend: &str) -> String {
    let mut rows = table
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace()));
    rows.find(|cells| cells.first() == Some(&backend))
        .expect(table)
        .join(" ")
}

#[tokio::test]
async fn status_says_who_serves_who_does_not_and_why() {
    let [a, b] = ["a", "b"].map(|name| Backend::named(Http1, name));
    let closed = Port::reserve();
    let config = Config::http([a.address()])
        .backend(b.address(), "weight = 3")
        .backend(closed.address(), "")
        .pool("algorithm = 'round_robin'\nhealth.timeout = '30s'");
    let proxy = Proxy::start(config).await;
    proxy.wait_for_state("app", "c", "down").await;
    proxy.wait_for_metric("backend_up", 2).await;
    for _ in 0..8 {
        proxy.get("/").await;
    }
    proxy.cli(&["drain", "app", "a"]).await.success();

    let table = proxy.cli(&["status"]).await.success();
    assert!(
        table.contains("pool app: 1 of 3 up, round_robin"),
        "{table}"
    );
    assert!(!table.contains('\x1b'), "colour on a file");
    for (backend, state, why) in [("a", " drained ", "by command"), ("c", " down ", "refused")] {
        let row = row(&table, backend);
        assert!(row.contains(state) && row.contains(why), "{table}");
    }

    let json: Value =
        serde_json::from_str(&proxy.cli(&["status", "--json"]).await.success()).unwrap();
    for report in [json, proxy.status().await] {
        assert_eq!(report["pid"], proxy.pid().as_raw());
        assert_eq!(report["frontends"][0]["connections_total"], 8);
        let heavy = &report["pools"][0]["backends"][1];
        assert_eq!(
            (&heavy["state"], &heavy["selected"]),
            (&"up".into(), &6.into())
        );
        assert!(heavy["latency_seconds"].as_f64().unwrap() > 0.0);
        humantime::parse_rfc3339(heavy["since"].as_str().unwrap()).unwrap();
    }

    let coloured = run(proxy
        .folder
        .command(&["status"])
        .env("CLICOLOR_FORCE", "1")
        .env_remove("NO_COLOR"))
    .await;
    assert!(coloured.success().contains("\x1b[31m  c "));
}

#[tokio::test]
async fn the_share_is_of_recent_work() {
    let [a, b] = ["a", "b"].map(|name| Backend::named(Http1, name));
    let config = Config::http([a.address(), b.address()]).pool("algorithm = 'round_robin'");
    let proxy = Proxy::start(config).await;
    let shares = async || {
        proxy.get("/").await;
        proxy.get("/").await;
        Vec::from_iter(
            proxy
                .backends("app")
                .await
                .iter()
                .map(|it| it["share"].as_f64()),
        )
    };
    eventually_eq("the shares", [Some(0.5), Some(0.5)], shares).await;
    proxy.cli(&["drain", "app", "a"]).await.success();
    eventually_eq("the shares", [Some(0.0), Some(1.0)], shares).await;
}

#[tokio::test]
async fn a_refused_reload_shows_until_one_succeeds() {
    let port = Port::reserve();
    let config = Config::http([port.address()]);
    let proxy = Proxy::start(&config).await;
    proxy
        .folder
        .write_config(config.clone().pool("algoritm = 'random'"));
    assert_eq!(proxy.cli(&["reload"]).await.code, Some(1));
    let table = proxy.cli(&["status"]).await.success();
    assert!(
        table.contains("The last reload was refused") && table.contains("algoritm"),
        "{table}"
    );
    proxy
        .wait_for_metric("config_last_reload_successful", 0)
        .await;

    proxy.reload(config).await;
    assert!(!proxy.cli(&["status"]).await.success().contains("refused"));
    proxy.wait_for_metric("config_reloads_total", 2).await;
}
