//! Work that may block, done beside the control thread, which probes and signals must have on time.

use std::io;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::allocator;

/// How long [`with_files`] waits.
const FILE_TIMEOUT: Duration = Duration::from_secs(20);

/// A thread that waits for a hung mount cannot be ended, so their number is bounded.
static FILE_THREADS: Semaphore = Semaphore::const_new(64);

/// Runs `work` on another thread, for as long as it takes. Fails only if `work` panics.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    let outcome = spawn_blocking(work).await;
    outcome.map_err(|bug| io::Error::other(format!("a bug stopped this: {bug}")))
}

/// As [`run`], for work that touches files and so may never return. At the timeout it fails, and
/// `work` is left to end when it can.
pub async fn with_files<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    among(&FILE_THREADS, || (work(), allocator::collect()).0).await
}

/// As [`with_files`], for work whose threads are counted by `threads`.
pub async fn among<T: Send + 'static>(
    threads: &'static Semaphore,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let bounded = async {
        let thread = threads.acquire().await;
        run(move || (work(), thread).0).await
    };
    timeout(FILE_TIMEOUT, bounded).await.map_err(|_| {
        let cause = format!("a file has not answered in {FILE_TIMEOUT:?}; is its mount hung?");
        io::Error::new(io::ErrorKind::TimedOut, cause)
    })?
}
