//! The failure that a broken connection amounts to, by whose it was.

use std::borrow::Cow;

use crate::failure::{Failure, Reason};
use crate::wire::TransportError;

pub fn client(error: TransportError) -> Failure {
    let reason = match error {
        TransportError::Closed
        | TransportError::Io(_)
        | TransportError::Refused
        | TransportError::Reset(_) => Reason::ClientGone,
        TransportError::Malformed(_) => Reason::BadRequest,
        TransportError::HeadTooLarge(_) => Reason::HeadersTooLarge,
        TransportError::BodyTooLarge => Reason::BodyTooLarge,
    };
    Failure::new(reason, cause(error))
}

pub fn backend(error: TransportError) -> Failure {
    let reason = match error {
        TransportError::Closed
        | TransportError::Io(_)
        | TransportError::Refused
        | TransportError::Reset(_) => Reason::BackendClosed,
        TransportError::Malformed(_)
        | TransportError::HeadTooLarge(_)
        | TransportError::BodyTooLarge => Reason::BadResponse,
    };
    Failure::new(reason, cause(error))
}

pub fn hung_up() -> Failure {
    client(TransportError::Closed)
}

pub fn late_head() -> Failure {
    Failure::new(
        Reason::ClientTimeout,
        "the head did not arrive within the header timeout",
    )
}

pub fn deadline() -> Failure {
    Failure::new(Reason::Deadline, "the deadline passed")
}

fn cause(error: TransportError) -> Cow<'static, str> {
    match error {
        TransportError::Malformed(text) | TransportError::HeadTooLarge(text) => text.into(),
        other => other.to_string().into(),
    }
}
