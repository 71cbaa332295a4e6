//! `config/jobs/web-edge.toml` with curl, and the binary under wrk and a WebSocket client.

use std::process::Command;

use futures_util::{SinkExt, StreamExt};

use crate::support::*;

struct Edge {
    proxy: Proxy,
    _backends: [demo_backends::Backend; 3],
}

impl Edge {
    async fn start() -> Edge {
        let backends =
            ["stable", "canary", "api"].map(|name| demo_backends::Backend::start(name).unwrap());
        let identity = AUTHORITY.issue(&["*.example.com"]);
        let mut folder = Folder::new()
            .file("site.pem", identity.cert)
            .file("site.key", identity.key);
        for variable in ["ADMIN_LISTEN", "HTTP_LISTEN", "HTTPS_LISTEN"] {
            folder = folder.env(variable, ANY_PORT);
        }
        for backend in &backends {
            folder = folder.env(&backend.name().to_uppercase(), backend.addr());
        }
        let proxy = folder.start_file("config/jobs/web-edge.toml").await;
        Edge {
            proxy,
            _backends: backends,
        }
    }

    /// Runs curl, which reaches the proxy whatever host a URL names.
    async fn curl(&self, arguments: &[&str]) -> String {
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--show-error", "--noproxy", "*"]);
        curl.arg("--cacert").arg(self.proxy.folder.path("ca.pem"));
        for (port, frontend) in [(80, "http"), (443, "https")] {
            curl.args([
                "--connect-to",
                &format!(":{port}:{}", self.proxy.address(frontend)),
            ]);
        }
        run(curl.args(arguments)).await.success()
    }

    /// One status and backend on each line.
    async fn outcomes(&self, arguments: &[&str]) -> String {
        let format = ["-o", "/dev/null", "-w", "%{http_code} %header{x-backend}\n"];
        self.curl(&[&format, arguments].concat()).await
    }
}

#[tokio::test]
async fn curl_is_redirected_to_https_and_routed_by_host_and_path() {
    let edge = Edge::start().await;
    for (flag, version) in [("--http1.1", "HTTP/1.1"), ("--http2", "HTTP/2")] {
        let url = "http://api.example.com/v1/echo?a=b%20c";
        let output = edge
            .curl(&[flag, "--location", "--include", "-d", "kept", url])
            .await;
        for expected in [
            "HTTP/1.1 308",
            "location: https://api.example.com/v1/echo?a=b%20c",
            &format!("{version} 200"),
            "strict-transport-security: max-age=31536000",
            "x-backend: api",
            "\"/echo?a=b%20c\"",
            "\"kept\"",
        ] {
            assert!(
                output.to_lowercase().contains(&expected.to_lowercase()),
                "no {expected} in {output}"
            );
        }
    }
    for url in ["https://api.example.com/v2", "https://other.example.com/"] {
        assert_eq!(edge.outcomes(&[url]).await, "404 \n");
    }
}

#[tokio::test]
async fn the_canary_gets_a_tenth_and_every_tester() {
    let edge = Edge::start().await;
    let outcomes = edge.outcomes(&["https://www.example.com/?[1-400]"]).await;
    let canary = outcomes.matches("200 canary").count();
    assert_eq!(outcomes.matches("200 stable").count() + canary, 400);
    assert!((10..=80).contains(&canary), "{canary} of 400");
    let testers = edge
        .outcomes(&["-H", "X-Canary: always", "https://www.example.com/?[1-10]"])
        .await;
    assert_eq!(testers, "200 canary\n".repeat(10));
}

#[tokio::test]
async fn logins_are_limited_for_each_client() {
    let edge = Edge::start().await;
    let tries = [
        "-d",
        "password=guess",
        "https://www.example.com/login?[1-7]",
    ];
    for client in ["127.0.0.2", "127.0.0.3"] {
        let outcomes = edge
            .outcomes(&[&["--interface", client], &tries[..]].concat())
            .await;
        assert_eq!(outcomes, "200 stable\n".repeat(5) + &"429 \n".repeat(2));
    }
}

#[tokio::test]
async fn curl_uploads_and_downloads_up_to_the_limit() {
    let edge = Edge::start().await;
    let (folder, url) = (&edge.proxy.folder, "https://api.example.com/v1/mirror");
    let [up, down] = ["up", "down"].map(|name| folder.path(name).display().to_string());
    for version in ["--http1.1", "--http2"] {
        // For so large a body, curl sends `Expect: 100-continue` on HTTP/1.1.
        folder.write("up", noise(10 * MIB));
        edge.curl(&[version, "-T", &up, "-o", &down, url]).await;
        assert_same(&std::fs::read(&down).unwrap(), &noise(10 * MIB));
        folder.write("up", noise(10 * MIB + 1));
        assert_eq!(edge.outcomes(&[version, "-T", &up, url]).await, "413 \n");
    }
}

#[tokio::test]
async fn the_sites_websocket_echoes() {
    let edge = Edge::start().await;
    let wire = Wire::connect_tls(
        edge.proxy.address("https"),
        "www.example.com",
        AUTHORITY.client_config(),
    );
    let handshake =
        tokio_tungstenite::client_async("wss://www.example.com/ws", wire.await.unwrap().stream);
    let (mut socket, _) = soon(handshake).await.unwrap();
    socket.send("hello".into()).await.unwrap();
    assert_eq!(soon(socket.next()).await.unwrap().unwrap(), "hello".into());
    drop(socket);
    edge.proxy
        .wait_for_metric(r#"requests_total{route="socket",code="101"}"#, 1)
        .await;
}

#[tokio::test]
async fn pythons_websocket_client_is_echoed_with_and_without_tls() {
    let backend = demo_backends::Backend::start("a").unwrap();
    for (client, scheme) in [(Http1, "ws"), (Http1Tls, "wss")] {
        let proxy = Proxy::start(Config::http([backend.addr()]).over(Pair {
            client,
            backend: Http1,
        }))
        .await;
        let mut wsdump = Command::new("wsdump");
        wsdump.env("no_proxy", "*").env("PYTHONUNBUFFERED", "1");
        wsdump.args([
            "--raw",
            "--nocert",
            "--eof-wait",
            "60",
            "--text",
            "there and back",
        ]);
        let client = Program::start(wsdump.arg(format!("{scheme}://{}/ws", proxy.web())));
        client.wait_for_log("there and back").await;
    }
}

#[tokio::test]
async fn wrk_sees_no_error_over_http_or_tcp() {
    let backends = ["a", "b"].map(|name| demo_backends::Backend::start(name).unwrap());
    let addresses = backends.each_ref().map(|backend| backend.addr());
    for config in [Config::http(addresses), Config::tcp(addresses)] {
        let proxy = Proxy::start(config).await;
        let before = backends.each_ref().map(|backend| backend.seen().requests);
        let mut wrk = Command::new("wrk");
        wrk.args([
            "-t1",
            "-c32",
            "-d2s",
            "--timeout",
            "20s",
            &format!("http://{}/", proxy.web()),
        ]);
        let report = run(&mut wrk).await.success();
        assert!(
            !report.contains("Socket errors") && !report.contains("Non-2xx"),
            "{report}"
        );
        for (backend, before) in backends.iter().zip(before) {
            assert!(backend.seen().requests > before, "{report}");
        }
        proxy.wait_until_idle().await;
    }
}
