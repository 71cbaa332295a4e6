//! Three demo backends with evenkeel in front: `cargo run --example demo`.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::ExitCode;
use std::{fs, io};

use demo_backends::Backend;

fn main() -> io::Result<ExitCode> {
    let backends = [
        Backend::start("ant")?,
        Backend::start("bee")?,
        Backend::start("cat")?,
    ];
    let (web, admin) = (free_addr(8080)?, free_addr(9900)?);
    let list = backends
        .each_ref()
        .map(|backend| {
            format!(
                "    {{ name = \"{}\", address = \"{}\" }},\n",
                backend.name(),
                backend.addr()
            )
        })
        .concat();
    let folder = tempfile::TempDir::with_prefix("evenkeel-demo-")?;
    let path = folder.path().join("evenkeel.toml");
    let config = format!(
        r#"watch = true

[admin]
listen = "{admin}"

[log]
access = "stdout"

[frontends.web]
listen = "{web}"
pool = "app"

[pools.app]
algorithm = "round_robin"
backends = [
{list}]
health = {{ path = "/healthz", interval = "500ms" }}
"#
    );
    fs::write(&path, config)?;

    let (file, bee) = (path.display().to_string(), backends[1].addr());
    println!(
        "In another terminal, try:

    curl http://{web}/        # ant, bee and cat answer in turn
    curl http://{web}/echo    # the request, as a backend sees it
    curl -X POST 'http://{bee}/control?healthy=false'    # bee drops out

The status page is at http://{admin}/
Edits to {file} apply as you save. Ctrl-C stops it all.
"
    );
    Ok(evenkeel::cli::run(["evenkeel", "run", "-c", &file]))
}

/// The usual port, or any other if that one is taken.
fn free_addr(usual: u16) -> io::Result<SocketAddr> {
    let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    bind(usual).or_else(|_| bind(0))?.local_addr()
}
