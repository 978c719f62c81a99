//! Spacing calls evenly, across tasks.

use std::{fmt, time::Duration};

use governor::{
    Quota, RateLimiter,
    clock::{Clock, FakeRelativeClock},
    middleware::NoOpMiddleware,
    nanos::Nanos,
    state::{InMemoryState, NotKeyed},
};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use crate::{BuildError, error::checked_period};

/// Timers fire late. Unless that much is made up for, a fast pace would fall far short of its rate.
const MADE_UP_FOR: Duration = Duration::from_millis(5);

pub(super) struct Pace {
    /// Tokio's lock is fair, so calls go in order, and one that is dropped takes no turn.
    schedule: Mutex<Schedule>,
}

/// Its clock shows when a call was due to go, and not when its timer fired.
struct Schedule {
    limiter: RateLimiter<NotKeyed, InMemoryState, FakeRelativeClock, NoOpMiddleware<Nanos>>,
    origin: Option<Instant>,
}

impl Pace {
    pub(super) fn new(count: u64, period: Duration) -> Result<Self, BuildError> {
        checked_period("pace period", period)?;
        // governor would round down, and so be too fast.
        let interval = (count > 0).then(|| (period.as_nanos() as u64).div_ceil(count));
        let quota = interval.map(Duration::from_nanos).and_then(Quota::with_period);
        let quota = quota.ok_or_else(|| BuildError::new("pace count", "it must be at least 1"))?;
        let limiter = RateLimiter::direct_with_clock(quota, FakeRelativeClock::default());
        Ok(Self { schedule: Mutex::new(Schedule { limiter, origin: None }) })
    }

    pub(super) async fn take_turn(&self) {
        let arrival = Instant::now();
        let Schedule { limiter, origin } = &mut *self.schedule.lock().await;
        let (origin, clock) = (*origin.get_or_insert(arrival), limiter.clock());
        let mut due = arrival.saturating_duration_since(origin);
        loop {
            let shown = due.max(origin.elapsed().saturating_sub(MADE_UP_FOR));
            clock.advance(shown.saturating_sub(clock.now().into()));
            match limiter.check() {
                Ok(()) => return,
                Err(not_until) => due = not_until.earliest_possible().into(),
            }
            sleep_until(origin + due).await;
        }
    }
}

impl fmt::Debug for Pace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pace").finish_non_exhaustive()
    }
}
