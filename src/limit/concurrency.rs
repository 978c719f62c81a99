//! The limit on requests in flight.

use super::{Algorithm, Arithmetic, Class, Fit, Moment, Options, Shape, checked_count};
use crate::{
    error::BuildError,
    util::time::{SECOND, Tick},
};

/// At most `limit` requests in flight for each key. One more is refused at once.
///
/// A request holds its slot until its response body ends or is dropped. An error, a panic or a
/// caller who hangs up frees it too.
///
/// ```
/// let limit = tower_quota::Concurrency::new(50);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Concurrency {
    limit: u64,
    pub(super) options: Options,
}

impl Concurrency {
    /// Gives each key `limit` slots. A limit of 0 refuses everything.
    pub fn new(limit: u64) -> Self {
        Self { limit, options: Options::default() }
    }

    pub(super) fn checked(&self) -> Result<(Algorithm, Shape), BuildError> {
        let slots = Slots(checked_count("Concurrency limit", self.limit)?);
        Ok((Algorithm::Slots(slots), Shape::untimed("concurrency")))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Slots(pub(crate) u64);

impl Arithmetic for Slots {
    type State = u64;

    const UNUSED: u64 = 0;
    const CLASS: Class = Class::Concurrency;

    #[inline]
    fn capacity(&self, _: &u64) -> u64 {
        self.0
    }

    /// Nobody knows when a slot will be freed, so the wait is only a hint.
    #[inline]
    fn check(&self, &held: &u64, _: Moment, slots: u64) -> Fit {
        if held + slots <= self.0 { Fit::Now } else { Fit::After(SECOND) }
    }

    #[inline]
    fn commit(&self, held: &mut u64, _: Moment, slots: u64) {
        *held += slots;
    }

    fn refund(&self, held: &mut u64, _: Moment, _: Moment, slots: u64) {
        *held = held.saturating_sub(slots);
    }

    /// This is not usage, and stays.
    fn reset(&self, _: &mut u64, _: Moment) {}

    fn expires_at(&self, &held: &u64, _: Moment) -> Tick {
        Tick(if held == 0 { 0 } else { u64::MAX })
    }

    #[inline]
    fn used(&self, &held: &u64, _: Moment) -> u64 {
        held
    }
}
