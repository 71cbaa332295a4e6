//! TLS, HTTP/2, the PROXY protocol and UDP with other implementations.
