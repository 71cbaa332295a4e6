//! Open-loop load, from the generator in `demo-backends`.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use demo_backends::Spread;
use demo_backends::load::{Load, Report};

use crate::Result;
use crate::table::thousands;

/// Runs load in which no request may fail.
pub fn run_clean(load: &Load) -> Result<Report> {
    let report = load.run()?;
    if report.failed() > 0 {
        Err(format!("requests to {} failed:\n{report}", load.url).into())
    } else {
        Ok(report)
    }
}

/// Sends a request every millisecond, from a little before the action until a little after.
pub fn under_load<T>(url: &str, action: impl FnOnce() -> Result<T>) -> Result<(T, Report)> {
    const MARGIN: Duration = Duration::from_millis(300);
    let load = Load {
        gaps: Spread::Constant,
        warm_up: MARGIN,
        ..Load::new(url, 1000, Duration::from_secs(600))
    };
    let acting = Arc::new(());
    let watch = Arc::downgrade(&acting);
    let (report, outcome) = together(
        || load.run_while(|| watch.strong_count() > 0),
        move || {
            let _acting = acting;
            thread::sleep(MARGIN);
            let outcome = action();
            thread::sleep(MARGIN);
            outcome
        },
    );
    Ok((outcome?, report?))
}

/// Runs the first on another thread, and the second on this one.
pub fn together<A: Send, B>(
    first: impl FnOnce() -> A + Send,
    second: impl FnOnce() -> B,
) -> (A, B) {
    thread::scope(|scope| {
        let first = scope.spawn(first);
        let second = second();
        (
            first
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            second,
        )
    })
}

/// Each reason with its count, such as `3 backend_closed, 1 gave up`.
pub fn failures(report: &Report) -> String {
    let counts: Vec<_> = report
        .by_failure
        .iter()
        .map(|(reason, &count)| format!("{} {reason}", thousands(count as usize)))
        .collect();
    if counts.is_empty() {
        "0".into()
    } else {
        counts.join(", ")
    }
}
