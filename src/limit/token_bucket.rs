//! The token bucket.

use std::time::Duration;

use super::{
    Algorithm, Arithmetic, Class, Fit, MAX_COUNT, Moment, Options, Shape, Usage, checked_count,
};
use crate::{
    error::{BuildError, MAX_PERIOD, checked_period},
    util::time::{CENTURY, Micros, Tick},
};

/// A steady rate, with room for a burst.
///
/// The bucket starts full and refills continuously. In any time `t` it admits at most
/// `burst + rate × t`, and it does not drift at any rate.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::TokenBucket;
///
/// // 20 a second, and up to 100 at once after a pause.
/// let limit = TokenBucket::new(20, Duration::from_secs(1)).burst(100);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TokenBucket {
    count: u64,
    period: Duration,
    burst: u64,
    pub(super) options: Options,
}

impl TokenBucket {
    /// Refills `count` tokens in each `period`. A count of 0 refuses everything.
    pub fn new(count: u64, period: Duration) -> Self {
        Self { count, period, burst: count, options: Options::default() }
    }

    /// Sets how many tokens the bucket holds. The default is the count.
    pub fn burst(self, burst: u64) -> Self {
        Self { burst, ..self }
    }

    pub(super) fn checked(&self) -> Result<(Algorithm, Shape), BuildError> {
        let bucket = Bucket::new(self.count, self.period, self.burst)?;
        Ok((Algorithm::Bucket(bucket), Shape::timed("bucket", self.period)))
    }
}

/// Counts in parts of a token, sized so that every microsecond refills a whole number of them.
/// Nothing is ever rounded, so nothing drifts.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Bucket {
    pub(crate) count: u64,
    /// Whether a part stands for a nanosecond, and not a microsecond.
    pub(crate) is_in_nanos: bool,
    pub(crate) burst: u64,
    pub(crate) parts_per_token: u64,
    pub(crate) parts_per_micro: u64,
}

/// The parts that were missing from a full bucket at one moment.
///
/// It is packed, with a 96-bit number, to keep the memory store small.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(4))]
pub(crate) struct Debt {
    at: Tick,
    low: u64,
    high: u32,
}

impl Bucket {
    fn new(count: u64, period: Duration, burst: u64) -> Result<Self, BuildError> {
        let count = checked_count("TokenBucket count", count)?;
        let burst = checked_count("TokenBucket burst", burst)?;
        let micros = checked_period("TokenBucket period", period)?;
        let (parts_per_token, parts_per_micro) = match period.as_nanos() as u64 {
            nanos if nanos.is_multiple_of(1_000) => (micros, count),
            nanos @ ..=MAX_PERIOD => (nanos, checked_count("TokenBucket count", count * 1_000)?),
            _ => {
                let problem = format!("one as long as {period:?} must be whole microseconds");
                return Err(BuildError::new("TokenBucket period", problem));
            }
        };
        let burst = if count == 0 { 0 } else { burst };
        let is_in_nanos = parts_per_token != micros;
        let bucket = Self {
            count,
            is_in_nanos,
            burst,
            parts_per_token,
            parts_per_micro: parts_per_micro.max(1),
        };
        if bucket.time_to_refill(bucket.parts(burst)) >= CENTURY {
            let problem = format!("{burst} tokens would take a century to refill");
            return Err(BuildError::new("TokenBucket burst", problem));
        }
        Ok(bucket)
    }

    /// Returns this bucket at another `count`, with its burst in proportion.
    pub(super) fn rescaled(&self, count: u64) -> Self {
        let burst = match self.count {
            0 => count,
            usual => div_ceil(u128::from(self.burst) * u128::from(count), usual),
        };
        let parts_per_micro = if self.is_in_nanos { count * 1_000 } else { count };
        let parts_per_micro = parts_per_micro.clamp(1, MAX_COUNT);
        Self { count, burst: burst.min(MAX_COUNT), parts_per_micro, ..*self }
    }

    pub(super) fn time_to_earn(&self, tokens: u64) -> Micros {
        self.time_to_refill(self.parts(tokens))
    }

    #[inline]
    fn owed(&self, debt: &Debt, now: Tick) -> u128 {
        debt.parts().saturating_sub(self.refill(now.since(debt.latest())))
    }

    #[inline]
    pub(crate) fn parts(&self, tokens: u64) -> u128 {
        u128::from(tokens) * u128::from(self.parts_per_token)
    }

    #[inline]
    fn refill(&self, time: Micros) -> u128 {
        u128::from(time) * u128::from(self.parts_per_micro)
    }

    #[inline]
    fn time_to_refill(&self, parts: u128) -> Micros {
        div_ceil(parts, self.parts_per_micro).min(CENTURY)
    }
}

impl Arithmetic for Bucket {
    type State = Debt;

    const UNUSED: Debt = Debt { at: Tick(0), low: 0, high: 0 };
    const CLASS: Class = Class::Rate;

    #[inline]
    fn latest(&self, usage: &Debt) -> Tick {
        usage.latest()
    }

    #[inline]
    fn capacity(&self, _: &Debt) -> u64 {
        self.burst
    }

    #[inline]
    fn check(&self, debt: &Debt, now: Moment, cost: u64) -> Fit {
        match (self.owed(debt, now.tick) + self.parts(cost)).saturating_sub(self.parts(self.burst))
        {
            0 => Fit::Now,
            excess => Fit::After(self.time_to_refill(excess)),
        }
    }

    #[inline]
    fn commit(&self, debt: &mut Debt, now: Moment, cost: u64) {
        *debt = Debt::new(now.tick, self.owed(debt, now.tick) + self.parts(cost));
    }

    /// What has refilled since the charge may be those very tokens, so it is not given twice.
    fn refund(&self, debt: &mut Debt, now: Moment, stamp: Moment, units: u64) {
        let due = self.parts(units).saturating_sub(self.refill(now.tick.since(stamp.tick)));
        *debt = Debt::new(now.tick, self.owed(debt, now.tick).saturating_sub(due));
    }

    fn period(&self) -> Micros {
        self.time_to_earn(self.burst)
    }

    fn step_back(&self, debt: &mut Debt, now: Tick) {
        debt.at = now;
    }

    fn align(&self, debt: &mut Debt, now: Moment, Usage { used, rises_in, .. }: Usage) {
        let owed = self.parts(used.min(self.burst).saturating_sub(1)) + self.refill(rises_in);
        *debt = Debt::new(now.tick, owed.min(self.parts(used)));
    }

    fn expires_at(&self, debt: &Debt, _: Moment) -> Tick {
        debt.latest().plus(self.time_to_refill(debt.parts()))
    }

    #[inline]
    fn may_outlast(&self, debt: &Debt, time: Tick) -> bool {
        time <= debt.latest() || self.owed(debt, time) > 0
    }

    #[inline]
    fn used(&self, debt: &Debt, now: Moment) -> u64 {
        div_ceil(self.owed(debt, now.tick), self.parts_per_token)
    }
}

#[inline]
fn div_ceil(parts: u128, divisor: u64) -> u64 {
    // One instruction, where the wide division is a call.
    match u64::try_from(parts) {
        Ok(parts) => parts.div_ceil(divisor),
        Err(_) => u64::try_from(parts.div_ceil(divisor.into())).unwrap_or(u64::MAX),
    }
}

impl Debt {
    /// The largest burst over the longest period takes 95 bits.
    const MAX_PARTS: u128 = (1 << 96) - 1;

    #[inline]
    pub(crate) fn new(at: Tick, parts: u128) -> Self {
        let parts = parts.min(Self::MAX_PARTS);
        Self { at, low: parts as u64, high: (parts >> 64) as u32 }
    }

    #[inline]
    pub(crate) fn parts(&self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }

    #[inline]
    pub(crate) fn latest(&self) -> Tick {
        self.at
    }
}
