//! Failures in the main log: a few a second for each reason, and a count of the rest.
//!
//! Once a second's lines are spent, a failure only reads shared memory, so a storm of refusals
//! does not make the workers contend.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::line::Entry;
use crate::failure::{Failure, Reason, Side};

/// For each reason, over all workers.
const LINES_PER_SECOND: u64 = 10;

/// A client chooses how long its path and host are; the log keeps this many bytes.
const MAX_TEXT: usize = 256;

/// A worker's count of failures that it left out, by reason.
pub type Suppressed = [u64; Reason::ALL.len()];

#[derive(Default)]
pub struct FailureLog {
    /// By reason: the second, shifted left by a byte, and the lines written in it.
    spent: [AtomicU64; Reason::ALL.len()],
    suppressed: [AtomicU64; Reason::ALL.len()],
    last_summary: AtomicU64,
}

/// What a client brought on itself is no warning about the service.
macro_rules! log_for {
    ($side:expr, $($event:tt)*) => {
        match $side {
            Side::Client => tracing::info!($($event)*),
            Side::Backend | Side::Proxy => tracing::warn!($($event)*),
        }
    };
}

impl FailureLog {
    #[cold]
    pub fn write(&self, entry: &Entry, failure: &Failure, second: u64, left_out: &mut Suppressed) {
        if !self.admits(failure.reason, second) {
            left_out[failure.reason as usize] += 1;
            return;
        }
        let text = |bytes: &[u8]| {
            let kept = &bytes[..bytes.len().min(MAX_TEXT)];
            (!kept.is_empty()).then(|| String::from_utf8_lossy(kept).into_owned())
        };
        let http = entry.http.as_ref();
        // A query often holds a token or a signature, and this log is on by default.
        let path = http.and_then(|http| http.target.split(|&byte| byte == b'?').next());
        log_for!(
            failure.side,
            reason = %failure.reason,
            cause = &*failure.cause,
            sent = failure.sent,
            frontend = entry.frontend,
            client = %entry.client,
            method = http.and_then(|http| text(http.method.as_bytes())),
            host = http.and_then(|http| text(http.host)),
            path = path.and_then(text),
            route = entry.route,
            pool = entry.pool,
            backend = entry.backend,
            status = entry.status.map(u16::from),
            retries = (entry.retries > 0).then_some(entry.retries),
            request_id = http.and_then(|http| text(http.request_id)),
            "{} failed",
            if http.is_some() { "request" } else { "connection" },
        );
    }

    fn admits(&self, reason: Reason, second: u64) -> bool {
        let spend = |state: u64| {
            let lines = if state >> 8 == second {
                state & 0xff
            } else {
                0
            };
            (lines < LINES_PER_SECOND).then_some((second << 8) | (lines + 1))
        };
        let spent = &self.spent[reason as usize];
        spent.fetch_update(Relaxed, Relaxed, spend).is_ok()
    }

    /// Takes over a worker's counts.
    pub fn collect(&self, left_out: &mut Suppressed) {
        for (total, count) in self.suppressed.iter().zip(left_out) {
            if *count > 0 {
                total.fetch_add(std::mem::take(count), Relaxed);
            }
        }
    }

    /// Summarises, unless some worker already has in this second.
    pub fn summarise_once(&self, second: u64) {
        let last = &self.last_summary;
        if last.load(Relaxed) != second && last.swap(second, Relaxed) != second {
            self.summarise();
        }
    }

    pub fn summarise(&self) {
        for (&reason, suppressed) in Reason::ALL.iter().zip(&self.suppressed) {
            let suppressed = suppressed.swap(0, Relaxed);
            if suppressed > 0 {
                let side = Failure::new(reason, "").side;
                log_for!(side, %reason, suppressed, "more failures than are logged");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_has_its_own_lines_in_each_second() {
        let log = FailureLog::default();
        let admitted = |reason, second| (0..50).filter(|_| log.admits(reason, second)).count();
        assert_eq!(admitted(Reason::Shed, 1_700_000_000), 10);
        assert_eq!(admitted(Reason::Shed, 1_700_000_000), 0);
        assert_eq!(admitted(Reason::NoRoute, 1_700_000_000), 10);
        assert_eq!(admitted(Reason::Shed, 1_700_000_001), 10);
    }
}
