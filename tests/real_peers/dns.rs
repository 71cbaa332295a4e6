//! Backends that follow a real DNS server.
