//! Clients: honest ones that check every reply, and others that misbehave.

use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use super::STALL;
use super::ledger::{Ledger, reply_body, request_body};
use crate::support::*;

/// The life of one connection.
pub async fn act(proxy: &Proxy, ledger: &Ledger, rng: &mut SmallRng) {
    let survived = match rng.random_range(0..8) {
        0 => session(proxy.address("tcp"), ledger, rng).await,
        1..4 => raw(proxy.wire().await, ledger, rng).await,
        _ => hyper(proxy, ledger, rng).await,
    };
    if survived.is_none() {
        ledger.count("broken");
    }
}

fn method_and_path(rng: &mut SmallRng) -> (&'static str, &'static str) {
    (
        ["GET", "PUT", "POST"].choose(rng).unwrap(),
        ["/", "/", "/http2"].choose(rng).unwrap(),
    )
}

async fn hyper(proxy: &Proxy, ledger: &Ledger, rng: &mut SmallRng) -> Option<()> {
    let protocol = *[Http1, Http1, Http2, Http2, Http1Tls, Http2Tls]
        .choose(rng)
        .unwrap();
    let wire = if protocol.is_tls() {
        let mut config = AUTHORITY.client_config();
        config.alpn_protocols = protocol.alpn();
        Wire::connect_tls(proxy.address("secure"), "localhost", config)
            .await
            .ok()?
    } else {
        proxy.wire().await
    };
    let mut client = Client::try_on(protocol, wire).await.ok()?;
    for _ in 0..rng.random_range(1..6) {
        let mut open = Vec::new();
        for _ in 0..if protocol.is_http2() { 3 } else { 1 } {
            let (id, (method, path)) = (ledger.issue(), method_and_path(rng));
            let body = match method {
                "GET" => empty(),
                _ if rng.random() => full(request_body(id)),
                _ => chunked(request_body(id)),
            };
            open.push((
                id,
                client
                    .start(request(method, path, &[("x-id", &id.to_string())], body))
                    .await,
            ));
        }
        for (id, pending) in open {
            let response = pending.await.ok()?;
            if rng.random_ratio(1, 20) {
                continue;
            }
            let reply = Reply::read(response).await.ok()?;
            ledger.replied(id, reply.outcome(), reply.header("x-id"), &reply.body);
        }
    }
    Some(())
}

fn raw_request(id: u64, rng: &mut SmallRng) -> Vec<u8> {
    let (method, path) = method_and_path(rng);
    let start = format!("{method} {path} HTTP/1.1\r\nHost: h\r\nX-Id: {id}\r\n");
    let body = request_body(id);
    let (framing, end) = match method {
        "GET" => return (start + "\r\n").into(),
        _ if rng.random() => (format!("Content-Length: {}\r\n\r\n", body.len()), ""),
        _ => (
            format!("Transfer-Encoding: chunked\r\n\r\n{:x}\r\n", body.len()),
            "\r\n0\r\n\r\n",
        ),
    };
    [start.as_bytes(), framing.as_bytes(), &body, end.as_bytes()].concat()
}

async fn raw(mut wire: Wire, ledger: &Ledger, rng: &mut SmallRng) -> Option<()> {
    let mut ids = vec![ledger.issue()];
    let request = raw_request(ids[0], rng);
    let (part, rest) = request.split_at(rng.random_range(0..request.len()));
    wire.offer(part).await.ok()?;
    match rng.random_range(0..16) {
        0 => return None,
        1 => {
            wire.reset();
            return None;
        }
        2 => sleep(STALL).await,
        3 => wire.stream.shutdown().await.ok()?,
        _ => {}
    }
    // The proxy may have answered already.
    let _ = wire.offer(rest).await;
    match rng.random_range(0..16) {
        0 => return None,
        1 => {
            wire.reset();
            return None;
        }
        2 => sleep(STALL).await,
        3 => wire.stream.shutdown().await.ok()?,
        4 => wire.offer("more than was announced\r\n\r\n").await.ok()?,
        5..10 => {
            ids.push(ledger.issue());
            soon(wire.offer(raw_request(ids[1], rng))).await.ok()?;
        }
        _ => {}
    }
    for id in ids {
        let mut head = wire.try_head().await.ok()?;
        while head.status() < 200 {
            head = wire.try_head().await.ok()?;
        }
        let reply = wire.try_rest_of(head).await.ok()?;
        ledger.replied(id, reply.outcome(), reply.header("x-id"), &reply.body);
    }
    Some(())
}

async fn session(address: std::net::SocketAddr, ledger: &Ledger, rng: &mut SmallRng) -> Option<()> {
    let (id, mut wire) = (ledger.issue(), Wire::connect(address).await);
    wire.offer([&id.to_be_bytes(), &request_body(id)[..]].concat())
        .await
        .ok()?;
    match rng.random_range(0..12) {
        0 => {
            wire.reset();
            return None;
        }
        1 => sleep(STALL).await,
        _ => {}
    }
    wire.stream.shutdown().await.ok()?;
    let (reply, _) = wire.read_to_end().await;
    ledger.check(
        reply_body(id).starts_with(&reply),
        id,
        "a session got foreign bytes",
    );
    (reply == reply_body(id)).then(|| ledger.count("echoed"))
}
