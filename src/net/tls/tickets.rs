//! Session tickets.
//!
//! The keys belong to the process, so a ticket outlives a reload and any worker can read it.
//! rustls replaces them every six hours.
//!
//! rustls resumes a session with the client certificate that it began with, and checks nothing.
//! Left at that, a ticket would carry a client past another frontend's authority, past a change
//! of `client_ca`, and, as each resumption earns a new ticket, past its certificate's expiry.

use std::sync::{Arc, LazyLock};

use rustls::crypto::aws_lc_rs::Ticketer;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ParsedCertificate, ProducesTickets};
use x509_parser::asn1_rs::{FromDer, Sequence};

/// Apart, so that a frontend that asks for no certificate never finds one in a ticket.
static ANONYMOUS: LazyLock<Arc<dyn ProducesTickets>> = LazyLock::new(new_keys);
static IDENTIFIED: LazyLock<Arc<dyn ProducesTickets>> = LazyLock::new(new_keys);

fn new_keys() -> Arc<dyn ProducesTickets> {
    Ticketer::new().expect("the system has a source of randomness")
}

pub fn ticketer(verifier: Option<Arc<dyn ClientCertVerifier>>) -> Arc<dyn ProducesTickets> {
    match verifier {
        Some(verifier) => Arc::new(Reverifying(verifier)),
        None => ANONYMOUS.clone(),
    }
}

/// Honours a ticket only if its certificate would pass now. Otherwise the handshake is a full one.
#[derive(Debug)]
struct Reverifying(Arc<dyn ClientCertVerifier>);

impl ProducesTickets for Reverifying {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        IDENTIFIED.lifetime()
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        IDENTIFIED.encrypt(session)
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let session = IDENTIFIED.decrypt(ticket)?;
        let chain = chain_within(&session);
        let (leaf, issuers) = chain.split_first()?;
        let verdict = self.0.verify_client_cert(leaf, issuers, UnixTime::now());
        verdict.is_ok().then_some(session)
    }
}

/// A session's encoding is rustls's own affair, but it holds the chain as DER, and all that a
/// client chooses ahead of it is a DNS name. Should that change, nothing is found or resumed.
fn chain_within(mut session: &[u8]) -> Vec<CertificateDer<'_>> {
    let mut chain = Vec::new();
    while let Some((_, next)) = session.split_first() {
        session = match certificate_at(session) {
            Some((certificate, rest)) => {
                chain.push(certificate);
                rest
            }
            None => next,
        };
    }
    chain
}

/// Judged by the verifier's own parser, so that a leaf which once passed is never overlooked in
/// favour of something that the client put after it.
fn certificate_at(bytes: &[u8]) -> Option<(CertificateDer<'_>, &[u8])> {
    let (rest, _) = Sequence::from_der(bytes).ok()?;
    let certificate = CertificateDer::from(&bytes[..bytes.len() - rest.len()]);
    let parses = ParsedCertificate::try_from(&certificate).is_ok();
    parses.then_some((certificate, rest))
}
