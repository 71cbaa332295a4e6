//! Memory stays small and flat, whatever clients do.

use std::io::Write;
use std::net::TcpStream;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::io::AsyncReadExt;
use tokio::sync::{Mutex, MutexGuard};

use crate::support::*;
use crate::tunnels::{Kind, tunnel};

/// Gives one test at a time the use of as many of `wanted` descriptors as the system allows.
async fn descriptors(wanted: usize) -> (usize, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::const_new(());
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    (wanted.min(hard as usize * 2 / 3), TURN.lock().await)
}

/// What each further connection adds, once the first ones have warmed the proxy up.
async fn cost_of(proxy: &Proxy, count: usize, connect: impl AsyncFn() -> Wire) -> usize {
    let mut held = Vec::new();
    let mut memory_with = async |total| {
        while held.len() < total {
            held.push(connect().await);
        }
        proxy.memory()
    };
    let (warm, end) = (memory_with(count / 4).await, memory_with(count).await);
    let cost = end.saturating_sub(warm) / (count - count / 4);
    println!("{cost} bytes for each of {count} connections");
    cost
}

#[tokio::test]
async fn an_idle_http_connection_holds_a_kibibyte_at_most() {
    let (count, _turn) = descriptors(4000).await;
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(Config::http([backend.address()]).in_turn()).await;
    let cost = cost_of(&proxy, count, async || {
        let mut client = proxy.wire().await;
        assert_eq!(client.exchange(raw_get("/")).await.text(), "a");
        client
    });
    assert!(cost.await <= KIB);
}

#[tokio::test]
async fn an_idle_tcp_session_holds_no_buffer() {
    let (count, _turn) = descriptors(6000).await;
    let backend = Server::echo("");
    let proxy = Proxy::start(Config::tcp([backend.address()]).in_turn()).await;
    let cost = cost_of(&proxy, count / 2, async || {
        let mut client = proxy.wire().await;
        client.send("hello").await;
        client.expect("hello").await;
        client
    });
    assert!(cost.await <= 16 * KIB / 10);
}

#[tokio::test]
async fn ten_thousand_slow_clients_do_not_keep_out_the_others() {
    let (count, _turn) = descriptors(10_000).await;
    let backend = Backend::named(Http1, "a");
    let config = Config::http([backend.address()])
        .frontend(format!("max_connections = {}", count + 100))
        .frontend("timeouts.header = '10m'");
    let proxy = Folder::new().ulimit("-d 262144").start(config).await;
    let (address, before) = (proxy.web(), proxy.memory());

    let mut slow = Vec::new();
    while slow.len() < count {
        slow.extend((0..500).map(|_| TcpStream::connect(address).unwrap()));
        proxy
            .wait_for_metric("connections_active", slow.len() as u64)
            .await;
    }
    for byte in b"GET" {
        for client in &mut slow {
            client.write_all(&[*byte]).unwrap();
        }
        for protocol in [Http1, Http2] {
            assert_eq!(proxy.client(protocol).await.get("/").await.text(), "a");
        }
    }
    proxy
        .wait_for_metric("connections_active", slow.len() as u64)
        .await;
    let cost = proxy.memory().saturating_sub(before) / count;
    assert!(cost < 4 * KIB, "{cost} bytes for each slow client");
    drop(slow);
    proxy.wait_until_idle().await;
}

/// Sends `size` bytes to a reader that takes none until the sender is held up, and judges memory.
async fn assert_flat(proxy: &Proxy, mut from: Wire, mut to: Wire, size: usize) {
    let before = proxy.memory();
    let block = noise(MIB);
    let mut send = std::pin::pin!(async {
        for _ in 0..size / MIB {
            from.send(&block).await;
        }
    });
    assert!(stays_pending(&mut send).await);
    let receive = async {
        let (mut buffer, mut peak) = (vec![0; 16 * MIB], proxy.memory());
        for _ in 0..size / buffer.len() {
            soon(to.stream.read_exact(&mut buffer)).await.unwrap();
            assert_same(&buffer[15 * MIB..], &block);
            peak = peak.max(proxy.memory());
        }
        peak
    };
    let ((), peak) = tokio::join!(send, receive);
    assert!(peak < before + 4 * MIB, "from {before} to {peak} bytes");
}

#[tokio::test]
async fn a_gibibyte_to_a_slow_reader_leaves_memory_flat() {
    for pair in http1_pairs() {
        let size = if pair == Pair::HTTP1 {
            1024 * MIB
        } else {
            64 * MIB
        };
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.wire_over(pair.client).await;
        client.send(raw_get("/")).await;
        let mut backend = listener.accept().await;
        backend
            .answer(format!("HTTP/1.1 200 OK\r\nContent-Length: {size}\r\n\r\n"))
            .await;
        client.head().await;
        assert_flat(&proxy, backend, client, size).await;
    }
    let (proxy, client, server) = tunnel(Kind::Tcp, Pair::HTTP1, "").await;
    assert_flat(&proxy, server, client, 1024 * MIB).await;
}
