//! The binary under test.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::fs;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{AUTHORITY, Client, Http1, LOCALHOST, Metrics, Output, Program, Protocol, Reply, Wire};
use super::{eventually, eventually_eq, eventually_some, run};

const CONFIG: &str = "evenkeel.toml";

/// The binary that cargo built, unless `EVENKEEL_BINARY` names another, such as a release build.
pub fn binary() -> PathBuf {
    let chosen = std::env::var_os("EVENKEEL_BINARY");
    chosen.map_or(env!("CARGO_BIN_EXE_evenkeel").into(), PathBuf::from)
}

/// A temporary folder and an environment to run the binary in.
/// It starts with `ca.pem`, and `cert.pem` and `key.pem` for `localhost`.
pub struct Folder {
    directory: TempDir,
    environment: Vec<(String, OsString)>,
    ulimit: Option<String>,
}

impl Default for Folder {
    fn default() -> Folder {
        Folder::new()
    }
}

impl Folder {
    pub fn new() -> Folder {
        let directory = TempDir::new().unwrap();
        // The default place of the control socket is under this, so tests leave nothing behind.
        let environment = vec![("XDG_RUNTIME_DIR".into(), directory.path().into())];
        let folder = Folder {
            directory,
            environment,
            ulimit: None,
        };
        folder
            .file("ca.pem", AUTHORITY.pem())
            .file("cert.pem", &LOCALHOST.cert)
            .file("key.pem", &LOCALHOST.key)
    }

    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Folder {
        self.write(name, contents);
        self
    }

    pub fn env(mut self, name: &str, value: impl Display) -> Folder {
        let value = value.to_string().into();
        self.environment.push((name.into(), value));
        self
    }

    /// Runs the binary under the shell's `ulimit` with these arguments, such as `-n 64`.
    pub fn ulimit(mut self, arguments: &str) -> Folder {
        self.ulimit = Some(arguments.into());
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Creates or replaces a file in one step.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let (draft, path) = (self.path(".draft"), self.path(name));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, contents).unwrap();
        fs::rename(draft, path).unwrap();
    }

    /// A file's text, which is empty if there is no such file yet.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Writes `evenkeel.toml`, adding two workers and an admin listener unless it has its own.
    pub fn write_config(&self, config: impl Display) {
        let mut text = config.to_string();
        let has = |text: &str, starts: &[&str]| {
            let mut lines = text.lines().map(str::trim_start);
            lines.any(|line| starts.iter().any(|start| line.starts_with(start)))
        };
        if !has(&text, &["workers"]) {
            // Where the first line is blank, errors keep their line numbers.
            let end = if text.starts_with('\n') { "" } else { "\n" };
            text = format!("workers = 2{end}{text}");
        }
        if !has(&text, &["[admin]", "admin.", "admin ="]) {
            text.push_str("\n[admin]\nlisten = '127.0.0.1:0'\n");
        }
        self.write(CONFIG, text);
    }

    /// The binary with these arguments, run in this folder, where `-c` defaults to its file.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(binary());
        if let Some(limit) = &self.ulimit {
            command = self.program("sh");
            let script = format!("ulimit {limit} && exec \"$0\" \"$@\"");
            command.arg("-c").arg(script).arg(binary());
        }
        command.args(arguments);
        command
    }

    /// Any program, run in this folder and with its environment.
    pub fn program(&self, name: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(name);
        command.current_dir(&self.directory);
        command.envs(self.environment.iter().cloned());
        command
    }

    /// Runs a command to its end: `cli(&["drain", "app", "a"])`.
    pub async fn cli(&self, arguments: &[&str]) -> Output {
        run(&mut self.command(arguments)).await
    }

    pub async fn start(self, config: impl Display) -> Proxy {
        self.write_config(config);
        self.start_with(&["run"]).await
    }

    /// Serves an unchanged copy of a file of the repository, such as `config/jobs/s3.toml`.
    pub async fn start_file(self, path: &str) -> Proxy {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
        let folder = self.file(CONFIG, fs::read(path).unwrap());
        folder.start_with(&["run"]).await
    }

    /// Starts the binary with any arguments, and waits until it listens.
    pub async fn start_with(self, arguments: &[&str]) -> Proxy {
        let listeners = count_listeners(&self.read(CONFIG)).max(1);
        let mut program = Program::start(&mut self.command(arguments));
        eventually("the proxy listens", async || {
            assert!(program.is_running(), "the proxy exited");
            announced(&program.stdout()).count() >= listeners
        })
        .await;
        Proxy {
            program,
            folder: self,
        }
    }
}

fn count_listeners(config: &str) -> usize {
    let config: toml::Table = config.parse().unwrap_or_default();
    let frontends = config.get("frontends").and_then(toml::Value::as_table);
    let tables = frontends.into_iter().flat_map(toml::Table::values);
    tables
        .chain(config.get("admin"))
        .filter_map(|table| table.get("listen"))
        .map(|listen| listen.as_array().map_or(1, Vec::len))
        .sum()
}

/// The address and the owner in each line like `listening on 127.0.0.1:80 (frontend web, http)`.
fn announced(stdout: &str) -> impl Iterator<Item = (SocketAddr, &str)> {
    stdout.lines().filter_map(|line| {
        let (address, owner) = line.strip_prefix("listening on ")?.split_once(" (")?;
        let owner = owner.strip_suffix(')')?.split(',').next()?;
        Some((address.parse().unwrap(), owner))
    })
}

/// A running evenkeel. It is a [`Program`] too: `signal`, `log`, `wait_for_exit`, `memory`.
/// A panic in its log fails the test.
pub struct Proxy {
    program: Program,
    pub folder: Folder,
}

impl Proxy {
    /// Serves a [`Config`](super::Config) or TOML text. For files or variables, see [`Folder`].
    pub async fn start(config: impl Display) -> Proxy {
        Folder::new().start(config).await
    }

    fn addresses_of(&self, wanted: &str) -> Vec<SocketAddr> {
        let stdout = self.stdout();
        let owned = announced(&stdout).filter(|(_, owner)| *owner == wanted);
        owned.map(|(address, _)| address).collect()
    }

    /// Every address that has been announced for a frontend.
    pub fn addresses(&self, frontend: &str) -> Vec<SocketAddr> {
        self.addresses_of(&format!("frontend {frontend}"))
    }

    pub fn address(&self, frontend: &str) -> SocketAddr {
        let first = self.addresses(frontend).first().copied();
        first.unwrap_or_else(|| panic!("no frontend {frontend} listens"))
    }

    /// The address of a frontend that a reload adds.
    pub async fn wait_for_address(&self, frontend: &str) -> SocketAddr {
        let first = async || self.addresses(frontend).first().copied();
        eventually_some(&format!("{frontend} listens"), first).await
    }

    /// The address of the frontend `web`.
    pub fn web(&self) -> SocketAddr {
        self.address("web")
    }

    pub fn admin(&self) -> SocketAddr {
        self.addresses_of("admin")[0]
    }

    /// A new client of the frontend `web`.
    pub async fn client(&self, protocol: Protocol) -> Client {
        Client::connect(protocol, self.web()).await
    }

    /// A new plain connection to the frontend `web`.
    pub async fn wire(&self) -> Wire {
        Wire::connect(self.web()).await
    }

    /// A new connection to the frontend `web`, with the TLS that `protocol` calls for.
    pub async fn wire_over(&self, protocol: Protocol) -> Wire {
        Wire::connect_over(protocol, self.web()).await
    }

    /// One plain HTTP/1.1 request to the frontend `web`, on a connection of its own.
    pub async fn get(&self, target: &str) -> Reply {
        self.client(Http1).await.get(target).await
    }

    pub async fn admin_get(&self, target: &str) -> Reply {
        Client::connect(Http1, self.admin()).await.get(target).await
    }

    pub async fn cli(&self, arguments: &[&str]) -> Output {
        self.folder.cli(arguments).await
    }

    /// Rewrites the file and applies it with `evenkeel reload`, which must succeed.
    pub async fn reload(&self, config: impl Display) -> String {
        self.folder.write_config(config);
        self.cli(&["reload"]).await.success()
    }

    pub async fn metrics(&self) -> Metrics {
        Metrics(self.admin_get("/metrics").await.text().to_owned())
    }

    /// As [`Metrics::count`], on a fresh scrape.
    pub async fn count(&self, selector: &str) -> u64 {
        self.metrics().await.count(selector)
    }

    /// Waits until the series that match `selector` exist and add up to `value`.
    pub async fn wait_for_metric(&self, selector: &str, value: u64) {
        let current = async || self.metrics().await.get(selector);
        eventually_eq(selector, Some(value as f64), current).await;
    }

    /// Waits until `reason` has been counted `times` times.
    pub async fn wait_for_failures(&self, reason: &str, times: u64) {
        let selector = format!("failures_total{{reason=\"{reason}\"}}");
        self.wait_for_metric(&selector, times).await;
    }

    /// Waits until no connection, request or waiter is left.
    pub async fn wait_until_idle(&self) {
        for gauge in ["connections_active", "backend_active", "queue_length"] {
            self.wait_for_metric(gauge, 0).await;
        }
    }
}

impl Deref for Proxy {
    type Target = Program;

    fn deref(&self) -> &Program {
        &self.program
    }
}

impl DerefMut for Proxy {
    fn deref_mut(&mut self) -> &mut Program {
        &mut self.program
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let config = self.folder.read(CONFIG);
            println!("--- {CONFIG}\n{config:.3000}");
        } else {
            assert!(!self.stderr().contains("panicked"), "the proxy panicked");
        }
    }
}
