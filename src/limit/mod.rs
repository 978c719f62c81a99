//! The arithmetic of each kind of limit, and of counting failures.
//!
//! Nothing here knows of HTTP, clocks or locks. Each operation is given a key's state and the
//! time, which must not be earlier than [`Arithmetic::latest`].

mod algorithm;
mod concurrency;
mod credits;
mod failures;
mod fixed_window;
mod options;
mod period;
mod sliding_window;
mod token_bucket;
mod usage_cap;

use std::{sync::Arc, time::Duration};

pub(crate) use self::{
    algorithm::{Algorithm, Arithmetic, Class, Fit, Spending, Usage, each_kind, room},
    concurrency::Slots,
    credits::{Balance, Prepaid, Transfer},
    failures::{Access, Change, FailureRule, Failures, LockHistory},
    fixed_window::{Fixed, Opening},
    options::Options,
    period::{Cap, PeriodUsage},
    sliding_window::{Hits, Window},
    token_bucket::{Bucket, Debt},
};
pub use self::{
    concurrency::Concurrency, credits::Credits, fixed_window::FixedWindow, options::Limit,
    sliding_window::SlidingWindow, token_bucket::TokenBucket, usage_cap::UsageCap,
};
use crate::{
    error::BuildError,
    util::time::{MINUTE, Micros, Now, Tick},
};

/// The largest count, burst or balance: the most that the IETF header fields can carry.
pub(crate) const MAX_COUNT: u64 = 999_999_999_999_999;

/// Usage stops here, so that no overdraft can overflow a sum of counts.
pub(crate) const MAX_USED: u64 = 2 * MAX_COUNT;

/// State that is further ahead of the clock than this shows that the clock has stepped back, and not
/// only that a thread was kept waiting after it read the time.
pub(crate) const CLOCK_SLACK: Micros = MINUTE;

/// A time, and where one key's months begin.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Moment {
    pub(crate) tick: Tick,
    pub(crate) unix: Micros,
    /// The key's own billing day, if it has one.
    pub(crate) billing_day: Option<u8>,
    /// Whether a charge moves the end of the current period to that day.
    pub(crate) moves_period: bool,
}

impl Moment {
    #[inline]
    pub(crate) fn new(Now { tick, unix }: Now, billing_day: Option<u8>) -> Self {
        Self { tick, unix, billing_day, moves_period: billing_day.is_some() }
    }

    /// For limits that have no use for the date.
    #[inline]
    pub(crate) fn at(tick: Tick) -> Self {
        Self { tick, ..Self::default() }
    }

    /// Returns another time for the same key.
    #[inline]
    pub(crate) fn moved_to(self, Now { tick, unix }: Now) -> Self {
        Self { tick, unix, ..self }
    }

    /// Is for a reading, and for a request whose billing day may be out of date by now.
    #[inline]
    pub(crate) fn leaving_period(self) -> Self {
        Self { moves_period: false, ..self }
    }

    #[inline]
    pub(crate) fn not_before(self, tick: Tick) -> Self {
        Self { tick: self.tick.max(tick), ..self }
    }
}

impl From<Moment> for Now {
    fn from(Moment { tick, unix, .. }: Moment) -> Self {
        Self { tick, unix }
    }
}

/// A limit's kind and period. Its state means nothing under another shape.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    /// It is like `window-3600s`.
    pub(crate) name: Arc<str>,
    /// The period that the count is for, if it has a fixed length.
    pub(crate) period: Option<Duration>,
}

impl Shape {
    fn timed(kind: &str, period: Duration) -> Self {
        Self { name: format!("{kind}-{}", spell(period)).into(), period: Some(period) }
    }

    fn untimed(name: &str) -> Self {
        Self { name: name.into(), period: None }
    }
}

pub(crate) fn checked_count(setting: &'static str, count: u64) -> Result<u64, BuildError> {
    if count > MAX_COUNT {
        return Err(BuildError::new(setting, format!("{count} is more than {MAX_COUNT}")));
    }
    Ok(count)
}

#[inline]
fn add_units(used: u64, cost: u64) -> u64 {
    used.saturating_add(cost).min(MAX_USED)
}

/// Writes `period` in the largest unit that leaves no fraction: `3600s`, `50ms`.
fn spell(period: Duration) -> String {
    let nanos = period.as_nanos();
    let (size, unit) = [(1_000_000_000, "s"), (1_000_000, "ms"), (1_000, "us")]
        .into_iter()
        .find(|&(size, _)| nanos.is_multiple_of(size))
        .unwrap_or((1, "ns"));
    format!("{}{unit}", nanos / size)
}
