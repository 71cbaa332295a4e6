//! The filter that compresses a response. Whenever its input has to wait, all that has come so far
//! goes out in a form that the client can decode.

use std::task::{Context, Poll, ready};

use super::compress_once;
use crate::config::Encoding;
use crate::message::{Body, Fields};
use crate::net::budget::{self, Level};
use crate::net::{Buffer, Turn};
use crate::policy::compression::{self, Accepted};
use crate::proxy::http::exchange::Exchange;
use crate::proxy::http::origin::Answer;
use crate::telemetry::FrontendCounters;
use crate::wire::{Encoder, Flush, Piece, Source, TransportError};

/// Output is gathered up to this size, for as long as input is there.
const PIECE: usize = 16 * 1024;

pub struct Compress<'a> {
    encoding: Encoding,
    /// `None` once it has given the end.
    encoder: Option<Encoder>,
    /// What is still to come of a stated length.
    left: Option<u64>,
    /// The encoder has work queued, which is to end with this.
    due: Option<Flush>,
    /// The encoder may be holding some of its input.
    unflushed: bool,
    output: Buffer,
    /// How the input ended, which is passed on after the last output.
    end: Option<Result<Option<Fields>, TransportError>>,
    /// Counts the encoder's steps.
    turn: Turn<1>,
    counters: &'a FrontendCounters,
}

#[inline]
pub fn apply<'a, C>(
    exchange: &Exchange<'a, C>,
    answer: &mut Answer<'_>,
) -> Option<Box<Compress<'a>>> {
    let (snapshot, decision) = (exchange.snapshot, &exchange.decision);
    let settings = snapshot.plan.policy.compression(decision.route)?;
    // An encoder is large, and a response can do without one.
    let accepted = match budget::memory().reaches(Level::Half) {
        true => Accepted::default(),
        false => decision.accepted,
    };
    let (body, head) = (answer.head.body, &mut answer.head);
    let encoding = compression::negotiate(settings, accepted, exchange.request, head)?;
    let left = match body {
        Body::None => return None,
        Body::Sized(length) => Some(length),
        Body::Streamed => None,
    };
    let is_done = compress_once::apply(exchange, answer, encoding).is_some();
    (!is_done).then(|| Compress::new(encoding, left, &snapshot.counters))
}

impl<'a> Compress<'a> {
    /// `left` is the input's length, if that is known.
    pub fn new(encoding: Encoding, left: Option<u64>, counters: &'a FrontendCounters) -> Box<Self> {
        Box::new(Compress {
            encoding,
            encoder: Some(Encoder::new(encoding, left)),
            left,
            due: None,
            unflushed: false,
            output: Buffer::default(),
            end: None,
            turn: Turn::default(),
            counters,
        })
    }

    pub fn poll_piece(
        &mut self,
        cx: &mut Context<'_>,
        input: &mut impl Source,
    ) -> Poll<Result<Piece<'_>, TransportError>> {
        while self.output.len() < PIECE {
            if let Some(flush) = self.due {
                ready!(self.turn.poll(cx));
                self.encode(flush)?;
            } else if self.end.is_some() || self.poll_input(cx, input).is_pending() {
                break;
            }
        }
        if !self.output.is_empty() {
            return Poll::Ready(Ok(Piece::Data(self.output.bytes())));
        }
        self.output.clear();
        (self.end.take()).map_or(Poll::Pending, |end| Poll::Ready(end.map(Piece::End)))
    }

    pub fn consume(&mut self, count: usize) {
        self.output.consume(count);
    }

    /// Gives the encoder the next piece of `input`, or else has it flush.
    fn poll_input(&mut self, cx: &mut Context<'_>, input: &mut impl Source) -> Poll<()> {
        self.due = match input.poll_piece(cx) {
            Poll::Ready(Ok(Piece::Data(data))) => {
                let count = data.len();
                let is_due = self.encoder.as_mut().is_some_and(|it| it.push(data));
                input.consume(count);
                self.counters.compressed(self.encoding, count, 0);
                self.left = self.left.map(|left| left.saturating_sub(count as u64));
                self.unflushed = self.encoder.is_some();
                match self.left {
                    Some(0) => Some(Flush::Finish),
                    _ => is_due.then_some(Flush::No),
                }
            }
            Poll::Ready(Ok(Piece::End(mut trailers))) => {
                trailers.iter_mut().for_each(compression::drop_digests);
                self.end = Some(Ok(trailers));
                Some(Flush::Finish)
            }
            Poll::Ready(Err(error)) => {
                self.end = Some(Err(error));
                self.unflushed.then_some(Flush::Sync)
            }
            Poll::Pending if self.unflushed => Some(Flush::Sync),
            Poll::Pending => return Poll::Pending,
        };
        self.due.take_if(|_| self.encoder.is_none());
        Poll::Ready(())
    }

    /// One step of the work that is due.
    fn encode(&mut self, flush: Flush) -> Result<(), TransportError> {
        let (before, output) = (self.output.len(), &mut self.output);
        let encoded = (self.encoder.as_mut()).map_or(Ok(true), |it| it.encode(flush, output));
        if encoded.map_err(TransportError::Local)? {
            (self.due, self.unflushed) = (None, flush == Flush::No);
            self.encoder.take_if(|_| flush == Flush::Finish);
        }
        (self.counters).compressed(self.encoding, 0, self.output.len() - before);
        self.turn.spend(1);
        Ok(())
    }
}
