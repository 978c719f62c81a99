//! The thread that talks to Redis.
//!
//! It has a runtime of its own. So `Drop` can hand it work, leases are renewed while handlers block,
//! and a busy service is not taken for a slow Redis.
//!
//! The [`driver`] keeps a [`queue`] for each key and a [`node`] for each server. Tasks do the I/O, and
//! report to the driver's inbox as callers do.

mod connection;
mod driver;
mod flight;
mod leases;
mod node;
mod queue;
mod topology;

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
use self::{connection::Connection, driver::Driver, flight::Landing, topology::Layout};
use super::{Section, Settings, commands::Command, section::Key};
use crate::{KeyDigest, StoreError};

/// For a connection and its handshake.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Link {
    inbox: Inbox,
    is_down: Arc<AtomicBool>,
}

/// Dropping it waits a moment for the thread to send what is left.
pub(super) struct LinkThread {
    inbox: Inbox,
    thread: Option<JoinHandle<()>>,
}

type Inbox = mpsc::UnboundedSender<Message>;

enum Message {
    /// With no `deadline` nobody waits for it, and it is kept through an outage.
    Command {
        section: Arc<Section>,
        key: Key,
        command: Box<dyn Command>,
        deadline: Option<Instant>,
    },
    Release {
        key: KeyDigest,
        scope: KeyDigest,
    },
    /// Hears of any error, and is dropped once all that came before it is done.
    Flush(mpsc::UnboundedSender<StoreError>),
    Ready(oneshot::Sender<Result<(), StoreError>>),
    Stop,
    Layout(Result<Layout, StoreError>),
    Connection {
        node: usize,
        outcome: Result<Box<Connection>, StoreError>,
    },
    Landing(Box<Landing>),
}

impl Link {
    pub(super) fn start(settings: Arc<Settings>) -> io::Result<(Self, LinkThread)> {
        let (inbox, messages) = mpsc::unbounded_channel();
        let link = Self { inbox: inbox.clone(), is_down: Arc::default() };
        let (own_inbox, is_down) = (inbox.clone(), Arc::clone(&link.is_down));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let thread = thread::Builder::new().name("tower-quota-redis".into()).spawn(move || {
            runtime
                .block_on(async { Driver::new(settings, own_inbox, is_down).run(messages).await });
            // A name lookup cannot be cancelled, and is not worth waiting for.
            runtime.shutdown_background();
        })?;
        Ok((link, LinkThread { inbox, thread: Some(thread) }))
    }

    /// Whether no server is worth asking. If only some are down, their keys' commands fail at once.
    #[inline]
    pub(super) fn is_down(&self) -> bool {
        self.is_down.load(Relaxed)
    }

    pub(super) fn send(
        &self,
        section: &Arc<Section>,
        key: Key,
        command: Box<dyn Command>,
        patience: Option<Duration>,
    ) {
        // Not Tokio's reading, which a test may have paused.
        let deadline = patience.map(|patience| (std::time::Instant::now() + patience).into());
        _ = self.inbox.send(Message::Command {
            section: Arc::clone(section),
            key,
            command,
            deadline,
        });
    }

    /// Frees one of this instance's slots under the limit with this `scope`.
    pub(super) fn release(&self, key: Key, scope: KeyDigest) {
        _ = self.inbox.send(Message::Release { key: key.id, scope });
    }

    pub(super) async fn flush(&self) -> Result<(), StoreError> {
        // The second is for what the answers to the first call for, such as a lost charge's refund.
        for _ in 0..2 {
            let (sender, mut errors) = mpsc::unbounded_channel();
            self.inbox.send(Message::Flush(sender)).map_err(|_| stopped())?;
            errors.recv().await.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    pub(super) async fn ready(&self) -> Result<(), StoreError> {
        let (sender, answer) = oneshot::channel();
        _ = self.inbox.send(Message::Ready(sender));
        answer.await.unwrap_or_else(|_| Err(stopped()))
    }
}

pub(super) fn stopped() -> StoreError {
    StoreError("the thread that talks to Redis has stopped".into())
}

impl Drop for LinkThread {
    fn drop(&mut self) {
        _ = self.inbox.send(Message::Stop);
        // A command can hold the last clone of the store, and be dropped on the thread itself.
        if let Some(thread) = self.thread.take_if(|it| it.thread().id() != thread::current().id()) {
            _ = thread.join();
        }
    }
}
