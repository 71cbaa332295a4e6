//! Whether the process has been asked to end, and how urgently.

use tokio::sync::watch;

/// Clones share one state, on any thread.
#[derive(Clone, Default)]
pub struct Stop(watch::Sender<Requests>);

#[derive(Clone, Copy, Default)]
struct Requests {
    signals: u32,
    failed: bool,
}

impl Stop {
    /// Counts a `SIGTERM` or a `SIGINT`.
    pub fn signal(&self) {
        self.0.send_modify(|it| it.signals += 1);
    }

    /// Ends the process with an error, so that its supervisor starts another.
    pub fn fail(&self) {
        self.0.send_modify(|it| it.failed = true);
    }

    pub fn has_failed(&self) -> bool {
        self.0.borrow().failed
    }

    /// Returns once the process is to finish its work and exit.
    pub async fn asked(&self) {
        self.until(|it| it.signals > 0 || it.failed).await;
    }

    /// Returns once the process is to exit without finishing its work.
    pub async fn forced(&self) {
        self.until(|it| it.signals > 1).await;
    }

    /// Runs `work`, or drops it and gives `None` as soon as the process is asked to end.
    pub async fn unless_asked<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            done = work => Some(done),
            () = self.asked() => None,
        }
    }

    async fn until(&self, holds: impl Fn(&Requests) -> bool) {
        self.0.subscribe().wait_for(holds).await.ok();
    }
}
