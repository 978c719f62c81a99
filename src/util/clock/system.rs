//! The operating system's clocks, at the price of a CPU counter.
//!
//! The counter takes less than half the time to read, but it drifts and can differ between cores.
//! So each thread trusts it only for a moment after asking the operating system.

use std::{
    cell::Cell,
    sync::LazyLock,
    time::{Instant, SystemTime},
};

use crate::util::time::{Micros, Now, Tick};

/// How long the counter is trusted, and so the most that a bad counter can be wrong by.
const TRUSTED_FOR: Micros = 100;

/// Ticks start at the date, so that there is one for a moment before this process, too.
static ORIGIN: LazyLock<(Instant, Tick)> = LazyLock::new(|| (Instant::now(), Tick(unix_time())));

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
    let (started, first_tick) = *ORIGIN;
    let now =
        Now { tick: first_tick.plus(started.elapsed().as_micros() as Micros), unix: unix_time() };
    ANCHOR.set((count, now));
    now
}

pub(crate) fn unix_time() -> Micros {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as Micros
}
