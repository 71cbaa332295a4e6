//! `config/jobs/s3.toml` between rclone and two SeaweedFS gateways.

use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use crate::support::*;

const SECRET: &str = "a-secret-for-this-test";

struct Store {
    _programs: [Program; 2],
    gateways: [SocketAddr; 2],
    ports: Vec<Port>,
    folder: Folder,
}

impl Store {
    async fn start() -> Store {
        let identities = serde_json::json!({ "identities": [{
            "name": "test",
            "credentials": [{ "accessKey": "test", "secretKey": SECRET }],
            "actions": ["Admin", "Read", "Write", "List"],
        }]});
        let folder = Folder::new().file("s3.json", identities.to_string());
        let ports: Vec<_> = (0..10).map(|_| Port::reserve()).collect();
        let weed = |arguments: &str, services: &[&str], ports: &[Port]| {
            let mut command = Command::new("weed");
            command
                .current_dir(folder.path(""))
                .args(arguments.split_whitespace());
            for (service, ports) in services.iter().zip(ports.chunks(2)) {
                command.arg(format!("-{service}port={}", ports[0].number()));
                command.arg(format!("-{service}port.grpc={}", ports[1].number()));
            }
            Program::start(&mut command)
        };
        let gateways = [ports[6].address(), ports[8].address()];

        let mut server = weed(
            "server -ip=127.0.0.1 -dir=. -master.telemetry=false -volume.max=64
             -filer -filer.localSocket=filer.sock
             -s3 -s3.config=s3.json -s3.localSocket=one.sock -s3.port.iceberg=0",
            &["master.", "volume.", "filer.", "s3."],
            &ports,
        );
        server.wait_for_port(gateways[0]).await;
        let arguments = format!(
            "s3 -ip.bind=127.0.0.1 -filer={}.{} -config=s3.json -localSocket=two.sock -port.iceberg=0",
            ports[4].address(),
            ports[5].number(),
        );
        let mut gateway = weed(&arguments, &[""], &ports[8..]);
        gateway.wait_for_port(gateways[1]).await;
        Store {
            _programs: [server, gateway],
            gateways,
            ports,
            folder,
        }
    }

    /// Runs rclone with no retries of its own to hide a failure. The remote is `:s3:`.
    async fn rclone(&self, endpoint: SocketAddr, secret: &str, arguments: &[&str]) -> Output {
        let mut command = Command::new("rclone");
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        command.current_dir(self.folder.path("")).args(arguments);
        command.args([
            "--config=",
            "--retries=1",
            "--low-level-retries=1",
            "--s3-provider=SeaweedFS",
        ]);
        command.args([
            "--s3-env-auth=false",
            "--s3-access-key-id=test",
            "--s3-chunk-size=16M",
        ]);
        command.arg(format!("--s3-secret-access-key={secret}"));
        command.arg(format!("--s3-endpoint=http://{endpoint}"));
        run_within(Duration::from_secs(600), &mut command).await
    }
}

impl Drop for Store {
    /// SeaweedFS has no flag to move these sockets.
    fn drop(&mut self) {
        for (service, ports) in ["master", "volume", "filer", "s3"]
            .iter()
            .zip(self.ports.chunks(2))
        {
            let port = ports[1].number();
            let _ = std::fs::remove_file(format!("/tmp/seaweedfs-{service}-grpc-{port}.sock"));
        }
    }
}

#[tokio::test]
async fn signed_requests_and_a_gibibyte_multipart_upload_pass() {
    let store = Store::start().await;
    let proxy = Folder::new()
        .env("ADMIN_LISTEN", ANY_PORT)
        .env("S3_LISTEN", ANY_PORT)
        .env("S3_GATEWAY_1", store.gateways[0])
        .env("S3_GATEWAY_2", store.gateways[1])
        .start_file("config/jobs/s3.toml")
        .await;
    proxy.wait_for_metric("backend_up", 2).await;
    let endpoint = proxy.address("s3");
    let rclone =
        async |arguments: &[&str]| store.rclone(endpoint, SECRET, arguments).await.success();

    // Any change to the escapes in this name would break the signature.
    let odd = ":s3:bucket/a b+c/100% é~&=.txt";
    store.folder.write("small", "signed");
    rclone(&["mkdir", ":s3:bucket"]).await;
    rclone(&["copyto", "small", odd]).await;
    assert_eq!(rclone(&["cat", odd]).await, "signed");
    let forged = store
        .rclone(endpoint, "wrong", &["lsf", ":s3:bucket"])
        .await;
    assert!(
        forged.stderr.contains("SignatureDoesNotMatch"),
        "{forged:?}"
    );

    let (mut large, block) = (
        File::create(store.folder.path("large")).unwrap(),
        noise(MIB),
    );
    for number in 0..1024_u64 {
        large.write_all(&number.to_be_bytes()).unwrap();
        large.write_all(&block[8..]).unwrap();
    }
    let before = (proxy.metrics().await, proxy.memory());
    rclone(&["copyto", "large", ":s3:bucket/large"]).await;
    let after = proxy.metrics().await;
    for gateway in ["one", "two"] {
        let selected = format!("backend_selected_total{{backend=\"{gateway}\"}}");
        let parts = after.count(&selected) - before.0.count(&selected);
        assert!(parts >= 8, "{gateway} took {parts} of the 64 parts");
    }
    assert_eq!(
        rclone(&["md5sum", "--download", ":s3:bucket/large"]).await,
        rclone(&["md5sum", "large"]).await
    );
    assert!(proxy.memory() < before.1 + 16 * MIB);
    assert_eq!(proxy.count("backend_failures_total").await, 0);
}
