//! Clients for what wrk and h2load cannot send. Each runs until it fails or is stopped.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, future};
use rustls::{ClientConfig, HandshakeKind};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UdpSocket};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

use super::{BROWSER_HEADERS, MESSAGE, Traffic, background_runtime, expect_ok};
use crate::Result;
use crate::certificates::HOST;
use crate::origin::SMALL_BODY;

/// A reply that takes longer than this was lost.
const PATIENCE: Duration = Duration::from_secs(5);

/// Counts completed exchanges.
#[derive(Clone, Default)]
pub struct Tally(Arc<AtomicU64>);

impl Tally {
    async fn echoed(
        &self,
        reply: impl Future<Output = Result<Bytes>>,
        pause: Duration,
    ) -> Result<()> {
        if timeout(PATIENCE, reply).await?? != MESSAGE[..] {
            return Err("the echo differs from the message".into());
        }
        self.add(pause).await;
        Ok(())
    }

    async fn add(&self, pause: Duration) {
        self.0.fetch_add(1, Ordering::Relaxed);
        if !pause.is_zero() {
            sleep(pause).await;
        }
    }
}

pub struct Clients {
    tasks: JoinSet<Result<()>>,
    tally: Tally,
    _runtime: Runtime,
}

impl Clients {
    pub fn start<F>(count: usize, client: impl Fn(usize, Tally) -> F) -> Result<Self>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (runtime, tally, mut tasks) = (background_runtime()?, Tally::default(), JoinSet::new());
        for n in 0..count {
            tasks.spawn_on(client(n, tally.clone()), runtime.handle());
        }
        Ok(Self {
            tasks,
            tally,
            _runtime: runtime,
        })
    }

    pub fn count(&self) -> u64 {
        self.tally.0.load(Ordering::Relaxed)
    }

    /// The error of each client that had ended.
    pub fn stop(mut self) -> Vec<Box<dyn Error + Send + Sync>> {
        let ended = std::iter::from_fn(|| self.tasks.try_join_next());
        ended
            .filter_map(|outcome| outcome.unwrap_or_else(|panic| Err(panic.into())).err())
            .collect()
    }
}

pub async fn connect(addr: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect(addr).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

pub async fn handshake(
    stream: TcpStream,
    config: Arc<ClientConfig>,
) -> Result<TlsStream<TcpStream>> {
    Ok(TlsConnector::from(config)
        .connect(HOST.try_into()?, stream)
        .await?)
}

/// One request for the small body.
pub async fn exchange(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    connection: &str,
) -> Result<()> {
    let headers: String = BROWSER_HEADERS
        .map(|(name, value)| format!("{name}: {value}\r\n"))
        .concat();
    let request = format!(
        "GET /bytes/52 HTTP/1.1\r\nHost: {HOST}\r\n{headers}Connection: {connection}\r\n\r\n"
    );
    stream.write_all(request.as_bytes()).await?;
    let mut reply = Vec::with_capacity(1024);
    while !reply.ends_with(SMALL_BODY.as_bytes()) {
        timeout(PATIENCE, stream.read_buf(&mut reply))
            .await??
            .checked_sub(1)
            .ok_or("closed before the whole reply")?;
        expect_ok(&reply)?;
    }
    Ok(())
}

/// A connection for each request. Every handshake after the first must be of this kind.
pub async fn handshakes(
    addr: SocketAddr,
    config: Arc<ClientConfig>,
    kind: HandshakeKind,
    tally: Tally,
) -> Result<()> {
    let mut expected = HandshakeKind::Full;
    loop {
        let mut stream = handshake(connect(addr).await?, config.clone()).await?;
        if stream.get_ref().1.handshake_kind() != Some(expected) {
            return Err(format!("a handshake was not {expected:?}").into());
        }
        exchange(&mut stream, "close").await?;
        // The server closes first, so that it is not the client's ports that wait to be reused.
        let _ = stream.read(&mut [0]).await;
        expected = kind;
        tally.add(Duration::ZERO).await;
    }
}

/// Requests on one connection, which must stay open.
pub async fn keep_alive(addr: SocketAddr, pause: Duration, tally: Tally) -> Result<()> {
    let mut stream = connect(addr).await?;
    loop {
        exchange(&mut stream, "keep-alive").await?;
        tally.add(pause).await;
    }
}

pub async fn websocket(addr: SocketAddr, pause: Duration, tally: Tally) -> Result<()> {
    let config = WebSocketConfig::default().read_buffer_size(1024);
    let url = format!("ws://{HOST}/ws");
    let (mut socket, _) =
        tokio_tungstenite::client_async_with_config(url, connect(addr).await?, Some(config))
            .await?;
    loop {
        socket.send(Message::binary(&MESSAGE[..])).await?;
        let reply = async { Ok(socket.next().await.ok_or("closed")??.into_data()) };
        tally.echoed(reply, pause).await?;
    }
}

/// A session with a demo backend's TCP service.
pub async fn tcp_session(addr: SocketAddr, pause: Duration, tally: Tally) -> Result<()> {
    let mut stream = BufReader::new(connect(addr).await?);
    timeout(PATIENCE, stream.read_line(&mut String::new())).await??;
    loop {
        stream.write_all(MESSAGE).await?;
        let reply = async {
            let mut reply = vec![0; MESSAGE.len()];
            stream.read_exact(&mut reply).await?;
            Ok(reply.into())
        };
        tally.echoed(reply, pause).await?;
    }
}

pub async fn datagrams(addr: SocketAddr, tally: Tally) -> Result<()> {
    let socket = UdpSocket::bind((addr.ip(), 0)).await?;
    socket.connect(addr).await?;
    loop {
        socket.send(MESSAGE).await?;
        let reply = async {
            let mut reply = Vec::with_capacity(2 * MESSAGE.len());
            socket.recv_buf(&mut reply).await?;
            Ok(reply.into())
        };
        tally.echoed(reply, Duration::ZERO).await?;
    }
}

/// Ten bidirectional calls on one connection.
pub async fn grpc_streams(addr: SocketAddr, tally: Tally) -> Result<()> {
    let (client, connection) = h2::client::handshake(connect(addr).await?).await?;
    tokio::spawn(connection);
    future::try_join_all((0..10).map(|_| grpc_stream(client.clone(), &tally)))
        .await
        .map(drop)
}

async fn grpc_stream(client: h2::client::SendRequest<Bytes>, tally: &Tally) -> Result<()> {
    let mut request = http::Request::post(format!("http://{HOST}{}", Traffic::GrpcMessages.path()));
    for (name, value) in Traffic::GrpcMessages.headers() {
        request = request.header(name, value);
    }
    let (response, mut output) = client
        .ready()
        .await?
        .send_request(request.body(())?, false)?;
    output.send_data(Bytes::from_static(MESSAGE), false)?;
    let mut input = timeout(PATIENCE, response).await??.into_body();
    loop {
        let reply = async {
            let mut reply = Vec::new();
            while reply.len() < MESSAGE.len() {
                reply.extend_from_slice(&input.data().await.ok_or("the call ended")??);
            }
            input.flow_control().release_capacity(reply.len())?;
            Ok(reply.into())
        };
        tally.echoed(reply, Duration::ZERO).await?;
        output.send_data(Bytes::from_static(MESSAGE), false)?;
    }
}
