//! The operating system's clocks, at the price of a CPU counter.
//!
//! The counter takes less than half the time to read, but it drifts and can differ between cores.
//! So each thread trusts it only for a moment after asking the operating system.

use std::{
    cell::Cell,
    sync::LazyLock,
    time::{Instant, SystemTime},
};

use super::Now;
use crate::time::{Micros, Tick};

/// How long the counter is trusted, and so the most that a bad counter can be wrong by.
const TRUSTED_FOR: Micros = 100;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

thread_local! {
    /// The counter's value when this thread last asked the operating system, and the answer.
    static ANCHOR: Cell<(u64, Now)> = const { Cell::new((u64::MAX, Now { tick: Tick(0), unix: 0 })) };
}

#[derive(Clone, Debug)]
pub(crate) struct SystemClock {
    counter: quanta::Clock,
}

impl SystemClock {
    /// The first call in a process calibrates the counter, which no request should wait for.
    pub(super) fn new() -> Self {
        Self { counter: quanta::Clock::new() }
    }

    #[inline]
    pub(super) fn now(&self) -> Now {
        let count = self.counter.raw();
        let (anchor_count, anchor) = ANCHOR.get();
        let elapsed = self.counter.delta_as_nanos(anchor_count, count) / 1_000;
        if count < anchor_count || elapsed >= TRUSTED_FOR {
            return set_anchor(count);
        }
        Now { tick: anchor.tick.plus(elapsed), unix: anchor.unix + elapsed }
    }
}

#[cold]
fn set_anchor(count: u64) -> Now {
    let now = Now {
        tick: Tick(ORIGIN.elapsed().as_micros() as u64),
        unix: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as Micros,
    };
    ANCHOR.set((count, now));
    now
}
