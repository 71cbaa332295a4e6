//! The PROXY header against a plain reading of its specification.

#![no_main]

use std::net::{IpAddr, SocketAddr};

use evenkeel::config::ProxyProtocol;
use evenkeel::net::proxy_protocol::{Addresses, MAX_LENGTH, Parsed, encode, parse};

const V2_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

fn between(ips: [IpAddr; 2], ports: [u16; 2]) -> Option<Addresses> {
    Some(Addresses {
        source: SocketAddr::new(ips[0].to_canonical(), ports[0]),
        destination: SocketAddr::new(ips[1].to_canonical(), ports[1]),
    })
}

/// `None` until the line ends. A sign or zeros before a port, and anything that follows the word
/// `UNKNOWN`, are let through: they have one meaning.
fn model_v1(bytes: &[u8]) -> Option<Parsed> {
    let length = 1 + bytes.iter().take(107).position(|byte| *byte == b'\n')?;
    let read = || {
        let line = bytes[..length].strip_suffix(b"\r\n")?;
        if line.starts_with(b"PROXY UNKNOWN") && !line.contains(&b'\r') {
            return Some(None);
        }
        let words = Vec::from_iter(str::from_utf8(line).ok()?.split(' '));
        let ["PROXY", family, from, to, from_port, to_port] = words[..] else {
            return None;
        };
        let ip = |text: &str| match family {
            "TCP4" => text.parse().ok().map(IpAddr::V4),
            "TCP6" => text.parse().ok().map(IpAddr::V6),
            _ => None,
        };
        let ports = [from_port.parse().ok()?, to_port.parse().ok()?];
        Some(between([ip(from)?, ip(to)?], ports))
    };
    Some(read().map_or(Parsed::Invalid, |addresses| Parsed::Header {
        length,
        addresses,
    }))
}

/// `None` until as many bytes have come as the header announces.
fn model_v2(bytes: &[u8]) -> Option<Parsed> {
    fn ends<const N: usize>(block: &[u8]) -> Option<Option<Addresses>>
    where
        IpAddr: From<[u8; N]>,
    {
        let (from, rest) = block.split_first_chunk::<N>()?;
        let (to, rest) = rest.split_first_chunk::<N>()?;
        let &[a, b, c, d] = rest.first_chunk()?;
        let ports = [[a, b], [c, d]].map(u16::from_be_bytes);
        Some(between([*from, *to].map(IpAddr::from), ports))
    }
    let (&[command, family, high, low], rest) = bytes.split_first_chunk()?;
    let block = rest.get(..u16::from_be_bytes([high, low]).into())?;
    let read = match (command, family) {
        (0x20, _) | (0x21, 0) => Some(None),
        (0x21, 0x11 | 0x12) => ends::<4>(block),
        (0x21, 0x21 | 0x22) => ends::<16>(block),
        (0x21, 0x31 | 0x32) if block.len() >= 216 => Some(None),
        _ => None,
    };
    Some(read.map_or(Parsed::Invalid, |addresses| Parsed::Header {
        length: 16 + block.len(),
        addresses,
    }))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let parsed = parse(input);
    let model = match input.strip_prefix(V2_SIGNATURE) {
        Some(rest) => model_v2(rest),
        None if V2_SIGNATURE.starts_with(input) => None,
        None => model_v1(input),
    };
    match model {
        Some(model) => assert_eq!(parsed, model),
        None => assert!(!matches!(parsed, Parsed::Header { .. })),
    }
    assert!(parsed != Parsed::Incomplete || input.len() < MAX_LENGTH);

    // Where the bytes are cut decides nothing.
    for cut in 0..input.len().min(300) {
        let early = parse(&input[..cut]);
        assert!(early == Parsed::Incomplete || early == parsed, "cut {cut}");
    }

    // What was heard can be announced to a backend.
    if let Parsed::Header { addresses, .. } = parsed {
        for &version in ProxyProtocol::ALL {
            let header = encode(version, addresses);
            let length = header.len();
            assert_eq!(parse(&header), Parsed::Header { length, addresses });
        }
    }
});
