//! A [`Policy`] after checking, laid out to find a request's limits quickly.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::{Arc, OnceLock},
};

use hashbrown::HashMap;

use super::{
    Dimensions, Engine, Plan, Policy, RuleSet,
    rule::{Compiler, header_unit},
    rule_set::MeteredUnits,
};
use crate::{
    error::BuildError,
    key::{Certainty, Endpoint, Route, RouteTable},
    store::types::Rule,
    util::log,
};

/// What the default plan is called, unless another has that name.
const DEFAULT_PLAN: &str = "default";

/// A caller may have a say in the name of its plan, so only this many unknown ones are logged.
const MAX_UNKNOWN_PLANS: usize = 32;

/// The plans of one policy. Threads keep it for a while, so it holds no store.
#[derive(Debug, Default)]
pub(crate) struct CompiledPolicy {
    default: PlanRules,
    plans: HashMap<String, PlanRules>,
    pub(crate) dimensions: Dimensions,
    pub(super) has_overrides: bool,
    /// Whether the limits of one request can differ in key or cost.
    pub(super) needs_parts: bool,
    unknown_plans: [OnceLock<Box<str>>; MAX_UNKNOWN_PLANS],
    layer: Option<String>,
    /// Every limit of every plan, once for each state.
    pub(super) all: Arc<[Rule]>,
}

/// The limits of one plan, for each of its routes.
#[derive(Debug, Default)]
pub(crate) struct PlanRules {
    /// These are for requests that match no route.
    pub(super) base: Arc<RuleSet>,
    routes: Option<RouteTable<Arc<RuleSet>>>,
    /// Every limit of this plan, once for each state.
    pub(super) all: Arc<[Rule]>,
}

impl CompiledPolicy {
    pub(super) fn new(
        policy: &Policy,
        engine: &Engine,
        has_overrides: bool,
    ) -> Result<Self, BuildError> {
        if !policy.plans.is_empty() && !engine.key_options.can_choose_plans {
            let problem = "it has plans, but the Layer has no `.plan_by(..)` to choose one";
            return Err(BuildError::new("policy", problem));
        }
        let declared = engine.key_options.dimensions.clone();
        let dimensions = declared.map_or_else(|| Dimensions::named_in(policy), Ok)?;
        let metered = policy.limits().map(|limit| limit.options()).filter(|it| it.is_metered);
        let metered: BTreeSet<_> = metered.map(|options| options.unit.as_deref()).collect();
        let metered_units = metered.into_iter().map(|unit| unit.map(Arc::from)).collect();
        let compile = |name: Option<&str>, plan: &Plan| {
            let compiler = Compiler {
                store: &engine.store,
                plan: name.unwrap_or(DEFAULT_PLAN),
                dimensions: &dimensions,
                header_unit: header_unit(plan),
            };
            PlanRules::new(name.map(Arc::from), plan, &compiler, &metered_units)
        };
        let default = compile(None, &policy.default).map_err(|error| match policy.plans.len() {
            0 => error,
            _ => error.within(format_args!("the default plan")),
        })?;
        let mut all = default.all.to_vec();
        let mut plans = HashMap::with_capacity(policy.plans.len());
        for (name, plan) in &policy.plans {
            let rules = compile(Some(name), plan)
                .map_err(|error| error.within(format_args!("plan {name:?}")))?;
            all.extend_from_slice(&rules.all);
            if plans.contains_key(name) {
                return Err(BuildError::new("plan name", format!("two plans are called {name:?}")));
            }
            plans.insert(name.clone(), rules);
        }
        let mut units = HashMap::new();
        if let Some(rule) =
            all.iter().find(|rule| *units.entry(rule.id).or_insert(&rule.unit) != &rule.unit)
        {
            let problem = format!(
                "two limits called {:?} share their usage but differ in unit; give one another `name`",
                rule.name
            );
            return Err(BuildError::new("unit", problem));
        }
        drop(units);
        let has_overage = all.iter().any(|rule| rule.has_overage);
        Ok(Self {
            default,
            plans,
            needs_parts: has_overrides || has_overage || !dimensions.is_empty(),
            dimensions,
            has_overrides,
            unknown_plans: Default::default(),
            layer: engine.store.name.clone(),
            all: distinct(all),
        })
    }

    #[inline]
    pub(crate) fn plan(&self, name: Option<&str>) -> &PlanRules {
        let named = |name| self.plans.get(name).or_else(|| self.note_unknown(name));
        name.and_then(named).unwrap_or(&self.default)
    }

    /// It may be meant, or may be a slip that has put paying customers on the default plan.
    fn note_unknown(&self, plan: &str) -> Option<&PlanRules> {
        let (plan, mut is_new) = (&plan[..plan.floor_char_boundary(64)], false);
        _ = self.unknown_plans.iter().find(|known| {
            let known = known.get_or_init(|| {
                is_new = true;
                plan.into()
            });
            **known == *plan
        });
        if is_new && plan != DEFAULT_PLAN {
            let layer = &self.layer;
            log::guard(
                || tracing::warn!(target: "tower_quota", layer, plan, "the policy has no such plan, so the default applies"),
            );
        }
        None
    }

    /// Fails unless a plan is called `name`.
    pub(super) fn check_plan(&self, name: &str) -> Result<(), String> {
        if name == DEFAULT_PLAN || self.plans.contains_key(name) {
            return Ok(());
        }
        let known: Vec<_> =
            self.plans.keys().collect::<BTreeSet<_>>().into_iter().take(20).collect();
        Err(format!("no plan is called {name:?}; there are {known:?}, and {DEFAULT_PLAN:?}"))
    }

    /// Whether any plan has limits for a route that `endpoint` matches.
    pub(super) fn has_route(&self, endpoint: Endpoint<'_>) -> bool {
        let mut tables = self.plans.values().chain([&self.default]).flat_map(|plan| &plan.routes);
        tables.any(|routes| routes.find(endpoint).is_ok_and(|found| !found.is_empty()))
    }

    /// Returns a set to stand for this policy in a request that is held to none of its limits.
    pub(crate) fn any_set(&self) -> &Arc<RuleSet> {
        &self.default.base
    }

    pub(super) fn sets(&self) -> impl Iterator<Item = &Arc<RuleSet>> {
        let plans = self.plans.values().chain([&self.default]);
        plans.flat_map(|plan| plan.routes.iter().flat_map(RouteTable::values).chain([&plan.base]))
    }
}

impl PlanRules {
    fn new(
        name: Option<Arc<str>>,
        plan: &Plan,
        compiler: &Compiler<'_>,
        metered_units: &MeteredUnits,
    ) -> Result<Self, BuildError> {
        if plan.limits.is_empty() && plan.routes.is_empty() && !plan.is_unlimited {
            let problem = "there is none; add one with `.limit(..)`, or use `Plan::unlimited()`";
            return Err(BuildError::new("limit", problem));
        }
        let set_of = |rules| RuleSet::new(rules, name.clone(), Arc::clone(metered_units));
        let base = plan
            .limits
            .iter()
            .map(|limit| compiler.compile(limit, None))
            .collect::<Result<Vec<_>, _>>()?
            .concat();
        let mut all = base.clone();

        let mut by_route = BTreeMap::<Route, Vec<Rule>>::new();
        for (text, limit) in &plan.routes {
            let route = Route::parse("route", text)?;
            let rules = compiler
                .compile(limit, Some(&route))
                .map_err(|error| error.within(format_args!("route {text:?}")))?;
            all.extend_from_slice(&rules);
            by_route.entry(route).or_insert_with(|| base.clone()).extend(rules);
        }
        let mut routes = None;
        for (route, rules) in by_route {
            let set =
                set_of(rules).map_err(|error| error.within(format_args!("route \"{route}\"")))?;
            routes.get_or_insert_with(RouteTable::new).insert("route", &route, Arc::new(set))?;
        }
        Ok(Self { base: Arc::new(set_of(base)?), routes, all: distinct(all) })
    }

    /// Returns `None` if the path can be read in too many ways, or as routes with different balances.
    #[inline(always)]
    pub(crate) fn rules<'a>(
        &self,
        endpoint: impl FnOnce() -> Option<Endpoint<'a>>,
    ) -> Option<Cow<'_, Arc<RuleSet>>> {
        match self.routes.as_ref().and_then(|routes| Some((routes, endpoint()?))) {
            Some((routes, endpoint)) => self.route_rules(routes, endpoint),
            None => Some(Cow::Borrowed(&self.base)),
        }
    }

    fn route_rules<'a>(
        &'a self,
        routes: &'a RouteTable<Arc<RuleSet>>,
        endpoint: Endpoint<'_>,
    ) -> Option<Cow<'a, Arc<RuleSet>>> {
        match routes.find(endpoint).ok()?[..] {
            [] => Some(Cow::Borrowed(&self.base)),
            [(set, Certainty::Exact)] => Some(Cow::Borrowed(set)),
            ref routes => RuleSet::of_routes(routes).map(Arc::new).map(Cow::Owned),
        }
    }

    /// Whether any of the plan's limits can refuse.
    pub(crate) fn is_enforced(&self) -> bool {
        self.all.iter().any(|rule| !rule.is_shadow)
    }
}

fn distinct(mut rules: Vec<Rule>) -> Arc<[Rule]> {
    let mut seen = HashSet::new();
    rules.retain(|rule| seen.insert((rule.id, rule.scopes, rule.unit.as_ref().map(|unit| unit.0))));
    rules.into()
}
