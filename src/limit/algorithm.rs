//! What every kind of limit works out, and one type that stands for any of them.

use super::{Bucket, Cap, Fixed, Moment, Prepaid, Slots, Window};
use crate::{
    limit::MAX_COUNT,
    util::time::{Micros, Tick},
};

/// The arithmetic of one kind of limit.
pub(crate) trait Arithmetic {
    /// What one key has used.
    type State;

    /// The state of a key that has used nothing.
    const UNUSED: Self::State;
    const CLASS: Class;

    /// Returns the most units that can pass at once.
    fn capacity(&self, state: &Self::State) -> u64;

    /// Is asked only of a cost that is within the capacity.
    fn check(&self, state: &Self::State, now: Moment, cost: u64) -> Fit;

    /// Takes `cost`, whether or not it fits. Caps and credits only hold it, until it is spent.
    fn commit(&self, state: &mut Self::State, now: Moment, cost: u64);

    /// Gives back `units` of what was taken at `stamp`.
    fn refund(&self, state: &mut Self::State, now: Moment, stamp: Moment, units: u64);

    /// Returns the time from which `state` can be forgotten without changing any answer.
    fn expires_at(&self, state: &Self::State, now: Moment) -> Tick;

    /// Whether `state` may still matter at `time`. It need only be exact where that is quicker than
    /// [`expires_at`](Self::expires_at).
    #[inline]
    fn may_outlast(&self, _state: &Self::State, _time: Tick) -> bool {
        true
    }

    fn used(&self, state: &Self::State, now: Moment) -> u64;

    /// Forgives what has been used.
    fn reset(&self, state: &mut Self::State, _now: Moment) {
        *state = Self::UNUSED;
    }

    /// Moves the end of the key's period to its billing day, or back from where a wrong clock has put
    /// it. Says whether that changed anything.
    #[inline]
    fn move_period(&self, _state: &mut Self::State, _now: Moment) -> bool {
        false
    }

    /// Returns about how long a rate limit takes to give everything back.
    fn period(&self) -> Micros {
        Micros::MAX
    }

    /// Dates all that is in use `now`, which is before [`latest`](Self::latest).
    fn step_back(&self, _state: &mut Self::State, _now: Tick) {}

    /// Makes a rate limit's `state` agree with the `usage` that a remote store has reported, erring
    /// towards giving units back late.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    fn align(&self, _state: &mut Self::State, _now: Moment, _usage: Usage) {}

    /// Returns the last moment that `state` has seen. Time never runs back past it.
    #[inline]
    fn latest(&self, _state: &Self::State) -> Tick {
        Tick(0)
    }

    #[inline]
    fn fit(&self, state: &Self::State, now: Moment, cost: u64) -> Fit {
        // Even a free request counts as one here: a limit of zero refuses everything.
        if cost.max(1) <= self.capacity(state) { self.check(state, now, cost) } else { Fit::Never }
    }

    #[inline(always)]
    fn usage(&self, state: &Self::State, now: Moment) -> Usage {
        let (capacity, used) = (self.capacity(state), self.used(state, now));
        let rises_in = match (Self::CLASS, self.fit(state, now, capacity.saturating_sub(used) + 1))
        {
            (Class::Concurrency | Class::Credits, _) => Micros::MAX,
            (_, Fit::After(wait)) => wait,
            _ => 0,
        };
        Usage { capacity, used, rises_in }
    }
}

/// A limit's kind and checked numbers.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Algorithm {
    Window(Window),
    Bucket(Bucket),
    Fixed(Fixed),
    Slots(Slots),
    Cap(Cap),
    Credits(Prepaid),
}

/// Evaluates `$body` with `$kind` bound to the concrete [`Arithmetic`] in an [`Algorithm`].
macro_rules! each_kind {
    ($algorithm:expr, |$kind:ident| $body:expr) => {
        match $algorithm {
            $crate::limit::Algorithm::Window($kind) => $body,
            $crate::limit::Algorithm::Bucket($kind) => $body,
            $crate::limit::Algorithm::Fixed($kind) => $body,
            $crate::limit::Algorithm::Slots($kind) => $body,
            $crate::limit::Algorithm::Cap($kind) => $body,
            $crate::limit::Algorithm::Credits($kind) => $body,
        }
    };
}
pub(crate) use each_kind;

/// The ways in which kinds of limit differ, outside their arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Windows and buckets, which are the only state that a full store may forget.
    Rate,
    Concurrency,
    Cap,
    Credits,
}

/// When a cost fits. Of two answers, the greater is the one to give the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    Now,
    /// The store cannot tell, or cannot keep the charge. The arithmetic never answers this.
    Unknown,
    After(Micros),
    /// Waiting cannot help.
    Never,
}

/// Where a key stands under one limit.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub(crate) capacity: u64,
    /// In an overdraft it is more than the capacity.
    pub(crate) used: u64,
    /// The time until one more unit is free: zero if all are, and the maximum if time frees none.
    pub(crate) rises_in: Micros,
}

/// A rise in what a key has finally spent of a cap or a balance. Holds are no part of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spending {
    pub(crate) before: u64,
    pub(crate) after: u64,
    pub(crate) capacity: u64,
    /// Whether it went to the period before the current one.
    pub(crate) is_late: bool,
}

impl Algorithm {
    pub(crate) fn class(&self) -> Class {
        fn class_of<A: Arithmetic>(_: &A) -> Class {
            A::CLASS
        }
        each_kind!(self, |kind| class_of(kind))
    }

    /// Returns the count that the user gave. Credits have none.
    pub(crate) fn count(&self) -> Option<u64> {
        match self {
            Self::Bucket(bucket) => Some(bucket.count),
            _ => self.capacity(),
        }
    }

    /// Returns the most units that can ever pass at once. Credits have no such bound.
    pub(crate) fn capacity(&self) -> Option<u64> {
        fn capacity_of<A: Arithmetic>(kind: &A) -> Option<u64> {
            (A::CLASS != Class::Credits).then(|| kind.capacity(&A::UNUSED))
        }
        each_kind!(self, |kind| capacity_of(kind))
    }

    /// Returns the same limit with another count.
    pub(crate) fn with_count(&self, count: u64) -> Self {
        let limit = count.min(MAX_COUNT);
        match self {
            Self::Window(window) => Self::Window(Window { limit, ..*window }),
            Self::Bucket(bucket) => Self::Bucket(bucket.rescaled(limit)),
            Self::Fixed(fixed) => Self::Fixed(Fixed { limit, ..*fixed }),
            Self::Slots(_) => Self::Slots(Slots(limit)),
            Self::Cap(cap) => Self::Cap(Cap { limit, ..cap.clone() }),
            Self::Credits(_) => Self::Credits(Prepaid),
        }
    }

    /// Returns `usage` as it would have been with `used` in use. An overdraft puts off the next
    /// rise: in a sliding window, by at most until the overdraft itself leaves.
    pub(crate) fn restated(&self, usage: Usage, used: u64) -> Usage {
        let rises_in = match (self, used.saturating_sub(usage.capacity)) {
            (Self::Bucket(bucket), overdraft @ 1..) => {
                usage.rises_in + bucket.time_to_earn(overdraft)
            }
            (Self::Window(window), 1..) => window.length,
            _ => usage.rises_in,
        };
        Usage { used, rises_in, ..usage }
    }
}

impl Class {
    /// Whether its state is money, which a restart must not erase.
    #[inline]
    pub(crate) fn is_durable(self) -> bool {
        matches!(self, Self::Cap | Self::Credits)
    }
}

impl Fit {
    #[inline]
    pub(crate) fn after(wait: Micros) -> Self {
        if wait == 0 { Self::Now } else { Self::After(wait) }
    }
}

impl Usage {
    #[inline]
    pub(crate) fn remaining(&self) -> u64 {
        self.capacity.saturating_sub(self.used)
    }

    /// Returns `None` if it is not time that gives units back.
    #[inline]
    pub(crate) fn rises_in(&self) -> Option<Micros> {
        Some(self.rises_in).filter(|&wait| wait != Micros::MAX)
    }

    #[inline]
    pub(crate) fn room(&self) -> impl Ord + use<> {
        room(self.remaining(), self.rises_in())
    }
}

/// Is least for the tightest limit. Of limits with as little left, the last to rise is the tighter.
#[inline]
pub(crate) fn room(remaining: u64, rises: Option<u64>) -> impl Ord {
    (remaining, std::cmp::Reverse(rises.unwrap_or(u64::MAX)))
}
