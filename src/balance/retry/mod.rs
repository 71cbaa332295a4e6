//! What limits and times further attempts.

pub mod budget;
