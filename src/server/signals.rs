//! Signals. Each has a task of its own, so that none waits behind another's work.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_local;

use super::commands::{Commands, Operation};
use super::stop::Stop;
use crate::blocking;
use crate::telemetry::Logs;

/// After a second signal, the logs get this long to be written, whatever else is stuck.
const FORCED_EXIT_DELAY: Duration = Duration::from_millis(500);

/// Signals that are held until there is a server to act on them. By default each would kill it.
pub struct Signals {
    reload: Signal,
    reopen: Signal,
    upgrade: Signal,
}

impl Signals {
    /// `SIGTERM` and `SIGINT` take effect at once, through the [`Stop`].
    pub fn catch() -> io::Result<(Signals, Stop)> {
        let stop = Stop::default();
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let stop = stop.clone();
            on(signal(kind)?, async move || stop.signal());
        }
        let watched = stop.clone();
        spawn_local(async move {
            watched.forced().await;
            tokio::time::sleep(FORCED_EXIT_DELAY).await;
            std::process::exit(0)
        });
        // A log that reaches `ulimit -f` is then a full disk like any other.
        drop(signal(SignalKind::from_raw(nix::libc::SIGXFSZ))?);
        let signals = Signals {
            reload: signal(SignalKind::hangup())?,
            reopen: signal(SignalKind::user_defined1())?,
            upgrade: signal(SignalKind::user_defined2())?,
        };
        Ok((signals, stop))
    }

    /// Acts on the held signals, and on all later ones.
    pub fn route(self, commands: &Commands, logs: &Logs) {
        let logs = logs.clone();
        on(self.reopen, async move || {
            let logs = logs.clone();
            if let Err(error) = blocking::with_files(move || logs.reopen()).await {
                tracing::error!(%error, "cannot reopen the access log");
            }
        });
        for (signal, operation) in [
            (self.reload, Operation::Reload),
            (self.upgrade, Operation::Upgrade),
        ] {
            let queue = commands.queue();
            // The operation logs its outcome.
            on(signal, async move || drop(queue.run(operation).await));
        }
    }
}

/// Signals that come while `act` runs count as one.
fn on(mut signal: Signal, act: impl AsyncFn() + 'static) {
    spawn_local(async move {
        while signal.recv().await.is_some() {
            act().await;
        }
    });
}
