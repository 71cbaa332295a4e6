//! Client certificates, and the session tickets of clients that have shown one.
//!
//! rustls resumes a session with the certificate that it began with, and checks nothing. So each
//! ticket is sealed with what its verdict rests on: a digest of the authorities, and the time at
//! which the chain expires. A resumption earns a new ticket with the same time. A ticket that does
//! not hold leads to a full handshake.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use aws_lc_rs::digest::{self, Digest, SHA256};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ProducesTickets, WebPkiClientVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::{PROVIDER, pem, ticket_keys};
use crate::config::{Diagnostic, FilePath};

/// Apart from the others, so that a frontend that asks for no certificate finds none in a ticket.
static TICKET_KEYS: LazyLock<Arc<dyn ProducesTickets>> = LazyLock::new(ticket_keys);

/// The authorities that a frontend's clients must have a certificate from.
#[derive(Clone, Debug)]
pub struct ClientAuth {
    verifier: Arc<dyn ClientCertVerifier>,
    /// Of all that `verifier` judges by, but the time.
    digest: Digest,
}

impl ClientAuth {
    pub fn load(file: &FilePath) -> Result<ClientAuth, Diagnostic> {
        let authorities = pem::certificates(file)?;
        let mut digest = digest::Context::new(&SHA256);
        authorities.iter().for_each(|der| digest.update(der));
        let roots = Arc::new(pem::roots(file, &authorities)?);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, PROVIDER.clone()).build();
        let unusable = |error| pem::fault(file, format!("cannot vouch for clients: {error}"));
        Ok(ClientAuth {
            verifier: verifier.map_err(unusable)?,
            digest: digest.finish(),
        })
    }

    pub fn handshake(&self) -> Arc<Handshake> {
        Arc::new(Handshake {
            auth: self.clone(),
            expiry: AtomicI64::new(i64::MAX),
        })
    }
}

/// The verifier and the ticketer of one connection.
#[derive(Debug)]
pub struct Handshake {
    auth: ClientAuth,
    /// In Unix time: the earliest of all the certificates and tickets that the client has shown.
    expiry: AtomicI64,
}

impl ProducesTickets for Handshake {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        TICKET_KEYS.lifetime()
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        let expiry = self.expiry.load(Relaxed).to_be_bytes();
        TICKET_KEYS.encrypt(&[self.auth.digest.as_ref(), &expiry, session].concat())
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let plain = TICKET_KEYS.decrypt(ticket)?;
        let rest = plain.strip_prefix(self.auth.digest.as_ref())?;
        let (expiry, session) = rest.split_first_chunk()?;
        let expiry = i64::from_be_bytes(*expiry);
        (UnixTime::now().as_secs().cast_signed() <= expiry).then(|| {
            self.expiry.fetch_min(expiry, Relaxed);
            session.to_vec()
        })
    }
}

impl ClientCertVerifier for Handshake {
    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.auth.verifier.verify_client_cert(leaf, issuers, now)?;
        for der in issuers.iter().chain([leaf]) {
            let parsed = x509_parser::parse_x509_certificate(der);
            let expiry = parsed.map_or(0, |(_, it)| it.validity().not_after.timestamp());
            self.expiry.fetch_min(expiry, Relaxed);
        }
        Ok(verified)
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.auth.verifier.root_hint_subjects()
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        (self.auth.verifier).verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        (self.auth.verifier).verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.auth.verifier.supported_verify_schemes()
    }
}
