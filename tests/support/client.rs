//! An HTTP client on hyper, which holds exactly one connection.

use std::net::SocketAddr;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::task::JoinHandle;

use super::{Body, MIB, Protocol, Wire, empty, read_body, soon};

/// A request for `target`, such as `/a?b`. Its host is `localhost` unless a `Host` is given.
pub fn request(method: &str, target: &str, headers: &[(&str, &str)], body: Body) -> Request<Body> {
    let mut request = Request::builder().method(method).uri(target);
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    request.body(body).unwrap()
}

/// It never reconnects, so a second request shows that the first left the connection usable.
/// Dropping it hangs up.
pub struct Client {
    protocol: Protocol,
    sender: Sender,
    connection: JoinHandle<()>,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

/// A reply whose head has yet to come.
pub type Pending = BoxFuture<'static, hyper::Result<Response<Incoming>>>;

impl Client {
    pub async fn connect(protocol: Protocol, address: SocketAddr) -> Client {
        Client::on(protocol, Wire::connect_over(protocol, address).await).await
    }

    /// Speaks HTTP on a connection that is already made.
    pub async fn on(protocol: Protocol, wire: Wire) -> Client {
        Client::try_on(protocol, wire).await.unwrap()
    }

    pub async fn try_on(protocol: Protocol, wire: Wire) -> hyper::Result<Client> {
        let io = TokioIo::new(wire.stream);
        let (sender, connection) = if protocol.is_http2() {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.max_header_list_size(MIB as u32);
            let (sender, connection) = soon(builder.handshake(io)).await?;
            (Sender::Http2(sender), tokio::spawn(connection.map(drop)))
        } else {
            let (sender, connection) = http1::handshake(io).await?;
            let connection = connection.with_upgrades().map(drop);
            (Sender::Http1(sender), tokio::spawn(connection))
        };
        Ok(Client {
            protocol,
            sender,
            connection,
        })
    }

    /// Sends `request` without waiting for its reply. Dropping the result cancels it.
    pub async fn start(&mut self, mut request: Request<Body>) -> Pending {
        let localhost = header::HeaderValue::from_static("localhost");
        let reply = match &mut self.sender {
            Sender::Http1(sender) => {
                let host = request.headers_mut().entry(header::HOST);
                host.or_insert(localhost);
                // On a closed connection, sending gives the error.
                let _ = soon(sender.ready()).await;
                sender.send_request(request).boxed()
            }
            Sender::Http2(sender) => {
                let host = request.headers_mut().remove(header::HOST);
                let host = host.unwrap_or(localhost);
                let (scheme, host) = (self.protocol.scheme(), host.to_str().unwrap());
                let uri = format!("{scheme}://{host}{}", request.uri());
                *request.uri_mut() = uri.parse().unwrap();
                sender.send_request(request).boxed()
            }
        };
        async { soon(reply).await }.boxed()
    }

    /// Sends `request` and waits for the head of its reply.
    pub async fn open(&mut self, request: Request<Body>) -> Response<Incoming> {
        self.start(request).await.await.unwrap()
    }

    pub async fn start_get(&mut self, target: &str) -> Pending {
        self.start(request("GET", target, &[], empty())).await
    }

    pub async fn try_send(&mut self, request: Request<Body>) -> hyper::Result<Reply> {
        Reply::read(self.start(request).await.await?).await
    }

    pub async fn send(&mut self, request: Request<Body>) -> Reply {
        self.try_send(request).await.unwrap()
    }

    pub async fn get(&mut self, target: &str) -> Reply {
        self.get_with(target, &[]).await
    }

    pub async fn get_with(&mut self, target: &str, headers: &[(&str, &str)]) -> Reply {
        self.send(request("GET", target, headers, empty())).await
    }

    pub async fn post(&mut self, target: &str, body: Body) -> Reply {
        self.send(request("POST", target, &[], body)).await
    }

    pub fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_closed(),
            Sender::Http2(sender) => sender.is_closed(),
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.connection.abort();
    }
}

/// A whole reply.
#[derive(Debug)]
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl Reply {
    pub async fn read(response: Response<Incoming>) -> hyper::Result<Reply> {
        let (head, body) = response.into_parts();
        let (body, trailers) = read_body(body).await?;
        Ok(Reply {
            status: head.status,
            headers: head.headers,
            body,
            trailers,
        })
    }

    /// Waits for the whole of a reply that must come.
    pub async fn of(pending: Pending) -> Reply {
        Reply::read(pending.await.unwrap()).await.unwrap()
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        only_value(&self.headers, name)
    }

    /// The status, with the reason and `sent` if the proxy made the reply:
    /// `200`, or `502 connect_failed sent=?0`.
    pub fn outcome(&self) -> String {
        outcome(self.status.as_u16(), self.header("proxy-status"))
    }
}

/// The value of a field that must not be repeated.
pub fn only_value<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let count = headers.get_all(name).iter().count();
    assert!(count < 2, "{name} is repeated in {headers:?}");
    headers.get(name).map(|value| value.to_str().unwrap())
}

pub(super) fn outcome(status: u16, proxy_status: Option<&str>) -> String {
    let Some(proxy_status) = proxy_status else {
        return status.to_string();
    };
    let parameter = |name: &str| {
        let found = proxy_status.split("; ").find_map(|p| p.strip_prefix(name));
        found.unwrap_or_else(|| panic!("no {name} in {proxy_status}"))
    };
    let reason = parameter("details=").trim_matches('"');
    format!("{status} {reason} sent={}", parameter("sent="))
}
