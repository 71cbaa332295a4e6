//! From TLS settings to rustls's configurations. Nothing here touches a connection.

mod certificates;
mod connector;
mod pem;
mod subject;
#[cfg(test)]
mod tests;
mod tickets;

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use rustls::ServerConfig;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};

use crate::config::{Diagnostic, Diagnostics, FilePath, Frontend, Protocol};
use certificates::Certificates;
pub use connector::Connector;
pub use subject::subject;

/// A client that offers none of these is refused, and `curl --http1.0` offers only the last.
const HTTP_PROTOCOLS: [&[u8]; 3] = [b"h2", b"http/1.1", b"http/1.0"];

static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));
const HAS_DEFAULTS: &str = "the default provider serves the default versions";

/// The server's side of TLS, for one frontend.
#[derive(Clone, Debug)]
pub struct Terminator {
    config: Arc<ServerConfig>,
    certificates: Arc<Certificates>,
}

impl Terminator {
    /// Reads the frontend's files. `None` if it has no TLS, or `report` was given an error.
    pub fn load(frontend: &Frontend, report: &mut Diagnostics) -> Option<Terminator> {
        let settings = frontend.tls.as_ref()?;
        let certificates = Certificates::load(&settings.certificates, report);
        let verifier = settings.client_ca.as_ref().map(client_verifier);
        let verifier = reported(verifier.transpose(), report)?;
        let certificates = Arc::new(certificates?);

        let builder = ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .expect(HAS_DEFAULTS);
        let builder = match verifier.clone() {
            Some(verifier) => builder.with_client_cert_verifier(verifier),
            None => builder.with_no_client_auth(),
        };
        let mut config = builder.with_cert_resolver(certificates.clone());
        if frontend.protocol == Protocol::Http {
            config.alpn_protocols = HTTP_PROTOCOLS.map(Vec::from).into();
        }
        // Tickets need no table that workers would contend for. Each resumption earns a new one,
        // so one is enough.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.ticketer = tickets::ticketer(verifier);
        config.send_tls13_tickets = 1;
        Some(Terminator {
            config: Arc::new(config),
            certificates,
        })
    }

    pub fn config(&self) -> Arc<ServerConfig> {
        self.config.clone()
    }

    /// Serves each certificate whose files have changed, once it and its key match. Costs two
    /// `stat` calls a certificate when nothing has.
    pub fn refresh(&self) {
        self.certificates.refresh();
    }

    /// Each certificate being served: its file, and the Unix time at which it expires.
    pub fn expiries(&self) -> Vec<(PathBuf, i64)> {
        self.certificates.expiries()
    }
}

fn client_verifier(file: &FilePath) -> Result<Arc<dyn ClientCertVerifier>, Diagnostic> {
    let roots = pem::roots(file, &pem::certificates(file)?)?;
    let verifier =
        WebPkiClientVerifier::builder_with_provider(Arc::new(roots), PROVIDER.clone()).build();
    verifier.map_err(|error| pem::fault(file, format!("cannot vouch for clients: {error}")))
}

fn reported<T>(result: Result<T, Diagnostic>, report: &mut Diagnostics) -> Option<T> {
    result.map_err(|error| report.push(error)).ok()
}
