//! Charging all of a request's limits, or none.

use std::{mem, sync::Arc};

use smallvec::SmallVec;

use super::{
    Action, Context, Patience, Reading, RemoteKey, RemoteLayer, Respond, Target,
    adjust::stamped_remotely,
};
use crate::{
    error::StoreError,
    limit::{Class, Moment},
    store::types::{Adjustment, Answer, Charge, Decision, LimitPart, Rule, Settlement},
    util::digest::KeyDigest,
};

/// Requests that are alike and wait together are charged in one step, so a busy key costs the store
/// little more than a quiet one.
pub(in crate::store) struct Requests {
    pub(in crate::store) target: Target,
    pub(in crate::store) wants_usage: bool,
    /// They are in order of arrival.
    waiting: SmallVec<Respond<Delivery>, 1>,
}

/// A decision on its way to the request. If that has stopped waiting, dropping this undoes the charge.
struct Delivery {
    decision: Decision,
    undo: Option<(Arc<RemoteLayer>, Target)>,
}

impl RemoteLayer {
    pub(in crate::store) fn charge(
        self: &Arc<Self>,
        rules: &Arc<[Rule]>,
        charge: &Charge,
        wants_usage: bool,
    ) -> Answer<Decision> {
        let (link, is_money) =
            (&self.remote.link, |rule: &Rule| rule.class.is_durable() && !rule.is_shadow);
        let money = rules.iter().position(is_money);
        if let Some(limit) = money.filter(|_| link.objection().is_some()) {
            return Answer::Now(Self::refuse_as_unavailable(rules, limit, charge.now));
        }
        if link.is_down() {
            return Answer::Now(self.decide_alone(rules, charge));
        }
        let key = self.key(charge.key);
        if !self.names.is_open()
            && let Some(refusal) = self.recall_refusal(key, rules, charge)
        {
            return Answer::Now(refusal);
        }
        if link.is_full() {
            return Answer::Now(Self::refuse_all(rules, charge));
        }
        // How the key stands is what an outage would go on from.
        let is_rate = |rule: &Rule| rule.class == Class::Rate;
        let wants_usage = wants_usage || self.counts_locally() && rules.iter().any(is_rate);
        let (layer, mut target) = (Arc::clone(self), Target::new(rules, charge));
        let delivery = self.ask(key, charge.now.into(), Patience::Request, |respond| {
            Action::Charge(Requests {
                target: target.clone(),
                wants_usage,
                waiting: [respond].into(),
            })
        });
        Answer::Later(Box::pin(async move {
            let Ok(mut delivery) = delivery.await else {
                target.charge.now = target.charge.now.moved_to(layer.clock.now());
                return layer.decide_alone(&target.rules, &target.charge);
            };
            if let Some(limit) = money
                && layer.check_money(Patience::Request).await.is_err()
            {
                return Self::refuse_as_unavailable(&target.rules, limit, target.charge.now);
            }
            delivery.undo = None;
            mem::replace(&mut delivery.decision, Decision::new(Moment::default()))
        }))
    }
}

impl Requests {
    pub(in crate::store) fn len(&self) -> usize {
        self.waiting.len()
    }

    /// The store has admitted the first requests at `now`, and of their cost under a cap, has taken
    /// `overage` from the balance behind it. Each limit has a reading if any request was refused or
    /// usage was asked for, with whether it fell short.
    ///
    /// `hold` is told the id, the position and the units of each slot limit, cap or balance.
    /// Returns `None` if the answer contradicts itself.
    pub(in crate::store) fn finish(
        &mut self,
        (admitted, overage): (usize, u64),
        now: Moment,
        readings: &[(Reading, bool)],
        context: &Context<'_>,
        mut hold: impl FnMut(KeyDigest, usize, u64),
    ) -> Option<()> {
        let target = &self.target;
        let mut last = Decision::from_readings(&target.rules, &target.charge, readings, now);
        if last.denied.is_some() != (self.waiting.len().checked_sub(admitted)? > 0) {
            return None;
        }
        match last.denied {
            Some(_) => context.note_refusal(target, readings, now.tick),
            None => context.forget_refusals(target),
        }

        last.allow_for_lead(&target.rules, now.tick.since(context.now.tick));
        context.layer.watch_for_idleness(context.key, target);

        let stamp = Moment { tick: stamped_remotely(now.tick), ..now };
        let admission = Decision { stamp, denied: None, ..last.clone() };
        let cap_cost = target.parts().find(|part| part.rule.has_overage).and_then(|part| part.cost);
        let cap_cost = cap_cost.unwrap_or(0);
        let from_cap = (admitted as u64).checked_mul(cap_cost)?.checked_sub(overage)?;
        // The first requests are paid from the cap, and the rest from the balance.
        let overage_of = |count: usize| (count as u64 * cap_cost).saturating_sub(from_cap);
        let taken_by = |count: usize, limit, part: LimitPart<'_>| match part.cost {
            _ if part.rule.is_overage => overage_of(count),
            Some(cost) if part.rule.has_overage => count as u64 * cost - overage_of(count),
            Some(cost) if admission.has_charged(limit) => count as u64 * cost,
            _ => 0,
        };
        // A request that was decided without the store has been counted here already.
        let awaited = self.waiting[..admitted].iter().filter(|it| !it.is_answered()).count();
        for ((limit, part), &usage) in target.parts().enumerate().zip(&last.usage) {
            context.hear(part, usage, taken_by(awaited, limit, part));
        }
        let mut holds_any = false;
        for (limit, part) in target.parts().enumerate().filter(|it| it.1.rule.class != Class::Rate)
        {
            let units = taken_by(admitted, limit, part);
            hold(part.id(), limit, units);
            context.layer.count_slots(target, limit, units);
            holds_any = true;
        }

        for (place, mut request) in mem::take(&mut self.waiting).into_iter().enumerate() {
            if place >= admitted {
                request.with(Delivery { decision: last.clone(), undo: None });
                continue;
            }
            // This is how the key stood before the later ones. That moves no limit's next rise.
            let mut decision = admission.clone();
            decision.overage = overage_of(place + 1) - overage_of(place);
            for ((limit, part), usage) in target.parts().enumerate().zip(&mut decision.usage) {
                let later = taken_by(admitted, limit, part) - taken_by(place + 1, limit, part);
                usage.used = usage.used.saturating_sub(later);
            }
            // A request that was decided without the store has been counted in another way.
            let undo = (holds_any || request.is_answered())
                .then(|| (Arc::clone(context.layer), target.clone()));
            request.with(Delivery { decision, undo });
        }
        Some(())
    }

    pub(super) fn fail(&mut self, error: &StoreError) {
        self.waiting.iter_mut().for_each(|request| request.fail(error));
    }

    pub(super) fn answer_from_cache(&mut self, layer: &RemoteLayer, key: RemoteKey) -> bool {
        if !layer.remote.cache.has_refused(key, &self.target) {
            return false;
        }
        let Target { rules, charge } = &self.target;
        let charge = Charge { now: charge.now.moved_to(layer.clock.now()), ..charge.clone() };
        let Some(refusal) = layer.recall_refusal(key, rules, &charge) else {
            return false;
        };
        for request in &mut self.waiting {
            request.with(Delivery { decision: refusal.clone(), undo: None });
        }
        true
    }

    pub(super) fn absorb(&mut self, next: &mut Self) -> bool {
        let (own, other) = (&self.target.charge, &next.target.charge);
        let is_alike = Arc::ptr_eq(&self.target.rules, &next.target.rules)
            && (own.cost, own.now.billing_day, own.now.moves_period, &own.parts, self.wants_usage)
                == (other.cost, other.now.billing_day, other.now.moves_period, &other.parts, next.wants_usage)
            // A shadow limit could spare some of several requests and not others.
            && !self.target.rules.iter().any(|rule| rule.is_shadow);
        if is_alike {
            self.waiting.append(&mut next.waiting);
        }
        is_alike
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if let Some((layer, Target { rules, mut charge })) = self.undo.take() {
            charge.now = charge.now.moved_to(layer.clock.now());
            let release = |(limit, part)| {
                Adjustment::release(limit, self.decision.stamp, self.decision.taken(limit, part))
            };
            let adjustments = &charge.parts(&rules).enumerate().map(release).collect::<Vec<_>>();
            layer.settle(
                &rules,
                &charge,
                Settlement { adjustments, listener: None, can_wait: false },
            );
        }
    }
}
