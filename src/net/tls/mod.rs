//! TLS settings for rustls.
