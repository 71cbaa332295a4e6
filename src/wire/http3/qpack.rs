//! QPACK with no dynamic table (RFC 9204), so each field section stands alone.

use std::sync::LazyLock;

use super::huffman;

/// It says that a section needs no entry of the dynamic table.
pub const PREFIX: [u8; 2] = [0, 0];

/// Appendix A.
#[rustfmt::skip]
const STATIC: [(&str, &str); 99] = [
    (":authority", ""), (":path", "/"), ("age", "0"), ("content-disposition", ""),
    ("content-length", "0"), ("cookie", ""), ("date", ""), ("etag", ""), ("if-modified-since", ""),
    ("if-none-match", ""), ("last-modified", ""), ("link", ""), ("location", ""), ("referer", ""),
    ("set-cookie", ""), (":method", "CONNECT"), (":method", "DELETE"), (":method", "GET"),
    (":method", "HEAD"), (":method", "OPTIONS"), (":method", "POST"), (":method", "PUT"),
    (":scheme", "http"), (":scheme", "https"), (":status", "103"), (":status", "200"),
    (":status", "304"), (":status", "404"), (":status", "503"), ("accept", "*/*"),
    ("accept", "application/dns-message"), ("accept-encoding", "gzip, deflate, br"),
    ("accept-ranges", "bytes"), ("access-control-allow-headers", "cache-control"),
    ("access-control-allow-headers", "content-type"), ("access-control-allow-origin", "*"),
    ("cache-control", "max-age=0"), ("cache-control", "max-age=2592000"),
    ("cache-control", "max-age=604800"), ("cache-control", "no-cache"),
    ("cache-control", "no-store"), ("cache-control", "public, max-age=31536000"),
    ("content-encoding", "br"), ("content-encoding", "gzip"),
    ("content-type", "application/dns-message"), ("content-type", "application/javascript"),
    ("content-type", "application/json"), ("content-type", "application/x-www-form-urlencoded"),
    ("content-type", "image/gif"), ("content-type", "image/jpeg"), ("content-type", "image/png"),
    ("content-type", "text/css"), ("content-type", "text/html; charset=utf-8"),
    ("content-type", "text/plain"), ("content-type", "text/plain;charset=utf-8"),
    ("range", "bytes=0-"), ("strict-transport-security", "max-age=31536000"),
    ("strict-transport-security", "max-age=31536000; includesubdomains"),
    ("strict-transport-security", "max-age=31536000; includesubdomains; preload"),
    ("vary", "accept-encoding"), ("vary", "origin"), ("x-content-type-options", "nosniff"),
    ("x-xss-protection", "1; mode=block"), (":status", "100"), (":status", "204"),
    (":status", "206"), (":status", "302"), (":status", "400"), (":status", "403"),
    (":status", "421"), (":status", "425"), (":status", "500"), ("accept-language", ""),
    ("access-control-allow-credentials", "FALSE"), ("access-control-allow-credentials", "TRUE"),
    ("access-control-allow-headers", "*"), ("access-control-allow-methods", "get"),
    ("access-control-allow-methods", "get, post, options"),
    ("access-control-allow-methods", "options"),
    ("access-control-expose-headers", "content-length"),
    ("access-control-request-headers", "content-type"), ("access-control-request-method", "get"),
    ("access-control-request-method", "post"), ("alt-svc", "clear"), ("authorization", ""),
    ("content-security-policy", "script-src 'none'; object-src 'none'; base-uri 'none'"),
    ("early-data", "1"), ("expect-ct", ""), ("forwarded", ""), ("if-range", ""), ("origin", ""),
    ("purpose", "prefetch"), ("server", ""), ("timing-allow-origin", "*"),
    ("upgrade-insecure-requests", "1"), ("user-agent", ""), ("x-forwarded-for", ""),
    ("x-frame-options", "deny"), ("x-frame-options", "sameorigin"),
];

/// Indexes into [`STATIC`], by the length of the name.
static BY_LENGTH: LazyLock<[Vec<usize>; 33]> = LazyLock::new(|| {
    let having = |length| (0..STATIC.len()).filter(move |&index| STATIC[index].0.len() == length);
    std::array::from_fn(|length| having(length).collect())
});

/// The section is not valid QPACK, or it refers to the dynamic table.
#[derive(Debug, PartialEq)]
pub struct Invalid;

/// A name and a value.
pub type Field<'a> = (&'a [u8], &'a [u8]);

pub struct Decoder<'a> {
    rest: &'a [u8],
    name: Vec<u8>,
    value: Vec<u8>,
}

impl<'a> Decoder<'a> {
    pub fn new(section: &'a [u8]) -> Result<Decoder<'a>, Invalid> {
        // With no insertion required, the base may be anything but negative.
        let [0, rest @ ..] = section else {
            return Err(Invalid);
        };
        let mut rest = rest;
        match read_integer(&mut rest, 7)? {
            (..0x80, _) => Ok(Decoder {
                rest,
                name: Vec::new(),
                value: Vec::new(),
            }),
            _ => Err(Invalid),
        }
    }

    pub fn next_field(&mut self) -> Result<Option<Field<'_>>, Invalid> {
        let Decoder { rest, name, value } = self;
        let entry = |rest: &mut &[u8], bits| {
            let (name, value) = STATIC.get(read_integer(rest, bits)?.1).ok_or(Invalid)?;
            Ok((name.as_bytes(), value.as_bytes()))
        };
        let name = match rest.first() {
            None => return Ok(None),
            Some(0xc0..) => return entry(rest, 6).map(Some),
            Some(0x50..0x60 | 0x70..0x80) => entry(rest, 4)?.0,
            Some(0x20..0x40) => read_string(rest, 3, name)?,
            Some(_) => return Err(Invalid),
        };
        Ok(Some((name, read_string(rest, 7, value)?)))
    }
}

/// The first byte, and the integer that begins in its lowest `bits` (RFC 7541, 5.1).
fn read_integer(rest: &mut &[u8], bits: u8) -> Result<(u8, usize), Invalid> {
    let (first, most) = (*rest.split_off_first().ok_or(Invalid)?, (1 << bits) - 1);
    let mut integer = u64::from(first & most);
    if first & most < most {
        return Ok((first, integer as usize));
    }
    for shift in (0..63).step_by(7) {
        let byte = *rest.split_off_first().ok_or(Invalid)?;
        integer += u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok((first, integer.try_into().map_err(|_| Invalid)?));
        }
    }
    Err(Invalid)
}

/// The bit above those of the length says that it is in Huffman's code.
fn read_string<'a: 'b, 'b>(
    rest: &mut &'a [u8],
    bits: u8,
    room: &'b mut Vec<u8>,
) -> Result<&'b [u8], Invalid> {
    let (first, length) = read_integer(rest, bits)?;
    let string = rest.split_off(..length).ok_or(Invalid)?;
    if first & (1 << bits) == 0 {
        return Ok(string);
    }
    room.clear();
    huffman::decode(string, room).ok_or(Invalid)?;
    Ok(room)
}

/// Appends a field, whose name may be in any letter case.
pub fn write_field(out: &mut Vec<u8>, (name, value): Field) {
    let is_named = |&&index: &&usize| STATIC[index].0.as_bytes().eq_ignore_ascii_case(name);
    let same_length = BY_LENGTH.get(name.len()).map_or(&[][..], Vec::as_slice);
    let mut first_named = None;
    for &index in same_length.iter().filter(is_named) {
        if STATIC[index].1.as_bytes() == value {
            return write_integer(out, 0xc0, 6, index);
        }
        first_named.get_or_insert(index);
    }
    match first_named {
        Some(index) => write_integer(out, 0x50, 4, index),
        None => write_string(out, 0x20, 3, &name.to_ascii_lowercase()),
    }
    write_string(out, 0, 7, value);
}

fn write_integer(out: &mut Vec<u8>, flags: u8, bits: u8, integer: usize) {
    let most = (1 << bits) - 1;
    out.push(flags | integer.min(most) as u8);
    if let Some(mut rest) = integer.checked_sub(most) {
        while rest >= 0x80 {
            out.push(0x80 | rest as u8);
            rest >>= 7;
        }
        out.push(rest as u8);
    }
}

fn write_string(out: &mut Vec<u8>, flags: u8, bits: u8, text: &[u8]) {
    let coded = huffman::length(text);
    if coded < text.len() {
        write_integer(out, flags | 1 << bits, bits, coded);
        huffman::encode(text, out);
    } else {
        write_integer(out, flags, bits, text.len());
        out.extend_from_slice(text);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(section: &[u8]) -> Result<Vec<[Vec<u8>; 2]>, Invalid> {
        let (mut decoder, mut fields) = (Decoder::new(section)?, Vec::new());
        while let Some((name, value)) = decoder.next_field()? {
            fields.push([name.into(), value.into()]);
        }
        Ok(fields)
    }

    #[test]
    fn fields_come_back_with_their_names_in_lower_case() {
        let texts =
            [0, 6, 7, 126, 127, 128, 255, 20_000].map(|it| ["A", "~"].map(|c| c.repeat(it)));
        let texts = texts.as_flattened().iter().map(|it| (&**it, &**it));
        let known = STATIC.into_iter().chain([("X-Frame-Options", "DENY")]);
        for (name, value) in known.chain(texts) {
            let mut section = PREFIX.to_vec();
            write_field(&mut section, (name.as_bytes(), value.as_bytes()));
            let expected = [name.to_lowercase().into(), value.into()];
            assert_eq!(decoded(&section), Ok(vec![expected]));
            assert!(section.len() == 3 || decoded(&section[..section.len() - 1]).is_err());
        }
    }

    #[test]
    fn the_dynamic_table_and_numbers_out_of_range_are_invalid() {
        let endless = [&[0, 0][..], &[0xff; 12], &[0]].concat();
        for section in [
            &[][..],
            &[1, 0],
            &[0, 0x80],
            &[0, 0, 0x80],
            &[0, 0, 0x40, 0],
            &[0, 0, 0x10],
            &[0, 0, 0, 0],
            &[0, 0, 0xff, 99 - 63],
            &endless,
        ] {
            assert_eq!(decoded(section), Err(Invalid), "{section:?}");
        }
    }
}
