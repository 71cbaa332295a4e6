//! Calls that the kernel answers from memory, or else fails. They never wait for a disk or a server,
//! so a worker may make them.

pub use system::{look_up, open_file, open_folder, read_at};

#[cfg(target_os = "linux")]
mod system {
    use std::fs::File;
    use std::io::{self, IoSliceMut};
    use std::os::fd::OwnedFd;
    use std::path::Path;

    use rustix::fs::*;
    use rustix::io::{Errno, ReadWriteFlags, preadv2};

    use crate::disk::root::{ABSENT, FILE, Found};
    use crate::stamp::Stamp;

    fn locate(path: impl rustix::path::Arg) -> Result<(OwnedFd, Statx), Errno> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let found = openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED)?;
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let status = statx(&found, c"", flags, StatxFlags::BASIC_STATS)?;
        Ok((found, status))
    }

    /// It follows any link, so it can only confirm a file that has been opened properly.
    pub fn look_up(path: &[u8]) -> Option<Found<Stamp>> {
        let status = match locate(path) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Some(Found::Nothing(ABSENT)),
            found => found.ok()?.1,
        };
        Some(match FileType::from_raw_mode(status.stx_mode.into()) {
            FileType::Directory => Found::Folder,
            _ => Found::File((&status).into()),
        })
    }

    /// With its device.
    pub fn open_folder(path: &Path) -> Option<(OwnedFd, u64)> {
        let (folder, status) = locate(path).ok()?;
        Some((folder, makedev(status.stx_dev_major, status.stx_dev_minor)))
    }

    /// `folder` must be on a local file system. No link is followed, and no mount entered.
    pub fn open_file(folder: &OwnedFd, name: &Path) -> io::Result<File> {
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        match openat2(
            folder,
            name,
            FILE,
            Mode::empty(),
            within | ResolveFlags::CACHED,
        ) {
            Ok(file) => Ok(file.into()),
            Err(Errno::NOENT) => Err(io::ErrorKind::NotFound.into()),
            Err(_) => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    /// Fills all of `room`, or fails.
    pub fn read_at(file: &File, room: &mut [u8], offset: u64) -> io::Result<()> {
        let (wanted, room) = (room.len(), &mut [IoSliceMut::new(room)]);
        match preadv2(file, room, offset, ReadWriteFlags::NOWAIT)? == wanted {
            true => Ok(()),
            false => Err(io::ErrorKind::WouldBlock.into()),
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::fs::File;
    use std::io;
    use std::os::fd::OwnedFd;
    use std::path::Path;

    pub fn look_up(_: &[u8]) -> Option<crate::disk::Found<crate::stamp::Stamp>> {
        None
    }

    pub fn open_folder(_: &Path) -> Option<(OwnedFd, u64)> {
        None
    }

    pub fn open_file(_: &OwnedFd, _: &Path) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn read_at(_: &File, _: &mut [u8], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
