//! Where the time comes from.

mod manual;
mod system;

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

use futures_timer::Delay;

pub use self::manual::ManualClock;
use self::system::SystemClock;
pub(crate) use self::system::unix_time;
use crate::util::time::{Now, Tick};

#[derive(Clone, Debug)]
pub(crate) enum Clock {
    System(SystemClock),
    Manual(ManualClock),
}

impl Clock {
    pub(crate) fn new(manual: Option<ManualClock>) -> Self {
        manual.map_or_else(|| Self::System(SystemClock::new()), Self::Manual)
    }

    #[inline]
    pub(crate) fn now(&self) -> Now {
        match self {
            Self::System(clock) => clock.now(),
            Self::Manual(clock) => clock.read(),
        }
    }

    /// Runs `future` until `deadline`, and gives `None` if it has not finished by then.
    pub(crate) async fn timeout_at<F: Future>(
        &self,
        deadline: Tick,
        future: F,
    ) -> Option<F::Output> {
        let (mut future, mut passed) = (pin!(future), pin!(self.sleep_until(deadline)));
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => passed.as_mut().poll(cx).map(|()| None),
        })
        .await
    }

    async fn sleep_until(&self, deadline: Tick) {
        match self {
            // Tokio's timer would panic on a runtime that was built without it.
            Self::System(clock) => {
                Delay::new(Duration::from_micros(deadline.since(clock.now().tick))).await;
            }
            Self::Manual(clock) => clock.sleep_until(deadline).await,
        }
    }

    #[cfg(feature = "redis")]
    pub(crate) fn is_manual(&self) -> bool {
        matches!(self, Self::Manual(_))
    }

    pub(crate) fn is_same_as(&self, other: &Clock) -> bool {
        match (self, other) {
            (Self::System(_), Self::System(_)) => true,
            (Self::Manual(one), Self::Manual(other)) => one.is_same_as(other),
            _ => false,
        }
    }
}
