//! Connections and descriptors: their limits, and their spread over workers.

use std::fs;

use crate::support::*;

#[tokio::test]
async fn past_max_connections_a_client_is_refused_until_a_place_is_free() {
    let backend = Backend::named(Http1, "a");
    let limit =
        |most| Config::http([backend.address()]).frontend(format!("max_connections = {most}"));
    let proxy = Proxy::start(limit(3)).await;
    // With its next request begun, a connection is not closed to make room.
    let hold = async || {
        let mut client = proxy.wire().await;
        assert_eq!(client.exchange(raw_get("/") + "G").await.outcome(), "200");
        client
    };
    let mut held = vec![hold().await, hold().await, hold().await];
    let refused = async || proxy.wire().await.message().await.outcome();
    assert_eq!(refused().await, "503 local_resources sent=?0");
    proxy
        .wait_for_metric("failures_total{reason=\"local_resources\"}", 1)
        .await;
    proxy.wait_for_log("max_connections, 3").await;

    // The count is the frontend's, not that of one version of its settings.
    proxy.reload(limit(4)).await;
    let _fourth = hold().await;
    assert_eq!(refused().await, "503 local_resources sent=?0");
    held.pop();
    proxy.wait_for_metric("connections_active", 3).await;
    assert_eq!(proxy.get("/").await.outcome(), "200");
}

#[tokio::test]
async fn past_max_connections_a_tcp_client_is_reset() {
    let server = Server::echo("hello");
    let proxy = Proxy::start(Config::tcp([server.address()]).frontend("max_connections = 1")).await;
    let mut first = proxy.wire().await;
    first.expect("hello").await;
    assert_eq!(proxy.wire().await.ending().await, Ending::Reset);
    assert_eq!(server.connections(), 1);
}

#[tokio::test]
async fn the_soft_descriptor_limit_is_raised() {
    let backend = Backend::named(Http1, "a");
    let proxy = Folder::new()
        .ulimit("-Sn 48")
        .start(Config::http([backend.address()]))
        .await;
    let mut held = Vec::new();
    for _ in 0..64 {
        let mut wire = proxy.wire().await;
        assert_eq!(wire.exchange(raw_get("/")).await.outcome(), "200");
        held.push(wire);
    }
}

/// Sums a field of a file that Linux keeps for each of the workers' threads.
fn of_workers(proxy: &Proxy, file: &str, field: impl Fn(&str) -> u64) -> u64 {
    let threads = fs::read_dir(format!("/proc/{}/task", proxy.pid())).unwrap();
    let read = |thread: &fs::DirEntry, file| fs::read_to_string(thread.path().join(file));
    let workers = threads
        .flatten()
        .filter(|it| read(it, "comm").is_ok_and(|name| name.starts_with("worker")));
    workers.map(|it| field(&read(&it, file).unwrap())).sum()
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn when_descriptors_run_out_the_proxy_rests_and_then_recovers() {
    let backend = Backend::named(Http1, "a");
    let config = Config::http([backend.address()])
        .frontend("max_connections = 1000\ntimeouts.header = 'off'");
    let proxy = Proxy::start(config).await;
    proxy.limit_descriptors(64);
    let mut crowd = Vec::new();
    for _ in 0..100 {
        crowd.push(proxy.wire().await);
    }
    proxy.wait_for_log("cannot accept").await;
    // A thread in a busy loop is never seen asleep.
    let awake = |stat: &str| u64::from(!stat.contains(") S "));
    eventually_eq("workers awake", 0, async || {
        of_workers(&proxy, "stat", awake)
    })
    .await;

    drop(crowd);
    eventually_eq("a reply", "200", async || proxy.get("/").await.outcome()).await;
    proxy.wait_until_idle().await;
    assert_eq!(proxy.count("backend_failures_total").await, 0);
}

/// Each worker has an epoll instance, and Linux lists what each one watches.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_few_long_connections_spread_evenly() {
    let server = Server::echo("hello");
    let proxy = Proxy::start(Config::tcp([server.address()]).top("workers = 4")).await;
    let watched = || -> Vec<usize> {
        let files = fs::read_dir(format!("/proc/{}/fdinfo", proxy.pid())).unwrap();
        let texts = files
            .flatten()
            .filter_map(|it| fs::read_to_string(it.path()).ok());
        texts
            .map(|text| text.matches("tfd:").count())
            .filter(|&count| count > 0)
            .collect()
    };
    // A reload returns only when every worker has dealt with all that came before.
    proxy.cli(&["reload"]).await.success();
    let mut sessions = Vec::new();
    for _ in 0..12 {
        let mut session = proxy.wire().await;
        session.expect("hello").await;
        sessions.push(session);
    }
    let mut busy = watched();
    busy.sort_unstable();
    // Three sessions of two sockets each, beside the listener. The control thread watches fewer.
    let (least, most) = (busy.iter().find(|&&count| count >= 7), busy.last());
    assert_eq!(least, most, "{busy:?}");
}
