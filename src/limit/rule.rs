//! One face for every kind of limit, so that stores need not tell them apart.

use super::{
    Moment, Terms,
    concurrency::Slots,
    credits::{Balance, Prepaid},
    fixed_window::{Fixed, Opening},
    sliding_window::{Hits, Window},
    statuses::Statuses,
    token_bucket::{Bucket, Debt},
    usage_cap::{Cap, PeriodUsage},
};
use crate::{
    KeyDigest,
    digest::Mark,
    time::{Micros, Tick},
};

/// What each kind of limit works out.
pub(super) trait Arithmetic {
    /// What one key has used.
    type Usage;

    /// The most units that can pass at once.
    fn capacity(&self, usage: &Self::Usage) -> u64;

    /// Asked only of a cost that is within the capacity.
    fn check(&self, usage: &Self::Usage, now: Moment, cost: u64) -> Fit;

    /// Charges `cost`, whether or not it fits.
    fn commit(&self, usage: &mut Self::Usage, now: Moment, cost: u64);

    /// Gives back `units` of the charge made at `stamp`.
    fn refund(&self, usage: &mut Self::Usage, now: Moment, stamp: Moment, units: u64);

    /// From when `usage` can be forgotten without changing any answer.
    fn expires_at(&self, usage: &Self::Usage, now: Moment) -> Tick;

    fn used(&self, usage: &Self::Usage, now: Moment) -> u64;

    /// The last moment that `usage` has seen. Time never runs back past it.
    #[inline]
    fn latest(&self, _usage: &Self::Usage) -> Tick {
        Tick(0)
    }

    #[inline(always)]
    fn fit(&self, usage: &Self::Usage, now: Moment, cost: u64) -> Fit {
        // Even a free request counts as one here: a limit of zero refuses everything.
        if cost.max(1) <= self.capacity(usage) { self.check(usage, now, cost) } else { Fit::Never }
    }
}

/// A limit whose settings have been checked.
#[derive(Debug)]
pub(crate) struct Rule {
    pub(crate) name: String,
    /// Keeps this limit's state apart from that of other limits and Layers.
    pub(crate) scope: KeyDigest,
    pub(crate) terms: Terms,
    pub(crate) class: Class,
    pub(crate) is_shadow: bool,
    pub(crate) is_metered: bool,
    /// The HTTP statuses that give the charge back.
    pub(crate) refund_on: Statuses,
    pub(super) algorithm: Algorithm,
    /// One instance's part of this limit, once an outage has called for it.
    #[cfg(feature = "redis")]
    pub(super) share: std::sync::OnceLock<std::sync::Arc<Rule>>,
}

#[derive(Debug)]
pub(super) enum Algorithm {
    Window(Window),
    Bucket(Bucket),
    Fixed(Fixed),
    Slots(Slots),
    Cap(Cap),
    Credits(Prepaid),
}

/// What one key has used of one limit.
#[derive(Debug)]
pub(crate) enum State {
    Window(Hits),
    Bucket(Debt),
    Fixed(Opening),
    Slots(u64),
    Cap(PeriodUsage),
    Credits(Balance),
}

/// The ways in which kinds of limit differ, outside their arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Windows and buckets: the only state that a full store may forget.
    Rate,
    Concurrency,
    Cap,
    Credits,
}

/// When a cost fits. A later answer is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    Now,
    After(Micros),
    /// Not by waiting.
    Never,
}

/// Where a key stands under one limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Standing {
    pub(crate) capacity: u64,
    /// More than the capacity, in an overdraft.
    pub(crate) used: u64,
    /// The time until one more unit is free: zero if all are, and the maximum if time frees none.
    pub(super) rises_in: Micros,
}

/// Evaluates `$body` with `$limit` and `$usage` bound to the concrete algorithm and its state.
macro_rules! with_kind {
    ($rule:expr, $state:expr, |$limit:ident, $usage:ident| $body:expr) => {
        match (&$rule.algorithm, $state) {
            (Algorithm::Window($limit), State::Window($usage)) => $body,
            (Algorithm::Bucket($limit), State::Bucket($usage)) => $body,
            (Algorithm::Fixed($limit), State::Fixed($usage)) => $body,
            (Algorithm::Slots($limit), State::Slots($usage)) => $body,
            (Algorithm::Cap($limit), State::Cap($usage)) => $body,
            (Algorithm::Credits($limit), State::Credits($usage)) => $body,
            _ => unreachable!("the address of a state includes its kind"),
        }
    };
}

impl Rule {
    /// The state of a key that has used nothing.
    pub(crate) fn new_state(&self) -> State {
        match self.algorithm {
            Algorithm::Window(_) => State::Window(Hits::NONE),
            Algorithm::Bucket(_) => State::Bucket(Debt::NONE),
            Algorithm::Fixed(_) => State::Fixed(Opening::NONE),
            Algorithm::Slots(_) => State::Slots(0),
            Algorithm::Cap(_) => State::Cap(PeriodUsage::NONE),
            Algorithm::Credits(_) => State::Credits(Balance::NONE),
        }
    }

    /// The same limit, on the same usage, with another count. Credits have none to change.
    pub(crate) fn with_count(&self, count: u64) -> Self {
        let algorithm = match &self.algorithm {
            Algorithm::Window(window) => Algorithm::Window(Window { limit: count, ..*window }),
            Algorithm::Bucket(bucket) => Algorithm::Bucket(bucket.rescaled(&self.terms, count)),
            Algorithm::Fixed(fixed) => Algorithm::Fixed(Fixed { limit: count, ..*fixed }),
            Algorithm::Slots(_) => Algorithm::Slots(Slots(count)),
            Algorithm::Cap(cap) => Algorithm::Cap(Cap { limit: count, ..cap.clone() }),
            Algorithm::Credits(_) => Algorithm::Credits(Prepaid),
        };
        let terms = Terms { count: self.terms.count.map(|_| count), ..self.terms.clone() };
        Self {
            name: self.name.clone(),
            terms,
            algorithm,
            #[cfg(feature = "redis")]
            share: Default::default(),
            ..*self
        }
    }

    /// The most units that can ever pass at once. Credits have no such bound.
    pub(crate) fn capacity(&self) -> Option<u64> {
        let state = Some(self.new_state()).filter(|_| self.class != Class::Credits)?;
        Some(with_kind!(self, &state, |limit, usage| limit.capacity(usage)))
    }

    /// What a request of this `cost` is charged. It takes one slot, whatever it costs.
    #[inline]
    pub(crate) fn units(&self, cost: u64) -> u64 {
        if self.class == Class::Concurrency { 1 } else { cost }
    }

    #[inline(always)]
    pub(crate) fn check(&self, state: &State, now: Moment, units: u64) -> Fit {
        with_kind!(self, state, |limit, usage| limit.fit(usage, now, units))
    }

    /// `now`, unless the state has seen a later moment.
    #[inline(always)]
    pub(crate) fn present(&self, state: &State, now: Moment) -> Moment {
        now.not_before(with_kind!(self, state, |limit, usage| limit.latest(usage)))
    }

    /// Checks and commits in one step, for a limit that is alone. Returns when, if the cost fits.
    #[inline(always)]
    pub(crate) fn take(&self, state: &mut State, now: Moment, units: u64) -> Option<Tick> {
        with_kind!(self, state, |limit, usage| {
            let now = now.not_before(limit.latest(usage));
            (limit.fit(usage, now, units) == Fit::Now).then(|| {
                limit.commit(usage, now, units);
                now.tick
            })
        })
    }

    #[inline(always)]
    pub(crate) fn commit(&self, state: &mut State, now: Moment, units: u64) {
        with_kind!(self, state, |limit, usage| limit.commit(usage, now, units));
    }

    /// Corrects a charge made at `stamp` by `delta` units. More is charged now, even past the limit.
    pub(crate) fn settle(&self, state: &mut State, now: Moment, stamp: Moment, delta: i64) {
        let units = delta.unsigned_abs();
        if delta.is_positive() {
            self.commit(state, now, units);
        } else {
            with_kind!(self, state, |limit, usage| limit.refund(usage, now, stamp, units));
        }
    }

    pub(crate) fn expires_at(&self, state: &State, now: Moment) -> Tick {
        with_kind!(self, state, |limit, usage| limit.expires_at(usage, now))
    }

    #[inline]
    pub(crate) fn used(&self, state: &State, now: Moment) -> u64 {
        with_kind!(self, state, |limit, usage| limit.used(usage, now))
    }

    #[inline(always)]
    pub(crate) fn standing(&self, state: &State, now: Moment) -> Standing {
        let (capacity, used, one_more) = with_kind!(self, state, |limit, usage| {
            let (capacity, used) = (limit.capacity(usage), limit.used(usage, now));
            (capacity, used, limit.fit(usage, now, capacity.saturating_sub(used) + 1))
        });
        let rises_in = match (self.class, one_more) {
            (Class::Concurrency | Class::Credits, _) => Micros::MAX,
            (_, Fit::After(wait)) => wait,
            (_, Fit::Now | Fit::Never) => 0,
        };
        Standing { capacity, used, rises_in }
    }

    /// `standing` as it would have been with `used` in use. An overdraft puts off the next rise: in
    /// a sliding window, by at most until the overdraft itself leaves.
    pub(crate) fn restated(&self, standing: Standing, used: u64) -> Standing {
        let rises_in = match (&self.algorithm, used.saturating_sub(standing.capacity)) {
            (Algorithm::Bucket(bucket), overdraft @ 1..) => {
                standing.rises_in + bucket.time_to_earn(overdraft)
            }
            (Algorithm::Window(window), 1..) => window.length,
            _ => standing.rises_in,
        };
        Standing { used, rises_in, ..standing }
    }
}

impl Algorithm {
    pub(super) fn class(&self) -> Class {
        match self {
            Self::Window(_) | Self::Bucket(_) | Self::Fixed(_) => Class::Rate,
            Self::Slots(_) => Class::Concurrency,
            Self::Cap(_) => Class::Cap,
            Self::Credits(_) => Class::Credits,
        }
    }
}

impl Class {
    /// Whether its state is money, which a restart must not erase.
    #[inline]
    pub(crate) fn is_durable(self) -> bool {
        matches!(self, Self::Cap | Self::Credits)
    }

    pub(super) fn mark(self) -> Mark {
        match self {
            Self::Rate | Self::Concurrency => Mark::Passing,
            Self::Cap => Mark::Cap,
            Self::Credits => Mark::Credits,
        }
    }
}

impl Fit {
    #[inline]
    pub(super) fn after(wait: Micros) -> Self {
        if wait == 0 { Self::Now } else { Self::After(wait) }
    }
}

impl Standing {
    #[inline]
    pub(crate) fn remaining(&self) -> u64 {
        self.capacity.saturating_sub(self.used)
    }

    /// `None` if it is not time that gives units back.
    #[inline]
    pub(crate) fn rises_in(&self) -> Option<Micros> {
        Some(self.rises_in).filter(|&wait| wait != Micros::MAX)
    }

    #[inline]
    pub(crate) fn room(&self) -> impl Ord + use<> {
        room(self.remaining(), self.rises_in())
    }
}

/// Least for the tightest. Of limits with as little left, the last to rise lets one more pass.
#[inline]
pub(crate) fn room(remaining: u64, rises: Option<u64>) -> impl Ord {
    (remaining, std::cmp::Reverse(rises.unwrap_or(u64::MAX)))
}

impl State {
    /// Forgives what has been used. Held slots and a balance are not usage, and stay.
    pub(crate) fn reset(&mut self, now: Moment) {
        match self {
            Self::Window(hits) => *hits = Hits::NONE,
            Self::Bucket(debt) => *debt = Debt::NONE,
            Self::Fixed(opening) => *opening = Opening::NONE,
            Self::Cap(usage) => usage.reset(now),
            Self::Slots(_) | Self::Credits(_) => {}
        }
    }

    #[inline]
    pub(crate) fn heap_bytes(&self) -> usize {
        match self {
            Self::Window(hits) => hits.heap_bytes(),
            _ => 0,
        }
    }
}
