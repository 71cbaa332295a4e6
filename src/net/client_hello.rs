//! The server name in a TLS ClientHello.
