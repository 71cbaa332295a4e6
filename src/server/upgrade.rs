//! Replacing the running binary.
//!
//! The old process starts the new one with its own command line, and with one end of a socket pair
//! as standard input. Over that:
//!
//! 1. The new process validates the file and says [`Word::Waiting`].
//! 2. The old one sends its sockets and state (see `handover`).
//! 3. The new one starts accepting, beside the old one, and says [`Word::Serving`].
//!
//! Only then does the old one stop accepting. Until then, a failure costs nothing.

use std::io::{self, BufReader, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process;
use std::time::Duration;

use futures_util::FutureExt;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};
use tracing::{error, info};

use super::commands::{Change, Command};
use super::handover::{Handover, Inheritance};
use super::{Error, Server, blocking, notify};
use crate::admin::control::{receive, send};

/// Set in the environment of a process that an upgrade starts.
const SUCCESSOR: &str = "EVENKEEL_SUCCESSOR";

/// How long either process waits for the other's next word.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Word {
    Waiting,
    Serving { version: String },
    Failed { styled: String, brief: String },
}

impl Server {
    pub(super) async fn upgrade(&mut self) -> Result<String, Error> {
        let old = std::process::id();
        info!("upgrading");
        let bequest = Handover::new(self);
        let outcome = match old {
            1 => Err("this is process 1, whose exit would end the container".into()),
            _ => blocking(|| start_successor(bequest)).await.flatten(),
        };
        match outcome {
            Ok((new, version)) => {
                notify(&[NotifyState::MainPid(new), NotifyState::Ready]);
                self.pass_on_signals(Pid::from_raw(new.cast_signed()));
                info!(successor = new, version, "upgraded");
                Ok(format!(
                    "upgraded: process {new} (evenkeel {version}) serves, and {old} is draining"
                ))
            }
            Err(error) => {
                error!(cause = error.to_string(), "upgrade failed; serving on");
                Err(error.then(&format!("the upgrade failed, and process {old} serves on")))
            }
        }
    }

    /// What was asked during the upgrade was meant for the service, not for one process.
    fn pass_on_signals(&mut self, successor: Pid) {
        while let Ok(Command { change, answer }) = self.inbox.try_recv() {
            if let Change::Reload = change {
                kill(successor, Signal::SIGHUP).ok();
                let passed_on = format!("passed on to the new process {successor}: see its log");
                answer.send(Err(passed_on.into())).ok();
            }
        }
        if self.stop.asked().now_or_never().is_some() {
            kill(successor, Signal::SIGTERM).ok();
        }
    }
}

/// Gives the process id and version of a successor that serves.
fn start_successor(bequest: Handover) -> Result<(u32, String), Error> {
    let (channel, theirs) = UnixStream::pair()?;
    be_patient(&channel)?;
    // The name that this process was started by, and not the file that it runs: that one may have
    // been deleted, or a link may lead to another by now.
    let mut words = std::env::args_os();
    let program = words.next().unwrap_or_default();
    let spawned = (process::Command::new(&program).args(words))
        .env(SUCCESSOR, "1")
        .stdin(OwnedFd::from(theirs))
        .spawn();
    let program = program.display();
    let mut child = spawned.map_err(|error| format!("cannot start {program}: {error}"))?;

    let mut heard = BufReader::new(&channel);
    let last_word = receive(&mut heard).and_then(|word| match word {
        Word::Waiting => {
            // A successor that gives up half-way has said why, and that is the better report.
            let sent = bequest.send(&channel);
            receive(&mut heard).or_else(|error| sent.and(Err(error)))
        }
        word => Ok(word),
    });
    if let Ok(Word::Serving { version }) = last_word {
        return Ok((child.id(), version));
    }
    child.kill()?;
    let status = child.wait()?;
    Err(match last_word {
        Ok(Word::Failed { styled, brief }) => Error::Relayed { styled, brief },
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            format!("{program} was silent for {PATIENCE:?}, and has been killed").into()
        }
        _ => format!("{program} ended before it served ({status})").into(),
    })
}

fn be_patient(channel: &UnixStream) -> io::Result<()> {
    channel.set_read_timeout(Some(PATIENCE))?;
    channel.set_write_timeout(Some(PATIENCE))
}

/// The process that this one is to replace.
pub struct Predecessor(UnixStream);

impl Predecessor {
    pub fn find() -> io::Result<Option<Predecessor>> {
        if std::env::var_os(SUCCESSOR).is_none() {
            return Ok(None);
        }
        let channel = io::stdin().as_fd().try_clone_to_owned()?.into();
        be_patient(&channel)?;
        Ok(Some(Predecessor(channel)))
    }

    pub fn inherit(&mut self) -> Result<Inheritance, Error> {
        let received = send(&self.0, &Word::Waiting).and_then(|()| Inheritance::receive(&self.0));
        received.map_err(|error| format!("cannot take over from the old process: {error}").into())
    }

    pub fn report(self, failure: Option<&Error>) {
        let version = env!("CARGO_PKG_VERSION").into();
        let word = failure.map_or(Word::Serving { version }, |why| Word::Failed {
            styled: why.styled(),
            brief: why.to_string(),
        });
        // If the predecessor has died, there is all the more reason to serve.
        send(&self.0, &word).ok();
    }
}
