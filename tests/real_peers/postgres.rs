//! PostgreSQL through a failover.
