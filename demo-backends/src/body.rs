//! Response bodies.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;

pub type Body = UnsyncBoxBody<Bytes, hyper::Error>;

pub const MAX_PIECE: usize = 64 * 1024;

/// The alphabet over and over, long enough to cut a piece that starts at any letter.
static LETTERS: [u8; MAX_PIECE + 26] = {
    let mut letters = [0; MAX_PIECE + 26];
    let mut at = 0;
    while at < letters.len() {
        letters[at] = b'a' + (at % 26) as u8;
        at += 1;
    }
    letters
};

pub fn whole(content: impl Into<Bytes>) -> Body {
    Full::new(content.into())
        .map_err(|never| match never {})
        .boxed_unsync()
}

/// `length` bytes of the repeated alphabet, `piece` at a time.
pub fn letters(length: u64, piece: usize) -> Body {
    streamed(stream::iter((0..length).step_by(piece)).map(move |offset| {
        let size = (length - offset).min(piece as u64) as usize;
        Bytes::from_static(&LETTERS[(offset % 26) as usize..][..size])
    }))
}

/// Server-sent events, the first at once.
pub fn events(name: String, count: u64, every: Duration) -> Body {
    streamed(stream::iter(0..count).then(move |n| {
        let event = Bytes::from(format!("data: {name} {n}\n\n"));
        async move {
            if n > 0 {
                tokio::time::sleep(every).await;
            }
            event
        }
    }))
}

fn streamed(pieces: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    StreamBody::new(pieces.map(|piece| Ok(Frame::data(piece)))).boxed_unsync()
}
