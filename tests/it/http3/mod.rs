//! What only HTTP/3 has. The tests that run for every pair of protocols cover the rest.

mod budget;
mod frames;
mod lifecycle;

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;

use crate::cli::{assert_has, refusal};
use crate::support::*;

const HERE: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

fn config(backend: &Server) -> Config {
    let own = "path_prefix = '/own'\nrespond = { status = 200, body = 'own' }";
    (Config::http([backend.address()]).over(Pair::HTTP3_TO_1)).route(own)
}

/// A proxy that answers `/own` itself, before a backend whose requests the test answers.
async fn start() -> (Proxy, Manual) {
    let backend = Backend::manual(Http1);
    (Proxy::start(config(&backend)).await, backend)
}

#[tokio::test]
async fn alt_svc_names_the_port_that_was_asked_for_and_replaces_the_backends() {
    let backend = Backend::start(Http1, |_| async {
        let mut response = ok("");
        let own = "h3=\":9\"".parse().unwrap();
        response.headers_mut().insert("alt-svc", own);
        response
    });
    let quiet = "path_prefix = '/quiet'\npool = 'app'\nresponse_headers.remove = ['alt-svc']";
    let proxy = Proxy::start(config(&backend).route(quiet)).await;
    for protocol in [Http1Tls, Http2Tls, Http3] {
        let mut client = proxy.client(protocol).await;
        for (host, port) in [("a:8443", 8443), ("a", 443), ("[::1]", 443), ("[::1]:1", 1)] {
            let reply = client.get_with("/", &[("host", host)]).await;
            assert_eq!(reply.header("alt-svc"), Some(&*format!("h3=\":{port}\"")));
        }
        assert_eq!(client.get("/quiet").await.header("alt-svc"), None);
    }
}

#[tokio::test]
async fn status_and_metrics_show_its_connections_and_bytes() {
    let backend = Backend::echo(Http1);
    let proxy = Proxy::start(config(&backend)).await;
    let mut client = proxy.client(Http3).await;
    client.post("/", full(noise(MIB))).await;
    let frontend = &proxy.status().await["frontends"][0];
    assert_eq!(frontend["http3"]["connections_active"], 1);
    for bytes in ["received_bytes", "sent_bytes"] {
        assert!(frontend[bytes].as_u64().unwrap() > MIB as u64);
    }
    assert_has(&proxy.cli(&["status"]).await.success(), "http, tls, http3");
    let url = format!("https://{}/", proxy.web());
    assert_has(&proxy.cli(&["explain", &url]).await.success(), "Alt-Svc");
    drop(client);
    proxy.wait_until_idle().await;
    proxy.wait_for_metric("http3_connections_active", 0).await;
    assert_eq!(proxy.count("http3_connections_total").await, 1);
}

#[tokio::test]
async fn a_connection_follows_its_client_to_other_addresses() {
    let backend = Backend::start(Http1, |_| async { ok(noise(200 * KIB)) });
    let proxy = Proxy::start(config(&backend).top("workers = 4").listen(":0")).await;
    // The answers must come from the address that was asked, of all that the socket has.
    let address = ([127, 0, 0, 9], proxy.web().port()).into();
    let (tls, mut moves) = (AUTHORITY.client_config(), 0);
    let client = Quic::with(HERE, address, "localhost", tls).await.unwrap();
    eventually("another worker has passed datagrams on", async || {
        let download = client.start("/").await.unwrap();
        moves += 1;
        let socket = UdpSocket::bind((Ipv4Addr::new(127, 0, 1, moves), 0)).unwrap();
        client.endpoint.rebind(socket).unwrap();
        let reply = Reply::of_stream(download).await.unwrap();
        assert_same(&reply.body, &noise(200 * KIB));
        moves >= 3 && proxy.count("http3_forwarded_datagrams_total").await > 0
    })
    .await;
    assert_eq!(proxy.count("connections_total").await, 1);
}

#[tokio::test]
async fn datagrams_grow_to_the_size_of_jumbo_frames_and_no_further() {
    let backend = Backend::start(Http1, |_| async { ok(noise(MIB)) });
    let proxy = Proxy::start(config(&backend)).await;
    let (mut common, mut tls) = (quinn::EndpointConfig::default(), AUTHORITY.client_config());
    common.max_udp_payload_size(20_000).unwrap();
    tls.alpn_protocols = vec![b"h3".into()];
    let tls = quinn::crypto::rustls::QuicClientConfig::try_from(tls).unwrap();
    let (socket, runtime) = (UdpSocket::bind(ANY_PORT).unwrap(), quinn::TokioRuntime);
    let mut endpoint = quinn::Endpoint::new(common, None, socket, Arc::new(runtime)).unwrap();
    endpoint.set_default_client_config(quinn::ClientConfig::new(Arc::new(tls)));
    let client = Quic::from(endpoint, proxy.web(), "localhost").await;
    let client = client.unwrap();
    eventually("most datagrams are large", async || {
        let before = client.connection.stats().udp_rx;
        assert_same(&client.get("/").await.body, &noise(MIB));
        let after = client.connection.stats().udp_rx;
        let mean = (after.bytes - before.bytes) / (after.datagrams - before.datagrams);
        assert!(mean < 9000);
        mean > 5000
    })
    .await;
}

/// The client has tables of its own for Huffman's code.
#[tokio::test]
async fn every_byte_of_a_value_passes_both_ways() {
    let backend = Backend::start(Http1, |request| async move {
        let (mut response, value) = (ok(""), request.headers()["x-bytes"].clone());
        response.headers_mut().insert("x-bytes", value);
        response
    });
    let proxy = Proxy::start(config(&backend)).await;
    // Among enough short codes that coding it pays.
    let bytes = (b' '..=255).filter(|&it| it != 0x7f).chain([b'\t']);
    let value = Vec::from_iter(bytes.flat_map(|it| [&b"0123456789"[..], &[it, b'e']].concat()));
    let mut request = request("GET", "/", &[], empty());
    (request.headers_mut()).insert("x-bytes", value.clone().try_into().unwrap());
    let reply = proxy.client(Http3).await.send(request).await;
    assert_eq!(reply.headers["x-bytes"].as_bytes(), value);
}

#[tokio::test]
async fn a_slow_response_outlasts_the_clients_idle_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let ((proxy, backend), mut transport) = (start().await, quinn::TransportConfig::default());
    transport.max_idle_timeout(TIMEOUT.try_into().ok());
    let endpoint = Quic::endpoint_with(HERE, AUTHORITY.client_config(), transport);
    let client = Quic::from(endpoint, proxy.web(), "localhost")
        .await
        .unwrap();
    let waiting = client.start("/").await.unwrap();
    let (_, responder) = backend.next().await;
    tokio::time::sleep(2 * TIMEOUT).await;
    responder.send(ok("late"));
    assert_eq!(Reply::of_stream(waiting).await.unwrap().text(), "late");
}

#[tokio::test]
async fn the_server_name_picks_the_certificate_and_a_resumption_sends_nothing_early() {
    let (backend, other) = (Backend::named(Http1, "a"), AUTHORITY.issue(&["other.test"]));
    let folder = Folder::new().file("other.pem", other.cert.clone() + &other.key);
    let config = Config::http([backend.address()]).frontend(
        "http3 = true
         tls.certificates = [{ cert = 'cert.pem', key = 'key.pem' }, { cert = 'other.pem' }]",
    );
    let (proxy, mut tls) = (folder.start(config).await, AUTHORITY.client_config());
    tls.enable_early_data = true;
    for (name, identity) in [("localhost", &*LOCALHOST), ("other.test", &other)] {
        let client = Quic::with(HERE, proxy.web(), name, tls.clone());
        let client = client.await.unwrap();
        assert_eq!(client.get("/").await.text(), "a");
        let chain = client.connection.peer_identity().unwrap();
        let chain = chain.downcast::<Vec<CertificateDer>>().unwrap();
        assert_eq!(*chain, identity.chain());
        let again = client.endpoint.connect(proxy.web(), name).unwrap();
        assert!(again.into_0rtt().is_err());
    }
}

#[tokio::test]
async fn only_a_client_with_a_good_certificate_gets_in() {
    let (ours, theirs) = (Authority::new("Ours"), Authority::new("Theirs"));
    let backend = Backend::start(Http1, |request| async move {
        ok(only_value(request.headers(), "x-client-subject")
            .unwrap()
            .to_owned())
    });
    let folder = Folder::new().file("clients.pem", ours.pem());
    let guarded = config(&backend).frontend("tls.client_ca = 'clients.pem'");
    let proxy = folder.start(guarded).await;
    let showing = |identity: Identity| {
        let builder = ClientConfig::builder_with_provider(provider());
        (builder.with_safe_default_protocol_versions().unwrap())
            .with_root_certificates(AUTHORITY.roots())
            .with_client_auth_cert(identity.chain(), identity.private_key())
            .unwrap()
    };
    let visit = async |tls| {
        let client = Quic::with(HERE, proxy.web(), "localhost", tls).await.ok()?;
        let reply = Reply::of_stream(client.start("/").await.ok()?).await.ok()?;
        Some(reply.text().to_owned())
    };
    for stranger in [AUTHORITY.client_config(), showing(theirs.issue(&["alice"]))] {
        assert_eq!(visit(stranger).await, None);
    }
    proxy.wait_for_failures("bad_request", 2).await;
    assert_eq!(backend.connections(), 0);
    let alice = showing(ours.issue(&["alice"]));
    for _full_and_resumed in 0..2 {
        assert_eq!(visit(alice.clone()).await.unwrap(), "CN=alice");
    }
}

#[tokio::test]
async fn what_rules_it_out_is_said() {
    let (backend, folder) = (Backend::named(Http1, "a"), Folder::new());
    let (port, taken) = eventually_some("a port is free for both", async || {
        let port = Port::reserve();
        UdpSocket::bind(port.address()).ok().map(|udp| (port, udp))
    })
    .await;
    let at_port = || config(&backend).listen(port.address());
    let behind_proxy = "proxy_protocol = true\ntrusted_proxies = ['10.0.0.1']";
    let dns = format!(
        "[frontends.dns]\nprotocol = 'udp'\nlisten = '{}'",
        port.address()
    );
    for (config, cause) in [
        (
            Config::http(["a:1"]).frontend("http3 = true"),
            "HTTP/3 needs TLS",
        ),
        (
            at_port().frontend(behind_proxy),
            "cannot carry a PROXY header",
        ),
        (at_port().top(dns), "is used twice"),
        (at_port(), "`http3` needs that port on UDP too"),
    ] {
        folder.write_config(config);
        assert_has(&refusal(folder.cli(&["run"]).await), cause);
    }
    drop(taken);
}
