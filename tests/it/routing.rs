//! Routes: their conditions and actions.
