//! A [`Policy`] after checking, laid out to find a request's limits quickly.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashSet},
    sync::{Arc, Once},
};

use hashbrown::HashMap;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{Context, Plan, Policy, RuleSet, overrides::Overrides};
use crate::{
    BuildError, KeyDigest, Limit,
    key::{Certainty, Endpoint, Route, RouteTable},
    limit::{Class, Rule},
};

/// What a route may have that a name in a header may not.
const NOT_IN_NAMES: &AsciiSet = &CONTROLS.add(b'"').add(b'\\').add(b',').add(b';').add(b'%');

#[derive(Debug)]
pub(crate) struct Rulebook {
    default: PlanRules,
    plans: HashMap<String, PlanRules>,
    pub(super) overrides: Overrides,
    unknown_plan: Once,
    /// Every limit of every plan, once for each state.
    pub(super) all: Arc<[Arc<Rule>]>,
}

#[derive(Debug)]
pub(crate) struct PlanRules {
    /// For requests that match no route.
    base: Arc<RuleSet>,
    routes: Option<RouteTable<Arc<RuleSet>>>,
    /// Every limit of this plan, once for each state.
    pub(super) all: Arc<[Arc<Rule>]>,
}

impl Rulebook {
    /// A replacement can itself be replaced, and so be gone before its requests are answered.
    pub(super) fn new(
        policy: Policy,
        context: &Arc<Context>,
        is_replacement: bool,
    ) -> Result<Self, BuildError> {
        if !policy.plans.is_empty() && !context.traits.can_choose_plans {
            return Err(BuildError::new(
                "policy",
                "it has plans, but the Layer has no `.plan_by(..)` to choose one",
            ));
        }
        let compile = |name, plan| Compiler { context, plan: name, is_replacement }.plan(plan);
        let default = compile(None, policy.default).map_err(|error| match policy.plans.len() {
            0 => error,
            _ => error.within(format_args!("the default plan")),
        })?;
        let mut all = default.all.to_vec();
        let mut plans = HashMap::with_capacity(policy.plans.len());
        for (name, plan) in policy.plans {
            let rules = compile(Some(name.as_str().into()), plan)
                .map_err(|error| error.within(format_args!("plan {name:?}")))?;
            all.extend_from_slice(&rules.all);
            if plans.contains_key(&name) {
                return Err(BuildError::new("plan name", format!("two plans are called {name:?}")));
            }
            plans.insert(name, rules);
        }
        let all = distinct(all);
        Ok(Self {
            default,
            plans,
            overrides: Overrides::new(policy.overrides, &all, context)?,
            unknown_plan: Once::new(),
            all,
        })
    }

    /// `set`, with any counts that `key` has of its own.
    #[inline]
    pub(crate) fn for_key<'a>(
        &self,
        key: KeyDigest,
        set: &'a Arc<RuleSet>,
    ) -> Cow<'a, Arc<RuleSet>> {
        self.overrides.set(key, set)
    }

    #[inline]
    pub(crate) fn plan(&self, name: Option<&str>) -> &PlanRules {
        let named = |name| self.plans.get(name).or_else(|| self.note_unknown(name));
        name.and_then(named).unwrap_or(&self.default)
    }

    /// It may be meant, or may be a slip that has put paying customers on the default plan.
    #[inline]
    fn note_unknown(&self, plan: &str) -> Option<&PlanRules> {
        self.unknown_plan.call_once(|| {
            let (layer, plan) = (&self.default.base.context.namespace.name, plan.get(..64).unwrap_or(plan));
            tracing::warn!(target: "tower_quota", layer, plan, "the policy has no such plan, so the default applies");
        });
        None
    }

    /// The limits of every request, if all have the same.
    pub(super) fn only_rules(&self) -> Option<&Arc<RuleSet>> {
        let is_uniform =
            self.plans.is_empty() && self.default.routes.is_none() && self.overrides.is_empty();
        is_uniform.then_some(&self.default.base)
    }
}

impl PlanRules {
    /// Returns `None` if the path can be read as more than one route.
    #[inline]
    pub(crate) fn rules<'a>(
        &self,
        endpoint: impl FnOnce() -> Option<Endpoint<'a>>,
    ) -> Option<(&Arc<RuleSet>, Certainty)> {
        let found = self.routes.as_ref().and_then(|routes| Some(routes.find(endpoint()?)));
        match found.as_ref().map(Result::as_deref) {
            None | Some(Ok([])) => Some((&self.base, Certainty::Exact)),
            Some(Ok(&[only])) => Some(only),
            Some(_) => None,
        }
    }

    pub(crate) fn base(&self) -> &Arc<RuleSet> {
        &self.base
    }

    /// Whether any of the plan's limits can refuse.
    pub(crate) fn is_enforced(&self) -> bool {
        self.all.iter().any(|rule| !rule.is_shadow)
    }
}

struct Compiler<'a> {
    context: &'a Arc<Context>,
    plan: Option<Arc<str>>,
    is_replacement: bool,
}

impl Compiler<'_> {
    fn plan(&self, plan: Plan) -> Result<PlanRules, BuildError> {
        if plan.limits.is_empty() && plan.routes.is_empty() && !plan.is_unlimited {
            return Err(BuildError::new(
                "limit",
                "there is none; add one with `.limit(..)`, or use `Plan::unlimited()`",
            ));
        }
        let base = plan
            .limits
            .iter()
            .map(|limit| self.rule(limit, None))
            .collect::<Result<Vec<_>, _>>()?;
        let mut all = base.clone();

        let mut by_route = BTreeMap::<Route, Vec<Arc<Rule>>>::new();
        for (text, limit) in &plan.routes {
            let route = Route::parse("route", text)?;
            let rule = self
                .rule(limit, Some(&route))
                .map_err(|error| error.within(format_args!("route {text:?}")))?;
            all.push(Arc::clone(&rule));
            by_route.entry(route).or_insert_with(|| base.clone()).push(rule);
        }
        let mut routes = None;
        for (route, rules) in by_route {
            let rules = self
                .rule_set(rules)
                .map_err(|error| error.within(format_args!("route \"{route}\"")))?;
            routes.get_or_insert_with(RouteTable::new).insert("route", &route, rules)?;
        }
        Ok(PlanRules { base: self.rule_set(base)?, routes, all: distinct(all) })
    }

    fn rule(&self, limit: &Limit, route: Option<&Route>) -> Result<Arc<Rule>, BuildError> {
        let namespace = &self.context.namespace;
        let route =
            route.map(|route| utf8_percent_encode(&route.to_string(), NOT_IN_NAMES).to_string());
        let rule = limit.to_rule(route.as_deref(), |identity| namespace.scope(identity))?;
        if rule.class.is_durable() && !namespace.is_store_chosen {
            let problem = format!(
                "a restart would erase {:?}; name a store with `.store(..)`: a FileStore, a RedisStore, or a MemoryStore if that is acceptable",
                rule.name,
            );
            return Err(BuildError::new("store", problem));
        }
        Ok(Arc::new(rule))
    }

    fn rule_set(&self, rules: Vec<Arc<Rule>>) -> Result<Arc<RuleSet>, BuildError> {
        let mut names = HashSet::new();
        if let Some(twin) = rules.iter().find(|rule| !names.insert(rule.name.to_ascii_lowercase()))
        {
            let problem = format!("two limits are called {:?}; give one another `name`", twin.name);
            return Err(BuildError::new("limit name", problem));
        }
        if rules.iter().filter(|rule| rule.class == Class::Credits).count() > 1 {
            return Err(BuildError::new("Credits", "a request can be paid from only one balance"));
        }
        Ok(RuleSet::new(Arc::clone(self.context), self.plan.clone(), rules, self.is_replacement))
    }
}

fn distinct(mut rules: Vec<Arc<Rule>>) -> Arc<[Arc<Rule>]> {
    let mut scopes = HashSet::new();
    rules.retain(|rule| scopes.insert(rule.scope));
    rules.into()
}
