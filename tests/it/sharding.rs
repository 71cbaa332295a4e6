//! `config/jobs/sharded-kv.toml` before the demo's key-value shards.

use crate::support::*;

const KEYS: usize = 600;

#[tokio::test]
async fn the_ring_spreads_keys_and_a_new_shard_takes_a_quarter() {
    let mut shards = ["1", "2", "3", "4"].map(|name| demo_backends::Backend::start(name).unwrap());
    let mut folder = Folder::new()
        .env("KV_LISTEN", ANY_PORT)
        .env("ADMIN_LISTEN", ANY_PORT);
    for shard in &shards {
        folder = folder.env(&format!("SHARD_{}", shard.name()), shard.addr());
    }
    let proxy = folder.start_file("config/jobs/sharded-kv.toml").await;
    let mut client = Client::connect(Http1, proxy.address("kv")).await;
    let path = |key| format!("/kv/key-{key}");

    let mut owners = Vec::new();
    for key in 0..KEYS {
        let stored = client
            .send(request("PUT", &path(key), &[], full(key.to_string())))
            .await;
        owners.push(stored.header("x-backend").unwrap().to_owned());
    }
    for shard in &shards[..3] {
        let share = shard.seen().requests;
        assert!((160..=240).contains(&share), "{share} of {KEYS}");
    }

    let grown = proxy
        .folder
        .read("evenkeel.toml")
        .replace("# { name", "{ name");
    proxy.folder.write("evenkeel.toml", grown);
    proxy.cli(&["reload"]).await.success();
    for (key, owner) in owners.iter_mut().enumerate() {
        let reply = client.get(&path(key)).await;
        if reply.header("x-backend") == Some("4") {
            *owner = "4".into();
        } else {
            assert_eq!(reply.text(), key.to_string());
        }
    }
    let moved = shards[3].seen().requests;
    assert!((115..=185).contains(&moved), "{moved} of {KEYS}");

    shards[0].kill();
    for (key, owner) in owners.iter().enumerate().take(60) {
        let reply = client.get(&path(key)).await;
        assert_eq!(
            reply.header("x-backend"),
            (owner != "1").then_some(&**owner)
        );
    }
}
