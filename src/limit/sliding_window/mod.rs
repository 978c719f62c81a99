//! The sliding window.
//!
//! Hits that come close together share a batch, which leaves the window with the latest of them.
//! So no hit leaves early, and a window holds about 3,600 batches whatever its limit.

mod log;

use std::time::Duration;

use self::log::Log;
use super::{
    Fit, Moment, Options, Terms, add_units, checked_count,
    rule::{Algorithm, Arithmetic},
};
use crate::{
    BuildError,
    error::checked_period,
    time::{MILLISECOND, Micros, Tick},
};

const BATCHES_PER_WINDOW: u64 = 3_600;

/// At most `limit` in any stretch of time as long as `window`, and never one more.
///
/// Each hit counts for one window and then comes back, so there is no moment at which everything
/// resets. It may come back late by `window / 3600` or 1 ms, whichever is longer, but never early.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::SlidingWindow;
///
/// let limit = SlidingWindow::new(10_000, Duration::from_secs(3_600)).name("hourly");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SlidingWindow {
    limit: u64,
    window: Duration,
    pub(super) options: Options,
}

impl SlidingWindow {
    /// Admits `limit` in the trailing `window`. A limit of 0 refuses everything.
    pub fn new(limit: u64, window: Duration) -> Self {
        Self { limit, window, options: Options::default() }
    }

    pub(super) fn checked(&self) -> Result<(Algorithm, Terms), BuildError> {
        let window =
            Window::new(self.limit, self.window, ("SlidingWindow limit", "SlidingWindow window"))?;
        Ok((Algorithm::Window(window), Terms::timed("window", self.limit, self.window)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Window {
    pub(super) limit: u64,
    pub(super) length: Micros,
    /// How long a batch stays open after its first hit.
    pub(super) slack: u32,
}

/// A key's hits. Most keys have one batch, which needs no allocation.
#[derive(Debug)]
pub(crate) enum Hits {
    Recent(OpenBatch),
    Spread(Box<Spread>),
}

#[derive(Debug)]
pub(crate) struct Spread {
    open: OpenBatch,
    closed: Log,
}

/// The newest batch. Packed, so that a key takes 48 bytes of the memory store.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(4))]
pub(crate) struct OpenBatch {
    last: Tick,
    units: u64,
    /// The time from its first hit to its last.
    span: u32,
}

impl Window {
    /// `settings` are the names that the user knows `limit` and `length` by.
    pub(super) fn new(
        limit: u64,
        length: Duration,
        settings: (&'static str, &'static str),
    ) -> Result<Self, BuildError> {
        let limit = checked_count(settings.0, limit)?;
        let length = checked_period(settings.1, length)?;
        let slack = (length / BATCHES_PER_WINDOW).max(MILLISECOND);
        Ok(Self { limit, length, slack: u32::try_from(slack).unwrap_or(u32::MAX) })
    }

    fn open_batch(&self, hits: &mut Hits, now: Tick, cost: u64) {
        let open = OpenBatch { last: now, units: add_units(0, cost), span: 0 };
        if hits.units() == 0 || self.has_expired(hits.latest(), now) {
            *hits = Hits::Recent(open);
            return;
        }
        let OpenBatch { last, units, .. } = std::mem::replace(hits.open_mut(), open);
        match hits {
            Hits::Recent(_) => {
                *hits = Hits::Spread(Box::new(Spread { open, closed: Log::new(last, units) }));
            }
            Hits::Spread(spread) => {
                spread.closed.push(last, units);
                spread.closed.forget(|at| self.has_expired(at, now));
            }
        }
    }

    #[inline]
    fn has_expired(&self, hit: Tick, now: Tick) -> bool {
        now.since(hit) >= self.length
    }
}

impl Arithmetic for Window {
    type Usage = Hits;

    #[inline]
    fn latest(&self, usage: &Hits) -> Tick {
        usage.latest()
    }

    #[inline]
    fn capacity(&self, _: &Hits) -> u64 {
        self.limit
    }

    #[inline]
    fn check(&self, hits: &Hits, Moment { tick: now, .. }: Moment, cost: u64) -> Fit {
        // This counts expired batches too. They are the first to leave, and take no waiting.
        let excess = hits.units().saturating_add(cost).saturating_sub(self.limit);
        if excess == 0 {
            return Fit::Now;
        }
        let last_to_leave = hits.closed().and_then(|log| log.time_of_unit(excess));
        Fit::after(last_to_leave.unwrap_or(hits.latest()).plus(self.length).since(now))
    }

    #[inline]
    fn commit(&self, hits: &mut Hits, Moment { tick: now, .. }: Moment, cost: u64) {
        let open = hits.open_mut();
        let span = now.since(open.last) + Micros::from(open.span);
        if span < self.slack.into() && open.units > 0 && !self.has_expired(open.last, now) {
            *open = OpenBatch { last: now, units: add_units(open.units, cost), span: span as u32 };
        } else {
            self.open_batch(hits, now, cost);
        }
    }

    /// Takes `units` out of the batch that was charged at `stamp`, if that still counts.
    fn refund(
        &self,
        hits: &mut Hits,
        Moment { tick: now, .. }: Moment,
        Moment { tick: stamp, .. }: Moment,
        units: u64,
    ) {
        if self.has_expired(stamp, now) {
            return;
        }
        let open = hits.open_mut();
        if stamp.plus(open.span.into()) >= { open.last } {
            open.units = open.units.saturating_sub(units);
        } else if let Hits::Spread(spread) = hits {
            spread.closed.take(stamp..stamp.plus(self.slack.into()), units);
        }
    }

    fn expires_at(&self, hits: &Hits, _: Moment) -> Tick {
        match hits.units() {
            0 => hits.latest(),
            _ => hits.latest().plus(self.length),
        }
    }

    #[inline]
    fn used(&self, hits: &Hits, Moment { tick: now, .. }: Moment) -> u64 {
        if self.has_expired(hits.latest(), now) {
            return 0;
        }
        let expired = hits.closed().map(|log| log.units_while(|at| self.has_expired(at, now)));
        hits.units() - expired.unwrap_or(0)
    }
}

impl Hits {
    pub(super) const NONE: Self = Self::Recent(OpenBatch { last: Tick(0), units: 0, span: 0 });

    #[inline]
    pub(super) fn latest(&self) -> Tick {
        match self {
            Self::Recent(open) => open.last,
            Self::Spread(spread) => spread.open.last,
        }
    }

    #[inline]
    pub(super) fn heap_bytes(&self) -> usize {
        self.closed().map_or(0, |log| size_of::<Spread>() + log.heap_bytes())
    }

    /// All that is recorded, expired or not.
    #[inline]
    fn units(&self) -> u64 {
        match self {
            Self::Recent(open) => open.units,
            Self::Spread(spread) => spread.closed.units().saturating_add(spread.open.units),
        }
    }

    #[inline]
    fn open_mut(&mut self) -> &mut OpenBatch {
        match self {
            Self::Recent(open) => open,
            Self::Spread(spread) => &mut spread.open,
        }
    }

    #[inline]
    fn closed(&self) -> Option<&Log> {
        match self {
            Self::Recent(_) => None,
            Self::Spread(spread) => Some(&spread.closed),
        }
    }
}
