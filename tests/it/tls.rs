//! TLS from clients and to backends, and passthrough.
