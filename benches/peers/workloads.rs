//! The rows of the CPU tables.

use rustls::HandshakeKind::{Full, Resumed};

use crate::certificates::Key::{Ecdsa, Rsa};
use crate::feature::Feature::{self, *};
use crate::feature::{Algorithm, Match};
use crate::lab::connections_allowed;
use crate::table::thousands;
use crate::traffic::Traffic::{self, *};

pub struct Workload {
    pub id: String,
    pub title: String,
    pub traffic: Traffic,
    pub features: Vec<Feature>,
    /// The least that the cheapest peer's cost over evenkeel's may be.
    pub must_reach: f64,
    pub goal: Option<f64>,
}

impl Workload {
    fn target(self, must_reach: f64, goal: f64) -> Self {
        Self {
            must_reach,
            goal: Some(goal),
            ..self
        }
    }
}

fn row(id: &str, title: &str, traffic: Traffic, features: &[Feature]) -> Workload {
    Workload {
        id: id.into(),
        title: title.into(),
        traffic,
        features: features.into(),
        must_reach: 1.0,
        goal: None,
    }
}

#[rustfmt::skip]
pub fn targets() -> Vec<Workload> {
    vec![
        row("routes", "Small HTTP/1.1, 1,000 routes", Spread, &[Routes(Match::Prefix, 1000)]).target(1.15, 1.2),
        row("log", "Small HTTP/1.1, access log to a file", Get("/"), &[TextLog]).target(1.15, 1.2),
        row("tls", "HTTP/1.1 over TLS", Get("/"), &[Tls(Ecdsa)]).target(1.3, 1.4),
        row("h2", "HTTP/2 over TLS to HTTP/1.1", Http2("/"), &[Tls(Ecdsa), Connections(16)]).target(1.15, 1.4),
        row("h2-both", "HTTP/2 on both sides", Http2("/"), &[Grpc, Connections(16)]).target(1.2, 2.0),
        row("handshake", "Full TLS handshake and one request", Handshakes(Full), &[Tls(Ecdsa), Connections(16)]).target(2.0, 3.0),
        row("connect", "New connection for each request", Reconnect, &[]),
        row("chunks", "16 KiB reply in chunks of 128 bytes", Chunks, &[]).target(1.5, 2.0),
        row("16k", "16 KiB body", Get("/16k"), &[]).target(1.05, 1.2),
        row("1m-http", "1 MiB body, HTTP", Get("/1m"), &[Bulk, Connections(16)]).target(1.0, 1.2),
        row("1m-tcp", "1 MiB body, TCP", Get("/1m"), &[Tcp, Bulk, Connections(16)]).target(1.0, 1.2),
        row("1m-tls", "1 MiB body over TLS", Get("/1m"), &[Tls(Ecdsa), Bulk, Connections(16)]).target(1.8, 2.5),
        row("gzip", "gzip of 35 KB of text", Get("/text"), &[Compress("gzip")]).target(1.5, 2.0),
        row("zstd", "The same to a client that takes zstd", Get("/text"), &[Compress("zstd")]).target(2.5, 3.0),
        row("cache", "A small cache hit", Local(Some("/")), &[Cache]).target(1.15, 1.4),
        row("file", "16 KiB file", FILE, &[Files(1, 16 << 10)]).target(1.0, 1.2),
    ]
}

const FILE: Traffic = Local(Some("/service0/items/42"));

#[rustfmt::skip]
pub fn bodies() -> Vec<Workload> {
    vec![
        row("brotli", "Brotli of 35 KB of text", Get("/text"), &[Compress("br")]),
        row("gzip-1k", "gzip of 1 KB of text", Get("/short-text"), &[Compress("gzip")]),
        row("brotli-1k", "Brotli of 1 KB of text", Get("/short-text"), &[Compress("br")]),
        row("zstd-1k", "zstd of 1 KB of text, against gzip", Get("/short-text"), &[Compress("zstd")]),
        row("gzip-json", "gzip of 200 KB of JSON", Get("/json"), &[Compress("gzip"), Connections(16)]),
        row("brotli-json", "Brotli of 200 KB of JSON", Get("/json"), &[Compress("br"), Connections(16)]),
        row("zstd-json", "zstd of 200 KB of JSON, against gzip", Get("/json"), &[Compress("zstd"), Connections(16)]),
        row("gzip-1m", "gzip of 1 MB of text", Get("/long-text"), &[Compress("gzip"), Connections(4)]),
        row("zstd-1m", "zstd of 1 MB of text, against gzip", Get("/long-text"), &[Compress("zstd"), Connections(4)]),
        row("file-1k", "1 KiB file", FILE, &[Files(1, 1 << 10)]),
        row("file-64k", "64 KiB file", FILE, &[Files(1, 64 << 10)]),
        row("file-1m", "1 MiB file", FILE, &[Files(1, 1 << 20), Connections(16)]),
        row("file-100m", "100 MiB file", FILE, &[Files(1, 100 << 20), Connections(2)]),
        row("file-tls", "1 MiB file over TLS", FILE, &[Files(1, 1 << 20), Tls(Ecdsa), Bulk, Connections(16)]),
        row("file-many", "10,000 files of 4 KiB", Local(None), &[Files(10_000, 4 << 10)]),
        row("file-fresh", "The same, with nginx noticing changes at once", Local(None), &[Files(10_000, 4 << 10), NeverStale]),
        row("file-more", "10,000 files of 16 KiB", Local(None), &[Files(10_000, 16 << 10)]),
        row("file-missing", "No file, so the pool answers", Get("/users/7"), &[FilesFirst]),
        row("cache-many", "Cache hits on 10,000 small replies", Local(None), &[Cache]),
        row("cache-16k", "Cache hit of 16 KiB", Local(Some("/16k")), &[Cache]),
        row("cache-1m", "Cache hit of 1 MiB", Local(Some("/1m")), &[Cache, Connections(16)]),
        row("buffer-small", "Buffering, small reply", Get("/"), &[Buffer]),
        row("buffer-1m", "Buffering, 1 MiB reply", Get("/1m"), &[Buffer, Connections(16)]),
        row("buffer-memory", "256 KiB upload, buffered in memory", Upload(256 << 10), &[Buffer, Connections(16)]),
        row("buffer-disk", "10 MiB upload, buffered on disk", Upload(10 << 20), &[Buffer, Connections(2)]),
    ]
}

#[rustfmt::skip]
pub fn traffic() -> Vec<Workload> {
    let busy = connections_allowed(10_000);
    vec![
        row("upload-1k", "1 KiB upload", Upload(1 << 10), &[]),
        row("upload-100m", "100 MiB upload", Upload(100 << 20), &[Bulk, Connections(1)]),
        row("cookies", "8 KiB of cookies", Cookies, &[LargeHeads]),
        row("grpc-unary", "gRPC unary call", GrpcUnary, &[Grpc, Connections(16)]),
        row("grpc-stream", "gRPC streamed message and its echo", GrpcMessages, &[Grpc, Connections(16)]),
        row("h2-download", "1 MiB body over HTTP/2 and TLS", Http2("/1m"), &[Tls(Ecdsa), Bulk, Connections(2)]),
        row("backend-tls", "TLS to backends", Get("/"), &[BackendTls]),
        row("resumed", "Resumed TLS handshake and one request", Handshakes(Resumed), &[Tls(Ecdsa), Connections(16)]),
        row("rsa", "Full RSA handshake and one request", Handshakes(Full), &[Tls(Rsa), Connections(16)]),
        row("udp", "UDP datagram and its echo", Datagrams, &[Udp]),
        row("busy", &format!("{} busy connections", thousands(busy)), Get("/"), &[Connections(busy)]),
    ]
}

#[rustfmt::skip]
pub fn features() -> Vec<Workload> {
    vec![
        row("routes-host", "10,000 routes by host", Spread, &[Routes(Match::Host, 10_000)]),
        row("routes-prefix", "10,000 routes by prefix", Spread, &[Routes(Match::Prefix, 10_000)]),
        row("routes-regex", "10,000 routes by regex", Spread, &[Routes(Match::Regex, 10_000)]),
        row("sticky", "Stickiness", Get("/"), &[Sticky]),
        row("admission", "Admission limit", Get("/"), &[MaxActive(1000)]),
        row("rate-limit", "Rate limit", Get("/"), &[RateLimit]),
        row("json-log", "JSON access log", Get("/"), &[JsonLog]),
        row("together", "Those four together", Get("/"), &[Sticky, MaxActive(1000), RateLimit, JsonLog]),
    ]
}

pub fn algorithms() -> Vec<Workload> {
    let at = |algorithm: Algorithm, backends| {
        let name = algorithm.name();
        let title = format!("`{name}`, {} backends", thousands(backends));
        let traffic = if algorithm == Algorithm::ConsistentHash {
            Spread
        } else {
            Get("/")
        };
        row(
            &format!("{name}-{backends}"),
            &title,
            traffic,
            &[Balance(algorithm), Backends(backends)],
        )
    };
    Algorithm::ALL
        .into_iter()
        .flat_map(|algorithm| [at(algorithm, 3), at(algorithm, 1000)])
        .collect()
}
