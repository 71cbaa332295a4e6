//! Path normalisation against a plain model, and that no spelling of a path dodges its route.

#![no_main]

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::LazyLock;
use std::time::SystemTime;

use evenkeel::message::{Fields, Request};
use evenkeel::policy::{ClientInfo, Outcome, Policy, path::normalise};
use http::{Method, Version};

static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    let text = "
        [frontends.web]
        listen = ':80'
        pool = 'app'
        routes = [
          { path_prefix = '/a', respond = { status = 403 } },
          { path_prefix = '/s/t', strip_prefix = true, pool = 'app' },
        ]
        [pools.app]
        backends = ['127.0.0.1:9000']";
    let loaded = evenkeel::config::parse(text, Path::new("fuzz.toml")).unwrap();
    Policy::new(loaded.config.frontends[0].clone(), None)
});

fn decode(mut text: &[u8]) -> Vec<u8> {
    let digit = |at: Option<&u8>| char::from(*at?).to_digit(16);
    let mut decoded = Vec::new();
    while let [first, rest @ ..] = text {
        text = rest;
        decoded.push(match (first, digit(rest.first()), digit(rest.get(1))) {
            (b'%', Some(high), Some(low)) => {
                text = &rest[2..];
                (high * 16 + low) as u8
            }
            _ => *first,
        });
    }
    decoded
}

fn model(path: &[u8]) -> Vec<u8> {
    let decoded = decode(path);
    let segments: Vec<_> = decoded.split(|byte| *byte == b'/').collect();
    let mut kept = Vec::new();
    for segment in &segments {
        match *segment {
            b"" | b"." => {}
            b".." => _ = kept.pop(),
            name => kept.push(name),
        }
    }
    if matches!(*segments.last().unwrap(), b"" | b"." | b"..") {
        kept.push(b"");
    }
    [b"/", &kept.join(&b'/')[..]].concat()
}

fn is_guarded(path: &[u8]) -> bool {
    path == b"/a" || path.starts_with(b"/a/")
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let target = [b"/", input].concat();
    let mut request = Request::new(Method::GET, &target, Version::HTTP_11, Fields::new());
    let path = request.path().to_vec();
    assert_eq!(normalise(&path), model(&path));

    let client = ClientInfo::new(Ipv4Addr::LOCALHOST.into());
    let decision = POLICY.explain(&mut request, &client, SystemTime::UNIX_EPOCH);
    if let Outcome::Forward(_) = decision.outcome {
        assert!(
            ![model(&path), decode(&path), path]
                .iter()
                .any(|reading| is_guarded(reading))
        );
        assert!(request.target().starts_with(b"/"));
        assert!(decision.route == 1 || request.target() == target);
    }
});
