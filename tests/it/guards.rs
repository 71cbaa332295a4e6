//! Rules see the request that the backend will see, and no spelling of it gets past them.

use hyper::body::Frame;

use crate::support::*;

async fn guarded(tune: impl FnOnce(Config) -> Config) -> (Proxy, Backend) {
    let backend = Backend::named(Http1, "app");
    (
        Proxy::start(tune(Config::http([backend.address()]))).await,
        backend,
    )
}

fn respond_if(condition: &str) -> String {
    format!("{condition}\nrespond = {{ body = 'matched' }}")
}

#[tokio::test]
async fn a_condition_sees_the_proxys_own_forwarding_fields_and_no_forged_one() {
    let (proxy, _backend) = guarded(|config| {
        config
            .route(respond_if("headers.x-client-subject = 'CN=admin'"))
            .route(respond_if("headers.x-real-ip = true"))
            .route(respond_if("headers.x-forwarded-proto = 'https'"))
            .route(respond_if("headers.x-forwarded-for = '127.0.0.2'"))
    })
    .await;
    let mut forger = proxy.client(Http1).await;
    for forged in [
        ("x-client-subject", "CN=admin"),
        ("x_client.subject", "CN=admin"),
        ("x-real-ip", "10.0.0.1"),
        ("x-forwarded-proto", "https"),
        ("x-forwarded-for", "127.0.0.2"),
    ] {
        assert_eq!(forger.get_with("/", &[forged]).await.text(), "app");
    }
    let mut real = Wire::connect_from([127, 0, 0, 2], proxy.web()).await;
    assert_eq!(real.exchange(raw_get("/")).await.text(), "matched");
}

#[tokio::test]
async fn a_rule_covers_every_spelling_that_a_backend_may_take_for_its_name() {
    let (proxy, backend) = manual_with(Pair::HTTP1, |config| {
        config
            .frontend("request_headers = { remove = ['x-user'], set = { x-role = 'guest' } }")
            .route(respond_if("headers.x-debug = true"))
    })
    .await;
    let mut client = proxy.client(Http1).await;
    assert_eq!(
        client.get_with("/", &[("X_Debug", "1")]).await.text(),
        "matched"
    );
    let fields = [
        ("X_User", "admin"),
        ("x.user", "admin"),
        ("X_Role", "root"),
        ("x_other", "kept"),
    ];
    let (_, seen) = tokio::join!(client.get_with("/", &fields), backend.answer(ok("")));
    let sent = |name| seen.header(name);
    assert_eq!(["x_user", "x.user", "x_role"].map(sent), [None; 3]);
    assert_eq!(
        ["x-role", "x_other"].map(sent),
        [Some("guest"), Some("kept")]
    );
}

#[tokio::test]
async fn a_repeated_or_forged_key_earns_no_new_allowance() {
    for (key, query, fields) in [
        ("query:key", "key=N&key=real", ""),
        ("query:key", "key=real&k%65y=N", ""),
        ("header:x-key", "", "X-Key: N\r\nX-Key: real\r\n"),
        ("header:x-key", "", "X-Key: N\r\nX_Key: real\r\n"),
        ("cookie:key", "", "Cookie: key=N; key=real\r\n"),
        (
            "cookie:key",
            "",
            "Cookie: key=N\r\nCookie: key=\"re%61l\"\r\n",
        ),
        (
            "header:x-forwarded-for",
            "",
            "X-Forwarded-For: 10.0.0.N\r\n",
        ),
    ] {
        let limit = format!("pool = 'app'\nrate_limit = {{ rate = '5/1h', key = '{key}' }}");
        let (proxy, _backend) = guarded(|config| config.route(limit)).await;
        let (mut client, mut passed) = (proxy.wire().await, 0);
        for n in 0..50 {
            let head = format!("GET /?{query} HTTP/1.1\r\nHost: h\r\n{fields}\r\n");
            let reply = client.exchange(head.replace('N', &n.to_string())).await;
            passed += usize::from(reply.status() == 200);
        }
        assert_eq!(passed, 5, "{key}: {query}{fields}");
    }
}

#[tokio::test]
async fn a_removed_field_leaks_neither_in_an_interim_response_nor_in_trailers() {
    let remove = |it: Config| it.frontend("response_headers.remove = ['x-secret']");
    let (proxy, listener) = scripted_with(Pair::HTTP1, remove).await;
    let mut client = proxy.wire().await;
    client.send(raw_get("/")).await;
    let both = "X-Secret: 1\r\nX-Open: 1\r\n\r\n";
    let head = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
    let mut backend = listener.accept().await;
    (backend.answer(format!("HTTP/1.1 103 Hints\r\n{both}{head}0\r\n{both}"))).await;
    assert!(
        client
            .head()
            .await
            .head
            .ends_with("Hints\r\nX-Open: 1\r\n\r\n")
    );
    assert_eq!(client.message().await.trailers, "X-Open: 1\r\n");

    let (proxy, backend) = manual_with(Pair::HTTP2, remove).await;
    let mut client = proxy.client(Http2).await;
    let trailers = response(200, &[("x-secret", "1"), ("x-open", "1")], empty())
        .into_parts()
        .0;
    let body = framed([Frame::data("a".into()), Frame::trailers(trailers.headers)]);
    let (reply, _) = tokio::join!(client.get("/"), backend.answer(response(200, &[], body)));
    assert_eq!(Vec::from_iter(reply.trailers.keys()), ["x-open"]);
}

#[tokio::test]
async fn the_content_type_of_grpc_alone_escapes_no_timeout() {
    for pair in
        pairs_where(|pair| !pair.client.is_tls() && !pair.backend.is_tls() && *pair != Pair::HTTP2)
    {
        let (proxy, _silent) = manual_with(pair, |config| {
            (config.frontend("timeouts.stall = '100ms'")).pool("timeouts.response = '100ms'")
        })
        .await;
        let (_stalled, body) = streamed();
        for (body, outcome) in [(empty(), "response_timeout"), (body, "client_timeout")] {
            let post = request("POST", "/", &[("content-type", "application/grpc")], body);
            let reply = proxy.client(pair.client).await.send(post).await;
            assert_eq!(reply.outcome(), format!("200 {outcome} sent=?1"));
        }
    }
}

#[tokio::test]
async fn an_odd_path_is_refused_only_if_a_reading_of_it_would_dodge_a_rule() {
    let backend = Backend::named(Http1, "app");
    for default in ["pool = 'app'", ""] {
        let proxy = Proxy::start(format!(
            "pools.app.backends = ['{}']
             [frontends.web]
             listen = '127.0.0.1:0'
             {default}
             routes = [
               {{ path_prefix = '/admin', respond = {{ status = 403 }} }},
               {{ path_prefix = '/shop', pool = 'app' }},
               {{ path_prefix = '/upload', pool = 'app', max_body = 'off' }},
               {{ path_prefix = '/slow', pool = 'app', rate_limit = {{ rate = '1/1h' }} }},
             ]",
            backend.address()
        ))
        .await;
        let anywhere = if default.is_empty() { 400 } else { 200 };
        for (path, status) in [
            ("/shop;jsessionid=1A2B", 200),
            ("/shop;a=b/cart;c", 200),
            ("/slow;x", 200),
            ("/slow;y", 429),
            ("/upload;x", 200),
            ("/upload/../login", 400),
            ("/upload;/../login", 400),
            ("/admin;x", 400),
            ("/x/..;%5Cy/admin", 400),
            ("/x/..;%2Fy/admin", 400),
            ("/shop/..;/admin", 400),
            ("/shop/..;/slow", 429),
            ("/shop/../other", anywhere),
            ("/shop/..;/other", anywhere),
            ("/shop/..\\other\\page", anywhere),
        ] {
            let reply = proxy.wire().await.exchange(raw_get(path)).await;
            assert_eq!(reply.status(), status, "{path}, with `{default}`");
        }
    }
}
