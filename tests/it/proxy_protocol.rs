//! The PROXY protocol, in both directions.
