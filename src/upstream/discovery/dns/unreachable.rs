//! Tells a name's task that one of its addresses could not be reached, from any thread.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::RwLock;
use tokio::sync::Notify;

/// By IP address, as a probe may use another port, and then by the subscription's identity.
static SUBSCRIPTIONS: RwLock<BTreeMap<(IpAddr, usize), Arc<Notify>>> = RwLock::new(BTreeMap::new());

/// Prompts a lookup of each name that stands for `address`, since its host may have moved.
pub fn connect_failed(address: IpAddr) {
    let subscriptions = SUBSCRIPTIONS.read();
    for (_, task) in subscriptions.range((address, 0)..=(address, usize::MAX)) {
        task.notify_one();
    }
}

/// Hears of failures at some addresses, until it is dropped.
pub struct Subscription {
    keys: Vec<(IpAddr, usize)>,
    failed: Arc<Notify>,
}

impl Subscription {
    pub fn new(addresses: impl Iterator<Item = IpAddr>) -> Subscription {
        let failed = Arc::<Notify>::default();
        let keys = Vec::from_iter(addresses.map(|ip| (ip, Arc::as_ptr(&failed).addr())));
        let entries = keys.iter().map(|&key| (key, failed.clone()));
        SUBSCRIPTIONS.write().extend(entries);
        Subscription { keys, failed }
    }

    /// Returns at once if there has been a failure since the subscription began.
    pub async fn failed(&self) {
        self.failed.notified().await;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut subscriptions = SUBSCRIPTIONS.write();
        for key in &self.keys {
            subscriptions.remove(key);
        }
    }
}
