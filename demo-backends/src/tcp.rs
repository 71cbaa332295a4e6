//! The TCP service: a greeting, then an echo.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::behavior::{Behavior, Fault};
use crate::socket::Connection;

pub async fn serve(mut client: Connection) -> io::Result<()> {
    let state = client.state.clone();
    let _active = state.begin();
    let behavior: Behavior = state.behavior.lock().clone();
    match behavior.draw_fault() {
        Some(Fault::Hang) => {
            return tokio::io::copy(&mut client, &mut tokio::io::sink())
                .await
                .map(drop);
        }
        None if behavior.healthy => {}
        _ => return Ok(()),
    }
    client
        .write_all(format!("{}\n", state.name).as_bytes())
        .await?;
    let mut message = Vec::with_capacity(16 * 1024);
    while client.read_buf(&mut message).await? > 0 {
        state.work().await;
        client.write_all(&message).await?;
        message.clear();
    }
    Ok(())
}
