//! A frontend's certificates: which one a client gets, and their renewal.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use arc_swap::ArcSwap;
use foldhash::HashMap;
use parking_lot::Mutex;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use super::managed::ManagedSet;
use super::pair::{Pair, Parsed};
use super::watch::Watch;
use super::{folder, reported};
use crate::config::{Certificate, CertificateSource, Diagnostic, Diagnostics, FilePath};

/// ACME clients renew before this, so a warning means that renewal is not working.
const EXPIRY_WARNING_DAYS: i64 = 30;

#[derive(Debug)]
pub struct Certificates {
    /// Locked while files are read, so only `refresh` takes it. All else reads `index`.
    sources: Mutex<Vec<Source>>,
    index: ArcSwap<Index>,
    /// These come before the files, until they expire.
    pub managed: OnceLock<ManagedSet>,
}

impl Certificates {
    /// Reports on every pair, not only on the first that is wrong. Every file is read, and those
    /// that hold what `previous` serves are not parsed again.
    pub fn load(
        sources: &[CertificateSource],
        previous: Option<&Certificates>,
        report: &mut Diagnostics,
    ) -> Option<Certificates> {
        let old = previous.map_or_else(Arc::default, |it| it.index.load_full());
        let loaded = Vec::from_iter(
            sources
                .iter()
                .map(|it| Source::load(it, &old.parsed, report)),
        );
        let sources: Vec<_> = loaded.into_iter().collect::<Option<_>>()?;
        Some(Certificates {
            index: ArcSwap::from_pointee(Index::new(&sources)),
            sources: Mutex::new(sources),
            managed: OnceLock::new(),
        })
    }

    pub fn refresh(&self) {
        // An earlier call that hangs on one of these files must not take this one with it.
        let Some(mut sources) = self.sources.try_lock() else {
            return;
        };
        let mut changed = false;
        for source in sources.iter_mut() {
            changed |= source.refresh();
        }
        if changed {
            self.index.store(Arc::new(Index::new(&sources)));
        }
    }

    pub fn expiries(&self) -> Vec<(PathBuf, i64)> {
        let mut all = self.index.load().expiries.clone();
        all.extend(
            self.managed
                .get()
                .into_iter()
                .flat_map(ManagedSet::expiries),
        );
        all
    }

    pub fn has_file_for(&self, name: &str) -> bool {
        self.index.load().named(name).is_some()
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let index = self.index.load();
        // rustls gives the name in lower case.
        let name = hello.server_name().map(|name| name.trim_end_matches('.'));
        let named = name.and_then(|name| index.named(name));
        let managed = (self.managed.get()).and_then(|it| it.pair(name, index.all.is_empty()));
        if let Some(pair) = managed
            && (named.is_none() || SystemTime::now() < pair.valid().end)
        {
            return Some(pair.key.clone());
        }
        let candidates = named.unwrap_or(&index.all);
        // Of an ECDSA and an RSA certificate for one name, the first that the client can verify.
        let (last, earlier) = candidates.split_last()?;
        let offered = hello.signature_schemes();
        let usable = |one: &&Arc<CertifiedKey>| one.key.choose_scheme(offered).is_some();
        Some(earlier.iter().find(usable).unwrap_or(last).clone())
    }
}

/// Certificates by name, each list in file order.
#[derive(Debug, Default)]
struct Index {
    exact: HashMap<String, Vec<Arc<CertifiedKey>>>,
    /// By what follows `*.`.
    wildcard: HashMap<String, Vec<Arc<CertifiedKey>>>,
    all: Vec<Arc<CertifiedKey>>,
    expiries: Vec<(PathBuf, i64)>,
    parsed: Parsed,
}

impl Index {
    fn new(sources: &[Source]) -> Index {
        let mut index = Index::default();
        for WatchedPair { pair, files, .. } in sources.iter().flat_map(|source| &source.pairs) {
            let Some(pair) = pair else { continue };
            for name in &pair.names {
                let entry = match name.strip_prefix("*.") {
                    Some(parent) => index.wildcard.entry(parent.into()),
                    None => index.exact.entry(name.clone()),
                };
                entry.or_default().push(pair.key.clone());
            }
            index.all.push(pair.key.clone());
            index.parsed.add(pair);
            let expiry = pair.validity.not_after.timestamp();
            index.expiries.push((files.cert.path.clone(), expiry));
        }
        index
    }

    fn named(&self, name: &str) -> Option<&Vec<Arc<CertifiedKey>>> {
        let by_wildcard = || self.wildcard.get(name.split_once('.')?.1);
        self.exact.get(name).or_else(by_wildcard)
    }
}

/// One entry of `certificates`: a pair, or a folder of them.
#[derive(Debug)]
struct Source {
    folder: Option<(FilePath, Watch)>,
    pairs: Vec<WatchedPair>,
}

#[derive(Debug)]
struct WatchedPair {
    files: Certificate,
    watch: Watch,
    /// `None` for a file in a folder that has never held a pair.
    pair: Option<Pair>,
}

impl Source {
    fn load(
        settings: &CertificateSource,
        parsed: &Parsed,
        report: &mut Diagnostics,
    ) -> Option<Source> {
        let (folder, listed) = match settings {
            CertificateSource::Files(files) => (None, vec![files.clone()]),
            CertificateSource::Folder(path) => {
                let watched = (path.clone(), Watch::new(&[path]));
                (Some(watched), reported(folder::list(path), report)?)
            }
        };
        let load = |files: Certificate| {
            let watch = Watch::new(&[&files.cert, &files.key]);
            let pair = reported(read(&files, folder.is_some(), parsed), report)?;
            let warning = |pair: &Pair| pair.warning(&files.cert, EXPIRY_WARNING_DAYS);
            report.extend(pair.as_ref().and_then(warning));
            Some(WatchedPair { files, watch, pair })
        };
        let loaded = Vec::from_iter(listed.into_iter().map(load));
        let pairs: Vec<_> = loaded.into_iter().collect::<Option<_>>()?;
        if let Some((path, _)) = &folder
            && pairs.iter().all(|one| one.pair.is_none())
        {
            return reported(Err(folder::without_certificate(path)), report);
        }
        Some(Source { folder, pairs })
    }

    /// Whether what it serves may have changed.
    fn refresh(&mut self) -> bool {
        let mut changed = self.follow_folder().is_some();
        for WatchedPair { files, watch, pair } in &mut self.pairs {
            let meanwhile = match pair {
                Some(_) => "still serving the old certificate",
                None => "not serving a new certificate yet",
            };
            let read = || read(files, self.folder.is_some(), &Parsed::default());
            if let Some(Some(new)) = watch.reread(meanwhile, read) {
                new.log_renewal(&files.cert);
                (*pair, changed) = (Some(new), true);
            }
        }
        changed
    }

    /// Takes in the files that have come, unread, and drops those that have gone.
    fn follow_folder(&mut self) -> Option<()> {
        let (path, watch) = self.folder.as_mut()?;
        let listed = watch.reread("still serving the old certificates", || folder::list(path))?;
        let by_path = |one: WatchedPair| (one.files.cert.path.clone(), one);
        let mut known: HashMap<_, _> = self.pairs.drain(..).map(by_path).collect();
        self.pairs.extend(listed.into_iter().map(|files| {
            known
                .remove(&files.cert.path)
                .unwrap_or_else(|| WatchedPair {
                    watch: Watch::unread(&[&files.cert, &files.key]),
                    files,
                    pair: None,
                })
        }));
        Some(())
    }
}

fn read(files: &Certificate, in_folder: bool, parsed: &Parsed) -> Result<Option<Pair>, Diagnostic> {
    match in_folder {
        true => folder::read(files, parsed),
        false => parsed.read(files).map(Some),
    }
}
