//! What the other tests assume of the harness and of the kernel.

use std::io::ErrorKind;

use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn a_killed_backend_refuses_until_a_successor_listens() {
    for protocol in [Http1, Http1Tls, Http2, Http2Tls] {
        let backend = Backend::echo(protocol);
        let mut client = Client::connect(protocol, backend.address()).await;
        let reply = client.post("/", chunked(noise(MIB))).await;
        assert_same(&reply.body, &noise(MIB));

        backend.kill().await;
        eventually("the client sees it", async || client.is_closed()).await;
        let refused = TcpStream::connect(backend.address()).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);

        let successor = Listener::bind_at(backend.address());
        let mut wire = Wire::connect(backend.address()).await;
        successor.accept().await.reset();
        assert_eq!(wire.ending().await, Ending::Reset);
    }
}

#[tokio::test]
async fn connecting_to_a_blackhole_hangs() {
    let blackhole = Blackhole::new().await;
    assert!(stays_pending(TcpStream::connect(blackhole.address())).await);
}

#[test]
fn selectors_match_whole_names_and_some_labels() {
    let metrics = Metrics(
        "# TYPE evenkeel_up gauge\n\
         evenkeel_up{backend=\"a\",pool=\"x\"} 1\n\
         evenkeel_up{backend=\"b\",pool=\"x\"} 2\n\
         evenkeel_uptime 4\n"
            .into(),
    );
    assert_eq!(metrics.get("up"), Some(3.0));
    assert_eq!(metrics.get(r#"up{pool="x", backend="b"}"#), Some(2.0));
    assert_eq!(metrics.get(r#"up{pool="y"}"#), None);
}
