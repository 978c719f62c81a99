//! The limits that one request is held to.

use std::{
    collections::HashSet,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use http::Extensions;

use super::Meter;
use crate::{error::BuildError, key::Certainty, limit::Class, store::types::Rule};

/// The rules of one plan and route, which are charged together.
#[derive(Clone, Debug, Default)]
pub(crate) struct RuleSet {
    pub(crate) rules: Arc<[Rule]>,
    /// It is `None` for the default plan.
    pub(super) plan: Option<Arc<str>>,
    /// Names the set in this policy and later ones. A set has none if its requests need a ledger.
    pub(crate) id: Option<u64>,
    pub(super) has_shadows: bool,
    pub(crate) has_money: bool,
    pub(super) is_metered: bool,
    /// The units that any plan of the policy meters, since one handler serves them all.
    pub(crate) metered_units: MeteredUnits,
}

/// `None` stands for requests.
pub(super) type MeteredUnits = Arc<[Option<Arc<str>>]>;

impl RuleSet {
    pub(super) fn new(
        rules: Vec<Rule>,
        plan: Option<Arc<str>>,
        metered_units: MeteredUnits,
    ) -> Result<Self, BuildError> {
        if rules.iter().filter(|rule| rule.class == Class::Credits).count() > 1 {
            return Err(BuildError::new("Credits", "a request can be paid from only one balance"));
        }
        let mut names = HashSet::new();
        if let Some(twin) = rules.iter().find(|rule| !names.insert(rule.name.to_ascii_lowercase()))
        {
            let problem = format!("two limits are called {:?}; give one another `name`", twin.name);
            return Err(BuildError::new("limit name", problem));
        }
        let id = rules.iter().all(|rule| rule.is_final() && !rule.is_shadow).then(|| {
            let mut hasher = DefaultHasher::new();
            (&plan, rules.iter().map(|rule| rule.id).collect::<Vec<_>>()).hash(&mut hasher);
            hasher.finish()
        });
        Ok(Self {
            has_shadows: rules.iter().any(|rule| rule.is_shadow),
            has_money: rules.iter().any(|rule| rule.class.is_durable()),
            is_metered: rules.iter().any(|rule| rule.is_metered),
            rules: rules.into(),
            plan,
            id,
            metered_units,
        })
    }

    /// Returns the limits of a request that may reach any of `routes`, or `None` if they cannot be
    /// charged together. Money is given back if the response shows that it missed a loose match.
    #[cold]
    pub(super) fn of_routes(routes: &[(&Arc<Self>, Certainty)]) -> Option<Self> {
        let mut rules: Vec<Rule> = Vec::new();
        for &(set, certainty) in routes {
            // A redirect from a handler that axum chose is that handler's work.
            let misses: &[u16] = match certainty {
                Certainty::Exact => &[],
                Certainty::Routed => &[404, 405],
                Certainty::Loose => &[404, 405, 301, 302, 303, 307, 308],
            };
            for rule in &*set.rules {
                let misses = misses.iter().copied().filter(|_| rule.class.is_durable());
                let rule = Rule { refund_on: rule.refund_on.with(misses), ..rule.clone() };
                match rules.iter_mut().find(|known| known.is_same_as(&rule)) {
                    // A cap and its balance go together or not at all.
                    Some(known) if known.overage_role() != rule.overage_role() => return None,
                    Some(known) if known.is_looser_than(&rule) => *known = rule,
                    Some(_) => {}
                    None => rules.push(rule),
                }
            }
        }
        if rules.iter().filter(|rule| rule.has_overage).count() > 1 {
            return None;
        }
        let Self { plan, metered_units, .. } = (**routes[0].0).clone();
        Some(Self { id: None, ..Self::new(rules, plan, metered_units).ok()? })
    }

    /// Returns these limits for a request whose key may stand for no route at all.
    #[cold]
    pub(crate) fn refunded_on_404(&self) -> Self {
        let refunded = |rule: &Rule| Rule { refund_on: rule.refund_on.with([404]), ..rule.clone() };
        Self { rules: self.rules.iter().map(refunded).collect(), id: None, ..self.clone() }
    }

    /// Returns those of these limits that `other` does not have.
    #[cold]
    pub(super) fn without(&self, other: &Self) -> Self {
        let has = |rule: &Rule| other.rules.iter().any(|known| known.is_same_as(rule));
        let is_paid = self.rules.iter().any(|rule| rule.overage_role() != [false; 2] && has(rule));
        let is_left = |rule: &&Rule| !has(rule) && (!is_paid || rule.overage_role() == [false; 2]);
        Self {
            rules: self.rules.iter().filter(is_left).cloned().collect(),
            id: None,
            ..self.clone()
        }
    }

    /// Lets the meter of a request that keeps no ledger know that it is no mistake.
    #[inline(always)]
    pub(crate) fn vouch_for_meter(self: &Arc<Self>, extensions: &mut Extensions) {
        if !self.metered_units.is_empty() {
            Meter::within(extensions).connect(self, None, None);
        }
    }

    /// Whether any of the limits can refuse.
    pub(crate) fn is_enforced(&self) -> bool {
        self.rules.iter().any(|rule| !rule.is_shadow)
    }
}

impl Rule {
    fn overage_role(&self) -> [bool; 2] {
        [self.has_overage, self.is_overage]
    }

    fn is_looser_than(&self, other: &Self) -> bool {
        (self.is_shadow, self.algorithm.count()) > (other.is_shadow, other.algorithm.count())
    }
}
