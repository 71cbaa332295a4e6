//! Where an HTTP/1 body ends (RFC 9112 sections 6 and 7), free of I/O.
//!
//! Chunked coding is read strictly and written anew, so the next hop can't see different bounds.

use super::head::{head_end, parse_trailers, write_fields};
use crate::message::Fields;
use crate::net::Buffer;
use crate::wire::{TransportError, rules};

/// The longest chunk-size line, extensions included.
const LONGEST_CHUNK_LINE: usize = 4096;
/// Moving a larger chunk would cost more than relaying it by itself.
const LARGEST_JOINED_CHUNK: u64 = 2048;

/// How the end of a body is marked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// This many bytes of a sized body are left.
    Length(u64),
    UntilClose,
    ChunkSize,
    ChunkData(u64),
    ChunkEnd,
    /// This much of the trailer section is known not to hold its end.
    Trailers(usize),
}

/// What the front of the input is.
#[derive(Debug)]
pub enum Step {
    /// Nothing yet.
    NeedMore,
    /// This much framing, to drop.
    Skip(usize),
    /// This much data. Report what is taken of it to [`Decoder::consume`].
    Data(usize),
    /// The end of the body: this much framing to drop, and any trailers.
    End(usize, Option<Fields>),
}

#[derive(Debug)]
pub struct Decoder(State);

impl Decoder {
    pub fn new(framing: Framing) -> Decoder {
        Decoder(match framing {
            Framing::Length(length) => State::Length(length),
            Framing::Chunked => State::ChunkSize,
            Framing::UntilClose => State::UntilClose,
        })
    }

    pub fn is_done(&self) -> bool {
        self.0 == State::Length(0)
    }

    pub fn ends_at_close(&self) -> bool {
        self.0 == State::UntilClose
    }

    /// How many of the next bytes are data.
    pub fn data_ahead(&self) -> u64 {
        match self.0 {
            State::Length(left) | State::ChunkData(left) => left,
            State::UntilClose => u64::MAX,
            _ => 0,
        }
    }

    pub fn consume(&mut self, count: usize) {
        self.0 = match self.0 {
            State::Length(left) => State::Length(left - count as u64),
            State::ChunkData(left) if left == count as u64 => State::ChunkEnd,
            State::ChunkData(left) => State::ChunkData(left - count as u64),
            other => other,
        }
    }

    pub fn decode(&mut self, input: &[u8], max_trailers: usize) -> Result<Step, TransportError> {
        let (step, next) = match self.0 {
            State::Length(0) => return Ok(Step::End(0, None)),
            _ if input.is_empty() => return Ok(Step::NeedMore),
            State::Length(_) | State::ChunkData(_) | State::UntilClose => {
                return Ok(Step::Data(
                    self.data_ahead().min(input.len() as u64) as usize
                ));
            }
            State::ChunkSize => match chunk_size(input, b"\r")? {
                Some(line) => line,
                None => return Ok(Step::NeedMore),
            },
            State::ChunkEnd => match input {
                [b'\r', b'\n', ..] => (Step::Skip(2), State::ChunkSize),
                [b'\r'] => return Ok(Step::NeedMore),
                _ => return Err(TransportError::Malformed("a chunk is longer than its size")),
            },
            State::Trailers(_) if input.starts_with(b"\r\n") => {
                (Step::End(2, None), State::Length(0))
            }
            State::Trailers(_) if input[0] == b'\n' => {
                return Err(TransportError::Malformed(
                    "a chunked body ends in a bare line feed",
                ));
            }
            State::Trailers(searched) => match head_end(input, searched) {
                Some(end) if end <= max_trailers => (
                    Step::End(end, Some(parse_trailers(&input[..end])?)),
                    State::Length(0),
                ),
                None if input.len() < max_trailers => {
                    (Step::NeedMore, State::Trailers(input.len()))
                }
                _ => {
                    return Err(TransportError::HeadTooLarge(
                        "the trailers are larger than max_header_size",
                    ));
                }
            },
        };
        self.0 = next;
        Ok(step)
    }

    /// Makes one chunk of the small ones that have arrived whole at the front of `input`.
    #[inline]
    pub fn join_chunks(&mut self, input: &mut Buffer) {
        if self.0 != State::ChunkSize {
            return;
        }
        let (bytes, mut read, mut joined) = (input.bytes_mut(), 0, 0);
        while let Ok(Some((Step::Skip(line), State::ChunkData(size @ ..=LARGEST_JOINED_CHUNK)))) =
            chunk_size(&bytes[read..], b"\r")
            && let data = (read + line..read + line + size as usize)
            && bytes.get(data.end..data.end + 2) == Some(b"\r\n")
        {
            read = data.end + 2;
            bytes.copy_within(data, joined);
            joined += size as usize;
        }
        if joined > 0 {
            // It ends where the last of them did.
            let framing = read - 2 - joined;
            bytes.copy_within(..joined, framing);
            input.consume(framing);
            self.0 = State::ChunkData(joined as u64);
        }
    }

    /// For input that [`Decoder::decode`] has refused: takes a line feed with no carriage return
    /// for a line's end, as nginx does in a response.
    pub fn decode_bare_feed(&mut self, input: &[u8]) -> Option<Step> {
        let (step, next) = match (self.0, input) {
            (State::ChunkSize, _) => chunk_size(input, b"").ok()??,
            (State::ChunkEnd, [b'\n', ..]) => (Step::Skip(1), State::ChunkSize),
            (State::Trailers(_), [b'\n', ..]) => (Step::End(1, None), State::Length(0)),
            _ => return None,
        };
        self.0 = next;
        Some(step)
    }
}

/// Reads the chunk-size line at the front of `input`, whose line feed must follow `ending`.
fn chunk_size(input: &[u8], ending: &[u8]) -> Result<Option<(Step, State)>, TransportError> {
    const BAD: TransportError = TransportError::Malformed("a chunk size is not valid");
    let input = &input[..input.len().min(LONGEST_CHUNK_LINE)];
    let Some(feed) = input.iter().position(|&byte| byte == b'\n') else {
        return if input.len() < LONGEST_CHUNK_LINE {
            Ok(None)
        } else {
            Err(BAD)
        };
    };
    let line = input[..feed].strip_suffix(ending).ok_or(BAD)?;
    let digits = line
        .iter()
        .take_while(|byte| byte.is_ascii_hexdigit())
        .count();
    let (digits, extension) = line.split_at(digits);
    let is_text = |byte: &u8| *byte == b'\t' || !byte.is_ascii_control();
    if !extension.iter().all(is_text) || !matches!(extension.trim_ascii_start(), [] | [b';', ..]) {
        return Err(BAD);
    }
    let next = match rules::number(digits, 16).ok_or(BAD)? {
        0 => State::Trailers(0),
        size => State::ChunkData(size),
    };
    Ok(Some((Step::Skip(feed + 1), next)))
}

pub fn write_chunk(out: &mut Buffer, data: &[u8]) {
    // An empty chunk would end the body.
    if data.is_empty() {
        return;
    }
    let digits = data.len().ilog2() as usize / 4 + 1;
    let whole = digits + data.len() + 4;
    let (size, rest) = out.room(whole)[..whole].split_at_mut(digits);
    for (place, digit) in size.iter_mut().rev().enumerate() {
        *digit = b"0123456789abcdef"[data.len() >> (4 * place) & 0xf];
    }
    rest[..2].copy_from_slice(b"\r\n");
    rest[2..][..data.len()].copy_from_slice(data);
    rest[2 + data.len()..].copy_from_slice(b"\r\n");
    out.commit(whole);
}

pub fn write_last_chunk(out: &mut Buffer, trailers: Option<&Fields>) {
    out.extend(b"0\r\n");
    if let Some(trailers) = trailers {
        write_fields(out, trailers);
    }
    out.extend(b"\r\n");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_chunks_are_joined_and_what_follows_them_is_left_to_the_decoder() {
        for rest in ["", "0\r\n\r\n", "5\r\nhal", "1\r\nlong\r\n", "1\nx\r\n"] {
            let (mut input, mut decoder) = (Buffer::default(), Decoder::new(Framing::Chunked));
            input.extend(format!("3\r\none\r\n04;a=b\r\n two\r\n{rest}").as_bytes());
            decoder.join_chunks(&mut input);
            assert_eq!(input.bytes(), format!("one two\r\n{rest}").as_bytes());
            assert_eq!(decoder.data_ahead(), 7);
        }
    }
}
