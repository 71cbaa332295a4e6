//! The running process: its start, the changes that it goes through, and its end.
//!
//! The control thread owns a [`Server`] and makes one change at a time, in [`Server::serve`].
//! Signals, commands and probes are tasks beside that loop, so they go on during a slow change.

mod accept;
mod backends;
mod capacity;
mod changes;
mod commands;
mod error;
mod handover;
mod listeners;
mod plans;
mod reload;
mod shutdown;
mod signals;
mod source;
mod upgrade;
mod watch;
mod workers;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::runtime::LocalRuntime;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_local};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::{error, info, warn};

use crate::admin;
use crate::admin::control::ControlSocket;
use crate::balance;
use crate::config::{Config, Diagnostics};
use crate::net::clock;
use crate::proxy::Snapshot;
use crate::telemetry::Logs;
use crate::upstream::dns::Names;
use crate::upstream::probe::Probes;
use capacity::Capacity;
pub use changes::counted;
use commands::{Change, Command, CommandSender};
pub use error::Error;
use handover::Inheritance;
use listeners::{Binding, Owner};
use plans::Commits;
use shutdown::Ending;
use signals::{Signals, Stop};
pub use source::{Checked, Source};
use upgrade::Predecessor;
use watch::Watch;
use workers::{Order, Workers};

/// How often files are looked at: the configuration, if it is watched, and certificates.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

/// Serves until a signal or an upgrade ends it. It blocks the calling thread.
pub fn run(source: Source) -> Result<(), Error> {
    let runtime = LocalRuntime::new()?;
    let mut logs = None;
    let outcome = runtime.block_on(async {
        let mut predecessor = Predecessor::find()?;
        let started = Server::start(source, predecessor.as_mut(), &mut logs).await;
        let mut server = match predecessor {
            Some(predecessor) => {
                predecessor.report(started.as_ref().err());
                // Standard error is the service's log, so only the command gets the excerpts.
                started.map_err(|error| error.to_string())?
            }
            None => started.inspect(|_| notify(&[NotifyState::Ready]))?,
        };
        let ending = server.serve().await;
        server.shut_down(ending).await
    });
    logs.inspect(Logs::flush);
    runtime.shutdown_background();
    outcome
}

struct Server {
    source: Source,
    config: Config,
    snapshot: Arc<Snapshot>,
    bindings: Arc<[Binding]>,
    capacity: Capacity,
    watch: Option<Watch>,
    names: Names,
    probes: Probes,
    logs: Logs,
    workers: Workers,
    threads: Vec<std::thread::JoinHandle<()>>,
    state: Arc<admin::State>,
    /// Accepting on the admin listener.
    admin: JoinSet<()>,
    control: Option<ControlSocket>,
    /// Accepting on the control socket.
    reception: JoinSet<()>,
    commands: CommandSender,
    inbox: mpsc::UnboundedReceiver<Command>,
    stop: Stop,
}

impl Server {
    /// `started_logs` lets the caller flush the logs, however this ends.
    async fn start(
        source: Source,
        predecessor: Option<&mut Predecessor>,
        started_logs: &mut Option<Logs>,
    ) -> Result<Server, Error> {
        let (signals, stop) = Signals::catch()?;
        let capacity = Capacity::claim()?;
        let watch = source.file().map(Watch::new);
        let loading = source.clone();
        let checked = blocking(move || loading.load()).await??;
        let config = checked.config.clone();

        let logs = started_logs.insert(Logs::start(&config.log)?).clone();
        std::panic::set_hook(Box::new(|panic| error!(bug = panic.to_string())));
        log_warnings(&checked.warnings);
        let mut names = Names::default();
        names.prefetch(&config).await;
        names.follow(&config);

        // As late as can be: what the predecessor learns from here on is lost.
        let inherited = predecessor.map(Predecessor::inherit).transpose()?;
        let Inheritance {
            bindings: held,
            control: inherited_control,
            pools: saved,
            answers,
        } = inherited.unwrap_or_default();
        names.inherit(answers);
        let count = capacity::workers(&config);
        let bindings = listeners::bind(&config, &held, count)?;
        logs.apply(Logs::prepare(&config.log)?);
        let members = plans::members(&config, &names);
        let (snapshot, commits) = plans::build(checked, members, &Snapshot::default(), capacity);
        commits.apply();
        handover::restore(&snapshot, saved);
        let snapshot = Arc::new(snapshot);

        let failing = stop.clone();
        let (workers, threads) = Workers::spawn(count, &logs, move || failing.fail()).await?;
        let control = commands::open_socket(&source, &config, inherited_control)?;
        let state = admin::State::new(logs.clone(), snapshot.clone(), names.problems());
        let (commands, inbox) = CommandSender::new(state.clone());
        let mut reception = JoinSet::new();
        if let Some(control) = &control {
            reception.spawn_local(commands.clone().receive(control.listener()?));
        }
        signals.route(&commands, &logs);
        spawn_local(tick_pools(state.clone()));

        let waking = workers.clone();
        let mut server = Server {
            source,
            config,
            snapshot: snapshot.clone(),
            bindings: Arc::default(),
            capacity,
            watch,
            names,
            probes: Probes::new(move || drop(waking.order(Order::Wake))),
            logs,
            workers,
            threads,
            state,
            admin: JoinSet::new(),
            control,
            reception,
            commands,
            inbox,
            stop,
        };
        server.state.set_ready(true);
        server
            .publish(snapshot, Commits::default(), bindings.into())
            .await;
        let (version, pid) = (env!("CARGO_PKG_VERSION"), std::process::id());
        let descriptors = capacity.descriptors;
        info!(version, pid, workers = count, descriptors, "serving");
        Ok(server)
    }

    async fn serve(&mut self) -> Ending {
        let [mut file, mut certificates] = [WATCH_INTERVAL, RENEWAL_INTERVAL].map(interval);
        file.set_missed_tick_behavior(MissedTickBehavior::Delay);
        certificates.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                () = self.stop.asked() => return Ending::Stopped,
                () = self.names.changed() => self.follow_dns().await,
                _ = file.tick(), if self.config.watch => self.follow_file().await,
                _ = certificates.tick() => self.renew_certificates(),
                Some(command) = self.inbox.recv() => {
                    if let Some(ending) = self.carry_out(command).await {
                        return ending;
                    }
                }
            }
        }
    }

    async fn carry_out(&mut self, Command { change, answer }: Command) -> Option<Ending> {
        let outcome = match &change {
            Change::Reload => self.reload().await,
            Change::Preview => self.preview().await,
            Change::SetDrained(name, drained) => {
                backends::set_drained(&self.snapshot, name, *drained)
            }
            Change::Upgrade => self.upgrade().await,
        };
        let replaced = matches!(change, Change::Upgrade) && outcome.is_ok();
        if replaced {
            // Whoever acts on the answer must reach the successor.
            self.stop_accepting().await;
        }
        answer.send(outcome).ok();
        replaced.then_some(Ending::Replaced)
    }

    fn renew_certificates(&self) {
        for tls in self.snapshot.frontends.iter().flat_map(|it| &it.tls) {
            tls.refresh();
        }
    }

    /// Puts settings and listeners into service. Nothing here can be refused any more.
    async fn publish(
        &mut self,
        snapshot: Arc<Snapshot>,
        commits: Commits,
        bindings: Arc<[Binding]>,
    ) {
        for binding in bindings.iter() {
            binding.tune(&self.config);
        }
        (self.capacity).set_budget(&self.config, &bindings, self.workers.count());
        self.workers.order(Order::KeepOnly(bindings.clone())).await;
        commits.apply();
        let applied = self.workers.order(Order::Apply(snapshot.clone()));
        self.probes.follow(plans::probe_jobs(&snapshot));
        self.state.publish(snapshot.clone());
        applied.await;
        self.workers.order(Order::Serve(bindings.clone())).await;

        let is_new = |new: &&Binding| !self.bindings.iter().any(|old| old.continues(new));
        let new: Vec<_> = bindings.iter().filter(is_new).collect();
        if self.config.admin.listen.is_none() {
            self.admin.shutdown().await;
        } else if let Some(admin) = new.iter().find(|it| it.owner == Owner::Admin) {
            self.admin.shutdown().await;
            if let Err(error) = serve_admin(&mut self.admin, admin, &self.state) {
                error!(%error, "cannot serve on the admin listener");
            }
        }
        listeners::announce(new).await;
        // Only now, so that the old settings are freed here and not on a worker.
        (self.snapshot, self.bindings) = (snapshot, bindings);
    }
}

async fn tick_pools(state: Arc<admin::State>) {
    loop {
        sleep(balance::TICK).await;
        for pool in &state.snapshot().pools {
            pool.balance.tick(clock::now());
        }
    }
}

fn serve_admin(tasks: &mut JoinSet<()>, on: &Binding, state: &Arc<admin::State>) -> io::Result<()> {
    for socket in &on.group.sockets {
        let listener = tokio::net::TcpListener::from_std(socket.try_clone()?.into())?;
        tasks.spawn_local(admin::serve(listener, state.clone()));
    }
    Ok(())
}

/// Runs slow work beside the control thread, which probes must have on time.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|bug| format!("a bug stopped this: {bug}").into())
}

fn log_warnings(warnings: &Diagnostics) {
    for warning in warnings.iter() {
        warn!(warning = warning.to_string(), "check the configuration");
    }
}

/// Tells systemd, if it started this process with `Type=notify`.
fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        warn!(%error, "cannot notify the service manager");
    }
}
