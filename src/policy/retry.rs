//! Whether an attempt may be repeated.
//!
//! The caller sees to the rest: that the body is still held, that no reply has begun, and that the
//! pool's `retries` and budget allow it.

use http::StatusCode;

use crate::config::Retry;
use crate::failure::{Failure, Reason};
use crate::message::{Name, Request};

/// Whether a backend may act on the request twice.
pub fn is_idempotent(settings: &Retry, request: &Request) -> bool {
    let key = || request.fields.get(Name::IdempotencyKey);
    request.method.is_idempotent()
        || (settings.idempotency_key && key().is_some_and(|key| !key.is_empty()))
}

/// `failure.sent` is that of this attempt alone.
pub fn after_failure(settings: &Retry, request: &Request, failure: &Failure) -> bool {
    use Reason::*;
    let broken_connection = matches!(
        failure.reason,
        ConnectFailed | ConnectTimeout | BackendTls | BackendClosed
    );
    (broken_connection || settings.on_reasons.contains(&failure.reason))
        && (!failure.sent || is_idempotent(settings, request))
}

pub fn after_status(settings: &Retry, request: &Request, status: StatusCode) -> bool {
    settings.on_statuses.contains(&status) && is_idempotent(settings, request)
}
