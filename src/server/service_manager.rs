//! Telling systemd how the process is, if it was started with `Type=notify`.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use sd_notify::NotifyState;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::blocking;

/// How long a message waits for room in the manager's queue.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);

/// A failure is logged.
pub async fn notify(states: &[NotifyState<'_>]) {
    let Some(address) = std::env::var_os("NOTIFY_SOCKET") else {
        return;
    };
    let message = String::from_iter(states.iter().map(|state| format!("{state}\n")));
    let sent = blocking::with_files(move || send(&address, &message)).await;
    if let Err(error) = sent.flatten() {
        tracing::warn!(%error, "cannot notify the service manager");
    }
}

/// The library's own sender takes every address for a path.
fn send(address: &OsStr, message: &str) -> io::Result<()> {
    let mut address = address.to_owned().into_vec();
    // sd_notify(3): a leading `@` stands for the abstract namespace.
    if let Some(first @ b'@') = address.first_mut() {
        *first = 0;
    }
    let address = SockAddr::unix(OsString::from_vec(address))?;
    let socket = Socket::new(Domain::UNIX, Type::DGRAM, None)?;
    socket.set_write_timeout(Some(SEND_TIMEOUT))?;
    socket.send_to(message.as_bytes(), &address).map(drop)
}
