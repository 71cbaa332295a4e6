//! Two instances behind keepalived.
