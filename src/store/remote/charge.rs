//! Charging all of a request's limits, or none.

use std::{mem, sync::Arc};

use smallvec::SmallVec;

use super::{
    Action, Context, Patience, Reading, RemoteKey, RemoteLayer, Respond, Target,
    adjust::stamped_remotely,
};
use crate::{
    error::StoreError,
    limit::{Class, Fit, Moment},
    store::types::{Adjustment, Answer, Charge, Decision, Rule},
};

/// Requests that are alike and wait together are charged in one step, so a busy key costs the store
/// little more than a quiet one.
pub(in crate::store) struct Requests {
    pub(in crate::store) target: Target,
    pub(in crate::store) wants_usage: bool,
    /// They are in order of arrival.
    waiting: SmallVec<[Respond<Delivery>; 1]>,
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
        if self.remote.link.is_down() {
            return Answer::Now(self.decide_alone(rules, charge));
        }
        let key = self.key(charge.key);
        if let Some(refusal) = self.recall_refusal(key, rules, charge) {
            return Answer::Now(refusal);
        }
        let (layer, mut target) = (Arc::clone(self), Target::new(rules, charge));
        let delivery = self.ask(key, charge.now.into(), Patience::AddressRequest, |respond| {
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
            delivery.undo = None;
            mem::replace(&mut delivery.decision, Decision::new(Moment::default()))
        }))
    }
}

impl Requests {
    pub(in crate::store) fn len(&self) -> usize {
        self.waiting.len()
    }

    /// The store has admitted the first requests, at `now`. Each limit has a reading if any request
    /// was refused or usage was asked for, with whether it fell short.
    ///
    /// Returns the admission, or `None` if the answer contradicts itself.
    pub(in crate::store) fn finish(
        &mut self,
        admitted: usize,
        now: Moment,
        readings: &[(Reading, bool)],
        context: &Context<'_>,
    ) -> Option<Decision> {
        let target = &self.target;
        let mut last = Decision::new(now);
        for ((limit, part), (reading, is_short)) in target.parts().enumerate().zip(readings) {
            let (fit, usage) = reading.assess(part, now);
            last.weigh(limit, part.rule, if *is_short { fit } else { Fit::Now });
            last.usage.push(usage);
        }
        if last.denied.is_some() != (self.waiting.len().checked_sub(admitted)? > 0) {
            return None;
        }
        match last.denied {
            Some(denied) => context.note_refusal(target, readings, denied, now.tick),
            None => context.forget_refusals(target),
        }

        let stamp = Moment { tick: stamped_remotely(now.tick), ..now };
        let admission = Decision { stamp, denied: None, ..last.clone() };
        // A rate limit's charge is left, since its request may have been served all the same.
        let needs_undo = target.rules.iter().any(|rule| rule.class != Class::Rate);
        for (place, mut request) in mem::take(&mut self.waiting).into_iter().enumerate() {
            let Some(later) = admitted.checked_sub(place + 1) else {
                request.with(Delivery { decision: last.clone(), undo: None });
                continue;
            };
            // This is how the key stood before the later ones. That moves no limit's next rise.
            let mut decision = admission.clone();
            for (part, usage) in target.parts().zip(&mut decision.usage) {
                usage.used = usage.used.saturating_sub(later as u64 * part.cost.unwrap_or(0));
            }
            let undo = needs_undo.then(|| (Arc::clone(context.layer), target.clone()));
            request.with(Delivery { decision, undo });
        }
        Some(admission)
    }

    pub(super) fn fail(&mut self, error: &StoreError) {
        self.waiting.iter_mut().for_each(|request| request.fail(error));
    }

    pub(super) fn moves_money(&self) -> bool {
        self.target.parts().any(|part| part.rule.class.is_durable() && part.cost.is_some())
    }

    pub(super) fn answer_from_cache(&mut self, layer: &RemoteLayer, key: RemoteKey) -> bool {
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
            && (own.cost, own.now.billing_day, &own.parts, self.wants_usage)
                == (other.cost, other.now.billing_day, &other.parts, next.wants_usage)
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
            layer.adjust(&rules, &charge, &Adjustment::undo(&rules, &charge, &self.decision));
        }
    }
}
