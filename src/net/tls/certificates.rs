//! A frontend's certificates: which one a client gets, and their renewal.

use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::ArcSwap;
use foldhash::HashMap;
use parking_lot::Mutex;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use x509_parser::prelude::{ASN1Time, GeneralName, Validity, X509Certificate};

use super::{pem, reported};
use crate::config::{Certificate, Diagnostic, Diagnostics};
use crate::stamp::Stamp;

/// ACME clients renew before this, so a warning means that renewal is not working.
const EXPIRY_WARNING_DAYS: i64 = 30;

#[derive(Debug)]
pub struct Certificates {
    /// Locked while files are read, so only `refresh` takes it. All else reads `index`.
    watched: Mutex<Vec<WatchedPair>>,
    index: ArcSwap<Index>,
}

impl Certificates {
    /// Reports on every pair, not only on the first that is wrong.
    pub fn load(files: &[Certificate], report: &mut Diagnostics) -> Option<Certificates> {
        let load = |files: &Certificate| {
            let stamps = stamps(files);
            let pair = reported(Pair::read(files), report)?;
            report.extend(pair.warning(files));
            Some(WatchedPair {
                files: files.clone(),
                stamps,
                behind: false,
                pair,
            })
        };
        let loaded: Vec<_> = files.iter().map(load).collect();
        let watched: Vec<_> = loaded.into_iter().collect::<Option<_>>()?;
        Some(Certificates {
            index: ArcSwap::from_pointee(Index::new(&watched)),
            watched: Mutex::new(watched),
        })
    }

    pub fn refresh(&self) {
        // An earlier call that hangs on one of these files must not take this one with it.
        let Some(mut watched) = self.watched.try_lock() else {
            return;
        };
        let mut renewed = false;
        for one in watched.iter_mut() {
            renewed |= one.renew();
        }
        if renewed {
            self.index.store(Arc::new(Index::new(&watched)));
        }
    }

    pub fn expiries(&self) -> Vec<(PathBuf, i64)> {
        self.index.load().expiries.clone()
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let index = self.index.load();
        let candidates = index.candidates(hello.server_name());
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
}

impl Index {
    fn new(watched: &[WatchedPair]) -> Index {
        let mut index = Index::default();
        for WatchedPair { pair, files, .. } in watched {
            for name in &pair.names {
                let entry = match name.strip_prefix("*.") {
                    Some(parent) => index.wildcard.entry(parent.into()),
                    None => index.exact.entry(name.clone()),
                };
                entry.or_default().push(pair.key.clone());
            }
            index.all.push(pair.key.clone());
            let expiry = pair.validity.not_after.timestamp();
            index.expiries.push((files.cert.path.clone(), expiry));
        }
        index
    }

    /// rustls gives the name in lower case.
    fn candidates(&self, name: Option<&str>) -> &[Arc<CertifiedKey>] {
        let named = name.and_then(|name| {
            let name = name.trim_end_matches('.');
            let by_wildcard = || self.wildcard.get(name.split_once('.')?.1);
            self.exact.get(name).or_else(by_wildcard)
        });
        named.unwrap_or(&self.all)
    }
}

#[derive(Debug)]
struct WatchedPair {
    files: Certificate,
    /// Taken before the last read, so that a write during it is seen next time.
    stamps: Stamps,
    /// The last read failed, perhaps for a passing reason, so `pair` is older than the files.
    behind: bool,
    pair: Pair,
}

impl WatchedPair {
    /// Whether a new pair has taken the old one's place.
    fn renew(&mut self) -> bool {
        let stamps = stamps(&self.files);
        let changed = std::mem::replace(&mut self.stamps, stamps) != stamps;
        if !changed && !self.behind {
            return false;
        }
        let read = Pair::read(&self.files);
        self.behind = read.is_err();
        match read {
            Ok(pair) => {
                let (file, expires) = (self.files.cert.path.display(), pair.validity.not_after);
                tracing::info!(%file, %expires, "certificate renewed");
                self.pair = pair;
            }
            Err(error) if changed => tracing::warn!("still serving the old certificate: {error}"),
            Err(_) => {}
        }
        !self.behind
    }
}

type Stamps = [Stamp; 2];

fn stamps(files: &Certificate) -> Stamps {
    [&files.cert, &files.key].map(|file| Stamp::of(&file.path))
}

/// A chain and the key that is known to match it.
#[derive(Debug)]
struct Pair {
    key: Arc<CertifiedKey>,
    names: Vec<String>,
    validity: Validity,
}

impl Pair {
    fn read(files: &Certificate) -> Result<Pair, Diagnostic> {
        let chain = pem::certificates(&files.cert)?;
        let key = pem::key(&files.key)?;
        let parse = |der| x509_parser::parse_x509_certificate(der).map(|(_, parsed)| parsed);
        let parsed: Result<Vec<_>, _> = chain.iter().map(|der| parse(der)).collect();
        let parsed = parsed.map_err(|_| pem::fault(&files.cert, "holds a damaged certificate"))?;

        let public = key.public_key();
        let is_ours = |one: &X509Certificate| Some(one.public_key().raw) == public.as_deref();
        let Some(leaf) = parsed.iter().position(is_ours) else {
            let cert = files.cert.path.display();
            let what = format!("holds a key that does not match the certificate in `{cert}`");
            return Err(pem::fault(&files.key, what));
        };
        let ordered = chain_order(&parsed, leaf).into_iter();
        let ordered = ordered.map(|index| chain[index].clone()).collect();
        Ok(Pair {
            names: names(&parsed[leaf]),
            validity: parsed[leaf].validity().clone(),
            key: Arc::new(CertifiedKey::new(ordered, key)),
        })
    }

    /// Never an error: one site's lapsed certificate must not keep the others from starting.
    fn warning(&self, files: &Certificate) -> Option<Diagnostic> {
        let (start, end) = (self.validity.not_before, self.validity.not_after);
        let now = ASN1Time::now();
        let days_left = (end.timestamp() - now.timestamp()) / (24 * 60 * 60);
        let trouble = if end < now {
            format!("expired on {end}")
        } else if now < start {
            format!("is not valid until {start}")
        } else if days_left < EXPIRY_WARNING_DAYS {
            format!("expires on {end}, within {EXPIRY_WARNING_DAYS} days")
        } else {
            return None;
        };
        let message = format!(
            "the certificate in `{}` {trouble}",
            files.cert.path.display()
        );
        Some(files.cert.place.warning(message))
    }
}

/// Indices into `chain`: the leaf, then each certificate's issuer, then the rest in file order.
fn chain_order(chain: &[X509Certificate], leaf: usize) -> Vec<usize> {
    let mut rest = Vec::from_iter(0..chain.len());
    let mut order = Vec::new();
    let mut next = Some(leaf);
    while let Some(position) = next {
        let current = rest.remove(position);
        order.push(current);
        let issuer = chain[current].issuer().as_raw();
        next = (rest.iter()).position(|&index| chain[index].subject().as_raw() == issuer);
    }
    order.extend(rest);
    order
}

/// The DNS names, or for a certificate that has none, its common name.
fn names(certificate: &X509Certificate) -> Vec<String> {
    let extension = certificate.subject_alternative_name().ok().flatten();
    let alternatives = extension.iter().flat_map(|one| &one.value.general_names);
    let mut names: Vec<&str> = alternatives
        .filter_map(|name| match name {
            GeneralName::DNSName(name) => Some(*name),
            _ => None,
        })
        .collect();
    if names.is_empty() {
        let common = certificate.subject().iter_common_name();
        names.extend(common.filter_map(|name| name.as_str().ok()));
    }
    names.into_iter().map(str::to_ascii_lowercase).collect()
}
