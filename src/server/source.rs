//! Where settings come from, and the validation that `check`, `run` and `reload` share.

use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;

use super::capacity;
use super::error::Error;
use crate::acme;
use crate::cluster::Endpoint;
use crate::config::{self, AccessLog, Backend, Config, Diagnostics, Inputs};
use crate::config::{Listen, Loaded, Place, Protocol};
use crate::disk;
use crate::net::tls::{Connector, Terminator};
use crate::policy::NamedFiles;
use crate::telemetry::Logs;
use crate::trace::Collector;
use crate::upstream::{discovery, probe};

/// A configuration file, or the flags of `run --listen` or of `run --https`.
#[derive(Clone, Debug)]
pub enum ConfigSource {
    File(PathBuf),
    Flags(Vec<Listen>, Vec<Backend>, Protocol),
    Site(config::Site),
}

/// Valid settings, and what was read from the files that they name.
pub struct CheckedConfig {
    pub config: Config,
    pub warnings: Diagnostics,
    /// How many workers the settings come to on this machine.
    pub(super) workers: usize,
    /// For each of the frontends.
    pub(super) terminators: Vec<Option<Terminator>>,
    /// For each of the frontends.
    pub(super) named_files: Vec<NamedFiles>,
    /// For those frontends that have `tls.acme`.
    pub(super) acme: Vec<acme::Plan>,
    pub(super) collector: Option<Arc<Collector>>,
    /// For each of the pools.
    pub(super) connectors: Vec<Connectors>,
    pub(super) store: Option<Endpoint>,
}

/// What a load that succeeded leaves for the next, which then works only on what has changed.
#[derive(Default)]
pub(super) struct LastLoad {
    /// The settings, if they are from a file, and what they were read from.
    file: Option<(Loaded, Inputs)>,
    /// By frontend.
    terminators: HashMap<String, Terminator>,
}

impl LastLoad {
    fn read(&self, path: &Path, inputs: &mut Inputs) -> Result<Loaded, Diagnostics> {
        let Some((loaded, read)) = &self.file else {
            return config::load_noting(path, inputs, None);
        };
        let Some(current) = read.if_unchanged() else {
            return config::load_noting(path, inputs, Some(&loaded.config));
        };
        *inputs = current;
        Ok(loaded.clone())
    }
}

/// A pool's TLS toward its backends, where it has any.
pub(super) struct Connectors {
    pub traffic: Option<Connector>,
    pub probes: Option<Connector>,
}

impl ConfigSource {
    pub(super) fn file(&self) -> Option<&Path> {
        match self {
            ConfigSource::File(path) => Some(path),
            ConfigSource::Flags(..) | ConfigSource::Site(_) => None,
        }
    }

    /// Reads files, and so blocks. It binds nothing and creates nothing.
    pub fn load(&self) -> Result<CheckedConfig, Error> {
        let loaded = self.load_after(&LastLoad::default(), &mut Inputs::default());
        loaded.map(|(checked, _)| checked)
    }

    /// Also sets `inputs` to the other files that `watch` follows, even if it fails.
    pub(super) fn load_after(
        &self,
        last: &LastLoad,
        inputs: &mut Inputs,
    ) -> Result<(CheckedConfig, LastLoad), Error> {
        let loaded = match self {
            ConfigSource::File(path) => last.read(path, inputs),
            ConfigSource::Flags(listen, to, protocol) => config::from_flags(listen, to, *protocol),
            ConfigSource::Site(site) => site.settings(),
        }?;
        let checked = CheckedConfig::new(loaded.clone(), last)?;
        let terminators = loaded.config.frontends.iter().zip(&checked.terminators);
        let terminators = terminators.filter_map(|(it, tls)| Some((it.name.clone(), tls.clone()?)));
        let next = LastLoad {
            terminators: terminators.collect(),
            file: self.file().map(|_| (loaded, inputs.clone())),
        };
        Ok((checked, next))
    }
}

impl CheckedConfig {
    fn new(loaded: Loaded, last: &LastLoad) -> Result<CheckedConfig, Error> {
        let (config, mut report) = (loaded.config, loaded.warnings);
        let terminators: Vec<_> = (config.frontends.iter())
            .map(|it| Terminator::load(it, last.terminators.get(&it.name), &mut report))
            .collect();
        let named_files = (config.frontends.iter())
            .map(|frontend| NamedFiles::load(frontend, &mut report))
            .collect();
        let acme = (config.frontends.iter().zip(&terminators))
            .filter_map(|(frontend, tls)| acme::Plan::load(frontend, tls.as_ref()?, &mut report))
            .collect();
        let collector = (config.tracing.as_ref()).and_then(|it| Collector::load(it, &mut report));
        let connectors = (config.pools.iter())
            .map(|pool| Connectors::load(pool, &mut report))
            .collect();
        let store = (config.cluster.as_ref()).and_then(|it| Endpoint::load(it, &mut report));
        disk::check(&config, &mut report);
        discovery::check_files(&config, &mut report);
        if let (Err(error), AccessLog::File(file)) = (Logs::check(&config.log), &config.log.access)
        {
            report.push(file.place.error(error.to_string()));
        }
        if let Some(Err(cause)) = config.admin.socket.as_deref().map(check_socket) {
            report.push(Place::default().error(cause));
        }
        if report.has_errors() {
            return Err(report.into());
        }
        Ok(CheckedConfig {
            workers: capacity::workers(&config),
            config,
            warnings: report,
            terminators,
            named_files,
            collector,
            acme,
            connectors,
            store,
        })
    }
}

impl Connectors {
    fn load(pool: &config::Pool, report: &mut Diagnostics) -> Connectors {
        let traffic = (pool.tls.as_ref()).and_then(|it| Connector::load(it, pool.protocol, report));
        let probes = pool.health.as_ref().and_then(|health| {
            let protocol = probe::protocol(pool);
            // A fault in the pool's own settings has been reported once already.
            if health.tls == pool.tls && (traffic.is_none() || protocol == pool.protocol) {
                return traffic.clone();
            }
            Connector::load(health.tls.as_ref()?, protocol, report)
        });
        Connectors { traffic, probes }
    }
}

pub fn log_warnings(warnings: &Diagnostics) {
    for warning in warnings.iter() {
        tracing::warn!(warning = warning.to_string(), "check the configuration");
    }
}

fn check_socket(path: &Path) -> Result<(), String> {
    let unusable = |cause| format!("`admin.socket` cannot be {}: {cause}", path.display());
    let path = std::path::absolute(path).map_err(|error| unusable(error.to_string()))?;
    SocketAddr::from_pathname(&path).map_err(|_| unusable("the path is too long".into()))?;
    if path.is_dir() {
        return Err(unusable("it is a folder".into()));
    }
    match path.parent().is_some_and(Path::is_dir) {
        true => Ok(()),
        false => Err(unusable("its folder does not exist".into())),
    }
}
