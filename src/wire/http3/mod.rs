//! HTTP/3 toward clients.
//!
//! The `h3` crate keeps the control streams. It would buffer a frame of any size, so frames are cut
//! here, beneath it, and it gets only whole ones within a limit. It sees no request's stream.

mod client;
mod connection;
mod frames;
mod head;
mod huffman;
mod qpack;
mod transport;

use std::time::Duration;

pub use client::ClientStream;
pub use connection::ServerConnection;
use h3::error::Code;

use super::TransportError;
use super::http2::{CONNECTION_WINDOW, MOST_CLIENT_STREAMS, STREAM_WINDOW};
use crate::net::quic::{Gone, Limits};

pub const ALPN: &[u8] = b"h3";
/// The code of an orderly close.
pub const NO_ERROR: u64 = Code::H3_NO_ERROR.value();

const BROKEN: TransportError = TransportError::Malformed("the peer broke the rules of HTTP/3");

/// Those of HTTP/2.
pub fn limits(silence: Duration) -> Limits {
    Limits {
        streams: MOST_CLIENT_STREAMS,
        // The control stream, the two of QPACK, and one of a kind that is to be ignored.
        one_way_streams: 4,
        stream_window: STREAM_WINDOW,
        connection_window: CONNECTION_WINDOW,
        silence,
    }
}

impl From<Gone> for TransportError {
    fn from(_: Gone) -> TransportError {
        TransportError::Closed
    }
}
