//! Changing the settings of a running proxy.

mod listeners;
mod state;

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::symlink;

use futures_util::{SinkExt, StreamExt};
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;

use crate::cli::{assert_has, refusal};
use crate::support::*;

/// Top-level lines for a frontend `raw` before a pool of its own.
pub fn raw_frontend(backend: SocketAddr) -> String {
    format!(
        "frontends.raw = {{ protocol = 'tcp', listen = '127.0.0.1:0', pool = 'raw' }}\n\
         pools.raw.backends = ['{backend}']"
    )
}

/// A WebSocket through `web`, and a TCP session through `raw`, both to backends that echo.
pub struct Sessions(WebSocketStream<TcpStream>, Wire);

impl Sessions {
    pub async fn open(proxy: &Proxy) -> Sessions {
        let socket = TcpStream::connect(proxy.web()).await.unwrap();
        let handshake = tokio_tungstenite::client_async("ws://localhost/ws", socket);
        let websocket = soon(handshake).await.unwrap().0;
        let mut sessions = Sessions(websocket, Wire::connect(proxy.address("raw")).await);
        sessions.echo().await;
        sessions
    }

    pub async fn echo(&mut self) {
        self.0.send("ping".into()).await.unwrap();
        while soon(self.0.next()).await.unwrap().unwrap() != "ping".into() {}
        self.1.send("ping").await;
        self.1.expect("ping").await;
    }
}

/// The body of the next reply from `web`, which is its backend's name.
pub async fn served_by(proxy: &Proxy) -> String {
    proxy.get("/").await.text().to_owned()
}

#[tokio::test]
async fn a_stream_goes_on_and_the_next_request_uses_the_new_pool() {
    for pair in pairs() {
        let (old, new) = (
            Backend::manual(pair.backend),
            Backend::named(pair.backend, "new"),
        );
        let proxy = Proxy::start(Config::http([old.address()]).over(pair)).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client.start(request("GET", "/events", &[], empty())).await;
        let (feed, body) = streamed();
        old.answer(response(200, &[], body)).await;
        let mut events = soon(pending).await.unwrap().into_body();

        proxy.reload(Config::http([new.address()]).over(pair)).await;
        feed.send("after").await;
        drop(feed);
        expect_data(&mut events, "after").await;
        read_body(events).await.unwrap();
        assert_eq!(client.get("/").await.text(), "new");
    }
}

#[tokio::test]
async fn many_reloads_under_load_fail_no_request_and_close_no_connection() {
    let [a, b] = ["a", "b"].map(|name| demo_backends::Backend::start(name).unwrap());
    let [x, y] = ["", ""].map(Server::echo);
    let versions = [
        Config::http([a.addr()]).top(raw_frontend(x.address())),
        Config::http([b.addr(), a.addr()])
            .pool("algorithm = 'ip_hash'\nhealth.path = '/healthz'")
            .top(raw_frontend(y.address())),
        Config::http([b.addr()])
            .route("path = '/x'\nrespond.status = 200")
            .top(raw_frontend(y.address())),
    ];
    let proxy = Proxy::start(&versions[0]).await;
    let mut sessions = Sessions::open(&proxy).await;
    let mut traffic = Traffic::start(proxy.web());
    for version in versions.iter().cycle().skip(1).take(30) {
        proxy.reload(version).await;
        traffic.flows().await;
        sessions.echo().await;
    }
    assert_eq!(traffic.finish().await, 0);
    assert_eq!(
        proxy
            .count("config_reloads_total{result=\"success\"}")
            .await,
        30
    );
    drop(sessions);
    proxy.wait_until_idle().await;
}

#[tokio::test]
async fn a_reload_says_what_changed() {
    let base = || Config::http(["127.0.0.1:1"]);
    let proxy = Proxy::start(base().backend("127.0.0.1:2", "")).await;
    let said = proxy.cli(&["reload"]).await.success();
    assert_eq!(said, "reloaded: no setting changed\n");

    // The new pool comes first in the file, which must not make `web` look changed.
    let next = base()
        .backend("127.0.0.1:2", "weight = 3")
        .backend("127.0.0.1:3", "");
    let next = next
        .pool("algorithm = 'random'")
        .route("name = 'x'\npath = '/x'\npool = 'app'");
    let said = proxy
        .reload(next.top(raw_frontend(([127, 0, 0, 1], 4).into())))
        .await;
    let expected = "\
        + frontend raw (tcp on 127.0.0.1:0)\n\
        + route web/x\n\
        + pool raw (1 backend)\n\
        ~ pool app: algorithm power_of_two -> random\n\
        ~ backend app/b: weight 1 -> 3\n\
        + backend app/c\n\
        reloaded\n";
    assert_eq!(said, expected);
}

#[tokio::test]
async fn a_refused_reload_changes_nothing_and_is_reported_everywhere() {
    let [old, new] = ["old", "new"].map(|name| Backend::named(Http1, name));
    let (taken, free) = (Listener::bind(), Port::reserve());
    let proxy = Proxy::start(Config::http([old.address()])).await;
    let next = || Config::http([new.address()]);
    let (taken_at, free_at) = (taken.address(), free.address());
    let unbindable =
        format!("frontends.more = {{ listen = ['{free_at}', '{taken_at}'], pool = 'app' }}");
    let whole = next().to_string();
    let cases = [
        (next().pool("algoritm = 'random'").to_string(), "algoritm"),
        (whole[..whole.len() - 12].to_owned(), "evenkeel.toml"),
        (String::new(), "frontend"),
        (next().top(unbindable).to_string(), "cannot listen on"),
        (next().pool("tls.ca = 'gone.pem'").to_string(), "gone.pem"),
        (
            next().top("log.access = 'gone/log'").to_string(),
            "gone/log",
        ),
        (next().top("workers = 3").to_string(), "`workers`"),
        (
            next().top("admin.socket = 's'").to_string(),
            "`admin.socket`",
        ),
    ];
    for (failures, (config, named)) in (1..).zip(cases) {
        proxy.folder.write_config(config);
        assert_has(&refusal(proxy.cli(&["reload", "--dry-run"]).await), named);
        assert_has(&refusal(proxy.cli(&["reload"]).await), named);
        proxy.wait_for_log(named).await;
        let metrics = proxy.metrics().await;
        assert_eq!(
            metrics.count("config_reloads_total{result=\"failure\"}"),
            failures
        );
        assert_eq!(metrics.get("config_last_reload_successful"), Some(0.0));
        assert_eq!(served_by(&proxy).await, "old");
        assert!(TcpStream::connect(free_at).await.is_err());
    }
    proxy.folder.write_config(next());
    proxy.signal(Signal::SIGHUP);
    proxy
        .wait_for_metric("config_last_reload_successful", 1)
        .await;
    assert_eq!(served_by(&proxy).await, "new");
}

#[tokio::test]
async fn a_dry_run_says_who_would_move_and_changes_nothing() {
    let backends = ["a", "b", "c", "d"].map(|name| Backend::named(Http1, name));
    let first = |count| {
        Config::http(backends.iter().take(count).map(|it| it.address()))
            .pool("algorithm = 'consistent_hash'\nhash_key = 'path'\nsticky.key = 'path'")
    };
    let proxy = Proxy::start(first(4)).await;
    let mut on_last = Vec::new();
    for path in (0..40).map(|key| format!("/{key}")) {
        if proxy.get(&path).await.text() == "d" {
            on_last.push(path);
        }
    }
    proxy.folder.write_config(first(3));
    let said = proxy.cli(&["reload", "--dry-run"]).await.success();
    assert_has(&said, "- backend app/d\n");
    assert_has(
        &said,
        &format!(": {} sticky clients would move", on_last.len()),
    );
    let share = said.split_once("% of ring keys").unwrap().0;
    let share: f64 = share.rsplit(' ').next().unwrap().parse().unwrap();
    assert!((22.0..28.0).contains(&share), "{said}");

    assert_eq!(proxy.get(&on_last[0]).await.text(), "d");
    assert_eq!(proxy.count("config_reloads_total").await, 0);
}

#[tokio::test]
async fn watch_follows_each_swap_of_a_linked_folder() {
    let backends = ["0", "1", "2"].map(|name| Backend::named(Http1, name));
    let folder = Folder::new();
    // As the kubelet does it: evenkeel.toml -> ..data/evenkeel.toml, and ..data -> ..VERSION.
    let publish = |folder: &Folder, version: usize| {
        let config = Config::http([backends[version].address()]).top("watch = true");
        folder.write(&format!("..{version}/evenkeel.toml"), config.to_string());
        symlink(format!("..{version}"), folder.path("..next")).unwrap();
        fs::rename(folder.path("..next"), folder.path("..data")).unwrap();
    };
    publish(&folder, 0);
    symlink("..data/evenkeel.toml", folder.path("evenkeel.toml")).unwrap();
    let proxy = folder.start_with(&["run"]).await;
    for version in 1..3 {
        publish(&proxy.folder, version);
        fs::remove_dir_all(proxy.folder.path(&format!("..{}", version - 1))).unwrap();
        eventually_eq("the backend", version.to_string(), async || {
            served_by(&proxy).await
        })
        .await;
        proxy.cli(&["status"]).await.success();
    }
}

#[tokio::test]
async fn watch_outlasts_a_half_written_file() {
    let [old, new] = ["old", "new"].map(|name| Backend::named(Http1, name));
    let proxy = Proxy::start(Config::http([old.address()]).top("watch = true")).await;
    let text = proxy.folder.read("evenkeel.toml");
    let text = text.replace(&old.address().to_string(), &new.address().to_string());
    let (head, tail) = text.split_at(text.find("address").unwrap());

    let mut file = fs::File::create(proxy.folder.path("evenkeel.toml")).unwrap();
    file.write_all(head.as_bytes()).unwrap();
    proxy
        .wait_for_metric("config_last_reload_successful", 0)
        .await;
    assert_eq!(served_by(&proxy).await, "old");
    file.write_all(tail.as_bytes()).unwrap();
    proxy
        .wait_for_metric("config_last_reload_successful", 1)
        .await;
    assert_eq!(served_by(&proxy).await, "new");
    assert_eq!(proxy.count("config_reloads_total").await, 2);
}
