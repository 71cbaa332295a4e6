//! Load from wrk and h2load.

use std::fs;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::{MESSAGE, PATHS, SITE, Traffic, credentials};
use crate::Result;
use crate::certificates::HOST;
use crate::dialect::Plan;
use crate::feature::{self, Feature, find};
use crate::lab::Lab;
use crate::process::{Process, is_alive};

pub enum Tool {
    Wrk(Process),
    H2load(Process),
}

impl Tool {
    pub fn wrk(lab: &Lab, traffic: Traffic, plan: &Plan) -> Result<Self> {
        let folder = lab.folder("wrk")?;
        fs::write(folder.join("requests.lua"), script(traffic, plan))?;
        let mut command = Command::new("wrk");
        command.args(["--threads=1", "--timeout=60s", "--script=requests.lua"]);
        command.arg(format!("--duration={}s", lab.round.as_secs() + 120));
        command.arg(format!(
            "--connections={}",
            feature::connections(&plan.features)
        ));
        command
            .arg(format!("--header=Host: {HOST}"))
            .args(header_flags(traffic, plan));
        command.arg(format!("http://{}{}", plan.listen, traffic.path()));
        Process::start(&command, None, &folder).map(Self::Wrk)
    }

    /// h2load reports only if it ends by itself, so it cannot be stopped sooner than `duration`.
    pub fn h2load(lab: &Lab, traffic: Traffic, plan: &Plan, duration: Duration) -> Result<Self> {
        let folder = lab.folder("h2load")?;
        let mut command = Command::new("h2load");
        command.args(["--groups=X25519", "--tls13-ciphers=TLS_AES_128_GCM_SHA256"]);
        command.arg(format!("--duration={}ms", duration.as_millis()));
        command.arg(format!(
            "--clients={}",
            feature::connections(&plan.features)
        ));
        command.arg(match traffic {
            Traffic::Http2(_) | Traffic::Mix | Traffic::GrpcUnary => "--max-concurrent-streams=10",
            _ => "--h1",
        });
        if traffic == Traffic::GrpcUnary {
            fs::write(folder.join("message"), MESSAGE)?;
            command.arg("--data=message");
        }
        let scheme = if feature::tls(&plan.features).is_some() {
            "https"
        } else {
            "http"
        };
        command
            .args(header_flags(traffic, plan))
            .arg(format!("--connect-to={}", plan.listen));
        let paths = match traffic {
            Traffic::Mix => {
                Vec::from_iter(SITE.iter().flat_map(|&(path, percent)| vec![path; percent]))
            }
            _ => vec![traffic.path()],
        };
        command.args(scattered(paths.len()).map(|n| format!("{scheme}://{HOST}{}", paths[n])));
        Process::start(&command, None, &folder).map(Self::H2load)
    }

    pub fn has_ended(&self) -> bool {
        let (Self::Wrk(process) | Self::H2load(process)) = self;
        !is_alive(process.pid)
    }

    /// Its calls of `write` so far: over HTTP/1, one for each request.
    pub fn writes(&self) -> Result<u64> {
        let (Self::Wrk(process) | Self::H2load(process)) = self;
        let io = fs::read_to_string(format!("/proc/{}/io", process.pid))?;
        let count = io.lines().find_map(|line| line.strip_prefix("syscw: "));
        Ok(count.ok_or("the kernel counts no writes")?.parse()?)
    }

    pub fn stop(self) -> Result<()> {
        let (report, clean) = match self {
            Self::Wrk(process) => {
                process.signal(Signal::SIGINT)?;
                let report = process.finish()?;
                let failed = report.contains("Socket errors") || report.contains("Non-2xx");
                let clean = report.contains("Requests/sec") && !failed;
                (report, clean)
            }
            Self::H2load(process) => {
                let report = process.finish()?;
                let signs = [" 0 failed, 0 errored, 0 timeout", " 0 3xx, 0 4xx, 0 5xx"];
                let clean = signs.iter().all(|sign| report.contains(sign));
                (report, clean)
            }
        };
        if clean {
            Ok(())
        } else {
            Err(format!("requests failed:\n{report}").into())
        }
    }
}

/// The numbers below `count`, by a prime stride, so that any stretch of them samples all evenly.
fn scattered(count: usize) -> impl Iterator<Item = usize> {
    (0..count).map(move |n| n * 7919 % count)
}

fn header_flags(traffic: Traffic, plan: &Plan) -> impl Iterator<Item = String> {
    traffic
        .headers()
        .into_iter()
        .chain(credentials(&plan.features))
        .map(|(name, value)| format!("--header={name}: {value}"))
}

fn script(traffic: Traffic, plan: &Plan) -> String {
    match traffic {
        Traffic::Upload(bytes) => {
            format!("wrk.method = 'POST'\nwrk.body = string.rep('x', {bytes})")
        }
        Traffic::Spread | Traffic::Local(None) => {
            let routes = find!(plan.features, Feature::Routes(by, count) => (by, count));
            let (by, count) = routes.unwrap_or((feature::Match::Prefix, PATHS));
            let requests = scattered(count).map(|n| by.request(n));
            let list: String = requests
                .map(|(host, path)| format!("{{'{host}', '{path}'}},\n"))
                .collect();
            format!(
                "local requests, at = {{{list}}}, 0
function init()
  for n, target in ipairs(requests) do
    wrk.headers.Host = target[1]
    requests[n] = wrk.format(nil, target[2])
  end
end
function request()
  at = at % #requests + 1
  return requests[at]
end"
            )
        }
        Traffic::Unique(prefix) => format!(
            "local count, before, after = 0
function init()
  before, after = wrk.format(nil, '{prefix}{:x}-@'):match('(.-)@(.*)')
end
function request()
  count = count + 1
  return before .. count .. after
end",
            rand::random::<u32>()
        ),
        _ => String::new(),
    }
}
