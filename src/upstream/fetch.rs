//! A request of the proxy's own, which needs no client connection.
//!
//! It goes through the codecs that carry traffic, so the two agree on every reply.

use std::future::poll_fn;
use std::task::{Poll, ready};

use bytes::Bytes;

use crate::config::{Address, BackendProtocol};
use crate::failure::{Failure, Reason};
use crate::message::{Fields, Request, Response};
use crate::net::Stream;
use crate::wire::http2::{SharedConnection, Sharing, Window};
use crate::wire::{BackendCodec, Piece, Pump, Source, TransportError, http1};

/// The default of `max_header_size`.
const MAX_HEAD: usize = 64 * 1024;

/// A response whose body is still to be read. Dropping it closes its connection.
pub struct Fetched {
    pub response: Response,
    /// Set once the body has ended, if it had any.
    pub trailers: Option<Fields>,
    codec: OwnCodec,
}

struct OwnCodec(BackendCodec);

impl Drop for OwnCodec {
    fn drop(&mut self) {
        // Or it would stay for as long as the backend did not read its `GOAWAY`.
        if let BackendCodec::Http2(stream) = &self.0 {
            stream.connection().abort();
        }
    }
}

/// Sends `request` and `body` on a new connection, and waits for the final response's head.
/// The caller sets the time limit.
pub async fn fetch(
    stream: Stream,
    protocol: BackendProtocol,
    mut request: Request,
    mut body: Bytes,
) -> Result<Fetched, TransportError> {
    let mut codec = OwnCodec(match protocol {
        BackendProtocol::Http1 => BackendCodec::Http1(Box::new(http1::Connection::new(stream))),
        BackendProtocol::Http2 => {
            let connection = SharedConnection::start(stream, Window::Small, MAX_HEAD).await?;
            BackendCodec::Http2(connection.stream(Sharing::Nobody))
        }
    });
    codec.0.send(&mut request, false, MAX_HEAD)?;
    let mut upload = Some(Pump::default());
    let response = poll_fn(|cx| {
        // A backend may answer and close before it has read the request, so its response decides.
        upload.take_if(|pump| pump.poll(cx, &mut body, &mut codec.0).is_ready());
        loop {
            let head = ready!(codec.0.poll_response(cx));
            if !head.as_ref().is_ok_and(Response::is_interim) {
                return Poll::Ready(head);
            }
        }
    });
    Ok(Fetched {
        response: response.await?,
        trailers: None,
        codec,
    })
}

/// Refuses a connection on which TLS has settled on another protocol than the pool's.
pub fn check_protocol(
    stream: &Stream,
    protocol: BackendProtocol,
    address: &Address,
) -> Result<(), Failure> {
    let agreed = stream
        .tls()
        .is_none_or(|tls| tls.alpn_protocol() == Some(b"h2"));
    if protocol == BackendProtocol::Http2 && !agreed {
        let cause = format!("{address}: the backend did not agree to HTTP/2");
        return Err(Failure::new(Reason::BackendTls, cause));
    }
    Ok(())
}

impl Fetched {
    /// Gives the body's next bytes to `take`. False at its end.
    pub async fn read(&mut self, mut take: impl FnMut(&[u8])) -> Result<bool, TransportError> {
        poll_fn(|cx| {
            let count = match ready!(self.codec.0.poll_piece(cx))? {
                Piece::Data(data) => {
                    take(data);
                    data.len()
                }
                Piece::End(trailers) => {
                    self.trailers = trailers;
                    return Poll::Ready(Ok(false));
                }
            };
            self.codec.0.consume(count);
            Poll::Ready(Ok(true))
        })
        .await
    }
}
