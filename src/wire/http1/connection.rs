//! An HTTP/1 connection, toward a client or a backend.

use std::task::{Context, Poll, ready};

use http::{Method, Version};

use super::body::{Decoder, Framing, Step, write_chunk, write_last_chunk};
use super::half_close::HalfClose;
use super::head::{self, Parsed};
use crate::message::{Body, Fields, Request, Response};
use crate::net::{Socket, Stream};
use crate::wire::{ClientCodec, Piece, Sink, Source, TransportError, rules};

pub struct Connection {
    pub stream: Stream,
    incoming: Decoder,
    /// The body being sent is in chunks.
    chunked: bool,
    /// The message being sent has not been queued to its end.
    sending: bool,
    keep_alive: bool,
    /// The client asked for the response being sent to be the last.
    closes_after: bool,
    /// The version of the client's request.
    version: Version,
    /// What it reads are responses, which are repaired where a request would be refused.
    is_backend: bool,
    /// No request has been read yet.
    fresh: bool,
    /// The request sent to the backend was a `HEAD`.
    asked_head: bool,
    /// This much of the input is known not to hold the end of a head.
    searched: u32,
    max_head: u32,
    /// Set once the client has made its last request.
    half_close: Option<Box<HalfClose>>,
}

impl Connection {
    pub fn new(stream: Stream) -> Connection {
        Connection {
            stream,
            incoming: Decoder::new(Framing::Length(0)),
            chunked: false,
            sending: false,
            keep_alive: true,
            closes_after: false,
            version: Version::HTTP_11,
            is_backend: false,
            fresh: true,
            asked_head: false,
            searched: 0,
            max_head: 0,
            half_close: None,
        }
    }

    /// Sets the largest head, and the largest trailer section, that will be read.
    pub fn limit_head(&mut self, bytes: usize) {
        self.max_head = u32::try_from(bytes).unwrap_or(u32::MAX);
    }

    /// Whether the client's first request has yet to be read.
    pub fn is_fresh(&self) -> bool {
        self.fresh
    }

    /// Whether the last exchange ended whole in both directions, and another may follow.
    pub fn is_reusable(&self) -> bool {
        self.keep_alive && self.incoming.is_done() && !self.sending && self.stream.backlog() == 0
    }

    /// Whether all of the incoming body has been taken.
    pub fn is_spent(&self) -> bool {
        self.incoming.is_done()
    }

    /// Whether only the connection's close ends the incoming body.
    pub fn ends_at_close(&self) -> bool {
        self.incoming.ends_at_close()
    }

    /// Whether the client may still be sending. A close would then reset the connection, and could
    /// destroy a response that it has yet to read (RFC 9112 section 9.6).
    pub fn should_linger(&self) -> bool {
        let all_said = self.closes_after && self.stream.input.is_empty();
        !all_said && !self.stream.is_unfinished()
    }

    pub fn poll_request(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request, TransportError>> {
        let request = ready!(self.poll_head(cx, head::parse_request))?;
        (self.version, self.fresh) = (request.version, false);
        self.stream.limit_reads(usize::MAX);
        if !self.keep_alive {
            self.half_close = Some(Box::new(HalfClose::new()));
        }
        Poll::Ready(Ok(request))
    }

    /// Queues a request's head.
    pub fn send_request(&mut self, request: &mut Request, keep_alive: bool) {
        self.stream.forget_writes();
        self.is_backend = true;
        self.asked_head = request.method == Method::HEAD;
        self.keep_alive = keep_alive;
        let framing = head::write_request(&mut self.stream.output, request, keep_alive);
        self.chunked = framing == Framing::Chunked;
        self.sending = true;
    }

    /// The next head, interim or final.
    pub fn poll_response(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response, TransportError>> {
        let to_head = self.asked_head;
        self.poll_head(cx, |input| head::parse_response(input, to_head))
    }

    /// Drops the line endings that some peers send between messages (RFC 9112 section 2.2).
    #[inline]
    pub fn skip_empty_lines(&mut self) {
        let is_ending = |byte: &&u8| matches!(byte, b'\r' | b'\n');
        let count = self
            .stream
            .input
            .bytes()
            .iter()
            .take_while(is_ending)
            .count();
        if count > 0 {
            self.stream.input.consume(count);
        }
    }

    fn poll_head<Head>(
        &mut self,
        cx: &mut Context<'_>,
        parse: impl Fn(&[u8]) -> Result<Option<Parsed<Head>>, TransportError>,
    ) -> Poll<Result<Head, TransportError>> {
        loop {
            self.skip_empty_lines();
            let input = self.stream.input.bytes();
            let input = &input[..input.len().min(self.max_head as usize)];
            let searched = (self.searched as usize).min(input.len());
            // A head that trickles in is parsed again only once it may be whole.
            if input.len() > searched
                && (searched == 0 || head::head_end(input, searched).is_some())
                && let Some(parsed) = parse(input)?
            {
                self.stream.input.consume(parsed.len);
                self.searched = 0;
                self.incoming = Decoder::new(parsed.framing);
                self.keep_alive &= parsed.keep_alive;
                return Poll::Ready(Ok(parsed.head));
            }
            if input.len() == self.max_head as usize {
                return Poll::Ready(Err(rules::HEAD_TOO_LARGE));
            }
            rules::check_room(input.len())?;
            self.searched = input.len() as u32;
            if ready!(self.stream.poll_fill(cx))? == 0 {
                return Poll::Ready(Err(TransportError::Closed));
            }
        }
    }
}

impl Source for Connection {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        loop {
            self.incoming.join_chunks(&mut self.stream.input);
            let input = self.stream.input.bytes();
            let step = match self.incoming.decode(input, self.max_head as usize) {
                Err(error) if self.is_backend => {
                    self.keep_alive = false;
                    self.incoming.decode_bare_feed(input).ok_or(error)?
                }
                step => step?,
            };
            match step {
                Step::Data(count) => {
                    return Poll::Ready(Ok(Piece::Data(&self.stream.input.bytes()[..count])));
                }
                Step::Skip(count) => self.stream.input.consume(count),
                Step::End(count, trailers) => {
                    self.stream.input.consume(count);
                    return Poll::Ready(Ok(Piece::End(trailers)));
                }
                Step::NeedMore => match ready!(self.stream.poll_fill(cx))? {
                    0 if self.incoming.ends_at_close() => return Poll::Ready(Ok(Piece::End(None))),
                    0 => return Poll::Ready(Err(TransportError::Closed)),
                    _ => {}
                },
            }
        }
    }

    fn consume(&mut self, count: usize) {
        self.incoming.consume(count);
        self.stream.input.consume(count);
    }

    fn limit_reads(&mut self, bytes: usize) {
        self.stream.limit_reads(bytes);
    }

    fn raw(&mut self) -> Option<(&mut Socket, u64)> {
        let (socket, _) = Source::raw(&mut self.stream)?;
        Some((socket, self.incoming.data_ahead()))
    }
}

impl Sink for Connection {
    fn write(&mut self, data: &[u8]) {
        match self.chunked {
            true => write_chunk(&mut self.stream.output, data),
            false => self.stream.queue(data),
        }
    }

    fn finish(&mut self, trailers: Option<&Fields>) {
        self.sending = false;
        if self.chunked {
            write_last_chunk(&mut self.stream.output, trailers);
        }
        if self.closes_after {
            self.stream.end();
        }
    }

    fn backlog(&self) -> usize {
        self.stream.backlog()
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        ready!(self.stream.poll_flush(cx))?;
        if !self.sending {
            self.stream.set_unfinished(false);
        }
        Poll::Ready(Ok(()))
    }

    fn raw(&mut self) -> Option<&mut Stream> {
        Sink::raw(&mut self.stream).filter(|_| !self.chunked)
    }
}

impl ClientCodec for Connection {
    fn inform(&mut self, response: &mut Response) {
        if self.version == Version::HTTP_11 {
            head::write_response(&mut self.stream.output, response, self.version, true);
        }
    }

    fn respond(&mut self, response: &mut Response, last: bool) {
        let ends_at_close = response.body == Body::Streamed && self.version == Version::HTTP_10;
        let switches = response.status.is_informational();
        self.closes_after = !self.keep_alive && self.incoming.is_done() && !switches;
        self.stream.set_unfinished(ends_at_close);
        self.keep_alive &= !last && !ends_at_close;
        let keep_alive = self.keep_alive || switches;
        if !keep_alive {
            self.stream.stop_batching();
        }
        let framing =
            head::write_response(&mut self.stream.output, response, self.version, keep_alive);
        self.chunked = framing == Framing::Chunked;
        self.sending = true;
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<TransportError> {
        // Its close would be behind the rest of the body, and what is read ahead can't be spliced.
        if self.stream.is_held_up() && !self.incoming.is_done() {
            return Poll::Pending;
        }
        if let (Ok(()), Some(half_close)) = (
            ready!(self.stream.poll_read_ahead(cx)),
            &mut self.half_close,
        ) {
            ready!(half_close.poll_gone(cx, &self.stream, self.sending));
        }
        Poll::Ready(TransportError::Closed)
    }

    fn abort(&mut self) {
        self.keep_alive = false;
    }

    fn tunnel(&mut self) -> Option<&mut Stream> {
        self.keep_alive = false;
        Some(&mut self.stream)
    }
}
