//! The client's side of TLS, toward a pool's backends.

use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use super::{HAS_DEFAULTS, PROVIDER, pem, reported};
use crate::config::{Address, BackendProtocol, BackendTls, Diagnostic, Diagnostics};
use crate::failure::{Failure, Reason};

/// Read once: a file may have a thousand pools, and a system has over a hundred roots.
static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

/// Two are equal if a connection made by one would do for the other.
#[derive(Clone, Debug)]
pub struct Connector {
    config: Arc<ClientConfig>,
    verifier: Arc<Verifier>,
    server_name: Option<ServerName<'static>>,
}

impl Connector {
    /// `None` if `report` was given an error.
    pub fn load(
        settings: &BackendTls,
        protocol: BackendProtocol,
        report: &mut Diagnostics,
    ) -> Option<Connector> {
        let server_name = settings.server_name.as_deref().map(parse_name).transpose();
        let server_name = server_name.map_err(|why| settings.place.error(why));
        let server_name = reported(server_name, report);
        let trust = settings.verify.then(|| Trust::load(settings)).transpose();
        let verifier = Arc::new(Verifier {
            trust: reported(trust, report)?,
            algorithms: PROVIDER.signature_verification_algorithms,
        });
        let mut config = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .expect(HAS_DEFAULTS)
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_no_client_auth();
        // HTTP/1.1 is what no offer means, and such a pool may just as well carry plain TCP.
        if protocol == BackendProtocol::Http2 {
            config.alpn_protocols = vec![b"h2".into()];
        }
        Some(Connector {
            config: Arc::new(config),
            verifier,
            server_name: server_name?,
        })
    }

    pub fn config(&self) -> &Arc<ClientConfig> {
        &self.config
    }

    /// The name to ask for and verify: the pool's `server_name`, or else the `host` that the
    /// backend was looked up by, or else its address.
    pub fn server_name(
        &self,
        host: Option<&str>,
        address: &Address,
    ) -> Result<ServerName<'static>, Failure> {
        let host = match (&self.server_name, host, address) {
            (Some(name), ..) => return Ok(name.clone()),
            (_, Some(host), _) => host,
            (.., Address::Tcp(address)) => return Ok(address.ip().into()),
            (.., Address::Unix(_)) => "localhost",
        };
        parse_name(host).map_err(|why| Failure::new(Reason::BackendTls, why))
    }
}

impl PartialEq for Connector {
    fn eq(&self, other: &Connector) -> bool {
        let listed = [self, other].map(|one| one.verifier.trust.as_ref().map(|it| &it.listed));
        listed[0] == listed[1]
            && self.server_name == other.server_name
            && self.config.alpn_protocols == other.config.alpn_protocols
    }
}

fn parse_name(name: &str) -> Result<ServerName<'static>, String> {
    let parsed = ServerName::try_from(name.trim_end_matches('.').to_owned());
    parsed.map_err(|_| format!("`{name}` cannot be a TLS server name"))
}

#[derive(Debug)]
struct Trust {
    roots: Arc<RootCertStore>,
    /// The certificates of the `ca` file; none for the system's roots.
    listed: Vec<CertificateDer<'static>>,
}

impl Trust {
    fn load(settings: &BackendTls) -> Result<Trust, Diagnostic> {
        let (roots, listed) = match &settings.ca {
            Some(file) => {
                let listed = pem::certificates(file)?;
                (Arc::new(pem::roots(file, &listed)?), listed)
            }
            None if SYSTEM_ROOTS.is_empty() => {
                let error = settings.place.error("this system has no root certificates");
                return Err(error.help("install the `ca-certificates` package, or set `ca`"));
            }
            None => (SYSTEM_ROOTS.clone(), Vec::new()),
        };
        Ok(Trust { roots, listed })
    }
}

/// The usual checks, and one more way to pass the first: a certificate that is itself in the `ca`
/// file. `openssl req -x509` marks what it makes as an authority, which webpki refuses as a leaf.
#[derive(Debug)]
struct Verifier {
    /// `None` accepts anything, for a probe with `verify = false`.
    trust: Option<Trust>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(Trust { roots, listed }) = &self.trust {
            let parsed = ParsedCertificate::try_from(leaf)?;
            if listed.contains(leaf) {
                verify_dates(leaf, now)?;
            } else {
                let all = self.algorithms.all;
                verify_server_cert_signed_by_trust_anchor(&parsed, roots, issuers, now, all)?;
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.trust {
            Some(_) => crypto::verify_tls12_signature(message, leaf, signature, &self.algorithms),
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.trust {
            Some(_) => crypto::verify_tls13_signature(message, leaf, signature, &self.algorithms),
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn verify_dates(leaf: &CertificateDer<'_>, now: UnixTime) -> Result<(), CertificateError> {
    let parsed = x509_parser::parse_x509_certificate(leaf);
    let (_, parsed) = parsed.map_err(|_| CertificateError::BadEncoding)?;
    match now.as_secs().cast_signed() {
        now if now < parsed.validity().not_before.timestamp() => Err(CertificateError::NotValidYet),
        now if now > parsed.validity().not_after.timestamp() => Err(CertificateError::Expired),
        _ => Ok(()),
    }
}
