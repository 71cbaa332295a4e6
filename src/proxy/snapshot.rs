//! What the workers serve from.
