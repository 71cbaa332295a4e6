//! Frontends that a reload adds, removes, renames or moves.

use tokio::net::TcpStream;

use super::raw_frontend;
use crate::support::*;

#[tokio::test]
async fn a_removed_frontend_stops_listening_and_its_sessions_go_on() {
    let (backend, server) = (Backend::named(Http1, "a"), Server::echo("hello"));
    let plain = || Config::http([backend.address()]);
    let proxy = Proxy::start(plain()).await;
    let port = Port::reserve();
    let raw = raw_frontend(server.address()).replace("127.0.0.1:0", &port.address().to_string());
    proxy.reload(plain().top(raw)).await;
    let mut session = Wire::connect(proxy.address("raw")).await;
    session.expect("hello").await;

    proxy.reload(plain()).await;
    assert!(TcpStream::connect(port.address()).await.is_err());
    session.send("still here").await;
    session.expect("still here").await;
    assert_eq!(proxy.get("/").await.text(), "a");
    assert_eq!(proxy.addresses("web").len(), 1);
}

#[tokio::test]
async fn a_frontend_renamed_under_load_keeps_its_address_and_fails_nobody() {
    let backend = Backend::named(Http1, "a");
    let config = Config::http([backend.address()]).to_string();
    let proxy = Proxy::start(&config).await;
    let mut traffic = Traffic::start(proxy.web());
    for name in ["one", "two", "three"] {
        proxy
            .reload(config.replace("frontends.web", &format!("frontends.{name}")))
            .await;
        assert_eq!(proxy.address(name), proxy.web());
        traffic.flows().await;
    }
    traffic.finish().await;
}

#[tokio::test]
async fn a_frontend_changes_protocol_on_its_address() {
    let (backend, server) = (Backend::named(Http1, "a"), Server::echo("hello"));
    let proxy = Proxy::start(Config::http([backend.address()])).await;
    proxy.reload(Config::tcp([server.address()])).await;
    proxy.wire().await.expect("hello").await;
    proxy.reload(Config::http([backend.address()])).await;
    assert_eq!(proxy.get("/").await.text(), "a");
}

#[tokio::test]
async fn a_frontend_widens_to_an_address_that_overlaps_its_own() {
    let port = Port::reserve_everywhere();
    let (backend, first_address) = (
        Backend::named(Http1, "a"),
        ([127, 0, 0, 1], port.number()).into(),
    );
    let config = |listen: String| Config::http([backend.address()]).listen(listen);
    let proxy = Proxy::start(config(format!("127.0.0.1:{}", port.number()))).await;
    let mut traffic = Traffic::start(first_address);
    proxy.reload(config(format!(":{}", port.number()))).await;
    traffic.flows().await;
    let second_address = ([127, 0, 0, 2], port.number()).into();
    assert_eq!(
        Client::connect(Http1, second_address)
            .await
            .get("/")
            .await
            .text(),
        "a"
    );
    traffic.finish().await;
}

#[tokio::test]
async fn the_admin_listener_moves() {
    let [old, new] = [(); 2].map(|()| Port::reserve());
    let config = |port: &Port| {
        Config::http(["127.0.0.1:1"]).top(format!("admin.listen = '{}'", port.address()))
    };
    let proxy = Proxy::start(config(&old)).await;
    proxy.reload(config(&new)).await;
    let reply = Client::connect(Http1, new.address())
        .await
        .get("/livez")
        .await;
    assert_eq!(reply.outcome(), "200");
    assert!(TcpStream::connect(old.address()).await.is_err());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn when_a_frontend_goes_a_client_is_either_served_or_refused_before_it_sends() {
    let (backend, port) = (Backend::named(Http1, "a"), Port::reserve());
    let plain = || Config::http([backend.address()]);
    let more = format!(
        "frontends.more = {{ listen = '{}', pool = 'app' }}",
        port.address()
    );
    let proxy = Proxy::start(plain().top(more)).await;
    let mut silent = Wire::connect(port.address()).await;
    let clients =
        futures_util::future::join_all((0..16).map(|_| ask_until_refused(port.address())));
    let removal = async {
        proxy.reload(plain()).await;
        assert_eq!(silent.exchange(raw_get("/")).await.text(), "a");
    };
    soon(async { tokio::join!(clients, removal) }).await;
}
