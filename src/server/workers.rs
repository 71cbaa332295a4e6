//! The worker threads, and the orders that the control thread gives them.
//!
//! A worker takes its orders in sequence, and connections handed over by its peers come through
//! the same queue. The control thread waits until *all* workers have carried out one order before
//! it gives the next. So a connection that was accepted for a frontend always reaches its worker
//! while that worker knows the frontend.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use futures_util::future::join_all;
use tokio::runtime::LocalRuntime;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{self, spawn_local};

use super::accept::{AcceptContext, Acceptor};
use super::eviction::Evictor;
use super::listeners::{Binding, Owner};
use super::quic::Endpoints;
use crate::net::batch;
use crate::net::listen::Transport;
use crate::proxy::overload::TaskReport;
use crate::proxy::udp;
use crate::proxy::{ConnectionCount, Permit, Snapshot, Ticks, Worker};
use crate::telemetry::Logs;

#[derive(Clone)]
pub enum Order {
    /// Empty the accept queues of all other bindings, and let go of them.
    KeepOnly(Arc<[Binding]>),
    Apply(Arc<Snapshot>),
    /// Serve those of these bindings that are not served yet.
    Serve(Arc<[Binding]>),
    /// Have sessions check whether their backend was cut.
    Wake,
    /// Carried out when no connection is left.
    Drain,
    /// Cut what is left, and end the thread.
    Exit,
}

pub enum WorkerMessage {
    /// The sender is dropped once the order has been carried out.
    Order(Order, mpsc::Sender<()>),
    Connection {
        name: String,
        socket: TcpStream,
        peer: SocketAddr,
        permit: Permit,
    },
    /// Report every task.
    Survey(oneshot::Sender<Vec<TaskReport>>),
    /// End these tasks, and answer once they have had their turn.
    Evict(Vec<TaskReport>, oneshot::Sender<()>),
}

/// What every thread knows of a worker.
pub struct WorkerHandle {
    pub inbox: mpsc::UnboundedSender<WorkerMessage>,
    pub load: ConnectionCount,
}

#[derive(Clone)]
pub struct Workers(Arc<[WorkerHandle]>);

impl Workers {
    /// `on_panic` is told of a panic outside any task, which ends that worker.
    pub async fn spawn(
        count: usize,
        logs: &Logs,
        on_panic: impl Fn() + Clone + Send + 'static,
    ) -> io::Result<(Workers, Vec<JoinHandle<()>>)> {
        let new = |_| {
            let (inbox, messages) = mpsc::unbounded_channel();
            let load = ConnectionCount::default();
            (WorkerHandle { inbox, load }, messages)
        };
        let (workers, queues): (Vec<_>, Vec<_>) = (0..count).map(new).unzip();
        let workers = Arc::<[WorkerHandle]>::from(workers);
        let (evictor, mut threads) = (Evictor::spawn(workers.clone()), Vec::new());
        let ticks = Ticks::start()?;
        for (index, messages) in queues.into_iter().enumerate() {
            let (workers, logs, on_panic) = (workers.clone(), logs.clone(), on_panic.clone());
            let (evictor, ticks) = (evictor.clone(), ticks.clone());
            let (started, outcome) = oneshot::channel();
            let work = move || match LocalRuntime::new() {
                Err(error) => drop(started.send(Err(error))),
                Ok(runtime) => {
                    started.send(Ok(())).ok();
                    let work = work(index, workers, evictor, logs, ticks, messages);
                    let worker = runtime.block_on(work);
                    // Connections that are cut write their last log lines as they are dropped.
                    // A thread that waits for a hung disk is left behind.
                    runtime.shutdown_background();
                    worker.flush_log();
                }
            };
            let guarded =
                move || catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| on_panic());
            let named = thread::Builder::new().name(format!("worker {index}"));
            threads.push(named.spawn(guarded)?);
            outcome.await.map_err(io::Error::other)??;
        }
        Ok((Workers(workers), threads))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn connections(&self) -> usize {
        self.0.iter().map(|peer| peer.load.get()).sum()
    }

    /// Gives the order at once. The future ends when every worker has carried it out.
    pub fn order(&self, order: Order) -> impl Future<Output = ()> + use<> {
        let (busy, mut all_done) = mpsc::channel(1);
        for peer in self.0.iter() {
            let message = WorkerMessage::Order(order.clone(), busy.clone());
            peer.inbox.send(message).ok();
        }
        async move { while all_done.recv().await.is_some() {} }
    }
}

/// A worker's tasks for its share of one binding's sockets.
struct Serving {
    binding: Binding,
    stops: Vec<oneshot::Sender<()>>,
    tasks: Vec<task::JoinHandle<()>>,
}

/// One worker thread's own state.
pub struct WorkerContext {
    pub index: usize,
    pub workers: Arc<[WorkerHandle]>,
    pub evictor: Evictor,
    pub worker: Rc<Worker>,
}

async fn work(
    index: usize,
    workers: Arc<[WorkerHandle]>,
    evictor: Evictor,
    logs: Logs,
    ticks: Ticks,
    mut messages: mpsc::UnboundedReceiver<WorkerMessage>,
) -> Rc<Worker> {
    let worker = Worker::new(logs.access_writer(), ticks);
    let context = Rc::new(WorkerContext {
        index,
        workers,
        evictor,
        worker: worker.clone(),
    });
    let (mut served, mut endpoints) = (Vec::<Serving>::new(), Endpoints::default());
    while let Some(message) = messages.recv().await {
        let (order, busy) = match message {
            WorkerMessage::Order(order, busy) => (order, busy),
            WorkerMessage::Connection {
                name,
                socket,
                peer,
                permit,
            } => {
                if let Some(frontend) = worker.frontend(&name) {
                    super::accept::serve(&frontend, socket, peer, permit);
                }
                continue;
            }
            WorkerMessage::Survey(answer) => {
                answer.send(worker.survey(index)).ok();
                continue;
            }
            WorkerMessage::Evict(tasks, answer) => {
                worker.evict(&tasks);
                // A new task runs after those that have just been woken.
                spawn_local(async move { answer.send(()) });
                continue;
            }
        };
        match order {
            Order::KeepOnly(kept) => {
                endpoints.keep_only(&kept);
                let gone = |it: &mut Serving| !kept.iter().any(|kept| kept.continues(&it.binding));
                let ending = served.extract_if(.., gone).flat_map(|it| {
                    drop(it.stops);
                    it.tasks
                });
                let ending = join_all(ending);
                spawn_local(async move { drop((ending.await, busy)) });
            }
            Order::Apply(snapshot) => worker.apply(&snapshot),
            Order::Serve(bindings) => {
                for binding in bindings.iter() {
                    if !served.iter().any(|it| it.binding.continues(binding)) {
                        served.extend(context.serve(binding));
                    }
                    if let (Some(group), Owner::Frontend(name)) = (&binding.quic, &binding.owner)
                        && let Some(frontend) = worker.frontend(name)
                    {
                        let context = AcceptContext::new(context.clone(), frontend);
                        endpoints.serve(group, &binding.owner, context);
                    }
                }
            }
            Order::Wake => worker.wake_all(),
            Order::Drain => {
                let worker = worker.clone();
                spawn_local(async move {
                    worker.drain().await;
                    drop(busy);
                });
            }
            Order::Exit => break,
        }
    }
    batch::stop();
    worker
}

impl WorkerContext {
    fn serve(self: &Rc<WorkerContext>, binding: &Binding) -> Option<Serving> {
        let Owner::Frontend(name) = &binding.owner else {
            return None;
        };
        let frontend = self.worker.frontend(name)?;
        // A predecessor with more workers leaves more sockets than there are workers now.
        let share = binding.group.sockets.iter().skip(self.index);
        let start = |socket: &Arc<socket2::Socket>| {
            let (stop, stopped) = oneshot::channel();
            let stopped = async { stopped.await.unwrap_or_default() };
            let (context, frontend, socket) = (self.clone(), frontend.clone(), socket.clone());
            let (transport, address) = (binding.group.transport, binding.group.address);
            let serve = async move {
                match transport {
                    Transport::Tcp => Acceptor::new(context, frontend).run(socket, stopped).await,
                    Transport::Udp => {
                        udp::serve(frontend, socket.try_clone()?.into(), stopped).await
                    }
                }
            };
            let task = spawn_local(async move {
                if let Err(error) = serve.await {
                    tracing::error!(%address, %error, "cannot serve on a listening socket");
                }
            });
            (stop, task)
        };
        let (stops, tasks) = share.step_by(self.workers.len()).map(start).unzip();
        Some(Serving {
            // The UDP sockets may have to close before these do.
            binding: Binding {
                quic: None,
                ..binding.clone()
            },
            stops,
            tasks,
        })
    }
}
