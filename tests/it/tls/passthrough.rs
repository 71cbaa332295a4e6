//! TCP frontends that route by the server name.

use super::*;

fn greeting(listener: Listener, name: &'static str) -> Server {
    listener.serve(move |mut wire| async move {
        wire.send(name).await;
        wire.read_to_end().await;
    })
}

/// `*.shop.test` goes to `shop`, and the rest to `other`.
fn routed(shop: &Server, other: SocketAddr) -> Config {
    Config::tcp([other])
        .top(format!("[pools.shop]\nbackends = ['{}']", shop.address()))
        .route("host = '*.shop.test'\npool = 'shop'")
}

#[tokio::test]
async fn the_handshake_reaches_the_backend_for_its_name() {
    let identity = AUTHORITY.issue(&["*.shop.test"]);
    let shop = greeting(Listener::bind().with_tls(identity.server_config()), "shop");
    let other = greeting(
        Listener::bind().with_tls(LOCALHOST.server_config()),
        "other",
    );
    let proxy = Proxy::start(routed(&shop, other.address())).await;
    for (name, expected) in [
        ("WWW.shop.test", "shop"),
        ("localhost", "other"),
        ("127.0.0.1", "other"),
    ] {
        let shaken = shake(proxy.web(), name, &AUTHORITY.client_config()).await;
        shaken.unwrap().wire.expect(expected).await;
    }
    let (mut slow, _relay) = shake_in_two_packets(proxy.web(), "www.shop.test").await;
    slow.wire.expect("shop").await;
}

#[tokio::test]
async fn a_frontend_that_ends_tls_routes_by_the_name_too() {
    let identity = AUTHORITY.issue(&["*.shop.test", "localhost"]);
    let folder = Folder::new()
        .file("cert.pem", identity.cert)
        .file("key.pem", identity.key);
    let (shop, other) = (Server::echo("shop"), Server::echo("other"));
    let proxy = folder
        .start(routed(&shop, other.address()).frontend(CERTIFICATE))
        .await;
    for (name, expected) in [("www.shop.test", "shop"), ("localhost", "other")] {
        let shaken = shake(proxy.web(), name, &AUTHORITY.client_config()).await;
        shaken.unwrap().wire.expect(expected).await;
    }
}

#[tokio::test]
async fn what_is_not_tls_goes_whole_to_the_default_pool() {
    let (shop, other) = (Server::echo("shop"), Server::echo(""));
    let proxy = Proxy::start(routed(&shop, other.address())).await;
    let mut wire = proxy.wire().await;
    wire.send("SSH-2.0-client\r\n").await;
    wire.expect("SSH-2.0-client\r\n").await;
}
