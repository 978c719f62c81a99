//! Charging a request, for a Layer and for the handle alike, and what is kept of an admission.

use std::sync::Arc;

use http::Extensions;

use super::{
    ENGINES, Engine, Meter, RuleSet,
    ledger::{Ending, OpenLedger},
};
use crate::{
    limit::Moment,
    reply::{Caller, Refusal, Report},
    store::types::{Charge, Decision, Denied, Listener, Part, Wait},
    util::{digest::KeyDigest, registry::Ticket, time::Tick},
};

/// A charge that went through, in a form that can give it back.
#[derive(Debug)]
pub(crate) enum Admitted {
    /// Nothing more will happen to the charge unless it is cancelled. This does not hold its engine, since
    /// counting references would be a fifth of what a Layer adds to a request. To cancel it, the
    /// engine is found again by its ticket, and the set by its id.
    Final {
        engine: Ticket,
        set: u64,
        key: KeyDigest,
        cost: u64,
        parts: Option<Arc<[Part]>>,
        stamp: Tick,
    },
    Open(OpenLedger),
}

impl Engine {
    /// Fills in `decision`, or returns it to be waited for. An admission must then be made
    /// final or given a ledger at once, since nothing else can give the charge back.
    #[inline]
    pub(crate) fn charge(
        &self,
        set: &RuleSet,
        charge: &Charge,
        wants_usage: bool,
        decision: &mut Decision,
    ) -> Option<Wait<Decision>> {
        if set.rules.is_empty() {
            return None;
        }
        self.store.charge(&set.rules, charge, wants_usage || set.has_shadows, decision)
    }

    /// `id` is that of the set.
    #[inline(always)]
    pub(crate) fn admit_finally(
        &self,
        set: &RuleSet,
        id: u64,
        charge: &Charge,
        decision: &Decision,
    ) -> Admitted {
        for (limit, rule) in set.rules.iter().enumerate() {
            rule.decisions.admitted.increment(1);
            rule.units_charged.increment(charge.cost_under(limit));
        }
        let (key, cost, stamp) = (charge.key, charge.cost, decision.stamp.tick);
        Admitted::Final {
            engine: self.ticket,
            set: id,
            key,
            cost,
            parts: charge.parts.clone(),
            stamp,
        }
    }

    #[inline(never)]
    pub(crate) fn open_ledger(
        self: &Arc<Self>,
        set: &Arc<RuleSet>,
        (charge, decision): (&Charge, &Decision),
        caller: &dyn Fn() -> Caller,
        listener: Option<Listener>,
    ) -> OpenLedger {
        for (limit, rule) in set.rules.iter().enumerate().filter(|it| decision.has_charged(it.0)) {
            rule.decisions.admitted.increment(1);
            // The ledger counts the units of the others, as they are paid.
            if rule.is_final() {
                rule.units_charged.increment(charge.cost_under(limit));
            }
        }
        self.note_shadow_hits(set, decision, charge.now.tick, caller);
        OpenLedger::new(self, set, (charge, decision), caller, listener)
    }

    /// Returns what is left of `set` if this Layer has been around the request once already, as it is
    /// when it has been added to a route and to its router.
    pub(crate) fn not_yet_charged(
        &self,
        set: &RuleSet,
        key: KeyDigest,
        extensions: &Extensions,
    ) -> Option<RuleSet> {
        let mut charged = extensions.get::<Meter>()?.charged_by(self.ticket, key).peekable();
        charged.peek()?;
        Some(charged.fold(set.clone(), |rest, charged| rest.without(charged)))
    }

    #[cold]
    pub(crate) fn refuse(
        &self,
        set: &RuleSet,
        charge: &Charge,
        decision: Decision,
        caller: Caller,
    ) -> Refusal {
        let report = Report::new(&set.rules, charge, decision);
        self.responder.refuse_by_limit(report, set.plan.as_deref(), caller, charge.now.tick)
    }

    pub(super) fn note_shadow_hits(
        &self,
        set: &RuleSet,
        decision: &Decision,
        now: Tick,
        caller: &dyn Fn() -> Caller,
    ) {
        for &Denied { limit, fit } in &decision.shadow_hits {
            self.responder.note_shadow_hit(
                &set.rules[limit],
                fit,
                set.plan.as_deref(),
                &caller(),
                now,
            );
        }
    }
}

impl Admitted {
    /// Returns its ledger, which a final charge gets only now. There is none if the limiter is gone.
    #[cold]
    pub(crate) fn into_ledger(self) -> Option<OpenLedger> {
        match self {
            Self::Open(ledger) => Some(ledger),
            Self::Final { engine, set, key, cost, parts, stamp } => {
                let (engine, set) = find(engine, set)?;
                let charge = Charge { key, cost, now: Moment::at(stamp), parts };
                let admission = (&charge, &Decision::new(charge.now));
                Some(OpenLedger::new(&engine, &set, admission, &Caller::default, None))
            }
        }
    }

    pub(crate) fn end(self, ending: Ending) {
        if let Some(mut ledger) = self.into_ledger() {
            ledger.set_ending(ending);
        }
    }
}

/// Returns the engine and the set of a final charge, unless the limiter is gone.
pub(super) fn find(engine: Ticket, set: u64) -> Option<(Arc<Engine>, Arc<RuleSet>)> {
    let engine = ENGINES.get(engine)?;
    let set = Arc::clone(engine.sets.read().get(&set)?);
    Some((engine, set))
}
