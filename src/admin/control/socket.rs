//! Where the control socket is, and who may open it.
//!
//! By default it is in a folder that only its user can enter, under a name made from the
//! configuration file's path. When `admin.socket` puts it elsewhere, a link stands at the default
//! place. So a command needs nothing from the file's contents, which may be broken by then.
//! Further instances of a file that uses variables take numbered names.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::{AccessFlags, access, geteuid};
use socket2::{Domain, SockAddr, Socket, Type};
use xxhash_rust::xxh3::xxh3_64;

use super::ControlConnection;
use super::variables::variables;

/// What `RuntimeDirectory=evenkeel` gives a systemd service, whichever user it runs as.
const SERVICE_FOLDER: &str = "/run/evenkeel";

/// Of one file, for one user.
const MAX_INSTANCES: usize = 64;

/// A listening control socket. Its files stay until [`ControlSocket::remove`].
#[derive(Clone, Debug)]
pub struct ControlSocket {
    listener: Arc<UnixListener>,
    pub path: PathBuf,
    pub links: Vec<PathBuf>,
}

impl ControlSocket {
    /// Listens at `chosen`, or else at a default place for the configuration `file`. It blocks.
    pub fn open(file: &Path, chosen: Option<&Path>) -> io::Result<ControlSocket> {
        let folder = own_folder();
        // Or of two that start together, one could take the other's new socket for a stale one.
        let turn = folder.as_ref().ok().and_then(|it| fs::File::open(it).ok());
        turn.iter().for_each(|folder| drop(folder.lock()));
        let defaults = folder.map(|folder| places(&folder, &FilePaths::resolve(file)));
        let (mut socket, others) = match chosen {
            Some(chosen) => {
                let socket = ControlSocket::at(std::path::absolute(chosen)?)?;
                (socket, defaults.unwrap_or_default())
            }
            None => {
                let mut places = defaults?;
                let place = places.remove(0);
                // With no variable in the file, no command could ask for a second instance.
                match variables(file).is_empty() {
                    true => (ControlSocket::at(place)?, places),
                    false => (first_free(&place, ControlSocket::at)?, places),
                }
            }
        };
        let link = |link: PathBuf| {
            let left_by_a_crash = fs::read_link(&link).is_ok_and(|target| target == socket.path);
            if !left_by_a_crash {
                vacate(&link).and_then(|()| symlink(&socket.path, &link))?;
            }
            Ok(link)
        };
        // A link is a convenience.
        socket.links = (others.iter().flat_map(|place| first_free(place, link))).collect();
        Ok(socket)
    }

    /// Listens beside this socket, under a name that is this process's alone. It blocks.
    pub fn open_beside(&self) -> io::Result<ControlSocket> {
        ControlSocket::at(
            self.path
                .with_added_extension(std::process::id().to_string()),
        )
    }

    fn at(path: PathBuf) -> io::Result<ControlSocket> {
        Ok(ControlSocket {
            listener: Arc::new(listen(&path).map_err(|error| at(&path, error))?),
            path,
            links: Vec::new(),
        })
    }

    /// Takes over a predecessor's socket, with its files.
    pub fn adopt(listener: OwnedFd, path: PathBuf, links: Vec<PathBuf>) -> ControlSocket {
        ControlSocket {
            listener: Arc::new(listener.into()),
            path,
            links,
        }
    }

    /// Gives each new connection to `serve`, until the future is dropped.
    pub fn accept<F: Fn(ControlConnection)>(
        &self,
        serve: F,
    ) -> io::Result<impl Future<Output = ()> + use<F>> {
        let listener = tokio::net::UnixListener::from_std(self.listener.try_clone()?)?;
        Ok(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => serve(ControlConnection(stream)),
                    // Out of descriptors. The command waits in the queue.
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        })
    }

    /// Removes its files, and so blocks.
    pub fn remove(self) {
        for path in self.links.iter().chain([&self.path]) {
            // What cannot be removed is stale, and the next start replaces it.
            fs::remove_file(path).ok();
        }
    }
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

/// Every default path at which a proxy for `file` may be, and whether it is a first instance's.
pub fn default_paths(file: &FilePaths) -> impl Iterator<Item = (PathBuf, bool)> {
    let trusted = |folder: &PathBuf| folder == SERVICE_FOLDER || !is_foreign(folder);
    let folders = user_folders().chain([SERVICE_FOLDER.into()]);
    let places = folders.filter(trusted).flat_map(|it| places(&it, file));
    places.flat_map(|place| (0..MAX_INSTANCES).map(move |n| (numbered(&place, n), n == 0)))
}

fn numbered(place: &Path, instance: usize) -> PathBuf {
    match instance {
        0 => place.into(),
        _ => place.with_extension(format!("{instance}.sock")),
    }
}

/// Calls `take` with each of the place's names, until one is not in use.
fn first_free<T>(place: &Path, take: impl Fn(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let in_use = |error: &io::Error| {
        matches!(
            error.kind(),
            ErrorKind::AddrInUse | ErrorKind::AlreadyExists
        )
    };
    let mut outcomes = (0..MAX_INSTANCES).map(|instance| take(numbered(place, instance)));
    let free = outcomes.find(|outcome| !outcome.as_ref().is_err_and(in_use));
    free.unwrap_or_else(|| Err(io::Error::other("too many proxies run with this file")))
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    let address = SockAddr::unix(path)?;
    vacate(path)?;
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.bind(&address)?;
    // Nobody can connect before `listen`, so the umask's permissions are never in force.
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    socket.listen(128)?;
    socket.set_nonblocking(true)?;
    Ok(socket.into())
}

/// Removes a stale socket or a link to one, and nothing else.
fn vacate(path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path).is_err() {
        return Ok(());
    }
    if fs::metadata(path).is_ok_and(|found| !found.file_type().is_socket()) {
        return Err(io::Error::other("something else is there"));
    }
    match UnixStream::connect(path) {
        Ok(_) => Err(io::Error::new(
            ErrorKind::AddrInUse,
            "a running proxy is using it",
        )),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(error),
        Err(_) => fs::remove_file(path),
    }
}

/// A configuration file's absolute path as it was written, then where its links lead, if elsewhere.
pub struct FilePaths(Vec<PathBuf>);

impl FilePaths {
    /// Touches no file, and so follows no link.
    pub fn as_written(file: &Path) -> FilePaths {
        let mut written = PathBuf::new();
        for part in std::path::absolute(file).unwrap_or_default().components() {
            match part {
                Component::ParentDir => drop(written.pop()),
                part => written.push(part),
            }
        }
        FilePaths(vec![written])
    }

    /// Each of the paths by itself.
    pub fn each(self) -> impl Iterator<Item = FilePaths> {
        self.0.into_iter().map(|path| FilePaths(vec![path]))
    }

    pub fn resolve(file: &Path) -> FilePaths {
        let FilePaths(mut paths) = FilePaths::as_written(file);
        paths.extend(file.canonicalize());
        paths.dedup();
        FilePaths(paths)
    }
}

fn places(folder: &Path, FilePaths(paths): &FilePaths) -> Vec<PathBuf> {
    let place = |path: &PathBuf| {
        let hash = xxh3_64(path.as_os_str().as_encoded_bytes());
        folder.join(format!("{hash:016x}.sock"))
    };
    paths.iter().map(place).collect()
}

/// The last two are fixed, for a command whose environment is not the proxy's, as under cron.
fn user_folders() -> impl Iterator<Item = PathBuf> {
    let user = geteuid();
    let session = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let session = session.filter(|folder| folder.is_absolute());
    let fixed = [
        format!("/run/user/{user}/evenkeel").into(),
        format!("/tmp/evenkeel-{user}").into(),
    ];
    let session = session.map(|folder| folder.join("evenkeel"));
    session.into_iter().chain(fixed)
}

/// Whether `folder` exists, and somebody else could have put a socket in it.
fn is_foreign(folder: &Path) -> bool {
    fs::symlink_metadata(folder).is_ok_and(|found| {
        !found.is_dir() || found.uid() != geteuid().as_raw() || found.mode() & 0o022 != 0
    })
}

fn own_folder() -> io::Result<PathBuf> {
    let service = Path::new(SERVICE_FOLDER);
    // A container's root may be read-only.
    if access(service, AccessFlags::W_OK).is_ok() && !is_foreign(service) {
        return Ok(service.into());
    }
    let mut failure = ErrorKind::NotFound.into();
    for folder in user_folders() {
        let error = match DirBuilder::new().mode(0o700).create(&folder) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => error,
            _ if is_foreign(&folder) => io::Error::other("another user can write there"),
            _ => return Ok(folder),
        };
        failure = at(&folder, error);
    }
    Err(failure)
}

fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
