//! The proxy's side of the commands. Questions are answered at once; changes wait their turn.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{Error, Source, backends, blocking};
use crate::admin::control::{BackendName, Caller, ControlSocket, Reply, Request};
use crate::admin::{self, State};
use crate::config::Config;

const REQUEST_PATIENCE: Duration = Duration::from_secs(10);

pub const SOCKET_NEEDS_RESTART: &str = "changing `admin.socket` needs a restart";

#[derive(Clone)]
pub enum Change {
    Reload,
    Preview,
    SetDrained(BackendName, bool),
    Upgrade,
}

pub struct Command {
    pub change: Change,
    pub answer: oneshot::Sender<Result<String, Error>>,
}

/// Where commands and signals come in.
#[derive(Clone)]
pub struct CommandSender {
    state: Arc<State>,
    inbox: mpsc::UnboundedSender<Command>,
    /// Each caller holds a receiver.
    callers: watch::Sender<()>,
}

impl CommandSender {
    pub fn new(state: Arc<State>) -> (CommandSender, mpsc::UnboundedReceiver<Command>) {
        let (inbox, queue) = mpsc::unbounded_channel();
        let commands = CommandSender {
            state,
            inbox,
            callers: watch::Sender::new(()),
        };
        (commands, queue)
    }

    pub async fn ask(&self, change: Change) -> Result<String, Error> {
        let (answer, answered) = oneshot::channel();
        self.inbox.send(Command { change, answer }).ok();
        let gone = |_| "that process is shutting down, and takes no more changes".into();
        answered.await.map_err(gone).flatten()
    }

    pub async fn is_unvisited(&self) {
        self.callers.closed().await;
    }

    pub async fn receive(self, listener: UnixListener) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of descriptors. The command waits in the queue.
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let (commands, present) = (self.clone(), self.callers.subscribe());
            // A command that has left needs no answer.
            spawn_local(async move { drop((commands.attend(Caller(stream)).await, present)) });
        }
    }

    async fn attend(&self, mut caller: Caller) -> io::Result<()> {
        let outcome = match timeout(REQUEST_PATIENCE, caller.request()).await? {
            Ok(request) => self.carry_out(request, &mut caller).await,
            Err(error) => {
                let version = env!("CARGO_PKG_VERSION");
                Err(format!("the proxy, version {version}, has no such command: {error}").into())
            }
        };
        let reply = outcome.map_or_else(|error| Reply::Failed(error.styled()), Reply::Done);
        caller.reply(reply).await
    }

    async fn carry_out(&self, request: Request, caller: &mut Caller) -> Result<String, Error> {
        let state = self.state.clone();
        match request {
            Request::Status { json: false } => blocking(move || state.status().table()).await,
            Request::Status { json: true } => {
                let json = blocking(move || serde_json::to_string_pretty(&state.status())).await?;
                Ok(json.map_err(io::Error::from)?)
            }
            Request::Explain(question) => Ok(admin::explain(&state.snapshot(), &question)?),
            Request::Reload { dry_run: false } => self.ask(Change::Reload).await,
            Request::Reload { dry_run: true } => self.ask(Change::Preview).await,
            Request::Upgrade => self.ask(Change::Upgrade).await,
            Request::Enable { backend } => self.ask(Change::SetDrained(backend, false)).await,
            Request::Drain { backend, wait } => {
                let begun = self.ask(Change::SetDrained(backend.clone(), true)).await?;
                if !wait {
                    return Ok(begun);
                }
                caller.reply(Reply::Progress(begun)).await?;
                let pool = backends::find_pool(&state.snapshot(), &backend.pool)?;
                backends::wait_until_drained(pool, &backend, caller).await
            }
        }
    }
}

/// A successor keeps its predecessor's socket, so that commands find one or the other throughout.
pub fn open_socket(
    source: &Source,
    config: &Config,
    inherited: Option<ControlSocket>,
) -> Result<Option<ControlSocket>, Error> {
    let Some(file) = source.file() else {
        return Ok(None);
    };
    let chosen = config.admin.socket.as_deref();
    if let Some(inherited) = inherited {
        return match chosen.map(std::path::absolute).transpose()? {
            Some(path) if path != inherited.path => Err(SOCKET_NEEDS_RESTART.into()),
            _ => Ok(Some(inherited)),
        };
    }
    match ControlSocket::open(file, chosen) {
        Ok(socket) => Ok(Some(socket)),
        Err(error) if chosen.is_some() => Err(format!("cannot open `admin.socket` {error}").into()),
        // A read-only container, or a second instance of one file, can serve without commands.
        Err(error) => {
            let error = error.to_string();
            warn!(
                error,
                "no control socket: only signals reach this process; set `admin.socket`"
            );
            Ok(None)
        }
    }
}
