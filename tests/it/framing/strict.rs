//! The strictest reading of RFC 9112, for what the proxy sends.
//!
//! It panics at anything that two readers could frame differently. `None` is bytes that end early.

use bytes::Bytes;
use http::HeaderName;

use super::{MARK, Message};

type Fields<'a> = Vec<(HeaderName, &'a [u8])>;

/// The whole requests, and the same bytes with targets that no reader would refuse.
pub fn requests(bytes: &[u8]) -> (Vec<Message>, Vec<u8>) {
    let (mut rest, mut requests, mut plain) = (bytes, Vec::new(), bytes.to_vec());
    while let (start, Some(first)) = (bytes.len() - rest.len(), line(&mut rest)) {
        let words = Vec::from_iter(first.split(|byte| *byte == b' '));
        let [method, target @ [_, ..], b"HTTP/1.1"] = words[..] else {
            panic!("a request line of {}", first.escape_ascii());
        };
        assert!(!target.contains(&b'\t'));
        plain[start + method.len() + 1..][..target.len()].fill(b'/');
        match message(&mut rest, method, true) {
            Some(request) => requests.push(request),
            None => break,
        }
    }
    (requests, plain)
}

/// The final response, after which nothing may follow.
pub fn response(mut rest: &[u8], to_head: bool) -> Option<Message> {
    loop {
        let status = line(&mut rest)?.strip_prefix(b"HTTP/1.1 ").unwrap();
        let (status, [b' ', ..]) = status.split_at(3) else {
            panic!("a status of {}", status.escape_ascii());
        };
        let has_body = !to_head && !matches!(status, [b'1', ..] | b"204" | b"304");
        let response = message(&mut rest, status, has_body)?;
        if status[0] != b'1' || status == b"101" {
            assert_eq!(rest, b"");
            return Some(response);
        }
    }
}

fn message(rest: &mut &[u8], kind: &[u8], has_body: bool) -> Option<Message> {
    let fields = fields(rest)?;
    let values = |name: &str| {
        let named = fields.iter().filter(|(other, _)| other == name);
        Vec::from_iter(named.map(|(_, value)| *value))
    };
    let body = match (
        &values("content-length")[..],
        &values("transfer-encoding")[..],
    ) {
        ([], []) => Vec::new(),
        ([_], []) if !has_body => Vec::new(),
        ([length], []) => rest.split_off(..number(length, 10))?.to_vec(),
        ([], [b"chunked"]) if has_body => chunks(rest)?,
        other => panic!("a framing of {other:?}"),
    };
    Some(Message {
        kind: str::from_utf8(kind).unwrap().into(),
        marks: values(MARK)
            .into_iter()
            .map(Bytes::copy_from_slice)
            .collect(),
        body: body.into(),
    })
}

fn chunks(rest: &mut &[u8]) -> Option<Vec<u8>> {
    let mut body = Vec::new();
    while let size @ 1.. = number(line(rest)?, 16) {
        body.extend(rest.split_off(..size)?);
        assert_eq!(line(rest)?, b"");
    }
    for (name, _) in fields(rest)? {
        assert!(!["content-length", "transfer-encoding", "host"].contains(&name.as_str()));
    }
    Some(body)
}

fn fields<'a>(rest: &mut &'a [u8]) -> Option<Fields<'a>> {
    let mut fields = Vec::new();
    while let field @ [_, ..] = line(rest)? {
        let colon = field.iter().position(|byte| *byte == b':').unwrap();
        let name = HeaderName::from_bytes(&field[..colon]).unwrap();
        fields.push((name, field[colon + 1..].trim_ascii()));
    }
    Some(fields)
}

fn line<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let whole = rest.split_off(..=rest.iter().position(|byte| *byte == b'\n')?)?;
    let is_text = |byte: &u8| *byte == b'\t' || !byte.is_ascii_control();
    let line = whole
        .strip_suffix(b"\r\n")
        .filter(|line| line.iter().all(is_text));
    Some(line.unwrap_or_else(|| panic!("a line of {}", whole.escape_ascii())))
}

fn number(digits: &[u8], radix: u32) -> usize {
    assert!(digits.iter().all(u8::is_ascii_hexdigit));
    usize::from_str_radix(str::from_utf8(digits).unwrap(), radix).unwrap()
}
