//! Noticing that the configuration file has changed, and has settled.
//!
//! The path is polled. That follows it through any swap of links or folders, and works on network
//! and container mounts that send no events.

use std::path::PathBuf;
use std::time::Duration;

use tokio::time::sleep;

use crate::blocking;
use crate::net::clock;
use crate::stamp::Stamp;
use crate::time::Time;

const INTERVAL: Duration = Duration::from_millis(250);

/// How long a file must stay the same, so that a writer's pause is not taken for its end.
const SETTLE: Duration = Duration::from_secs(1);

/// Returns once the file differs from what was `read`, and is due to be read again.
pub async fn until_changed(path: PathBuf, read: Stamp) {
    let mut watch = Watch::new(read);
    loop {
        sleep(INTERVAL).await;
        let path = path.clone();
        let current = blocking::run(|| Stamp::of(path)).await;
        if current.is_ok_and(|current| watch.is_due(current, clock::now())) {
            return;
        }
    }
}

struct Watch {
    read: Stamp,
    seen: Stamp,
    seen_since: Time,
}

impl Watch {
    fn new(read: Stamp) -> Watch {
        Watch {
            read,
            seen: read,
            seen_since: Time::ZERO,
        }
    }

    fn is_due(&mut self, current: Stamp, now: Time) -> bool {
        if current != self.seen {
            (self.seen, self.seen_since) = (current, now);
        }
        current != self.read && now.since(self.seen_since) >= SETTLE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
