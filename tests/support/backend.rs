//! HTTP backends on hyper, whose behaviour is a closure.

use std::io;
use std::ops::Deref;

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, Uri};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Mutex, mpsc, oneshot};

use super::{Body, Listener, MIB, Protocol, Server, full, only_value, read_body};
use super::{soon, stays_pending};

pub fn response(status: u16, headers: &[(&str, &str)], body: Body) -> Response<Body> {
    let mut response = Response::builder().status(status);
    for (name, value) in headers {
        response = response.header(*name, *value);
    }
    response.body(body).unwrap()
}

pub fn ok(body: impl Into<Bytes>) -> Response<Body> {
    Response::new(full(body))
}

/// What a handler gives: a response, or `None` to close the connection or reset the stream.
pub trait Answer: Future<Output: Into<Option<Response<Body>>>> + Send + 'static {}

impl<F: Future<Output: Into<Option<Response<Body>>>> + Send + 'static> Answer for F {}

/// Serves HTTP on one connection, to its end.
pub async fn serve_http<F: Answer>(
    protocol: Protocol,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    handler: impl Fn(Request<Incoming>) -> F,
) {
    let io = TokioIo::new(stream);
    let service = service_fn(move |request| {
        let answer = handler(request);
        async {
            let response: Option<Response<Body>> = answer.await.into();
            response.ok_or_else(|| io::Error::other("hung up by the test"))
        }
    });
    // Broken connections are what many tests are about.
    let _ = if protocol.is_http2() {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.max_header_list_size(MIB as u32);
        builder.serve_connection(io, service).await
    } else {
        let connection = http1::Builder::new().serve_connection(io, service);
        connection.with_upgrades().await
    };
}

/// An HTTP backend. It is a [`Server`] too: `address`, `connections`, `kill`.
pub struct Backend(Server);

impl Backend {
    pub fn start<F: Answer>(
        protocol: Protocol,
        handler: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
    ) -> Backend {
        Backend::on(Listener::bind().over(protocol), protocol, handler)
    }

    pub fn on<F: Answer>(
        listener: Listener,
        protocol: Protocol,
        handler: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
    ) -> Backend {
        Backend(listener.serve(move |wire| serve_http(protocol, wire.stream, handler.clone())))
    }

    /// Reads each request and answers with `name`.
    pub fn named(protocol: Protocol, name: &'static str) -> Backend {
        Backend::start(protocol, move |request| async move {
            Seen::read(request).await.ok().map(|_| ok(name))
        })
    }

    /// Answers each request with its body.
    pub fn echo(protocol: Protocol) -> Backend {
        Backend::start(protocol, |request| async {
            Seen::read(request).await.ok().map(|seen| ok(seen.body))
        })
    }

    /// Hands each request to the test, which answers it when and how it likes.
    pub fn manual(protocol: Protocol) -> Manual {
        let (sender, calls) = mpsc::unbounded_channel();
        let backend = Backend::start(protocol, move |request| {
            let (responder, response) = oneshot::channel();
            let _ = sender.send((request, Responder(responder)));
            async { response.await.ok() }
        });
        let calls = Mutex::new(calls);
        Manual { backend, calls }
    }
}

impl Deref for Backend {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}

type Call = (Request<Incoming>, Responder);

/// A backend whose requests the test takes one by one.
pub struct Manual {
    backend: Backend,
    calls: Mutex<mpsc::UnboundedReceiver<Call>>,
}

impl Manual {
    /// The next request, as soon as its head has come.
    pub async fn next_head(&self) -> Call {
        soon(self.calls.lock().await.recv()).await.unwrap()
    }

    /// The next request, read to its end.
    pub async fn next(&self) -> (Seen, Responder) {
        let (request, responder) = self.next_head().await;
        (Seen::read(request).await.unwrap(), responder)
    }

    /// Reads the next request, answers it, and gives it.
    pub async fn answer(&self, response: Response<Body>) -> Seen {
        let (seen, responder) = self.next().await;
        responder.send(response);
        seen
    }

    /// Whether no request comes for a moment.
    pub async fn stays_idle(&self) -> bool {
        stays_pending(self.next_head()).await
    }
}

impl Deref for Manual {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.backend
    }
}

/// The way to answer one request. Dropping it closes the connection, or resets the stream.
pub struct Responder(oneshot::Sender<Response<Body>>);

impl Responder {
    #[track_caller]
    pub fn send(self, response: Response<Body>) {
        assert!(self.0.send(response).is_ok(), "the request was cancelled");
    }

    /// Waits until the proxy gives the request up.
    pub async fn cancelled(mut self) {
        soon(self.0.closed()).await;
    }
}

/// A whole request, as a backend saw it.
#[derive(Debug)]
pub struct Seen {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl Seen {
    pub async fn read(request: Request<Incoming>) -> hyper::Result<Seen> {
        let (head, body) = request.into_parts();
        let (body, trailers) = read_body(body).await?;
        Ok(Seen {
            method: head.method,
            uri: head.uri,
            headers: head.headers,
            body,
            trailers,
        })
    }

    /// The path and query.
    pub fn target(&self) -> &str {
        self.uri.path_and_query().unwrap().as_str()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        only_value(&self.headers, name)
    }
}
