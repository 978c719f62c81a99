//! Where a key stands under one limit, as users see it.

use std::{cmp::Reverse, fmt, sync::Arc, time::Duration};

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

    pub(crate) fn tightest(snapshot: Snapshot<'_>) -> Self {
        let limit = snapshot.tightest();
        Self::new(&snapshot.rules[limit], snapshot.standings[limit])
    }

    /// The limit's name.
    pub fn name(&self) -> &str {
        &self.rule.name
    }

    /// The whole allowance: a window's limit, or a bucket's burst.
    pub fn limit(&self) -> u64 {
        self.rule.capacity()
    }

    /// The units that have been spent and have not yet come back.
    pub fn used(&self) -> u64 {
        self.standing.used
    }

    /// Exactly how many more units this limit would admit.
    pub fn remaining(&self) -> u64 {
        self.rule.remaining(self.standing)
    }

    /// The time until [`remaining`](Self::remaining) next rises. Zero if nothing is used.
    pub fn reset_after(&self) -> Duration {
        Duration::from_micros(self.standing.rises_in)
    }

    pub(crate) fn is_tighter_than(&self, other: &Self) -> bool {
        let order = |allowance: &Self| (allowance.remaining(), Reverse(allowance.reset_after()));
        order(self) < order(other)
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
