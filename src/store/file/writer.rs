//! The thread that writes changes to the file.

use std::{
    io,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::database::{Changes, UsageFile};
use crate::{
    error::StoreError,
    store::memory::Memory,
    util::{clock::Clock, log, metrics::Health},
};

/// Leaves most of the promised second for the write itself.
const INTERVAL: Duration = Duration::from_millis(200);

type Waiter = (Extent, oneshot::Sender<Result<(), StoreError>>);

/// How much a write takes in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum Extent {
    /// The caps, credits and locks that have changed.
    Durable,
    /// Those, and every window and bucket.
    Everything,
}

pub(super) struct Writer {
    /// Closing this tells the thread to write what is left and stop.
    requests: Option<mpsc::Sender<Waiter>>,
    thread: Option<JoinHandle<()>>,
}

struct Work {
    file: UsageFile,
    memory: Arc<Memory>,
    clock: Clock,
    /// Kept until a write succeeds.
    changes: Changes,
    /// How many names the store had when they were last taken.
    names: usize,
    is_failing: bool,
    health: Health,
}

impl Writer {
    pub(super) fn spawn(file: UsageFile, memory: Arc<Memory>, clock: Clock) -> io::Result<Self> {
        let (requests, inbox) = mpsc::channel();
        let work = Work {
            file,
            memory,
            clock,
            changes: Changes::default(),
            names: 0,
            is_failing: false,
            health: Health::new("file"),
        };
        let thread = thread::Builder::new()
            .name("tower-quota-file".into())
            .spawn(|| log::on_store_thread(|| work.run(inbox)))?;
        Ok(Self { requests: Some(requests), thread: Some(thread) })
    }

    /// Waits until every change made so far is on the disk.
    pub(super) async fn write(&self, extent: Extent) -> Result<(), StoreError> {
        let (waiter, written) = oneshot::channel();
        if let Some(requests) = &self.requests {
            _ = requests.send((extent, waiter));
        }
        written
            .await
            .unwrap_or_else(|_| Err(StoreError::new("the usage file's writer has stopped")))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.requests = None;
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

impl Work {
    fn run(mut self, inbox: mpsc::Receiver<Waiter>) {
        let mut last_write = Instant::now();
        loop {
            let first = inbox.recv_timeout(INTERVAL.saturating_sub(last_write.elapsed()));
            let is_last = matches!(first, Err(RecvTimeoutError::Disconnected));
            // All who are waiting now share one write.
            let waiters: Vec<_> = first.into_iter().chain(inbox.try_iter()).collect();
            last_write = Instant::now();
            let has_rates = is_last || waiters.iter().any(|waiter| waiter.0 == Extent::Everything);
            let outcome = self.write(has_rates);
            for (_, waiter) in waiters {
                _ = waiter.send(outcome.clone());
            }
            if is_last {
                return;
            }
        }
    }

    fn write(&mut self, has_rates: bool) -> Result<(), StoreError> {
        self.memory.take_changes(self.clock.now(), |id, record| {
            _ = self.changes.records.insert(id.to_bits(), record)
        });
        if let Some(names) = self.memory.names.if_more_than(self.names) {
            (self.names, self.changes.names) = (names.len(), names);
        }
        if self.changes.records.is_empty()
            && self.changes.names.is_empty()
            && !has_rates
            && !self.is_failing
        {
            return Ok(());
        }
        let start = Instant::now();
        let mut rates = self.memory.snapshot(self.clock.now());
        let outcome = self.file.write(&self.changes, has_rates.then_some(&mut rates));
        self.health.latency.record(start.elapsed());
        self.health.errors.increment(u64::from(outcome.is_err()));
        self.health.set_down(outcome.is_err().into());
        match (&outcome, self.is_failing) {
            (Err(error), false) => {
                let error = error.clone();
                log::emit(
                    move || tracing::error!(target: "tower_quota", "{error}; caps and credits refuse until it can be written"),
                );
            }
            (Ok(()), true) => log::emit(
                move || tracing::info!(target: "tower_quota", "the usage file is being written again"),
            ),
            _ => {}
        }
        self.is_failing = outcome.is_err();
        self.memory.set_can_persist(outcome.is_ok());
        outcome.inspect(|()| self.changes = Changes::default())
    }
}

/// Should the thread ever panic, usage must not go on being taken and never written.
impl Drop for Work {
    fn drop(&mut self) {
        self.memory.set_can_persist(false);
    }
}
