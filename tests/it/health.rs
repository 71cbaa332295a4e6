//! Probes and passive health checks.
