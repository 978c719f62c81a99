//! Spacing calls evenly, across tasks.

use std::{fmt, sync::OnceLock, time::Duration};

use governor::{
    Quota, RateLimiter,
    clock::Clock,
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed},
};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use crate::error::{BuildError, checked_period};

/// Timers fire late. Unless that much is made up for, a fast pace would fall far short of its rate.
const MADE_UP_FOR: Duration = Duration::from_millis(5);

pub(super) struct Pace {
    /// Tokio's lock is fair, so calls go in order, and one that is dropped takes no turn.
    limiter: Mutex<RateLimiter<NotKeyed, InMemoryState, DueClock, NoOpMiddleware<Duration>>>,
}

/// Tokio's clock from the first call on, but showing when a call was due and not when its timer fired.
#[derive(Default)]
struct DueClock {
    origin: OnceLock<Instant>,
    due: parking_lot::Mutex<Duration>,
}

impl Clock for DueClock {
    type Instant = Duration;

    fn now(&self) -> Duration {
        let elapsed = self.origin.get().map_or(Duration::ZERO, Instant::elapsed);
        elapsed.saturating_sub(MADE_UP_FOR).max(*self.due.lock())
    }
}

impl Pace {
    pub(super) fn new(count: u64, period: Duration) -> Result<Self, BuildError> {
        checked_period("pace period", period)?;
        // governor would round down, and so be too fast.
        let interval = (count > 0).then(|| (period.as_nanos() as u64).div_ceil(count));
        let quota = interval.map(Duration::from_nanos).and_then(Quota::with_period);
        let quota = quota.ok_or_else(|| BuildError::new("pace count", "it must be at least 1"))?;
        Ok(Self { limiter: Mutex::new(RateLimiter::direct_with_clock(quota, DueClock::default())) })
    }

    pub(super) async fn take_turn(&self) {
        let mut due = Instant::now();
        let limiter = self.limiter.lock().await;
        let clock = limiter.clock();
        let origin = *clock.origin.get_or_init(|| due);
        loop {
            let shown = clock.now().max(due.saturating_duration_since(origin));
            *clock.due.lock() = shown;
            match limiter.check() {
                Ok(()) => return,
                Err(not_until) => due = origin + not_until.earliest_possible(),
            }
            sleep_until(due).await;
        }
    }
}

impl fmt::Debug for Pace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pace").finish_non_exhaustive()
    }
}
