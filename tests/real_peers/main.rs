//! evenkeel with real peers.
