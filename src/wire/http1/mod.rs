//! HTTP/1.0 and HTTP/1.1.

mod body;
mod connection;
mod half_close;
mod head;

pub use body::{Decoder, Framing, Step, write_chunk, write_last_chunk};
pub use connection::Connection;
pub use head::{Parsed, parse_request, parse_response, write_request, write_response};
