//! The backends and the load generator, over real sockets.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use demo_backends::load::Load;
use demo_backends::{Backend, Echo, Fault, Spread};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio_tungstenite::tungstenite::{self, Message};

/// One HTTP/1.0 exchange: the status, 0 if there was no reply, and the body.
fn send(addr: SocketAddr, request: &str, body: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(addr).unwrap();
    let request = format!(
        "{request} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(request.as_bytes()).unwrap();
    let reply = std::io::read_to_string(stream).unwrap();
    let parts = reply.split_once("\r\n\r\n");
    parts.map_or((0, String::new()), |(head, body)| {
        (head[9..12].parse().unwrap(), body.into())
    })
}

fn read_line(stream: &TcpStream) -> String {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line).unwrap();
    line
}

/// Fifty requests, evenly spaced.
fn fifty(backend: &Backend) -> Load {
    let url = format!("http://{}/item/{{n}}", backend.addr());
    Load {
        gaps: Spread::Constant,
        ..Load::new(&url, 500, Duration::from_millis(100))
    }
}

#[test]
fn endpoints_answer() {
    let backend = Backend::start("a").unwrap();
    for (request, body, status, reply) in [
        ("GET /anything", "", 200, "a\n"),
        ("GET /status/418", "", 418, "a\n"),
        ("GET /delay/1ms", "", 200, "a\n"),
        ("GET /bytes/28", "", 200, "abcdefghijklmnopqrstuvwxyzab"),
        (
            "GET /bytes/28?chunk=5",
            "",
            200,
            "abcdefghijklmnopqrstuvwxyzab",
        ),
        (
            "GET /bytes/28?chunk=0",
            "",
            400,
            "chunk must be from 1 to 65536\n",
        ),
        (
            "GET /events?count=2&every=1ms",
            "",
            200,
            "data: a 0\n\ndata: a 1\n\n",
        ),
        ("POST /mirror", "hello", 200, "hello"),
        ("PUT /kv/color", "red", 200, "stored on a\n"),
        ("GET /kv/color", "", 200, "red"),
        ("GET /kv", "", 200, "[\"color\"]\n"),
        ("DELETE /kv/color", "", 200, "red"),
        ("GET /kv/color", "", 404, "no such key\n"),
    ] {
        assert_eq!(
            send(backend.addr(), request, body),
            (status, reply.into()),
            "{request}"
        );
    }
}

#[tokio::test]
async fn echo_describes_an_http2_request() {
    let backend = Backend::start("a").unwrap();
    let stream = TokioIo::new(
        tokio::net::TcpStream::connect(backend.addr())
            .await
            .unwrap(),
    );
    let handshake = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream);
    let (mut sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let request = http::Request::put("http://site/echo?x").header("x-color", "red");
    let response = sender
        .send_request(request.body(Full::new(&b"hello"[..])).unwrap())
        .await
        .unwrap();
    let echo: Echo = serde_json::from_slice(&response.collect().await.unwrap().to_bytes()).unwrap();
    assert_eq!(
        [&echo.method, &echo.version, &echo.body],
        ["PUT", "HTTP/2.0", "hello"]
    );
    assert_eq!(echo.header("X-Color"), Some("red"));
    assert_eq!(backend.history(), ["PUT /echo?x"]);
}

#[test]
fn websocket_echoes() {
    let backend = Backend::start("a").unwrap();
    let stream = TcpStream::connect(backend.addr()).unwrap();
    let (mut socket, _) = tungstenite::client("ws://site/ws", stream).unwrap();
    socket.send(Message::text("hello")).unwrap();
    assert_eq!(socket.read().unwrap(), Message::text("hello"));
}

#[test]
fn control_changes_a_running_backend() {
    let backend = Backend::start("a").unwrap();
    let status = |request| send(backend.addr(), request, "").0;
    assert_eq!(status("POST /control?healthy=false&fail=1&fault=503"), 200);
    assert_eq!([status("GET /healthz"), status("GET /")], [503, 503]);
    assert_eq!(
        read_line(&TcpStream::connect(backend.tcp_addr()).unwrap()),
        ""
    );
    assert_eq!(status("POST /control?fault=close"), 200);
    assert_eq!(status("GET /"), 0);
    assert_eq!(status("POST /control?reset"), 200);
    assert_eq!([status("GET /healthz"), status("GET /")], [200, 200]);
    assert_eq!((backend.seen().probes, backend.seen().requests), (2, 4));
}

#[test]
fn a_kill_resets_and_refuses_until_revived() {
    let mut backend = Backend::start("a").unwrap();
    let mut session = TcpStream::connect(backend.tcp_addr()).unwrap();
    assert_eq!(read_line(&session), "a\n");
    session.write_all(b"ping\n").unwrap();
    assert_eq!(read_line(&session), "ping\n");

    backend.kill();
    assert_eq!(
        session.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert_eq!(
        TcpStream::connect(backend.addr()).unwrap_err().kind(),
        ErrorKind::ConnectionRefused
    );
    assert_eq!((backend.seen().open, backend.seen().active), (0, 0));

    backend.revive().unwrap();
    assert_eq!(send(backend.addr(), "GET /", "").0, 200);
}

#[test]
fn load_is_split_by_backend_and_by_failure() {
    let backend = Backend::start("a").unwrap();
    let report = fifty(&backend).run().unwrap();
    assert_eq!(
        (report.by_backend["a"], report.failed(), report.goodput()),
        (50, 0, 500.0)
    );
    assert!(backend.history().contains(&"GET /item/49".into()));

    backend.change(|behavior| behavior.fail = 1.0);
    assert_eq!(fifty(&backend).run().unwrap().by_failure["status 500"], 50);
}

#[test]
fn arrivals_do_not_wait_for_replies() {
    let backend = Backend::start("a").unwrap();
    backend.change(|behavior| (behavior.fail, behavior.fault) = (1.0, Fault::Hang));
    let load = Load {
        patience: Duration::from_millis(200),
        ..fifty(&backend)
    };
    assert_eq!(load.run().unwrap().by_failure["gave up"], 50);
}

#[test]
fn latency_includes_the_wait_for_a_busy_backend() {
    let backend = Backend::start("a").unwrap();
    backend.change(|behavior| behavior.apply("delay=10ms,capacity=1").unwrap());
    // The last reply ends no sooner than 500 ms in, and no request is due after 100 ms.
    assert!(fifty(&backend).run().unwrap().latency(1.0) >= Duration::from_millis(400));
}

#[test]
fn load_refuses_what_is_not_an_http_url() {
    for url in [
        "127.0.0.1:1",
        "https://127.0.0.1:1/",
        "http://127.0.0.1:99999/",
        "",
    ] {
        assert!(Load::new(url, 1, Duration::ZERO).run().is_err(), "{url}");
    }
}

#[test]
fn the_command_starts_backends_with_their_own_settings() {
    let mut child = Command::new(env!("CARGO_BIN_EXE_demo-backends"))
        .args([
            "--port=0",
            "--tcp-port=0",
            "--fault=503",
            "good",
            "bad:fail=1",
        ])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().take(2);
    let addr = |line: String| {
        line.split_whitespace()
            .nth(1)?
            .strip_prefix("http://")?
            .parse()
            .ok()
    };
    let statuses: Vec<_> = lines
        .filter_map(|line| Some(send(addr(line.ok()?)?, "GET /", "").0))
        .collect();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(statuses, [200, 503]);
}

#[test]
fn the_load_command_reports_in_json() {
    let backend = Backend::start("a").unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_demo-backends"))
        .args(["load", &format!("http://{}", backend.addr())])
        .args(["-r=100", "-d=50ms", "--gaps=constant", "-XPOST", "--json"])
        .output()
        .unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["by_backend"]["a"], 5);
    assert_eq!(backend.history(), ["POST /"; 5]);
}
