//! The algorithms over HTTP and TCP, and the kinds of backend address.

use std::collections::BTreeSet;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::net::UnixListener;

use crate::support::*;

pub const NAMES: [&str; 3] = ["a", "b", "c"];

/// What is balanced: requests or connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layer {
    Http,
    Tcp,
}

pub const LAYERS: [Layer; 2] = [Layer::Http, Layer::Tcp];

/// A proxy before the backends `a`, `b` and `c`, which tell their names.
pub struct Trio {
    layer: Layer,
    pub backends: [demo_backends::Backend; 3],
    pub config: Config,
    pub proxy: Proxy,
}

impl Trio {
    pub async fn start(
        layer: Layer,
        weights: [u32; 3],
        tune: impl FnOnce(Config) -> Config,
    ) -> Trio {
        println!("--- {layer:?}");
        let backends = NAMES.map(|name| demo_backends::Backend::start(name).unwrap());
        let mut config = Config::default();
        for (backend, weight) in backends.iter().zip(weights) {
            let address = if layer == Layer::Tcp {
                backend.tcp_addr()
            } else {
                backend.addr()
            };
            config = config.backend(address, &format!("weight = {weight}"));
        }
        if layer == Layer::Tcp {
            config = config.frontend("protocol = 'tcp'");
        }
        let config = tune(config);
        let proxy = Proxy::start(&config).await;
        Trio {
            layer,
            backends,
            config,
            proxy,
        }
    }

    /// Begins work that lasts as long as its connection, as the client `127.0.1.N`.
    pub async fn hold(&self, client: u8) -> (char, Wire) {
        let mut wire = Wire::connect_from([127, 0, 1, client], self.proxy.web()).await;
        let name = if self.layer == Layer::Tcp {
            wire.read_until("\n").await
        } else {
            wire.send(raw_get("/events?count=2&every=10m")).await;
            let head = wire.head().await;
            head.header("x-backend").expect(&head.head).into()
        };
        (name.chars().next().unwrap(), wire)
    }

    /// The backend of each client in turn, as a string such as `abca`.
    pub async fn visit(&self, clients: impl IntoIterator<Item = u8>) -> String {
        let mut names = String::new();
        for client in clients {
            names.push(self.hold(client).await.0);
        }
        names
    }
}

fn shares(names: &str) -> [usize; 3] {
    NAMES.map(|name| names.matches(name).count())
}

fn algorithm(name: &str) -> impl FnOnce(Config) -> Config {
    move |config| config.pool(format!("algorithm = '{name}'"))
}

#[tokio::test]
async fn round_robin_is_smooth_and_weighted() {
    for layer in LAYERS {
        let trio = Trio::start(layer, [5, 1, 1], Config::in_turn).await;
        assert_eq!(trio.visit([1; 14]).await, "aabacaaaabacaa");
    }
}

#[tokio::test]
async fn each_request_of_a_connection_is_balanced_by_itself() {
    for pair in pairs() {
        let backends = NAMES.map(|name| Backend::named(pair.backend, name));
        let config = Config::http(backends.iter().map(|backend| backend.address()));
        let proxy = Proxy::start(config.over(pair).in_turn().reusing()).await;
        let mut client = proxy.client(pair.client).await;
        for name in NAMES.repeat(3) {
            assert_eq!(client.get("/").await.text(), name);
        }
        assert_eq!(backends.map(|backend| backend.connections()), [1; 3]);
    }
}

#[tokio::test]
async fn random_follows_the_weights() {
    for layer in LAYERS {
        let trio = Trio::start(layer, [6, 1, 1], algorithm("random")).await;
        // 150 are expected, with a standard deviation of 6.
        let [a, b, c] = shares(&trio.visit([1; 200]).await);
        assert!((115..=185).contains(&a) && b > 0 && c > 0, "{a} {b} {c}");
    }
}

#[tokio::test]
async fn load_aware_algorithms_level_open_work_by_weight_across_workers() {
    for pool in [
        "algorithm = 'least_connections'",
        "algorithm = 'power_of_two'\nchoices = 3",
    ] {
        for layer in LAYERS {
            let trio = Trio::start(layer, [1, 2, 3], |config| config.pool(pool)).await;
            let mut held = Vec::new();
            for _ in 0..18 {
                held.push(trio.hold(1).await);
            }
            assert_eq!(
                shares(&held.iter().map(|h| h.0).collect::<String>()),
                [3, 6, 9]
            );

            held.retain(|(name, _)| *name != 'b');
            trio.proxy.wait_for_metric("backend_active", 12).await;
            for _ in 0..5 {
                held.push(trio.hold(1).await);
                assert_eq!(held.last().unwrap().0, 'b');
            }
        }
    }
}

#[tokio::test]
async fn power_of_two_never_picks_the_busiest() {
    for layer in LAYERS {
        let trio = Trio::start(layer, [1; 3], algorithm("power_of_two")).await;
        let (mut names, mut held) = (String::new(), Vec::new());
        for _ in 0..60 {
            let (name, wire) = trio.hold(1).await;
            let load = shares(&names);
            let its_load = names.matches(name).count();
            assert!(
                load.iter().filter(|other| **other >= its_load).count() >= 2,
                "{name} at {load:?}"
            );
            names.push(name);
            held.push(wire);
        }
    }
}

#[tokio::test]
async fn least_latency_avoids_a_slow_backend() {
    let trio = Trio::start(Layer::Http, [1; 3], algorithm("least_latency")).await;
    trio.backends[0].change(|behavior| behavior.delay = Duration::from_millis(400));
    let mut client = trio.proxy.client(Http1).await;
    for _ in 0..60 {
        assert_eq!(client.get("/").await.status, 200);
    }
    let slow = trio.backends[0].seen().requests;
    assert!(slow <= 5, "{slow} of 60");
}

#[tokio::test]
async fn hashed_clients_move_only_while_their_backend_is_gone() {
    for name in ["ip_hash", "consistent_hash"] {
        for layer in LAYERS {
            let tune = |config| algorithm(name)(config).pool("passive.failures = 0");
            let mut trio = Trio::start(layer, [1; 3], tune).await;
            let before = trio.visit(1..=24).await;
            assert!(shares(&before).iter().all(|share| *share > 0), "{before}");

            trio.backends[0].kill();
            for (was, is) in before.chars().zip(trio.visit(1..=24).await.chars()) {
                assert!(is != 'a' && (was == 'a' || is == was), "{was} to {is}");
            }
            trio.backends[0].revive().unwrap();
            assert_eq!(trio.visit(1..=24).await, before);
        }
    }
}

#[tokio::test]
async fn every_kind_of_key_gives_the_same_owner_for_the_same_value() {
    let mut owners = BTreeSet::new();
    for key in [
        "hash_key = 'header:X-Key'",
        "hash_key = 'cookie:key'",
        "hash_key = 'query:key'",
        "hash_key = 'host'",
        "hash_key = 'path'\nhash_key_regex = '/rooms/([^/]+)'",
    ] {
        let tune = |config| algorithm("consistent_hash")(config).pool(key);
        let trio = Trio::start(Layer::Http, [1; 3], tune).await;
        for protocol in [Http1, Http2] {
            let mut client = trio.proxy.client(protocol).await;
            let mut names = String::new();
            for n in 0..24 {
                let (value, cookie) = (format!("k{n}"), format!("other=1; key=k{n}"));
                let headers = [("host", &*value), ("x-key", &value), ("cookie", &cookie)];
                let target = format!("/rooms/{value}/{protocol:?}?other=1&key={value}");
                names += client.get_with(&target, &headers).await.text().trim();
            }
            assert!(
                shares(&names).iter().all(|share| *share > 0),
                "{key}: {names}"
            );
            owners.insert(names);
        }
    }
    assert_eq!(owners.len(), 1, "{owners:?}");
}

#[tokio::test]
async fn a_pin_overrides_the_ring() {
    let pins =
        "pin = { '127.0.1.1' = 'a', '127.0.1.2' = 'a', '127.0.1.3' = 'c', '127.0.1.4' = 'b' }";
    for layer in LAYERS {
        let trio = Trio::start(layer, [1; 3], |config| {
            algorithm("consistent_hash")(config).pool(pins)
        })
        .await;
        assert_eq!(trio.visit(1..=4).await, "aacb");
    }
}

#[tokio::test]
async fn a_hot_key_spills_over_only_with_bounded_loads() {
    for (bound, most) in [("", 24), ("hash_load_factor = 1.25", 10)] {
        for layer in LAYERS {
            let trio = Trio::start(layer, [1; 3], |config| {
                algorithm("consistent_hash")(config).pool(bound)
            })
            .await;
            let mut held = Vec::new();
            for _ in 0..24 {
                held.push(trio.hold(1).await);
            }
            let names: String = held.iter().map(|(name, _)| name).collect();
            assert_eq!(shares(&names).into_iter().max(), Some(most), "{names}");
        }
    }
}

#[tokio::test]
async fn a_backend_may_be_on_ipv6_or_have_a_host_name() {
    let six = Listener::bind_at(SocketAddr::from((Ipv6Addr::LOCALHOST, 0)));
    let six = Backend::on(six, Http1, |_| async { ok("six") });
    let named = Backend::named(Http1, "named");
    let by_name = format!("localhost:{}", named.address().port());
    for (address, expected) in [(six.address().to_string(), "six"), (by_name, "named")] {
        for config in [Config::http([&address]), Config::tcp([&address])] {
            let proxy = Proxy::start(config.listen("[::1]:0")).await;
            assert_eq!(proxy.get("/").await.text(), expected);
        }
    }
}

#[tokio::test]
async fn a_backend_may_be_a_unix_socket() {
    // The path is relative to the file's folder.
    let configs = plain_pairs().map(|pair| (pair, Config::http(["unix:app.sock"]).over(pair)));
    for (pair, config) in configs.chain([(Pair::HTTP1, Config::tcp(["unix:app.sock"]))]) {
        let folder = Folder::new();
        let listener = UnixListener::bind(folder.path("app.sock")).unwrap();
        let _backend = tokio::spawn(async move {
            let (stream, _) = listener.accept().await.unwrap();
            let echo = |request| async { ok(Seen::read(request).await.unwrap().body) };
            serve_http(pair.backend, stream, echo).await;
        });
        let proxy = folder.start(config).await;
        let reply = proxy
            .client(pair.client)
            .await
            .post("/", full(noise(MIB)))
            .await;
        assert_same(&reply.body, &noise(MIB));
    }
}

#[tokio::test]
async fn an_upload_that_its_client_abandons_is_no_latency_of_the_backends() {
    let latency = |config: Config| config.pool("algorithm = 'least_latency'");
    let (proxy, backend) = manual_with(Pair::HTTP1, latency).await;
    let mut client = proxy.wire().await;
    client
        .send("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 99999\r\n\r\nx")
        .await;
    let _call = backend.next_head().await;
    drop(client);
    proxy.wait_for_failures("client_gone", 1).await;
    assert_eq!(
        proxy.backends("app").await[0].get("latency_seconds"),
        Some(&serde_json::Value::Null)
    );
}
