//! Signals. Each has a task of its own, so that none waits behind another's work.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_local;

use super::commands::{Change, CommandSender};
use crate::telemetry::Logs;

/// After a second signal, the logs get this long to be written, whatever else is stuck.
const LAST_WORDS: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default)]
struct Wishes {
    signals: u32,
    failed: bool,
}

/// Whether the process has been asked to end, and how urgently.
#[derive(Clone, Default)]
pub struct Stop(watch::Sender<Wishes>);

impl Stop {
    pub async fn asked(&self) {
        self.until(|it| it.signals > 0 || it.failed).await;
    }

    pub async fn insisted(&self) {
        self.until(|it| it.signals > 1).await;
    }

    /// Ends the process with an error, so that its supervisor starts another.
    pub fn fail(&self) {
        self.0.send_modify(|it| it.failed = true);
    }

    pub fn has_failed(&self) -> bool {
        self.0.borrow().failed
    }

    async fn until(&self, holds: impl Fn(&Wishes) -> bool) {
        self.0.subscribe().wait_for(holds).await.ok();
    }
}

/// Signals that are held until there is a server to act on them. By default each would kill it.
pub struct Signals {
    reload: Signal,
    reopen: Signal,
    upgrade: Signal,
}

impl Signals {
    pub fn catch() -> io::Result<(Signals, Stop)> {
        let stop = Stop::default();
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let stop = stop.clone();
            on(signal(kind)?, async move || {
                stop.0.send_modify(|it| it.signals += 1);
            });
        }
        let watched = stop.clone();
        spawn_local(async move {
            watched.insisted().await;
            tokio::time::sleep(LAST_WORDS).await;
            std::process::exit(0)
        });
        let signals = Signals {
            reload: signal(SignalKind::hangup())?,
            reopen: signal(SignalKind::user_defined1())?,
            upgrade: signal(SignalKind::user_defined2())?,
        };
        Ok((signals, stop))
    }

    pub fn route(self, commands: &CommandSender, logs: &Logs) {
        let logs = logs.clone();
        on(self.reopen, async move || logs.reopen());
        for (signal, change) in [
            (self.reload, Change::Reload),
            (self.upgrade, Change::Upgrade),
        ] {
            let commands = commands.clone();
            // The server logs the outcome.
            on(signal, async move || {
                drop(commands.ask(change.clone()).await)
            });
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
