//! Other processes: servers that live as long as a guard, and commands that run to their end.

use std::fs;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

pub use nix::sys::signal::Signal;
use nix::sys::signal::{kill, killpg};
use nix::unistd::Pid;
use tempfile::NamedTempFile;
use tokio::net::TcpStream;

use super::{PATIENCE, eventually, eventually_some};

/// A running program. Dropping it kills it and its children, and shows its output if the test failed.
pub struct Program {
    name: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Program {
    pub fn start(command: &mut Command) -> Program {
        let name = command.get_program().display().to_string();
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let append = |file: &NamedTempFile| fs::File::options().append(true).open(file).unwrap();
        command.stdin(Stdio::null());
        command.stdout(append(&stdout)).stderr(append(&stderr));
        let child = match command.process_group(0).spawn() {
            Ok(child) => child,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                panic!("{name} is not installed: see .ci/run")
            }
            Err(error) => panic!("cannot start {name}: {error}"),
        };
        Program {
            name,
            child,
            stdout,
            stderr,
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    /// Both outputs, one after the other.
    pub fn log(&self) -> String {
        self.stdout() + &self.stderr()
    }

    /// Waits for a line of output that contains `text`, and gives it.
    pub async fn wait_for_log(&self, text: &str) -> String {
        let find = async || Some(self.log().lines().find(|l| l.contains(text))?.to_owned());
        eventually_some(&format!("{} logs {text:?}", self.name), find).await
    }

    /// Waits until the program accepts connections at `address`.
    pub async fn wait_for_port(&mut self, address: SocketAddr) {
        eventually(&format!("{} listens", self.name), async || {
            assert!(self.is_running(), "{} exited", self.name);
            TcpStream::connect(address).await.is_ok()
        })
        .await;
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub async fn wait_for_exit(&mut self) -> ExitStatus {
        let what = format!("{} exits", self.name);
        eventually_some(&what, async || self.child.try_wait().unwrap()).await
    }

    /// Resident memory that no file backs, in bytes.
    pub fn memory(&self) -> usize {
        // Unlike the counters behind `status`, this file is exact.
        let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.pid())).unwrap();
        let line = rollup.lines().find_map(|l| l.strip_prefix("Anonymous:"));
        let kibibytes = line.unwrap().trim_end_matches("kB").trim();
        kibibytes.parse::<usize>().unwrap() * 1024
    }

    /// Lowers its limit on descriptors behind its back, so that the kernel is the first to refuse one.
    pub fn limit_descriptors(&self, most: u64) {
        use rustix::process::{Pid, Resource, Rlimit, prlimit};
        let (current, maximum) = (Some(most), Some(most));
        let pid = Pid::from_raw(self.pid().as_raw());
        prlimit(pid, Resource::Nofile, Rlimit { current, maximum }).unwrap();
    }

    /// How many descriptors are open.
    pub fn descriptors(&self) -> usize {
        let folder = format!("/proc/{}/fd", self.pid());
        fs::read_dir(folder).unwrap().count()
    }

    /// How many of them are sockets.
    pub fn sockets(&self) -> usize {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap();
        let targets = entries.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        targets
            .filter(|target| target.to_string_lossy().starts_with("socket:"))
            .count()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // The group may be empty already.
        let _ = killpg(self.pid(), Signal::SIGKILL);
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(60)..].join("\n");
            println!("--- the last output of {}\n{tail}", self.name);
        }
    }
}

/// What a finished command did.
#[derive(Debug)]
pub struct Output {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{}", self.text());
        self.stdout
    }

    /// Both outputs, one after the other.
    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

/// Runs a command to its end, while the test's own backends keep serving.
pub async fn run(command: &mut Command) -> Output {
    run_within(PATIENCE, command).await
}

pub async fn run_within(limit: Duration, command: &mut Command) -> Output {
    let mut program = Program::start(command);
    let start = std::time::Instant::now();
    while program.is_running() {
        assert!(start.elapsed() < limit, "{command:?} never finished");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Output {
        code: program.wait_for_exit().await.code(),
        stdout: program.stdout(),
        stderr: program.stderr(),
    }
}
