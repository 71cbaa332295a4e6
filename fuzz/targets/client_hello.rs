//! The server name in a ClientHello against a plain reading of RFC 8446 and RFC 6066.

#![no_main]

use evenkeel::net::client_hello::{Hello, MAX_LENGTH, peek};

/// Takes a field that `width` bytes of length lead.
fn field<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let digits = bytes.split_off(..width)?.iter();
    bytes.split_off(..digits.fold(0, |length, byte| length << 8 | usize::from(*byte)))
}

fn with_length(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes()[4 - width..], bytes].concat()
}

/// The first handshake message, once whole records hold all of it.
fn first_message(mut bytes: &[u8]) -> Option<Vec<u8>> {
    let mut joined = Vec::new();
    while let [0x16, _, _] = bytes.split_off(..3)? {
        joined.extend(field(&mut bytes, 2)?);
        if let Some(body) = joined.get(1..).and_then(|mut rest| field(&mut rest, 3)) {
            return Some(joined[..4 + body.len()].to_vec());
        }
    }
    None
}

fn in_records(message: &[u8], size: usize) -> Vec<u8> {
    let record = |piece| [&b"\x16\x03\x01"[..], &with_length(2, piece)].concat();
    message.chunks(size).flat_map(record).collect()
}

fn server_name(message: &[u8]) -> Option<String> {
    // After the type, length, version and random come the session, ciphers and compression.
    let mut rest = message.strip_prefix(&[1])?.get(3 + 2 + 32..)?;
    for width in [1, 2, 1] {
        field(&mut rest, width)?;
    }
    let mut extensions = field(&mut rest, 2)?;
    while extensions.split_off(..2)? != [0, 0] {
        field(&mut extensions, 2)?;
    }
    let names = field(&mut field(&mut extensions, 2)?, 2)?;
    let name = str::from_utf8(field(&mut names.strip_prefix(&[0])?, 2)?).ok()?;
    Some(name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase())
}

/// The least that a TLS 1.2 client says.
fn plain_hello(name: &str) -> Vec<u8> {
    let names = with_length(2, &[&[0], &*with_length(2, name.as_bytes())].concat());
    let signatures = b"\0\x0d\0\x04\0\x02\x04\x03";
    let extensions = [&[0, 0], &*with_length(2, &names), signatures].concat();
    let start = [&[3, 3][..], &[0; 32], b"\0\0\x02\xc0\x2b\x01\0"].concat();
    let body = [start, with_length(2, &extensions)].concat();
    [vec![1], with_length(3, &body)].concat()
}

fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..64).contains(&label.len())
            && label.starts_with(|c: char| c.is_ascii_lowercase())
            && !label.ends_with('-')
            && (label.bytes()).all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let hello = peek(input);
    let is_tls = matches!(input, [] | [0x16] | [0x16, 3, ..]);
    assert_eq!(hello != Hello::NotTls, is_tls);

    // Where the bytes are cut decides nothing.
    for cut in [input.len() / 2, input.len().saturating_sub(1)] {
        let early = peek(&input[..cut]);
        assert!(early == Hello::Incomplete || early == hello, "cut {cut}");
    }

    // No client is kept waiting for bytes that it will not send.
    let message = first_message(input);
    assert!(hello != Hello::Incomplete || (message.is_none() && input.len() < MAX_LENGTH));

    // A connection is routed by the name that the backend will read, in records of any size.
    let name = message.as_deref().and_then(server_name);
    if let Hello::Tls(found @ Some(_)) = &hello {
        assert_eq!(*found, name);
        let again = in_records(&message.unwrap(), 1 + input.len() % 300);
        assert!(again.len() > MAX_LENGTH || peek(&again) == hello);
    }
    if let Some(name) = name.filter(|name| is_host_name(name)) {
        let plain = in_records(&plain_hello(&name), 512);
        assert_eq!(peek(&plain), Hello::Tls(Some(name)));
    }
});
