//! One request's stream.

use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use h3::error::Code;
use http::request::Parts;
use http::{HeaderName, HeaderValue, StatusCode, Version, header};

use super::frames::{self, DATA, Frame, Frames, HEADERS};
use super::{ServerConnection, head};
use crate::message::{Body, Fields, Request, Response};
use crate::net::Stream;
use crate::net::quic::Sender;
use crate::wire::http2::head::{read_request, read_trailers};
use crate::wire::{ClientCodec, Piece, Sink, Source, StreamCodec, TransportError, rules};

pub struct ClientStream {
    connection: Rc<ServerConnection>,
    sender: Sender,
    frames: Frames,
    /// Still coded. They are given at the stream's end.
    trailers: Option<Bytes>,
    /// No body is to be read: the stream has ended, or has given no head.
    ended: bool,
    /// What is left of a stated length.
    owed: Option<u64>,
    max_head: usize,
    /// Why a head could not be sent, for the next flush to report.
    unsent: Option<TransportError>,
    pub siblings: usize,
}

impl ClientStream {
    pub(super) fn new(connection: Rc<ServerConnection>, sender: Sender, frames: Frames) -> Self {
        ClientStream {
            max_head: connection.head_limit,
            connection,
            sender,
            frames,
            trailers: None,
            ended: true,
            owed: None,
            unsent: None,
            siblings: 0,
        }
    }

    pub fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<Parts, TransportError>> {
        let head = match ready!(self.poll_frame(cx))? {
            Frame::Whole(HEADERS, head) => head,
            Frame::End => {
                self.sender.reset(Code::H3_REQUEST_INCOMPLETE.value());
                return Poll::Ready(Err(TransportError::Closed));
            }
            _ => return Poll::Ready(Err(self.frames.unexpected())),
        };
        let head = self.connection.section(&head).request()?;
        self.ended = false;
        Poll::Ready(Ok(head))
    }

    /// It has no body if [`ClientStream::poll_data`] has found the end.
    pub fn request(&mut self, head: &Parts, max_head: usize) -> Result<Request, TransportError> {
        if head.headers.iter().any(is_for_one_connection) {
            let cause = "a field that is only for HTTP/1 connections came over HTTP/3";
            return Err(TransportError::Malformed(cause));
        }
        let mut request = read_request(head, !self.is_still_sending(), max_head)?;
        request.version = Version::HTTP_3;
        if let Body::Sized(length) = request.body {
            self.owed = Some(length);
        }
        self.max_head = max_head;
        Ok(request)
    }

    /// Ready once there is data, or there will be no more.
    pub fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        while !self.ended {
            match (ready!(self.poll_frame(cx))?, &self.trailers) {
                (Frame::End, _) => self.ended = true,
                (Frame::Data, None) => break,
                (Frame::Whole(HEADERS, trailers), None) => self.trailers = Some(trailers),
                _ => return Poll::Ready(Err(self.frames.unexpected())),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, TransportError>> {
        match self.frames.poll_next(cx, self.connection.head_limit) {
            Poll::Pending => self.sender.poll_gone(cx).map(|gone| Err(gone.into())),
            ready => ready,
        }
    }

    /// False if no byte has come. A stream also opens when one with a higher number does.
    pub fn has_begun(&self) -> bool {
        self.frames.has_begun
    }

    /// Tells the client that nothing was done, so that it may send the request again.
    pub fn reject(&mut self) {
        let code = Code::H3_REQUEST_REJECTED.value();
        self.frames.receiver.stop(code);
        self.sender.reset(code);
    }

    /// Answers with a head alone, if that needs no wait.
    pub fn refuse(mut self, response: &Response) {
        self.send_head(response);
        self.finish(None);
        let _ = self.poll_flush(&mut Context::from_waker(Waker::noop()));
    }

    fn send_head(&mut self, response: &Response) {
        self.send_section(Some(response.status), &response.fields);
    }

    fn send_section(&mut self, status: Option<StatusCode>, fields: &Fields) {
        match head::write(status, fields, self.connection.client_head_limit()) {
            Ok(section) => frames::write(&mut self.sender.queued, HEADERS, &section),
            Err(error) => self.unsent = Some(error),
        }
    }

    fn read_trailers(&self, coded: &[u8]) -> Result<Fields, TransportError> {
        read_trailers(&self.connection.section(coded).trailers()?, self.max_head)
    }

    /// Fails if what the client has sent ahead may not grow any more.
    fn check_room(&self) -> Result<(), TransportError> {
        match &self.frames.receiver {
            receiver if receiver.is_open() => rules::check_room(receiver.connection().unread()),
            _ => Ok(()),
        }
    }
}

/// RFC 9114, 4.2. An HTTP/1 backend would act on them.
fn is_for_one_connection((name, value): (&HeaderName, &HeaderValue)) -> bool {
    [
        header::CONNECTION,
        header::TRANSFER_ENCODING,
        header::UPGRADE,
    ]
    .contains(name)
        || matches!(name.as_str(), "keep-alive" | "proxy-connection")
        || (name == header::TE && !value.as_bytes().eq_ignore_ascii_case(b"trailers"))
}

impl Source for ClientStream {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        ready!(self.poll_data(cx))?;
        let count = self.frames.data().len() as u64;
        if (self.owed).is_some_and(|owed| count > owed || (count == 0 && owed > 0)) {
            return Poll::Ready(Err(rules::WRONG_LENGTH));
        }
        Poll::Ready(match self.trailers.take() {
            Some(coded) => self.read_trailers(&coded).map(Some).map(Piece::End),
            None if count == 0 => Ok(Piece::End(None)),
            None => Ok(Piece::Data(self.frames.data())),
        })
    }

    fn consume(&mut self, count: usize) {
        self.frames.consume(count);
        self.owed = self.owed.map(|owed| owed - count as u64);
    }
}

impl Sink for ClientStream {
    fn write(&mut self, data: &[u8]) {
        frames::write(&mut self.sender.queued, DATA, data);
    }

    fn finish(&mut self, trailers: Option<&Fields>) {
        let is_wanted = |fields: &&Fields| fields.iter().len() > 0 && !self.sender.is_finished();
        if let Some(trailers) = trailers.filter(is_wanted) {
            self.send_section(None, trailers);
        }
        self.sender.finish();
    }

    fn backlog(&self) -> usize {
        self.sender.backlog()
    }

    fn capacity(&self) -> usize {
        self.sender.capacity()
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        if let Some(error) = self.unsent.take() {
            self.abort();
            return Poll::Ready(Err(error));
        }
        let flushed = self.sender.poll_flush(cx)?;
        if flushed.is_pending() {
            self.check_room()?;
        }
        flushed.map(Ok)
    }
}

impl ClientCodec for ClientStream {
    fn inform(&mut self, response: &mut Response) {
        self.send_head(response);
    }

    fn respond(&mut self, response: &mut Response, _: bool) {
        self.send_head(response);
        if response.body.is_empty() {
            self.sender.finish();
        }
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<TransportError> {
        if self.frames.receiver.poll_gone(cx).is_ready() || self.sender.poll_gone(cx).is_ready() {
            return Poll::Ready(TransportError::Closed);
        }
        self.check_room()
            .map_or_else(Poll::Ready, |()| Poll::Pending)
    }

    fn siblings(&self) -> usize {
        self.siblings
    }

    fn abort(&mut self) {
        self.sender.reset(Code::H3_INTERNAL_ERROR.value());
    }

    fn tunnel(&mut self) -> Option<&mut Stream> {
        None
    }
}

impl StreamCodec for ClientStream {
    fn is_still_sending(&self) -> bool {
        !self.ended || self.trailers.is_some()
    }
}

impl Drop for ClientStream {
    fn drop(&mut self) {
        self.abort();
    }
}
