//! Clients that write their frames by hand.

use h3::error::Code;
use h3::proto::varint::BufMutExt;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::config;
use crate::support::*;

const DATA: u64 = 0;
const HEADERS: u64 = 1;
const SETTINGS: u64 = 4;
const UNKNOWN: u64 = 0x21;

/// A frame's kind and length.
fn start(kind: u64, length: usize) -> Vec<u8> {
    let mut out = Vec::new();
    out.write_var(kind);
    out.write_var(length as u64);
    out
}

fn frame(kind: u64, payload: impl AsRef<[u8]>) -> Vec<u8> {
    [&start(kind, payload.as_ref().len()), payload.as_ref()].concat()
}

/// Short names and values, each as QPACK's literal.
fn fields(fields: &[(&str, &str)]) -> Vec<u8> {
    let mut coded = vec![0, 0];
    for (name, value) in fields {
        match name.len() as u8 {
            length @ ..7 => coded.push(0x20 | length),
            length => coded.extend([0x27, length - 7]),
        }
        coded.extend(name.bytes().chain([value.len() as u8]).chain(value.bytes()));
    }
    frame(HEADERS, coded)
}

fn head(method: &str, more: &[(&str, &str)]) -> Vec<u8> {
    let target = [(":scheme", "https"), (":authority", "h"), (":path", "/")];
    fields(&[&[(":method", method)], &target[..], more].concat())
}

/// Dropping the first half ends the stream, and dropping the second cancels it.
async fn send(client: &Quic, bytes: &[u8]) -> (quinn::SendStream, quinn::RecvStream) {
    let (mut sending, receiving) = soon(client.connection.open_bi()).await.unwrap();
    // The proxy may have refused it already.
    let _ = soon(sending.write_all(bytes)).await;
    (sending, receiving)
}

#[tokio::test]
async fn empty_unknown_and_split_frames_change_nothing() {
    let (proxy, backend) = super::start().await;
    let client = Quic::connect(proxy.web()).await;
    let (mut sending, _reply) = send(&client, &frame(UNKNOWN, noise(2 * MIB))).await;
    let frames = [
        head("POST", &[("trailer", "x-sum")]),
        frame(DATA, ""),
        frame(DATA, "one "),
        frame(UNKNOWN, "skipped"),
        frame(DATA, ""),
        frame(DATA, [b't'; 70]),
        fields(&[("x-sum", "74")]),
        frame(UNKNOWN, ""),
    ];
    for byte in frames.concat() {
        sending.write_all(&[byte]).await.unwrap();
        tokio::task::yield_now().await;
    }
    drop(sending);
    let seen = backend.answer(ok("")).await;
    assert_eq!(seen.body, format!("one {}", "t".repeat(70)));
    assert_eq!(only_value(&seen.trailers, "x-sum"), Some("74"));
}

#[tokio::test]
async fn a_get_whose_end_comes_later_has_no_body() {
    let (proxy, backend) = super::start().await;
    let client = Quic::connect(proxy.web()).await;
    let (sending, _reply) = send(&client, &head("GET", &[])).await;
    assert_eq!(client.get("/own").await.text(), "own");
    drop(sending);
    let seen = backend.answer(ok("")).await;
    assert_eq!(seen.header("transfer-encoding"), None);
}

#[tokio::test]
async fn a_bad_request_is_answered_with_its_reason_and_the_connection_goes_on() {
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(config(&backend).frontend("timeouts.header = '1s'")).await;
    let client = Quic::connect(proxy.web()).await;
    let sized = |length| head("POST", &[("content-length", length)]);
    let late_path = fields(&[
        (":method", "GET"),
        (":scheme", "https"),
        ("host", "h"),
        (":path", "/"),
    ]);
    // Each of these bytes is a whole field.
    let many_fields = [vec![0, 0], vec![0xdd; 30_000]].concat();
    for (bytes, ends, reason) in [
        (start(HEADERS, 1 << 40), false, "headers_too_large"),
        (frame(HEADERS, many_fields), true, "headers_too_large"),
        (
            [head("POST", &[]), start(HEADERS, MIB)].concat(),
            false,
            "headers_too_large",
        ),
        (start(HEADERS, 100), false, "client_timeout"),
        (
            head("POST", &[("transfer-encoding", "chunked")]),
            true,
            "bad_request",
        ),
        (
            head("GET", &[("connection", "x-forwarded-for")]),
            true,
            "bad_request",
        ),
        (head("GET", &[("Upper", "case")]), true, "bad_request"),
        (head("GET", &[("x", "a\r\nb: c")]), true, "bad_request"),
        (head("GET", &[("te", "gzip")]), true, "bad_request"),
        (head("CONNECT", &[]), true, "bad_request"),
        (head("GET", &[(":path", "/again")]), true, "bad_request"),
        (head("GET", &[(":status", "200")]), true, "bad_request"),
        (head("GET", &[("host", "other")]), true, "bad_request"),
        (late_path, true, "bad_request"),
        (
            [head("POST", &[]), fields(&[(":path", "/")])].concat(),
            true,
            "bad_request",
        ),
        (fields(&[(":method", "GET")]), true, "bad_request"),
        (
            [sized("5"), frame(DATA, "four")].concat(),
            true,
            "bad_request",
        ),
        (
            [sized("3"), frame(DATA, "four")].concat(),
            true,
            "bad_request",
        ),
    ] {
        let selector = format!("failures_total{{reason=\"{reason}\"}}");
        let before = proxy.count(&selector).await;
        let (mut sending, mut reply) = send(&client, &bytes).await;
        ends.then(|| sending.finish());
        let reply = soon(reply.read_to_end(MIB)).await.unwrap();
        assert_eq!(u64::from(reply[0]), HEADERS, "{}", bytes.escape_ascii());
        proxy.wait_for_metric(&selector, before + 1).await;
    }
    assert_eq!(proxy.count("requests_total{code=\"200\"}").await, 0);
    assert_eq!(client.get("/").await.text(), "a");
}

#[tokio::test]
async fn a_head_that_is_larger_than_the_client_takes_is_not_sent() {
    const MAX_FIELD_SECTION_SIZE: u8 = 6;
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(config(&backend)).await;
    let endpoint = Quic::endpoint(super::HERE, AUTHORITY.client_config());
    let connection = soon(endpoint.connect(proxy.web(), "localhost").unwrap()).await;
    let connection = connection.unwrap();
    let is_answered = async || {
        let (mut sending, mut reply) = connection.open_bi().await.unwrap();
        sending.write_all(&head("GET", &[])).await.unwrap();
        drop(sending);
        soon(reply.read_to_end(MIB)).await.is_ok()
    };
    assert!(is_answered().await);
    let mut control = connection.open_uni().await.unwrap();
    let settings = [vec![0], frame(SETTINGS, [MAX_FIELD_SECTION_SIZE, 50])];
    control.write_all(&settings.concat()).await.unwrap();
    eventually("the limit holds", async || !is_answered().await).await;
    assert!(connection.close_reason().is_none());
}

#[tokio::test]
async fn a_stream_that_gives_no_byte_is_no_failure() {
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(config(&backend).frontend("timeouts.header = '1s'")).await;
    let client = Quic::connect(proxy.web()).await;
    let (_sending, mut skipped) = send(&client, &[]).await;
    assert_eq!(client.get("/").await.text(), "a");
    let code = soon(skipped.received_reset()).await.unwrap().map(u64::from);
    assert_eq!(code, Some(Code::H3_REQUEST_REJECTED.value()));
    assert_eq!(proxy.count("failures_total").await, 0);
}

#[tokio::test]
async fn a_broken_frame_ends_its_connection_alone_and_is_never_a_whole_request() {
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(config(&backend).top("workers = 1")).await;
    let (good, post) = (Quic::connect(proxy.web()).await, || head("POST", &[]));
    for (frames, code) in [
        (vec![frame(DATA, "first")], Code::H3_FRAME_UNEXPECTED),
        (vec![post(), frame(SETTINGS, "")], Code::H3_FRAME_UNEXPECTED),
        (
            vec![post(), fields(&[]), frame(DATA, "late")],
            Code::H3_FRAME_UNEXPECTED,
        ),
        (vec![post(), start(DATA, 5)], Code::H3_FRAME_ERROR),
        (
            vec![post(), start(DATA, 5), "four".into()],
            Code::H3_FRAME_ERROR,
        ),
        (vec![post(), vec![0x40]], Code::H3_FRAME_ERROR),
        (
            vec![frame(HEADERS, [0, 0, 0x80])],
            Code::QPACK_DECOMPRESSION_FAILED,
        ),
    ] {
        let client = Quic::connect(proxy.web()).await;
        let (_, _reply) = send(&client, &frames.concat()).await;
        assert_eq!(client.closed().await, code.value(), "{frames:?}");
    }
    proxy.wait_for_failures("bad_request", 7).await;
    assert_eq!(proxy.count("requests_total{code=\"200\"}").await, 0);
    assert_eq!(good.get("/").await.text(), "a");
}

#[tokio::test]
async fn one_way_streams_may_carry_any_amount_that_is_ignored_and_little_else() {
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(config(&backend)).await;
    let endpoint = Quic::endpoint(super::HERE, AUTHORITY.client_config());
    let connection = soon(endpoint.connect(proxy.web(), "localhost").unwrap()).await;
    let connection = connection.unwrap();
    let mut control = connection.open_uni().await.unwrap();
    let fine = [vec![0], frame(SETTINGS, ""), frame(UNKNOWN, noise(MIB))];
    soon(control.write_all(&fine.concat())).await.unwrap();
    // Each is four times what the proxy would hold unread.
    let mut qpack = Vec::new();
    for kind in [2, 3] {
        let mut stream = connection.open_uni().await.unwrap();
        soon(stream.write_all(&vec![kind; MIB])).await.unwrap();
        qpack.push(stream);
    }
    assert!(connection.close_reason().is_none());
    const GOAWAY: u64 = 7;
    soon(control.write_all(&start(GOAWAY, MIB))).await.unwrap();
    soon(connection.closed()).await;
    proxy.wait_for_failures("bad_request", 1).await;
}

/// The proxy's drop fails the test if it has panicked.
#[tokio::test]
async fn heads_and_datagrams_made_at_random_cause_no_panic() {
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(config(&backend)).await;
    let (mut rng, socket) = (
        SmallRng::seed_from_u64(1),
        std::net::UdpSocket::bind(ANY_PORT),
    );
    let (socket, mut client) = (socket.unwrap(), Quic::connect(proxy.web()).await);
    for _ in 0..150 {
        let text = Vec::from_iter((0..rng.random_range(0..12)).map(|_| rng.random::<u8>() | 0x11));
        // `GET https://h` and a path, or else any field, that is said to be in Huffman's code.
        let field = if rng.random() { 0x51 } else { rng.random() };
        let coded = [
            0,
            0,
            0xd1,
            0xd7,
            0x50,
            1,
            b'h',
            field,
            0x80 | text.len() as u8,
        ];
        let (_, mut reply) = send(&client, &frame(HEADERS, [&coded, &text[..]].concat())).await;
        if soon(reply.read_to_end(MIB)).await.is_err() {
            client = Quic::connect(proxy.web()).await;
        }
        let mut datagram = noise(rng.random_range(0..1400)).to_vec();
        datagram.splice(..0, [rng.random(), 0, 0, 0, 1, rng.random_range(0..24)]);
        socket.send_to(&datagram, proxy.web()).unwrap();
    }
    assert_eq!(client.get("/").await.text(), "a");
}
