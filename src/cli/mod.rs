//! The commands.

mod args;
mod ask;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use crate::admin::ExplainRequest;
use crate::admin::control::{BackendName, Request};
use crate::balance::WHOLE_POOL;
use crate::config::{self, Protocol, Severity};
use crate::server::{self, ConfigSource, Error, counted};
use crate::sim;
use args::{Backends, Cli, Command, Timeout};
use ask::{Patience, ask};

/// Runs a command line, whose first word is the program's name.
pub fn run(words: impl IntoIterator<Item: Into<OsString> + Clone>) -> ExitCode {
    let Cli { config, command } = Cli::parse_from(words);
    match execute(&file_for(&command, config), command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            complain(&error.styled());
            ExitCode::FAILURE
        }
    }
}

/// Exits if the command line gives the settings twice. clap cannot see that for an option that stands
/// before its command.
fn file_for(command: &Command, config: Option<PathBuf>) -> PathBuf {
    let rival = match command {
        Command::Run { to, .. } if !to.is_empty() => Some("--to"),
        Command::Check {
            file: Some(file), ..
        } => match config {
            None => return file.clone(),
            Some(_) => Some("FILE"),
        },
        _ => None,
    };
    if let Some(rival) = rival.filter(|_| config.is_some()) {
        let message = format!("--config cannot be used with {rival}");
        (Cli::command().error(ErrorKind::ArgumentConflict, message)).exit();
    }
    config.unwrap_or_else(|| "evenkeel.toml".into())
}

fn execute(file: &Path, command: Command) -> Result<(), Error> {
    match command {
        Command::Run {
            https, to, site, ..
        } if !https.is_empty() => server::run(ConfigSource::Site(config::Site {
            hosts: https,
            backends: to,
            http_port: site.http_port,
            https_port: site.https_port,
            acme: vec![
                ("directory", site.acme_directory),
                ("ca", site.acme_ca),
                ("storage", site.acme_storage),
                ("email", site.acme_email),
            ],
        })),
        Command::Run { listen, .. } if listen.is_empty() => {
            server::run(ConfigSource::File(file.into()))
        }
        Command::Run {
            listen, to, tcp, ..
        } => {
            let protocol = if tcp { Protocol::Tcp } else { Protocol::Http };
            server::run(ConfigSource::Flags(listen, to, protocol))
        }
        Command::Check { strict, .. } => check(file, strict),
        Command::Status { json } => ask(file, &Request::Status { json }, None),
        Command::Reload {
            dry_run,
            wait,
            timeout,
        } => match timeout.with(wait, "the reload is not undone") {
            (true, patience) => ask(file, &Request::ReloadAndWait, patience),
            (false, _) => ask(file, &Request::Reload { dry_run }, None),
        },
        Command::Drain {
            backends,
            wait,
            timeout,
            keep_sticky,
        } => {
            let (wait, patience) = timeout.with(wait, "the drain goes on, and nothing was cut");
            let backend = BackendName::from(backends);
            let request = match keep_sticky || backend.is_whole_pool() {
                true => Request::DrainWith {
                    backend,
                    wait,
                    keep_sticky,
                },
                false => Request::Drain { backend, wait },
            };
            ask(file, &request, patience)
        }
        Command::Enable {
            backends,
            wait,
            timeout,
        } => {
            let (wait, patience) = timeout.with(wait, "it stays enabled, but is not up yet");
            let backend = BackendName::from(backends);
            let request = match wait || backend.is_whole_pool() {
                true => Request::EnableWith { backend, wait },
                false => Request::Enable { backend },
            };
            ask(file, &request, patience)
        }
        Command::Tail(filter) => ask::tail(file, filter),
        Command::Explain {
            method,
            headers,
            from,
            url,
        } => {
            let asked = ExplainRequest {
                method,
                url,
                headers,
                from,
            };
            ask::explain(file, asked)
        }
        Command::Purge { url, prefix } => ask(file, &Request::Purge { url, prefix }, None),
        Command::Upgrade => ask(file, &Request::Upgrade, None),
        Command::Simulate(args) => Ok(sim::run(args)?),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "evenkeel", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
        Command::Man => print(&String::from_utf8_lossy(&manual()?)),
        Command::Schema => print(&config::schema()),
    }
}

impl Timeout {
    /// Whether the command waits, and for how long. A timeout asks for a wait too.
    fn with(self, wait: bool, consequence: &'static str) -> (bool, Option<Patience>) {
        let patience = self.limit.map(|limit| Patience { limit, consequence });
        (wait || patience.is_some(), patience)
    }
}

impl From<Backends> for BackendName {
    fn from(Backends { pool, backend }: Backends) -> BackendName {
        let backend = backend.unwrap_or_else(|| WHOLE_POOL.into());
        BackendName { pool, backend }
    }
}

fn check(file: &Path, strict: bool) -> Result<(), Error> {
    let checked = ConfigSource::File(file.into()).load()?;
    if !checked.warnings.is_empty() {
        complain(&checked.warnings.styled());
    }
    if strict && let count @ 1.. = checked.warnings.count(Severity::Warning) {
        let (file, warnings) = (file.display(), counted(count, "warning"));
        return Err(format!("{file} has {warnings}, and --strict allows none").into());
    }
    let config::Config {
        frontends, pools, ..
    } = &checked.config;
    let backends = pools.iter().map(|pool| pool.backends.len()).sum();
    print(&format!(
        "{} is valid: {}, {}, {}",
        file.display(),
        counted(frontends.len(), "frontend"),
        counted(pools.len(), "pool"),
        counted(backends, "backend"),
    ))
}

/// One page, with each command's options in place of a page of its own.
fn manual() -> io::Result<Vec<u8>> {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    let mut page = Vec::new();
    let top = clap_mangen::Man::new(cli.clone());
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    let mut roff = clap_mangen::roff::Roff::new();
    let mut verbatim = |heading: [&str; 2], text: String| {
        roff.control(heading[0], [heading[1]]).control("nf", []);
        for line in text.lines() {
            roff.text([clap_mangen::roff::roman(line)]);
        }
        roff.control("fi", []);
    };
    verbatim(["SH", "DESCRIPTION"], cli.render_help().to_string());
    for command in cli.get_subcommands_mut() {
        let help = command.render_help().to_string();
        verbatim(["SS", &format!("evenkeel {command}")], help);
    }
    roff.to_writer(&mut page)?;
    top.render_version_section(&mut page)?;
    Ok(page)
}

/// A reader that has seen enough, as `head` has, is no error.
fn print(text: &str) -> Result<(), Error> {
    // Straight to the output, each line would be a write of its own.
    let choice = anstream::AutoStream::choice(&io::stdout());
    let mut whole = anstream::AutoStream::new(Vec::new(), choice);
    writeln!(whole, "{}", text.trim_end())?;
    match io::stdout().write_all(&whole.into_inner()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn complain(text: &str) {
    writeln!(anstream::stderr(), "{text}").ok();
}
