//! Where a key stands under one limit, as users see it.

use std::{fmt, sync::Arc, time::Duration};

use crate::{
    limit::{Rule, Standing},
    reply::Snapshot,
};

/// Where a key stood under one limit when it was read.
///
/// [`Limiter::usage`](crate::Limiter::usage) returns these. A Layer built with `expose_allowance`
/// gives handlers the tightest one as a request extension.
#[derive(Clone)]
pub struct Allowance {
    rule: Arc<Rule>,
    standing: Standing,
}

impl Allowance {
    pub(super) fn new(rule: &Arc<Rule>, standing: Standing) -> Self {
        Self { rule: Arc::clone(rule), standing }
    }

    pub(crate) fn tightest(snapshot: Snapshot<'_>) -> Option<Self> {
        snapshot
            .tightest()
            .map(|limit| Self::new(&snapshot.rules[limit], snapshot.standings[limit]))
    }

    /// The limit's name.
    pub fn name(&self) -> &str {
        &self.rule.name
    }

    /// The whole allowance: a limit or cap, a bucket's burst, or the credits that the key had just
    /// after its last top-up.
    pub fn limit(&self) -> u64 {
        self.standing.capacity
    }

    /// The units that have been spent and have not come back. In an overdraft it is above the limit.
    pub fn used(&self) -> u64 {
        self.standing.used
    }

    /// Exactly how many more units this limit would admit. For credits, the balance.
    pub fn remaining(&self) -> u64 {
        self.standing.remaining()
    }

    /// The units used past the limit, which must be paid off before any remain.
    pub fn overdraft(&self) -> u64 {
        self.used().saturating_sub(self.limit())
    }

    /// The time until [`remaining`](Self::remaining) next rises; zero if nothing is used.
    /// `None` for credits and concurrency, which time does not give back.
    pub fn reset_after(&self) -> Option<Duration> {
        self.standing.rises_in().map(Duration::from_micros)
    }

    /// Whether the limit is in shadow mode, and so should not be shown to the caller.
    pub fn is_shadow(&self) -> bool {
        self.rule.is_shadow
    }

    pub(crate) fn is_tighter_than(&self, other: &Self) -> bool {
        self.standing.room() < other.standing.room()
    }
}

impl fmt::Debug for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allowance")
            .field("name", &self.name())
            .field("limit", &self.limit())
            .field("used", &self.used())
            .field("remaining", &self.remaining())
            .field("reset_after", &self.reset_after())
            .finish()
    }
}
