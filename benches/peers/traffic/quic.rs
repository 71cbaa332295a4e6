//! An HTTP/3 client that is like a browser: it sends a browser's headers, and takes no datagram of
//! over 1,472 bytes.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use h3::client::SendRequest;
use quinn::crypto::rustls::QuicClientConfig;
use quinn::{ClientConfig, Endpoint};
use rustls::HandshakeKind;

use super::BROWSER_HEADERS;
use crate::Result;
use crate::certificates::{Certificates, HOST};

/// A socket, on which each handshake is a full one.
pub fn endpoint(certificates: &Certificates, server: SocketAddr) -> Result<Endpoint> {
    let mut tls = Arc::unwrap_or_clone(certificates.client(HandshakeKind::Full)?);
    tls.alpn_protocols = vec![b"h3".into()];
    let config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    let mut endpoint = Endpoint::client((server.ip(), 0).into())?;
    endpoint.set_default_client_config(config);
    Ok(endpoint)
}

/// The connection closes with its last clone.
#[derive(Clone)]
pub struct Connection(SendRequest<h3_quinn::OpenStreams, Bytes>);

impl Connection {
    pub async fn open(endpoint: &Endpoint, server: SocketAddr) -> Result<Self> {
        let transport = h3_quinn::Connection::new(endpoint.connect(server, HOST)?.await?);
        let (mut driver, sender) = h3::client::new(transport).await?;
        tokio::spawn(async move { driver.wait_idle().await });
        Ok(Self(sender))
    }

    /// A `GET`, or with a body a `POST`.
    pub async fn ask(&mut self, path: &str, body: &Bytes) -> Result<()> {
        let mut request = http::Request::get(format!("https://{HOST}{path}"));
        if !body.is_empty() {
            request = request.method("POST").header("Content-Length", body.len());
        }
        for (name, value) in BROWSER_HEADERS {
            request = request.header(name, value);
        }
        let mut stream = self.0.send_request(request.body(())?).await?;
        if !body.is_empty() {
            stream.send_data(body.clone()).await?;
        }
        stream.finish().await?;
        let status = stream.recv_response().await?.status();
        if status != 200 {
            return Err(format!("expected 200, got {status}").into());
        }
        while stream.recv_data().await?.is_some() {}
        Ok(())
    }
}
