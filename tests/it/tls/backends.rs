//! TLS toward backends.

use super::*;

fn presenting(identity: &Identity) -> Backend {
    let listener = Listener::bind().with_tls(identity.server_config());
    Backend::on(listener, Http1, |_| async { ok("a") })
}

#[tokio::test]
async fn a_backend_must_prove_its_name() {
    let refused = "502 backend_tls sent=?0";
    let named = AUTHORITY.issue(&["app.internal"]);
    let foreign = Authority::new("Other").issue(&["127.0.0.1"]);
    for (backend, tls, expected) in [
        (presenting(&LOCALHOST), "{ ca = 'ca.pem' }", "200"),
        (
            presenting(&named),
            "{ ca = 'ca.pem', server_name = 'app.internal' }",
            "200",
        ),
        (presenting(&named), "{ ca = 'ca.pem' }", refused),
        (presenting(&foreign), "{ ca = 'ca.pem' }", refused),
        (Backend::named(Http1, "plain"), "{ ca = 'ca.pem' }", refused),
    ] {
        let config = Config::http([backend.address()]).pool(format!("tls = {tls}"));
        assert_eq!(
            Proxy::start(config).await.get("/").await.outcome(),
            expected,
            "{tls}"
        );
    }
}

#[tokio::test]
async fn without_a_ca_the_systems_roots_decide() {
    let backend = presenting(&LOCALHOST);
    for (roots, expected) in [(AUTHORITY.pem(), 200), (Authority::new("Other").pem(), 502)] {
        let folder = Folder::new()
            .file("roots.pem", roots)
            .env("SSL_CERT_FILE", "roots.pem");
        let proxy = folder
            .start(Config::http([backend.address()]).pool("tls = {}"))
            .await;
        assert_eq!(proxy.get("/").await.status, expected);
    }
}

#[tokio::test]
async fn a_reload_stops_trusting_a_replaced_ca_at_once() {
    let backend = presenting(&LOCALHOST);
    let config = Config::http([backend.address()]).pool("tls.ca = 'ca.pem'\ntimeouts.idle = '1h'");
    let proxy = Proxy::start(&config).await;
    let mut client = proxy.client(Http1).await;
    assert_eq!(client.get("/").await.text(), "a");
    proxy.folder.write("ca.pem", Authority::new("Other").pem());
    proxy.reload(&config).await;
    assert_eq!(client.get("/").await.outcome(), "502 backend_tls sent=?0");
}

#[tokio::test]
async fn a_probe_may_skip_verification_while_traffic_never_does() {
    let backend = presenting(&Authority::new("Other").issue(&["127.0.0.1"]));
    let probed = Config::http([backend.address()])
        .pool("tls.ca = 'ca.pem'\nhealth.path = '/'\nhealth.interval = '50ms'");
    let proxy = Proxy::start(&probed).await;
    proxy.wait_for_metric("backend_up", 0).await;

    proxy.reload(probed.pool("health.tls.verify = false")).await;
    proxy.wait_for_metric("backend_up", 1).await;
    assert_eq!(proxy.get("/").await.outcome(), "502 backend_tls sent=?0");
}

#[tokio::test]
async fn a_tcp_pool_adds_tls() {
    let backend = Listener::bind().with_tls(LOCALHOST.server_config());
    let proxy = Proxy::start(Config::tcp([backend.address()]).pool("tls.ca = 'ca.pem'")).await;
    let mut client = proxy.wire().await;
    let mut server = backend.accept().await;
    server.send("hello").await;
    client.expect("hello").await;
    client.send("goodbye").await;
    client.half_close().await;
    assert_eq!(
        server.read_to_end().await,
        (b"goodbye".into(), Ending::Closed)
    );
}
