//! A reload: read, stage, apply. A failure before the last step changes nothing.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use sd_notify::NotifyState;
use tokio::task::JoinSet;
use tracing::{error, info};

use super::commands::SOCKET_NEEDS_RESTART;
use super::error::{Error, SHUTTING_DOWN};
use super::service::{Service, Staged, open_logs};
use super::service_manager::notify;
use super::source::{CheckedConfig, ConfigSource, LastLoad, log_warnings};
use super::stop::Stop;
use super::{changes, plans, watch};
use crate::blocking;
use crate::config::Inputs;

/// Reads the settings, at the start and at each reload, and watches their file.
pub struct Reloader {
    source: ConfigSource,
    /// The files, as they were when they were last read.
    pub inputs: Arc<Inputs>,
    last: Arc<LastLoad>,
    /// At most one task, which ends when the file is due to be read again.
    watching: JoinSet<()>,
    stop: Stop,
}

impl Reloader {
    pub fn new(source: ConfigSource, stop: Stop) -> Reloader {
        Reloader {
            source,
            inputs: Arc::default(),
            last: Arc::default(),
            watching: JoinSet::new(),
            stop,
        }
    }

    /// Reads and validates the settings. The watch then waits for a change from what was read.
    pub async fn read(&mut self) -> Result<CheckedConfig, Error> {
        let file = self.source.file().map(ToOwned::to_owned);
        // The main file is noted first, so that a read that hangs waits for a change too.
        let main = blocking::with_files(move || {
            let mut main = Inputs::default();
            file.iter().for_each(|file| main.add_file(file));
            main
        });
        (self.inputs, self.watching) = (Arc::new(main.await?), JoinSet::new());
        let (loaded, others) = self.load().await?;
        Arc::make_mut(&mut self.inputs).append(others);
        let (checked, last) = loaded?;
        self.last = Arc::new(last);
        Ok(checked)
    }

    /// Returns when the file is due to be reloaded, and never unless `watch`. Safe to cancel.
    pub async fn file_changed(&mut self, watch: bool) {
        if !watch {
            return std::future::pending().await;
        }
        if self.watching.is_empty() {
            (self.watching).spawn(watch::until_changed(self.inputs.clone()));
        }
        self.watching.join_next().await;
    }

    /// Gives what the command prints. The outcome is also logged and counted.
    pub async fn reload(&mut self, service: &mut Service) -> Result<String, Error> {
        let began = NotifyState::monotonic_usec_now();
        let states = [NotifyState::Reloading].into_iter().chain(began);
        notify(&Vec::from_iter(states)).await;
        let outcome = self.try_reload(service).await;
        let result = outcome.as_ref().map(drop).map_err(Error::to_string);
        if let Err(cause) = &result {
            error!(cause, "reload refused; nothing changed");
        }
        service.state.reloaded(result);
        notify(&[NotifyState::Ready]).await;
        outcome.map_err(|error| error.then("the reload was refused, and nothing changed"))
    }

    async fn try_reload(&mut self, service: &mut Service) -> Result<String, Error> {
        let (began, stop) = (Instant::now(), self.stop.clone());
        let prepared = stop.unless_asked(async {
            self.refuse_without_file()?;
            let staged = stage(service, self.read().await?).await?;
            let logs = open_logs(&staged.checked.config).await?;
            Ok::<_, Error>((staged, logs))
        });
        let (staged, logs) = prepared.await.ok_or(SHUTTING_DOWN)??;
        let (old, new) = (service.config.clone(), staged.checked.config.clone());
        let warnings = staged.checked.warnings.clone();
        let changes = blocking::run(move || changes::between(&old, &new)).await?;
        service.apply(staged, logs).await?;
        service.state.publish_files(self.inputs.clone());

        log_warnings(&warnings);
        info!(took = ?began.elapsed(), changes = changes.join("; "), "reloaded");
        let verdict = match changes.is_empty() {
            true => "reloaded: no setting changed",
            false => "reloaded",
        };
        Ok(changes::report(&warnings, &changes, verdict))
    }

    /// Says what a reload would change, and changes nothing.
    pub async fn dry_run(&self, service: &Service) -> Result<String, Error> {
        let staged = self.stop.unless_asked(async {
            self.refuse_without_file()?;
            let (checked, _) = self.load().await?.0?;
            stage(service, checked).await
        });
        let staged = staged.await.ok_or(SHUTTING_DOWN)?;
        let Staged {
            checked,
            sources,
            hosts,
            ..
        } = staged.map_err(|error| error.then("a reload would be refused"))?;
        let members = plans::members(&checked.config, &sources);
        let (old, snapshot) = (service.config.clone(), service.state.snapshot());
        let report = blocking::run(move || {
            let mut changes = changes::between(&old, &checked.config);
            changes.extend(plans::moves(&checked.config, members, &snapshot));
            changes.extend(hosts.first_orders());
            let verdict = match changes.is_empty() {
                true => "dry run: no setting would change",
                false => "dry run: nothing was applied",
            };
            changes::report(&checked.warnings, &changes, verdict)
        });
        Ok(report.await?)
    }

    async fn load(&self) -> io::Result<(Result<(CheckedConfig, LastLoad), Error>, Inputs)> {
        let (source, last, mut inputs) =
            (self.source.clone(), self.last.clone(), Inputs::default());
        blocking::with_files(move || (source.load_after(&last, &mut inputs), inputs)).await
    }

    fn refuse_without_file(&self) -> Result<(), Error> {
        let file = self.source.file().map(drop);
        Ok(file.ok_or("this proxy was started without a file")?)
    }
}

/// Refuses what only a restart can change, and stages the rest.
async fn stage(service: &Service, checked: CheckedConfig) -> Result<Staged, Error> {
    let (old, new) = (&service.config, &checked.config);
    let (running, wanted) = (service.workers.count(), checked.workers);
    // The CPUs on offer can change, and that alone must not block a reload.
    if new.workers != old.workers && wanted != running {
        let change = format!("changing `workers` from {running} to {wanted}");
        return Err(format!("{change} needs a restart or `evenkeel upgrade`").into());
    }
    if new.admin.socket != old.admin.socket {
        return Err(SOCKET_NEEDS_RESTART.into());
    }
    service.stage(checked).await
}
