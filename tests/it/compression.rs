//! Compression: the choice of an encoding, the head, and that bodies stream.

use std::io::Read;

use bytes::Bytes;
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::Frame;

use crate::support::*;

const ENCODINGS: [&str; 3] = ["zstd", "br", "gzip"];
const HTML: (&str, &str) = ("content-type", "Text/HTML; charset=utf-8");
const GZIP: (&str, &str) = ("accept-encoding", "gzip");

fn compressing(config: Config) -> Config {
    config.frontend("compress = true").reusing()
}

/// Noise of 16 letters, which shrinks by almost half.
pub fn text(length: usize) -> Bytes {
    noise(length).iter().map(|byte| b'a' + byte % 16).collect()
}

/// All that can be decoded, and whether the data ended as it should.
pub fn decode(encoding: &str, data: &[u8]) -> (Vec<u8>, bool) {
    let mut decoder: Box<dyn Read> = match encoding {
        "zstd" => Box::new(zstd::Decoder::new(data).unwrap().single_frame()),
        "br" => Box::new(brotli::Decompressor::new(data, 4096)),
        _ => Box::new(flate2::read::GzDecoder::new(data)),
    };
    let mut decoded = Vec::new();
    let ended = decoder.read_to_end(&mut decoded).is_ok();
    (decoded, ended)
}

#[tokio::test]
async fn bodies_of_any_size_and_framing_decode_to_what_was_sent() {
    for pair in plain_pairs() {
        let (proxy, backend) = manual_with(pair, compressing).await;
        let mut client = proxy.client(pair.client).await;
        for encoding in ENCODINGS {
            let (mut input, mut output) = (0, 0);
            let asked = [("accept-encoding", encoding)];
            let sized =
                [text(KIB), text(35_000), noise(300 * KIB)].map(|it| (full(it.clone()), it));
            let streamed = [text(0), text(400 * KIB)].map(|it| (chunked(it.clone()), it));
            for (body, sent) in sized.into_iter().chain(streamed) {
                let pending = client.start(request("GET", "/", &asked, empty())).await;
                backend.answer(response(200, &[HTML], body)).await;
                let reply = Reply::of(pending).await;
                assert_eq!(reply.header("content-encoding"), Some(encoding));
                let (decoded, ended) = decode(encoding, &reply.body);
                assert_same(&decoded, &sent);
                assert!(ended);
                (input, output) = (input + sent.len(), output + reply.body.len());
            }
            assert!(output < input * 5 / 6, "{encoding}: {output} of {input}");
            for (end, bytes) in [("input", input), ("output", output)] {
                let series = format!("compression_{end}_bytes_total{{encoding=\"{encoding}\"}}");
                assert_eq!(proxy.count(&series).await, bytes as u64);
            }
        }
        assert_eq!(backend.connections(), 1);
    }
}

#[tokio::test]
async fn the_head_describes_the_encoded_body_also_after_head_and_304() {
    let (proxy, backend) = manual_with(Pair::HTTP1, compressing).await;
    let mut client = proxy.client(Http1).await;
    let tag = ("etag", "\"v1\"");
    let ranges = ("accept-ranges", "bytes");
    for method in ["GET", "HEAD"] {
        let pending = client.start(request(method, "/", &[GZIP], empty())).await;
        let fields = [HTML, tag, ranges, ("vary", "Cookie")];
        (backend.answer(response(200, &fields, full(text(2000))))).await;
        let reply = Reply::of(pending).await;
        assert_eq!(reply.header("content-encoding"), Some("gzip"));
        assert_eq!(reply.header("etag"), Some("W/\"v1\""));
        let vary = Vec::from_iter(reply.headers.get_all("vary"));
        assert_eq!(vary, ["Cookie", "Accept-Encoding"]);
        assert_eq!(reply.header("content-length"), None);
        assert_eq!(reply.header("accept-ranges"), None);
        assert_eq!(reply.body.is_empty(), method == "HEAD");
    }
    for held in ["W/\"v1\"", "\"v1\""] {
        let asked = [GZIP, ("if-none-match", held)];
        let pending = client.start(request("GET", "/", &asked, empty())).await;
        backend.answer(response(304, &[tag], empty())).await;
        let reply = Reply::of(pending).await;
        assert_eq!(reply.header("etag"), Some(held));
        assert_eq!(reply.header("vary"), Some("Accept-Encoding"));
        assert_eq!(reply.header("content-encoding"), None);
    }
}

#[tokio::test]
async fn what_must_not_be_compressed_passes_unchanged() {
    let (proxy, backend) = manual_with(Pair::HTTP1, |config| {
        compressing(config)
            .route("path = '/off'\npool = 'app'\ncompress = false")
            .route("path = '/all'\npool = 'app'\ncompress.types = '*/*'")
            .route("path = '/br'\npool = 'app'\ncompress.encodings = 'br'")
            .route("path = '/set'\npool = 'app'\nrequest_headers.set.accept-encoding = 'gzip'")
    })
    .await;
    let mut client = proxy.client(Http1).await;
    let no_transform = ("cache-control", "public, No-Transform");
    let typed = |name| ("content-type", name);
    #[rustfmt::skip]
    let cases: [(_, &[_], _, &[_], _, _); 14] = [
        ("/", &[], 200, &[HTML], 2000, true),
        ("/set", &[], 200, &[HTML], 2000, true),
        ("/br", &[GZIP], 200, &[HTML], 2000, true),
        ("/", &[GZIP, no_transform], 200, &[HTML], 2000, true),
        ("/", &[GZIP, ("range", "bytes=0-")], 200, &[HTML], 2000, true),
        ("/", &[GZIP], 206, &[HTML, ("content-range", "bytes 0-1999/5000")], 2000, true),
        ("/off", &[GZIP], 200, &[HTML], 2000, false),
        ("/", &[GZIP], 200, &[HTML], KIB - 1, false),
        ("/", &[GZIP], 200, &[HTML, no_transform], 2000, false),
        ("/", &[GZIP], 200, &[HTML, ("content-encoding", "br")], 2000, false),
        ("/", &[GZIP], 200, &[typed("image/png")], 2000, false),
        ("/", &[GZIP], 200, &[], 2000, false),
        ("/all", &[GZIP], 200, &[typed("text/event-stream")], 2000, false),
        ("/all", &[GZIP], 200, &[typed("application/grpc+json")], 2000, false),
    ];
    for (path, asked, status, fields, length, varies) in cases {
        println!("{path} {asked:?} {fields:?}");
        let pending = client.start(request("GET", path, asked, empty())).await;
        (backend.answer(response(status, fields, full(text(length))))).await;
        let reply = Reply::of(pending).await;
        assert_same(&reply.body, &text(length));
        assert_eq!(reply.header("content-length"), Some(&*length.to_string()));
        assert_eq!(reply.header("vary").is_some(), varies);
    }
}

#[tokio::test]
async fn each_piece_of_a_stream_can_be_decoded_at_once_and_a_break_is_no_end() {
    let tune = |config: Config| config.frontend("compress.types = 'text/event-stream'");
    for pair in plain_pairs() {
        let (proxy, backend) = manual_with(pair, tune).await;
        for encoding in ENCODINGS {
            let mut client = proxy.client(pair.client).await;
            let asked = [("accept-encoding", encoding)];
            let pending = client.start(request("GET", "/", &asked, empty())).await;
            let (feed, body) = streamed();
            (backend.answer(response(
                200,
                &[("content-type", "text/event-stream")],
                body,
            )))
            .await;
            let mut body = pending.await.unwrap().into_body();
            let (mut sent, mut received) = (Vec::new(), Vec::new());
            // The long one takes the encoder several turns.
            for event in [
                "data: one\n\n".into(),
                "x".into(),
                text(70 * KIB),
                "\n\n".into(),
            ] {
                sent.extend_from_slice(&event);
                feed.send(event).await;
                while decode(encoding, &received).0 != sent {
                    let frame = soon(body.frame()).await.unwrap().unwrap();
                    received.extend(frame.into_data().unwrap());
                }
            }
            feed.abort().await;
            assert!(read_body(body).await.is_err());
        }
    }
}

#[tokio::test]
async fn trailers_follow_without_the_digest_of_the_plain_body() {
    let (proxy, backend) = manual_with(Pair::HTTP2, compressing).await;
    let mut client = proxy.client(Http2).await;
    let pending = client.start(request("GET", "/", &[GZIP], empty())).await;
    let mut trailers = HeaderMap::new();
    trailers.insert("x-rows", 7.into());
    trailers.insert("content-digest", 1.into());
    let body = framed([Frame::data(text(2000)), Frame::trailers(trailers)]);
    (backend.answer(response(200, &[HTML, ("content-length", "2000")], body))).await;
    let reply = Reply::of(pending).await;
    assert_eq!(decode("gzip", &reply.body), (text(2000).into(), true));
    assert_eq!(Vec::from_iter(reply.trailers.keys()), ["x-rows"]);
}

#[tokio::test]
async fn explain_names_the_encoding_and_check_refuses_a_bad_type() {
    let (proxy, _backend) = manual_with(Pair::HTTP1, compressing).await;
    let url = format!("http://{}/", proxy.web());
    let said = (proxy.cli(&["explain", &url, "-H", "Accept-Encoding: gzip, br"])).await;
    assert!(said.success().contains("compress     br, if"));

    let config = Config::http(["127.0.0.1:1"]).frontend("compress.types = ['html']");
    proxy.folder.write_config(config);
    let refused = proxy.cli(&["check"]).await;
    assert!(refused.stderr.contains("`html` is not a media type"));
}
