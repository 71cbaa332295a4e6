//! Giving freed memory back to the system.
//!
//! mimalloc does that only in the course of allocating, so an idle process would keep its peak. A
//! thread's empty pages go to an arena that all threads share, and from there to the system.

#![expect(unsafe_code, reason = "no crate wraps these calls safely")]

use std::time::Duration;

use mimalloc as _;

/// Just under the second after which mimalloc has whichever thread allocates do it: that would be a
/// worker, and 100 MiB take several milliseconds.
pub const PURGE_INTERVAL: Duration = Duration::from_millis(800);

// SAFETY: this is its signature in `mimalloc.h`, and any thread may call it at any time.
unsafe extern "C" {
    safe fn mi_collect(force: bool);
}

/// Moves the calling thread's empty pages to the arena, also those that other threads have emptied.
pub fn collect() {
    mi_collect(false);
}

/// The same, and gives the system all that is free in the arena. Call it every [`PURGE_INTERVAL`].
pub fn purge() {
    mi_collect(true);
}

/// Gives the system what the C libraries have freed, such as the keys of TLS sessions.
pub fn trim_c_heap() {
    // SAFETY: it has no precondition.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    let _ = unsafe { nix::libc::malloc_trim(0) };
}
