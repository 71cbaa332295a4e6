//! Memory stays small and flat, whatever clients do, and returns after a burst.

use std::io::Write;
use std::net::TcpStream;

use futures_util::future::join_all;
use http_body_util::BodyExt;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::io::AsyncReadExt;
use tokio::sync::{Mutex, MutexGuard};

use crate::support::*;
use crate::tunnels::{Kind, tunnel};

/// Gives one test at a time the use of as many of `wanted` descriptors as the system allows.
pub async fn descriptors(wanted: usize) -> (usize, MutexGuard<'static, ()>) {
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
async fn an_idle_http_connection_holds_three_quarters_of_a_kibibyte_at_most() {
    let (count, _turn) = descriptors(4000).await;
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(Config::http([backend.address()]).in_turn()).await;
    let cost = cost_of(&proxy, count, async || {
        let mut client = proxy.wire().await;
        assert_eq!(client.exchange(raw_get("/")).await.text(), "a");
        client
    });
    assert!(cost.await <= 3 * KIB / 4);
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

#[tokio::test]
async fn a_partial_head_costs_twice_its_bytes_at_most() {
    let (count, _turn) = descriptors(2000).await;
    let backend = Backend::named(Http1, "a");
    let config = Config::http([backend.address()]).in_turn();
    let proxy = Proxy::start(config.frontend("timeouts.header = '10m'")).await;
    let head = format!("GET / HTTP/1.1\r\nCookie: {}", "c".repeat(5 * KIB));
    let cost = cost_of(&proxy, count, async || {
        let mut client = proxy.wire().await;
        // The reply to a whole request shows that the part behind it has been read too.
        assert_eq!(client.exchange(raw_get("/") + &head).await.text(), "a");
        client
    });
    assert!(cost.await <= 16 * KIB);
}

#[tokio::test]
async fn a_slow_reader_leaves_memory_flat_on_http2_too() {
    const SIZE: usize = 64 * MIB;
    for pair in pairs_where(|pair| pair.client.is_http2() || pair.backend.is_http2()) {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.client(pair.client).await;
        let ((upload, up), (download, down)) = (streamed(), streamed());
        let reply = client.start(request("POST", "/", &[], up)).await;
        upload.send("x").await;
        let (asked, responder) = backend.next_head().await;
        responder.send(response(200, &[], down));
        let bodies = [asked.into_body(), reply.await.unwrap().into_body()];

        let (before, block) = (proxy.memory(), noise(MIB));
        let mut send = std::pin::pin!(join_all([upload, download].map(async |feed| {
            for _ in 0..SIZE / MIB {
                feed.send(block.clone()).await;
            }
        })));
        assert!(stays_pending(&mut send).await);
        let receive = join_all(bodies.map(async |mut body| {
            let (mut peak, mut received) = (proxy.memory(), 0);
            while let Some(frame) = soon(body.frame()).await {
                let length = frame.unwrap().data_ref().unwrap().len();
                received += length;
                if received % (8 * MIB) < length {
                    peak = peak.max(proxy.memory());
                }
            }
            assert_eq!(received / MIB, SIZE / MIB);
            peak
        }));
        for peak in tokio::join!(send, receive).1 {
            // Buffers and the allocator's slack come to 3 to 9 MiB, whatever the size.
            assert!(peak < before + 16 * MIB, "from {before} to {peak} bytes");
        }
    }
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

/// Waits, with no traffic, until all but a sixth of the growth from `before` to `peak` is gone.
async fn assert_returns(proxy: &Proxy, before: usize, peak: usize) {
    assert!(
        peak > before + 6 * MIB,
        "from {before} to {peak} is no burst"
    );
    let most = before + (peak - before) / 6;
    let is_back = async || proxy.memory().max(most);
    eventually_eq("the memory's return", most, is_back).await;
    println!("{before} bytes, then {peak}, then {}", proxy.memory());
}

#[tokio::test]
async fn memory_returns_after_a_burst_of_connections() {
    let (count, _turn) = descriptors(2500).await;
    let pair = Pair {
        client: Http1Tls,
        backend: Http1,
    };
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(Config::http([backend.address()]).over(pair).in_turn()).await;
    let connect = async || {
        let mut client = proxy.wire_over(pair.client).await;
        assert_eq!(client.exchange(raw_get("/")).await.text(), "a");
        client
    };
    let mut held = vec![connect().await];
    let before = proxy.memory();
    while held.len() < count {
        held.push(connect().await);
    }
    let peak = proxy.memory();
    drop(held);
    assert_returns(&proxy, before, peak).await;
}

#[tokio::test]
async fn memory_returns_after_a_burst_of_streams_with_large_bodies() {
    let (_, _turn) = descriptors(2000).await;
    let pair = Pair {
        client: Http2,
        backend: Http1,
    };
    let (proxy, backend) = manual_with(pair, Config::in_turn).await;
    let (before, body) = (proxy.memory(), noise(100 * KIB));
    let (mut clients, mut replies, mut responders) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..12 {
        let mut client = proxy.client(Http2).await;
        for _ in 0..80 {
            replies.push(client.start_get("/").await);
            responders.push(backend.next().await.1);
        }
        clients.push(client);
    }
    (responders.into_iter()).for_each(|it| it.send(ok(body.clone())));
    join_all(replies.into_iter().map(Reply::of)).await;
    let peak = proxy.memory();
    drop(clients);
    assert_returns(&proxy, before, peak).await;
}

#[tokio::test]
async fn memory_returns_after_a_large_reload() {
    let backend = Backend::named(Http1, "a");
    let small = Config::http([backend.address()]);
    let route = |config: Config, n| config.route(format!("path = '/{n}'\npool = 'app'"));
    let proxy = Proxy::start(&small).await;
    let before = proxy.memory();
    proxy.reload((0..20_000).fold(small.clone(), route)).await;
    let peak = proxy.memory();
    proxy.reload(small).await;
    assert_returns(&proxy, before, peak).await;
}

#[tokio::test]
async fn memory_returns_after_a_purge_and_the_rest_is_still_cached() {
    let (body, fresh) = (noise(20 * KIB), [("cache-control", "max-age=600")]);
    let answer = move |_| std::future::ready(response(200, &fresh, full(body.clone())));
    let backend = Backend::start(Http1, answer);
    let proxy = Proxy::start(Config::http([backend.address()]).frontend("cache = true")).await;
    let mut client = proxy.client(Http1).await;
    client.get("/kept").await;
    let before = proxy.memory();
    for number in 0..1500 {
        client.get(&format!("/purged/{number}")).await;
    }
    let peak = proxy.memory();
    proxy.cli(&["purge", "/purged/", "--prefix"]).await;
    assert_returns(&proxy, before, peak).await;
    assert!(proxy.count("cache_bytes").await < 32 * KIB as u64);
    let kept = client.get("/kept").await;
    assert!(kept.header("cache-status").unwrap().contains("hit"));
}
