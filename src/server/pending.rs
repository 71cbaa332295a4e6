//! Seams for the parts that are not built yet. Each is replaced as its part arrives.

pub mod admin {
    use crate::proxy::Snapshot;
    use std::sync::Arc;

    #[derive(Debug, serde::Serialize, serde::Deserialize)]
    pub struct Question {
        pub method: String,
        pub url: String,
        pub headers: Vec<String>,
        pub from: Option<std::net::IpAddr>,
    }
    pub struct State(arc_swap::ArcSwap<Snapshot>);
    #[derive(serde::Serialize)]
    pub struct Status;
    impl Status {
        pub fn table(&self) -> String {
            "status is not built yet".into()
        }
    }
    impl State {
        pub fn new(_: crate::telemetry::Logs, snapshot: Arc<Snapshot>) -> Arc<State> {
            Arc::new(State(snapshot.into()))
        }
        pub fn snapshot(&self) -> Arc<Snapshot> {
            self.0.load_full()
        }
        pub fn publish(&self, snapshot: Arc<Snapshot>) {
            self.0.store(snapshot)
        }
        pub fn set_ready(&self, _: bool) {}
        pub fn reloaded(&self, _: Result<(), String>) {}
        pub fn status(&self) -> Status {
            Status
        }
    }
    pub async fn serve(listener: tokio::net::TcpListener, _: Arc<State>) {
        while listener.accept().await.is_ok() {}
    }
    pub fn explain(_: &Snapshot, _: &Question) -> Result<String, String> {
        Err("explain is not built yet".into())
    }
}

#[derive(Default)]
pub struct Names(());
impl Names {
    pub fn follow(&mut self, _: &crate::config::Config) {}
    pub async fn prefetch(&mut self, _: &crate::config::Config) {}
    pub async fn changed(&mut self) {
        std::future::pending().await
    }
    pub fn members(&self, pool: &crate::config::Pool) -> Vec<crate::balance::Member> {
        crate::balance::Member::fixed(pool)
    }
}

pub struct Job {
    pub settings: std::sync::Arc<crate::config::Pool>,
    pub balance: std::sync::Arc<crate::balance::Pool>,
    pub tls: Option<crate::net::tls::Connector>,
}
pub struct Probes;
impl Probes {
    pub fn new(_: impl Fn()) -> Probes {
        Probes
    }
    pub fn follow(&mut self, _: impl Iterator<Item = Job>) {}
}

pub mod sim {
    #[derive(clap::Args)]
    pub struct Args {}
    pub fn run(_: Args) -> Result<(), String> {
        Err("the simulator is not built yet".into())
    }
}
