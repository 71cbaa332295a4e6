//! Which running proxy a command is meant for.
//!
//! Several can run from one file, with different values for its `${NAME}`s. The command's own
//! environment then chooses among them, and it never guesses.

use std::collections::BTreeMap;
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::socket::{FilePaths, default_paths};
use super::variables::{Variables, variables};
use super::{Reply, Request, receive, send};
use crate::config;
use crate::proxy::Snapshot;

/// How long the file gets to be read, before a proxy is looked for without it.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// How long an instance has to say which it is.
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(5);

/// An instance's answer to [`Request::Identify`].
#[derive(Serialize, Deserialize)]
pub struct Identity {
    pid: u32,
    listen: Vec<String>,
    /// The variables whose values are not the command's.
    differs_in: Vec<String>,
}

impl Identity {
    pub fn own(snapshot: &Snapshot, mut commands: Variables) -> Identity {
        commands.retain(|name, value| std::env::var(name).ok() != *value);
        let listen = snapshot.frontends.iter().flat_map(|it| &it.settings.listen);
        Identity {
            pid: std::process::id(),
            listen: listen.map(ToString::to_string).collect(),
            differs_in: commands.into_keys().collect(),
        }
    }
}

/// Why a command reached no proxy, in words.
pub enum NotConnected {
    /// None runs with the file.
    NoProxy(String),
    Other(String),
}

/// What a configuration file says about the proxy that runs with it.
struct Clues {
    paths: FilePaths,
    /// `admin.socket`.
    chosen: Option<PathBuf>,
}

/// Connects to the proxy that serves `file`, even if that file hangs. The error says where it
/// looked, or whom it found.
pub fn connect(file: &Path) -> Result<UnixStream, NotConnected> {
    let read = start_reading(file, |path| Clues {
        paths: FilePaths::resolve(path),
        chosen: config::admin_socket(path),
    });
    if let Ok(clues) = read.recv_timeout(READ_TIMEOUT) {
        return find(file, clues);
    }
    let unread = Clues {
        paths: FilePaths::as_written(file),
        chosen: None,
    };
    find(file, unread).or_else(|failure| find(file, read.recv().map_err(|_| failure)?))
}

/// On a thread of its own, as the file may hang.
fn start_reading<T: Send + 'static>(file: &Path, read: fn(&Path) -> T) -> mpsc::Receiver<T> {
    let ((sender, outcome), path) = (mpsc::channel(), file.to_owned());
    std::thread::spawn(move || sender.send(read(&path)).ok());
    outcome
}

fn find(file: &Path, clues: Clues) -> Result<UnixStream, NotConnected> {
    let (mut search, chosen) = (Search::default(), clues.chosen.as_deref());
    if let Some(stream) = chosen.and_then(|path| search.try_at(path, true)) {
        return Ok(stream);
    }
    let mut running = BTreeMap::new();
    // Instances that were started through other links to the file count only if none was through this.
    for file in clues.paths.each() {
        for (path, is_first) in default_paths(&file) {
            if let Some(stream) = search.try_at(&path, is_first) {
                running.insert(path.canonicalize().unwrap_or(path), stream);
            }
        }
        if !running.is_empty() {
            break;
        }
    }
    // With `admin.socket` leading nowhere, even a lone proxy may be another instance.
    if running.is_empty() || (running.len() == 1 && chosen.is_none()) {
        let only = running.into_values().next();
        return only.ok_or_else(|| search.verdict(file));
    }
    let variables = start_reading(file, variables).recv_timeout(READ_TIMEOUT);
    let path = choose(file, running, variables.unwrap_or_default()).map_err(NotConnected::Other)?;
    (search.try_at(&path, true)).ok_or_else(|| search.verdict(file))
}

/// The one instance that has the command's values, or else the one that has those which it sets.
fn choose(
    file: &Path,
    running: BTreeMap<PathBuf, UnixStream>,
    variables: Variables,
) -> Result<PathBuf, String> {
    let identify = |(path, stream)| (path, identify(stream, &variables));
    let instances = Vec::from_iter(running.into_iter().map(identify));
    let is_unset = |name: &String| variables.get(name).is_none_or(Option::is_none);
    let tolerances: [&dyn Fn(&String) -> bool; 2] = [&|_| false, &is_unset];
    for tolerated in tolerances {
        // One that does not answer might be any.
        let fits = |identity: &Option<Identity>| {
            (identity.as_ref()).is_none_or(|it| it.differs_in.iter().all(tolerated))
        };
        match &Vec::from_iter(instances.iter().filter(|(_, it)| fits(it)))[..] {
            [(path, identity)] if identity.is_some() || instances.len() == 1 => {
                return Ok(path.clone());
            }
            _ => {}
        }
    }
    let lines = instances.iter().map(|(path, identity)| {
        let Some(it) = identity else {
            return format!("\n  {}: does not say which it is", path.display());
        };
        let environment = match it.differs_in.is_empty() {
            true => "the same values".into(),
            false => format!("another {}", it.differs_in.join(", ")),
        };
        let (pid, listen, path) = (it.pid, it.listen.join(", "), path.display());
        format!("\n  {path}: process {pid} on {listen}, with {environment}")
    });
    Err(format!(
        "this environment singles out no proxy that runs with {}; set the file's variables as for \
         the one that you mean, or give each its own `admin.socket`:{}",
        file.display(),
        String::from_iter(lines),
    ))
}

fn identify(stream: UnixStream, variables: &Variables) -> Option<Identity> {
    stream.set_read_timeout(Some(IDENTIFY_TIMEOUT)).ok()?;
    let variables = variables.clone();
    send(&stream, &Request::Identify { variables }).ok()?;
    match receive(BufReader::new(stream)).ok()? {
        Reply::Done(json) => serde_json::from_str(&json).ok(),
        _ => None,
    }
}

/// The places where no proxy answered, and why.
#[derive(Default)]
struct Search(Vec<(PathBuf, io::Error)>);

impl Search {
    /// A place with nothing in it is noted only if `usual`.
    fn try_at(&mut self, path: &Path, usual: bool) -> Option<UnixStream> {
        let error = match UnixStream::connect(path) {
            Ok(stream) => return Some(stream),
            Err(error) => error,
        };
        let notable = usual || error.kind() == ErrorKind::ConnectionRefused;
        if notable && !self.0.iter().any(|(noted, _)| noted == path) {
            self.0.push((path.into(), error));
        }
        None
    }

    fn verdict(&self, file: &Path) -> NotConnected {
        let lines = self.0.iter().map(|(path, error)| {
            let found = match error.kind() {
                ErrorKind::NotFound => String::new(),
                ErrorKind::ConnectionRefused => " (left by a proxy that has exited)".into(),
                _ => format!(" ({error})"),
            };
            format!("\n  {}{found}", path.display())
        });
        let (file, looked) = (file.display(), String::from_iter(lines));
        let denied = (self.0.iter()).any(|(_, error)| error.kind() == ErrorKind::PermissionDenied);
        let looked = format!("looked for its socket at{looked}");
        match denied {
            true => NotConnected::Other(format!(
                "only the user who runs the proxy for {file} can control it; {looked}"
            )),
            false => NotConnected::NoProxy(format!(
                "no proxy is running with {file} as this user; {looked}"
            )),
        }
    }
}
