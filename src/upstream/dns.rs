//! Backends that follow DNS.
