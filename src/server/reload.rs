//! A reload: validate, bind, reconcile, publish. A failure before the third step changes nothing.

use std::sync::Arc;
use std::time::Instant;

use sd_notify::NotifyState;
use tracing::{error, info};

use super::commands::SOCKET_NEEDS_RESTART;
use super::listeners::{self, Binding};
use super::watch::Watch;
use super::{Checked, Error, Server, blocking, capacity, changes, log_warnings, notify, plans};
use crate::config::Config;
use crate::net::clock;
use crate::telemetry::Logs;

impl Server {
    pub(super) async fn reload(&mut self) -> Result<String, Error> {
        let began = NotifyState::monotonic_usec_now();
        let states = [NotifyState::Reloading].into_iter().chain(began);
        notify(&Vec::from_iter(states));
        let outcome = self.try_reload().await;
        notify(&[NotifyState::Ready]);
        let result = outcome.as_ref().map(drop).map_err(Error::to_string);
        if let Err(cause) = &result {
            error!(cause, "reload refused; nothing changed");
        }
        self.state.reloaded(result);
        outcome.map_err(|error| error.then("the reload was refused, and nothing changed"))
    }

    async fn try_reload(&mut self) -> Result<String, Error> {
        let began = Instant::now();
        self.watch = self.source.file().map(Watch::new);
        let (checked, bindings) = self.prepare().await?;
        let logs = Logs::prepare(&checked.config.log)?;
        let (config, warnings) = (checked.config.clone(), checked.warnings.clone());
        let members = plans::members(&config, &self.names);
        let (old, snapshot) = (self.config.clone(), self.snapshot.clone());
        let capacity = self.capacity;
        let (changes, (snapshot, commits)) = blocking(move || {
            let changes = changes::between(&old, &checked.config);
            let built = plans::build(checked, members, &snapshot, capacity);
            (changes, built)
        })
        .await?;

        self.logs.apply(logs);
        self.names.follow(&config);
        self.config = config;
        listeners::seal_unused(&self.bindings, &bindings).await;
        self.publish(Arc::new(snapshot), commits, bindings.into())
            .await;

        log_warnings(&warnings);
        info!(took = ?began.elapsed(), changes = changes.join("; "), "reloaded");
        let verdict = match changes.is_empty() {
            true => "reloaded: no setting changed",
            false => "reloaded",
        };
        Ok(changes::report(&warnings, &changes, verdict))
    }

    /// `reload --dry-run`.
    pub(super) async fn preview(&mut self) -> Result<String, Error> {
        let prepared = self.prepare().await.map(|(checked, _)| checked);
        let checked = prepared.map_err(|error| error.then("a reload would be refused"))?;
        let members = plans::members(&checked.config, &self.names);
        // Forget the names that only the preview wanted.
        self.names.follow(&self.config);
        let (old, snapshot) = (self.config.clone(), self.snapshot.clone());
        blocking(move || {
            let mut changes = changes::between(&old, &checked.config);
            changes.extend(plans::moves(&checked.config, members, &snapshot));
            let verdict = match changes.is_empty() {
                true => "dry run: no setting would change",
                false => "dry run: nothing was applied",
            };
            changes::report(&checked.warnings, &changes, verdict)
        })
        .await
    }

    /// Everything that can refuse a file.
    async fn prepare(&mut self) -> Result<(Checked, Vec<Binding>), Error> {
        if self.source.file().is_none() {
            return Err("this proxy was started without a file".into());
        }
        let source = self.source.clone();
        let checked = blocking(move || source.load()).await??;
        self.refuse_restart_only(&checked.config)?;
        self.names.prefetch(&checked.config).await;
        let bindings = listeners::bind(&checked.config, &self.bindings, self.workers.count());
        let bindings = bindings.inspect_err(|_| self.names.follow(&self.config))?;
        Ok((checked, bindings))
    }

    fn refuse_restart_only(&self, new: &Config) -> Result<(), Error> {
        let (running, wanted) = (self.workers.count(), capacity::workers(new));
        // The CPUs on offer can change, and that alone must not block a reload.
        if new.workers != self.config.workers && wanted != running {
            let change = format!("changing `workers` from {running} to {wanted}");
            return Err(format!("{change} needs a restart or `evenkeel upgrade`").into());
        }
        if new.admin.socket != self.config.admin.socket {
            return Err(SOCKET_NEEDS_RESTART.into());
        }
        Ok(())
    }

    pub(super) async fn follow_file(&mut self) {
        let is_due = |watch: &mut Watch| watch.is_due(clock::now());
        if self.watch.as_mut().is_some_and(is_due) {
            // It has been logged and counted, and nobody waits for an answer.
            self.reload().await.ok();
        }
    }

    pub(super) async fn follow_dns(&mut self) {
        let members = plans::members(&self.config, &self.names);
        let snapshot = self.snapshot.clone();
        // Only a panic can fail this, and it logs itself.
        let prepared = blocking(move || plans::prepare(&snapshot, members)).await;
        prepared.unwrap_or_default().apply();
        self.probes.follow(plans::probe_jobs(&self.snapshot));
    }
}
