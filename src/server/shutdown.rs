//! The end of the process, in order.

use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::workers::Order;
use super::{Error, Server, blocking, listeners, notify};

/// How long the last answers on the admin listener and the control socket get to be written.
const LINGER: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Stopped,
    /// A successor has the listeners, and this process accepts no more.
    Replaced,
}

impl Server {
    pub(super) async fn shut_down(mut self, ending: Ending) -> Result<(), Error> {
        // Those who wait for a change are told that it will not be made.
        self.inbox.close();
        while self.inbox.try_recv().is_ok() {}

        let stop = self.stop.clone();
        let finished = tokio::select! {
            finished = self.wind_down(ending) => finished,
            () = stop.insisted() => false,
        };
        if !finished {
            let connections = self.workers.connections();
            warn!(connections, "cutting the connections that are left");
        }
        if let Some(control) = self.control.take() {
            control.remove();
        }
        self.workers.order(Order::Exit).await;
        let threads = self.threads;
        blocking(|| threads.into_iter().for_each(|thread| drop(thread.join()))).await?;
        timeout(LINGER, self.commands.is_unvisited()).await.ok();
        info!(pid = std::process::id(), "stopped");
        match stop.has_failed() {
            true => Err("a bug stopped a worker; the log has its place".into()),
            false => Ok(()),
        }
    }

    /// Whether all work finished in time.
    async fn wind_down(&mut self, ending: Ending) -> bool {
        let settings = self.config.shutdown.clone();
        if ending == Ending::Stopped {
            self.state.set_ready(false);
            notify(&[NotifyState::Stopping]);
            info!(delay = ?settings.delay, "shutting down");
            sleep(settings.delay).await;
            // The admin listener stays to the end, so that the drain can be watched.
            let mut admin = self.bindings.to_vec();
            admin.retain(|binding| binding.owner == listeners::Owner::Admin);
            listeners::seal_unused(&self.bindings, &admin).await;
            // The next instance may start while this one drains.
            if let Some(control) = self.control.take() {
                control.remove();
            }
            self.close_frontends().await;
        }
        info!(connections = self.workers.connections(), "draining");
        let drained = self.workers.order(Order::Drain);
        if ending == Ending::Replaced {
            sleep(LINGER).await;
        }
        let patience = settings.timeout.unwrap_or(Duration::MAX);
        timeout(patience, drained).await.is_ok()
    }

    /// Leaves every listening socket, and the control socket's files, to a successor.
    pub(super) async fn stop_accepting(&mut self) {
        self.control = None;
        self.reception.shutdown().await;
        self.admin.shutdown().await;
        self.close_frontends().await;
    }

    async fn close_frontends(&mut self) {
        self.bindings = Arc::default();
        self.workers.order(Order::KeepOnly(Arc::default())).await;
    }
}
