//! The replies that the proxy makes itself.

use crate::support::*;

/// Checks all that every such reply promises, and that the log and the metrics agree with it.
async fn assert_explained(proxy: &Proxy, reply: &Reply, outcome: &str, error: &str) {
    let [status, reason, sent] = outcome.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{outcome} is no outcome");
    };
    assert_eq!(reply.status.as_str(), status);
    let expected = format!("evenkeel; error={error}; details=\"{reason}\"; {sent}");
    assert_eq!(reply.header("proxy-status"), Some(&*expected));
    assert!(
        reply
            .header("content-type")
            .unwrap()
            .starts_with("text/plain")
    );
    assert_eq!(reply.text().lines().count(), 1);
    assert!(!format!("{reply:?}").contains("127.0.0.1"), "{reply:?}");
    proxy.wait_for_failures(reason, 1).await;
    proxy
        .wait_for_metric(&format!("requests_total{{code=\"{status}\"}}"), 1)
        .await;
    proxy.wait_for_log(reason).await;
}

#[tokio::test]
async fn a_refused_connection_explains_itself() {
    let refusing = Port::reserve();
    for pair in pairs() {
        let proxy = Proxy::start(Config::http([refusing.address()]).over(pair)).await;
        let reply = proxy
            .client(pair.client)
            .await
            .post("/", full("order"))
            .await;
        assert_explained(
            &proxy,
            &reply,
            "502 connect_failed sent=?0",
            "connection_refused",
        )
        .await;
    }
}

#[tokio::test]
async fn a_backend_that_closes_explains_itself() {
    for pair in pairs() {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client.start(request("POST", "/", &[], full("order"))).await;
        drop(backend.next().await);
        let reply = Reply::of(pending).await;
        assert_explained(
            &proxy,
            &reply,
            "502 backend_closed sent=?1",
            "connection_terminated",
        )
        .await;
    }
}

#[tokio::test]
async fn a_backend_that_speaks_no_tls_explains_itself() {
    for pair in pairs_where(|pair| pair.backend.is_tls()) {
        let backend = Backend::named(Http1, "plain");
        let proxy = Proxy::start(Config::http([backend.address()]).over(pair)).await;
        let reply = proxy.client(pair.client).await.get("/").await;
        assert_explained(
            &proxy,
            &reply,
            "502 backend_tls sent=?0",
            "tls_protocol_error",
        )
        .await;
    }
}

#[tokio::test]
async fn a_pool_with_no_usable_backend_explains_itself() {
    let unused = Port::reserve();
    for protocol in [Http1, Http2] {
        let proxy = Proxy::start(Config::default().backend(unused.address(), "drain = true")).await;
        let reply = proxy.client(protocol).await.get("/").await;
        assert_explained(
            &proxy,
            &reply,
            "503 no_backend sent=?0",
            "destination_unavailable",
        )
        .await;
    }
}

const ONE_ROUTE: &str = "
    [frontends.web]
    listen = '127.0.0.1:0'
    routes = [{ path = '/here', respond = { status = 200, body = 'here' } }]";

#[tokio::test]
async fn a_request_with_no_route_explains_itself() {
    for protocol in [Http1, Http2] {
        let proxy = Proxy::start(ONE_ROUTE).await;
        let reply = proxy.client(protocol).await.get("/elsewhere").await;
        assert_explained(
            &proxy,
            &reply,
            "404 no_route sent=?0",
            "destination_not_found",
        )
        .await;
    }
}

#[tokio::test]
async fn an_own_reply_to_head_has_no_body_and_the_connection_stays() {
    let proxy = Proxy::start(ONE_ROUTE).await;
    let mut client = proxy.wire().await;
    for (path, status) in [("/elsewhere", 404), ("/here", 200)] {
        client
            .send(format!("HEAD {path} HTTP/1.1\r\nHost: h\r\n\r\n"))
            .await;
        let head = client.head().await;
        assert!(
            head.head.starts_with(&format!("HTTP/1.1 {status} ")),
            "{head:?}"
        );
    }
    let last = client.exchange(raw_get("/here")).await;
    assert_eq!(
        (last.first_line(), last.text()),
        ("HTTP/1.1 200 OK", "here")
    );
}

#[tokio::test]
async fn the_body_of_a_refused_request_is_not_taken_for_a_request() {
    let proxy = Proxy::start(ONE_ROUTE).await;
    let mut client = proxy.wire().await;
    let body = raw_get("/here");
    let head = format!(
        "POST /elsewhere HTTP/1.1\r\nHost: h\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    assert_eq!(client.exchange(head + &body).await.status(), 404);
    client.half_close().await;
    assert_eq!(client.ending().await, Ending::Closed);
}

#[tokio::test]
async fn a_backends_own_error_is_relayed_untouched() {
    for pair in plain_pairs() {
        let backend = Backend::start(pair.backend, |_| async { response(502, &[], full("mine")) });
        let proxy = Proxy::start(Config::http([backend.address()]).over(pair)).await;
        let reply = proxy.client(pair.client).await.get("/").await;
        assert_eq!((&*reply.outcome(), reply.text()), ("502", "mine"));
        assert_eq!(proxy.count("failures_total").await, 0);
    }
}
