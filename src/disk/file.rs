//! An open file, and which parts of it a worker can read without a wait.
//!
//! The kernel tells only a file's owner what it has cached. So another thread reads a window of the
//! file into the page cache first, and the window then counts as cached for a few seconds. A short file
//! is cheaper to try on the worker, with reads that fail rather than wait.

use std::fs::File;
use std::io::{self, IoSlice, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
pub use system::is_local;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::cached;
use crate::net::budget::Descriptor;
use crate::net::{Buffer, clock};
use crate::time::Time;

const WINDOW: u64 = 1024 * 1024;
/// Reading this much takes about as long as handing the work to another thread.
const LONGEST_TRIED: u64 = 256 * 1024;
const TRIED_AT_ONCE: usize = 64 * 1024;
const STAYS_CACHED: Duration = Duration::from_secs(5);

pub struct DiskFile {
    /// Taken only when this is dropped.
    file: Option<(File, Descriptor)>,
    /// When each window, by its number, was brought into the cache. `None` on a file system that may
    /// ask a server even for what is cached.
    windows: Option<Mutex<HashMap<u64, Time>>>,
    /// Those that may wait for it.
    pub threads: &'static Semaphore,
}

impl DiskFile {
    pub fn new(file: File, is_local: bool, threads: &'static Semaphore) -> DiskFile {
        DiskFile {
            windows: is_local.then(Mutex::default),
            file: Some((file, Descriptor::count())),
            threads,
        }
    }

    pub fn file(&self) -> &File {
        &self.file.as_ref().expect("it has not been dropped").0
    }

    /// The start of `wanted` that a worker may read, if any.
    pub fn cached(&self, wanted: &Range<u64>) -> Option<Range<u64>> {
        let window = wanted.start / WINDOW;
        let since = *self.windows.as_ref()?.lock().get(&window)?;
        (clock::now() < since + STAYS_CACHED)
            .then(|| wanted.start..wanted.end.min((window + 1) * WINDOW))
    }

    /// Finds out whether a file of this `length` is [`cached`](Self::cached), if it is short.
    pub fn try_cached(&self, length: u64) {
        let Some(windows) = &self.windows else {
            return;
        };
        if length > LONGEST_TRIED || self.cached(&(0..length)).is_some() {
            return;
        }
        let mut scratch = Buffer::default();
        let is_read = |offset| {
            let count = TRIED_AT_ONCE.min((length - offset) as usize);
            cached::read_at(self.file(), &mut scratch.room(count)[..count], offset).is_ok()
        };
        if (0..length).step_by(TRIED_AT_ONCE).all(is_read) {
            windows.lock().insert(0, clock::now());
        }
    }

    /// Blocks until there is something at `offset` for a worker. It gives that, up to `most` bytes,
    /// or else `None` once it is [`cached`](Self::cached).
    pub fn fetch(&self, offset: u64, most: usize) -> io::Result<Option<Vec<u8>>> {
        let window = offset / WINDOW;
        if let Some(windows) = &self.windows
            && system::load(self.file(), window * WINDOW..(window + 1) * WINDOW).is_ok()
        {
            windows.lock().insert(window, clock::now());
            return Ok(None);
        }
        let mut data = vec![0; most];
        let count = self.file().read_at(&mut data, offset)?;
        data.truncate(count);
        Ok(Some(data))
    }

    /// Blocks until `chunks`, which lie past all earlier writes, are in the file. Gives their end.
    /// One large write lets the kernel use large pages.
    pub fn append(&self, offset: u64, mut chunks: &mut [IoSlice]) -> io::Result<u64> {
        let (mut file, mut end) = (self.file(), offset);
        file.seek(SeekFrom::Start(offset))?;
        while !chunks.is_empty() {
            let count = match file.write_vectored(chunks)? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                count => count,
            };
            IoSlice::advance_slices(&mut chunks, count);
            end += count as u64;
        }
        if let Some(windows) = &self.windows {
            let (mut windows, now) = (windows.lock(), clock::now());
            for window in offset / WINDOW..end.div_ceil(WINDOW) {
                windows.entry(window).or_insert(now);
            }
        }
        Ok(end)
    }
}

impl Drop for DiskFile {
    /// Closing a deleted file frees its blocks, and closing a remote one tells its server.
    fn drop(&mut self) {
        let is_quick =
            self.windows.is_some() && self.file().metadata().is_ok_and(|it| it.nlink() > 0);
        if !is_quick && let Ok(runtime) = Handle::try_current() {
            let file = self.file.take();
            runtime.spawn_blocking(move || drop(file));
        }
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::sync::LazyLock;

    use nix::sys::statfs::*;

    use super::{File, Range, io};

    // `nix` has no ZFS, and with musl no XFS.
    const XFS_SUPER_MAGIC: FsType = FsType(0x5846_5342);
    const ZFS_SUPER_MAGIC: FsType = FsType(0x2fc1_2fc1);
    const LOCAL: [FsType; 7] = [
        BTRFS_SUPER_MAGIC,
        EXT4_SUPER_MAGIC,
        F2FS_SUPER_MAGIC,
        OVERLAYFS_SUPER_MAGIC,
        TMPFS_MAGIC,
        XFS_SUPER_MAGIC,
        ZFS_SUPER_MAGIC,
    ];

    static NULL: LazyLock<Option<File>> =
        LazyLock::new(|| File::options().write(true).open("/dev/null").ok());

    pub fn is_local(file: &File) -> bool {
        fstatfs(file).is_ok_and(|it| LOCAL.contains(&it.filesystem_type()))
    }

    /// Reads into the page cache with no copy. Unlike `readahead`, it waits until that is done.
    pub fn load(file: &File, mut range: Range<u64>) -> io::Result<()> {
        let null = NULL.as_ref().ok_or(io::ErrorKind::NotFound)?;
        while let left @ 1.. = (range.end - range.start) as usize
            && rustix::fs::sendfile(null, file, Some(&mut range.start), left)? > 0
        {}
        Ok(())
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{File, Range, io};

    pub fn is_local(_: &File) -> bool {
        false
    }

    pub fn load(_: &File, _: Range<u64>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
