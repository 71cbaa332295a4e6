//! The failure that a broken connection amounts to, by whose it was.

use std::borrow::Cow;
use std::io::ErrorKind;

use crate::failure::{Failure, Reason, Side};
use crate::wire::TransportError;

#[cold]
pub fn client(error: TransportError) -> Failure {
    let reason = match error {
        TransportError::Closed
        | TransportError::Io(_)
        | TransportError::Refused
        | TransportError::Reset(_) => Reason::ClientGone,
        TransportError::Malformed(_) => Reason::BadRequest,
        TransportError::HeadTooLarge(_) => Reason::HeadersTooLarge,
        TransportError::BodyTooLarge => Reason::BodyTooLarge,
        TransportError::OutOfMemory | TransportError::Local(_) => Reason::LocalResources,
    };
    Failure::new(reason, cause(error))
}

#[cold]
pub fn backend(error: TransportError) -> Failure {
    use TransportError::*;
    match error {
        // In TLS 1.3, a backend judges our certificate after the handshake has ended on our side.
        Io(ref io) if io.kind() == ErrorKind::PermissionDenied && io.raw_os_error().is_none() => {
            Failure::new(Reason::BackendTls, cause(error))
        }
        Closed | Io(_) | Refused => Failure::new(Reason::BackendClosed, cause(error)),
        Malformed(_) | HeadTooLarge(_) | BodyTooLarge => {
            Failure::new(Reason::BadResponse, cause(error))
        }
        OutOfMemory | Local(_) => Failure::new(Reason::LocalResources, cause(error)),
        Reset(code) => Failure {
            // The application has chosen to end this one call.
            side: if code == h2::Reason::CANCEL {
                Side::Proxy
            } else {
                Side::Backend
            },
            reset: Some(code.into()),
            ..Failure::new(Reason::BackendClosed, cause(error))
        },
    }
}

/// Of work on a backend that `close_on_down` has cut off.
#[cold]
pub fn cut_off() -> Failure {
    let cause = "probes marked the backend down, and close_on_down is set";
    Failure::new(Reason::BackendClosed, cause).blameless()
}

/// Of work that was ended to make room.
#[cold]
pub fn evicted() -> Failure {
    let cause = "it had stalled while memory, descriptors or connections were short";
    Failure::new(Reason::LocalResources, cause)
}

#[cold]
pub fn late_head() -> Failure {
    Failure::new(
        Reason::ClientTimeout,
        "the head did not arrive within the header timeout",
    )
}

#[cold]
pub fn deadline() -> Failure {
    Failure::new(Reason::Deadline, "the deadline passed")
}

fn cause(error: TransportError) -> Cow<'static, str> {
    match error {
        TransportError::Malformed(text) | TransportError::HeadTooLarge(text) => text.into(),
        other => other.to_string().into(),
    }
}
