//! The filter that keeps out of a response's trailers what header rules keep out of its head.

use std::task::Poll;

use crate::policy::Policy;
use crate::wire::{Piece, TransportError};

pub struct ScreenTrailers<'a> {
    policy: &'a Policy,
    route: usize,
}

impl<'a> ScreenTrailers<'a> {
    pub fn new(policy: &'a Policy, route: usize) -> ScreenTrailers<'a> {
        ScreenTrailers { policy, route }
    }

    pub fn screen<'p>(
        &self,
        mut piece: Poll<Result<Piece<'p>, TransportError>>,
    ) -> Poll<Result<Piece<'p>, TransportError>> {
        if let Poll::Ready(Ok(Piece::End(Some(trailers)))) = &mut piece {
            self.policy.screen_response(self.route, trailers);
        }
        piece
    }
}
