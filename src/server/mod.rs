//! The running process: its start, the changes that it goes through, and its end.
//!
//! The control thread runs reloads and upgrades one at a time, in [`Server::serve`]. Signals,
//! commands, probes, drains and discovery are tasks beside that loop, so they go on while it waits.
//! The thread touches no file: see [`crate::blocking`].
//!
//! A module imports only from those above it.

// What the parts are made of.
mod changes;
mod error;
mod service_manager;
mod stop;
mod watch;

mod listeners;

mod capacity;

mod source;

mod plans;

mod offline;

// The parts.
mod accept;
mod eviction;
mod packets;
mod pools;
mod quic;
mod workers;

mod service;

mod drain;
mod tail;

mod readiness;

mod fleet;

mod commands;

// What is done to them.
mod handover;
mod reload;
mod shutdown;
mod signals;

mod upgrade;

use std::time::Duration;

use sd_notify::NotifyState;
use tokio::runtime::{Builder, LocalOptions};
use tracing::error;

use crate::telemetry::Logs;
use crate::upstream::discovery::Sources;
use capacity::Capacity;
pub use changes::counted;
use commands::{Commands, Operation, QueuedOperation};
pub use error::Error;
use handover::Handover;
pub use offline::explain;
use reload::Reloader;
use service::Service;
use service_manager::notify;
use shutdown::Cause;
use signals::Signals;
pub use source::{CheckedConfig, ConfigSource};
use stop::Stop;
use upgrade::Predecessor;

/// A thread that has read the settings keeps its share of their pages until it ends, or works again.
/// This is longer than the pause between two looks at the files, which then need no new thread.
const IDLE_THREAD_TIMEOUT: Duration = Duration::from_millis(1500);

/// Serves until a signal or an upgrade ends it. It blocks the calling thread.
pub fn run(source: ConfigSource) -> Result<(), Error> {
    if upgrade::detach()? {
        return Ok(());
    }
    let runtime = (Builder::new_current_thread().enable_all())
        .thread_keep_alive(IDLE_THREAD_TIMEOUT)
        .build_local(LocalOptions::default())?;
    let mut logs = None;
    let outcome = runtime.block_on(async {
        let (signals, stop) = Signals::catch()?;
        let predecessor = Predecessor::find()?;
        let starting = Server::new(source, predecessor.as_ref(), stop.clone(), &mut logs);
        let mut server = match (stop.unless_asked(starting).await, &predecessor) {
            (None, _) => return Ok(()),
            (Some(Err(error)), Some(predecessor)) => {
                predecessor.report(Err(&error));
                // Standard error is the service's log, so only the command gets the excerpts.
                return Err(error.to_string().into());
            }
            (Some(server), _) => server?,
        };
        signals.route(&server.commands, &server.service.logs);
        server.service.begin().await;
        match predecessor {
            Some(predecessor) => predecessor.report(Ok(&server.service)),
            None => notify(&[NotifyState::Ready]).await,
        }
        let cause = server.serve().await;
        shutdown::shut_down(server.service, server.commands, &stop, cause).await
    });
    logs.inspect(Logs::flush);
    runtime.shutdown_background();
    outcome
}

struct Server {
    service: Service,
    commands: Commands,
    reloader: Reloader,
    stop: Stop,
}

impl Server {
    /// Does all that can fail at a start, and accepts no client yet. `started_logs` lets the caller
    /// flush the logs, however this ends.
    async fn new(
        source: ConfigSource,
        predecessor: Option<&Predecessor>,
        stop: Stop,
        started_logs: &mut Option<Logs>,
    ) -> Result<Server, Error> {
        let capacity = Capacity::claim()?;
        let mut reloader = Reloader::new(source.clone(), stop.clone());
        let checked = reloader.read().await?;
        let logs = started_logs.insert(Logs::start(&checked.config.log)?);
        std::panic::set_hook(Box::new(|panic| error!(bug = panic.to_string())));
        source::log_warnings(&checked.warnings);
        let (none, changes) = Sources::empty();
        let sources = none.follow(&checked.config).await;

        // As late as can be: what the predecessor learns from here on is lost.
        let handover = predecessor.map(Predecessor::take_over).transpose()?;
        let Handover {
            inherited,
            control,
            draining,
        } = handover.unwrap_or_default();
        let discovery = (sources, changes);
        let service = Service::new(
            &source, checked, discovery, inherited, capacity, logs, &stop,
        )
        .await?;
        service.state.publish_files(reloader.inputs.clone());
        let commands = Commands::open(&source, &service, control, draining).await?;
        Ok(Server {
            service,
            commands,
            reloader,
            stop,
        })
    }

    async fn serve(&mut self) -> Cause {
        let Server {
            service,
            commands,
            reloader,
            stop,
        } = self;
        loop {
            let QueuedOperation { operation, answer } = tokio::select! {
                biased;
                () = stop.asked() => return Cause::Stopped,
                queued = commands.next() => queued,
                () = reloader.file_changed(service.config.watch) => QueuedOperation::unasked(Operation::Reload),
            };
            let outcome = match operation {
                Operation::Reload => reloader.reload(service).await,
                Operation::DryRun => reloader.dry_run(service).await,
                Operation::Upgrade => upgrade::upgrade(service, commands, stop).await,
            };
            let replaced = operation == Operation::Upgrade && outcome.is_ok();
            answer.send(outcome).ok();
            if replaced {
                return Cause::Replaced;
            }
        }
    }
}
