//! Properties of an HTTP/1 connection, with hyper as the oracle.

mod oracle;

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use self::oracle::{Message, check_requests, check_response};

/// Fields that must not change where a message ends.
const HARMLESS: &[&str] = &[
    "Accept: */*",
    "X-Empty:",
    "X-Spaces: \t a  b \t",
    "X-Content-Length: 3",
    "X-Quote: Transfer-Encoding: chunked",
    "Connection: content-length, transfer-encoding, host",
    "Expect: 100-continue",
    "TE: trailers, gzip",
    "Upgrade: h2c",
];

/// What is most likely to make two parsers disagree.
const SPLINTERS: &[&str] = &[
    "",
    "\r",
    "\n",
    "\r\n",
    "\r\n ",
    " ",
    "\t",
    "\0",
    "\x0b",
    "\x0c",
    ":",
    ";",
    ",",
    "\"",
    "+",
    "-",
    "0",
    "f",
    "0x",
    "0\r\n\r\n",
    "ffffffffffffffff",
    "Content-Length: 3\r\n",
    "Content-Length: 0\r\n",
    "Transfer-Encoding: chunked\r\n",
    "Transfer-Encoding: identity\r\n",
    "Connection: close\r\n",
    "Connection: x-mark\r\n",
];

/// Body data, some of which looks like framing.
fn data() -> impl Strategy<Value = Vec<u8>> {
    let decoys = select(
        &[
            "0\r\n\r\n",
            "\r\n",
            "GET /inside HTTP/1.1\r\nHost: h\r\n\r\n",
        ][..],
    );
    prop_oneof![
        vec(any::<u8>(), 1..40),
        decoys.prop_map(Vec::from),
        Just(vec![b'x'; 300])
    ]
}

/// A valid message after its first line, and what it means.
fn rest() -> impl Strategy<Value = (Vec<u8>, Message)> {
    let extension = select(&["", "", ";a", " ;a=b", ";a=\"b;c\""][..]);
    let chunks = vec((data(), 0..4_usize, extension), 0..4);
    let trailers = select(&["", "X-Sum: 1\r\n", "A: 1\r\nContent-Length: 9\r\n"][..]);
    let parts = (
        vec(select(HARMLESS), 0..3),
        vec("[!-~]{0,8}", 0..3),
        chunks,
        proptest::option::of(trailers),
    );
    parts.prop_map(|(fields, marks, chunks, trailers)| {
        let marked = marks.iter().map(|mark| format!("X-Mark: {mark}\r\n"));
        let head: String = fields
            .iter()
            .map(|field| format!("{field}\r\n"))
            .chain(marked)
            .collect();
        let body: Vec<u8> = chunks.iter().flat_map(|(data, ..)| data.clone()).collect();
        let mut wire = head.into_bytes();
        if let Some(trailers) = trailers {
            wire.extend(b"transfer-encoding: Chunked\r\n\r\n");
            for (data, width, extension) in chunks {
                wire.extend(format!("{:0width$X}{extension}\r\n", data.len()).bytes());
                wire.extend(data);
                wire.extend(b"\r\n");
            }
            wire.extend(format!("0\r\n{trailers}\r\n").bytes());
        } else {
            wire.extend(format!("Content-Length: {:02}\r\n\r\n", body.len()).bytes());
            wire.extend(&body);
        }
        let marks = marks.into_iter().map(Bytes::from).collect();
        (
            wire,
            Message {
                kind: String::new(),
                marks,
                body: body.into(),
            },
        )
    })
}

fn requests() -> impl Strategy<Value = (Vec<u8>, Vec<Message>)> {
    let method = select(&["GET", "HEAD", "POST", "M-SEARCH"][..]);
    // hyper refuses the last two.
    let target = select(vec![
        &b"/"[..],
        b"/a%2Fb?c=d",
        b"http://other/e",
        b"/<a>",
        b"/?\xd6\xd0",
    ]);
    vec((method, target, rest()), 1..4).prop_map(|requests| {
        let (mut wire, mut meant) = (Vec::new(), Vec::new());
        for (method, target, (rest, message)) in requests {
            wire.extend([method.as_bytes(), b" ", target, b" HTTP/1.1\r\nHost: h\r\n"].concat());
            wire.extend(rest);
            meant.push(Message {
                kind: method.into(),
                ..message
            });
        }
        (wire, meant)
    })
}

fn response() -> impl Strategy<Value = (Vec<u8>, bool, Message)> {
    let interim = select(
        &[
            "",
            "HTTP/1.1 100 Continue\r\n\r\n",
            "HTTP/1.1 103\r\nContent-Length: 4\r\n\r\n",
        ][..],
    );
    let status = select(&["200", "200", "204", "304", "404", "599"][..]);
    (interim, status, prop::bool::weighted(0.2), rest()).prop_map(
        |(interim, status, to_head, (rest, mut message))| {
            if to_head || ["204", "304"].contains(&status) {
                message.body.clear();
            }
            message.kind = status.into();
            let start = format!("{interim}HTTP/1.1 {status} Some Phrase\r\n");
            ([start.as_bytes(), &rest].concat(), to_head, message)
        },
    )
}

/// A response whose faults leave it one meaning, that meaning, and whether it has no fault.
fn repairable() -> impl Strategy<Value = (Vec<u8>, Message, bool)> {
    let mark = select(&["X-Mark: a b", "X-Mark: a\r\n\t b", "X-Mark : a b"][..]);
    let length = select(
        &[
            "",
            "Content-Length: 3\r\n",
            "Transfer-Encoding: identity\r\n",
        ][..],
    );
    let ending = || select(&["\r\n", "\n"][..]);
    let chunks = vec((data(), ending(), ending()), 0..4);
    (mark, length, chunks, ending()).prop_map(|(mark, length, chunks, ending)| {
        let head =
            format!("HTTP/1.1 200 OK\r\n{mark}\r\n{length}Transfer-Encoding: chunked\r\n\r\n");
        let (mut wire, mut body) = (head.into_bytes(), Vec::new());
        let mut is_plain = (mark, length, ending) == ("X-Mark: a b", "", "\r\n");
        for (data, after_size, after_data) in chunks {
            wire.extend(format!("{:x}{after_size}", data.len()).bytes());
            wire.extend([&data, after_data.as_bytes()].concat());
            body.extend(data);
            is_plain &= [after_size, after_data] == ["\r\n"; 2];
        }
        wire.extend(format!("0{ending}{ending}").bytes());
        (
            wire,
            Message {
                kind: "200".into(),
                marks: vec!["a b".into()],
                body: body.into(),
            },
            is_plain,
        )
    })
}

fn pieces() -> impl Strategy<Value = Vec<usize>> {
    prop_oneof![
        Just(vec![1]),
        vec(1..60_usize, 1..8),
        vec(20..300_usize, 1..4)
    ]
}

/// Where to cut, how much, and what to put there.
fn damage() -> impl Strategy<Value = Vec<(Index, usize, &'static str)>> {
    vec((any::<Index>(), 0..3_usize, select(SPLINTERS)), 1..4)
}

fn damaged(mut wire: Vec<u8>, damage: Vec<(Index, usize, &str)>) -> Vec<u8> {
    for (place, length, splinter) in damage {
        // Framing is decided next to line ends and colons.
        let is_edge = |at: &usize| {
            wire[at.saturating_sub(1)..=*at]
                .iter()
                .any(|b| b"\r\n:".contains(b))
        };
        let edges: Vec<_> = (0..wire.len()).filter(is_edge).collect();
        let at = *place.get(&edges);
        wire.splice(at..wire.len().min(at + length), splinter.bytes());
    }
    wire
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn valid_requests_are_read_as_meant((wire, meant) in requests(), pieces in pieces()) {
        prop_assert_eq!(check_requests(&wire, &pieces), meant);
    }

    #[test]
    fn a_valid_response_is_read_as_meant((wire, to_head, meant) in response(), pieces in pieces()) {
        prop_assert_eq!(check_response(&wire, &pieces, to_head), Some(meant));
    }

    #[test]
    fn a_repaired_response_is_read_as_meant((wire, meant, _) in repairable(), pieces in pieces()) {
        prop_assert_eq!(check_response(&wire, &pieces, false), Some(meant));
    }

    #[test]
    fn a_request_is_never_repaired((response, _, is_plain) in repairable(), pieces in pieces()) {
        let rest = response.strip_prefix(b"HTTP/1.1 200 OK").unwrap();
        let request = [b"POST / HTTP/1.1\r\nHost: h", rest].concat();
        let is_whole = !check_requests(&request, &pieces).is_empty();
        prop_assert_eq!(is_whole, is_plain);
    }

    #[test]
    fn a_request_cut_short_is_never_whole((wire, meant) in requests(), cut: Index, pieces in pieces()) {
        let whole = check_requests(&wire[..cut.index(wire.len())], &pieces);
        prop_assert!(whole.len() < meant.len() && meant.starts_with(&whole));
    }

    #[test]
    fn damaged_requests_are_refused_or_read_as_hyper_does((wire, _) in requests(), damage in damage(), pieces in pieces()) {
        check_requests(&damaged(wire, damage), &pieces);
    }

    #[test]
    fn a_damaged_response_is_refused_or_read_as_hyper_does((wire, to_head, _) in response(), damage in damage(), pieces in pieces()) {
        check_response(&damaged(wire, damage), &pieces, to_head);
    }
}
