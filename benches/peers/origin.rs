//! What stands behind the proxies: nginx wherever it can do the job, as it is the cheapest.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use demo_backends::Backend;
use h2::server::SendResponse;
use tokio::net::{TcpListener, UdpSocket};
use tokio::runtime::Runtime;

use crate::Result;
use crate::certificates::Key;
use crate::dialect::nginx;
use crate::feature::{self, Feature};
use crate::lab::{Lab, free_addr};
use crate::process::Process;
use crate::proxy::Kind;
use crate::traffic::{background_runtime, get};

/// What the nginx origin sends for any path, and a demo backend for `/bytes/52`.
pub const SMALL_BODY: &str = "abcdefghijklmnopqrstuvwxyzabcdefghijklmnopqrstuvwxyz";

pub struct Origin {
    pub addrs: Vec<SocketAddr>,
    server: Server,
}

enum Server {
    Nginx {
        status: SocketAddr,
        polls: AtomicU64,
        _process: Process,
    },
    Demo(Vec<Backend>),
    Echo {
        messages: Arc<AtomicU64>,
        _runtime: Runtime,
    },
}

impl Origin {
    /// Serves `/16k`, `/1m`, `/short-text`, `/text`, `/long-text`, `/json`, and a small body at any other path.
    /// No cache may keep what is under `/private/`, `/echo/` tells what it was sent, and `/auth` wants a cookie.
    /// Each backend is an address of it.
    pub fn nginx(lab: &Lab, features: &[Feature]) -> Result<Self> {
        let folder = lab.folder("origin")?;
        fs::write(folder.join("16k"), vec![b'x'; 16 << 10])?;
        fs::write(folder.join("1m"), vec![b'x'; 1 << 20])?;
        for (name, length) in [
            ("short-text", 1_100),
            ("text", 35_000),
            ("long-text", 1_000_000),
        ] {
            fs::write(folder.join(name), text(length))?;
        }
        fs::write(folder.join("json"), orders())?;
        let (status, port) = (free_addr(), free_addr().port());
        let addr = |n: usize| {
            (
                Ipv4Addr::new(127, 1, (n / 250) as u8, (n % 250) as u8 + 1),
                port,
            )
                .into()
        };
        let addrs: Vec<SocketAddr> = (0..feature::backends(features)).map(addr).collect();
        let protocol = if features.contains(&Feature::BackendTls) {
            " ssl"
        } else if features.contains(&Feature::Grpc) {
            " http2"
        } else {
            ""
        };
        let expires = if features.contains(&Feature::Cache) {
            "1h"
        } else {
            "off"
        };
        let listen: String = addrs
            .iter()
            .map(|addr| format!("listen {addr}{protocol} backlog=4096;\n"))
            .collect();
        let config = format!(
            "{preamble}
http {{
{basics}
access_log off;
sendfile on;
open_file_cache max=16;
large_client_header_buffers 4 16k;
ssl_certificate {certificate};
ssl_certificate_key {certificate};
server {{ listen {status}; location / {{ stub_status; }} }}
server {{
{listen}root .;
expires {expires};
location = /16k {{}}
location = /1m {{}}
location = /short-text {{}}
location = /json {{}}
location = /text {{}}
location = /long-text {{}}
location /private/ {{
expires off;
add_header Cache-Control private;
try_files /short-text =404;
location = /private/text {{ try_files /text =404; }}
location = /private/ {{ return 200 '{SMALL_BODY}'; }}
}}
location /echo/ {{ return 200 '$uri user=$http_x_user client=$http_x_real_ip referer=$http_referer $server_addr'; }}
location = /auth {{ if ($cookie_session = '') {{ return 401; }} add_header X-User alice; return 204; }}
location / {{ return 200 '{SMALL_BODY}'; }}
}}
}}",
            preamble = nginx::preamble(1),
            basics = nginx::HTTP_BASICS,
            certificate = lab.certificates.site(Key::Ecdsa),
        );
        Kind::Nginx.write_config(&folder, &config)?;
        let mut process = Process::start(&Kind::Nginx.invocation(&folder, false), None, &folder)?;
        process.wait_until_ready(|| get(status, "/").is_ok())?;
        Ok(Self {
            addrs,
            server: Server::Nginx {
                status,
                polls: 0.into(),
                _process: process,
            },
        })
    }

    /// Reads uploads to their end, sends chunks, and echoes WebSocket messages.
    pub fn demo(features: &[Feature]) -> Result<Self> {
        let backends = demo_backends(&vec!["reset"; feature::backends(features)])?;
        Ok(Self {
            addrs: addrs(&backends),
            server: Server::Demo(backends),
        })
    }

    /// Echoes datagrams, or gRPC messages.
    pub fn echo(features: &[Feature]) -> Result<Self> {
        let (runtime, messages) = (background_runtime()?, Arc::<AtomicU64>::default());
        let addrs: Vec<_> = (0..feature::backends(features))
            .map(|_| free_addr())
            .collect();
        for addr in &addrs {
            if features.contains(&Feature::Udp) {
                runtime.spawn(echo_datagrams(
                    runtime.block_on(UdpSocket::bind(addr))?,
                    messages.clone(),
                ));
            } else {
                runtime.spawn(echo_grpc(
                    runtime.block_on(TcpListener::bind(addr))?,
                    messages.clone(),
                ));
            }
        }
        Ok(Self {
            addrs,
            server: Server::Echo {
                messages,
                _runtime: runtime,
            },
        })
    }

    /// The requests or messages that have arrived so far.
    pub fn count(&self) -> Result<u64> {
        match &self.server {
            Server::Nginx { status, polls, .. } => {
                let page = get(*status, "/")?;
                let mut words = page
                    .split_whitespace()
                    .skip_while(|word| *word != "requests");
                let requests: u64 = words.nth(3).ok_or("unexpected stub_status page")?.parse()?;
                // nginx counts the requests for this page too.
                Ok(requests - polls.fetch_add(1, Ordering::Relaxed))
            }
            Server::Demo(backends) => {
                Ok(backends.iter().map(|backend| backend.seen().requests).sum())
            }
            Server::Echo { messages, .. } => Ok(messages.load(Ordering::Relaxed)),
        }
    }
}

/// So many bytes of English.
pub fn text(length: usize) -> Vec<u8> {
    let manual = concat!(
        include_str!("../../docs/resilience.md"),
        include_str!("../../docs/algorithms.md"),
        include_str!("../../docs/operations.md"),
    );
    let bytes = manual.bytes().cycle().take(length).enumerate();
    // Each repeat has other letters, so that it matches no earlier one.
    let vary = |(at, byte): (usize, u8)| byte ^ (at / manual.len() % 32) as u8;
    bytes.map(vary).collect()
}

/// About 200 KB of JSON, as an API lists its records.
fn orders() -> String {
    let order = |n: u64| {
        let hash = xxhash_rust::xxh3::xxh3_64(&n.to_le_bytes());
        let status = ["open", "paid", "shipped", "returned"][hash as usize % 4];
        serde_json::json!({
            "id": 100_000 + n,
            "reference": format!("{hash:016x}"),
            "status": status,
            "customer": { "id": hash % 9973, "email": format!("user{}@bench.test", hash % 9973) },
            "total": (hash % 50_000) as f64 / 100.0,
            "created": format!("2026-03-{:02}T{:02}:{:02}:00Z", 1 + n / 50, hash % 24, hash % 59),
        })
    };
    serde_json::Value::from_iter((0..1200).map(order)).to_string()
}

/// A demo backend for each string of settings, named `b1`, `b2` and so on.
pub fn demo_backends(settings: &[&str]) -> Result<Vec<Backend>> {
    let start = |(n, settings): (usize, &&str)| {
        let backend = Backend::start(&format!("b{n}"))?;
        let mut behavior = demo_backends::Behavior::default();
        behavior.apply(settings)?;
        backend.change(|current| *current = behavior);
        Ok(backend)
    };
    (1..).zip(settings).map(start).collect()
}

pub fn addrs(backends: &[Backend]) -> Vec<SocketAddr> {
    backends.iter().map(Backend::addr).collect()
}

async fn echo_datagrams(socket: UdpSocket, messages: Arc<AtomicU64>) -> Result<()> {
    let mut datagram = [0; 2048];
    loop {
        let (length, peer) = socket.recv_from(&mut datagram).await?;
        messages.fetch_add(1, Ordering::Relaxed);
        socket.send_to(&datagram[..length], peer).await?;
    }
}

async fn echo_grpc(listener: TcpListener, messages: Arc<AtomicU64>) -> Result<()> {
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        let messages = messages.clone();
        tokio::spawn(async move {
            let mut connection = h2::server::handshake(socket).await?;
            while let Some(call) = connection.accept().await {
                let (request, respond) = call?;
                tokio::spawn(echo_call(request.into_body(), respond, messages.clone()));
            }
            Result::Ok(())
        });
    }
}

async fn echo_call(
    mut input: h2::RecvStream,
    mut respond: SendResponse<Bytes>,
    messages: Arc<AtomicU64>,
) -> Result<()> {
    let head = http::Response::builder()
        .header("content-type", "application/grpc")
        .body(())?;
    let mut output = respond.send_response(head, false)?;
    let mut received = 0;
    while let Some(data) = input.data().await.transpose()? {
        input.flow_control().release_capacity(data.len())?;
        received += data.len();
        messages.fetch_add(
            (received / crate::traffic::MESSAGE.len()) as u64,
            Ordering::Relaxed,
        );
        received %= crate::traffic::MESSAGE.len();
        if !data.is_empty() {
            output.send_data(data, false)?;
        }
    }
    Ok(output.send_trailers([("grpc-status".parse()?, 0.into())].into_iter().collect())?)
}
