//! Backends that misbehave on about one request in four.

use std::sync::Arc;

use rand::RngExt;
use tokio::time::sleep;

use super::STALL;
use super::ledger::{Ledger, reply_body, request_body};
use crate::support::*;

pub fn http1(ledger: Arc<Ledger>) -> Server {
    Listener::bind().serve(move |wire| {
        let ledger = ledger.clone();
        async move {
            serve_http1(wire, &ledger).await;
        }
    })
}

async fn serve_http1(mut wire: Wire, ledger: &Ledger) -> Option<()> {
    loop {
        let head = wire.try_head().await.ok()?;
        let id = head.header("x-id").and_then(|id| id.parse().ok());
        ledger.check(id.is_some(), 0, &format!("nobody sent {head:?}"));
        let (id, has_body) = (id?, !head.head.starts_with("GET "));
        let mut dice = ledger.arrived(id, head.head.starts_with("POST "));

        let body = reply_body(id);
        let (start, length) = (format!("HTTP/1.1 200 OK\r\nX-Id: {id}\r\n"), body.len());
        let (framing, end) = match dice.random() {
            true => (format!("Content-Length: {length}\r\n\r\n"), ""),
            false => (
                format!("Transfer-Encoding: chunked\r\n\r\n{length:x}\r\n"),
                "\r\n0\r\n\r\n",
            ),
        };
        let reply = [start.as_bytes(), framing.as_bytes(), &body, end.as_bytes()].concat();
        let (part, rest) = reply.split_at(dice.random_range(0..reply.len()));

        let fault = dice.random_range(0..48);
        match fault {
            0 => return None,
            1 => sleep(STALL).await,
            2 => wire.offer(&reply).await.ok()?,
            _ => {}
        }
        let request = wire.try_rest_of(head).await.ok()?;
        ledger.check(
            !has_body || request.body == request_body(id),
            id,
            "a wrong upload passed for whole",
        );
        match fault {
            2 => {}
            3 => return None,
            4 => return wire.offer(part).await.ok(),
            5 => {
                wire.offer(part).await.ok()?;
                wire.reset();
                return None;
            }
            6 => {
                wire.offer(part).await.ok()?;
                sleep(STALL).await;
                wire.offer(rest).await.ok()?;
            }
            7 => {
                wire.offer(&reply).await.ok()?;
                tokio::io::AsyncWriteExt::shutdown(&mut wire.stream)
                    .await
                    .ok()?;
                sleep(STALL).await;
                return None;
            }
            8 => wire.offer("this is not HTTP\r\n\r\n").await.ok()?,
            9 => wire
                .offer(start + "Transfer-Encoding: chunked\r\n\r\n1\r\ntoo long\r\n")
                .await
                .ok()?,
            // No proxy can tell surplus bytes from the next reply unless they come with the last.
            10 | 11 if reply.len() < 4 * KIB => {
                wire.offer([&reply, raw_ok("forged").as_bytes()].concat())
                    .await
                    .ok()?;
            }
            12 => wire
                .offer([b"HTTP/1.1 103 Early Hints\r\n\r\n", &reply[..]].concat())
                .await
                .ok()?,
            _ => wire.offer(&reply).await.ok()?,
        }
    }
}

pub fn http2(ledger: Arc<Ledger>) -> Server {
    Listener::bind().serve(move |wire| {
        let (ledger, crash) = (ledger.clone(), Arc::new(tokio::sync::Notify::new()));
        let crashed = crash.clone();
        let serve = serve_http(Http2, wire.stream, move |request| {
            let (ledger, crash) = (ledger.clone(), crash.clone());
            async move {
                let id: u64 = only_value(request.headers(), "x-id")?.parse().ok()?;
                let fault = ledger
                    .arrived(id, request.method() == "POST")
                    .random_range(0..40);
                match fault {
                    0 => return None,
                    1 => sleep(STALL).await,
                    2 => crash.notify_one(),
                    _ => {}
                }
                let seen = Seen::read(request).await.ok()?;
                let intact = seen.method == "GET" || seen.body == request_body(id);
                ledger.check(intact, id, "a wrong upload passed for whole");

                let (body, id) = (reply_body(id), id.to_string());
                let length = body.len().to_string();
                let headers = [("x-id", &*id), ("content-length", &length)];
                Some(match fault {
                    3 => return None,
                    4 => response(200, &headers, chunked(body.slice(1..))),
                    5 => response(200, &headers, chunked(body.repeat(2))),
                    6 | 7 => {
                        let (feed, half) = streamed();
                        tokio::spawn(async move {
                            feed.offer(body.slice(..body.len() / 2)).await;
                            sleep(STALL * (fault - 6)).await;
                            feed.abort().await;
                        });
                        response(200, &headers[..1], half)
                    }
                    8..24 => response(200, &headers[..1], chunked(body)),
                    _ => response(200, &headers, full(body)),
                })
            }
        });
        async move {
            tokio::select! {
                () = serve => {}
                () = crashed.notified() => {}
            }
        }
    })
}

/// Reads a number and its request, and sends its reply.
pub fn tcp(ledger: Arc<Ledger>) -> Server {
    Listener::bind().serve(move |mut wire| {
        let ledger = ledger.clone();
        async move {
            let Ok(id) = wire.try_read(8).await else {
                return;
            };
            let id = u64::from_be_bytes(id.try_into().unwrap());
            let fault = ledger.arrived(id, true).random_range(0..12);
            if fault == 0 {
                sleep(STALL).await;
            }
            let (upload, _) = wire.read_to_end().await;
            ledger.check(
                request_body(id).starts_with(&upload),
                id,
                "a session got foreign bytes",
            );
            let reply = reply_body(id);
            if fault == 1 {
                let _ = wire.offer(&reply[..reply.len() / 2]).await;
                wire.reset();
            } else {
                let _ = wire.offer(reply).await;
            }
        }
    })
}
