//! Keeps a flood of events from becoming a flood of log lines.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::util::time::{Micros, Tick};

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
