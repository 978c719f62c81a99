//! One face for every kind of limit, so that stores need not tell them apart.

use std::time::Duration;

use super::{
    sliding_window::{Hits, Window},
    token_bucket::{Bucket, Debt},
};
use crate::{
    KeyDigest,
    time::{Micros, Tick},
};

/// A limit whose settings have been checked.
#[derive(Debug)]
pub(crate) struct Rule {
    pub(crate) name: String,
    /// Keeps this limit's state apart from that of other limits and Layers.
    pub(crate) scope: KeyDigest,
    /// The rate as the user gave it: `count` for each `period`.
    pub(crate) count: u64,
    pub(crate) period: Duration,
    pub(super) algorithm: Algorithm,
}

#[derive(Debug)]
pub(super) enum Algorithm {
    Window(Window),
    Bucket(Bucket),
}

/// What one key has used of one limit.
#[derive(Debug)]
pub(crate) enum State {
    Window(Hits),
    Bucket(Debt),
}

/// When a cost fits. A later answer is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    Now,
    After(Micros),
    Never,
}

/// Where a key stands under one limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Standing {
    pub(crate) used: u64,
    /// The time until one more unit is free; zero if all are.
    pub(crate) rises_in: Micros,
}

/// Evaluates `$body` with `$limit` and `$usage` bound to the concrete algorithm and its state.
macro_rules! with_kind {
    ($rule:expr, $state:expr, |$limit:ident, $usage:ident| $body:expr) => {
        match (&$rule.algorithm, $state) {
            (Algorithm::Window($limit), State::Window($usage)) => $body,
            (Algorithm::Bucket($limit), State::Bucket($usage)) => $body,
            _ => unreachable!("the address of a state includes its kind"),
        }
    };
}

impl Rule {
    /// The most units that can pass at once.
    #[inline]
    pub(crate) fn capacity(&self) -> u64 {
        match &self.algorithm {
            Algorithm::Window(window) => window.limit,
            Algorithm::Bucket(bucket) => bucket.burst,
        }
    }

    #[inline]
    pub(crate) fn remaining(&self, standing: Standing) -> u64 {
        self.capacity().saturating_sub(standing.used)
    }

    /// The state of a key that has used nothing.
    #[inline]
    pub(crate) fn unused(&self) -> &'static State {
        match self.algorithm {
            Algorithm::Window(_) => &State::Window(Hits::NONE),
            Algorithm::Bucket(_) => &State::Bucket(Debt::NONE),
        }
    }

    pub(crate) fn new_state(&self) -> State {
        match self.algorithm {
            Algorithm::Window(_) => State::Window(Hits::NONE),
            Algorithm::Bucket(_) => State::Bucket(Debt::NONE),
        }
    }

    #[inline(always)]
    pub(crate) fn check(&self, state: &State, now: Tick, cost: u64) -> Fit {
        // Even a free request counts as one here: a limit of zero refuses everything.
        if cost.max(1) > self.capacity() {
            return Fit::Never;
        }
        match with_kind!(self, state, |limit, usage| limit.wait(usage, now, cost)) {
            0 => Fit::Now,
            wait => Fit::After(wait),
        }
    }

    /// Charges `cost`, whether or not it fits.
    #[inline(always)]
    pub(crate) fn commit(&self, state: &mut State, now: Tick, cost: u64) {
        with_kind!(self, state, |limit, usage| limit.commit(usage, now, cost));
    }

    /// Corrects a charge made at `stamp` by `delta` units.
    pub(crate) fn settle(&self, state: &mut State, now: Tick, stamp: Tick, delta: i64) {
        let units = delta.unsigned_abs();
        if delta < 0 {
            with_kind!(self, state, |limit, usage| limit.refund(usage, now, stamp, units));
        } else if delta > 0 {
            self.commit(state, now, units);
        }
    }

    /// From when `state` says no more than [`unused`](Self::unused) does.
    pub(crate) fn expires_at(&self, state: &State) -> Tick {
        with_kind!(self, state, |limit, usage| limit.expires_at(usage))
    }

    #[inline]
    pub(crate) fn used(&self, state: &State, now: Tick) -> u64 {
        with_kind!(self, state, |limit, usage| limit.used(usage, now))
    }

    #[inline]
    pub(crate) fn standing(&self, state: &State, now: Tick) -> Standing {
        let used = self.used(state, now);
        let one_more = self.capacity().saturating_sub(used) + 1;
        let rises_in = match self.check(state, now, one_more) {
            Fit::After(wait) => wait,
            Fit::Now | Fit::Never => 0,
        };
        Standing { used, rises_in }
    }
}

impl State {
    /// The last moment that this state has seen. Time never runs back past it.
    #[inline]
    pub(crate) fn latest(&self) -> Tick {
        match self {
            Self::Window(hits) => hits.latest(),
            Self::Bucket(debt) => debt.latest(),
        }
    }

    #[inline]
    pub(crate) fn heap_bytes(&self) -> usize {
        match self {
            Self::Window(hits) => hits.heap_bytes(),
            Self::Bucket(_) => 0,
        }
    }
}
