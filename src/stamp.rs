//! Telling that a file has changed, without reading it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Differs whenever the file was rewritten, replaced, re-linked or removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp(Option<(u64, u64, u64, i64, i64)>);

impl Stamp {
    /// Blocks on a `stat`. A missing file has the default stamp.
    pub fn of(path: impl AsRef<Path>) -> Stamp {
        let file = path.as_ref().metadata().ok();
        Stamp(file.map(|it| (it.dev(), it.ino(), it.len(), it.ctime(), it.ctime_nsec())))
    }
}
