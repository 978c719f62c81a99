//! Where the time comes from.

mod manual;
mod system;

use std::time::Duration;

pub use self::manual::ManualClock;
use self::system::SystemClock;
#[cfg(feature = "redis")]
pub(crate) use self::system::unix_time;
use crate::time::{Now, Tick};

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
        match self {
            Self::System(clock) => {
                let left = Duration::from_micros(deadline.since(clock.now().tick));
                tokio::time::timeout(left, future).await.ok()
            }
            Self::Manual(clock) => clock.timeout_at(deadline, future).await,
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
