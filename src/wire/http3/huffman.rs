//! The Huffman code of HPACK and QPACK (RFC 7541, 5.2 and appendix B).

use std::sync::LazyLock;

/// The bytes that have codes of each length. The code is canonical: in this order, each follows
/// from the one before. Thirty ones are left over, and stand for no byte.
#[rustfmt::skip]
const BY_LENGTH: [(u8, &[u8]); 21] = [
    (5, b"012aceiost"),
    (6, b" %-./3456789=A_bdfghlmnpru"),
    (7, b":BCDEFGHIJKLMNOPQRSTUVWYjkqvwxyz"),
    (8, b"&*,;XZ"),
    (10, b"!\"()?"),
    (11, b"'+|"),
    (12, b"#>"),
    (13, b"\x00$@[]~"),
    (14, b"^}"),
    (15, b"<`{"),
    (19, b"\\\xc3\xd0"),
    (20, b"\x80\x82\x83\xa2\xb8\xc2\xe0\xe2"),
    (21, b"\x99\xa1\xa7\xac\xb0\xb1\xb3\xd1\xd8\xd9\xe3\xe5\xe6"),
    (22, b"\x81\x84\x85\x86\x88\x92\x9a\x9c\xa0\xa3\xa4\xa9\xaa\xad\xb2\xb5\xb9\xba\xbb\xbd\
           \xbe\xc4\xc6\xe4\xe8\xe9"),
    (23, b"\x01\x87\x89\x8a\x8b\x8c\x8d\x8f\x93\x95\x96\x97\x98\x9b\x9d\x9e\xa5\xa6\xa8\xae\
           \xaf\xb4\xb6\xb7\xbc\xbf\xc5\xe7\xef"),
    (24, b"\x09\x8e\x90\x91\x94\x9f\xab\xce\xd7\xe1\xec\xed"),
    (25, b"\xc7\xcf\xea\xeb"),
    (26, b"\xc0\xc1\xc8\xc9\xca\xcd\xd2\xd5\xda\xdb\xee\xf0\xf2\xf3\xff"),
    (27, b"\xcb\xcc\xd3\xd4\xd6\xdd\xde\xdf\xf1\xf4\xf5\xf6\xf7\xf8\xfa\xfb\xfc\xfd\xfe"),
    (28, b"\x02\x03\x04\x05\x06\x07\x08\x0b\x0c\x0e\x0f\x10\x11\x12\x13\x14\x15\x17\x18\x19\
           \x1a\x1b\x1c\x1d\x1e\x1f\x7f\xdc\xf9"),
    (30, b"\x0a\x0d\x16"),
];

/// A code of up to so many bits is found in one step.
const SHORT: u8 = 11;

#[derive(Clone, Copy, Default)]
struct Symbol {
    byte: u8,
    length: u8,
}

/// Each code stands in the highest bits of its number.
struct Tables {
    by_byte: [(u32, Symbol); 256],
    by_code: Vec<(u32, Symbol)>,
    /// By the first [`SHORT`] bits.
    short: Vec<Symbol>,
}

static TABLES: LazyLock<Tables> = LazyLock::new(|| {
    let mut tables = Tables {
        by_byte: [Default::default(); 256],
        by_code: Vec::new(),
        short: Vec::new(),
    };
    let mut code = 0;
    for (length, bytes) in BY_LENGTH {
        for &byte in bytes {
            let symbol = Symbol { byte, length };
            tables.by_byte[usize::from(byte)] = (code, symbol);
            tables.by_code.push((code, symbol));
            code += 1 << (32 - length);
            if length <= SHORT {
                tables.short.resize((code >> (32 - SHORT)) as usize, symbol);
            }
        }
    }
    // No input is long enough for this one.
    let length = u8::MAX;
    tables.by_code.push((code, Symbol { byte: 0, length }));
    tables
});

impl Tables {
    /// The symbol that `bits` begin with.
    fn first(&self, bits: u32) -> Symbol {
        let long = || self.by_code[self.by_code.partition_point(|it| it.0 <= bits) - 1].1;
        let short = self.short.get((bits >> (32 - SHORT)) as usize);
        short.copied().unwrap_or_else(long)
    }
}

/// Appends the text. `None` if the code is not valid.
pub fn decode(mut coded: &[u8], out: &mut Vec<u8>) -> Option<()> {
    // The highest `count` of `bits` are yet to be decoded, and the others are zeros.
    let (tables, mut bits, mut count) = (&*TABLES, 0u64, 0);
    out.reserve(coded.len() * 8 / 5);
    loop {
        let Symbol { byte, length } = tables.first((bits >> 32) as u32);
        if length <= count {
            out.push(byte);
            (bits, count) = (bits << length, count - length);
        } else if let Some((word, rest)) = coded.split_first_chunk().filter(|_| count <= 32) {
            bits |= u64::from(u32::from_be_bytes(*word)) << (32 - count);
            (coded, count) = (rest, count + 32);
        } else if let Some((&next, rest)) = coded.split_first().filter(|_| count <= 32) {
            bits |= u64::from(next) << (56 - count);
            (coded, count) = (rest, count + 8);
        } else {
            // Only ones that fill up the last byte may be left.
            return (count < 8 && bits.leading_ones() == u32::from(count)).then_some(());
        }
    }
}

/// How many bytes [`encode`] appends.
pub fn length(text: &[u8]) -> usize {
    let codes = &TABLES.by_byte;
    let bits = |&byte| usize::from(codes[usize::from(byte)].1.length);
    text.iter().map(bits).sum::<usize>().div_ceil(8)
}

pub fn encode(text: &[u8], out: &mut Vec<u8>) {
    let (codes, mut bits, mut count) = (&TABLES.by_byte, 0u64, 0);
    for &byte in text {
        let (code, symbol) = codes[usize::from(byte)];
        bits |= u64::from(code) << (32 - count);
        count += symbol.length;
        if count >= 32 {
            out.extend_from_slice(&bits.to_be_bytes()[..4]);
            (bits, count) = (bits << 32, count - 32);
        }
    }
    let padded = bits | u64::MAX >> count;
    out.extend_from_slice(&padded.to_be_bytes()[..count.div_ceil(8).into()]);
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn decoded(coded: &[u8]) -> Option<Vec<u8>> {
        let mut text = Vec::new();
        decode(coded, &mut text).map(|()| text)
    }

    fn encoded(text: &[u8]) -> Vec<u8> {
        let mut coded = Vec::new();
        encode(text, &mut coded);
        assert_eq!(coded.len(), length(text));
        coded
    }

    #[test]
    fn a_text_has_exactly_one_coding() {
        let mut rng = SmallRng::seed_from_u64(1);
        for _ in 0..2000 {
            let bytes = Vec::from_iter((0..rng.random_range(0..20)).map(|_| rng.random::<u8>()));
            assert_eq!(decoded(&encoded(&bytes)).unwrap(), bytes);
            assert!(decoded(&bytes).is_none_or(|text| encoded(&text) == bytes));
        }
    }

    #[test]
    fn padding_is_fewer_than_eight_ones() {
        assert_eq!(decoded(&[0b0001_1111]).unwrap(), b"a");
        assert_eq!(decoded(&[0b0001_1110]), None);
        (1..12).for_each(|bytes| assert_eq!(decoded(&vec![0xff; bytes]), None));
    }
}
