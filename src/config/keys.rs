//! Every key of the file, described for people.
//!
//! The JSON Schema and the hint for a misplaced key come from this table. Tests hold the reader,
//! the defaults and `docs/configuration.md` to it.

use Kind::*;

use super::{Algorithm, BackendProtocol, Keyword, LogFormat, LogLevel, Priority, Protocol};

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Table,
    /// A list of tables.
    Tables,
    Bool,
    Integer,
    Number,
    Text,
    Duration,
    /// A duration, or `"off"`.
    Timeout,
    Size,
    Word(fn() -> Vec<&'static str>),
    /// One, or a list of them.
    List(&'static Kind),
    /// A table whose keys the user chooses.
    Map(&'static Kind),
    Either(&'static Kind, &'static Kind),
}

/// Its name, its kind, its default as TOML (or `REQUIRED`, or nothing), and what it does.
pub(super) type Entry = (&'static str, Kind, &'static str, &'static str);

pub(super) const REQUIRED: &str = "required";

fn words<T: Keyword>() -> Vec<&'static str> {
    T::WORDS.iter().map(|(word, _)| *word).collect()
}

/// By the table that they stand in. A table comes after the key that holds it.
#[rustfmt::skip]
pub(super) const SECTIONS: &[(&str, &[Entry])] = &[
    ("", &[
        ("workers", Integer, "", "Threads that serve. By default, the CPUs that the process may use."),
        ("max_memory", Size, "", "Memory for connections, requests and their buffers. By default, half of the cgroup's limit or of the machine's memory."),
        ("watch", Bool, "false", "Reload when the file changes and has settled."),
        ("admin", Table, "", "Where the proxy is observed and controlled."),
        ("admin.listen", Text, "", "The address of the read-only HTTP listener. By default there is none."),
        ("admin.socket", Text, "", "The Unix socket for commands. By default, in a private per-user folder."),
        ("dns", Table, "", "How backends' names are resolved."),
        ("dns.servers", List(&Text), "", "Name servers, as `IP` or `IP:PORT`. By default, the system's."),
        ("dns.hold", Timeout, "\"30s\"", "How long a name that no longer exists keeps its addresses. `off` is for ever."),
        ("log", Table, "", "Logs."),
        ("log.level", Word(words::<LogLevel>), "\"info\"", "`error`, `warn`, `info`, `debug` or `trace`."),
        ("log.format", Word(words::<LogFormat>), "\"text\"", "`text` or `json`."),
        ("log.access", Text, "\"off\"", "`stdout`, or a file, for a line per request. Failures are logged regardless."),
        ("shutdown", Table, "", "What follows `SIGTERM`."),
        ("shutdown.delay", Duration, "\"0s\"", "Keep accepting this long after `/readyz` turns 503."),
        ("shutdown.timeout", Timeout, "\"25s\"", "Then wait this long for work to finish, and cut what is left."),
        ("frontends", Map(&Table), REQUIRED, "Where clients connect, by name."),
        ("pools", Map(&Table), "", "Groups of backends, by name."),
    ]),
    ("frontends.NAME", &[
        ("protocol", Word(words::<Protocol>), "\"http\"", "`http` (1.0, 1.1 and 2), `tcp` or `udp`."),
        ("listen", List(&Text), REQUIRED, "`IP:PORT`, or `:PORT` for every IPv4 and IPv6 address."),
        ("pool", Text, "", "Where work goes that matches no route. Required if there are no routes."),
        ("max_connections", Integer, "", "Open connections, or UDP flows. By default, from the descriptor limit."),
        ("max_header_size", Size, "\"64KiB\"", "HTTP. The size of a whole head, request or response."),
        ("max_body", Size, "\"off\"", "HTTP. The size of a request's body."),
        ("trusted_proxies", List(&Text), "", "Networks whose `X-Forwarded-*` and PROXY headers are believed."),
        ("proxy_protocol", Bool, "false", "Connections start with a PROXY header, v1 or v2. Needs `trusted_proxies`."),
        ("tcp_keepalive", Timeout, "\"60s\"", "Silence before the kernel asks whether the client is still there."),
        ("timeouts", Table, "", "Limits on waiting for clients."),
        ("timeouts.header", Timeout, "\"10s\"", "The arrival of a request's head, with the PROXY header and TLS handshake before it."),
        ("timeouts.idle", Timeout, "\"75s\"", "HTTP. The wait between requests."),
        ("timeouts.stall", Timeout, "\"60s\"", "A peer that takes none of the bytes waiting for it, or a request body that has stopped (not gRPC)."),
        ("timeouts.stream_idle", Timeout, "\"1h\"", "Silence both ways on a TCP session, an upgraded connection, a begun response or a gRPC call."),
        ("timeouts.total", Timeout, "\"off\"", "HTTP. A whole exchange, queue and retries included."),
        ("request_headers", Table, "", "HTTP. Changes to every forwarded request."),
        ("request_headers.set", Map(&Text), "", "Fields to set, in place of any of the same name. Values take placeholders."),
        ("request_headers.remove", List(&Text), "", "Fields to remove."),
        ("response_headers", Table, "", "HTTP. Changes to every response."),
        ("response_headers.set", Map(&Text), "", "Fields to set, in place of any of the same name. Values take placeholders."),
        ("response_headers.remove", List(&Text), "", "Fields to remove."),
        ("udp", Table, "", "UDP. When a flow ends."),
        ("udp.idle", Timeout, "\"30s\"", "After this much silence."),
        ("udp.replies", Integer, "", "After this many replies to each datagram: 1 for DNS. By default, any number."),
        ("tls", Table, "", "Terminate TLS."),
        ("tls.certificates", Tables, REQUIRED, "Picked by server name, and read again when they change."),
        ("tls.certificates.cert", Text, REQUIRED, "A PEM file with the certificate and its chain."),
        ("tls.certificates.key", Text, "", "A PEM file with the key. By default, the certificate's file."),
        ("tls.client_ca", Text, "", "Require client certificates signed by an authority in this PEM file."),
        ("routes", Tables, "", "HTTP and TCP. The first that matches, in file order, takes the work."),
    ]),
    ("frontends.NAME.routes", &[
        ("name", Text, "", "For logs and metrics. By default, the route's position, from 1."),
        ("host", List(&Text), "", "`example.com`, or `*.example.com` for one label. On TCP, the TLS server name."),
        ("path", List(&Text), "", "HTTP. The whole path."),
        ("path_prefix", List(&Text), "", "HTTP. The path's first whole segments."),
        ("path_regex", List(&Text), "", "HTTP. An expression found anywhere in the path, unless anchored."),
        ("methods", List(&Text), "", "HTTP. The request's method."),
        ("headers", Map(&Either(&Text, &Bool)), "", "HTTP. For each field, its value, `true` (present) or `false` (absent)."),
        ("query", Map(&Either(&Text, &Bool)), "", "HTTP. The same for query parameters."),
        ("pool", Text, "", "Action: send it to this pool."),
        ("split", Map(&Integer), "", "Action: share it among pools, by weight."),
        ("redirect", Table, "", "HTTP. Action: redirect the client."),
        ("redirect.to", Text, REQUIRED, "The location. Takes placeholders."),
        ("redirect.status", Integer, "308", "301, 302, 303, 307 or 308."),
        ("respond", Table, "", "HTTP. Action: answer without a backend."),
        ("respond.status", Integer, "200", "From 200 to 599."),
        ("respond.body", Text, "\"\"", "Plain text, unless `response_headers` sets another type."),
        ("strip_prefix", Bool, "false", "HTTP. Remove `path_prefix` from the path."),
        ("request_headers", Table, "", "HTTP. Applied after the frontend's."),
        ("request_headers.set", Map(&Text), "", "As on a frontend."),
        ("request_headers.remove", List(&Text), "", "As on a frontend."),
        ("response_headers", Table, "", "HTTP. Applied after the frontend's."),
        ("response_headers.set", Map(&Text), "", "As on a frontend."),
        ("response_headers.remove", List(&Text), "", "As on a frontend."),
        ("priority", Word(words::<Priority>), "\"normal\"", "Under overload, `optional` work is shed first and `critical` last."),
        ("timeouts", Table, "", "In place of the pool's and the frontend's."),
        ("timeouts.response", Timeout, "", "HTTP. In place of the pool's."),
        ("timeouts.stream_idle", Timeout, "", "In place of the frontend's."),
        ("timeouts.total", Timeout, "", "HTTP. In place of the frontend's."),
        ("max_body", Size, "", "HTTP. In place of the frontend's."),
        ("rate_limit", Table, "", "Refuse requests, or TCP connections, beyond a rate."),
        ("rate_limit.rate", Text, REQUIRED, "Such as `100/s`, `600/m` or `5/10s`."),
        ("rate_limit.burst", Integer, "", "How many may come at once. By default, the rate's count."),
        ("rate_limit.key", Text, "\"client_ip\"", "Each value of this key has its own allowance."),
        ("after_write", Table, "", "HTTP. Let a client read its own writes."),
        ("after_write.pool", Text, REQUIRED, "Where writes go."),
        ("after_write.for", Duration, REQUIRED, "How long that client's reads follow them."),
    ]),
    ("pools.NAME", &[
        ("backends", List(&Either(&Text, &Table)), REQUIRED, "Addresses, or tables with the keys below."),
        ("backends.address", Text, REQUIRED, "`IP:PORT`, `HOST:PORT`, `unix:PATH`, or an SRV name such as `_http._tcp.app.internal`."),
        ("backends.name", Text, "", "For commands, metrics and the ring. By default, the address as written."),
        ("backends.weight", Integer, "1", "Its share of the work, against the others'."),
        ("backends.backup", Bool, "false", "Used only while no other backend is usable."),
        ("backends.drain", Bool, "false", "Takes no new work."),
        ("protocol", Word(words::<BackendProtocol>), "\"http1\"", "HTTP. `http1` or `http2`."),
        ("algorithm", Word(words::<Algorithm>), "\"power_of_two\"", "Or `round_robin`, `random`, `least_connections`, `least_latency`, `ip_hash`, `consistent_hash`."),
        ("choices", Integer, "2", "How many backends `power_of_two` and `least_latency` compare."),
        ("hash_key", Text, "\"client_ip\"", "The key that `consistent_hash` hashes."),
        ("hash_key_regex", Text, "", "Hash only the first group, or the whole key if it does not match."),
        ("hash_load_factor", Number, "", "A key leaves an owner with this many times its share of the load. By default it never does."),
        ("pin", Map(&Text), "", "From keys to backends' names. Overrides the ring."),
        ("slow_start", Timeout, "\"off\"", "The time over which a new or recovered backend rises to its weight."),
        ("timeouts", Table, "", "Limits on waiting for backends."),
        ("timeouts.connect", Timeout, "\"5s\"", "Making a connection."),
        ("timeouts.response", Timeout, "\"60s\"", "HTTP. From the request's last byte to the reply's head (not gRPC)."),
        ("timeouts.idle", Timeout, "", "HTTP. How long an unused connection is kept: by default `1s`, or `60s` on `http2`. `0s` never reuses one."),
        ("tcp_keepalive", Timeout, "\"60s\"", "Silence before the kernel asks whether the backend is still there."),
        ("tls", Either(&Table, &Bool), "", "Speak TLS to the backends, always verified."),
        ("tls.ca", Text, "", "A PEM file of authorities. By default, the system's."),
        ("tls.server_name", Text, "", "The name to ask for and verify. By default, each backend's host."),
        ("tls.verify", Bool, "true", "Only probes may turn it off."),
        ("proxy_protocol", Word(|| vec!["v1", "v2", "off"]), "\"off\"", "Start each connection with a PROXY header: `v1` or `v2`."),
        ("health", Table, "", "Active probes. By default there are none."),
        ("passive", Table, "", "Ejection of backends that fail real work."),
        ("sticky", Table, "", "Keep each client on one backend. Off by default."),
        ("admission", Either(&Table, &Word(|| vec!["off"])), "", "A limit on each backend's work, and a queue. By default an HTTP pool has them only during a collapse. `off` never limits."),
        ("retry", Table, "", "What is sent again."),
    ]),
    ("pools.NAME.health", &[
        ("type", Word(|| vec!["tcp", "http", "grpc", "script"]), "", "`tcp`, `http`, `grpc` or `script`. By default `http` if `path` is set, or else `tcp`."),
        ("port", Integer, "", "Probe this port, in place of the backend's own. An `http` probe then speaks HTTP/1.1, with no PROXY header."),
        ("path", Text, "", "For `http`: the request's target. By default, `/`."),
        ("method", Text, "\"GET\"", "For `http`: the request's method."),
        ("headers", Map(&Text), "", "For `http`: fields to send. `Host` defaults to the backend's address."),
        ("expect_status", List(&Either(&Integer, &Text)), "\"2xx\"", "For `http`: statuses that pass, as numbers or classes."),
        ("expect_body", Text, "", "For `http`: text that the body's first MiB must hold."),
        ("service", Text, "\"\"", "For `grpc`: the service to ask about. Empty is the server as a whole."),
        ("steps", Tables, "", "For `script`: a dialogue."),
        ("steps.send", Text, "", "Written first."),
        ("steps.expect", Text, "", "Then awaited, anywhere in the reply's first MiB."),
        ("tls", Either(&Table, &Bool), "", "By default, the pool's. `false` probes without TLS."),
        ("tls.ca", Text, "", "As on a pool."),
        ("tls.server_name", Text, "", "As on a pool."),
        ("tls.verify", Bool, "true", "`false` accepts any certificate."),
        ("interval", Duration, "\"2s\"", "The time between probes."),
        ("timeout", Timeout, "\"2s\"", "The time that one may take. May exceed the interval."),
        ("rise", Integer, "2", "Passes in a row that bring a backend up. One that was never probed needs one."),
        ("fall", Integer, "3", "Failures in a row that take it down."),
        ("close_on_down", Bool, "false", "Cut its open connections when it goes down."),
    ]),
    ("pools.NAME.passive", &[
        ("failures", Integer, "5", "Failures in a row that eject a backend. 0 turns ejection off."),
        ("outliers", Bool, "", "HTTP. Judge each backend's errors, silence and latency against its peers'. By default `true`, unless `failures` is 0."),
        ("on", List(&Integer), "[]", "HTTP. Statuses that count as failures too."),
        ("eject", Duration, "\"10s\"", "The first ejection's length. It grows with each repeat."),
        ("max_eject", Duration, "\"5m\"", "The longest ejection."),
    ]),
    ("pools.NAME.sticky", &[
        ("key", Text, "\"client_ip\"", "Remember a backend for each value of this key."),
        ("cookie", Text, "", "HTTP. In place of `key`: the name of a cookie that the proxy issues."),
        ("secret", Text, "", "Keys the cookie's hash. Required unless every backend has its own `name`."),
        ("ttl", Timeout, "\"30m\"", "How long a client is remembered after its last use."),
        ("max_entries", Integer, "1000000", "The size of `key`'s table. The least recently used entry makes room."),
    ]),
    ("pools.NAME.admission", &[
        ("max_active", Either(&Integer, &Word(|| vec!["adaptive"])), "", "Work in flight on each backend, or `adaptive`. By default, adaptive during a collapse and unlimited otherwise. Required if TCP or UDP uses the pool."),
        ("queue", Integer, "100", "How many may wait, in the whole pool. 0 refuses at once."),
        ("queue_timeout", Timeout, "\"1s\"", "How long one may wait."),
        ("fair_key", Text, "\"client_ip\"", "Each value of this key gets an equal part of the queue and of the slots that come free. Or `off`."),
    ]),
    ("pools.NAME.retry", &[
        ("retries", Integer, "2", "Further attempts after the first."),
        ("budget", Text, "\"20%\"", "Retries as a share of requests, plus 10 a second."),
        ("on", List(&Either(&Integer, &Text)), "[]", "HTTP. Beyond broken connections: `response_timeout`, `bad_response`, and statuses."),
        ("idempotency_key", Bool, "false", "HTTP. Treat a request with an `Idempotency-Key` header as idempotent."),
        ("hedge", Either(&Bool, &Timeout), "false", "HTTP. Also send a slow idempotent request to another backend: after this long, or with `true` after the pool's recent p95."),
    ]),
];

/// Every key's full dotted path, with its entry.
pub(super) fn all() -> impl Iterator<Item = (String, &'static Entry)> {
    SECTIONS.iter().flat_map(|(table, entries)| {
        let path = move |name| format!("{table}.{name}").trim_start_matches('.').to_owned();
        entries.iter().map(move |entry| (path(entry.0), entry))
    })
}

/// Where a key belongs, if it is known in just one or two tables.
pub(super) fn home(key: &str) -> Option<String> {
    let home = |table: &str, name: &str| match (table, name.strip_suffix(key)?) {
        ("", "") => Some("at the top of the file, above every `[table]`".to_owned()),
        (_, inner) if inner.is_empty() || inner.ends_with('.') => Some(format!(
            "in `{}`",
            format!("{table}.{inner}").trim_matches('.')
        )),
        _ => None,
    };
    let homes: Vec<_> = (SECTIONS.iter())
        .flat_map(|(table, entries)| entries.iter().filter_map(|entry| home(table, entry.0)))
        .collect();
    matches!(homes.len(), 1 | 2).then(|| format!("`{key}` belongs {}", homes.join(" or ")))
}
