//! Noticing that the configuration's files have changed, and have settled.
//!
//! The paths are polled. That follows them through any swap of links or folders, and works on network
//! and container mounts that send no events.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::blocking;
use crate::config::Inputs;
use crate::net::clock;
use crate::time::Time;

const INTERVAL: Duration = Duration::from_millis(250);

/// How long a file must stay the same, so that a writer's pause is not taken for its end.
const SETTLE: Duration = Duration::from_secs(1);

/// Added to the interval for each file, so that very many cost a small part of one CPU.
const INTERVAL_PER_FILE: Duration = Duration::from_micros(200);

/// Returns once the files differ from what was `read`, and are due to be read again.
pub async fn until_changed(read: Arc<Inputs>) {
    let interval = INTERVAL + INTERVAL_PER_FILE * read.file_count() as u32;
    let mut watch = Watch::new(read);
    loop {
        sleep(interval).await;
        let read = watch.read.clone();
        let current = blocking::run(move || Arc::new(read.current())).await;
        if current.is_ok_and(|current| watch.is_due(current, clock::now())) {
            return;
        }
    }
}

struct Watch<T> {
    read: T,
    seen: T,
    seen_since: Time,
}

impl<T: Clone + PartialEq> Watch<T> {
    fn new(read: T) -> Watch<T> {
        Watch {
            seen: read.clone(),
            read,
            seen_since: Time::ZERO,
        }
    }

    fn is_due(&mut self, current: T, now: Time) -> bool {
        if current != self.seen {
            (self.seen, self.seen_since) = (current, now);
        }
        self.seen != self.read && now.since(self.seen_since) >= SETTLE
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stamp::Stamp;

    #[test]
    fn a_file_is_due_once_its_writer_has_stopped() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut watch = Watch::new(Stamp::of(&file));
        let mut is_due =
            |millis| watch.is_due(Stamp::of(&file), Time::ZERO + Duration::from_millis(millis));
        assert!(!is_due(5_000));

        std::fs::write(&file, "half").unwrap();
        assert!(!is_due(6_000));
        std::fs::write(&file, "half and the rest").unwrap();
        assert!(!is_due(6_900));
        assert!(!is_due(7_800));
        assert!(is_due(7_900));
    }
}
