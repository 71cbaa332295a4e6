//! Start, shutdown and upgrade.
