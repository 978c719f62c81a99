//! The sliding window.
//!
//! Hits that come close together share a batch, which leaves the window with the latest of them.
//! So no hit leaves early, and a window holds about 3,600 batches whatever its limit.

mod log;

use std::time::Duration;

use self::log::Log;
use super::{
    Algorithm, Arithmetic, Class, Fit, Moment, Options, Shape, Usage, add_units, checked_count,
};
use crate::{
    error::{BuildError, checked_period},
    util::time::{MILLISECOND, Micros, Tick},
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
/// let limit = SlidingWindow::new(10_000, Duration::from_hours(1)).name("hourly");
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

    pub(super) fn checked(&self) -> Result<(Algorithm, Shape), BuildError> {
        let window =
            Window::new(self.limit, self.window, ("SlidingWindow limit", "SlidingWindow window"))?;
        Ok((Algorithm::Window(window), Shape::timed("window", self.window)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub(crate) limit: u64,
    pub(crate) length: Micros,
    /// How long a batch stays open after its first hit.
    pub(crate) slack: u32,
}

/// A key's hits. Most keys have one small batch, which needs no allocation and fits in 16 bytes.
#[derive(Debug)]
pub(crate) enum Hits {
    Recent { last: Tick, units: u16, span: u32 },
    Spread(Box<Spread>),
}

#[derive(Debug)]
pub(crate) struct Spread {
    open: OpenBatch,
    closed: Log,
}

/// The newest batch.
#[derive(Clone, Copy, Debug)]
struct OpenBatch {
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
        let OpenBatch { last, units, .. } = hits.open();
        if hits.units() == 0 || self.has_expired(last, now) {
            *hits = Hits::NONE;
        } else {
            let closed = &mut hits.spread().closed;
            closed.push(last, units);
            closed.forget(|at| self.has_expired(at, now));
        }
        hits.set_open(OpenBatch { last: now, units: add_units(0, cost), span: 0 });
    }

    #[inline]
    fn has_expired(&self, hit: Tick, now: Tick) -> bool {
        now.since(hit) >= self.length
    }
}

impl Arithmetic for Window {
    type State = Hits;

    const UNUSED: Hits = Hits::NONE;
    const CLASS: Class = Class::Rate;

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
        let open = hits.open();
        let span = now.since(open.last) + Micros::from(open.span);
        if span < self.slack.into() && open.units > 0 && !self.has_expired(open.last, now) {
            let units = add_units(open.units, cost);
            hits.set_open(OpenBatch { last: now, units, span: span as u32 });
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
        let open = hits.open();
        if stamp.plus(open.span.into()) >= open.last {
            hits.set_open(OpenBatch { units: open.units.saturating_sub(units), ..open });
        } else if let Hits::Spread(spread) = hits {
            spread.closed.take(stamp..stamp.plus(self.slack.into()), units);
        }
    }

    fn period(&self) -> Micros {
        self.length
    }

    fn step_back(&self, hits: &mut Hits, now: Tick) {
        *hits = Hits::all_at(now, self.used(hits, Moment::at(hits.latest())));
    }

    /// What is new is dated now, in few batches, and what has gone is taken to be the oldest.
    fn align(&self, hits: &mut Hits, now: Moment, Usage { used, .. }: Usage) {
        let (known, slack) =
            (self.used(hits, now), u32::try_from(self.length / 16).unwrap_or(u32::MAX));
        if used > known {
            Self { slack: slack.max(self.slack), ..*self }.commit(hits, now, used - known);
        } else if used < known {
            let gone = hits.units() - used;
            if let Hits::Spread(spread) = hits
                && gone < spread.closed.units()
            {
                spread.closed.drop_oldest(gone);
            } else {
                *hits = Hits::all_at(hits.latest(), used);
            }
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
    pub(super) const NONE: Self = Self::Recent { last: Tick(0), units: 0, span: 0 };

    /// Returns a state in which all of `units` were taken at `last`.
    pub(crate) fn all_at(last: Tick, units: u64) -> Self {
        let mut hits = Self::NONE;
        hits.set_open(OpenBatch { last, units: add_units(0, units), span: 0 });
        hits
    }

    /// Returns the time and the units of each batch, oldest first.
    #[cfg(feature = "persist")]
    pub(crate) fn batches(&self) -> impl Iterator<Item = (Tick, u64)> {
        let OpenBatch { last, units, .. } = self.open();
        self.closed().into_iter().flat_map(Log::batches).chain([(last, units)])
    }

    /// Adds a batch that was saved.
    #[cfg(feature = "persist")]
    pub(crate) fn push_saved(&mut self, at: Tick, units: u64) {
        let OpenBatch { last, units: earlier, .. } = self.open();
        let mut open = OpenBatch { last: at.max(last), units: add_units(0, units), span: 0 };
        if at <= last {
            open.units = add_units(earlier, units);
        } else if earlier > 0 {
            self.spread().closed.push(last, earlier);
        }
        self.set_open(open);
    }

    pub(crate) fn can_coarsen(&self) -> bool {
        self.closed().is_some_and(|log| log.heap_bytes() > 0)
    }

    /// Merges batches into later ones, so that they take less room and come back no sooner.
    pub(crate) fn coarsen(&mut self) {
        if let Self::Spread(spread) = self
            && !spread.closed.coarsen()
        {
            *self = Self::all_at(self.latest(), self.units());
        }
    }

    #[inline]
    pub(crate) fn latest(&self) -> Tick {
        self.open().last
    }

    #[inline]
    pub(crate) fn heap_bytes(&self) -> usize {
        self.closed().map_or(0, |log| size_of::<Spread>() + log.heap_bytes())
    }

    /// Returns all that is recorded, expired or not.
    #[inline]
    pub(crate) fn units(&self) -> u64 {
        self.open().units.saturating_add(self.closed().map_or(0, Log::units))
    }

    #[inline]
    fn open(&self) -> OpenBatch {
        match *self {
            Self::Recent { last, units, span } => OpenBatch { last, units: units.into(), span },
            Self::Spread(ref spread) => spread.open,
        }
    }

    #[inline]
    fn set_open(&mut self, open: OpenBatch) {
        match (&mut *self, u16::try_from(open.units)) {
            (Self::Spread(spread), _) => spread.open = open,
            (_, Ok(units)) => *self = Self::Recent { last: open.last, units, span: open.span },
            (_, Err(_)) => self.spread().open = open,
        }
    }

    #[cold]
    fn spread(&mut self) -> &mut Spread {
        if let Self::Recent { last, .. } = *self {
            *self = Self::Spread(Box::new(Spread { open: self.open(), closed: Log::new(last) }));
        }
        match self {
            Self::Spread(spread) => spread,
            Self::Recent { .. } => unreachable!("it has just been replaced"),
        }
    }

    #[inline]
    fn closed(&self) -> Option<&Log> {
        match self {
            Self::Recent { .. } => None,
            Self::Spread(spread) => Some(&spread.closed),
        }
    }
}
