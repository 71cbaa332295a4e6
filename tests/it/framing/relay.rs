//! Bytes through the proxy's own connections and pump, from one socket pair to another.

use std::future::poll_fn;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use evenkeel::message::{Fields, Request};
use evenkeel::net::{Socket, Stream};
use evenkeel::telemetry::FrontendMetrics;
use evenkeel::wire::http1::Connection;
use evenkeel::wire::{ClientCodec, Piece, Pump, Source, TransportError};
use http::{Method, Version};
use tokio::runtime::{Builder, Runtime};

use super::{MARK, Message};

/// The least `max_header_size`, so that small inputs reach it.
const MAX_HEAD: usize = 1024;
/// Fits an empty socket, so that a write never waits.
const LARGEST_PIECE: usize = 16 * 1024;

/// The whole requests among a client's bytes, and all that the backend is sent.
pub fn requests(input: &[u8], pieces: &[usize]) -> (Vec<Message>, Vec<u8>) {
    Relay::run(input, pieces, async |relay| {
        let mut requests = Vec::new();
        while relay.from.is_reusable()
            && let Some(mut request) = relay.drive(|it, cx| it.from.poll_request(cx)).await
        {
            relay.to.send_request(&mut request, true);
            match relay
                .message(request.method.as_str(), &request.fields)
                .await
            {
                Some(message) => requests.push(message),
                None => break,
            }
        }
        requests
    })
}

/// The final response among a backend's bytes, if it is whole, and all that the client is sent.
pub fn response(input: &[u8], pieces: &[usize], to_head: bool) -> (Option<Message>, Vec<u8>) {
    Relay::run(input, pieces, async |relay| {
        let method = if to_head { Method::HEAD } else { Method::GET };
        let mut request = Request::new(method, b"/", Version::HTTP_11, Fields::new());
        relay.from.send_request(&mut request, true);
        loop {
            let mut response = relay.drive(|it, cx| it.from.poll_response(cx)).await?;
            if !response.status.is_informational() || response.status == 101 {
                relay.to.respond(&mut response, false);
                return relay
                    .message(response.status.as_str(), &response.fields)
                    .await;
            }
            relay.to.inform(&mut response);
        }
    })
}

struct Relay<'a> {
    sender: UnixStream,
    from: Connection,
    to: Connection,
    receiver: UnixStream,
    unsent: &'a [u8],
    pieces: std::iter::Cycle<std::slice::Iter<'a, usize>>,
    received: Vec<u8>,
}

impl Relay<'_> {
    fn run<T>(
        input: &[u8],
        pieces: &[usize],
        work: impl AsyncFnOnce(&mut Relay) -> T,
    ) -> (T, Vec<u8>) {
        thread_local! {
            static RUNTIME: Runtime = Builder::new_current_thread().enable_all().build().unwrap();
        }
        let relaying = async {
            let ((from, sender), (to, receiver)) = (connection(), connection());
            let mut relay = Relay {
                sender,
                from,
                to,
                receiver,
                unsent: input,
                pieces: pieces.iter().cycle(),
                received: Vec::new(),
            };
            let result = work(&mut relay).await;
            // What is still queued might have gone too.
            relay.received.extend(relay.to.stream.output.bytes());
            (result, relay.received)
        };
        // The runtime's own pauses would look like a wait for input.
        RUNTIME.with(|runtime| runtime.block_on(tokio::task::unconstrained(relaying)))
    }

    /// Polls to the end. The next piece arrives only once the connection waits for it.
    async fn drive<T>(
        &mut self,
        mut poll: impl FnMut(&mut Self, &mut Context) -> Poll<Result<T, TransportError>>,
    ) -> Option<T> {
        let driving = poll_fn(|cx| {
            let polled = poll(self, cx);
            // It ends in `WouldBlock`, and keeps what it read.
            self.receiver.read_to_end(&mut self.received).unwrap_err();
            if polled.is_pending() {
                let size = LARGEST_PIECE.min(*self.pieces.next().unwrap());
                match self
                    .unsent
                    .split_off(..size.min(self.unsent.len()))
                    .unwrap()
                {
                    [] => self.sender.shutdown(Shutdown::Write).unwrap(),
                    piece => self.sender.write_all(piece).unwrap(),
                }
            }
            polled
        });
        driving.await.ok()
    }

    /// Moves the body of the message whose head was just read.
    async fn message(&mut self, kind: &str, fields: &Fields) -> Option<Message> {
        let (mut pump, mut body) = (Pump::default(), Vec::new());
        self.drive(|it, cx| pump.poll(cx, &mut Recorded(&mut it.from, &mut body), &mut it.to))
            .await?;
        let marks = fields.named(MARK.as_bytes()).map(Bytes::copy_from_slice);
        Some(Message {
            kind: kind.into(),
            marks: marks.collect(),
            body: body.into(),
        })
    }
}

/// A connection, and its peer's end.
fn connection() -> (Connection, UnixStream) {
    let (near, far) = UnixStream::pair().unwrap();
    near.set_nonblocking(true).unwrap();
    far.set_nonblocking(true).unwrap();
    let meter = FrontendMetrics::new([], None).counters().meter();
    let socket = Socket::accepted(OwnedFd::from(near).into(), meter).unwrap();
    let mut connection = Connection::new(Stream::new(socket));
    connection.limit_head(MAX_HEAD);
    (connection, far)
}

/// A source that keeps a copy of the data that is taken from it.
struct Recorded<'a>(&'a mut Connection, &'a mut Vec<u8>);

impl Source for Recorded<'_> {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        let piece = ready!(self.0.poll_piece(cx))?;
        if let Piece::Data(data) = piece {
            self.1.extend(data);
        }
        Poll::Ready(Ok(piece))
    }

    fn consume(&mut self, count: usize) {
        self.0.consume(count);
    }
}
