//! Opening a site's file, and the compressed copies beside it.
//!
//! Nothing outside the root is opened, even while links change: the kernel is never left to follow
//! one. A name with a link in it is resolved and checked first, and then opened link-free.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;

use super::file::{DiskFile, is_local};
use super::recent::OPEN_WEIGHT;
use super::{cached, threads_of};
use crate::config::Encoding;
use crate::policy::compression::Accepted;
use crate::policy::files::{self, Description};
use crate::stamp::Stamp;

/// A file up to this size is read whole. A larger one is cheaper to send from the page cache.
const LARGEST_IN_MEMORY: u64 = 32 * 1024;
/// A compressed copy that is older than its file by more than this was made of an earlier one.
const OLDEST_COPY: i64 = 2;
/// File times move in ticks, so a second change this soon after the first may not show in them.
const CLOCK_TICK: Duration = Duration::from_millis(20);

#[cfg(target_os = "linux")]
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::PATH);
#[cfg(not(target_os = "linux"))]
const FOLDER: OFlags = OFlags::DIRECTORY;
/// A FIFO would otherwise wait for a writer.
pub const FILE: OFlags = (OFlags::NONBLOCK.union(OFlags::NOCTTY)).union(OFlags::CLOEXEC);

/// What a name leads to.
pub enum Found<F> {
    File(F),
    Folder,
    /// Nothing that may be served, and why.
    Nothing(&'static str),
}

pub const ABSENT: &str = "there is no such file";

/// Where a small file's content is to be, once it has been read for its tag.
#[derive(Clone, Copy, PartialEq)]
pub enum Small {
    InMemory,
    /// Only if it is local.
    LeftOpen,
}

/// A file as it was when it was opened.
pub struct StaticFile {
    pub plain: Representation,
    /// The smallest first.
    pub(super) compressed: Vec<Representation>,
    /// Its root's device, if only this machine can change it.
    pub(super) local_device: Option<u64>,
}

pub struct Representation {
    pub description: Description,
    pub content: Content,
    /// `None` if it had only just changed.
    pub(super) stamp: Option<Stamp>,
}

pub enum Content {
    Memory(Bytes),
    Disk(Arc<DiskFile>),
}

impl StaticFile {
    /// The one that suits a client best, and of equals the smallest.
    pub fn representation(&self, accepted: Accepted) -> &Representation {
        let encoding = |it: &Representation| it.description.encoding;
        let best = accepted.best(self.compressed.iter().filter_map(encoding));
        (self.compressed.iter().find(|it| encoding(it) == best)).unwrap_or(&self.plain)
    }

    pub fn varies(&self) -> bool {
        !self.compressed.is_empty()
    }
}

/// What the name of a compressed copy adds to its file's.
pub fn suffix(encoding: Option<Encoding>) -> &'static [u8] {
    match encoding {
        None => b"",
        Some(Encoding::Zstd) => b".zst",
        Some(Encoding::Brotli) => b".br",
        Some(Encoding::Gzip) => b".gz",
    }
}

/// It blocks.
pub fn open_folder(path: &Path) -> io::Result<OwnedFd> {
    let flags = FOLDER | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?)
}

/// It blocks. `name` is one that [`files::name`] has given. An error is the machine's, not the name's.
pub fn open(path: &Path, name: &[u8], small: Small) -> io::Result<Found<StaticFile>> {
    let folder = match open_folder(path) {
        Ok(folder) => File::from(folder),
        Err(error) => return nothing(error),
    };
    let device = folder.metadata()?.dev();
    let root = Root {
        path,
        local_device: is_local(&folder).then_some(device),
        folder: folder.into(),
        may_wait: true,
        small,
    };
    root.open(name)
}

/// The same with no wait, if the root is on one of `local_devices`, and the kernel has all that is
/// needed in memory.
pub fn open_cached(
    path: &Path,
    name: &[u8],
    small: Small,
    local_devices: &[u64],
) -> Option<Found<StaticFile>> {
    let (folder, device) = cached::open_folder(path).filter(|it| local_devices.contains(&it.1))?;
    let root = Root {
        path,
        folder,
        local_device: Some(device),
        may_wait: false,
        small,
    };
    root.open(name).ok()
}

struct Root<'a> {
    path: &'a Path,
    folder: OwnedFd,
    local_device: Option<u64>,
    may_wait: bool,
    small: Small,
}

impl Root<'_> {
    fn open(&self, name: &[u8]) -> io::Result<Found<StaticFile>> {
        let find = |encoding| {
            let name = [&name[1..], suffix(encoding)].concat();
            (self.open_beneath(Path::new(OsStr::from_bytes(&name)))).or_else(nothing)
        };
        let (file, metadata) = match find(None)? {
            Found::File(found) => found,
            Found::Folder => return Ok(Found::Folder),
            Found::Nothing(cause) => return Ok(Found::Nothing(cause)),
        };
        let modified = (metadata.modified()?).clamp(UNIX_EPOCH, SystemTime::now().max(UNIX_EPOCH));
        let describe = |encoding| Description::new(name, encoding, modified);
        let mut compressed = Vec::new();
        for &encoding in Encoding::ALL {
            if let Found::File((copy, of_copy)) = find(Some(encoding))?
                && of_copy.mtime().saturating_add(OLDEST_COPY) >= metadata.mtime()
            {
                compressed.push(self.represent(copy, &of_copy, describe(Some(encoding)))?);
            }
        }
        compressed.sort_by_key(|it| it.description.length);
        Ok(Found::File(StaticFile {
            local_device: self.local_device.filter(|_| self.is_local(&file)),
            plain: self.represent(file, &metadata, describe(None))?,
            compressed,
        }))
    }

    /// What was opened with no wait is on the root's own file system.
    fn is_local(&self, file: &File) -> bool {
        !self.may_wait || is_local(file)
    }

    fn represent(
        &self,
        file: File,
        metadata: &Metadata,
        mut description: Description,
    ) -> io::Result<Representation> {
        let changed = Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
        let is_settled = (UNIX_EPOCH.elapsed()).is_ok_and(|now| now.abs_diff(changed) > CLOCK_TICK);
        let data = if metadata.len() <= LARGEST_IN_MEMORY {
            let mut data = Vec::with_capacity(metadata.len() as usize);
            if self.may_wait {
                (&file).take(metadata.len()).read_to_end(&mut data)?;
            } else {
                data.resize(metadata.len() as usize, 0);
                cached::read_at(&file, &mut data, 0)?;
            }
            // By content, which is right even where a build gives all of its files one date.
            description.identify(xxhash_rust::xxh3::xxh3_64(&data), data.len() as u64);
            Some(data)
        } else {
            let seconds = (metadata.mtime() as u64).wrapping_mul(1_000_000_000);
            let nanoseconds = seconds.wrapping_add(metadata.mtime_nsec() as u64);
            description.identify(nanoseconds, metadata.len());
            None
        };
        // The tag and the length hold for an open file only while its stamp does.
        let stays_open = || {
            self.small == Small::LeftOpen
                && metadata.len() >= OPEN_WEIGHT as u64
                && is_settled
                && self.is_local(&file)
        };
        let content = if let Some(data) = data.filter(|_| !stays_open()) {
            Content::Memory(data.into())
        } else {
            let is_local = self.is_local(&file);
            Content::Disk(Arc::new(DiskFile::new(
                file,
                is_local,
                threads_of(self.path),
            )))
        };
        Ok(Representation {
            description,
            content,
            stamp: is_settled.then(|| metadata.into()),
        })
    }

    fn open_beneath(&self, name: &Path) -> io::Result<Found<(File, Metadata)>> {
        let file = match self
            .may_wait
            .then(|| open_without_links(&self.folder, name))
        {
            None => cached::open_file(&self.folder, name)?,
            Some(Err(Errno::LOOP | Errno::NOTDIR)) => {
                let target = self.path.join(name).canonicalize()?;
                let Ok(inside) = target.strip_prefix(self.path.canonicalize()?) else {
                    return Ok(Found::Nothing("a link leads out of the root"));
                };
                // Kubernetes mounts each file of a volume as a link into a folder such as `..data`.
                let mut names = inside.iter().map(OsStr::as_bytes);
                if names.next_back().is_some_and(files::is_hidden)
                    || names.any(|name| files::is_hidden(name) && !name.starts_with(b".."))
                {
                    return Ok(Found::Nothing("a link leads to a dot file"));
                }
                open_without_links(&self.folder, inside)?
            }
            Some(opened) => opened?,
        };
        let metadata = file.metadata()?;
        Ok(match metadata.file_type() {
            kind if kind.is_file() => Found::File((file, metadata)),
            kind if kind.is_dir() => Found::Folder,
            _ => Found::Nothing("it is not a regular file"),
        })
    }
}

fn open_without_links(root: &OwnedFd, name: &Path) -> Result<File, Errno> {
    let (mut names, mut folder) = (name.iter(), None);
    let last = names.next_back().unwrap_or(".".as_ref());
    let open = |folder: Option<&OwnedFd>, name: &OsStr, flags: OFlags| {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        openat(folder.unwrap_or(root), name, flags, Mode::empty())
    };
    for name in names {
        folder = Some(open(folder.as_ref(), name, FOLDER)?);
    }
    open(folder.as_ref(), last, FILE).map(File::from)
}

fn nothing<F>(error: io::Error) -> io::Result<Found<F>> {
    use ErrorKind::*;
    Ok(Found::Nothing(
        match (error.kind(), Errno::from_io_error(&error)) {
            (NotFound | NotADirectory | InvalidFilename, _) => ABSENT,
            (PermissionDenied, _) => "the proxy's user may not read it",
            (_, Some(Errno::LOOP)) => "its links form a loop",
            (_, Some(Errno::NXIO)) => "it is not a regular file",
            _ => return Err(error),
        },
    ))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_worker_opens_only_what_has_no_link_on_a_device_that_it_knows() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        // Some file systems remember no absent name, and have no read that cannot wait.
        for name in ["a", "a.gz", "a.br", "a.zst"] {
            let file = File::create(root.join(name)).unwrap();
            file.set_len(LARGEST_IN_MEMORY + 1).unwrap();
        }
        symlink("a", root.join("link")).unwrap();
        symlink(".", root.join("here")).unwrap();
        let device = [root.metadata().unwrap().dev()];
        for (name, devices, is_opened) in [
            ("/a", &device[..], true),
            ("/a", &[], false),
            ("/link", &device, false),
            ("/here/a", &device, false),
        ] {
            assert!(matches!(
                open(root, name.as_bytes(), Small::InMemory),
                Ok(Found::File(_))
            ));
            let found = open_cached(root, name.as_bytes(), Small::InMemory, devices);
            assert_eq!(found.is_some(), is_opened, "{name}");
            assert!(found.is_none_or(|it| matches!(it, Found::File(file) if file.varies())));
        }
    }

    #[test]
    fn a_small_file_has_one_tag_wherever_it_is_kept() {
        // One that has not just changed.
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let [in_memory, left_open] = [Small::InMemory, Small::LeftOpen].map(|small| {
            let Ok(Found::File(file)) = open(root, b"/README.md", small) else {
                panic!("it is not found");
            };
            let is_open = matches!(file.plain.content, Content::Disk(_));
            assert_eq!(
                is_open,
                small == Small::LeftOpen && file.local_device.is_some()
            );
            file.plain.description
        });
        assert_eq!(in_memory, left_open);
    }
}
