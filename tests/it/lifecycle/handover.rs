//! Taking over from version 0.1.0, which the test plays.

use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Stdio;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::cli::assert_has;
use crate::support::*;

#[tokio::test]
async fn the_sockets_drains_and_dns_answers_of_0_1_0_are_taken_over() {
    let backend = Backend::named(Http1, "b");
    let dns = NameServer::start(Dns::FAILURE).await;
    let (folder, name) = (
        Folder::new(),
        format!("app.test:{}", backend.address().port()),
    );
    let settings = format!(
        "workers = 1\nadmin.socket = 's'\ndns.servers = ['{}']",
        dns.address()
    );
    folder.write_config(Config::http(["127.0.0.1:1", &name]).top(settings));
    let (port, control) = (
        Port::reserve(),
        UnixListener::bind(folder.path("s")).unwrap(),
    );
    let web = port.listen();
    control.set_nonblocking(true).unwrap();
    let mut queued = Wire::connect(port.address()).await;
    queued.send(raw_get("/")).await;

    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut command = tokio::process::Command::from(folder.command(&["run"]));
    command.env("EVENKEEL_SUCCESSOR", "1").kill_on_drop(true);
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let successor = command.stdin(OwnedFd::from(theirs)).spawn().unwrap();
    ours.set_nonblocking(true).unwrap();
    let (heard, mut say) = tokio::net::UnixStream::from_std(ours).unwrap().into_split();
    let mut heard = BufReader::new(heard).lines();
    let mut next = async || soon(heard.next_line()).await.unwrap().unwrap();
    assert_eq!(next().await, r#""waiting""#);

    for socket in [web.as_raw_fd(), control.as_raw_fd()] {
        let (byte, attached) = ([IoSlice::new(&[1])], [ControlMessage::ScmRights(&[socket])]);
        let channel = say.as_ref().as_raw_fd();
        sendmsg::<()>(channel, &byte, &attached, MsgFlags::empty(), None).unwrap();
    }
    let drained = json!({
        "name": "a", "address": "127.0.0.1:1", "probed": "Assumed", "ejected_for": null,
        "ejections": 0, "drained_by_file": false, "drained_by_hand": true,
        "cause": "drained by command", "finding": "", "warming": false, "limit": null,
        "age": { "secs": 0, "nanos": 6067314 },
    });
    let manifest = json!({
        "groups": [
            { "owner": { "Frontend": "web" }, "protocol": "http", "listen": "127.0.0.1:0", "sockets": 1 },
        ],
        "control": [folder.path("s"), []],
        "pools": { "app": {
            "version": 1, "backends": [drained], "drained_by_hand": { "a": true },
            "drained_by_file": [], "sticky": [],
        } },
        "answers": { name: [{ "address": backend.address(), "service": null }] },
    });
    say.write_all(format!("\x001\n{manifest}\n").as_bytes())
        .await
        .unwrap();
    assert_has(&next().await, r#"{"serving":{"version":"#);

    assert_eq!(queued.message().await.text(), "b");
    let status = folder.cli(&["status"]).await.success();
    assert_has(&status, &format!("process {}", successor.id().unwrap()));
    assert_has(&status, "drained by command");
    // That version cannot be asked for its work.
    let said = folder.cli(&["drain", "app", "a"]).await.success();
    assert_has(&said, "perhaps more in a process from before an upgrade");
}
