//! A clock that moves only when a test moves it.

use std::time::{Duration, SystemTime};

use tokio::sync::watch;

use crate::util::time::{CENTURY, Now, Tick};

/// 2026-01-01T00:00:00Z.
const START: Duration = Duration::from_secs(1_767_225_600);

/// A clock for testing a policy without sleeping. Clones are the same clock.
///
/// It starts at midnight UTC on 1 January 2026, which is Unix second 1,767,225,600.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{Limiter, ManualClock, SlidingWindow};
///
/// # #[tokio::main] async fn main() -> Result<(), tower_quota::BuildError> {
/// let hour = Duration::from_hours(1);
/// let clock = ManualClock::new();
/// let limiter = Limiter::builder().limit(SlidingWindow::new(1, hour)).clock(&clock).build()?;
///
/// assert!(limiter.check("alice").await.is_ok());
/// assert!(limiter.check("alice").await.is_err());
/// clock.advance(hour);
/// assert!(limiter.check("alice").await.is_ok());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct ManualClock {
    hands: watch::Sender<Hands>,
}

#[derive(Clone, Copy, Debug)]
struct Hands {
    monotonic: Duration,
    wall: Duration,
}

impl ManualClock {
    /// A stopped clock.
    pub fn new() -> Self {
        Self { hands: watch::Sender::new(Hands { monotonic: START, wall: START }) }
    }

    /// Lets `time` pass.
    pub fn advance(&self, time: Duration) {
        self.move_hands(|hand| hand.saturating_add(time));
    }

    /// Steps back by `time`, as a faulty clock would.
    pub fn rewind(&self, time: Duration) {
        self.move_hands(|hand| hand.saturating_sub(time));
    }

    /// Sets the date without letting any time pass, as an administrator or NTP would.
    pub fn set_wall_time(&self, time: SystemTime) {
        let wall = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        self.hands.send_modify(|hands| hands.wall = wall);
    }

    /// The date that the clock shows.
    pub fn wall_time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.read().unix)
    }

    fn move_hands(&self, step: impl Fn(Duration) -> Duration) {
        self.hands.send_modify(|hands| {
            *hands = Hands { monotonic: step(hands.monotonic), wall: step(hands.wall) };
        });
    }

    pub(super) fn read(&self) -> Now {
        self.hands.borrow().read()
    }

    pub(super) async fn sleep_until(&self, deadline: Tick) {
        _ = self.hands.subscribe().wait_for(|hands| hands.read().tick >= deadline).await;
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        self.hands.same_channel(&other.hands)
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Hands {
    fn read(&self) -> Now {
        // Stopping after a thousand centuries leaves room to add any wait.
        let micros = |hand: Duration| hand.as_micros().min((1_000 * CENTURY).into()) as u64;
        Now { tick: Tick(micros(self.monotonic)), unix: micros(self.wall) }
    }
}
