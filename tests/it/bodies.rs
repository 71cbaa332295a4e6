//! Bodies and trailers: where they begin and end, and that they stream.

use http::HeaderMap;
use hyper::body::Frame;

use crate::support::*;

#[tokio::test]
async fn bodies_of_any_size_and_framing_arrive_whole() {
    for pair in pairs() {
        let (proxy, backend) = manual_with(pair, Config::reusing).await;
        let mut client = proxy.client(pair.client).await;
        for size in [0, 1, 16 * KIB - 1, 64 * KIB, 64 * KIB + 1, 2 * MIB + 7] {
            for framing in [full, chunked] {
                let (up, down) = (noise(size), noise(size + 3));
                let pending = client
                    .start(request("PUT", "/", &[], framing(up.clone())))
                    .await;
                let seen = backend
                    .answer(response(201, &[], framing(down.clone())))
                    .await;
                let reply = Reply::of(pending).await;
                assert_same(&seen.body, &up);
                assert_eq!(reply.outcome(), "201");
                assert_same(&reply.body, &down);
            }
        }
        assert_eq!(backend.connections(), 1);
    }
}

#[tokio::test]
async fn a_known_length_is_passed_on() {
    for pair in pairs() {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client
            .start(request("POST", "/", &[], full(noise(100_000))))
            .await;
        let seen = backend.answer(ok(noise(200_000))).await;
        assert_eq!(seen.header("content-length"), Some("100000"));
        assert_eq!(
            Reply::of(pending).await.header("content-length"),
            Some("200000")
        );
    }
}

const BODILESS: [(&str, u16); 3] = [("HEAD", 200), ("GET", 204), ("GET", 304)];

#[tokio::test]
async fn no_body_is_awaited_after_head_204_or_304_from_http1() {
    for pair in http1_backend_pairs() {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client.start_get("/").await;
        let mut backend = listener.accept().await;
        backend.answer(raw_ok("first")).await;
        Reply::of(pending).await;

        for (method, status) in BODILESS {
            for framing in ["Content-Length: 1000", "Transfer-Encoding: chunked"] {
                let pending = client.start(request(method, "/", &[], empty())).await;
                backend
                    .answer(format!("HTTP/1.1 {status} X\r\n{framing}\r\n\r\n"))
                    .await;
                let reply = Reply::of(pending).await;
                assert_eq!((reply.status.as_u16(), reply.text()), (status, ""));
                if method == "HEAD" && framing.ends_with("1000") {
                    assert_eq!(reply.header("content-length"), Some("1000"));
                }
            }
        }
        let pending = client.start_get("/").await;
        backend.answer(raw_ok("last")).await;
        assert_eq!(Reply::of(pending).await.text(), "last");
    }
}

#[tokio::test]
async fn no_body_is_awaited_after_head_204_or_304_from_http2() {
    for pair in pairs_where(|pair| pair.backend.is_http2()) {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.client(pair.client).await;
        for (method, status) in BODILESS.into_iter().chain([("GET", 304)]) {
            let pending = client.start(request(method, "/", &[], empty())).await;
            backend
                .answer(response(status, &[("content-length", "1000")], empty()))
                .await;
            let reply = Reply::of(pending).await;
            assert_eq!((reply.status.as_u16(), reply.text()), (status, ""));
            if method == "HEAD" {
                assert_eq!(reply.header("content-length"), Some("1000"));
            }
        }
        assert_eq!(backend.connections(), 1);
    }
}

#[tokio::test]
async fn the_chunked_body_of_a_get_arrives() {
    for pair in pairs() {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.client(pair.client).await;
        // Unasked, hyper sends no body with a GET. It drops this header on HTTP/2.
        let coding = [("transfer-encoding", "chunked")];
        let _pending = client
            .start(request("GET", "/", &coding, chunked("query")))
            .await;
        assert_eq!(backend.next().await.0.body, "query");
    }
}

#[tokio::test]
async fn no_framing_is_invented_for_a_get_without_a_body() {
    for pair in http1_backend_pairs() {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.client(pair.client).await;
        let _pending = client.start_get("/").await;
        let head = listener.accept().await.head().await;
        assert_eq!(head.header("transfer-encoding"), None);
        assert_eq!(head.header("content-length"), None);
    }
}

#[tokio::test]
async fn an_early_413_is_read_though_the_backend_closes_in_mid_upload() {
    for pair in pairs() {
        let backend = Backend::start(pair.backend, |_| async {
            response(413, &[("connection", "close")], full("too big for me"))
        });
        let proxy = Proxy::start(Config::http([backend.address()]).over(pair)).await;
        for framing in [full, chunked] {
            let mut client = proxy.client(pair.client).await;
            let reply = client.post("/", framing(vec![0; 16 * MIB])).await;
            assert_eq!((&*reply.outcome(), reply.text()), ("413", "too big for me"));
        }
    }
}

#[tokio::test]
async fn the_client_can_tell_when_a_backend_dies_in_mid_body() {
    for pair in pairs() {
        let (proxy, backend) = manual(pair).await;
        for headers in [&[("content-length", "1000000")][..], &[]] {
            let mut client = proxy.client(pair.client).await;
            let pending = client.start_get("/").await;
            let (feed, body) = streamed();
            backend.answer(response(200, headers, body)).await;
            feed.send("begun").await;
            let mut body = pending.await.unwrap().into_body();
            expect_data(&mut body, "begun").await;
            feed.abort().await;
            read_body(body).await.unwrap_err();
        }
        proxy.wait_for_failures("backend_closed", 2).await;
        assert_eq!(proxy.count("retries_total").await, 0);
    }
}

#[tokio::test]
async fn the_backend_can_tell_when_a_client_dies_in_mid_body() {
    for pair in pairs() {
        let (proxy, backend) = manual(pair).await;
        for headers in [&[("content-length", "1000000")][..], &[]] {
            let mut client = proxy.client(pair.client).await;
            let (feed, body) = streamed();
            let _pending = client.start(request("POST", "/", headers, body)).await;
            feed.send("begun").await;
            let (request, _responder) = backend.next_head().await;
            let mut body = request.into_body();
            expect_data(&mut body, "begun").await;
            feed.abort().await;
            read_body(body).await.unwrap_err();
        }
        proxy.wait_for_failures("client_gone", 2).await;
        assert_eq!(proxy.count("backend_failures_total").await, 0);
    }
}

#[tokio::test]
async fn a_body_delimited_by_close_arrives_whole_and_the_client_stays() {
    for pair in http1_backend_pairs() {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.client(pair.client).await;
        for (version, size) in [("1.1", 300 * KIB), ("1.0", 5), ("1.1", 0)] {
            let reply = tokio::spawn(Reply::of(client.start_get("/").await));
            let mut backend = listener.accept().await;
            backend
                .answer(format!("HTTP/{version} 200 OK\r\n\r\n"))
                .await;
            backend.send(noise(size)).await;
            backend.half_close().await;
            assert_same(&reply.await.unwrap().body, &noise(size));
        }
    }
}

#[tokio::test]
async fn a_reset_does_not_pass_for_the_end_of_a_body_delimited_by_close() {
    for pair in http1_backend_pairs() {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client.start_get("/").await;
        let mut backend = listener.accept().await;
        backend.answer("HTTP/1.1 200 OK\r\n\r\nbegun").await;
        let mut body = pending.await.unwrap().into_body();
        expect_data(&mut body, "begun").await;
        backend.reset();
        read_body(body).await.unwrap_err();
    }
}

#[tokio::test]
async fn announced_trailers_arrive_in_both_directions() {
    let with_trailer = |value: &str| {
        let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), value.parse().unwrap())]);
        framed([Frame::data("data".into()), Frame::trailers(trailers)])
    };
    for pair in pairs() {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.client(pair.client).await;
        let headers = [("trailer", "x-sum"), ("te", "trailers")];
        let pending = client
            .start(request("POST", "/", &headers, with_trailer("up")))
            .await;
        let seen = backend
            .answer(response(200, &headers[..1], with_trailer("down")))
            .await;
        assert_eq!(seen.header("te"), Some("trailers"));
        assert_eq!(only_value(&seen.trailers, "x-sum"), Some("up"));
        let reply = Reply::of(pending).await;
        assert_eq!(reply.text(), "data");
        assert_eq!(only_value(&reply.trailers, "x-sum"), Some("down"));
    }
}

#[tokio::test]
async fn unannounced_trailers_arrive_up_to_the_header_limit() {
    let trailer = format!("X-Big: {}\r\n", "t".repeat(60 * KIB));
    let rest = format!("Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n{trailer}\r\n");
    for pair in http1_pairs() {
        let (proxy, listener) = scripted(pair).await;
        let mut client = proxy.wire_over(pair.client).await;
        client
            .send(format!("POST / HTTP/1.1\r\nHost: h\r\n{rest}"))
            .await;
        let mut backend = listener.accept().await;
        let seen = backend.answer(format!("HTTP/1.1 200 OK\r\n{rest}")).await;
        assert_same(seen.trailers.as_bytes(), trailer.as_bytes());
        assert_same(
            client.message().await.trailers.as_bytes(),
            trailer.as_bytes(),
        );
    }
}

#[tokio::test]
async fn unannounced_trailers_from_http2_reach_any_client() {
    for pair in pairs_where(|pair| pair.backend.is_http2()) {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client.start_get("/").await;
        let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]);
        let body = framed([
            Frame::data("data".into()),
            Frame::trailers(trailers.clone()),
        ]);
        backend.answer(response(200, &[], body)).await;
        assert_eq!(Reply::of(pending).await.trailers, trailers);
    }
}

#[tokio::test]
async fn heads_and_small_pieces_are_passed_on_at_once_in_both_directions() {
    for pair in pairs() {
        let (proxy, backend) = manual(pair).await;
        let mut client = proxy.client(pair.client).await;
        let ((upload, up), (events, down)) = (streamed(), streamed());
        let pending = client.start(request("POST", "/", &[], up)).await;
        let (request, responder) = backend.next_head().await;
        responder.send(response(
            200,
            &[("content-type", "text/event-stream")],
            down,
        ));
        let (mut up, mut down) = (request.into_body(), pending.await.unwrap().into_body());
        for piece in ["1", "data: 2\n\n", "3"] {
            upload.send(piece).await;
            expect_data(&mut up, piece).await;
            events.send(piece).await;
            expect_data(&mut down, piece).await;
        }
        drop(upload);
        assert_eq!(read_body(up).await.unwrap().0, "");
        drop(events);
        assert_eq!(read_body(down).await.unwrap().0, "");
    }
}
