//! Writing to the log, which is the user's code and may block, panic or be flooded.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::util::{
    time::{Micros, Tick},
    worker::Worker,
};

/// Writes the events of stores' threads. If the log is blocked, those past the backlog are dropped.
static WRITER: Worker = Worker::new("tower-quota-log", 256);

thread_local! {
    /// On a store's thread, which every request depends on: whether it has logged anything.
    static STORE_THREAD: Cell<Option<bool>> = const { Cell::new(None) };
}

/// Writes an event on a request's own thread. No lock that other requests need may be held.
pub(crate) fn guard(write: impl FnOnce()) {
    _ = catch_unwind(AssertUnwindSafe(write));
}

/// Writes an event from any thread.
pub(crate) fn emit(write: impl FnOnce() + Send + 'static) {
    if STORE_THREAD.get().is_some() {
        STORE_THREAD.set(Some(true));
        WRITER.send(Box::new(write));
    } else {
        guard(write);
    }
}

/// Runs the work of a store's thread, and then gives the log a second to take its last events.
#[cfg(any(feature = "persist", feature = "redis"))]
pub(crate) fn on_store_thread(work: impl FnOnce()) {
    STORE_THREAD.set(Some(false));
    work();
    if STORE_THREAD.get() == Some(true) {
        WRITER.wait_a_moment();
    }
}

/// Allows a few lines at once, and then one for each interval.
#[derive(Debug)]
pub(crate) struct LogBudget {
    burst: u64,
    interval: Micros,
    /// When the lines written so far will have been paid for.
    paid_at: AtomicU64,
}

impl LogBudget {
    pub(crate) fn new(burst: u64, interval: Micros) -> Self {
        Self { burst, interval, paid_at: AtomicU64::new(0) }
    }

    /// Takes one line from the budget. While it is spent, this only reads shared memory.
    pub(crate) fn take(&self, now: Tick) -> bool {
        let ceiling = now.plus(self.burst * self.interval);
        let spend = |paid_at| {
            let paid_at = now.max(Tick(paid_at)).plus(self.interval);
            (paid_at <= ceiling).then_some(paid_at.0)
        };
        self.paid_at.try_update(Relaxed, Relaxed, spend).is_ok()
    }
}
