//! No client spends what belongs to all: memory, descriptors and places under `max_connections`.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::FutureExt;
use futures_util::future::join_all;
use http_body_util::BodyExt;
use socket2::SockRef;

use crate::memory::descriptors;
use crate::support::*;

const GREEDY: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const MODEST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 3);
const REFUSED: &str = r#"failures_total{reason="local_resources"}"#;
const STALLED_UPLOAD: &str = "POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 999999\r\n\r\nsome";

/// Reads each request, and answers `/large` with 16 MiB. Counts the heads that it gets.
fn site(protocol: Protocol) -> (Server, Arc<AtomicUsize>) {
    let (large, heads) = (noise(16 * MIB), Arc::new(AtomicUsize::new(0)));
    let count = heads.clone();
    let server = Listener::bind().serve(move |wire| {
        // Or thousands of unread replies would use up the machine's memory for sockets.
        let _ = SockRef::from(wire.stream.tcp()).set_send_buffer_size(32 * KIB);
        let (large, count) = (large.clone(), count.clone());
        serve_http(protocol, wire.stream, move |request| {
            count.fetch_add(1, Relaxed);
            let body = large.slice(
                ..if request.uri().path() == "/large" {
                    large.len()
                } else {
                    1
                },
            );
            request
                .into_body()
                .collect()
                .map(|upload| upload.ok().map(|_| ok(body)))
        })
    });
    (server, heads)
}

/// A connection with 256 streams, none of whose frames is ever read.
async fn flood(proxy: &Proxy, from: Ipv4Addr, stream: impl Fn(u32) -> RawFrame) -> Wire {
    let mut wire = Wire::connect_from(from, proxy.web()).await;
    // The connection may be refused.
    let _ = wire.flood_http2((1..512).step_by(2).map(stream)).await;
    wire
}

async fn client_from(proxy: &Proxy, from: Ipv4Addr, protocol: Protocol) -> Client {
    Client::on(protocol, Wire::connect_from(from, proxy.web()).await).await
}

/// Requests on new connections of both versions.
async fn assert_serves_the_modest(proxy: &Proxy) {
    for protocol in [Http1, Http2] {
        let mut client = client_from(proxy, MODEST, protocol).await;
        assert_eq!(client.get("/").await.outcome(), "200");
        let reply = client.post("/", full(noise(100 * KIB))).await;
        assert_eq!(reply.outcome(), "200");
    }
}

async fn wait_until_nothing_moves(proxy: &Proxy) {
    let sent = async || proxy.count("sent_bytes_total").await;
    eventually("nothing moves", async || {
        let before = sent().await;
        tokio::time::sleep(MOMENT).await;
        sent().await == before
    })
    .await;
}

#[tokio::test]
async fn an_http2_client_that_reads_nothing_costs_under_16_mib() {
    for pair in [Pair::HTTP2_TO_1, Pair::HTTP2] {
        let (backend, heads) = site(pair.backend);
        let proxy = Proxy::start(Config::http([backend.address()]).over(pair).in_turn()).await;
        assert_serves_the_modest(&proxy).await;
        let (before, asked) = (proxy.memory(), heads.load(Relaxed));
        let _greedy = flood(&proxy, GREEDY, |id| RawFrame::get(id, "/large")).await;
        eventually_eq("requests", asked + 256, async || heads.load(Relaxed)).await;
        wait_until_nothing_moves(&proxy).await;
        let cost = proxy.memory() - before;
        println!("{pair:?}: {} KiB", cost / KIB);
        assert!(cost < 16 * MIB);
        assert_serves_the_modest(&proxy).await;
    }
}

#[tokio::test]
async fn a_modest_client_is_served_while_thousands_stall_under_a_memory_cap() {
    let (count, _turn) = descriptors(13_000).await;
    let one_address = |_| GREEDY;
    let many_addresses = |n: usize| Ipv4Addr::from_bits(0x7f01_0000 + n as u32);
    let cases: [(_, &dyn Fn(usize) -> Ipv4Addr); 3] = [
        (Pair::HTTP2_TO_1, &one_address),
        (Pair::HTTP2_TO_1, &many_addresses),
        (Pair::HTTP2, &many_addresses),
    ];
    for (pair, address) in cases {
        let (backend, _) = site(pair.backend);
        let config = Config::http([backend.address()])
            .over(pair)
            .top("max_memory = '128MiB'");
        let proxy = Folder::new().ulimit("-d 262144").start(config).await;
        let (mut greedy, mut peak) = (Vec::new(), 0);
        for n in 0..200 + count * 5 / 13 {
            if n < 200 {
                greedy.push(flood(&proxy, address(n), |id| RawFrame::get(id, "/large")).await);
            } else {
                let mut wire = Wire::connect_from(address(n), proxy.web()).await;
                let _ = wire.offer(STALLED_UPLOAD).await;
                greedy.push(wire);
            }
            if n % 500 == 199 {
                assert_serves_the_modest(&proxy).await;
                peak = peak.max(proxy.memory());
            }
        }
        println!("{pair:?}: a peak of {} MiB", peak / MIB);
        assert!(proxy.count(REFUSED).await > 0);
        assert_eq!(proxy.admin_get("/livez").await.status, 200);
        drop(greedy);
        proxy.wait_until_idle().await;
    }
}

#[tokio::test]
async fn a_small_budget_slows_large_transfers_down_and_loses_nothing() {
    for pair in plain_pairs() {
        let (backend, _) = site(pair.backend);
        let config = Config::http([backend.address()]).over(pair);
        let proxy = Proxy::start(config.top("max_memory = '1MiB'")).await;
        let mut client = proxy.client(pair.client).await;
        let reply = client.post("/large", full(noise(4 * MIB))).await;
        assert_same(&reply.body, &noise(16 * MIB));
    }
}

#[tokio::test]
async fn streams_that_would_take_every_descriptor_are_refused_and_all_else_works() {
    let _turn = descriptors(1000).await;
    let ((backend, heads), echo) = (site(Http1), Server::echo("hi"));
    let config = Config::http([backend.address()])
        .pool("health = { interval = '20ms', fall = 1 }")
        .pool(format!("[pools.echo]\nbackends = ['{}']", echo.address()))
        .pool("[frontends.tcp]\nprotocol = 'tcp'\nlisten = '127.0.0.1:0'\npool = 'echo'");
    let proxy = Folder::new().ulimit("-n 1000").start(config).await;
    let mut tunnel = Wire::connect_from(GREEDY, proxy.address("tcp")).await;
    tunnel.expect("hi").await;

    let post = |id| RawFrame::request(id, 0, "POST", "/", &[]);
    let _greedy = join_all([(); 4].map(|()| flood(&proxy, GREEDY, post))).await;
    let decided = async || heads.load(Relaxed) + proxy.count(REFUSED).await as usize;
    eventually("each stream is sent or refused", async || {
        decided().await >= 1024
    })
    .await;
    proxy.wait_for_log("this client holds many of them").await;
    assert_serves_the_modest(&proxy).await;
    let mut other = Wire::connect_from(MODEST, proxy.address("tcp")).await;
    other.expect("hi").await;
    assert_eq!(proxy.admin_get("/livez").await.status, 200);
    proxy.cli(&["status"]).await.success();
    assert!(!proxy.log().contains("probes are skipped"));
    tunnel.send("still here").await;
    tunnel.expect("still here").await;
}

#[tokio::test]
async fn a_lone_client_gets_all_the_sessions_that_max_connections_allows_by_default() {
    let _turn = descriptors(4000).await;
    let server = Server::echo("hi");
    let proxy = (Folder::new()
        .ulimit("-n 4096")
        .start(Config::tcp([server.address()])))
    .await;
    let mut sessions = Vec::new();
    for _ in 0..(4096 - 4096 / 16) / 2 {
        sessions.push(proxy.wire().await);
        sessions.last_mut().unwrap().expect("hi").await;
    }
}

#[tokio::test]
async fn stalled_transfers_of_many_clients_are_cut_and_a_quiet_stream_is_not() {
    let (backend, _) = site(Http1);
    let quiet = Backend::manual(Http1);
    let config = Config::http([backend.address()])
        .route("path = '/events'\npool = 'quiet'")
        .pool(format!("[pools.quiet]\nbackends = ['{}']", quiet.address()));
    let proxy = Folder::new().ulimit("-n 200").start(config).await;
    let (mut listener, (feed, body)) = (proxy.client(Http1).await, streamed());
    let events = listener.start_get("/events").await;
    quiet.answer(response(200, &[], body)).await;

    let mut stalled = Vec::new();
    for n in 0..120 {
        let mut wire = Wire::connect_from(Ipv4Addr::new(127, 1, 0, n), proxy.web()).await;
        wire.send(STALLED_UPLOAD).await;
        stalled.push(wire);
    }
    assert_serves_the_modest(&proxy).await;
    proxy.wait_for_log("it had stalled while").await;
    feed.send("news").await;
    expect_data(events.await.unwrap().body_mut(), "news").await;
}

#[tokio::test]
async fn idle_connections_make_room_and_those_of_the_heaviest_address_go_first() {
    let backend = Backend::named(Http1, "a");
    let config = Config::http([backend.address()]).frontend("max_connections = 10");
    for protocol in [Http1, Http2] {
        let (proxy, mut clients) = (Proxy::start(&config).await, Vec::new());
        for from in [MODEST].into_iter().chain([GREEDY; 9]) {
            let mut client = client_from(&proxy, from, protocol).await;
            assert_eq!(client.get("/").await.outcome(), "200");
            clients.push(client);
        }
        let mut newcomer = proxy.client(Http1).await;
        assert_eq!(newcomer.get("/").await.outcome(), "200");
        eventually("the oldest is closed", async || clients[1].is_closed()).await;
        assert_eq!(clients[0].get("/").await.outcome(), "200");
        assert_eq!(proxy.count("failures_total").await, 0);
    }
}

#[tokio::test]
async fn stalled_requests_of_one_address_make_room_for_another() {
    let backend = Backend::named(Http1, "a");
    let config =
        Config::http([backend.address()]).frontend("max_connections = 10\ntimeouts.header = 'off'");
    for protocol in [Http1, Http2] {
        let proxy = Proxy::start(&config).await;
        let _slow = join_all([(); 10].map(async |()| {
            let mut wire = Wire::connect_from(GREEDY, proxy.web()).await;
            let post = RawFrame::request(1, 0, "POST", "/", &[]);
            match protocol {
                Http1 => wire.send("GET / HT").await,
                _ => wire.flood_http2([post].into_iter()).await.unwrap(),
            }
            wire
        }))
        .await;
        proxy.wait_for_metric("connections_active", 10).await;
        let outcome = async || proxy.wire().await.exchange(raw_get("/")).await.outcome();
        eventually_eq("a place", "200", outcome).await;
    }
}

#[tokio::test]
async fn an_http2_client_that_makes_room_still_gets_the_end_of_its_last_response() {
    let backend = Backend::start(Http1, |_| async { ok(noise(512 * KIB)) });
    let proxy =
        Proxy::start(Config::http([backend.address()]).frontend("max_connections = 1")).await;
    let mut slow = proxy.wire().await;
    slow.flood_http2([RawFrame::get(1, "/")].into_iter())
        .await
        .unwrap();
    proxy.wait_for_metric("requests_total", 1).await;
    eventually_eq("a place", "200", async || proxy.get("/").await.outcome()).await;
    let mut body = Vec::new();
    while body.len() < 512 * KIB {
        body.extend(slow.frame_of(RawFrame::DATA).await.payload);
        let more_window = RawFrame::new(RawFrame::WINDOW_UPDATE, 0, 0, 1u32.to_be_bytes());
        slow.send_frame(more_window).await;
    }
    assert_same(&body, &noise(512 * KIB));
}

#[tokio::test]
async fn behind_a_trusted_proxy_the_heavy_client_is_refused_and_the_proxy_is_not() {
    let (proxy, backend) = manual_with(Pair::HTTP2_TO_1, |config| {
        (config.top("max_memory = '2MiB'").in_turn()).frontend("trusted_proxies = ['127.0.0.1']")
    })
    .await;
    let mut front = proxy.client(Http2).await;
    let ask = |client| request("GET", "/", &[("x-forwarded-for", client)], empty());
    let mut held = Vec::new();
    loop {
        let mut reply = front.start(ask("192.0.2.1")).await;
        tokio::select! {
            call = backend.next() => held.push((reply, call)),
            refusal = &mut reply => break assert_eq!(refusal.unwrap().status(), 503),
        }
    }
    let (reply, _) = tokio::join!(front.send(ask("192.0.2.2")), backend.answer(ok("")));
    assert_eq!(reply.outcome(), "200");
}

#[tokio::test]
async fn idle_backend_connections_make_room() {
    let _turn = descriptors(2000).await;
    let backend = Backend::named(Http1, "a");
    let each = |n| format!("{{ address = '{}', name = 'b{n}' }},", backend.address());
    let config = format!(
        "[frontends.web]\nlisten = '127.0.0.1:0'\npool = 'app'
         [pools.app]\nalgorithm = 'round_robin'\ntimeouts.idle = '10m'\nbackends = [{}]",
        String::from_iter((0..2000).map(each))
    );
    let proxy = Folder::new().ulimit("-n 512").start(config).await;
    join_all([(); 8].map(async |()| {
        let mut client = proxy.client(Http1).await;
        for _ in 0..250 {
            assert_eq!(client.get("/").await.outcome(), "200");
        }
    }))
    .await;
}

#[tokio::test]
async fn connections_that_announced_a_client_end_with_it() {
    for pair in [Pair::HTTP1, Pair::HTTP1_TO_2] {
        let backend = Listener::bind().serve(move |mut wire| async move {
            // One byte at a time, so that nothing behind the header is taken.
            while tokio::io::AsyncReadExt::read_u8(&mut wire.stream)
                .await
                .is_ok_and(|it| it != b'\n')
            {}
            serve_http(pair.backend, wire.stream, |_| async { ok("a") }).await;
        });
        let config = Config::http([backend.address()]).over(pair).reusing();
        let proxy = Proxy::start(config.pool("proxy_protocol = 'v1'")).await;
        let before = proxy.sockets();
        for _ in 0..20 {
            let mut client = proxy.client(Http1).await;
            for _ in 0..2 {
                assert_eq!(client.get("/").await.text(), "a");
            }
        }
        assert_eq!(backend.connections(), 20);
        eventually_eq("sockets", before, async || proxy.sockets()).await;
    }
}

#[tokio::test]
async fn a_stalled_small_upload_takes_no_backend() {
    for pair in plain_pairs() {
        let limited = |it: Config| it.pool("admission = { max_active = 1, queue = 0 }");
        let (proxy, backend) = manual_with(pair, limited).await;
        let (mut slow, (feed, body)) = (proxy.client(pair.client).await, streamed());
        let post = request("POST", "/", &[("content-length", "65536")], body);
        let reply = slow.start(post).await;
        feed.send(noise(65_535)).await;
        assert!(backend.stays_idle().await);

        let mut other = proxy.client(pair.client).await;
        let (served, _) = tokio::join!(other.get("/"), backend.answer(ok("")));
        assert_eq!(served.outcome(), "200");
        proxy.wait_for_metric("backend_active", 0).await;
        feed.send("!").await;
        drop(feed);
        assert_same(
            &backend.answer(ok("")).await.body,
            &[&noise(65_535)[..], b"!"].concat(),
        );
        assert_eq!(Reply::of(reply).await.outcome(), "200");
    }
}

#[tokio::test]
async fn a_backend_is_free_once_its_body_is_taken_though_the_client_has_yet_to_read_it() {
    let (proxy, backend) = manual(Pair::HTTP2_TO_1).await;
    let mut client = proxy.wire().await;
    client.greet_http2_server().await;
    client.send_frame(RawFrame::get(1, "/")).await;
    // More than the client's window, which it never opens.
    backend.answer(ok(noise(128 * KIB))).await;
    client.frame_of(RawFrame::DATA).await;
    proxy.wait_for_metric("backend_active", 0).await;
    assert_eq!(proxy.count("requests_total").await, 0);
}
