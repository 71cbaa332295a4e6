//! The certificates in a folder.

use std::fs;
use std::path::PathBuf;

use rustls::pki_types::CertificateDer;

use super::pair::{Pair, Parsed};
use super::pem;
use crate::config::{Certificate, Diagnostic, FilePath};

const MAX_CERTIFICATES: usize = 20_000;

/// Each `NAME.pem` or `NAME.crt` in name order, with the `NAME.key` that it may have: at least one.
pub fn list(folder: &FilePath) -> Result<Vec<Certificate>, Diagnostic> {
    let unreadable = |error| folder.fault(format!("cannot be read: {error}"));
    let mut paths = Vec::new();
    for entry in fs::read_dir(&folder.path).map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let name = entry.file_name().to_string_lossy().to_ascii_lowercase();
        if !name.starts_with('.') && (name.ends_with(".pem") || name.ends_with(".crt")) {
            paths.push(entry.path());
        }
    }
    match paths.len() {
        0 => return Err(without_certificate(folder)),
        1..=MAX_CERTIFICATES => paths.sort(),
        count => {
            let what = format!("holds {count} certificates; the limit is {MAX_CERTIFICATES}");
            return Err(folder.fault(what));
        }
    }
    let file = |path| FilePath {
        path,
        place: folder.place.clone(),
    };
    let files = |path: PathBuf| {
        let shouts = path
            .extension()
            .is_some_and(|it| it == "PEM" || it == "CRT");
        Certificate {
            key: file(path.with_extension(if shouts { "KEY" } else { "key" })),
            cert: file(path),
        }
    };
    Ok(paths.into_iter().map(files).collect())
}

pub fn without_certificate(folder: &FilePath) -> Diagnostic {
    folder
        .fault("holds no certificate with its key")
        .help("name each `NAME.pem` or `NAME.crt`, with its key inside or in `NAME.key`")
}

/// One of what [`list`] gave. `None` for the other things that people keep in such a folder:
/// authorities, revocation lists, keys by themselves and parameters.
pub fn read(
    Certificate { cert, key }: &Certificate,
    parsed: &Parsed,
) -> Result<Option<Pair>, Diagnostic> {
    let text = pem::text(cert)?;
    if text.contains("-----BEGIN ") && !text.contains("CERTIFICATE-----") {
        return Ok(None);
    }
    let inside = text.contains("PRIVATE KEY-----");
    let key_text = if inside {
        Ok(text.clone())
    } else {
        pem::text(key)
    };
    let has_key = inside || key.path.exists();
    let chain = pem::parse_certificates(cert, &text)?;
    if chain.iter().all(|der| is_authority(der, has_key)) {
        return Ok(None);
    }
    if let Some(pair) = (key_text.as_ref().ok()).and_then(|key| parsed.get(&text, key)) {
        return Ok(Some(pair));
    }
    if !has_key {
        let key = key.path.display();
        return Err(cert.fault(format!("holds no private key, and there is no `{key}`")));
    }
    let (cert, key) = (cert.clone(), if inside { cert } else { key }.clone());
    Pair::parse(&Certificate { cert, key }, &text, &key_text?).map(Some)
}

/// `openssl req -x509` marks a server's certificate as an authority too. That one has alternative
/// names, or else its key beside it and a host as its common name.
fn is_authority(der: &CertificateDer, has_key: bool) -> bool {
    let is_host = |name: &str| name == "localhost" || (name.contains('.') && !name.contains(' '));
    x509_parser::parse_x509_certificate(der).is_ok_and(|(_, it)| {
        let mut names = it.subject().iter_common_name().flat_map(|it| it.as_str());
        let is_servers = has_key && names.any(is_host);
        it.is_ca() && matches!(it.subject_alternative_name(), Ok(None)) && !is_servers
    })
}
