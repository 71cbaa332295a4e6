//! Closed-loop load: every client sends its next request when it has its last reply.

pub mod clients;
pub mod quic;
pub mod scheduled;
mod tools;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::{ClientConnection, HandshakeKind, StreamOwned};
use tokio::runtime::Runtime;

use crate::Result;
use crate::certificates::HOST;
use crate::feature::{self, Feature, PASSWORD, USER};
use crate::lab::Lab;
use crate::origin::Origin;
use crate::proxy::Proxy;
use clients::Clients;
use tools::Tool;

pub const BROWSER_HEADERS: [(&str, &str); 8] = [
    (
        "User-Agent",
        "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0",
    ),
    (
        "Accept",
        "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    ),
    ("Accept-Language", "en-US,en;q=0.5"),
    ("Accept-Encoding", "gzip, deflate, br, zstd"),
    ("Referer", "https://www.bench.test/catalog/shoes?page=2"),
    (
        "Cookie",
        "session=6f1c0e5a9b7d4c21a3e8f0b2d4c6e8a0; theme=dark",
    ),
    ("Sec-Fetch-Mode", "navigate"),
    ("Sec-Fetch-Site", "same-origin"),
];

/// 64 bytes that are also a framed gRPC message.
pub const MESSAGE: &[u8; 64] =
    b"\0\0\0\0\x3b\x0a\x39xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx";

/// Of the traffic that is spread over many.
const PATHS: usize = 10_000;

/// The paths of [`Feature::Site`], and the percent of the requests that each gets.
pub const SITE: [(&str, usize); 10] = [
    ("/static/4k.png", 16),
    ("/static/24k.png", 10),
    ("/static/100k.png", 2),
    ("/static/site.css", 6),
    ("/static/app.js", 6),
    ("/stock", 20),
    ("/short-text", 12),
    ("/text", 2),
    ("/api/cart", 24),
    ("/api/text", 2),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    /// HTTP/1.1 with keep-alive.
    Get(&'static str),
    /// The same, over 10,000 paths or over all the routes.
    Spread,
    /// The same, for a path that the proxy answers by itself, or for 10,000 of them.
    Local(Option<&'static str>),
    /// The same, for this and then a number that has not been used before.
    Unique(&'static str),
    /// The same, with 8 KiB of cookies.
    Cookies,
    /// A connection for each request.
    Reconnect,
    /// The same, over TLS.
    Handshakes(HandshakeKind),
    Upload(usize),
    /// 16 KiB in chunks of 128 bytes.
    Chunks,
    /// Ten streams on each connection.
    Http2(&'static str),
    /// The same, for the paths of [`SITE`].
    Mix,
    GrpcUnary,
    GrpcMessages,
    WebSocketMessages,
    Datagrams,
}

impl Traffic {
    pub fn origin(self, lab: &Lab, features: &[Feature]) -> Result<Origin> {
        match self {
            Self::Upload(_) | Self::Chunks | Self::WebSocketMessages => Origin::demo(features),
            Self::GrpcUnary | Self::GrpcMessages | Self::Datagrams => Origin::echo(features),
            _ => Origin::nginx(lab, features),
        }
    }

    /// Starts load that lasts until it is stopped, or at least for `duration`.
    pub fn start(self, lab: &Lab, proxy: &Proxy, duration: Duration) -> Result<Running> {
        let plan = &proxy.plan;
        let (addr, count) = (plan.listen, feature::connections(&plan.features));
        let running = match self {
            Self::Local(_) => Running::Unforwarded,
            _ => Running::Tool,
        };
        let clients = match self {
            Self::Handshakes(kind) => {
                let config = |_| lab.certificates.client(kind);
                let configs: Vec<_> = (0..count).map(config).collect::<Result<_>>()?;
                Clients::start(count, |n, tally| {
                    clients::handshakes(addr, configs[n].clone(), kind, tally)
                })
            }
            Self::GrpcMessages => {
                Clients::start(count, |_, tally| clients::grpc_streams(addr, tally))
            }
            Self::WebSocketMessages => Clients::start(count, |_, tally| {
                clients::websocket(addr, Duration::ZERO, tally)
            }),
            Self::Datagrams => Clients::start(count, |_, tally| clients::datagrams(addr, tally)),
            // wrk is the lighter of the two, but has no HTTP/2 and cannot choose a TLS group.
            _ if plan.has(Feature::Grpc) || feature::tls(&plan.features).is_some() => {
                return Tool::h2load(lab, self, plan, duration).map(running);
            }
            _ => return Tool::wrk(lab, self, plan).map(running),
        };
        clients.map(Running::Clients)
    }

    /// The requests after which a proxy has every file open, or every reply stored.
    pub fn to_learn(self) -> usize {
        if self == Self::Local(None) { PATHS } else { 0 }
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Get(path) | Self::Http2(path) | Self::Local(Some(path)) => path,
            Self::Chunks => "/bytes/16384?chunk=128",
            Self::GrpcUnary | Self::GrpcMessages => "/bench.Echo/Say",
            _ => "/",
        }
    }

    fn headers(self) -> Vec<(&'static str, String)> {
        let mut headers = BROWSER_HEADERS.to_vec();
        let cookies: Vec<_> = (10..42)
            .map(|n| format!("cookie{n}={}", "v".repeat(245)))
            .collect();
        let cookies = cookies.join("; ");
        match self {
            Self::Reconnect => headers.push(("Connection", "close")),
            Self::Cookies => {
                headers.retain(|(name, _)| *name != "Cookie");
                headers.push(("Cookie", &cookies));
            }
            Self::GrpcUnary | Self::GrpcMessages => {
                headers = vec![("content-type", "application/grpc"), ("te", "trailers")]
            }
            _ => {}
        }
        headers
            .into_iter()
            .map(|(name, value)| (name, value.to_owned()))
            .collect()
    }
}

pub enum Running {
    Tool(Tool),
    /// The origin sees none of its requests.
    Unforwarded(Tool),
    Clients(Clients),
}

impl Running {
    /// Requests or messages so far. The tools say nothing until they end, so the origin counts.
    pub fn count(&self, origin: &Origin) -> Result<u64> {
        match self {
            Self::Tool(_) => origin.count(),
            Self::Unforwarded(tool) => tool.writes(),
            Self::Clients(clients) => Ok(clients.count()),
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Tool(tool) | Self::Unforwarded(tool) if tool.has_ended())
    }

    /// An error if any request failed.
    pub fn stop(self) -> Result<()> {
        match self {
            Self::Tool(tool) | Self::Unforwarded(tool) => tool.stop(),
            Self::Clients(clients) => clients.stop().pop().map_or(Ok(()), Err),
        }
    }
}

fn credentials(features: &[Feature]) -> Option<(&'static str, String)> {
    let login = BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"));
    (features.contains(&Feature::BasicAuth)).then(|| ("Authorization", format!("Basic {login}")))
}

/// The head and body of the reply to a browser's request, less its header `without`.
pub fn browse(proxy: &Proxy, path: &str, without: &str) -> Result<String> {
    let plan = &proxy.plan;
    let headers = Traffic::Get("/")
        .headers()
        .into_iter()
        .chain(credentials(&plan.features));
    let lines: String = (headers.filter(|(name, _)| *name != without))
        .map(|(name, value)| format!("{name}: {value}\r\n"))
        .collect();
    let request =
        format!("GET {path} HTTP/1.1\r\nHost: {HOST}\r\n{lines}Connection: close\r\n\r\n");
    let stream = TcpStream::connect(plan.listen)?;
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    let reply = if feature::tls(&plan.features).is_some() {
        let config = plan.certificates.client(HandshakeKind::Full)?;
        let session = ClientConnection::new(config, HOST.try_into()?)?;
        exchange(StreamOwned::new(session, stream), &request)?
    } else {
        exchange(stream, &request)?
    };
    Ok(String::from_utf8_lossy(&reply).into())
}

fn exchange(mut stream: impl Read + Write, request: &str) -> Result<Vec<u8>> {
    let mut reply = Vec::new();
    stream.write_all(request.as_bytes())?;
    stream.read_to_end(&mut reply)?;
    Ok(reply)
}

/// The size of the body that a browser gets, which must be compressed.
pub fn compressed_size(addr: SocketAddr, path: &str) -> Result<usize> {
    let fields = "Accept-Encoding: gzip, br, zstd\r\nConnection: close";
    let request = format!("GET {path} HTTP/1.1\r\nHost: {HOST}\r\n{fields}\r\n\r\n");
    let reply = exchange(TcpStream::connect(addr)?, &request)?;
    let end = memchr::memmem::find(&reply, b"\r\n\r\n").ok_or("no reply")?;
    match String::from_utf8_lossy(&reply[..end]).contains("Content-Encoding") {
        true => Ok(reply.len() - end - 4),
        false => Err("the reply is not compressed".into()),
    }
}

/// One request on a connection of its own. Returns the head and body of a 200.
pub fn get(addr: SocketAddr, path: &str) -> Result<String> {
    let mut stream = TcpStream::connect(addr)?;
    stream.set_read_timeout(Some(Duration::from_secs(120)))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {HOST}\r\n\r\n").as_bytes())?;
    let reply = std::io::read_to_string(stream)?;
    expect_ok(reply.as_bytes())?;
    Ok(reply)
}

fn expect_ok(reply: &[u8]) -> Result<()> {
    match reply.get(9..12) {
        Some(b"200") => Ok(()),
        _ => Err(format!("expected 200, got {:?}", String::from_utf8_lossy(reply)).into()),
    }
}

/// Runs its tasks on one thread of its own, until it is dropped.
pub fn background_runtime() -> Result<Runtime> {
    Ok(tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()?)
}
