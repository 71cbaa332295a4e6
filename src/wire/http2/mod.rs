//! HTTP/2, on the `h2` crate.

mod backend;
mod client;
mod corked;
pub(super) mod head;
mod incoming;
mod liveness;
mod outgoing;
mod shared;

use std::io;

pub use backend::BackendStream;
pub use client::{ClientStream, MOST_CLIENT_STREAMS, Responder, ServerConnection, accept, refuse};
pub use corked::Corked;
pub use outgoing::Unsent;
pub use shared::{SharedConnection, Sharing, Window};

use crate::wire::TransportError;

/// What a client with prior knowledge says first (RFC 9113 section 3.4).
pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// What one stream may have unread in the proxy.
pub(super) const STREAM_WINDOW: u32 = 256 * 1024;
/// The same for a client's connection. Far above, so that a few stalled uploads don't block the rest.
pub(super) const CONNECTION_WINDOW: u32 = 64 * STREAM_WINDOW;

/// `h2` refuses a larger head without saying why, so its limit is set above the one that we enforce.
fn library_head_limit(max_head: usize) -> u32 {
    u32::try_from(max_head)
        .unwrap_or(u32::MAX)
        .saturating_mul(2)
}

impl From<h2::Error> for TransportError {
    fn from(error: h2::Error) -> TransportError {
        // A stream fails with the peer's GOAWAY only if it lies beyond the last one processed.
        let unprocessed = error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM);
        if error.is_remote() && unprocessed {
            TransportError::Refused
        } else if let Some(reason) = error
            .reason()
            .filter(|_| error.is_remote() && error.is_reset())
        {
            TransportError::Reset(reason)
        } else if error.is_library() {
            TransportError::Malformed("the peer broke the rules of HTTP/2")
        } else {
            let kind = error.get_io().map_or(io::ErrorKind::Other, io::Error::kind);
            TransportError::Io(io::Error::new(kind, error))
        }
    }
}
