//! HTTP/1.1 requests over as many connections as the schedule needs. Nothing is sent twice.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Instant;

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Uri, header, response};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{TcpSocket, TcpStream};

use super::Load;
use crate::endpoints::NAME_HEADER;

type Sender = SendRequest<Full<Bytes>>;

/// The backend that served a request, or why none did.
pub type Outcome = Result<String, String>;

pub struct Client {
    addrs: Vec<SocketAddr>,
    from: Option<IpAddr>,
    method: Method,
    target: String,
    headers: HeaderMap,
    body: Bytes,
    idle: Mutex<Vec<Sender>>,
}

impl Client {
    pub fn new(load: &Load) -> io::Result<Self> {
        let not_a_url = || io::Error::other(format!("{:?} is not an http:// URL", load.url));
        let uri: Uri = load.url.trim().parse().map_err(|_| not_a_url())?;
        let (Some("http"), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
            return Err(not_a_url());
        };
        let mut headers: HeaderMap = load.headers.iter().cloned().collect();
        headers
            .entry(header::HOST)
            .or_insert(authority.as_str().parse().map_err(|_| not_a_url())?);
        // The port as written, so that one out of range is an error and not port 80.
        let host_and_port = match authority.as_str() {
            host if host == authority.host() => format!("{host}:80"),
            both => both.to_owned(),
        };
        Ok(Self {
            addrs: host_and_port.to_socket_addrs()?.collect(),
            from: load.from,
            method: load.method.clone(),
            target: uri
                .query()
                .map_or(uri.path().into(), |query| format!("{}?{query}", uri.path())),
            headers,
            body: load.body.clone().into(),
            idle: Mutex::default(),
        })
    }

    /// Giving up drops the connection, as a client that has left would.
    pub async fn request(&self, number: u64, deadline: Instant) -> Outcome {
        match tokio::time::timeout_at(deadline.into(), self.exchange(number)).await {
            Ok(outcome) if Instant::now() <= deadline => outcome,
            _ => Err("gave up".into()),
        }
    }

    async fn exchange(&self, number: u64) -> Outcome {
        let mut request = Request::new(Full::new(self.body.clone()));
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = self
            .target
            .replace("{n}", &number.to_string())
            .parse()
            .or(Err("bad target"))?;
        *request.headers_mut() = self.headers.clone();

        let mut sender = self
            .connection()
            .await
            .map_err(|error| format!("connect: {error}"))?;
        let response = sender
            .send_request(request)
            .await
            .or(Err("closed before a reply"))?;
        let (head, mut body) = response.into_parts();
        while let Some(frame) = body.frame().await {
            frame.or(Err("closed in mid-reply"))?;
        }
        if sender.ready().await.is_ok() {
            self.idle.lock().push(sender);
        }
        judge(&head)
    }

    async fn connect_from(&self, from: IpAddr) -> io::Result<TcpStream> {
        let to = self.addrs.iter().find(|to| to.is_ipv4() == from.is_ipv4());
        let socket = match from {
            IpAddr::V4(_) => TcpSocket::new_v4()?,
            IpAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.bind((from, 0).into())?;
        socket
            .connect(*to.ok_or(io::ErrorKind::AddrNotAvailable)?)
            .await
    }

    async fn connection(&self) -> io::Result<Sender> {
        while let Some(sender) = self.idle.lock().pop() {
            if sender.is_ready() {
                return Ok(sender);
            }
        }
        let stream = match self.from {
            Some(from) => self.connect_from(from).await?,
            None => TcpStream::connect(&self.addrs[..]).await?,
        };
        stream.set_nodelay(true)?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(sender)
    }
}

fn judge(head: &response::Parts) -> Outcome {
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    let status = head.status.as_u16();
    if status < 400 {
        return Ok(header(NAME_HEADER).unwrap_or("unnamed").to_owned());
    }
    let reason = header("proxy-status")
        .and_then(|value| value.split_once("details=\"")?.1.split('"').next());
    Err(reason.map_or(format!("status {status}"), str::to_owned))
}
