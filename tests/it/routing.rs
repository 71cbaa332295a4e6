//! Routes: their conditions and actions.

use crate::support::*;

/// The pool `other`, of that one backend.
fn other_pool(backend: &Backend) -> String {
    format!("[pools.other]\nbackends = ['{}']", backend.address())
}

/// The backends `app` and `other`, and a configuration whose frontend defaults to the first.
fn two_pools() -> ([Backend; 2], Config) {
    let backends = ["app", "other"].map(|name| Backend::named(Protocol::Http1, name));
    let config = Config::http([backends[0].address()]).top(other_pool(&backends[1]));
    (backends, config)
}

#[tokio::test]
async fn the_first_route_whose_conditions_hold_wins() {
    let (_backends, config) = two_pools();
    let config = config
        .route("name = 'tenant'\nhost = '*.example.com'\nheaders.x-tenant = 'acme'\npool = 'other'")
        .route("path_regex = '^/v[0-9]+/'\nquery.debug = true\nrespond.body = 'debug'")
        .route("path_prefix = '/v1'\nmethods = ['GET']\npool = 'other'");
    let proxy = Proxy::start(config).await;
    let tenant = [("host", "A.example.com:80"), ("x-tenant", "acme")];
    for protocol in [Protocol::Http1, Protocol::Http2] {
        let mut client = proxy.client(protocol).await;
        assert_eq!(client.get_with("/v1/?debug", &tenant).await.text(), "other");
        assert_eq!(client.get_with("/", &tenant[..1]).await.text(), "app");
        assert_eq!(client.get("/v1/a?debug").await.text(), "debug");
        assert_eq!(client.get("/v1/a").await.text(), "other");
        assert_eq!(client.get("/v10").await.text(), "app");
        assert_eq!(client.post("/v1/a", empty()).await.text(), "app");
    }
    for (route, count) in [("tenant", 2), ("2", 2), ("3", 2), ("default", 6)] {
        let series = format!("requests_total{{route=\"{route}\"}}");
        proxy.wait_for_metric(&series, count).await;
    }
}

#[tokio::test]
async fn a_request_with_nowhere_to_go_is_told_so() {
    let proxy = Proxy::start(
        "[frontends.web]\nlisten = '127.0.0.1:0'\nresponse_headers.set.x-site = '{host}'\n\
         routes = [{ path = '/ping', respond = { status = 204 } }]",
    )
    .await;
    for protocol in [Protocol::Http1, Protocol::Http2] {
        let mut client = proxy.client(protocol).await;
        let reply = client.get("/").await;
        assert_eq!(reply.outcome(), "404 no_route sent=?0");
        assert_eq!(reply.header("x-site"), Some("localhost"));
        assert_eq!(client.get("/ping").await.outcome(), "204");
    }
    let grpc = [("content-type", "application/grpc")];
    let mut client = proxy.client(Protocol::Http2).await;
    let reply = client.send(request("POST", "/a.B/C", &grpc, empty())).await;
    assert_eq!(reply.status, 200);
    assert_eq!(reply.header("grpc-status"), Some("12"));
}

#[tokio::test]
async fn routes_match_the_normalised_path_and_backends_get_the_raw_one() {
    for pair in plain_pairs() {
        let backend = Backend::start(pair.backend, |request| async move {
            ok(request.uri().path_and_query().unwrap().to_string())
        });
        let config = Config::http([backend.address()]).over(pair);
        let proxy =
            Proxy::start(config.route("path_prefix = '/admin'\nrespond.status = 403")).await;
        let get = async |path| proxy.client(pair.client).await.get(path).await;
        for path in ["/public/../admin", "/%61dmin", "//admin", "/x/..%2Fadmin"] {
            assert_eq!(get(path).await.outcome(), "403", "{path}");
        }
        assert_eq!(
            get("/admin/../public").await.outcome(),
            "400 bad_request sent=?0"
        );
        let signed = "/a%2Fb//c/../d?x=%20&&y";
        assert_eq!(get(signed).await.text(), signed);
    }
}

#[tokio::test]
async fn a_route_rewrites_the_request_and_its_response() {
    for pair in pairs() {
        let backend = Backend::manual(pair.backend);
        let config = Config::http([backend.address()]).over(pair).route(
            "path_prefix = '/v1'\nstrip_prefix = true\npool = 'app'\n\
             request_headers = { set.x-was = '{scheme}://{host}:{port}{uri}', remove = 'x-debug' }\n\
             response_headers = { set.x-client = '{client_ip}', remove = 'server' }",
        );
        let proxy = Proxy::start(config).await;
        let mut client = proxy.client(pair.client).await;
        let (reply, seen) = tokio::join!(
            client.get_with("/v1/a%2Fb?c", &[("x-debug", "1"), ("x-was", "forged")]),
            backend.answer(response(200, &[("server", "secret")], empty())),
        );
        assert_eq!(seen.target(), "/a%2Fb?c");
        let (scheme, port) = (pair.client.scheme(), proxy.web().port());
        let was = format!("{scheme}://localhost:{port}/v1/a%2Fb?c");
        assert_eq!(seen.header("x-was"), Some(&*was));
        assert_eq!(seen.header("x-debug"), None);
        assert_eq!(seen.header("x-request-id").map(str::len), Some(32));
        assert_eq!(reply.header("x-client"), Some("127.0.0.1"));
        assert_eq!(reply.header("server"), None);
    }
}

#[tokio::test]
async fn own_answers_keep_the_connection_in_step() {
    let (_backends, config) = two_pools();
    let config = config
        .route("path = '/hello'\nrespond.body = 'hello'")
        .route("path_prefix = '/old'\nredirect.to = 'https://{host}{uri}'");
    let proxy = Proxy::start(config).await;
    let mut wire = proxy.wire().await;
    wire.send("HEAD /hello HTTP/1.1\r\nHost: a\r\n\r\n").await;
    assert_eq!(wire.head().await.header("content-length"), Some("5"));
    let post = "POST /old?x HTTP/1.1\r\nHost: a:80\r\nContent-Length: 3\r\n\r\nabc";
    let moved = wire.exchange(post).await;
    assert_eq!(moved.status(), 308);
    assert_eq!(moved.header("location"), Some("https://a/old?x"));
    assert_eq!(wire.exchange(raw_get("/hello")).await.text(), "hello");
}

#[tokio::test]
async fn only_a_trusted_peer_speaks_for_a_client() {
    let backend = Backend::manual(Protocol::Http1);
    let config = Config::http([backend.address()])
        .frontend("trusted_proxies = ['127.0.0.2']\nrequest_headers.set.x-who = '{client_ip}'");
    let proxy = Proxy::start(config).await;
    let claims = "GET / HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: 192.0.2.7\r\n\
                  X-Forwarded-Proto: https\r\nX-Real-IP: 192.0.2.7\r\nX-Client-Subject: CN=a\r\n\r\n";
    let names = [
        "x-who",
        "x-forwarded-for",
        "x-forwarded-proto",
        "x-real-ip",
        "x-client-subject",
    ];
    let cases = [
        (1, ["127.0.0.1", "127.0.0.1", "http", "", ""]),
        (
            2,
            [
                "192.0.2.7",
                "192.0.2.7, 127.0.0.2",
                "https",
                "192.0.2.7",
                "",
            ],
        ),
    ];
    for (peer, expected) in cases {
        let mut wire = Wire::connect_from([127, 0, 0, peer], proxy.web()).await;
        let (_, seen) = tokio::join!(wire.exchange(claims), backend.answer(ok("")));
        assert_eq!(names.map(|name| seen.header(name).unwrap_or("")), expected);
    }
}

#[tokio::test]
async fn a_split_is_exact_across_workers() {
    let (_backends, config) = two_pools();
    let proxy = Proxy::start(config.route("split = { app = 9, other = 1 }")).await;
    let mut canaries = 0;
    for _ in 0..30 {
        canaries += usize::from(proxy.get("/").await.text() == "other");
    }
    assert_eq!(canaries, 3);
}

#[tokio::test]
async fn a_rate_limit_holds_across_workers_and_reloads() {
    let (_backends, config) = two_pools();
    let config = config.route("pool = 'app'\nrate_limit = { rate = '1/h', burst = 5 }");
    let proxy = Proxy::start(config.clone()).await;
    for _ in 0..5 {
        assert_eq!(proxy.get("/").await.outcome(), "200");
    }
    proxy.reload(config.frontend("max_body = '1MiB'")).await;
    let refused = proxy.get("/").await;
    assert_eq!(refused.outcome(), "429 rate_limited sent=?0");
    let wait: u32 = refused.header("retry-after").unwrap().parse().unwrap();
    assert!((3000..=3600).contains(&wait), "{wait}");
    let mut another = Wire::connect_from([127, 0, 0, 2], proxy.web()).await;
    assert_eq!(another.exchange(raw_get("/")).await.outcome(), "200");
}

#[tokio::test]
async fn a_routes_limits_replace_the_frontends_and_the_pools() {
    let (_backends, config) = two_pools();
    let silent = Backend::manual(Protocol::Http1);
    let config = config
        .top(format!(
            "[pools.silent]\nbackends = ['{}']",
            silent.address()
        ))
        .frontend("max_body = 4")
        .route("path = '/upload'\npool = 'other'\nmax_body = 8")
        .route("path = '/response'\npool = 'silent'\ntimeouts.response = '50ms'")
        .route("path = '/total'\npool = 'silent'\ntimeouts.total = '50ms'");
    let proxy = Proxy::start(config).await;
    for protocol in [Protocol::Http1, Protocol::Http2] {
        let post = async |path, body| proxy.client(protocol).await.post(path, body).await;
        assert_eq!(
            post("/", full("12345")).await.outcome(),
            "413 body_too_large sent=?0"
        );
        assert_eq!(post("/upload", chunked("12345678")).await.text(), "other");
        assert_eq!(post("/upload", chunked("123456789")).await.status, 413);
        assert_eq!(
            post("/response", empty()).await.outcome(),
            "504 response_timeout sent=?1"
        );
        assert!(
            post("/total", empty())
                .await
                .outcome()
                .starts_with("504 deadline")
        );
    }
}

#[tokio::test]
async fn reads_follow_a_write_to_the_primary_on_any_instance() {
    let (_backends, config) = two_pools();
    let config = config.route("pool = 'app'\nafter_write = { pool = 'other', for = '1h' }");
    let (first, second) = (Proxy::start(&config).await, Proxy::start(&config).await);
    let written = first
        .client(Protocol::Http1)
        .await
        .post("/", full("a"))
        .await;
    assert_eq!(written.text(), "other");
    let (cookie, _) = written
        .header("set-cookie")
        .unwrap()
        .split_once(';')
        .unwrap();

    let mut client = second.client(Protocol::Http2).await;
    assert_eq!(
        client.get_with("/", &[("cookie", cookie)]).await.text(),
        "other"
    );
    assert_eq!(client.get("/").await.text(), "app");
    let expired = [("cookie", "evenkeel_wrote_other=1000")];
    assert_eq!(client.get_with("/", &expired).await.text(), "app");
}

#[tokio::test]
async fn the_largest_share_of_a_split_takes_a_smaller_ones_that_has_no_backend() {
    let backend = Backend::named(Http1, "a");
    let drained = format!(
        "backends = [{{ address = '{}', drain = true }}]",
        backend.address()
    );
    for (split, served) in [("app = 9, dead = 1", 10), ("app = 1, dead = 9", 1)] {
        let config = Config::http([backend.address()])
            .route(format!("split = {{ {split} }}"))
            .pool(format!("[pools.dead]\n{drained}"));
        let proxy = Proxy::start(config).await;
        let (mut client, mut count) = (proxy.client(Http1).await, 0);
        for _ in 0..10 {
            count += usize::from(client.get("/").await.status == 200);
        }
        assert_eq!(count, served, "{split}");
    }
}
