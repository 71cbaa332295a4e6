//! The cookies that the proxy issues: a pool's sticky cookie, and `after_write`'s.

use std::time::{Duration, SystemTime};

use super::extract;
use crate::config::AfterWrite;
use crate::message::{Fields, Name, Request};

/// How far ahead of ours another instance's clock may be.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

pub(super) fn set(
    fields: &mut Fields,
    name: &str,
    value: &[u8],
    lifetime: Option<Duration>,
    secure: bool,
) {
    fields.add_with(Name::SetCookie, |out| {
        for part in [name.as_bytes(), b"=", value, b"; Path=/"] {
            out.extend_from_slice(part);
        }
        if let Some(lifetime) = lifetime {
            out.extend_from_slice(b"; Max-Age=");
            write_seconds(out, lifetime);
        }
        out.extend_from_slice(b"; HttpOnly; SameSite=Lax");
        if secure {
            out.extend_from_slice(b"; Secure");
        }
    });
}

/// Rounds up, and to at least 1.
pub(super) fn write_seconds(out: &mut Vec<u8>, duration: Duration) {
    let seconds = duration.as_millis().div_ceil(1000).max(1);
    out.extend_from_slice(itoa::Buffer::new().format(seconds).as_bytes());
}

/// The value is the end of the window, in milliseconds of Unix time.
pub(super) fn note_write(fields: &mut Fields, after: &AfterWrite, now: SystemTime, secure: bool) {
    let mut digits = itoa::Buffer::new();
    let expiry = digits.format(unix_time(now).saturating_add(after.window).as_millis());
    let lifetime = Some(after.window);
    set(fields, &after.cookie, expiry.as_bytes(), lifetime, secure);
}

/// An expiry further off than the `longest` window was not issued here, and is ignored.
pub(super) fn wrote_lately(
    request: &Request,
    after: &AfterWrite,
    longest: Duration,
    now: impl FnOnce() -> SystemTime,
) -> bool {
    extract::cookie(request, &after.cookie)
        .and_then(|value| str::from_utf8(value).ok()?.parse().ok())
        .map(|expiry| Duration::from_millis(expiry).saturating_sub(unix_time(now())))
        .is_some_and(|left| !left.is_zero() && left <= longest.saturating_add(CLOCK_SKEW))
}

fn unix_time(time: SystemTime) -> Duration {
    (time.duration_since(SystemTime::UNIX_EPOCH)).unwrap_or_default()
}
