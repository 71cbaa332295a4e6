//! Reading `/status`.

use serde_json::Value;

use super::{Proxy, eventually_eq};

impl Proxy {
    pub async fn status(&self) -> Value {
        serde_json::from_slice(&self.admin_get("/status").await.body).unwrap()
    }

    /// A pool's backends, as `/status` lists them.
    pub async fn backends(&self, pool: &str) -> Vec<Value> {
        let status = self.status().await;
        let mut pools = status["pools"].as_array().unwrap().iter();
        let pool = pools.find(|it| it["name"] == pool).unwrap();
        pool["backends"].as_array().unwrap().clone()
    }

    /// Waits until a backend is in `state`, and gives the cause.
    pub async fn wait_for_state(&self, pool: &str, backend: &str, state: &str) -> String {
        let mut cause = String::new();
        eventually_eq(&format!("{pool}/{backend}"), state, async || {
            let backends = self.backends(pool).await.into_iter();
            let found = { backends }
                .find(|it| it["name"] == backend)
                .unwrap_or_default();
            cause = found["cause"].as_str().unwrap_or("").to_owned();
            found["state"].clone()
        })
        .await;
        cause
    }
}
