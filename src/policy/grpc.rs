//! What makes a request a gRPC call, and its `grpc-timeout`: at most eight digits, and a unit.

use std::time::Duration;

use http::{Method, Version};

use crate::config::{BackendProtocol, Pool};
use crate::message::{Fields, Name, Request};

const LARGEST_COUNT: u128 = 99_999_999;

/// From the finest.
const UNITS: [(u8, Duration); 6] = [
    (b'n', Duration::from_nanos(1)),
    (b'u', Duration::from_micros(1)),
    (b'm', Duration::from_millis(1)),
    (b'S', Duration::from_secs(1)),
    (b'M', Duration::from_secs(60)),
    (b'H', Duration::from_secs(3600)),
];

/// Whether this is a call, in which either side may rightly be silent for long. The content type
/// alone, which any client can send, does not make it one: the whole path must carry trailers.
pub fn is_grpc_call(request: &Request, pool: &Pool) -> bool {
    pool.protocol == BackendProtocol::Http2
        && request.method == Method::POST
        && request.is_grpc()
        && (request.version >= Version::HTTP_2 || request.fields.get(Name::Te).is_some())
}

/// The code in a response's head or trailers.
pub fn grpc_status(fields: &Fields) -> Option<u32> {
    str::from_utf8(fields.named(b"grpc-status").next()?)
        .ok()?
        .parse()
        .ok()
}

/// A malformed timeout is left for the backend to judge.
pub(super) fn timeout(fields: &Fields) -> Option<Duration> {
    let (letter, digits) = fields.get(Name::GrpcTimeout)?.split_last()?;
    let (_, unit) = UNITS.iter().find(|(other, _)| other == letter)?;
    unit.checked_mul(str::from_utf8(digits).ok()?.parse().ok()?)
}

/// Rounds up, so that the client's deadline passes before the backend's.
pub(super) fn set_timeout(fields: &mut Fields, left: Duration) {
    let (count, letter) = UNITS
        .iter()
        .map(|(letter, unit)| (left.as_nanos().div_ceil(unit.as_nanos()), *letter))
        .find(|(count, _)| *count <= LARGEST_COUNT)
        .unwrap_or((LARGEST_COUNT, b'H'));
    fields.remove(Name::GrpcTimeout);
    fields.add_with(Name::GrpcTimeout, |out| {
        out.extend_from_slice(itoa::Buffer::new().format(count.max(1)).as_bytes());
        out.push(letter);
    });
}
