//! Handshakes in memory, between configurations made from files.

use std::fs;
use std::time::{Duration, SystemTime};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, Connection, HandshakeKind, ServerConnection};
use tempfile::TempDir;

use super::*;
use crate::config::{Address, BackendProtocol, BackendTls, Certificate, FilePath};
use crate::config::{CertificateSource, FrontendTls, Severity};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

fn params(names: &[&str]) -> CertificateParams {
    let names: Vec<_> = names.iter().map(ToString::to_string).collect();
    let mut params = CertificateParams::new(names.clone()).unwrap();
    params
        .distinguished_name
        .push(DnType::CommonName, &names[0]);
    params
}

fn expiring(mut params: CertificateParams, at: SystemTime) -> CertificateParams {
    params.not_after = at.into();
    params
}

/// An authority, and a folder for what it issues.
struct Authority {
    folder: TempDir,
    issuer: Issuer<'static, KeyPair>,
    root: FilePath,
}

impl Authority {
    fn new() -> Authority {
        let (folder, key) = (TempDir::new().unwrap(), KeyPair::generate().unwrap());
        let mut params = params(&["root.test"]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let root = FilePath::new(folder.path().join("root"));
        fs::write(&root.path, params.self_signed(&key).unwrap().pem()).unwrap();
        let issuer = Issuer::new(params, key);
        Authority {
            folder,
            issuer,
            root,
        }
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) -> FilePath {
        let file = FilePath::new(self.folder.path().join(name));
        fs::write(&file.path, text).unwrap();
        file
    }

    fn issue(&self, name: &str, params: CertificateParams) -> Certificate {
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.issuer).unwrap();
        Certificate {
            cert: self.write(&format!("{name}.pem"), certificate.pem()),
            key: self.write(&format!("{name}.key"), key.serialize_pem()),
        }
    }

    fn site(&self) -> Certificate {
        self.issue("site", params(&["site.test"]))
    }

    /// Trusts this authority, and remembers its sessions.
    fn client(&self, identity: &Certificate, version: &'static Version) -> Arc<ClientConfig> {
        let roots = pem::roots(&self.root, &pem::certificates(&self.root).unwrap()).unwrap();
        let key = PrivateKeyDer::from_pem_file(&identity.key.path).unwrap();
        let config = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![leaf(identity)], key);
        Arc::new(config.unwrap())
    }
}

type Version = rustls::SupportedProtocolVersion;

fn leaf(files: &Certificate) -> CertificateDer<'static> {
    CertificateDer::from_pem_file(&files.cert.path).unwrap()
}

fn try_load(pairs: &[&Certificate], ca: Option<&FilePath>) -> (Option<Terminator>, Diagnostics) {
    let mut frontend = Frontend::new("web", Protocol::Http);
    frontend.tls = Some(FrontendTls {
        certificates: Vec::from_iter(pairs.iter().map(|&it| CertificateSource::Files(it.clone()))),
        client_ca: ca.cloned(),
        ..FrontendTls::default()
    });
    let mut report = Diagnostics::default();
    (Terminator::load(&frontend, None, &mut report), report)
}

fn load(pairs: &[&Certificate], client_ca: Option<&FilePath>) -> Terminator {
    let (terminator, report) = try_load(pairs, client_ca);
    terminator.unwrap_or_else(|| panic!("{report}"))
}

fn connector(ca: Option<&FilePath>) -> Connector {
    let settings = BackendTls {
        ca: ca.cloned(),
        verify: ca.is_some(),
        ..BackendTls::default()
    };
    Connector::load(&settings, BackendProtocol::Http2, &mut Default::default()).unwrap()
}

/// The client's end and the server's, once neither has more to say.
fn shake(
    client: &Arc<ClientConfig>,
    name: &'static str,
    server: &Terminator,
) -> Result<[Connection; 2], rustls::Error> {
    let client = ClientConnection::new(client.clone(), name.try_into().unwrap())?;
    let server = ServerConnection::new(server.config())?;
    let mut ends = [Connection::from(client), Connection::from(server)];
    while let Some(from) = ends.iter().position(|end| end.wants_write()) {
        let mut bytes = Vec::new();
        ends[from].write_tls(&mut bytes).unwrap();
        let mut bytes = &bytes[..];
        while !bytes.is_empty() {
            ends[1 - from].read_tls(&mut bytes).unwrap();
            ends[1 - from].process_new_packets()?;
        }
    }
    Ok(ends)
}

fn served(server: &Terminator, name: &'static str) -> Vec<CertificateDer<'static>> {
    let [client, _] = shake(&connector(None).config(), name, server).unwrap();
    client.peer_certificates().unwrap().to_vec()
}

fn resumes(client: &Arc<ClientConfig>, server: &Terminator) -> Result<bool, rustls::Error> {
    let [_, server] = shake(client, "site.test", server)?;
    Ok(server.handshake_kind() == Some(HandshakeKind::Resumed))
}

#[test]
fn an_exact_name_beats_a_wildcard_which_beats_the_first() {
    let authority = Authority::new();
    let first = authority.site();
    let wild = authority.issue("wild", params(&["*.shop.test"]));
    let exact = authority.issue("exact", params(&["other.test", "Pay.Shop.test"]));
    let server = load(&[&first, &wild, &exact], None);
    for (name, expected) in [
        ("pay.SHOP.test", &exact),
        ("www.shop.test", &wild),
        ("a.www.shop.test", &first),
        ("shop.test", &first),
        ("192.0.2.1", &first),
    ] {
        assert_eq!(served(&server, name), [leaf(expected)], "{name}");
    }
}

#[test]
fn the_old_pair_is_served_until_the_new_one_matches() {
    let authority = Authority::new();
    let live = authority.site();
    let server = load(&[&live], None);
    let (old, old_expiry) = (leaf(&live), server.expiries());
    let end = SystemTime::UNIX_EPOCH + 40_000 * DAY;
    let new = authority.issue("new", expiring(params(&["site.test"]), end));

    fs::copy(&new.cert.path, &live.cert.path).unwrap();
    server.refresh();
    assert_eq!(served(&server, "site.test"), [old]);
    assert_eq!(server.expiries(), old_expiry);

    fs::copy(&new.key.path, &live.key.path).unwrap();
    server.refresh();
    assert_eq!(served(&server, "site.test"), [leaf(&new)]);
    assert_eq!(server.expiries(), [(live.cert.path, 40_000 * 86_400)]);
}

#[test]
fn untidy_files_give_the_same_chain() {
    let authority = Authority::new();
    let site = authority.site();
    let parts = [&site.key, &site.cert, &authority.root];
    let parts = parts.map(|file| fs::read_to_string(&file.path).unwrap());
    let chain = [
        leaf(&site),
        pem::certificates(&authority.root).unwrap().remove(0),
    ];
    let variants: [fn(&String) -> String; 5] = [
        |text| format!("\u{feff}{text}"),
        |text| text.replace('\n', "\r\n"),
        |text| text.trim_end().into(),
        |text| text.replace('\n', " \n    "),
        |text| format!("Bag Attributes\n    friendlyName: site\n{text}"),
    ];
    for variant in variants {
        let cert = authority.write("all", parts.iter().map(variant).collect::<String>());
        let key = cert.clone();
        let server = load(&[&Certificate { cert, key }], None);
        assert_eq!(served(&server, "site.test"), chain);
    }
}

#[test]
fn every_wrong_file_is_named_with_its_cause() {
    let authority = Authority::new();
    let (site, other) = (authority.site(), authority.issue("other", params(&["x"])));
    let text = |file: &FilePath| fs::read_to_string(&file.path).unwrap();
    let locked = text(&site.key).replace("PRIVATE", "ENCRYPTED PRIVATE");
    let locked = authority.write("locked", locked);
    let cut = authority.write("cut", &text(&site.cert)[..200]);
    let absent = FilePath::new(authority.folder.path().join("absent"));
    let cases = [
        (
            &site.cert,
            &other.key,
            "other.key` holds a key that does not match",
        ),
        (&site.cert, &site.cert, "site.pem` holds no private key"),
        (&site.key, &site.key, "site.key` holds no certificate"),
        (
            &site.cert,
            &locked,
            "locked` holds a key that needs a passphrase",
        ),
        (&cut, &site.key, "cut` is damaged"),
        (&absent, &site.key, "absent` cannot be read"),
    ];
    let pairs = cases.map(|(cert, key, _)| Certificate {
        cert: cert.clone(),
        key: key.clone(),
    });
    let (terminator, report) = try_load(&pairs.each_ref(), None);
    assert!(terminator.is_none());
    assert_eq!(report.count(Severity::Error), cases.len());
    for (error, (_, _, expected)) in report.iter().zip(cases) {
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn expiry_is_a_warning() {
    let (authority, now) = (Authority::new(), SystemTime::now());
    for (end, expected) in [
        (now - DAY, Some("expired on")),
        (now + 29 * DAY, Some("expires on")),
        (now + 31 * DAY, None),
    ] {
        let site = authority.issue("site", expiring(params(&["site.test"]), end));
        let (terminator, report) = try_load(&[&site], None);
        assert!(terminator.is_some());
        match expected {
            Some(words) => assert!(report.to_string().contains(words), "{report}"),
            None => assert!(report.is_empty(), "{report}"),
        }
    }
}

#[test]
fn a_session_resumes_only_where_its_certificate_would_pass() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let (site, alice) = (ours.site(), ours.issue("alice", params(&["alice"])));
    let server = |client_ca| load(&[&site], client_ca);
    let (open, guarded, foreign) = (None, Some(&ours.root), Some(&theirs.root));
    for version in rustls::ALL_VERSIONS {
        for (first, second, expected) in [
            (open, open, Some(true)),
            (guarded, guarded, Some(true)),
            (open, guarded, Some(false)),
            (guarded, open, Some(false)),
            (open, foreign, None),
            (guarded, foreign, None),
        ] {
            let client = ours.client(&alice, version);
            assert_eq!(resumes(&client, &server(first)), Ok(false));
            assert_eq!(resumes(&client, &server(second)).ok(), expected);
        }
    }
}

#[test]
fn a_subject_cannot_forge_attributes_or_headers() {
    let mut params = params(&["alice"]);
    params.distinguished_name = rcgen::DistinguishedName::new();
    let name = &mut params.distinguished_name;
    name.push(DnType::OrganizationName, "#1 Café");
    name.push(DnType::CommonName, "eve,CN=admin\r\nX: y ");
    let certificate = params.self_signed(&KeyPair::generate().unwrap()).unwrap();
    assert_eq!(
        subject(certificate.der()).unwrap(),
        r"CN=eve\,CN=admin\0D\0AX: y\20,O=\#1 Caf\C3\A9"
    );
}

#[test]
fn a_backend_must_have_the_right_issuer_and_name() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let server = load(&[&ours.site()], None);
    let (trusting, wary) = (connector(Some(&ours.root)), connector(Some(&theirs.root)));
    let [client, _] = shake(&trusting.config(), "site.test", &server).unwrap();
    assert_eq!(client.alpn_protocol(), Some(&b"h2"[..]));
    assert!(shake(&trusting.config(), "other.test", &server).is_err());
    assert!(shake(&wary.config(), "site.test", &server).is_err());
    assert_eq!(trusting, connector(Some(&ours.root)));
    assert_ne!(trusting, wary);
}

#[test]
fn a_backend_may_be_its_own_authority() {
    let (folder, now) = (Authority::new(), SystemTime::now());
    for (end, name, passes) in [
        (now + DAY, "site.test", true),
        (now + DAY, "other.test", false),
        (now - DAY, "site.test", false),
    ] {
        let mut params = expiring(params(&["site.test"]), end);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let key = KeyPair::generate().unwrap();
        let own = Certificate {
            cert: folder.write("own.pem", params.self_signed(&key).unwrap().pem()),
            key: folder.write("own.key", key.serialize_pem()),
        };
        let client = connector(Some(&own.cert));
        assert_eq!(
            shake(&client.config(), name, &load(&[&own], None)).is_ok(),
            passes
        );
    }
}

#[test]
fn the_server_name_is_the_host_as_written() {
    let tcp = Address::Tcp("[::1]:443".parse().unwrap());
    for (host, address, expected) in [
        (Some("app.internal."), &tcp, "app.internal"),
        (None, &tcp, "::1"),
        (None, &Address::Unix("app.sock".into()), "localhost"),
    ] {
        let name = connector(None).server_name(host, address);
        assert_eq!(name.unwrap().to_str(), expected);
    }
}

#[test]
fn a_reload_parses_only_the_pairs_whose_texts_have_changed() {
    let authority = Authority::new();
    let files = authority.site();
    let mut parsed = pair::Parsed::default();
    let first = parsed.read(&files).unwrap();
    parsed.add(&first);
    let is_first = |pair: Pair| Arc::ptr_eq(&pair.key, &first.key);
    assert!(is_first(parsed.read(&files).unwrap()));
    assert!(is_first(folder::read(&files, &parsed).unwrap().unwrap()));

    authority.write("site.key", KeyPair::generate().unwrap().serialize_pem());
    assert!(parsed.read(&files).is_err() && folder::read(&files, &parsed).is_err());
    assert!(!is_first(parsed.read(&authority.site()).unwrap()));
}
