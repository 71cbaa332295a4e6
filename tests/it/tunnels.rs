//! TCP sessions and upgraded connections, which must behave alike.

use std::time::{Duration, Instant};

use futures_util::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::Message as Ws;

use crate::support::*;

pub const UPGRADE: &str =
    "GET / HTTP/1.1\r\nHost: h\r\nConnection: keep-alive, Upgrade\r\nUpgrade: custom/1\r\n\r\n";
const SWITCHING: &str =
    "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: custom/1\r\n\r\n";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Tcp,
    Upgraded,
}

/// A proxy, and the two ends of one tunnel through it.
pub async fn tunnel(kind: Kind, pair: Pair, frontend: &str) -> (Proxy, Wire, Wire) {
    println!("--- {kind:?}");
    let protocol = if kind == Kind::Tcp {
        "protocol = 'tcp'"
    } else {
        ""
    };
    let tune = |config: Config| config.frontend(protocol).frontend(frontend);
    let (proxy, listener) = scripted_with(pair, tune).await;
    let mut client = proxy.wire_over(pair.client).await;
    if kind == Kind::Upgraded {
        client.send(UPGRADE).await;
    }
    let mut server = listener.accept().await;
    if kind == Kind::Upgraded {
        server.answer(SWITCHING).await;
        assert_eq!(client.head().await.status(), 101);
    }
    (proxy, client, server)
}

pub const KINDS: [Kind; 2] = [Kind::Tcp, Kind::Upgraded];

fn every_tunnel() -> impl Iterator<Item = (Kind, Pair)> {
    http1_pairs().flat_map(|pair| KINDS.map(|kind| (kind, pair)))
}

#[tokio::test]
async fn bytes_in_the_same_packet_as_either_handshake_arrive() {
    for pair in http1_pairs() {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.wire_over(pair.client).await;
        client.send(format!("{UPGRADE}early")).await;
        let mut server = listener.accept().await;
        let asked = server.answer(format!("{SWITCHING}greeting")).await;
        for head in [asked, client.head().await] {
            assert_eq!(head.header("upgrade"), Some("custom/1"));
            assert!(
                head.header("connection")
                    .unwrap()
                    .eq_ignore_ascii_case("upgrade")
            );
        }
        client.expect("greeting").await;
        server.expect("early").await;
    }
}

#[tokio::test]
async fn a_declined_upgrade_opens_no_tunnel() {
    let (proxy, listener) = scripted(Pair::HTTP1).await;
    let mut client = proxy.wire().await;
    client.send(UPGRADE.to_owned() + &raw_get("/next")).await;
    let mut server = listener.accept().await;
    server.answer(raw_ok("no")).await;
    assert_eq!(client.message().await.text(), "no");
    assert_eq!(
        server.head().await.header("x-forwarded-for"),
        Some("127.0.0.1")
    );
}

#[tokio::test]
async fn after_a_half_close_the_other_direction_carries_on() {
    for (kind, pair) in every_tunnel() {
        for client_first in [true, false] {
            let (proxy, mut first, mut second) = tunnel(kind, pair, "").await;
            if !client_first {
                std::mem::swap(&mut first, &mut second);
            }
            first.send("last words").await;
            first.half_close().await;
            assert_eq!(
                second.read_to_end().await,
                (b"last words".into(), Ending::Closed)
            );
            let send = async {
                second.send(noise(MIB)).await;
                second.half_close().await;
            };
            let ((), (received, ending)) = tokio::join!(send, first.read_to_end());
            assert_same(&received, &noise(MIB));
            assert_eq!(ending, Ending::Closed);
            proxy.wait_until_idle().await;
        }
    }
}

#[tokio::test]
async fn a_reset_is_passed_on_as_a_reset() {
    for (kind, pair) in every_tunnel() {
        // After a large transfer, the proxy may relay by other means.
        for (client_first, size) in [(true, 1), (false, 1), (true, MIB), (false, MIB)] {
            let (proxy, mut first, mut second) = tunnel(kind, pair, "").await;
            if !client_first {
                std::mem::swap(&mut first, &mut second);
            }
            tokio::join!(first.send(noise(size)), second.expect(noise(size)));
            first.reset();
            assert_eq!(second.ending().await, Ending::Reset);
            proxy.wait_until_idle().await;
        }
    }
}

#[tokio::test]
async fn a_reset_that_a_write_finds_first_is_still_a_reset() {
    for kind in KINDS {
        let (proxy, mut client, mut server) = tunnel(kind, Pair::HTTP1, "").await;
        server.send("open").await;
        client.expect("open").await;
        // The proxy wakes to both at once, and turns to the client's bytes first.
        proxy.signal(Signal::SIGSTOP);
        client.send("more").await;
        server.send("partial").await;
        server.reset();
        proxy.signal(Signal::SIGCONT);
        assert_eq!(client.read_to_end().await.1, Ending::Reset);
    }
}

#[tokio::test]
async fn a_server_may_speak_first() {
    for (kind, pair) in every_tunnel() {
        let (_proxy, mut client, mut server) = tunnel(kind, pair, "").await;
        server.send("220 ready\r\n").await;
        client.expect("220 ready\r\n").await;
    }
}

/// Nagle's algorithm would hold the second half of every message for a delayed ACK, 40 ms at least.
/// A busy machine slows some rounds, so only the fastest is judged.
#[tokio::test]
async fn small_messages_do_not_wait_for_acknowledgements() {
    async fn send_in_halves(from: &mut Wire, to: &mut Wire) {
        for half in ["a", "b"] {
            from.send(half).await;
            to.expect(half).await;
        }
    }
    for (kind, pair) in every_tunnel() {
        let (_proxy, mut client, mut server) = tunnel(kind, pair, "").await;
        let mut rounds = Vec::new();
        for _ in 0..50 {
            let start = Instant::now();
            send_in_halves(&mut client, &mut server).await;
            send_in_halves(&mut server, &mut client).await;
            rounds.push(start.elapsed());
        }
        // A young connection acknowledges at once.
        assert!(
            rounds[20..].iter().min().unwrap() < &Duration::from_millis(35),
            "{rounds:?}"
        );
    }
}

#[tokio::test]
async fn large_transfers_cross_in_both_directions_at_once() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    async fn swap(wire: Wire, sent: usize, expected: usize) {
        let (mut reader, mut writer) = tokio::io::split(wire.stream);
        let mut received = Vec::new();
        let send = async {
            writer.write_all(&noise(sent)).await?;
            writer.shutdown().await
        };
        soon(async { tokio::try_join!(send, reader.read_to_end(&mut received)) })
            .await
            .unwrap();
        assert_same(&received, &noise(expected));
    }
    for (kind, pair) in every_tunnel() {
        let (proxy, client, server) = tunnel(kind, pair, "").await;
        let (up, down) = (6 * MIB, 5 * MIB);
        tokio::join!(swap(client, up, down), swap(server, down, up));
        if kind == Kind::Tcp && !pair.client.is_tls() {
            proxy
                .wait_for_metric("received_bytes_total", up as u64)
                .await;
            proxy.wait_for_metric("sent_bytes_total", down as u64).await;
        }
    }
}

#[tokio::test]
async fn a_tcp_session_moves_on_from_a_backend_that_refuses() {
    let (refusing, spare) = (Port::reserve(), Server::echo("b"));
    let proxy = Proxy::start(Config::tcp([refusing.address(), spare.address()]).in_turn()).await;
    let mut client = proxy.wire().await;
    client.send(" and early bytes").await;
    client.expect("b and early bytes").await;

    spare.kill().await;
    proxy.wire().await.ending().await;
    proxy.wait_for_failures("connect_failed", 1).await;
}

#[tokio::test]
async fn a_websocket_carries_messages_and_closes_cleanly() {
    for pair in http1_pairs() {
        let backend = Listener::bind().over(pair.backend).serve(|wire| async {
            let mut socket = tokio_tungstenite::accept_async(wire.stream).await.unwrap();
            while let Some(Ok(message)) = socket.next().await {
                if message.is_text() || message.is_binary() {
                    socket.send(message).await.unwrap();
                }
            }
        });
        let proxy = Proxy::start(Config::http([backend.address()]).over(pair)).await;
        let stream = proxy.wire_over(pair.client).await.stream;
        let handshake = tokio_tungstenite::client_async("ws://localhost/chat", stream);
        let (mut socket, _) = soon(handshake).await.unwrap();
        for (sent, expected) in [
            (Ws::text("hello"), Ws::text("hello")),
            (Ws::binary(noise(MIB)), Ws::binary(noise(MIB))),
            (Ws::Ping("there?".into()), Ws::Pong("there?".into())),
            (Ws::Close(None), Ws::Close(None)),
        ] {
            soon(socket.send(sent)).await.unwrap();
            assert!(soon(socket.next()).await.unwrap().unwrap() == expected);
        }
        drop(socket);
        proxy.wait_until_idle().await;
        assert_eq!(proxy.count(r#"requests_total{code="101"}"#).await, 1);
    }
}
