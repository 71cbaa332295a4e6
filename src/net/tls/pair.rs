//! A certificate and its key, from their files.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::digest;
use foldhash::HashMap;
use rustls::sign::CertifiedKey;
use x509_parser::prelude::{ASN1Time, GeneralName, Validity, X509Certificate};

use super::pem;
use crate::config::{Certificate, Diagnostic, FilePath};

/// A chain and the key that is known to match it.
#[derive(Clone, Debug)]
pub struct Pair {
    pub key: Arc<CertifiedKey>,
    /// In lower case.
    pub names: Vec<String>,
    pub validity: Validity,
    /// Of the texts that it was parsed from.
    digest: Digest,
}

type Digest = [u8; digest::SHA256_OUTPUT_LEN];

/// Pairs by their texts. To parse and check a key costs ten times as much as to read it.
#[derive(Debug, Default)]
pub struct Parsed(HashMap<Digest, Pair>);

impl Parsed {
    pub fn add(&mut self, pair: &Pair) {
        self.0.insert(pair.digest, pair.clone());
    }

    pub fn get(&self, cert: &str, key: &str) -> Option<Pair> {
        self.0.get(&digest_of(cert, key)).cloned()
    }

    /// As [`Pair::read`].
    pub fn read(&self, files: &Certificate) -> Result<Pair, Diagnostic> {
        let (cert, key) = (pem::text(&files.cert)?, pem::text(&files.key)?);
        (self.get(&cert, &key)).map_or_else(|| Pair::parse(files, &cert, &key), Ok)
    }
}

fn digest_of(cert: &str, key: &str) -> Digest {
    let mut context = digest::Context::new(&digest::SHA256);
    for part in [&cert.len().to_le_bytes(), cert.as_bytes(), key.as_bytes()] {
        context.update(part);
    }
    let mut digest = Digest::default();
    digest.copy_from_slice(context.finish().as_ref());
    digest
}

impl Pair {
    pub fn read(files: &Certificate) -> Result<Pair, Diagnostic> {
        Parsed::default().read(files)
    }

    /// From the texts of the two files.
    pub(super) fn parse(files: &Certificate, cert: &str, key: &str) -> Result<Pair, Diagnostic> {
        let digest = digest_of(cert, key);
        let chain = pem::parse_certificates(&files.cert, &pem::tidy(cert.as_bytes()))?;
        let key = pem::signing_key(&files.key, &pem::tidy(key.as_bytes()))?;
        let parse = |der| x509_parser::parse_x509_certificate(der).map(|(_, parsed)| parsed);
        let parsed: Result<Vec<_>, _> = chain.iter().map(|der| parse(der)).collect();
        let parsed = parsed.map_err(|_| files.cert.fault("holds a damaged certificate"))?;

        let public = key.public_key();
        let is_ours = |one: &X509Certificate| Some(one.public_key().raw) == public.as_deref();
        let Some(leaf) = parsed.iter().position(is_ours) else {
            let cert = files.cert.path.display();
            let what = format!("holds a key that does not match the certificate in `{cert}`");
            return Err(files.key.fault(what));
        };
        let ordered = chain_order(&parsed, leaf).into_iter();
        let ordered = ordered.map(|index| chain[index].clone()).collect();
        Ok(Pair {
            names: names(&parsed[leaf]),
            validity: parsed[leaf].validity().clone(),
            key: Arc::new(CertifiedKey::new(ordered, key)),
            digest,
        })
    }

    /// If it is not valid now, or will not be in `days`. Never an error: one site's lapsed
    /// certificate must not keep the others from starting.
    pub fn warning(&self, file: &FilePath, days: i64) -> Option<Diagnostic> {
        let (start, end) = (self.validity.not_before, self.validity.not_after);
        let now = ASN1Time::now();
        let days_left = (end.timestamp() - now.timestamp()) / (24 * 60 * 60);
        let trouble = if end < now {
            format!("expired on {end}")
        } else if now < start {
            format!("is not valid until {start}")
        } else if days_left < days {
            format!("expires on {end}, within {days} days")
        } else {
            return None;
        };
        let message = format!("the certificate in `{}` {trouble}", file.path.display());
        Some(file.place.warning(message))
    }

    pub fn valid(&self) -> Range<SystemTime> {
        let time =
            |it: ASN1Time| UNIX_EPOCH + Duration::from_secs(it.timestamp().max(0).unsigned_abs());
        time(self.validity.not_before)..time(self.validity.not_after)
    }

    pub fn log_renewal(&self, file: &FilePath) {
        let (file, expires) = (file.path.display(), self.validity.not_after);
        tracing::info!(%file, %expires, "certificate renewed");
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
