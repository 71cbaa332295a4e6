//! The mounts of a container, in a namespace that the test makes. That needs root.

use crate::support::*;

#[tokio::test]
async fn commands_reach_a_proxy_whose_runtime_folder_is_read_only() {
    let folder = Folder::new();
    folder.write_config(Config::http(["127.0.0.1:1"]));
    let script = "mount -t tmpfs tmpfs /run && mkdir -m 700 /run/evenkeel \
        && mount -o remount,ro /run && exec \"$0\" run";
    let mut command = folder.program("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(binary());
    let proxy = Program::start(&mut command);
    proxy.wait_for_log("serving").await;
    assert!(
        folder
            .cli(&["status"])
            .await
            .success()
            .contains("127.0.0.1:1")
    );
}
