//! How a key stood under a Layer's limits at one moment.

use std::sync::Arc;

use crate::{
    limit::{Class, Fit, MAX_COUNT, Usage},
    limiter::Allowance,
    store::types::{Charge, Decision, Rule},
    util::time::Micros,
};

/// A decision, with the limits that it was about.
#[derive(Clone)]
pub(crate) struct Report {
    pub(crate) rules: Arc<[Rule]>,
    pub(super) charge: Charge,
    pub(crate) decision: Decision,
}

impl Report {
    pub(crate) fn new(rules: &Arc<[Rule]>, charge: &Charge, decision: Decision) -> Self {
        Self { rules: Arc::clone(rules), charge: charge.clone(), decision }
    }

    pub(super) fn allowance(&self, limit: usize) -> Allowance {
        Allowance::new(&self.rules, limit, self.decision.usage[limit])
    }
}

impl Decision {
    /// Returns the position of the limit that matters most to the caller.
    ///
    /// Free slots say nothing of how many requests can follow one another, so concurrency is
    /// reported only when it refuses. Nor is a limit in another unit than the headers' ever reported.
    pub(crate) fn tightest(&self, rules: &[Rule]) -> Option<usize> {
        if let Some(denied) = self.denied.filter(|it| rules[it.limit].is_in_header_unit) {
            return Some(denied.limit);
        }
        // This is `min_by_key`, whose copies would take longer than the comparisons.
        let mut tightest = None;
        for (limit, rule) in rules.iter().enumerate().take(self.usage.len()) {
            let is_reported = rule.is_in_header_unit
                && !rule.is_shadow
                && !rule.is_overage
                && rule.class != Class::Concurrency;
            let room = self.reported(rules, limit).room();
            if is_reported && tightest.as_ref().is_none_or(|(_, least)| room < *least) {
                tightest = Some((limit, room));
            }
        }
        tightest.map(|(limit, _)| limit)
    }

    /// Returns the usage to tell a caller of. To a caller, a cap and the balance behind it are one limit.
    #[inline(always)]
    pub(crate) fn reported(&self, rules: &[Rule], limit: usize) -> Usage {
        let Rule { has_overage, is_overage, .. } = rules[limit];
        if !has_overage && !is_overage {
            return self.usage[limit];
        }
        let first = limit - usize::from(is_overage);
        let (cap, balance) = (self.usage[first], self.usage[first + 1]);
        let capacity = (cap.capacity + balance.capacity).min(MAX_COUNT);
        let remaining = (cap.remaining() + balance.remaining()).min(capacity);
        Usage { capacity, used: capacity - remaining, ..cap }
    }

    /// Returns `None` where waiting cannot help.
    #[inline]
    pub(super) fn resets_in(&self, limit: usize) -> Option<Micros> {
        match self.denied.filter(|denied| denied.limit == limit).map(|denied| denied.fit) {
            Some(Fit::After(wait)) => Some(wait),
            Some(_) => None,
            None => self.usage[limit].rises_in(),
        }
    }
}
