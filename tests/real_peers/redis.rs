//! Redis through a failover.
