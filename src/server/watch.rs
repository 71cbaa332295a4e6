//! Noticing that the configuration file has changed, and has settled.
//!
//! The path is polled. That follows it through any swap of links or folders, and works on network
//! and container mounts that send no events.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::stamp::Stamp;
use crate::time::Time;

/// How long a file must stay the same, so that a writer's pause is not taken for its end.
const SETTLE: Duration = Duration::from_secs(1);

pub struct Watch {
    path: PathBuf,
    read: Stamp,
    seen: Stamp,
    seen_since: Time,
}

impl Watch {
    /// Call it just before the file is read, so that no later change can be missed.
    pub fn new(path: &Path) -> Watch {
        let current = Stamp::of(path);
        Watch {
            path: path.into(),
            read: current,
            seen: current,
            seen_since: Time::ZERO,
        }
    }

    /// Whether the file is due to be read again.
    pub fn is_due(&mut self, now: Time) -> bool {
        let current = Stamp::of(&self.path);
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
        let at = |millis| Time::ZERO + Duration::from_millis(millis);
        let mut watch = Watch::new(file.path());
        assert!(!watch.is_due(at(5_000)));

        std::fs::write(&file, "half").unwrap();
        assert!(!watch.is_due(at(6_000)));
        std::fs::write(&file, "half and the rest").unwrap();
        assert!(!watch.is_due(at(6_900)));
        assert!(!watch.is_due(at(7_800)));
        assert!(watch.is_due(at(7_900)));
    }
}
