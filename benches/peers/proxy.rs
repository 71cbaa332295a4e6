//! A running proxy of any kind.

use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use crate::Result;
use crate::dialect::{self, Plan};
use crate::feature::{self, Feature};
use crate::lab::{Lab, free_addr};
use crate::process::{Process, output};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Evenkeel,
    Haproxy,
    Nginx,
    /// conda-forge's, which has `least_time` and a newer OpenSSL.
    NewNginx,
    /// The floor, which is this program.
    Relay,
    /// Only in the incidents.
    Traefik,
    /// Only for HTTP/3, which the others are built without.
    Caddy,
}

impl Kind {
    /// Those that every case compares.
    pub const ALL: [Self; 3] = [Self::Evenkeel, Self::Haproxy, Self::Nginx];

    pub fn command(self) -> &'static str {
        match self {
            Self::Evenkeel => "evenkeel",
            Self::Haproxy => "haproxy",
            Self::Nginx | Self::NewNginx => "nginx",
            Self::Relay => "relay",
            Self::Traefik => "traefik",
            Self::Caddy => "caddy",
        }
    }

    /// Where the user has said that it is: in the variable of its name, or under `CONDA_PEERS`.
    pub fn given_path(self) -> Option<PathBuf> {
        let named = env::var_os(self.command().to_uppercase()).map(PathBuf::from);
        let conda = env::var_os("CONDA_PEERS");
        let conda = conda.map(|prefix| Path::new(&prefix).join("bin").join(self.command()));
        match self {
            Self::NewNginx => conda,
            Self::Traefik | Self::Caddy => named.or(conda),
            _ => named,
        }
    }

    /// The given one, or else the one that cargo built or Debian installed.
    pub fn program(self) -> Command {
        let installed = Path::new("/usr/sbin").join(self.command());
        Command::new(match self.given_path() {
            // Children run in another folder.
            Some(path) => fs::canonicalize(&path).unwrap_or(path),
            None if self == Self::Evenkeel => env!("CARGO_BIN_EXE_evenkeel").into(),
            None if self == Self::Relay => format!("/proc/{}/exe", std::process::id()).into(),
            None if installed.exists() => installed,
            None => self.command().into(),
        })
    }

    pub fn version(self) -> Result<String> {
        let text = output(self.program().arg(match self {
            Self::Evenkeel => "--version",
            Self::Traefik | Self::Caddy => "version",
            _ => "-v",
        }))?;
        Ok(text.lines().next().unwrap_or_default().to_owned())
    }

    fn config_file(self, folder: &Path) -> PathBuf {
        folder.join(match self {
            Self::Evenkeel => "evenkeel.toml",
            Self::Traefik => "proxy.toml",
            Self::Caddy => "Caddyfile",
            _ => "proxy.conf",
        })
    }

    /// The command that serves with the configuration in `folder`, or only checks it.
    pub fn invocation(self, folder: &Path, check: bool) -> Command {
        let mut command = self.program();
        match self {
            Self::Evenkeel => command.args([if check { "check" } else { "run" }, "-c"]),
            Self::Haproxy => command.args([if check { "-c" } else { "-W" }, "-f"]),
            Self::Relay => command.arg("--relay"),
            Self::Nginx | Self::NewNginx => command
                .args(check.then_some("-t"))
                .arg("-p")
                .arg(folder)
                .args(["-e", "stderr", "-c"]),
            Self::Traefik => command.arg("--configFile"),
            Self::Caddy => command.args([if check { "validate" } else { "run" }, "--config"]),
        };
        command.arg(self.config_file(folder)).current_dir(folder);
        command
    }

    pub fn write_config(self, folder: &Path, text: &str) -> Result<()> {
        Ok(fs::write(self.config_file(folder), text)?)
    }

    fn configure(self, plan: &Plan) -> Result<()> {
        let text = match self {
            Self::Evenkeel => dialect::evenkeel::config(plan)?,
            Self::Haproxy => dialect::haproxy::config(plan)?,
            Self::Nginx | Self::NewNginx => dialect::nginx::config(plan)?,
            Self::Relay => serde_json::to_string(&[&[plan.listen], &plan.backends[..]].concat())?,
            Self::Traefik => dialect::traefik::config(plan)?,
            Self::Caddy => dialect::caddy::config(plan)?,
        };
        self.write_config(&plan.folder, &text)
    }
}

pub struct Proxy<'a> {
    pub kind: Kind,
    pub plan: Plan<'a>,
    pub process: Process,
    pub started: Instant,
}

impl<'a> Proxy<'a> {
    pub fn start(
        lab: &'a Lab,
        kind: Kind,
        features: &[Feature],
        backends: &[SocketAddr],
    ) -> Result<Self> {
        let plan = Plan {
            features: features.to_vec(),
            backends: backends.to_vec(),
            listen: free_addr(),
            admin: free_addr(),
            folder: lab.folder(kind.command())?,
            certificates: &lab.certificates,
        };
        kind.configure(&plan)?;
        if let Some((count, size)) =
            feature::find!(features, Feature::Files(count, size) => (count, size))
        {
            for (_, path) in (0..count).map(|n| feature::Match::Prefix.request(n)) {
                let file = plan.folder.join(format!("public{path}"));
                fs::create_dir_all(file.with_file_name(""))?;
                fs::write(file, vec![b'x'; size])?;
            }
        }
        let cpus = match feature::workers(features) {
            1 => lab.proxy_cpu.to_string(),
            _ => format!("{},{}", lab.proxy_cpu, lab.second_proxy_cpu),
        };
        let started = Instant::now();
        let mut process = Process::start(
            &kind.invocation(&plan.folder, false),
            Some(&cpus),
            &plan.folder,
        )?;
        process.wait_until_ready(|| {
            if plan.has(Feature::Udp) {
                echoes(plan.listen).is_ok()
            } else {
                TcpStream::connect(plan.listen).is_ok()
            }
        })?;
        Ok(Self {
            kind,
            plan,
            process,
            started,
        })
    }

    /// One of each kind that is being measured and can do the job.
    pub fn start_all(
        lab: &'a Lab,
        features: &[Feature],
        backends: &[SocketAddr],
    ) -> Result<Vec<Self>> {
        use Feature::{Buffer, Compress, Files, FilesFirst, Udp};
        let only_nginx = |it: &_| matches!(it, Udp | Compress(_) | Files(..) | FilesFirst | Buffer);
        let able = |kind: &&Kind| !(**kind == Kind::Haproxy && features.iter().any(only_nginx));
        lab.kinds
            .iter()
            .filter(able)
            .map(|&kind| Self::start(lab, kind, features, backends))
            .collect()
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.plan.listen)
    }

    /// Rewrites the configuration with another `Feature::Generation`, without applying it.
    pub fn write_generation(&mut self, generation: usize) -> Result<()> {
        self.plan
            .features
            .retain(|feature| !matches!(feature, Feature::Generation(_)));
        self.plan.features.push(Feature::Generation(generation));
        self.kind.configure(&self.plan)
    }

    /// Runs one of evenkeel's commands against this instance.
    pub fn control(&self, arguments: &[&str]) -> Result<String> {
        output(
            self.kind
                .program()
                .args(arguments)
                .arg("-c")
                .arg(self.kind.config_file(&self.plan.folder)),
        )
    }
}

impl Drop for Proxy<'_> {
    /// Access logs are large, and the folder may be kept.
    fn drop(&mut self) {
        let _ = fs::remove_file(self.plan.folder.join("access.log"));
    }
}

fn echoes(addr: SocketAddr) -> Result<usize> {
    let socket = UdpSocket::bind((addr.ip(), 0))?;
    socket.set_read_timeout(Some(Duration::from_millis(100)))?;
    socket.send_to(b"?", addr)?;
    Ok(socket.recv(&mut [0])?)
}
