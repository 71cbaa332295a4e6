//! nginx on its best ordinary settings.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use super::{HSTS, KEY_RATE_LIMIT, Plan, RATE_LIMIT, REWRITTEN, put};
use crate::Result;
use crate::certificates::HOST;
use crate::feature::{self, Algorithm, Feature, Match, PASSWORD, Section, USER, find};
use crate::lab::descriptors;
use crate::process::output;
use crate::proxy::Kind;

const JSON_LOG: &str = r#"'{"time":"$time_iso8601","client":"$remote_addr","method":"$request_method","target":"$request_uri","backend":"$upstream_addr","status":$status,"bytes":$bytes_sent,"waiting":"$upstream_connect_time","service":"$upstream_response_time"}'"#;

/// The top of any `http` block here: no system folder, and no end to keep-alive.
pub const HTTP_BASICS: &str = "client_body_temp_path temp;
proxy_temp_path temp;
fastcgi_temp_path temp;
uwsgi_temp_path temp;
scgi_temp_path temp;
keepalive_requests 1000000000;
keepalive_timeout 600s;
client_max_body_size 0;
ssl_protocols TLSv1.3;";

const FORWARDED: &str = "proxy_set_header Host $http_host;
proxy_set_header X-Forwarded-For $remote_addr;";

/// What a location needs to ask the server at `/auth`.
const ASK: &str = "auth_request /auth;
auth_request_set $user $upstream_http_x_user;
proxy_set_header X-User $user;";

pub fn preamble(workers: usize) -> String {
    // Under root, workers would otherwise be a user who cannot enter the scratch folder.
    let user = if nix::unistd::geteuid().is_root() {
        "user root;"
    } else {
        ""
    };
    format!(
        "{user}
daemon off;
pid nginx.pid;
pcre_jit on;
worker_processes {workers};
events {{ worker_connections {}; }}",
        descriptors()
    )
}

pub fn config(plan: &Plan) -> Result<String> {
    let [
        mut block,
        mut listen,
        mut upstream,
        mut server,
        mut locations,
    ] = [const { String::new() }; 5];
    let stream = plan.has(Feature::Tcp) || plan.has(Feature::Udp);
    let (mut pass, mut connection, mut log) = ("proxy_pass http://app;", "''", "off");
    for feature in &plan.features {
        match feature {
            Feature::Udp => listen += " udp",
            Feature::Grpc => {
                listen += " http2";
                pass = "grpc_pass grpc://app;";
            }
            Feature::WebSocket => {
                connection = "upgrade";
                put!(block, "proxy_set_header Upgrade $http_upgrade;");
            }
            Feature::Tls(key) => {
                listen += " ssl http2";
                let file = plan.certificates.site(*key);
                put!(
                    block,
                    "ssl_certificate {file};\nssl_certificate_key {file};"
                );
            }
            Feature::BackendTls => {
                pass = "proxy_pass https://app;";
                put!(
                    block,
                    "proxy_ssl_protocols TLSv1.3;\nproxy_ssl_verify on;\nproxy_ssl_name {HOST};"
                );
                put!(
                    block,
                    "proxy_ssl_trusted_certificate {};",
                    plan.certificates.authority()
                );
            }
            Feature::Bulk if stream => put!(block, "proxy_buffer_size 1m;"),
            Feature::Bulk => {
                // The cheapest of 64k, 256k and 1m in each case.
                let size = if feature::tls(&plan.features).is_some() {
                    "256k"
                } else {
                    "1m"
                };
                put!(block, "proxy_buffering off;\nproxy_request_buffering off;");
                put!(block, "proxy_buffer_size {size};\nproxy_buffers 4 {size};");
                put!(
                    block,
                    "client_body_buffer_size {size};\nssl_buffer_size {size};"
                );
                put!(block, "http2_chunk_size 16k;");
            }
            Feature::LargeHeads => put!(
                block,
                "client_header_buffer_size 16k;\nlarge_client_header_buffers 4 16k;"
            ),
            Feature::Balance(algorithm) => put!(upstream, "{}", balance(*algorithm)),
            // It has no sticky table, and this is the nearest thing.
            Feature::Sticky => put!(upstream, "ip_hash;"),
            Feature::Compress("br") => put!(
                block,
                "brotli on;\nbrotli_types *;\nbrotli_comp_level 2;\ngzip_vary on;"
            ),
            Feature::Compress(_) => put!(block, "gzip on;\ngzip_types *;\ngzip_vary on;"),
            Feature::Files(..) => {
                pass = "root public;";
                put!(
                    block,
                    "sendfile on;\ntcp_nopush on;\noutput_buffers 1 256k;"
                );
                if !plan.has(Feature::NeverStale) {
                    put!(block, "open_file_cache max=20000;");
                }
            }
            Feature::FilesFirst => {
                pass = "root .; try_files $uri @app;";
                put!(locations, "location @app {{ proxy_pass http://app; }}");
                put!(
                    block,
                    "open_file_cache max=20000;\nopen_file_cache_errors on;"
                );
            }
            Feature::Cache => {
                put!(
                    block,
                    "proxy_cache_path cache keys_zone=all:64m max_size=256m use_temp_path=off;\nproxy_cache all;"
                );
                put!(
                    block,
                    "sendfile on;\ntcp_nopush on;\nopen_file_cache max=20000;"
                );
            }
            // It buffers by default. This gives a request as much memory as evenkeel does.
            Feature::Buffer => put!(block, "client_body_buffer_size 1m;\nsendfile on;"),
            Feature::TextLog => log = "access.log combined buffer=64k flush=1s",
            Feature::JsonLog => {
                put!(block, "log_format json escape=json {JSON_LOG};");
                log = "access.log json buffer=64k flush=1s";
            }
            Feature::RateLimit => {
                put!(
                    block,
                    "limit_req_zone $binary_remote_addr zone=clients:10m rate={RATE_LIMIT}r/s;"
                );
                put!(block, "limit_req zone=clients burst={RATE_LIMIT} nodelay;");
            }
            Feature::BasicAuth => {
                fs::write(
                    plan.folder.join("users"),
                    format!("{USER}:{{PLAIN}}{PASSWORD}"),
                )?;
                put!(block, "auth_basic bench;\nauth_basic_user_file users;");
            }
            Feature::ForwardAuth(server) => {
                put!(block, "{ASK}\n{}", other_upstream("auth", server));
                locations += &auth_location();
            }
            Feature::Rewrite => {
                put!(
                    locations,
                    "location /service {{ rewrite {REWRITTEN} /echo/$1/$2 break; {pass} }}"
                );
                put!(
                    block,
                    "proxy_set_header X-Real-IP $remote_addr;
proxy_set_header Referer '';
add_header Strict-Transport-Security {HSTS};
add_header X-Frame-Options DENY;"
                );
            }
            Feature::Mirror(shadow) => {
                put!(
                    block,
                    "mirror /mirror;\n{}",
                    other_upstream("shadow", shadow)
                );
                put!(
                    locations,
                    "location = /mirror {{ internal; proxy_pass http://shadow$request_uri; }}"
                );
            }
            Feature::Cluster(_) => {
                put!(
                    block,
                    "limit_req_zone $uri zone=keys:10m rate={KEY_RATE_LIMIT}r/s;"
                );
                put!(block, "limit_req zone=keys burst={KEY_RATE_LIMIT} nodelay;");
                put!(upstream, "hash $uri;");
            }
            Feature::Site(server) => {
                put!(
                    block,
                    "gzip_min_length 1024;\n{}",
                    other_upstream("auth", server)
                );
                put!(
                    locations,
                    "location /static/ {{ root .; gzip off; gzip_static on; output_buffers 1 256k; }}
location /api/ {{
rewrite ^/api/(.*) /private/$1 break;
proxy_set_header Connection '';
{FORWARDED}
{ASK}
proxy_cache off;
{pass}
}}
{}",
                    auth_location()
                );
            }
            Feature::MaxActive(limit) => server += &format!(" max_conns={limit}"),
            Feature::Generation(n) => put!(block, "add_header x-generation {n};"),
            Feature::Workers(_) => listen += " reuseport",
            Feature::Native(Section::Proxy, lines) => put!(block, "{lines}"),
            Feature::Native(Section::Pool, lines) => put!(upstream, "{lines}"),
            Feature::Native(Section::Backend, words) => server += &format!(" {words}"),
            Feature::QueueTimeoutMs(_) | Feature::Http3 | Feature::Toml(_) => {
                return Err(format!("nginx has no {feature:?}").into());
            }
            Feature::Traces(..)
            | Feature::NeverStale
            | Feature::Tcp
            | Feature::Routes(..)
            | Feature::Backends(_)
            | Feature::Connections(_) => {}
        }
    }
    for (_, addr, weight) in plan.weighted_backends() {
        put!(upstream, "server {addr} weight={weight}{server};");
    }
    let backlog = if plan.has(Feature::Udp) {
        ""
    } else {
        " backlog=4096"
    };
    let listen = format!("listen {}{listen}{backlog};", plan.listen);
    let preamble = preamble(feature::workers(&plan.features));
    if stream {
        return Ok(format!(
            "{}
{preamble}
stream {{
{block}
upstream app {{\n{upstream}}}
server {{ {listen} proxy_pass app; }}
}}",
            load_module("stream")?
        ));
    }

    let servers = servers(plan, &listen, pass, &locations);
    let keepalive = feature::connections(&plan.features).max(1024) + 2 * plan.backends.len();
    if !plan.has(Feature::Bulk) {
        put!(block, "proxy_buffer_size 32k;\nproxy_buffers 8 32k;");
    }
    let module = match plan.has(Feature::Compress("br")) {
        true => load_module("http_brotli_filter")?,
        false => String::new(),
    };
    Ok(format!(
        "{module}
{preamble}
http {{
{HTTP_BASICS}
server_names_hash_max_size 65536;
server_names_hash_bucket_size 128;
proxy_http_version 1.1;
proxy_set_header Connection {connection};
{FORWARDED}
{block}
access_log {log};
upstream app {{
{upstream}keepalive {keepalive};
keepalive_requests 1000000000;
}}
{servers}}}"
    ))
}

fn other_upstream(name: &str, server: &SocketAddr) -> String {
    format!("upstream {name} {{ server {server}; keepalive 1024; keepalive_requests 1000000000; }}")
}

fn auth_location() -> String {
    format!(
        "location = /auth {{
internal;
proxy_set_header Connection '';
{FORWARDED}
proxy_set_header X-Forwarded-Method $request_method;
proxy_set_header X-Forwarded-Uri $request_uri;
proxy_cache off;
proxy_pass http://auth;
}}\n"
    )
}

fn servers(plan: &Plan, listen: &str, pass: &str, locations: &str) -> String {
    let Some((by, count)) = find!(plan.features, Feature::Routes(by, count) => (by, count)) else {
        return format!("server {{ {listen} location / {{ {pass} }}\n{locations}}}\n");
    };
    let route = |n| match (by, by.pattern(n)) {
        (Match::Host, host) => format!(
            "server {{ listen {}; server_name {host}; location / {{ {pass} }} }}\n",
            plan.listen
        ),
        (Match::Prefix, prefix) => format!("location {prefix} {{ {pass} }}\n"),
        (Match::Regex, regex) => format!("location ~ {regex} {{ {pass} }}\n"),
    };
    let routes: String = (0..count).map(route).collect();
    match by {
        Match::Host => format!("server {{ {listen} return 404; }}\n{routes}"),
        Match::Prefix | Match::Regex => {
            format!("server {{ {listen}\nlocation / {{ return 404; }}\n{routes}}}\n")
        }
    }
}

/// Nothing if the module is built in.
fn load_module(name: &str) -> Result<String> {
    let build = output(Kind::Nginx.program().arg("-V"))?;
    let folder = build
        .split_whitespace()
        .find_map(|flag| flag.strip_prefix("--modules-path="));
    let module = folder
        .map(|folder| Path::new(folder).join(format!("ngx_{name}_module.so")))
        .filter(|module| module.exists());
    Ok(module.map_or(String::new(), |module| {
        format!("load_module {};", module.display())
    }))
}

fn balance(algorithm: Algorithm) -> &'static str {
    match algorithm {
        Algorithm::RoundRobin => "",
        Algorithm::Random => "random;",
        Algorithm::LeastConnections | Algorithm::LeastLatency => "least_conn;",
        Algorithm::PowerOfTwo => "random two;",
        Algorithm::IpHash => "ip_hash;",
        Algorithm::ConsistentHash => "hash $uri consistent;",
    }
}
