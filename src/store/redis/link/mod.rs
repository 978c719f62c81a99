//! The thread that talks to Redis.
//!
//! It has a runtime of its own. So `Drop` can hand it work, leases are renewed while handlers block,
//! and a busy service is not taken for a slow Redis.
//!
//! The [`driver`] keeps a [`queue`] for each key and a [`node`] for each server. Tasks do the I/O, and
//! report to the driver's inbox as callers do.

mod batch;
mod connection;
mod driver;
mod leases;
mod node;
mod queue;
mod topology;
mod unhurried;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

pub(super) use self::leases::Leases;
use self::{
    batch::BatchResult, connection::Connection, driver::Driver, topology::Layout,
    unhurried::Unhurried,
};
use super::RedisSettings;
use crate::{
    error::StoreError,
    store::{
        remote::{Link, Op, Patience, RemoteKey, RemoteLayer},
        types::Wait,
    },
    util::{log, worker::Job},
};

/// For a connection and its handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

struct Handle {
    inbox: Inbox,
    deadline: Duration,
    is_down: Arc<AtomicBool>,
    unhurried: Arc<Unhurried>,
}

pub(super) struct LinkThread {
    inbox: Inbox,
    thread: Option<JoinHandle<()>>,
}

type Inbox = mpsc::UnboundedSender<Message>;

/// An operation, and whose it is.
struct Command {
    layer: Arc<RemoteLayer>,
    key: RemoteKey,
    op: Box<Op>,
}

enum Message {
    /// With no deadline nobody waits for it, and it is kept through an outage.
    Command(Command, Option<Instant>),
    /// There are unhurried operations again.
    Unhurried,
    /// One of those, and what follows it.
    Hurried(Command, Option<Box<Message>>),
    InASecond(Job),
    /// Hears of any error, and is dropped once all that came before it is done.
    Flush(mpsc::UnboundedSender<StoreError>),
    Ready(oneshot::Sender<Result<(), StoreError>>),
    Stop,
    Layout(Result<Layout, StoreError>),
    Connection {
        node: usize,
        outcome: Result<Box<Connection>, StoreError>,
    },
    BatchResult(Box<BatchResult>),
}

pub(super) fn start(settings: Arc<RedisSettings>) -> io::Result<(Box<dyn Link>, LinkThread)> {
    let (inbox, messages) = mpsc::unbounded_channel();
    let (is_down, unhurried) = (Arc::default(), Arc::default());
    let link = Handle {
        inbox: inbox.clone(),
        deadline: settings.deadline,
        is_down: Arc::clone(&is_down),
        unhurried: Arc::clone(&unhurried),
    };
    let own_inbox = inbox.clone();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let thread = thread::Builder::new().name("tower-quota-redis".into()).spawn(move || {
        let driver =
            async { Driver::new(settings, own_inbox, is_down, unhurried).run(messages).await };
        log::on_store_thread(|| runtime.block_on(driver));
        // A name lookup cannot be cancelled, and is not worth waiting for.
        runtime.shutdown_background();
    })?;
    Ok((Box::new(link), LinkThread { inbox, thread: Some(thread) }))
}

impl Link for Handle {
    /// If only some servers are down, their keys' operations fail at once.
    fn is_down(&self) -> bool {
        self.is_down.load(Relaxed)
    }

    fn send(&self, layer: &Arc<RemoteLayer>, key: RemoteKey, op: Op, patience: Patience) {
        let command = Command { layer: Arc::clone(layer), key, op: Box::new(op) };
        let patience = match patience {
            Patience::Unhurried => return self.unhurried.keep(command, &self.inbox),
            Patience::None => None,
            Patience::Request => Some(self.deadline),
            Patience::Operator => Some(self.deadline + CONNECT_TIMEOUT),
        };
        // This is not Tokio's reading, which a test may have paused.
        let deadline = patience.map(|patience| (std::time::Instant::now() + patience).into());
        self.unhurried.hurry(key, Some(Message::Command(command, deadline)), &self.inbox);
    }

    fn hurry(&self, key: RemoteKey) {
        self.unhurried.hurry(key, None, &self.inbox);
    }

    fn in_a_second(&self, job: Job) {
        _ = self.inbox.send(Message::InASecond(job));
    }

    fn flush(&self) -> Wait<Result<(), StoreError>> {
        let inbox = self.inbox.clone();
        Box::pin(async move {
            // Replies can queue refunds, so flush twice.
            for _ in 0..2 {
                let (sender, mut errors) = mpsc::unbounded_channel();
                inbox.send(Message::Flush(sender)).map_err(|_| StoreError::stopped())?;
                errors.recv().await.map_or(Ok(()), Err)?;
            }
            Ok(())
        })
    }
}

impl LinkThread {
    pub(super) async fn ready(&self) -> Result<(), StoreError> {
        let (sender, answer) = oneshot::channel();
        _ = self.inbox.send(Message::Ready(sender));
        answer.await.unwrap_or_else(|_| Err(StoreError::stopped()))
    }

    /// Waits a moment for the thread to send what is left.
    pub(super) fn stop(&mut self) {
        _ = self.inbox.send(Message::Stop);
        // A command can hold the last clone of the store, and be dropped on the thread itself.
        if let Some(thread) = self.thread.take_if(|it| it.thread().id() != thread::current().id()) {
            _ = thread.join();
        }
    }
}
