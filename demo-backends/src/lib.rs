//! Backends and a load generator for trying evenkeel.
