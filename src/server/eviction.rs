//! Makes room, when the budget is short or a frontend is full: asks every worker what it holds, has
//! `proxy::overload` choose among all of that, and tells the workers what to end.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::workers::{WorkerHandle, WorkerMessage};
use crate::net::{budget, clock};
use crate::proxy::overload::{self, Resource, Shortage, TaskReport, Vacancy};

/// The pause between rounds grows with their cost, which then stays a few percent of a CPU.
const PAUSE: Duration = Duration::from_millis(10);
const PAUSE_FOR_EACH_TASK: Duration = Duration::from_micros(2);

type Request = (Vacancy, oneshot::Sender<bool>);

/// How a worker asks for a place under `max_connections`.
#[derive(Clone)]
pub struct Evictor(mpsc::UnboundedSender<Request>);

impl Evictor {
    /// Runs on the calling thread for as long as the process does.
    pub fn spawn(workers: Arc<[WorkerHandle]>) -> Evictor {
        let (sender, requests) = mpsc::unbounded_channel();
        tokio::task::spawn_local(run(workers, requests));
        Evictor(sender)
    }

    /// Ends after the next round, and tells whether that closed a connection of the frontend.
    pub async fn vacate(&self, vacancy: Vacancy) -> bool {
        let (answer, answered) = oneshot::channel();
        self.0.send((vacancy, answer)).is_ok() && answered.await.unwrap_or(false)
    }
}

async fn run(workers: Arc<[WorkerHandle]>, mut inbox: mpsc::UnboundedReceiver<Request>) {
    loop {
        let mut requests = Vec::new();
        while requests.is_empty() && !Resource::ALL.into_iter().any(Resource::is_short) {
            tokio::select! {
                () = budget::shortage() => {}
                Some(request) = inbox.recv() => requests.push(request),
            }
        }
        requests.extend(std::iter::from_fn(|| inbox.try_recv().ok()));

        let tasks = ask_all(&workers, |_, answer| WorkerMessage::Survey(answer))
            .await
            .concat();
        let pause = PAUSE + PAUSE_FOR_EACH_TASK * tasks.len() as u32;
        let shortage = Shortage {
            gauges: Resource::ALL.map(Resource::gauge),
            vacancies: requests.iter().map(|(vacancy, _)| *vacancy).collect(),
            now: clock::now(),
        };
        let choosing = tokio::task::spawn_blocking(move || overload::choose(&tasks, &shortage));
        let eviction = choosing.await.unwrap_or_default();
        if !eviction.tasks.is_empty() {
            let of = |index| {
                Vec::from_iter(
                    eviction
                        .tasks
                        .iter()
                        .copied()
                        .filter(|it: &TaskReport| it.worker == index),
                )
            };
            ask_all(&workers, |index, answer| {
                WorkerMessage::Evict(of(index), answer)
            })
            .await;
        }
        for (vacancy, answer) in requests {
            answer
                .send(eviction.frontends.contains(&vacancy.frontend))
                .ok();
        }
        sleep(pause).await;
    }
}

/// The answers of the workers that are still running.
async fn ask_all<T>(
    workers: &[WorkerHandle],
    message: impl Fn(usize, oneshot::Sender<T>) -> WorkerMessage,
) -> Vec<T> {
    let ask = |(index, worker): (usize, &WorkerHandle)| {
        let (answer, answered) = oneshot::channel();
        worker.inbox.send(message(index, answer)).ok();
        answered
    };
    let answers = join_all(workers.iter().enumerate().map(ask)).await;
    answers.into_iter().flatten().collect()
}
