//! Several proxies that run from one file.

use super::{assert_has, refusal};
use crate::support::*;

#[tokio::test]
async fn a_command_reaches_the_instance_with_its_environment_or_lists_them() {
    for socket in ["", "admin.socket = '${SHARD}.sock'"] {
        let folder = Folder::new();
        let route = "respond = { status = 200, body = '${SHARD} ${SECRET:-}' }";
        folder.write_config(Config::http(["127.0.0.1:1"]).route(route).top(socket));
        let start = async |shard| {
            let mut command = folder.command(&["run"]);
            let program = Program::start(command.env("SHARD", shard).env("SECRET", "hush"));
            program.wait_for_log("serving").await;
            program
        };
        let status = async |shard| {
            let mut command = folder.command(&["status"]);
            run(command.env("SHARD", shard)).await
        };
        let process = |program: &Program| format!("process {}", program.pid());
        let (mut one, two) = (start("one").await, start("two").await);
        assert_has(&status("one").await.success(), &process(&one));
        assert_has(&status("two").await.success(), &process(&two));
        for unsure in [
            status("three").await,
            folder.cli(&["drain", "app", "a"]).await,
        ] {
            let said = refusal(unsure);
            assert_has(&said, &process(&one));
            assert_has(&said, &process(&two));
            assert!(!said.contains("hush"), "{said}");
        }

        one.signal(Signal::SIGKILL);
        one.wait_for_exit().await;
        assert_has(&folder.cli(&["status"]).await.success(), &process(&two));
        if !socket.is_empty() {
            assert_has(&refusal(status("one").await), "another SECRET, SHARD");
        }
    }
}

#[tokio::test]
async fn a_command_reaches_the_instance_that_was_started_through_the_same_link() {
    let folder = Folder::new();
    folder.write_config(Config::http(["127.0.0.1:1"]).route("respond.body = '${SHARD}'"));
    let mut running = Vec::new();
    for link in ["one.toml", "two.toml"] {
        std::os::unix::fs::symlink("evenkeel.toml", folder.path(link)).unwrap();
        let program = Program::start(folder.command(&["run", "-c", link]).env("SHARD", link));
        program.wait_for_log("serving").await;
        running.push((link, program));
    }
    for (link, program) in &running {
        let mut status = folder.command(&["status", "-c", link]);
        let said = run(status.env("SHARD", "two.toml")).await.success();
        assert_has(&said, &format!("process {}", program.pid()));
    }
}
