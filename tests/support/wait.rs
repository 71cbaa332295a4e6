//! Waiting on conditions.

use std::fmt::Debug;
use std::panic::Location;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

/// How long anything may take before its test fails. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// How long a test watches for something that must not happen.
pub const MOMENT: Duration = Duration::from_millis(150);

/// Awaits `future`, which must finish.
#[track_caller]
pub fn soon<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    let caller = Location::caller();
    let future = future.into_future();
    async move {
        let outcome = timeout(PATIENCE, future).await;
        outcome.unwrap_or_else(|_| panic!("gave up waiting at {caller}"))
    }
}

/// Whether `future` is still unfinished after a [`MOMENT`].
pub async fn stays_pending(future: impl Future) -> bool {
    timeout(MOMENT, future).await.is_err()
}

/// Polls until `probe` gives a value.
pub async fn eventually_some<T>(what: &str, probe: impl AsyncFnMut() -> Option<T>) -> T {
    let found = poll(probe, Option::is_some).await;
    found.unwrap_or_else(|| panic!("gave up waiting until {what}"))
}

/// Polls until `holds` does.
pub async fn eventually(what: &str, holds: impl AsyncFnMut() -> bool) {
    let held = poll(holds, |held| *held).await;
    assert!(held, "gave up waiting until {what}");
}

/// Polls until `probe` gives `expected`, and shows its last value if it never does.
pub async fn eventually_eq<T, U>(what: &str, expected: U, probe: impl AsyncFnMut() -> T)
where
    T: PartialEq<U> + Debug,
    U: Debug,
{
    let last = poll(probe, |value| *value == expected).await;
    assert_eq!(last, expected, "gave up waiting on {what}");
}

/// The first value that is `wanted`, or the last one before patience ran out.
async fn poll<T>(mut probe: impl AsyncFnMut() -> T, wanted: impl Fn(&T) -> bool) -> T {
    let start = Instant::now();
    loop {
        let value = probe().await;
        if wanted(&value) || start.elapsed() > PATIENCE {
            return value;
        }
        sleep((start.elapsed() / 4).clamp(Duration::from_millis(2), MOMENT)).await;
    }
}
