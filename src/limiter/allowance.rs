//! Where a key stands under one limit, as users see it.

use std::{fmt, sync::Arc, time::Duration};

use crate::{
    limit::Usage,
    store::types::{Decision, Rule},
};

/// Where a key stood under one limit when it was read.
///
/// [`Limiter::usage`](crate::Limiter::usage) returns these. A Layer built with `expose_allowance`
/// gives handlers the tightest one as a request extension, and `headers_with` is given them all.
#[derive(Clone)]
pub struct Allowance {
    rules: Arc<[Rule]>,
    limit: usize,
    usage: Usage,
    pub(super) previous: Option<u64>,
}

impl Allowance {
    pub(crate) fn new(rules: &Arc<[Rule]>, limit: usize, usage: Usage) -> Self {
        Self { rules: Arc::clone(rules), limit, usage, previous: None }
    }

    pub(crate) fn tightest(rules: &Arc<[Rule]>, decision: &Decision) -> Option<Self> {
        decision
            .tightest(rules)
            .map(|limit| Self::new(rules, limit, decision.reported(rules, limit)))
    }

    /// The limit's name.
    pub fn name(&self) -> &str {
        &self.rules[self.limit].name
    }

    /// The unit that the limit counts in, or `None` if it counts requests.
    pub fn unit(&self) -> Option<&str> {
        self.rules[self.limit].unit_name()
    }

    /// The whole allowance: a limit or cap, a bucket's burst, or the credits that the key had just
    /// after its last top-up.
    pub fn limit(&self) -> u64 {
        self.usage.capacity
    }

    /// The units that have been spent or set aside, and have not come back. In an overdraft it is above the limit.
    pub fn used(&self) -> u64 {
        self.usage.used
    }

    /// What was spent under a cap in its last period, to make an invoice from. It can be read
    /// throughout the next period, and includes work that was settled late.
    ///
    /// It is `None` for other limits, outside [`Limiter::usage`](crate::Limiter::usage), and where the
    /// store does not know: version 0.1 kept no such total, and a full store may have forgotten it.
    pub fn previous_used(&self) -> Option<u64> {
        self.previous
    }

    /// Exactly how many more units this limit would admit. For credits, the balance.
    pub fn remaining(&self) -> u64 {
        self.usage.remaining()
    }

    /// The units used past the limit, which must be paid off before any remain.
    pub fn overdraft(&self) -> u64 {
        self.used().saturating_sub(self.limit())
    }

    /// The time until [`remaining`](Self::remaining) next rises; zero if nothing is used.
    /// `None` for credits and concurrency, which time does not give back.
    pub fn reset_after(&self) -> Option<Duration> {
        self.usage.rises_in().map(Duration::from_micros)
    }

    /// Whether the limit is in shadow mode, and so should not be shown to the caller.
    pub fn is_shadow(&self) -> bool {
        self.rules[self.limit].is_shadow
    }

    pub(crate) fn is_tighter_than(&self, other: &Self) -> bool {
        self.usage.room() < other.usage.room()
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
