//! `stall`: a peer that takes nothing, or a request body that has stopped.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::{SHORT, assert_waited, frontend};
use crate::support::*;
use crate::tunnels::{KINDS, tunnel};

#[tokio::test]
async fn it_limits_a_request_body_that_has_stopped() {
    at_once(pairs(), async |pair| {
        let (proxy, backend) = manual_with(pair, frontend("stall")).await;
        let mut client = proxy.client(pair.client).await;
        let (feed, body) = streamed();
        let start = Instant::now();
        feed.send("begun").await;
        let pending = client.start(request("POST", "/", &[], body)).await;
        let (request, _responder) = backend.next_head().await;
        assert_eq!(
            Reply::of(pending).await.outcome(),
            "408 client_timeout sent=?1"
        );
        assert_waited(start);
        Seen::read(request).await.unwrap_err();
        assert_eq!(proxy.count("backend_failures_total").await, 0);
    })
    .await;
}

async fn flood(feed: Feed) {
    let block = noise(256 * KIB);
    while feed.offer(block.clone()).await {}
}

#[tokio::test]
async fn it_limits_a_client_that_takes_nothing() {
    at_once(pairs(), async |pair| {
        let (proxy, backend) = manual_with(pair, frontend("stall")).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client.start_get("/").await;
        let (feed, body) = streamed();
        backend.answer(response(200, &[], body)).await;
        let unread = pending.await.unwrap();
        soon(flood(feed)).await;
        proxy.wait_for_failures("client_timeout", 1).await;
        assert_eq!(proxy.count("backend_failures_total").await, 0);
        Reply::read(unread).await.unwrap_err();
    })
    .await;
}

/// The kernel calls a socket writable only once a third of its buffer, a megabyte or so, is free.
#[tokio::test]
async fn it_spares_a_reader_that_is_slow_but_steady() {
    async fn sip(mut from: Wire, mut to: Wire) {
        let block = noise(256 * KIB);
        let flood = async { while from.offer(&block).await.is_ok() {} };
        let sip = async {
            for _ in 0..30 {
                to.read(32 * KIB).await;
                sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::select! {
            () = flood => panic!("the transfer was cut"),
            () = sip => {}
        }
    }
    const STALL: &str = "timeouts.stall = '2s'";
    let download = async {
        let (proxy, listener) = scripted_with(Pair::HTTP1, |config| config.frontend(STALL)).await;
        let mut client = proxy.wire().await;
        client.send(raw_get("/")).await;
        let mut backend = listener.accept().await;
        backend.answer("HTTP/1.1 200 OK\r\n\r\n").await;
        sip(backend, client).await;
    };
    let upload = async {
        let (_proxy, client, server) = tunnel(KINDS[0], Pair::HTTP1, STALL).await;
        sip(client, server).await;
    };
    tokio::join!(download, upload);
}

#[tokio::test]
async fn it_limits_a_backend_that_takes_nothing() {
    at_once(pairs(), async |pair| {
        let (proxy, backend) = manual_with(pair, frontend("stall")).await;
        let mut client = proxy.client(pair.client).await;
        let (feed, body) = streamed();
        tokio::spawn(flood(feed));
        let pending = client.start(request("POST", "/", &[], body)).await;
        let _unread = backend.next_head().await;
        assert_eq!(
            Reply::of(pending).await.outcome(),
            "504 response_timeout sent=?1"
        );
    })
    .await;
}

#[tokio::test]
async fn it_limits_either_end_of_a_tunnel() {
    let timeout = format!("timeouts.stall = '{SHORT:?}'");
    for (kind, client_reads) in KINDS.into_iter().zip([true, false]) {
        let (proxy, mut client, mut server) = tunnel(kind, Pair::HTTP1, &timeout).await;
        let writer = if client_reads {
            &mut client
        } else {
            &mut server
        };
        let block = noise(256 * KIB);
        soon(async { while writer.offer(&block).await.is_ok() {} }).await;
        proxy.wait_until_idle().await;
    }
}
