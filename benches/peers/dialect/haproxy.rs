//! HAProxy on its best ordinary settings.

use std::fs;

use super::{HSTS, KEY_RATE_LIMIT, Plan, RATE_LIMIT, REWRITTEN, put};
use crate::Result;
use crate::certificates::HOST;
use crate::feature::{self, Algorithm, Feature, Match, PASSWORD, Section, USER};

const JSON_LOG: &str = r#"'{"time":"%tr","client":"%ci","method":"%HM","target":"%{+E}HU","backend":"%s","status":%ST,"bytes":%B,"waiting":%Tw,"service":%Tr}'"#;

pub fn config(plan: &Plan) -> Result<String> {
    let [
        mut global,
        mut defaults,
        mut bind,
        mut frontend,
        mut backend,
        mut server,
        mut sections,
    ] = [const { String::new() }; 7];
    let mut dispatch = "default_backend app".to_owned();
    for feature in &plan.features {
        match feature {
            Feature::Grpc => {
                bind += " proto h2";
                server += " proto h2";
            }
            Feature::Tls(key) => {
                bind += &format!(" ssl crt {} alpn h2,http/1.1", plan.certificates.site(*key))
            }
            Feature::BackendTls => {
                let authority = plan.certificates.authority();
                server += &format!(" ssl verify required ca-file {authority} sni str({HOST})");
            }
            // Encrypted bytes cannot be spliced, and a large buffer only delays the splicing of others.
            Feature::Bulk if feature::tls(&plan.features).is_some() => {
                put!(global, "tune.bufsize 262144")
            }
            Feature::Bulk => {
                put!(global, "tune.pipesize 1048576");
                put!(defaults, "option splice-request\noption splice-response");
            }
            Feature::Balance(algorithm) => put!(backend, "balance {}", balance(*algorithm)),
            Feature::Routes(by, count) => {
                let map: String = (0..*count).map(|n| by.pattern(n) + " app\n").collect();
                fs::write(plan.folder.join("routes.map"), map)?;
                let lookup = match by {
                    Match::Host => "req.hdr(host),lower,map_str",
                    Match::Prefix => "path,map_beg",
                    Match::Regex => "path,map_reg",
                };
                dispatch = format!("use_backend %[{lookup}(routes.map)]");
            }
            // Standard output is a file.
            Feature::TextLog => put!(frontend, "log stdout format raw local0\noption httplog"),
            Feature::JsonLog => put!(
                frontend,
                "log stdout format raw local0\nlog-format {JSON_LOG}"
            ),
            Feature::Sticky => put!(
                backend,
                "stick-table type ip size 1m expire 30m\nstick on src"
            ),
            Feature::RateLimit => {
                put!(
                    frontend,
                    "stick-table type ip size 1m expire 1m store http_req_rate(1s)"
                );
                put!(frontend, "http-request track-sc0 src");
                put!(
                    frontend,
                    "http-request deny if {{ sc_http_req_rate(0) gt {RATE_LIMIT} }}"
                );
            }
            Feature::BasicAuth => {
                put!(
                    sections,
                    "userlist all\nuser {USER} insecure-password {PASSWORD}"
                );
                put!(frontend, "http-request auth unless {{ http_auth(all) }}");
            }
            Feature::Rewrite => put!(
                frontend,
                r"http-request replace-path {REWRITTEN} /echo/\1/\2
http-request set-header x-real-ip %[src]
http-request del-header referer
http-response set-header strict-transport-security {HSTS}
http-response set-header x-frame-options DENY"
            ),
            Feature::Cluster(_) => {
                put!(
                    frontend,
                    "stick-table type string len 64 size 1m expire 1m store http_req_rate(1s)
http-request track-sc0 path
http-request deny if {{ sc_http_req_rate(0) gt {KEY_RATE_LIMIT} }}"
                );
                put!(
                    backend,
                    "stick-table type string len 64 size 1m expire 30m\nstick on path"
                );
            }
            Feature::MaxActive(limit) => {
                server += &format!(" maxconn {limit}");
                put!(backend, "option abortonclose");
            }
            Feature::QueueTimeoutMs(ms) => put!(backend, "timeout queue {ms}ms"),
            Feature::Generation(n) => put!(frontend, "http-response set-header x-generation {n}"),
            Feature::Native(Section::Proxy, lines) => put!(frontend, "{lines}"),
            Feature::Native(Section::Pool, lines) => put!(backend, "{lines}"),
            Feature::Native(Section::Backend, words) => server += &format!(" {words}"),
            Feature::Cache => {
                put!(
                    global,
                    "cache all\ntotal-max-size 256\nmax-object-size 8388608\nmax-age 3600"
                );
                put!(
                    backend,
                    "http-request cache-use all\nhttp-response cache-store all"
                );
            }
            Feature::Udp
            | Feature::Http3
            | Feature::Toml(_)
            | Feature::Compress(_)
            | Feature::Files(..)
            | Feature::NeverStale
            | Feature::FilesFirst
            | Feature::ForwardAuth(_)
            | Feature::Mirror(_)
            | Feature::Site(_)
            | Feature::Buffer => {
                return Err(format!("HAProxy has no {feature:?}").into());
            }
            Feature::Tcp | Feature::Backends(_) | Feature::Workers(_) | Feature::Connections(_) => {
            }
            Feature::WebSocket | Feature::LargeHeads | Feature::Traces(..) => {}
        }
    }
    if plan.has(Feature::Tcp) {
        put!(defaults, "mode tcp");
    } else {
        put!(defaults, "mode http\nhttp-reuse always\noption forwardfor");
    }
    for (n, addr, weight) in plan.weighted_backends() {
        put!(backend, "server s{n} {addr} weight {weight}{server}");
    }
    // The default, round robin, stops at 4,095 servers.
    if plan.backends.len() > 4095 {
        put!(defaults, "balance random");
    }
    let Plan { listen, admin, .. } = plan;
    let workers = feature::workers(&plan.features);
    // Idle backend connections are kept only up to a share of the descriptors that this implies.
    let maxconn = (feature::connections(&plan.features) + 200).max(crate::lab::descriptors() / 3);
    Ok(format!(
        "global
nbthread {workers}
maxconn {maxconn}
{global}
defaults
timeout connect 5s
timeout client 75s
timeout server 75s
timeout queue 1s
option tcp-smart-accept
option tcp-smart-connect
{defaults}
{sections}
frontend web
bind {listen}{bind}
{frontend}{dispatch}

backend app
{backend}
frontend admin
mode http
bind {admin}
http-request use-service prometheus-exporter if {{ path /metrics }}
stats uri /status
"
    ))
}

fn balance(algorithm: Algorithm) -> &'static str {
    match algorithm {
        Algorithm::RoundRobin => "roundrobin",
        Algorithm::Random => "random(1)",
        Algorithm::LeastConnections | Algorithm::LeastLatency => "leastconn",
        Algorithm::PowerOfTwo => "random(2)",
        Algorithm::IpHash => "source\nhash-type consistent",
        Algorithm::ConsistentHash => "uri\nhash-type consistent",
    }
}
