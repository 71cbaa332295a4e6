//! The HTTP service.

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, future};
use http::{HeaderValue, Method, StatusCode, Uri, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use serde::{Deserialize, Serialize};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::Role;

use crate::behavior::{Fault, parse_delay, parse_status};
use crate::body::{self, Body};
use crate::socket::Connection;
use crate::state::State;

/// The response header that names the backend.
pub const NAME_HEADER: &str = "x-backend";

const MAX_ECHOED_BODY: usize = 64 * 1024;
const MAX_VALUE: usize = 64 * 1024;
const MAX_KEYS: usize = 100_000;

type Request = http::Request<Incoming>;
type Response = http::Response<Body>;
/// An error is the client's, and is answered with 400.
type Answer = Result<Response, Box<dyn Error + Send + Sync>>;

/// The JSON that `/echo` answers with.
#[derive(Debug, Serialize, Deserialize)]
pub struct Echo {
    pub backend: String,
    pub peer: SocketAddr,
    pub method: String,
    pub target: String,
    pub version: String,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    /// The first 64 KiB.
    pub body: String,
    pub body_length: u64,
}

impl Echo {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.headers.iter();
        headers
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.as_str())
    }
}

pub async fn serve(client: Connection) {
    let (state, peer) = (client.state.clone(), client.peer);
    let service = service_fn(|request| handle(state.clone(), peer, request));
    // A connection that breaks is the client's business.
    let _ = auto::Builder::new(TokioExecutor::new())
        .serve_connection_with_upgrades(TokioIo::new(client), service)
        .await;
}

async fn handle(state: Arc<State>, peer: SocketAddr, request: Request) -> io::Result<Response> {
    let answer = match request.uri().path() {
        "/healthz" => Ok(health(&state)),
        "/control" => control(&state, &request),
        _ => {
            let _active = state.begin();
            let target = request
                .uri()
                .path_and_query()
                .map_or("", |target| target.as_str());
            state.remember(format!("{} {target}", request.method()));
            let fault = state.behavior.lock().draw_fault();
            if fault.is_none() || !state.behavior.lock().fail_fast {
                state.work().await;
            }
            match fault {
                Some(fault) => Ok(fail(fault, request).await?),
                None => route(&state, peer, request).await,
            }
        }
    };
    let mut response = answer.unwrap_or_else(|error| text(StatusCode::BAD_REQUEST, error));
    response
        .headers_mut()
        .insert(NAME_HEADER, state.name_header.clone());
    Ok(response)
}

async fn fail(fault: Fault, request: Request) -> io::Result<Response> {
    read_body(request.into_body(), 0)
        .await
        .map_err(io::Error::other)?;
    match fault {
        Fault::Status(status) => {
            let status = StatusCode::from_u16(status).map_err(io::Error::other)?;
            Ok(text(status, "failing on purpose"))
        }
        Fault::Close => Err(io::ErrorKind::ConnectionAborted.into()),
        Fault::Hang => future::pending().await,
    }
}

async fn route(state: &State, peer: SocketAddr, request: Request) -> Answer {
    let uri = request.uri().clone();
    let path = uri.path().trim_start_matches('/');
    let status = match path.split_once('/').unwrap_or((path, "")) {
        ("echo", _) => return echo(state, peer, request).await,
        ("mirror", _) => return Ok(Response::new(request.into_body().boxed_unsync())),
        ("bytes", length) => return bytes(length.parse()?, &uri),
        ("events", _) => return events(state, &uri),
        ("ws", _) => return websocket(request),
        ("kv", key) => return key_value(state, key, request).await,
        ("status", status) => parse_status(status)?,
        ("delay", delay) => {
            tokio::time::sleep(parse_delay(delay)?).await;
            StatusCode::OK
        }
        _ => StatusCode::OK,
    };
    read_body(request.into_body(), 0).await?;
    Ok(text(status, &state.name))
}

fn health(state: &State) -> Response {
    state.seen.lock().probes += 1;
    if state.behavior.lock().healthy {
        text(StatusCode::OK, "ok")
    } else {
        text(StatusCode::SERVICE_UNAVAILABLE, "unhealthy")
    }
}

fn control(state: &State, request: &Request) -> Answer {
    let mut behavior = state.behavior.lock();
    match request.uri().query() {
        Some(settings) if request.method() == Method::POST => behavior.apply(settings)?,
        Some(_) => return Err("use POST to change settings".into()),
        None => {}
    }
    let seen = *state.seen.lock();
    Ok(text(StatusCode::OK, format_args!("{behavior:?}\n{seen:?}")))
}

async fn echo(state: &State, peer: SocketAddr, request: Request) -> Answer {
    let (head, body) = request.into_parts();
    let (body, body_length) = read_body(body, MAX_ECHOED_BODY).await?;
    let lossy = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let headers = head.headers.iter();
    json(&Echo {
        backend: state.name.clone(),
        peer,
        method: head.method.to_string(),
        target: head.uri.to_string(),
        version: format!("{:?}", head.version),
        headers: headers
            .map(|(name, value)| (name.to_string(), lossy(value.as_bytes())))
            .collect(),
        body: lossy(&body),
        body_length,
    })
}

fn bytes(length: u64, uri: &Uri) -> Answer {
    let Some(piece) = parameter(uri, "chunk") else {
        let response = http::Response::builder().header(header::CONTENT_LENGTH, length);
        return Ok(response.body(body::letters(length, body::MAX_PIECE))?);
    };
    match piece.parse()? {
        piece @ 1..=body::MAX_PIECE => Ok(Response::new(body::letters(length, piece))),
        _ => Err(format!("chunk must be from 1 to {}", body::MAX_PIECE).into()),
    }
}

fn events(state: &State, uri: &Uri) -> Answer {
    let count = parameter(uri, "count").map_or(Ok(u64::MAX), str::parse)?;
    let every = parameter(uri, "every").map_or(Ok(Duration::from_secs(1)), parse_delay)?;
    Ok(typed(
        "text/event-stream",
        body::events(state.name.clone(), count, every),
    ))
}

fn websocket(request: Request) -> Answer {
    let response = create_response_with_body(&request, || body::whole(""))?;
    tokio::spawn(async move {
        if let Ok(upgraded) = hyper::upgrade::on(request).await {
            let socket =
                WebSocketStream::from_raw_socket(TokioIo::new(upgraded), Role::Server, None);
            let (replies, messages) = socket.await.split();
            let data = messages
                .try_filter(|message| future::ready(message.is_text() || message.is_binary()));
            let _ = data.forward(replies).await;
        }
    });
    Ok(response)
}

/// One shard of a key-value store. The balancer's ring decides which keys come here.
async fn key_value(state: &State, key: &str, request: Request) -> Answer {
    if key.is_empty() {
        let mut keys: Vec<_> = state.store.lock().keys().cloned().collect();
        keys.sort();
        return json(&keys);
    }
    let found = match *request.method() {
        Method::GET | Method::HEAD => state.store.lock().get(key).cloned(),
        Method::DELETE => state.store.lock().remove(key),
        Method::PUT => {
            let value = Limited::new(request.into_body(), MAX_VALUE)
                .collect()
                .await?
                .to_bytes();
            let mut store = state.store.lock();
            if store.len() >= MAX_KEYS && !store.contains_key(key) {
                return Ok(text(StatusCode::INSUFFICIENT_STORAGE, "this shard is full"));
            }
            // A copy, or the value would keep the connection's whole read buffer alive.
            store.insert(key.to_owned(), value.to_vec().into());
            return Ok(text(
                StatusCode::OK,
                format_args!("stored on {}", state.name),
            ));
        }
        _ => return Err("use GET, PUT or DELETE".into()),
    };
    Ok(match found {
        Some(value) => Response::new(body::whole(value)),
        None => text(StatusCode::NOT_FOUND, "no such key"),
    })
}

/// Reads a body to its end, and returns its first `keep` bytes and its length.
async fn read_body(body: Incoming, keep: usize) -> hyper::Result<(Vec<u8>, u64)> {
    let (mut kept, mut length) = (Vec::new(), 0);
    let mut pieces = body.into_data_stream();
    while let Some(piece) = pieces.try_next().await? {
        kept.extend_from_slice(&piece[..piece.len().min(keep - kept.len())]);
        length += piece.len() as u64;
    }
    Ok((kept, length))
}

fn parameter<'a>(uri: &'a Uri, name: &str) -> Option<&'a str> {
    uri.query()?
        .split('&')
        .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

fn text(status: StatusCode, line: impl std::fmt::Display) -> Response {
    let mut response = typed(
        "text/plain; charset=utf-8",
        body::whole(format!("{line}\n")),
    );
    *response.status_mut() = status;
    response
}

fn json(value: &impl Serialize) -> Answer {
    Ok(typed(
        "application/json",
        body::whole(serde_json::to_string(value)? + "\n"),
    ))
}

fn typed(content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
