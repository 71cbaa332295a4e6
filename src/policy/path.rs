//! Path normalisation. Routes match the normalised path; backends get the client's own bytes.
//!
//! Backends disagree on what an odd path means, so a route's rules could be dodged by a path that
//! the proxy reads one way and the backend another. [`readings`] lists the other ways.

use std::borrow::Cow;

use percent_encoding::percent_decode;

/// One way to read a path. Every reading decodes percent-escapes, once.
#[derive(Clone, Copy)]
struct Reading {
    /// `%2F` separates segments.
    decode_slashes: bool,
    merge_slashes: bool,
    resolve_dots: bool,
    /// `\` separates segments (Windows, WHATWG URLs), and `;` ends a segment's name (Java servlets).
    lenient: bool,
}

const NORMAL: Reading = Reading {
    decode_slashes: true,
    merge_slashes: true,
    resolve_dots: true,
    lenient: false,
};

/// Decodes percent-escapes, merges slashes, and resolves `.` and `..`, which stops at the root.
/// A final slash is kept. A target that is no path, such as `*`, is left alone.
pub fn normalise(path: &[u8]) -> Cow<'_, [u8]> {
    if is_plain(path) {
        return path.into();
    }
    NORMAL.of(path).into()
}

/// As [`normalise`], for a backend that takes `\` for a slash and drops `;parameters`.
pub(super) fn normalise_leniently(path: &[u8]) -> Vec<u8> {
    Reading {
        lenient: true,
        ..NORMAL
    }
    .of(path)
}

/// Whether every reading of the path is the path itself.
pub(super) fn is_plain(path: &[u8]) -> bool {
    let (Some(b'/'), Some(rest)) = (path.first(), path.get(1..)) else {
        return true;
    };
    // With no early exit, this compiles to vector instructions.
    !path.iter().zip(rest).fold(false, |odd, (&before, &byte)| {
        let starts_oddly = (before == b'/') & ((byte == b'/') | (byte == b'.'));
        odd | starts_oddly | (byte == b'%') | (byte == b'\\') | (byte == b'#') | (byte == b';')
    })
}

/// What a backend might make of the path, if not `normalised`. Each is listed once.
pub(super) fn readings<'p>(path: &'p [u8], normalised: &[u8]) -> Vec<Cow<'p, [u8]>> {
    let mut found = vec![Cow::from(path)];
    let decoded = Cow::from(percent_decode(path));
    let has = |text: &[u8], part: &[u8]| memchr::memmem::find(text, part).is_some();
    let (dots, backslashes) = (has(&decoded, b"/."), decoded.contains(&b'\\'));
    let parameters = decoded.contains(&b';');
    // Only the choices that can matter for this path are varied.
    let either = |matters: bool| [true, false].into_iter().take(1 + usize::from(matters));
    for decode_slashes in either(has(path, b"%2F") || has(path, b"%2f")) {
        for merge_slashes in either(backslashes || parameters || has(&decoded, b"//")) {
            for resolve_dots in either(backslashes || dots) {
                for strict in either(backslashes || parameters) {
                    let reading = Reading {
                        decode_slashes,
                        merge_slashes,
                        resolve_dots,
                        lenient: !strict,
                    };
                    found.push(reading.of(path).into());
                }
            }
        }
    }
    found.retain(|reading| **reading != *normalised);
    found.sort();
    found.dedup();
    found
}

impl Reading {
    /// `path` starts with a slash.
    fn of(self, path: &[u8]) -> Vec<u8> {
        let decoded = self.decode(path);
        let separates = |&byte: &u8| byte == b'/' || (self.lenient && byte == b'\\');
        let mut out = Vec::with_capacity(decoded.len());
        let mut ends_in_slash = false;
        for segment in decoded.split(separates).skip(1) {
            let mut parts = segment.split(|&byte| self.lenient && byte == b';');
            ends_in_slash = true;
            match parts.next().unwrap_or_default() {
                b"" if self.merge_slashes => {}
                b"." if self.resolve_dots => {}
                b".." if self.resolve_dots => {
                    out.truncate(memchr::memrchr(b'/', &out).unwrap_or(0));
                }
                name => {
                    out.push(b'/');
                    out.extend_from_slice(name);
                    ends_in_slash = false;
                }
            }
        }
        if ends_in_slash {
            out.push(b'/');
        }
        out
    }

    fn decode(self, path: &[u8]) -> Cow<'_, [u8]> {
        if self.decode_slashes {
            return percent_decode(path).into();
        }
        let mut out = Vec::with_capacity(path.len());
        for segment in path.split(|&byte| byte == b'/').skip(1) {
            out.push(b'/');
            for byte in percent_decode(segment) {
                match byte {
                    b'/' => out.extend_from_slice(b"%2F"),
                    _ => out.push(byte),
                }
            }
        }
        out.into()
    }
}
