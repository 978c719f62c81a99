//! The answers that are given when the store gives none.

use std::sync::Arc;

use super::{RemoteKey, RemoteLayer};
use crate::{
    key::ClientAddr,
    limit::{Algorithm, Bucket, Change, FailureRule, Fit, Moment, Usage},
    store::types::{Adjustment, Charge, Decision, LimitPart, Lookup, Part, Rule, Settlement},
    util::time::{Micros, Now, Tick},
};

/// What requests get while Redis is down, slow or full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outage {
    /// Rate limits, concurrency and the lockout go on in each instance's memory, and whoever is
    /// known to be refused stays so. Requests under a cap or credits get 503.
    #[default]
    CountLocally,
    /// Every request is admitted. Caps and credits are charged when Redis is back, even into overdraft.
    AllowAll,
    /// Every request gets 503.
    RefuseAll,
}

impl RemoteLayer {
    #[cold]
    pub(super) fn decide_alone(self: &Arc<Self>, rules: &Arc<[Rule]>, charge: &Charge) -> Decision {
        self.fallbacks.increment(1);
        let mut decision = Decision::new(charge.now);
        if self.remote.outage == Outage::AllowAll {
            // Nothing is held. Caps and credits are told of the work when it has been done.
            return decision;
        }

        let (local, share) = (&self.remote.local, self.local_share(rules, charge));
        decision.usage = local.usage(rules, &share).into_iter().map(|(usage, _)| usage).collect();
        if self.remote.outage == Outage::CountLocally {
            self.recall_rate_limits(rules, charge, &mut decision);
        }
        for (limit, (whole, share)) in charge.parts(rules).zip(share.parts(rules)).enumerate() {
            // Only the store knows of money. A cost that is too much for a share is not too much for ever.
            let is_beyond_us = self.remote.outage == Outage::RefuseAll
                || whole.rule.class.is_durable()
                || whole.cost > share.algorithm.capacity()
                    && whole.cost <= whole.algorithm.capacity();
            if is_beyond_us && whole.cost.is_some() {
                decision.weigh(limit, whole.rule, Fit::Unknown);
            }
        }
        if decision.denied.is_some() || self.remote.outage == Outage::RefuseAll {
            decision.usage.truncate(if decision.denied.is_some() { rules.len() } else { 0 });
            return decision;
        }
        let mut counted = Decision::new(share.now);
        local.charge(rules, &share, true, &mut counted);
        counted.shadow_hits.retain(|hit| decision.has_charged(hit.limit));
        counted.shadow_hits.extend(decision.shadow_hits);
        counted
    }

    /// Refuses a charge to the cap or balance at `limit` that the store must not be given.
    #[cold]
    pub(super) fn refuse_money(rules: &[Rule], limit: usize, now: Moment) -> Decision {
        let mut decision = Decision::new(now);
        decision.usage.resize(rules.len(), Usage::default());
        decision.weigh(limit, &rules[limit], Fit::Unknown);
        decision
    }

    /// Adjusts a charge that was made in an outage.
    pub(super) fn adjust_alone(&self, rules: &[Rule], charge: &Charge, adjustment: Adjustment) {
        if self.remote.outage == Outage::CountLocally {
            let settlement =
                Settlement { adjustments: &[adjustment], listener: None, can_wait: false };
            self.remote.local.settle(rules, &self.local_share(rules, charge), settlement);
        }
    }

    pub(super) fn look_up_alone(&self) -> Lookup {
        self.fallbacks.increment(1);
        match self.remote.outage {
            Outage::CountLocally => Lookup::Known,
            Outage::AllowAll => Lookup::FailOpen,
            Outage::RefuseAll => Lookup::FailClosed,
        }
    }

    /// Returns the cooldown, if the failure earns a lock. That is handed to the store when it is back.
    pub(super) fn count_failure_alone(
        self: &Arc<Self>,
        (key, address): (RemoteKey, ClientAddr),
        rule: &FailureRule,
        now: Now,
        admitted: Tick,
    ) -> Option<Micros> {
        // Even refusing all does not stop guesses, if the store can still be read.
        let local = Some(&self.remote.local).filter(|_| self.remote.outage != Outage::AllowAll)?;
        let cooldown =
            local.change_record((key.id, address), rule, now, Change::Count { admitted })?;
        self.hand_over((key, address), rule, now, now.tick.plus(cooldown));
        Some(cooldown)
    }

    /// Returns `charge` as one instance applies it when it counts alone. Shares are rounded up.
    pub(super) fn local_share(&self, rules: &[Rule], charge: &Charge) -> Charge {
        let instances = self.remote.instances;
        let share = |part: LimitPart<'_>| {
            let algorithm = match part.algorithm {
                // Smaller parts give the exact rate, where a whole count would not.
                Algorithm::Bucket(bucket) => Algorithm::Bucket(Bucket {
                    burst: bucket.burst.div_ceil(instances),
                    parts_per_token: bucket.parts_per_token * instances,
                    ..*bucket
                }),
                other => other.with_count(other.count().unwrap_or(0).div_ceil(instances)),
            };
            Part { key: self.key(part.key).id, cost: part.cost, algorithm }
        };
        Charge { parts: Some(charge.parts(rules).map(share).collect()), ..*charge }
    }
}
