//! The protocols on the two sides of the proxy.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    Http1Tls,
    Http2,
    Http2Tls,
}

pub use Protocol::*;

impl Protocol {
    pub fn is_tls(self) -> bool {
        matches!(self, Http1Tls | Http2Tls)
    }

    pub fn is_http2(self) -> bool {
        matches!(self, Http2 | Http2Tls)
    }

    pub fn scheme(self) -> &'static str {
        if self.is_tls() { "https" } else { "http" }
    }

    pub fn alpn(self) -> Vec<Vec<u8>> {
        vec![if self.is_http2() { "h2" } else { "http/1.1" }.into()]
    }
}

/// What the client speaks to the proxy, and the proxy to the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair {
    pub client: Protocol,
    pub backend: Protocol,
}

/// Every pairing of HTTP versions, and TLS on neither, either and both sides.
pub fn pairs() -> impl Iterator<Item = Pair> {
    pairs_where(|_| true)
}

/// Every pairing of HTTP versions, without TLS.
pub fn plain_pairs() -> impl Iterator<Item = Pair> {
    pairs_where(|pair| !pair.client.is_tls() && !pair.backend.is_tls())
}

/// Some of [`pairs`]. Each is printed as it is taken, so a failure's output ends with its pair.
pub fn pairs_where(wanted: impl Fn(&Pair) -> bool) -> impl Iterator<Item = Pair> {
    [
        (Http1, Http1),
        (Http1, Http2),
        (Http2, Http1),
        (Http2, Http2),
        (Http1Tls, Http1),
        (Http1, Http1Tls),
        (Http1Tls, Http2Tls),
        (Http2Tls, Http1Tls),
    ]
    .into_iter()
    .map(|(client, backend)| Pair { client, backend })
    .filter(wanted)
    .inspect(|pair| println!("--- {pair:?}"))
}
