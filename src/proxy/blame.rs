//! The failure that a broken connection amounts to, by whose it was.

use std::borrow::Cow;

use crate::failure::{Failure, Reason};
use crate::net::Broken;

pub fn client(broken: Broken) -> Failure {
    let reason = match broken {
        Broken::Closed | Broken::Io(_) | Broken::Refused => Reason::ClientGone,
        Broken::Malformed(_) => Reason::BadRequest,
        Broken::HeadTooLarge(_) => Reason::HeadersTooLarge,
        Broken::BodyTooLarge => Reason::BodyTooLarge,
    };
    Failure::new(reason, cause(broken))
}

pub fn backend(broken: Broken) -> Failure {
    let reason = match broken {
        Broken::Closed | Broken::Io(_) | Broken::Refused => Reason::BackendClosed,
        Broken::Malformed(_) | Broken::HeadTooLarge(_) | Broken::BodyTooLarge => {
            Reason::BadResponse
        }
    };
    Failure::new(reason, cause(broken))
}

pub fn hung_up() -> Failure {
    client(Broken::Closed)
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

fn cause(broken: Broken) -> Cow<'static, str> {
    match broken {
        Broken::Malformed(text) | Broken::HeadTooLarge(text) => text.into(),
        other => other.to_string().into(),
    }
}
