//! The limits that one request is held to, and charging them.

use std::sync::Arc;

use super::{Context, OpenTab, Waiver};
use crate::{
    KeyDigest, Refusal,
    decision::{Answer, Correction, Decision, Denial, Report, Ruling, Shortfall, Standings},
    limit::{Class, Moment, Rule},
    metrics::Decisions,
    registry::{Registry, Ticket},
    reply::{Breach, Subject, Voice},
    store::{Charge, Namespace},
    time::{Micros, Tick},
};

static RULE_SETS: Registry<RuleSet> = Registry::new();

#[derive(Debug)]
pub(crate) struct RuleSet {
    pub(super) context: Arc<Context>,
    /// `None` for the default plan.
    plan: Option<Arc<str>>,
    pub(crate) rules: Arc<[Arc<Rule>]>,
    pub(super) metered: Arc<[Arc<Rule>]>,
    /// Whether a request's charge has to be kept track of until the request is over.
    needs_tab: bool,
    has_shadows: bool,
    /// Whether it can be replaced and dropped while its requests are in flight.
    may_go: bool,
    pub(super) ticket: Ticket,
    /// One for each of the rules.
    decisions: Arc<[Decisions]>,
}

/// How a request finds its limits again, should an inner Layer refuse it.
pub(crate) enum SetRef {
    /// They last as long as their limiter.
    Lasting(Ticket),
    Held(Arc<RuleSet>),
}

impl SetRef {
    pub(crate) fn get(&self) -> Option<Arc<RuleSet>> {
        match self {
            Self::Lasting(ticket) => RULE_SETS.get(*ticket),
            Self::Held(set) => Some(Arc::clone(set)),
        }
    }
}

/// A charge as it is asked for.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub(crate) key: KeyDigest,
    pub(crate) now: Moment,
    pub(crate) cost: u64,
    pub(crate) waiver: Waiver,
}

/// A charge that went through.
pub(crate) struct Admission {
    pub(crate) stamp: Tick,
    pub(crate) tab: Option<OpenTab>,
    /// Empty unless they were wanted and are known.
    pub(crate) standings: Standings,
    pub(crate) unix: Micros,
}

impl RuleSet {
    pub(super) fn new(
        context: Arc<Context>,
        plan: Option<Arc<str>>,
        rules: Vec<Arc<Rule>>,
        may_go: bool,
    ) -> Arc<Self> {
        let layer = context.namespace.name.as_deref();
        let decisions = rules.iter().map(|rule| Decisions::new(layer, &rule.name)).collect();
        Self::counted_by(decisions, context, plan, rules, may_go)
    }

    /// This set with other counts.
    pub(super) fn with_rules(&self, rules: Vec<Arc<Rule>>) -> Arc<Self> {
        let (decisions, context) = (Arc::clone(&self.decisions), Arc::clone(&self.context));
        Self::counted_by(decisions, context, self.plan.clone(), rules, true)
    }

    fn counted_by(
        decisions: Arc<[Decisions]>,
        context: Arc<Context>,
        plan: Option<Arc<str>>,
        rules: Vec<Arc<Rule>>,
        may_go: bool,
    ) -> Arc<Self> {
        let is_simple = |rule: &Arc<Rule>| {
            rule.class == Class::Rate
                && !rule.is_shadow
                && !rule.is_metered
                && rule.refund_on.is_empty()
        };
        RULE_SETS.insert(|ticket| Self {
            context,
            plan,
            metered: rules.iter().filter(|rule| rule.is_metered).cloned().collect(),
            needs_tab: !rules.iter().all(is_simple),
            has_shadows: rules.iter().any(|rule| rule.is_shadow),
            rules: rules.into(),
            may_go,
            ticket,
            decisions,
        })
    }

    #[inline]
    pub(crate) fn reference(self: &Arc<Self>) -> SetRef {
        if self.may_go { SetRef::Held(Arc::clone(self)) } else { self.lasting_reference() }
    }

    /// For a limiter's original limits.
    #[inline(always)]
    pub(crate) fn lasting_reference(&self) -> SetRef {
        SetRef::Lasting(self.ticket)
    }

    /// Whether any of the limits can refuse.
    pub(crate) fn is_enforced(&self) -> bool {
        self.rules.iter().any(|rule| !rule.is_shadow)
    }

    /// Whether [`charge_simply`](Self::charge_simply) is all that a request needs.
    pub(super) fn is_simple(&self) -> bool {
        !self.needs_tab && self.namespace().is_local()
    }

    #[inline(always)]
    pub(crate) fn charge_simply(
        &self,
        key: KeyDigest,
        now: Moment,
        cost: u64,
        report: Option<&mut Report>,
    ) -> Decision {
        let charge = Charge { key, rules: &self.rules, now, cost };
        self.namespace().charge_locally(&charge, report).inspect(|_| self.count_admission(&[]))
    }

    #[inline(always)]
    fn count_admission(&self, spared: &[Shortfall]) {
        for (limit, decisions) in self.decisions.iter().enumerate() {
            if spared.iter().all(|shortfall| shortfall.limit != limit) {
                decisions.admitted.increment(1);
            }
        }
    }

    /// `rule` is one of this set's.
    fn decisions_of(&self, rule: &Arc<Rule>) -> impl Iterator<Item = &Decisions> {
        self.rules
            .iter()
            .zip(&*self.decisions)
            .filter(|(own, _)| Arc::ptr_eq(own, rule))
            .map(|(_, it)| it)
    }

    /// Charges any set. The ruling must go to [`conclude`](Self::conclude) as soon as it comes.
    #[inline(always)]
    pub(crate) fn charge(
        &self,
        Order { key, now, cost, .. }: Order,
        wants_standings: bool,
    ) -> Answer<Ruling> {
        let charge = Charge { key, rules: &self.rules, now, cost };
        self.namespace().charge(&charge, wants_standings || self.has_shadows)
    }

    #[inline(always)]
    pub(crate) fn conclude(
        self: &Arc<Self>,
        Order { key, now, cost, waiver }: Order,
        Ruling { decision, report, unix }: Ruling,
        subject: &impl Subject,
    ) -> Result<Admission, Refusal> {
        let now = Moment { unix, ..now };
        let stamp = decision.map_err(|denial| self.refuse(&self.rules, denial, now, subject))?;
        self.count_admission(&report.spared);
        let tab = (self.needs_tab || waiver.is_unrouted).then(|| {
            self.note_spared(&self.rules, &report, now, subject);
            let order = Order { key, now: Moment { tick: stamp, ..now }, cost, waiver };
            OpenTab::new(Arc::clone(self), order, &report, subject)
        });
        Ok(Admission { stamp, tab, standings: report.standings, unix })
    }

    /// Logs what the shadow limits among `rules` would have refused.
    pub(super) fn note_spared(
        &self,
        rules: &[Arc<Rule>],
        report: &Report,
        now: Moment,
        subject: &impl Subject,
    ) {
        for &Shortfall { limit, obstacle } in &report.spared {
            self.decisions_of(&rules[limit]).for_each(|decisions| decisions.shadow.increment(1));
            self.voice().note_shadow_breach(
                &rules[limit],
                obstacle,
                self.plan.as_deref(),
                subject,
                now.tick,
            );
        }
    }

    #[cold]
    pub(crate) fn refuse(
        &self,
        rules: &Arc<[Arc<Rule>]>,
        denial: Box<Denial>,
        now: Moment,
        subject: &impl Subject,
    ) -> Refusal {
        self.decisions_of(&rules[denial.shortfall.limit]).for_each(|it| it.refused.increment(1));
        let breach = Breach { rules: Arc::clone(rules), denial, unix: now.unix };
        self.voice().refuse_breach(breach, self.plan.as_deref(), subject, now.tick)
    }

    /// Gives back `units` of a charge that had no tab.
    pub(crate) fn refund(&self, key: KeyDigest, stamp: Tick, units: u64) {
        let (stamp, delta) = (Moment::at(stamp), 0_i64.saturating_sub_unsigned(units));
        let corrections: smallvec::SmallVec<[_; 4]> =
            self.rules.iter().map(|rule| Correction { rule, stamp, delta }).collect();
        self.namespace().settle(key, self.context.now(None), &corrections);
    }

    #[inline]
    pub(super) fn namespace(&self) -> &Namespace {
        &self.context.namespace
    }

    #[inline]
    pub(crate) fn voice(&self) -> &Arc<Voice> {
        &self.context.voice
    }
}

impl Drop for RuleSet {
    fn drop(&mut self) {
        RULE_SETS.remove(self.ticket);
    }
}
