//! A request's body, with its start held so that another attempt can send it again.

use std::task::{Context, Poll, ready};

use crate::message::Fields;
use crate::net::Socket;
use crate::policy::Policy;
use crate::wire::{Piece, Source, TransportError};

const MOST_HELD: usize = 64 * 1024;

/// What has been taken from the client so far.
pub struct Upload<'a> {
    /// Every byte taken, for as long as a retry is possible.
    held: Option<Vec<u8>>,
    /// How much of `held` the current attempt has had.
    replayed: usize,
    /// The end has been read, with these trailers.
    end: Option<Option<Box<Fields>>>,
    pub taken: u64,
    max_body: u64,
    policy: &'a Policy,
    route: usize,
}

impl<'a> Upload<'a> {
    pub fn new(policy: &'a Policy, route: usize, max_body: Option<u64>) -> Upload<'a> {
        Upload {
            held: Some(Vec::new()),
            replayed: 0,
            end: None,
            taken: 0,
            max_body: max_body.unwrap_or(u64::MAX),
            policy,
            route,
        }
    }

    /// Whether another attempt could send the whole body.
    pub fn is_held(&self) -> bool {
        self.held.is_some()
    }

    pub fn rewind(&mut self) {
        self.replayed = 0;
    }

    /// Stops holding, once the current attempt has had all that is held.
    pub fn stop_holding(&mut self) {
        self.held.take_if(|held| self.replayed == held.len());
    }

    pub fn from<'r, S>(&'r mut self, client: &'r mut S) -> Reader<'r, 'a, S> {
        Reader {
            upload: self,
            client,
            fresh: false,
        }
    }
}

/// The body from its start: what is held, then what the client sends.
pub struct Reader<'r, 'a, S> {
    upload: &'r mut Upload<'a>,
    client: &'r mut S,
    /// The last piece came from the client.
    fresh: bool,
}

impl<S: Source> Source for Reader<'_, '_, S> {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        let upload = &mut *self.upload;
        self.fresh = upload
            .held
            .as_ref()
            .is_none_or(|held| upload.replayed == held.len());
        if !self.fresh {
            let held = upload.held.as_deref().unwrap_or_default();
            return Poll::Ready(Ok(Piece::Data(&held[upload.replayed..])));
        }
        if upload.end.is_none() {
            match ready!(self.client.poll_piece(cx))? {
                Piece::Data(data) if upload.taken + data.len() as u64 > upload.max_body => {
                    return Poll::Ready(Err(TransportError::BodyTooLarge));
                }
                Piece::Data(data) => {
                    upload
                        .held
                        .take_if(|held| held.len() + data.len() > MOST_HELD);
                    upload
                        .held
                        .iter_mut()
                        .for_each(|held| held.extend_from_slice(data));
                    return Poll::Ready(Ok(Piece::Data(data)));
                }
                Piece::End(mut trailers) => {
                    if let Some(trailers) = &mut trailers {
                        upload.policy.screen_trailers(upload.route, trailers);
                    }
                    upload.end = Some(trailers.map(Box::new));
                }
            }
        }
        let trailers = upload.end.as_ref().and_then(Option::as_deref);
        Poll::Ready(Ok(Piece::End(trailers.cloned())))
    }

    fn consume(&mut self, count: usize) {
        self.upload.replayed += count;
        if self.fresh || self.upload.held.is_none() {
            self.upload.taken += count as u64;
            self.client.consume(count);
        }
    }

    fn raw(&mut self) -> Option<(&mut Socket, u64)> {
        let (socket, ahead) = self.client.raw().filter(|_| self.upload.held.is_none())?;
        Some((socket, ahead.min(self.upload.max_body - self.upload.taken)))
    }
}
