//! The thread that talks to Redis.
//!
//! It has a runtime of its own. So `Drop` can hand it work, leases are renewed while handlers block,
//! and a busy service is not taken for a slow Redis.
//!
//! The [`driver`] makes every decision and does no I/O. [`io`] feeds it events and the time, and carries
//! out what it asks for.

mod connection;
mod driver;
mod handshake;
mod io;
mod topology;
mod unhurried;
mod watch;

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

pub(super) use self::driver::Leases;
use self::{
    connection::Connection,
    driver::{Command, Event},
    unhurried::Unhurried,
};
use super::RedisSettings;
use crate::{
    error::StoreError,
    store::{
        remote::{Link, Op, Patience, RemoteKey, RemoteLayer, Watch},
        types::Wait,
    },
    util::{log, worker::Job},
};

/// For a connection and its handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// The most operations that callers can be waiting for. Requests that are alike count as one.
const MAX_BACKLOG: usize = 100_000;

/// The callers' end of the link.
struct Handle {
    inbox: Inbox,
    status: Arc<LinkStatus>,
    /// Each operation that is waited for has a clone.
    backlog: Arc<()>,
}

/// What callers and the driver share without a message.
#[derive(Default)]
struct LinkStatus {
    is_down: AtomicBool,
    has_objection: AtomicBool,
    objection: Mutex<Option<StoreError>>,
    unhurried: Unhurried,
}

pub(super) struct LinkThread {
    inbox: Inbox,
    thread: Option<JoinHandle<()>>,
}

type Inbox = mpsc::UnboundedSender<Message>;

/// What the thread is told. All but the first kind are for its I/O.
enum Message {
    Event(Event),
    Connected(usize, Box<Connection>),
    Watch(Weak<RemoteLayer>, Watch),
    /// Asks for the connection that serves a slot, and for the server's date.
    Borrow(u16, oneshot::Sender<(redis::aio::MultiplexedConnection, u64)>),
}

pub(super) fn start(settings: Arc<RedisSettings>) -> std::io::Result<(Box<dyn Link>, LinkThread)> {
    let (link, messages) = Handle::new();
    let (inbox, status) = (link.inbox.clone(), Arc::clone(&link.status));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let thread = thread::Builder::new().name("tower-quota-redis".into()).spawn(move || {
        log::on_store_thread(|| runtime.block_on(io::run(settings, status, inbox, messages)));
        // A name lookup cannot be cancelled, and is not worth waiting for.
        runtime.shutdown_background();
    })?;
    let thread = LinkThread { inbox: link.inbox.clone(), thread: Some(thread) };
    Ok((Box::new(link), thread))
}

fn post(inbox: &Inbox, event: Event) {
    _ = inbox.send(Message::Event(event));
}

impl Handle {
    fn new() -> (Self, mpsc::UnboundedReceiver<Message>) {
        let (inbox, messages) = mpsc::unbounded_channel();
        (Self { inbox, status: Arc::default(), backlog: Arc::default() }, messages)
    }
}

impl Link for Handle {
    /// If only some servers are down, their keys' operations fail at once.
    fn is_down(&self) -> bool {
        self.status.is_down.load(Relaxed)
    }

    fn is_full(&self) -> bool {
        Arc::strong_count(&self.backlog) > MAX_BACKLOG
    }

    fn objection(&self) -> Option<StoreError> {
        self.status.has_objection.load(Relaxed).then(|| self.status.objection.lock().clone())?
    }

    fn send(&self, layer: &Arc<RemoteLayer>, key: RemoteKey, op: Op, patience: Patience) {
        let place = patience.is_awaited().then(|| Arc::clone(&self.backlog));
        let command = Command { layer: Arc::clone(layer), key, op: Box::new(op), patience, place };
        if patience == Patience::Unhurried {
            self.status.unhurried.keep(command, &self.inbox);
        } else {
            self.status.unhurried.hurry(key, Some(command), &self.inbox);
        }
    }

    fn hurry(&self, key: RemoteKey) {
        self.status.unhurried.hurry(key, None, &self.inbox);
    }

    fn in_a_second(&self, job: Job) {
        post(&self.inbox, Event::InASecond(job));
    }

    fn watch(&self, layer: &Arc<RemoteLayer>, watch: Watch) {
        _ = self.inbox.send(Message::Watch(Arc::downgrade(layer), watch));
    }

    fn flush(&self) -> Wait<Result<(), StoreError>> {
        let inbox = self.inbox.clone();
        Box::pin(async move {
            // Replies can queue refunds, so flush twice.
            for _ in 0..2 {
                let (sender, mut errors) = mpsc::unbounded_channel();
                inbox
                    .send(Message::Event(Event::Flush(sender)))
                    .map_err(|_| StoreError::stopped())?;
                errors.recv().await.map_or(Ok(()), Err)?;
            }
            Ok(())
        })
    }
}

impl LinkThread {
    pub(super) async fn ready(&self) -> Result<(), StoreError> {
        let (sender, answer) = oneshot::channel();
        post(&self.inbox, Event::Ready(sender));
        answer.await.unwrap_or_else(|_| Err(StoreError::stopped()))
    }

    /// Waits a moment for the thread to send what is left.
    pub(super) fn stop(&mut self) {
        post(&self.inbox, Event::Stop);
        // A command can hold the last clone of the store, and be dropped on the thread itself.
        if let Some(thread) = self.thread.take_if(|it| it.thread().id() != thread::current().id()) {
            _ = thread.join();
        }
    }
}
