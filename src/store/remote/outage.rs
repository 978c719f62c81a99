//! The answers that are given when the store gives none.
//!
//! Each instance keeps how every key last stood under its rate limits. In an outage it counts on from
//! there, and takes each of its own requests to be matched by one on every other instance.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{Action, Context, Patience, RemoteKey, RemoteLayer, Target, adjust::Changes};
use crate::{
    key::ClientAddr,
    limit::{Change, Class, FailureRule, Fit, MAX_COUNT, Moment, Usage},
    store::types::{Adjustment, Charge, Decision, LimitPart, Lookup, Part, Rule, Settlement},
    util::time::{Micros, Now, Tick},
};

/// What requests get while Redis is down, slow or full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outage {
    /// Rate limits, concurrency and the lockout go on in each instance from where they last stood, with
    /// what is left shared among the instances. Requests under a cap or credits get 503.
    #[default]
    CountLocally,
    /// Every request is admitted. Caps and credits are charged when Redis is back, even into overdraft.
    AllowAll,
    /// Every request gets 503.
    RefuseAll,
}

impl Context<'_> {
    /// Notes how the key stands under one limit, which has just `taken` so much for this instance.
    pub(in crate::store) fn hear(&self, part: LimitPart<'_>, usage: Usage, taken: u64) {
        let layer = self.layer;
        if part.rule.class == Class::Rate && layer.counts_locally() {
            let key =
                if Some(part.key) == self.key.digest { self.key } else { layer.key(part.key) };
            let now = Moment::new(layer.clock.now(), None);
            layer.remote.local.align(
                LimitPart { key: key.id, ..part },
                now,
                (usage, taken),
                self.is_current,
            );
        }
    }
}

impl RemoteLayer {
    #[cold]
    pub(super) fn decide_alone(self: &Arc<Self>, rules: &Arc<[Rule]>, charge: &Charge) -> Decision {
        self.fallbacks.increment(1);
        match self.remote.outage {
            // Nothing is held. Caps and credits are told of the work when it has been done.
            Outage::AllowAll => return Decision::new(charge.now),
            Outage::RefuseAll => return Self::refuse_all(rules, charge),
            Outage::CountLocally => {}
        }
        // Only the store knows of money.
        let is_money = |part: LimitPart<'_>| {
            part.rule.class.is_durable() && part.cost.is_some() && !part.rule.is_shadow
        };
        if let Some(limit) = charge.parts(rules).position(is_money) {
            return Self::refuse_as_unavailable(rules, limit, charge.now);
        }
        let (local, instances) = (self.local_charge(rules, charge), self.instances());
        let mut decision = Decision::new(local.now);
        self.remote.local.charge(rules, &local, true, &mut decision);

        let mut others = Vec::new();
        for (limit, part) in
            local.parts(rules).enumerate().filter(|it| it.1.rule.class == Class::Rate)
        {
            let spent = decision.taken(limit, part).saturating_mul(instances - 1).min(MAX_COUNT);
            others.extend((spent > 0).then_some(Adjustment {
                limit,
                stamp: decision.stamp,
                released: 0,
                spent,
            }));
            let usage = &mut decision.usage[limit];
            let share = usage.remaining().saturating_sub(spent).div_ceil(instances);
            usage.used = usage.used.max(usage.capacity - share);
        }
        if !others.is_empty() {
            let others = Settlement { adjustments: &others, listener: None, can_wait: false };
            self.remote.local.settle(rules, &local, others);
        }
        let arrears = Changes::arrears(rules, charge, &decision);
        if !arrears.list.is_empty() {
            self.send(
                self.key(charge.key),
                charge.now.into(),
                Patience::Unhurried,
                Action::Adjust(arrears),
            );
        }
        decision
    }

    /// Refuses, unless all of the limits are in shadow mode.
    #[cold]
    pub(super) fn refuse_all(rules: &[Rule], charge: &Charge) -> Decision {
        let mut decision = Decision::new(charge.now);
        for (limit, part) in charge.parts(rules).enumerate().filter(|it| it.1.cost.is_some()) {
            decision.weigh(limit, part.rule, Fit::Unknown);
        }
        if decision.denied.is_some() {
            decision.make_room_for_usage(rules.len());
        }
        decision
    }

    #[cold]
    pub(super) fn refuse_as_unavailable(rules: &[Rule], limit: usize, now: Moment) -> Decision {
        let mut decision = Decision::new(now);
        decision.make_room_for_usage(rules.len());
        decision.weigh(limit, &rules[limit], Fit::Unknown);
        decision
    }

    /// Adjusts this instance's own count. What the store has never heard of stands for every instance.
    pub(super) fn adjust_alone(
        &self,
        rules: &[Rule],
        charge: &Charge,
        mut adjustment: Adjustment,
        is_remote: bool,
    ) {
        if self.counts_locally() {
            if !is_remote && rules[adjustment.limit].class == Class::Rate {
                for units in [&mut adjustment.spent, &mut adjustment.released] {
                    *units = units.saturating_mul(self.instances()).min(MAX_COUNT);
                }
            }
            let settlement =
                Settlement { adjustments: &[adjustment], listener: None, can_wait: false };
            self.remote.local.settle(rules, &self.local_charge(rules, charge), settlement);
        }
    }

    /// The store has granted `units`. If they are slots, they are still taken in an outage.
    pub(super) fn count_slots(&self, Target { rules, charge }: &Target, limit: usize, units: u64) {
        if units > 0 && rules[limit].class == Class::Concurrency {
            self.adjust_alone(
                rules,
                charge,
                Adjustment { limit, stamp: charge.now, released: 0, spent: units },
                true,
            );
        }
    }

    /// Returns the most that can still count of what this instance has admitted alone under one limit.
    pub(super) fn own_share_in_use(&self, Target { rules, charge }: &Target, limit: usize) -> u64 {
        let charge = Charge {
            now: charge.now.moved_to(self.clock.now()),
            ..self.local_charge(rules, charge)
        };
        self.remote.local.usage(rules, &charge)[limit].0.used.div_ceil(self.instances())
    }

    pub(super) fn counts_locally(&self) -> bool {
        self.remote.outage == Outage::CountLocally
    }

    pub(in crate::store) fn on_instances(&self, count: u64) {
        if let Some(instances) = self.instances.get() {
            instances.store(count, Relaxed);
        }
    }

    fn instances(&self) -> u64 {
        self.instances.get().map_or(1, |count| count.load(Relaxed)).max(self.remote.instances)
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
    /// `was_sent` says that the failure is itself among the unconfirmed.
    pub(super) fn count_failure_alone(
        self: &Arc<Self>,
        (key, address): (RemoteKey, ClientAddr),
        rule: &FailureRule,
        now: Now,
        admitted: Tick,
        was_sent: bool,
    ) -> Option<Micros> {
        // Even refusing all does not stop guesses, if the store can still be read.
        let local = (self.remote.outage != Outage::AllowAll).then_some(&self.remote.local)?;
        let mut rest = *rule;
        let view = self.remote.cache.view(key);
        let elsewhere =
            view.failures_at(now.tick, rule) + view.unconfirmed.saturating_sub(was_sent.into());
        rest.window.limit = rule.window.limit.saturating_sub(elsewhere).max(1);
        let cooldown =
            local.change_record((key.id, address), &rest, now, Change::Count { admitted })?;
        self.hand_over((key, address), rule, now, now.tick.plus(cooldown));
        Some(cooldown)
    }

    /// Returns `charge` as this instance counts it. Its share of a key's slots is rounded up.
    pub(super) fn local_charge(&self, rules: &[Rule], charge: &Charge) -> Charge {
        let local = |part: LimitPart<'_>| {
            let mut local = Part { key: self.key(part.key).id, ..part.to_part() };
            if let (Class::Concurrency, Some(slots)) = (part.rule.class, part.algorithm.count()) {
                local.algorithm = Some(part.algorithm.with_count(slots.div_ceil(self.instances())));
            }
            local
        };
        Charge { parts: Some(charge.parts(rules).map(local).collect()), ..*charge }
    }
}
