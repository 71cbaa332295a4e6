//! Reloading a running proxy.
