//! The fixed window.

use std::time::Duration;

use super::{
    Algorithm, Arithmetic, Class, Fit, Moment, Options, Shape, Usage, add_units, checked_count,
};
use crate::{
    error::{BuildError, checked_period},
    util::time::{Micros, Tick},
};

/// At most `limit` in a window that opens at a key's first hit, and then resets all at once.
///
/// It is the simplest to explain, but a caller can spend one window's allowance at its end and the
/// next at its start: twice the limit in a moment. [`SlidingWindow`](crate::SlidingWindow) prevents that.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::FixedWindow;
///
/// let limit = FixedWindow::new(450, Duration::from_secs(15 * 60));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct FixedWindow {
    limit: u64,
    window: Duration,
    pub(super) options: Options,
}

impl FixedWindow {
    /// Admits `limit` in each `window`. A limit of 0 refuses everything.
    pub fn new(limit: u64, window: Duration) -> Self {
        Self { limit, window, options: Options::default() }
    }

    pub(super) fn checked(&self) -> Result<(Algorithm, Shape), BuildError> {
        let fixed = Fixed {
            limit: checked_count("FixedWindow limit", self.limit)?,
            length: checked_period("FixedWindow window", self.window)?,
        };
        Ok((Algorithm::Fixed(fixed), Shape::timed("fixed", self.window)))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fixed {
    pub(crate) limit: u64,
    pub(crate) length: Micros,
}

/// A key's last window. One in which nothing is used is closed, so a refund can undo its opening.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Opening {
    pub(crate) at: Tick,
    pub(crate) used: u64,
}

impl Arithmetic for Fixed {
    type State = Opening;

    const UNUSED: Opening = Opening { at: Tick(0), used: 0 };
    const CLASS: Class = Class::Rate;

    #[inline]
    fn latest(&self, usage: &Opening) -> Tick {
        usage.at
    }

    #[inline]
    fn capacity(&self, _: &Opening) -> u64 {
        self.limit
    }

    #[inline]
    fn check(&self, opening: &Opening, now: Moment, cost: u64) -> Fit {
        if opening.used + cost <= self.limit {
            return Fit::Now;
        }
        Fit::after(self.expires_at(opening, now).since(now.tick))
    }

    #[inline]
    fn commit(&self, opening: &mut Opening, now: Moment, cost: u64) {
        if self.used(opening, now) == 0 {
            *opening = Opening { at: now.tick, used: 0 };
        }
        opening.used = add_units(opening.used, cost);
    }

    fn refund(&self, opening: &mut Opening, _: Moment, stamp: Moment, units: u64) {
        if stamp.tick >= opening.at {
            opening.used = opening.used.saturating_sub(units);
        }
    }

    fn period(&self) -> Micros {
        self.length
    }

    fn step_back(&self, opening: &mut Opening, now: Tick) {
        opening.at = now;
    }

    fn align(&self, opening: &mut Opening, now: Moment, Usage { used, rises_in, .. }: Usage) {
        let age = if used > 0 { self.length.saturating_sub(rises_in) } else { 0 };
        *opening = Opening { at: Tick(now.tick.0.saturating_sub(age)), used: add_units(0, used) };
    }

    #[inline]
    fn expires_at(&self, opening: &Opening, _: Moment) -> Tick {
        opening.at.plus(self.length)
    }

    #[inline]
    fn used(&self, opening: &Opening, now: Moment) -> u64 {
        if now.tick.since(opening.at) < self.length { opening.used } else { 0 }
    }
}
