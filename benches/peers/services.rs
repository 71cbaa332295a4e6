//! What a proxy uses beside its backends: a collector of traces, and Redis.

use std::convert::Infallible;
use std::io::Read;
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use prost::Message;
use redis::Commands;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::Result;
use crate::lab::{Lab, free_addr};
use crate::process::Process;
use crate::traffic::background_runtime;

/// Takes OTLP over HTTP, and counts the spans.
pub struct Collector {
    pub addr: SocketAddr,
    spans: Arc<AtomicU64>,
    _runtime: Runtime,
}

/// Any of the three messages around a span, read no further than is needed to count the spans.
#[derive(Message)]
struct Envelope {
    /// Of a request, its resources.
    #[prost(bytes = "bytes", repeated, tag = "1")]
    resources: Vec<Bytes>,
    /// Of a resource, its scopes. Of a scope, its spans.
    #[prost(bytes = "bytes", repeated, tag = "2")]
    parts: Vec<Bytes>,
}

impl Collector {
    pub fn start() -> Result<Self> {
        let (addr, runtime, spans) = (free_addr(), background_runtime()?, Arc::default());
        let listener = runtime.block_on(TcpListener::bind(addr))?;
        runtime.spawn(collect(listener, Arc::clone(&spans)));
        Ok(Self {
            addr,
            spans,
            _runtime: runtime,
        })
    }

    pub fn spans(&self) -> u64 {
        self.spans.load(Ordering::Relaxed)
    }
}

async fn collect(listener: TcpListener, spans: Arc<AtomicU64>) -> Result<Infallible> {
    loop {
        let (socket, spans) = (TokioIo::new(listener.accept().await?.0), spans.clone());
        let service = service_fn(move |request| count_spans(request, spans.clone()));
        tokio::spawn(http1::Builder::new().serve_connection(socket, service));
    }
}

async fn count_spans(
    request: Request<Incoming>,
    spans: Arc<AtomicU64>,
) -> Result<Response<Empty<Bytes>>> {
    let is_compressed = request.headers().contains_key("content-encoding");
    let mut body = request.collect().await?.to_bytes();
    if is_compressed {
        let mut plain = Vec::new();
        flate2::read::GzDecoder::new(&body[..]).read_to_end(&mut plain)?;
        body = plain.into();
    }
    for resource in Envelope::decode(body)?.resources {
        for scope in Envelope::decode(resource)?.parts {
            let count = Envelope::decode(scope)?.parts.len();
            spans.fetch_add(count as u64, Ordering::Relaxed);
        }
    }
    Ok(Response::default())
}

pub struct Redis {
    pub addr: SocketAddr,
    _process: Process,
}

impl Redis {
    pub fn start(lab: &Lab) -> Result<Self> {
        let (addr, mut command) = (free_addr(), Command::new("redis-server"));
        command.args(["--save", "", "--bind", &addr.ip().to_string()]);
        command.args(["--port", &addr.port().to_string()]);
        let mut process = Process::start(&command, None, &lab.folder("redis")?)?;
        process.wait_until_ready(|| TcpStream::connect(addr).is_ok())?;
        Ok(Self {
            addr,
            _process: process,
        })
    }

    /// The members of the sorted sets whose names fit `pattern`.
    pub fn members(&self, pattern: &str) -> Result<usize> {
        let mut store = redis::Client::open(format!("redis://{}", self.addr))?.get_connection()?;
        let names: Vec<String> = store.keys(pattern)?;
        (names.iter().map(|name| Ok(store.zcard::<_, usize>(name)?))).sum()
    }
}
