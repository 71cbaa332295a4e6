//! The files that a worker has lately opened.
//!
//! Before one is served again, the worker asks the kernel's cache of names whether it is still the
//! same, which never waits. Only a name that is asked for hundreds of times a second is checked less
//! often: once a millisecond.

use std::cell::RefCell;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::root::{self, Content, Found, Representation, Small, StaticFile};
use super::{cached, job, threads_of};
use crate::config::Encoding;
use crate::net::budget::{self, Charge, Level};
use crate::net::clock;
use crate::policy::compression::Accepted;
use crate::time::Time;

/// An unused file is let go after this long, and so is any that another machine may change. Others
/// are looked at for new compressed copies as often.
const KEPT_FOR: Duration = Duration::from_secs(5);
/// A file that is in use is then opened anew, which checks again that it lies under its root.
const KEPT_AT_MOST: Duration = Duration::from_secs(60);
/// For one worker, by [`weight`]. Past half of it, small files are kept open instead of in memory.
const MOST_KEPT: usize = 128 * 1024 * 1024;
/// More than an open file takes, which bounds their number too.
pub(super) const OPEN_WEIGHT: usize = 4 * 1024;
const MOST_ABSENT: usize = 256;
const BUSY_INTERVAL: Duration = Duration::from_millis(1);
/// A burst of fewer requests than this does not make a file busy.
const BURST: u128 = 200;

thread_local! {
    static RECENT: RefCell<Recent> = RefCell::default();
}

#[derive(Default)]
struct Recent {
    by_path: HashMap<Box<[u8]>, Entry>,
    weight: Charge,
    /// Names at the top of a root that lead nowhere, as an application's do beside a pool. Each has
    /// its uses since the last sweep, and when it was last seen to be absent.
    absent: HashMap<Box<[u8]>, (u128, Time)>,
    /// Those of the roots that have been found to be local since the last sweep.
    local_devices: Vec<u64>,
}

struct Entry {
    file: Rc<StaticFile>,
    weight: usize,
    opened: Time,
    uses: u128,
    /// When it was last seen to have no other compressed copies.
    complete: Time,
    /// When it was last seen to be the same: the file itself, and then each encoding's copy.
    checked: [Time; 4],
}

type FullPath = SmallVec<[u8; 256]>;

/// The two slashes keep one root's files apart from those of a root inside it.
fn full_path(root: &Path, name: &[u8]) -> FullPath {
    let mut path = FullPath::from_slice(root.as_os_str().as_bytes());
    path.push(b'/');
    path.extend_from_slice(name);
    path
}

/// What `name` leads to, if that can be told with no wait.
pub fn find(
    root: &Path,
    name: &[u8],
    accepted: Accepted,
    now: Time,
) -> Option<Found<Rc<StaticFile>>> {
    let path = full_path(root, name);
    RECENT.with_borrow_mut(|recent| {
        if let Some(entry) = recent.by_path.get_mut(&*path)
            && entry.is_current(&path, accepted, now)
        {
            return Some(Found::File(entry.file.clone()));
        }
        let first = memchr::memchr(b'/', &name[1..]).map_or(name.len(), |at| at + 1);
        let top = &path[..path.len() - name.len() + first];
        if recent.is_still_absent(top, now) {
            return Some(Found::Nothing(root::ABSENT));
        }
        let may_open = !budget::descriptors().reaches(Level::Short);
        let opened =
            may_open.then(|| root::open_cached(root, name, recent.small(), &recent.local_devices));
        let found = match opened.flatten() {
            Some(found) => found,
            None => match cached::look_up(&path)? {
                Found::File(_) => return None,
                Found::Folder => Found::Folder,
                Found::Nothing(cause) => Found::Nothing(cause),
            },
        };
        if matches!(found, Found::Nothing(_)) && recent.absent.len() < MOST_ABSENT && is_absent(top)
        {
            recent.absent.insert(top.into(), (0, now));
        }
        Some(recent.replace(&path, found, now))
    })
}

fn is_absent(path: &[u8]) -> bool {
    matches!(cached::look_up(path), Some(Found::Nothing(_)))
}

/// Has another thread open `name`, and keeps the file for [`find`].
pub async fn open(root: &Path, name: &[u8]) -> io::Result<Found<Rc<StaticFile>>> {
    let (path, opened) = (full_path(root, name), clock::now());
    let (threads, root, name) = (threads_of(root), root.to_owned(), name.to_owned());
    let small = RECENT.with_borrow(Recent::small);
    let found = job(threads, move || root::open(&root, &name, small)).await?;
    RECENT.with_borrow_mut(|recent| {
        if let Found::File(file) = &found
            && let Some(device) = file.local_device
            && !recent.local_devices.contains(&device)
        {
            recent.local_devices.push(device);
        }
        Ok(recent.replace(&path, found, opened))
    })
}

/// Forgets the files that are too old at `now`. At [`Time::NEVER`] they all are.
pub fn sweep(now: Time) {
    RECENT.with_borrow_mut(|recent| {
        recent.absent.clear();
        // A device's number may go to another mount.
        recent.local_devices.clear();
        let by_path = &mut recent.by_path;
        by_path.retain(|_, entry| match entry.file.local_device {
            Some(_) => now < (entry.checked[0] + KEPT_FOR).min(entry.opened + KEPT_AT_MOST),
            None => now < entry.opened + KEPT_FOR,
        });
        by_path.shrink_to(2 * by_path.len());
        (recent.weight).set(by_path.values().map(|entry| entry.weight).sum());
    });
}

impl Recent {
    fn is_still_absent(&mut self, top: &[u8], now: Time) -> bool {
        let Some((uses, checked)) = self.absent.get_mut(top) else {
            return false;
        };
        *uses += 1;
        if *uses <= BURST || now >= *checked + BUSY_INTERVAL {
            *checked = if is_absent(top) { now } else { Time::ZERO };
        }
        *checked != Time::ZERO
    }

    fn small(&self) -> Small {
        let (kept, descriptors) = (self.weight.bytes(), budget::descriptors());
        // Half of what large files may take is left to them.
        let may_open = descriptors.used < descriptors.limit / 4 && may_keep(kept + OPEN_WEIGHT);
        match kept > most_kept() / 2 && may_open {
            true => Small::LeftOpen,
            false => Small::InMemory,
        }
    }

    /// Puts what has been found in the place of what was kept.
    fn replace(
        &mut self,
        path: &[u8],
        found: Found<StaticFile>,
        opened: Time,
    ) -> Found<Rc<StaticFile>> {
        if let Some(old) = self.by_path.remove(path) {
            self.weight.set(self.weight.bytes() - old.weight);
        }
        match found {
            Found::File(file) => Found::File(self.keep(path, Rc::new(file), opened)),
            Found::Folder => Found::Folder,
            Found::Nothing(cause) => Found::Nothing(cause),
        }
    }

    fn keep(&mut self, path: &[u8], file: Rc<StaticFile>, opened: Time) -> Rc<StaticFile> {
        let copies = || file.compressed.iter().chain([&file.plain]);
        let weight = path.len() + copies().map(weight).sum::<usize>();
        let (total, descriptors) = (self.weight.bytes() + weight, budget::descriptors());
        let is_open = copies().any(|it| matches!(it.content, Content::Disk(_)));
        if may_keep(total) && (!is_open || descriptors.used < descriptors.limit / 2) {
            let entry = Entry {
                file: file.clone(),
                weight,
                opened,
                uses: 0,
                complete: opened,
                checked: [opened; 4],
            };
            self.by_path.insert(path.into(), entry);
            self.weight.set(total);
        }
        file
    }
}

fn most_kept() -> usize {
    MOST_KEPT.min(budget::memory().limit / 16)
}

fn may_keep(total_weight: usize) -> bool {
    total_weight <= most_kept() && budget::has_memory_to_spare()
}

/// About its bytes in memory.
fn weight(representation: &Representation) -> usize {
    match &representation.content {
        Content::Memory(data) => 1024 + data.len(),
        Content::Disk(_) => OPEN_WEIGHT,
    }
}

impl Entry {
    fn is_current(&mut self, path: &FullPath, accepted: Accepted, now: Time) -> bool {
        let look_up = |encoding| {
            let mut path = FullPath::from_slice(path);
            path.extend_from_slice(root::suffix(encoding));
            cached::look_up(&path)
        };
        if now > self.complete + KEPT_FOR {
            let is_known = |encoding| {
                (self.file.compressed.iter()).any(|it| it.description.encoding == encoding)
                    || matches!(look_up(encoding), Some(Found::Nothing(_)))
            };
            if !Encoding::ALL.iter().copied().map(Some).all(is_known) {
                return false;
            }
            self.complete = now;
        }
        self.uses += 1;
        let is_busy = self.uses > BURST + now.since(self.opened).as_millis();
        let mut is_same = |representation: &Representation| {
            let encoding = representation.description.encoding;
            let checked = &mut self.checked[encoding.map_or(0, |it| 1 + it as usize)];
            if is_busy && now < *checked + BUSY_INTERVAL {
                return true;
            }
            let is_same = matches!(
                look_up(encoding),
                Some(Found::File(stamp)) if Some(stamp) == representation.stamp
            );
            *checked = if is_same { now } else { Time::ZERO };
            is_same
        };
        let chosen = self.file.representation(accepted);
        is_same(&self.file.plain) && (chosen.description.encoding.is_none() || is_same(chosen))
    }
}
