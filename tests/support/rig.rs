//! The two usual arrangements: one backend that the test controls, behind a proxy.

use super::{Backend, Config, Listener, Manual, Pair, Proxy};

/// A proxy before a hyper backend whose requests the test answers.
pub async fn manual(pair: Pair) -> (Proxy, Manual) {
    manual_with(pair, |config| config).await
}

pub async fn manual_with(pair: Pair, tune: impl FnOnce(Config) -> Config) -> (Proxy, Manual) {
    let backend = Backend::manual(pair.backend);
    let config = Config::http([backend.address()]).over(pair);
    (Proxy::start(tune(config)).await, backend)
}

/// A proxy before a backend whose bytes the test scripts. Idle connections to it are kept.
pub async fn scripted(pair: Pair) -> (Proxy, Listener) {
    scripted_with(pair, Config::reusing).await
}

pub async fn scripted_with(pair: Pair, tune: impl FnOnce(Config) -> Config) -> (Proxy, Listener) {
    let listener = Listener::bind().over(pair.backend);
    let config = Config::http([listener.address()]).over(pair);
    (Proxy::start(tune(config)).await, listener)
}
