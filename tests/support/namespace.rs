//! Tests that change the network or the mounts. They need root.

use std::process::Command;

use super::{PATIENCE, run_within};

const INSIDE: &str = "EVENKEEL_TEST_IN_NAMESPACE";

/// Runs the calling test again, in network and mount namespaces of its own that have only loopback,
/// after the shell commands `setup`. Gives true in that second run, and false once it has passed.
pub async fn in_namespaces(setup: &str) -> bool {
    if std::env::var_os(INSIDE).is_some() {
        return true;
    }
    let script = format!("set -e; ip link set lo up; {setup}; exec \"$0\" --exact \"$1\"");
    let mut command = Command::new("unshare");
    command.args(["--net", "--mount", "sh", "-c", &script]);
    command.arg(std::env::current_exe().unwrap());
    command.arg(std::thread::current().name().unwrap());
    let report = run_within(3 * PATIENCE, command.env(INSIDE, "1")).await;
    let report = report.success();
    assert!(report.contains("1 passed"), "{report}");
    false
}
