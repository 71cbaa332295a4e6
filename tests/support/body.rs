//! Bodies for the hyper clients and backends.

use std::io;

use bytes::Bytes;
use http::HeaderMap;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::sync::mpsc;

use super::soon;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub type Body = BoxBody<Bytes, io::Error>;

pub fn empty() -> Body {
    full("")
}

/// A body of known length.
pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
        .map_err(|never| match never {})
        .boxed()
}

/// A body of unknown length, made of `frames`.
pub fn framed(frames: impl IntoIterator<Item = Frame<Bytes>>) -> Body {
    let frames: Vec<_> = frames.into_iter().map(Ok).collect();
    StreamBody::new(futures_util::stream::iter(frames)).boxed()
}

/// A body of unknown length, in one piece.
pub fn chunked(bytes: impl Into<Bytes>) -> Body {
    framed([Frame::data(bytes.into())])
}

/// A body that is written while it is being sent. Dropping the [`Feed`] ends it.
pub fn streamed() -> (Feed, Body) {
    let (sender, mut receiver) = mpsc::channel(1);
    let frames = futures_util::stream::poll_fn(move |context| receiver.poll_recv(context));
    (Feed(sender), StreamBody::new(frames).boxed())
}

pub struct Feed(mpsc::Sender<io::Result<Frame<Bytes>>>);

impl Feed {
    pub async fn send(&self, bytes: impl Into<Bytes>) {
        assert!(soon(self.offer(bytes)).await, "the body was dropped");
    }

    /// Like `send`, but waits for ever, and says whether the body is still wanted.
    pub async fn offer(&self, bytes: impl Into<Bytes>) -> bool {
        self.0.send(Ok(Frame::data(bytes.into()))).await.is_ok()
    }

    /// Breaks the body off: hyper closes the connection or resets the stream.
    pub async fn abort(self) {
        let broken = Err(io::Error::other("aborted by the test"));
        // It may be broken already.
        let _ = soon(self.0.send(broken)).await;
    }

    /// Waits until the peer no longer wants the body.
    pub async fn cancelled(&self) {
        soon(self.0.closed()).await;
    }
}

/// The same `length` bytes each time, with no period that could hide a lost or repeated block.
pub fn noise(length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    SmallRng::seed_from_u64(length as u64).fill_bytes(&mut bytes);
    bytes.into()
}

/// Reads a body to its end, and gives it with its trailers.
pub async fn read_body(body: Incoming) -> hyper::Result<(Bytes, HeaderMap)> {
    let collected = soon(body.collect()).await?;
    let trailers = collected.trailers().cloned().unwrap_or_default();
    Ok((collected.to_bytes(), trailers))
}

/// Reads exactly `expected` from a body that need not have ended.
pub async fn expect_data(body: &mut Incoming, expected: impl AsRef<[u8]>) {
    let expected = expected.as_ref();
    let mut data = Vec::new();
    while data.len() < expected.len() {
        let frame = soon(body.frame()).await.expect("the body ended early");
        data.extend_from_slice(frame.unwrap().data_ref().unwrap());
    }
    assert_same(&data, expected);
}

/// `assert_eq!` for bytes, which stays readable when there are millions.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    if actual != expected {
        let at = actual.iter().zip(expected).take_while(|(a, b)| a == b);
        let at = at.count();
        let near = |bytes: &[u8]| {
            let shown = &bytes[at.saturating_sub(40)..bytes.len().min(at + 200)];
            format!("{} bytes, \"{}\"", bytes.len(), shown.escape_ascii())
        };
        let (actual, expected) = (near(actual), near(expected));
        panic!("bytes differ at {at}\n  actual: {actual}\nexpected: {expected}");
    }
}
