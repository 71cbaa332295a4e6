//! Counts the allocations of a kept-alive exchange. The proxy runs in this process, which has no
//! other test, and its client and backend allocate nothing.

use std::alloc::System;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const REQUEST: &[u8] = b"GET /api/7?q=1 HTTP/1.1\r\nHost: a.test\r\nCookie: a=1\r\n\r\n";
const REPLY: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
const ROUNDS: usize = 5000;

const EVERY_FEATURE: &str = "
[[frontends.featured.routes]]
host = 'a.test'
path_prefix = '/api'
pool = 'featured'
strip_prefix = true
request_headers.set.x-real-ip = '{client_ip}'
rate_limit = { rate = '1000000/s', key = 'client_ip' }

[pools.featured]
algorithm = 'consistent_hash'
hash_key = 'cookie:a'
sticky.key = 'client_ip'
admission.max_active = 8
";

/// Reads until what has come ends in `ending`. False once the peer has closed.
fn receive(stream: &mut TcpStream, ending: &[u8]) -> bool {
    let (mut buffer, mut length) = ([0; 1024], 0);
    while !buffer[..length].ends_with(ending) {
        match stream.read(&mut buffer[length..]) {
            Ok(count @ 1..) => length += count,
            _ => return false,
        }
    }
    true
}

fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

fn start_backend() -> SocketAddr {
    let (listener, address) = listen();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            thread::spawn(move || {
                while receive(&mut stream, b"\r\n\r\n") && stream.write_all(REPLY).is_ok() {}
            });
        }
    });
    address
}

/// The few that the proxy's housekeeping makes meanwhile are rounded away.
fn allocations_for_each_exchange(mut client: TcpStream) -> usize {
    let mut exchange = |_| {
        client.write_all(REQUEST).unwrap();
        assert!(receive(&mut client, REPLY));
    };
    (0..ROUNDS / 5).for_each(&mut exchange);
    let region = Region::new(ALLOCATOR);
    (0..ROUNDS).for_each(exchange);
    let made = region.change();
    (made.allocations + made.reallocations + ROUNDS / 2) / ROUNDS
}

#[test]
fn a_request_allocates_only_its_future_and_a_tcp_message_nothing() {
    let (backend, folder) = (start_backend(), tempfile::tempdir().unwrap());
    let [plain, featured, tcp] = [listen(), listen(), listen()].map(|(_, address)| address);
    let config = format!(
        "workers = 1
        admin.socket = 'control'
        log = {{ format = 'json', access = 'access.log' }}
        pools.app.backends = ['{backend}']
        frontends.plain = {{ listen = '{plain}', pool = 'app' }}
        frontends.tcp = {{ listen = '{tcp}', pool = 'app', protocol = 'tcp' }}
        frontends.featured.listen = '{featured}'
        {EVERY_FEATURE}backends = ['{backend}']"
    );
    let file = folder.path().join("evenkeel.toml");
    std::fs::write(&file, config).unwrap();
    let arguments = [
        "evenkeel".into(),
        "run".into(),
        "-c".into(),
        file.into_os_string(),
    ];
    let proxy = thread::spawn(|| evenkeel::cli::run(arguments));
    let connect = |address| loop {
        assert!(!proxy.is_finished(), "the proxy did not start");
        match TcpStream::connect(address) {
            Ok(client) => break client,
            Err(_) => thread::yield_now(),
        }
    };
    let counts = [plain, featured, tcp]
        .map(connect)
        .map(allocations_for_each_exchange);
    assert_eq!(counts, [1, 1, 0]);
}
