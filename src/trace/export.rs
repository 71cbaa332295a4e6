//! Sending spans to the collector, by OTLP over HTTP, from the control thread.
//!
//! Workers only add to a bounded queue. What the collector does not take is dropped and counted.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http::header::{CONTENT_TYPE, HeaderValue};
use http::{Method, Request};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use opentelemetry_semantic_conventions::attribute::{SERVICE_NAME, SERVICE_VERSION};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Notify, oneshot, watch};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::spans::text;
use crate::api_client::ApiClient;
use crate::config::{BackendProtocol, BackendTls, Diagnostics, Tracing};
use crate::net::tls::Connector;

const MOST_QUEUED: usize = 16_384;
const LARGEST_BATCH: usize = 1024;
/// How long a span waits for others to fill its batch.
const DELAY: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// How long an exit waits for the last spans.
const LAST_TIMEOUT: Duration = Duration::from_secs(2);
const LARGEST_REPLY: usize = 64 * 1024;

static QUEUE: Mutex<VecDeque<Span>> = Mutex::new(VecDeque::new());
/// Notified when the queue gets its first span, and when it gets a whole batch.
static GROWN: Notify = Notify::const_new();
static SENT: AtomicU64 = AtomicU64::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// One request's spans, which are kept or dropped together.
pub(super) fn queue(spans: Vec<Span>) {
    let mut queue = QUEUE.lock();
    if queue.len() + spans.len() > MOST_QUEUED {
        DROPPED.fetch_add(spans.len() as u64, Relaxed);
        return;
    }
    let before = queue.len();
    queue.extend(spans);
    if before == 0 || (before < LARGEST_BATCH && queue.len() >= LARGEST_BATCH) {
        GROWN.notify_one();
    }
}

async fn until_queued(count: usize) {
    while QUEUE.lock().len() < count {
        GROWN.notified().await;
    }
}

/// Spans so far, by what became of them.
pub fn totals() -> [(&'static str, u64); 2] {
    [
        ("sent", SENT.load(Relaxed)),
        ("dropped", DROPPED.load(Relaxed)),
    ]
}

pub struct Collector {
    settings: Tracing,
    client: ApiClient,
}

impl Collector {
    /// It may read files. `None` if `report` was given an error.
    pub fn load(settings: &Tracing, report: &mut Diagnostics) -> Option<Arc<Collector>> {
        let trust = BackendTls {
            ca: settings.ca.clone(),
            ..BackendTls::default()
        };
        let connector = match settings.endpoint.scheme_str() {
            Some("https") => Some(Connector::load(&trust, BackendProtocol::Http1, report)?),
            _ => None,
        };
        Some(Arc::new(Collector {
            settings: settings.clone(),
            client: ApiClient::new(connector.as_ref()),
        }))
    }

    /// Gives how many of the spans the collector has rejected.
    async fn send(&self, spans: Vec<Span>) -> Result<u64, String> {
        let mut request = Request::new(self.message(spans).encode_to_vec().into());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.settings.endpoint.clone();
        *request.headers_mut() = self.settings.headers.clone();
        (request.headers_mut()).insert(
            CONTENT_TYPE,
            HeaderValue::from_static("application/x-protobuf"),
        );
        let reply = self.client.call(request, TIMEOUT, LARGEST_REPLY).await?;
        if !reply.status().is_success() {
            return Err(format!("it answered {}", reply.status()));
        }
        let reply = ExportTraceServiceResponse::decode(reply.into_body()).unwrap_or_default();
        Ok(reply
            .partial_success
            .map_or(0, |it| it.rejected_spans.max(0) as u64))
    }

    fn message(&self, spans: Vec<Span>) -> ExportTraceServiceRequest {
        let (name, version) = (env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"));
        let scope = InstrumentationScope {
            name: name.into(),
            version: version.into(),
            ..Default::default()
        };
        let resource = Resource {
            attributes: vec![
                text(SERVICE_NAME, &self.settings.service_name),
                text(SERVICE_VERSION, version),
            ],
            ..Default::default()
        };
        let scope_spans = vec![ScopeSpans {
            scope: Some(scope),
            spans,
            ..Default::default()
        }];
        let resource_spans = vec![ResourceSpans {
            resource: Some(resource),
            scope_spans,
            ..Default::default()
        }];
        ExportTraceServiceRequest { resource_spans }
    }
}

/// The task that empties the queue.
pub struct Exporter {
    collector: watch::Sender<Option<Arc<Collector>>>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Exporter {
    pub fn start() -> Exporter {
        let ((collector, current), (stop, mut stopped)) =
            (watch::channel(None), oneshot::channel());
        let task = spawn_local(async move {
            let mut is_failing = false;
            loop {
                let due = async {
                    until_queued(1).await;
                    timeout(DELAY, until_queued(LARGEST_BATCH)).await.ok();
                };
                tokio::select! {
                    () = due => send_batch(&current, &mut is_failing).await,
                    _ = &mut stopped => break,
                }
            }
            while !QUEUE.lock().is_empty() {
                send_batch(&current, &mut is_failing).await;
            }
        });
        let running = Some((stop, task));
        Exporter { collector, running }
    }

    /// Spans go there from now on. With `None`, those of requests still in flight are dropped.
    pub fn install(&self, collector: Option<Arc<Collector>>) {
        self.collector.send_replace(collector);
    }

    /// Sends what is left. Call it once the workers have ended.
    pub async fn finish(&mut self) {
        if let Some((stop, task)) = self.running.take() {
            drop(stop);
            timeout(LAST_TIMEOUT, task).await.ok();
        }
    }
}

async fn send_batch(current: &watch::Receiver<Option<Arc<Collector>>>, is_failing: &mut bool) {
    let batch = take_batch();
    let (count, collector) = (batch.len() as u64, current.borrow().clone());
    let outcome = match collector {
        Some(collector) => collector.send(batch).await,
        None => Ok(count),
    };
    let dropped = outcome
        .as_ref()
        .map_or(count, |rejected| count.min(*rejected));
    DROPPED.fetch_add(dropped, Relaxed);
    SENT.fetch_add(count - dropped, Relaxed);
    match (&outcome, std::mem::replace(is_failing, outcome.is_err())) {
        (Err(cause), false) => warn!(cause, "the collector takes no spans; they are dropped"),
        (Ok(_), true) => info!("the collector takes spans again"),
        _ => {}
    }
    if *is_failing {
        sleep(PAUSE_AFTER_FAILURE).await;
    }
}

fn take_batch() -> Vec<Span> {
    let mut queue = QUEUE.lock();
    match queue.len() {
        // The memory of a burst goes with its last batch.
        ..=LARGEST_BATCH => Vec::from(std::mem::take(&mut *queue)),
        _ => queue.drain(..LARGEST_BATCH).collect(),
    }
}
