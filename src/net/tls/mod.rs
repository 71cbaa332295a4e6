//! From TLS settings to rustls's configurations. Nothing here touches a connection.

mod certificates;
mod client_auth;
mod connector;
mod errors;
mod folder;
mod managed;
mod pair;
mod pem;
mod revocation;
mod subject;
#[cfg(test)]
mod tests;
mod watch;

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoClientAuth, NoServerSessionStorage, ProducesTickets, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ServerConfig, SupportedProtocolVersion};

use crate::config::{Diagnostic, Diagnostics, Frontend, Protocol, TlsVersion};
use certificates::Certificates;
use client_auth::ClientAuth;
pub use connector::{Connector, trusting_nobody};
pub use errors::{describe, describe_alert, io_error};
pub use managed::Managed;
use managed::ManagedSet;
pub use pair::Pair;
pub use pem::{parse_key, text as pem_text};
pub use subject::{alternative_names, subject};

/// A client that offers none of these is refused, and `curl --http1.0` offers only the last.
const HTTP_PROTOCOLS: [&[u8]; 3] = [b"h2", b"http/1.1", b"http/1.0"];

static ONLY_1_3: &[&SupportedProtocolVersion] = &[&rustls::version::TLS13];

static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));
const HAS_DEFAULTS: &str = "the default provider serves the default versions";

/// For frontends that ask for no certificate. `client_auth` has keys of its own.
static TICKET_KEYS: LazyLock<Arc<dyn ProducesTickets>> = LazyLock::new(ticket_keys);

/// Keys belong to the process, so a ticket outlives a reload and any worker can read it. rustls
/// replaces them every six hours.
fn ticket_keys() -> Arc<dyn ProducesTickets> {
    aws_lc_rs::Ticketer::new().expect("the system has a source of randomness")
}

/// The server's side of TLS, for one frontend.
#[derive(Clone, Debug)]
pub struct Terminator {
    /// Asks for no client certificate.
    config: Arc<ServerConfig>,
    certificates: Arc<Certificates>,
    client_auth: Option<Arc<ClientAuth>>,
    min_version: TlsVersion,
}

impl Terminator {
    /// Reads the frontend's files. `None` if it has no TLS, or `report` was given an error.
    pub fn load(
        frontend: &Frontend,
        previous: Option<&Terminator>,
        report: &mut Diagnostics,
    ) -> Option<Terminator> {
        let settings = frontend.tls.as_ref()?;
        let previous = previous.map(|it| &*it.certificates);
        let certificates = Certificates::load(&settings.certificates, previous, report);
        let client_auth = match &settings.client_ca {
            Some(file) => Some(Arc::new(ClientAuth::load(file, settings, report)?)),
            None => None,
        };
        let (certificates, min_version) = (Arc::new(certificates?), settings.min_version);
        let (verifier, ticketer) = (Arc::new(NoClientAuth), TICKET_KEYS.clone());
        let mut config = server_config(min_version, certificates.clone(), verifier, ticketer);
        config.alpn_protocols = match frontend.protocol {
            Protocol::Http => HTTP_PROTOCOLS.map(Vec::from).into(),
            _ => settings.alpn.iter().cloned().map(Vec::from).collect(),
        };
        Some(Terminator {
            config: Arc::new(config),
            certificates,
            client_auth,
            min_version,
        })
    }

    /// The configuration for one connection. It must not be used for a second.
    pub fn config(&self) -> Arc<ServerConfig> {
        let Some(client_auth) = &self.client_auth else {
            return self.config.clone();
        };
        let handshake = client_auth.handshake();
        let (certificates, verifier) = (self.certificates.clone(), handshake.clone());
        let mut config = server_config(self.min_version, certificates, verifier, handshake);
        config.alpn_protocols = self.config.alpn_protocols.clone();
        Arc::new(config)
    }

    /// Applies changed revocation lists, and serves each certificate whose files have changed once
    /// it and its key match. It blocks on two `stat` calls a certificate when nothing has changed,
    /// and holds up no other method.
    pub fn refresh(&self) {
        if let Some(client_auth) = &self.client_auth {
            client_auth.refresh();
        }
        self.certificates.refresh();
    }

    /// Whether one of the files' certificates has this name.
    pub fn has_file_for(&self, host: &str) -> bool {
        self.certificates.has_file_for(host)
    }

    /// Serves these too, as they come. Only the first call counts.
    pub fn manage(&self, certificates: Vec<Arc<Managed>>) {
        (self.certificates.managed).get_or_init(|| ManagedSet::new(certificates));
    }

    /// The Unix time at which the first of the revocation lists is to be replaced.
    pub fn crl_next_update(&self) -> Option<i64> {
        self.client_auth.as_ref()?.crl_next_update()
    }

    /// Each certificate being served: its file, and the Unix time at which it expires.
    pub fn expiries(&self) -> Vec<(PathBuf, i64)> {
        self.certificates.expiries()
    }
}

/// For handshakes that show one certificate under one protocol, and leave no session behind.
pub fn single_purpose(
    certificate: CertificateDer<'static>,
    key: &PrivateKeyDer,
    protocol: &[u8],
) -> Result<Arc<ServerConfig>, rustls::Error> {
    let pair = CertifiedKey::new(vec![certificate], aws_lc_rs::sign::any_supported_type(key)?);
    let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(pair)));
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.alpn_protocols = vec![protocol.into()];
    Ok(Arc::new(config))
}

fn server_config(
    min_version: TlsVersion,
    certificates: Arc<dyn ResolvesServerCert>,
    verifier: Arc<dyn ClientCertVerifier>,
    ticketer: Arc<dyn ProducesTickets>,
) -> ServerConfig {
    let versions = match min_version {
        TlsVersion::V1_2 => rustls::ALL_VERSIONS,
        TlsVersion::V1_3 => ONLY_1_3,
    };
    let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(versions)
        .expect(HAS_DEFAULTS)
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(certificates);
    // Tickets need no table that workers would contend for. Each resumption earns a new one,
    // so one is enough.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.ticketer = ticketer;
    config.send_tls13_tickets = 1;
    config
}

fn reported<T>(result: Result<T, Diagnostic>, report: &mut Diagnostics) -> Option<T> {
    result.map_err(|error| report.push(error)).ok()
}
