//! A throwaway authority, and a certificate from it for each kind of key.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::{ClientConfig, HandshakeKind, RootCertStore};

use crate::Result;

pub const HOST: &str = "www.bench.test";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Ecdsa,
    Rsa,
}

pub struct Certificates {
    folder: PathBuf,
    roots: Arc<RootCertStore>,
}

impl Certificates {
    pub fn write(folder: &Path) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let mut roots = RootCertStore::empty();
        roots.add(authority.der().clone())?;
        let this = Self {
            folder: folder.into(),
            roots: roots.into(),
        };
        fs::write(this.authority(), authority.pem())?;

        // P-256 and 2,048 bits.
        for (key, algorithm) in [
            (Key::Ecdsa, &rcgen::PKCS_ECDSA_P256_SHA256),
            (Key::Rsa, &rcgen::PKCS_RSA_SHA256),
        ] {
            let pair = KeyPair::generate_for(algorithm)?;
            let mut params = CertificateParams::new([HOST.to_owned()])?;
            params.distinguished_name.push(DnType::CommonName, HOST);
            fs::write(
                this.site(key),
                params.signed_by(&pair, &authority)?.pem() + &pair.serialize_pem(),
            )?;
        }
        Ok(this)
    }

    pub fn authority(&self) -> String {
        format!("{}/authority.pem", self.folder.display())
    }

    /// The file with both the certificate and its key.
    pub fn site(&self, key: Key) -> String {
        format!("{}/{key:?}.pem", self.folder.display())
    }

    /// A client with an empty session cache, offering the one group and cipher that h2load does.
    pub fn client(&self, handshakes: HandshakeKind) -> Result<Arc<ClientConfig>> {
        let provider = CryptoProvider {
            cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
            kx_groups: vec![aws_lc_rs::kx_group::X25519],
            ..aws_lc_rs::default_provider()
        };
        let builder = ClientConfig::builder_with_provider(provider.into());
        let builder = builder.with_protocol_versions(&[&rustls::version::TLS13])?;
        let mut config = builder
            .with_root_certificates(self.roots.clone())
            .with_no_client_auth();
        if handshakes == HandshakeKind::Full {
            config.resumption = Resumption::disabled();
        }
        Ok(config.into())
    }
}
