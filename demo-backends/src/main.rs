//! The `demo-backends` command.

use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use demo_backends::load::Load;
use demo_backends::{Backend, Behavior};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Starts named HTTP and TCP backends, which run until interrupted
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    fleet: Fleet,
}

#[derive(Subcommand)]
enum Command {
    /// Sends requests on a schedule, whatever the replies do
    #[group(skip)]
    Load {
        #[command(flatten)]
        load: Load,
        /// Print the report as JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
struct Fleet {
    /// Each is NAME or NAME:SETTING=VALUE,..., such as slow:delay=200ms,capacity=4
    #[arg(value_name = "BACKEND", conflicts_with = "count")]
    backends: Vec<String>,
    /// Start this many, named b1, b2...
    #[arg(short = 'n', long, default_value = "3", value_parser = clap::value_parser!(u16).range(1..=100))]
    count: u16,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: IpAddr,
    /// The first backend's HTTP port; 0 picks free ones
    #[arg(long, default_value = "9001")]
    port: u16,
    /// The first backend's TCP port; 0 picks free ones
    #[arg(long, default_value = "9101")]
    tcp_port: u16,
    #[command(flatten)]
    behavior: Behavior,
}

impl Fleet {
    fn start(mut self) -> Result<Vec<Backend>> {
        if self.backends.is_empty() {
            self.backends = (1..=self.count).map(|n| format!("b{n}")).collect();
        }
        let start = |(index, spec): (u16, &String)| {
            self.start_one(index, spec)
                .map_err(|error| format!("{spec}: {error}").into())
        };
        (0..).zip(&self.backends).map(start).collect()
    }

    fn start_one(&self, index: u16, spec: &str) -> Result<Backend> {
        let mut behavior = self.behavior.clone();
        let (name, settings) = spec.split_once(':').unwrap_or((spec, ""));
        if !settings.is_empty() {
            behavior.apply(settings)?;
        }
        let addr = |first: u16| {
            let port = if first == 0 {
                Some(0)
            } else {
                first.checked_add(index)
            };
            port.map(|port| SocketAddr::new(self.host, port))
                .ok_or("its port would be above 65535")
        };
        Ok(Backend::start_on(
            name,
            addr(self.port)?,
            addr(self.tcp_port)?,
            behavior,
        )?)
    }
}

fn run(cli: Cli) -> Result<()> {
    match cli.command {
        Some(Command::Load { load, json: true }) => println!("{:#}", load.run()?.to_json()),
        Some(Command::Load { load, json: false }) => print!("{}", load.run()?),
        None => {
            let backends = cli.fleet.start()?;
            for backend in &backends {
                println!(
                    "{}  http://{}  tcp://{}",
                    backend.name(),
                    backend.addr(),
                    backend.tcp_addr()
                );
            }
            // As a container's first process, it would ignore signals that it does not handle.
            wait_for_signal()?;
        }
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn wait_for_signal() -> std::io::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        interrupted = tokio::signal::ctrl_c() => interrupted,
        _ = terminate.recv() => Ok(()),
    }
}

fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("demo-backends: {error}");
            ExitCode::FAILURE
        }
    }
}
