//! evenkeel gets its defaults, with metrics on.

use std::fs;

use super::{HSTS, KEY_RATE_LIMIT, Plan, RATE_LIMIT, REWRITTEN, put};
use crate::Result;
use crate::certificates::HOST;
use crate::feature::{self, Algorithm, Feature, Match, PASSWORD, Section, USER, find};

const ROUTE: &str = "[[frontends.web.routes]]";
const FORWARD_AUTH: &str = "auth.forward = { pool = 'auth', path = '/auth', copy = 'x-user' }";

pub fn config(plan: &Plan) -> Result<String> {
    let [mut log, mut frontend, mut pool, mut tables] = [const { String::new() }; 4];
    for feature in &plan.features {
        match feature {
            Feature::Tcp => put!(frontend, "protocol = 'tcp'"),
            Feature::Udp => put!(frontend, "protocol = 'udp'"),
            Feature::Http3 => put!(frontend, "http3 = true"),
            Feature::Grpc => put!(pool, "protocol = 'http2'"),
            Feature::Tls(key) => {
                let file = plan.certificates.site(*key);
                put!(
                    frontend,
                    "tls.certificates = [{{ cert = '{file}', key = '{file}' }}]"
                );
            }
            Feature::BackendTls => put!(
                pool,
                "tls = {{ ca = '{}', server_name = '{HOST}' }}",
                plan.certificates.authority()
            ),
            Feature::Balance(algorithm) => {
                put!(pool, "algorithm = '{}'", algorithm.name());
                if *algorithm == Algorithm::ConsistentHash {
                    put!(pool, "hash_key = 'path'");
                }
            }
            Feature::TextLog => put!(log, "access = 'access.log'"),
            Feature::JsonLog => put!(log, "access = 'access.log'\nformat = 'json'"),
            Feature::Compress(name) => put!(frontend, "compress.encodings = '{name}'"),
            Feature::Files(..) => put!(tables, "{ROUTE}\nfiles.root = 'public'"),
            Feature::FilesFirst => put!(tables, "{ROUTE}\nfiles.root = '.'\npool = 'app'"),
            Feature::Cache => put!(frontend, "cache = true"),
            Feature::Buffer => put!(pool, "buffer = true"),
            Feature::Sticky => put!(pool, "sticky.key = 'client_ip'"),
            Feature::RateLimit => put!(
                frontend,
                "rate_limit = {{ rate = '{RATE_LIMIT}/s', burst = {RATE_LIMIT}, key = 'client_ip' }}"
            ),
            Feature::BasicAuth => {
                let hash = bcrypt::hash(PASSWORD, 5)?;
                fs::write(plan.folder.join("users"), format!("{USER}:{hash}"))?;
                put!(frontend, "auth.basic.file = 'users'");
            }
            Feature::ForwardAuth(server) => {
                put!(frontend, "{FORWARD_AUTH}");
                put!(tables, "[pools.auth]\nbackends = '{server}'");
            }
            Feature::Rewrite => put!(
                tables,
                "{ROUTE}
path_regex = '{REWRITTEN}'
rewrite = '/echo/{{1}}/{{2}}'
request_headers = {{ set.x-real-ip = '{{client_ip}}', remove = 'referer' }}
response_headers.set = {{ strict-transport-security = '{HSTS}', x-frame-options = 'DENY' }}
pool = 'app'"
            ),
            Feature::Mirror(shadow) => {
                put!(tables, "{ROUTE}\npool = 'app'\nmirror.pool = 'shadow'");
                put!(tables, "[pools.shadow]\nbackends = '{shadow}'");
            }
            Feature::Traces(collector, percent) => put!(
                tables,
                "[tracing]\nendpoint = 'http://{collector}'\nsample = '{percent}%'"
            ),
            Feature::Cluster(redis) => {
                let secret = format!("{:032x}", rand::random::<u128>());
                put!(
                    frontend,
                    "rate_limit = {{ rate = '{KEY_RATE_LIMIT}/s', key = 'path' }}"
                );
                put!(pool, "sticky.key = 'path'");
                put!(
                    tables,
                    "[cluster]\nredis = 'redis://{redis}'\nsecret = '{secret}'"
                );
            }
            Feature::Site(server) => put!(
                tables,
                "{ROUTE}
path_prefix = '/static'
files.root = '.'
{ROUTE}
path_regex = '^/api/(.*)'
rewrite = '/private/{{1}}'
{FORWARD_AUTH}
cache = false
pool = 'app'
[pools.auth]
backends = '{server}'"
            ),
            Feature::MaxActive(limit) => put!(pool, "admission.max_active = {limit}"),
            Feature::QueueTimeoutMs(ms) => put!(pool, "admission.queue_timeout = '{ms}ms'"),
            Feature::Generation(n) => put!(frontend, "response_headers.set.x-generation = '{n}'"),
            Feature::Native(Section::Pool, keys) => put!(pool, "{keys}"),
            Feature::Native(_, keys) => put!(frontend, "{keys}"),
            Feature::Toml(text) => put!(tables, "{text}"),
            Feature::NeverStale
            | Feature::Routes(..)
            | Feature::Backends(_)
            | Feature::Workers(_) => {}
            Feature::WebSocket | Feature::Bulk | Feature::LargeHeads | Feature::Connections(_) => {}
        }
    }

    if let Some((by, count)) = find!(plan.features, Feature::Routes(by, count) => (by, count)) {
        let condition = match by {
            Match::Host => "host",
            Match::Prefix => "path_prefix",
            Match::Regex => "path_regex",
        };
        for pattern in (0..count).map(|n| by.pattern(n)) {
            put!(
                frontend,
                "{ROUTE}\n{condition} = '{}'\npool = 'app'",
                pattern.trim_end_matches('/')
            );
        }
    } else {
        put!(frontend, "pool = 'app'");
    }

    put!(pool, "backends = [");
    for (_, addr, weight) in plan.weighted_backends() {
        put!(pool, "{{ address = '{addr}', weight = {weight} }},");
    }
    let Plan { listen, admin, .. } = plan;
    let workers = feature::workers(&plan.features);
    Ok(format!(
        "workers = {workers}
[admin]
listen = '{admin}'
socket = 'control.sock'
[log]
{log}
[frontends.web]
listen = '{listen}'
{frontend}
[pools.app]
{pool}]
{tables}"
    ))
}
