//! A [`Policy`] after checking, laid out to find a request's limits quickly.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use hashbrown::HashMap;

use super::{
    Dimensions, Engine, Plan, Policy, RuleSet,
    rule::{Compiler, header_unit},
};
use crate::{
    error::BuildError,
    key::{Certainty, Endpoint, Route, RouteTable},
    store::types::Rule,
    util::log,
};

/// The plans of one policy. Threads keep it for a while, so it holds no store.
#[derive(Debug, Default)]
pub(crate) struct CompiledPolicy {
    default: PlanRules,
    plans: HashMap<String, PlanRules>,
    pub(super) dimensions: Dimensions,
    pub(super) has_overrides: bool,
    has_named_unknown_plan: AtomicBool,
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
        policy: Policy,
        engine: &Engine,
        has_overrides: bool,
    ) -> Result<Self, BuildError> {
        if !policy.plans.is_empty() && !engine.key_options.can_choose_plans {
            let problem = "it has plans, but the Layer has no `.plan_by(..)` to choose one";
            return Err(BuildError::new("policy", problem));
        }
        let declared = engine.key_options.dimensions.clone();
        let dimensions = declared.map_or_else(|| Dimensions::named_in(&policy), Ok)?;
        // A handler may name a unit that only another plan meters, and a meter must know it all the same.
        let is_metered = policy.limits().any(|limit| limit.options().is_metered);
        let meter_units =
            (is_metered && !dimensions.units.is_empty()).then(|| dimensions.units[..].into());
        let compile = |name: Option<&str>, plan: Plan| {
            let compiler = Compiler {
                store: &engine.store,
                dimensions: &dimensions,
                header_unit: header_unit(&plan),
            };
            PlanRules::new(name.map(Arc::from), &plan, &compiler, &meter_units)
        };
        let default = compile(None, policy.default).map_err(|error| match policy.plans.len() {
            0 => error,
            _ => error.within(format_args!("the default plan")),
        })?;
        let mut all = default.all.to_vec();
        let mut plans = HashMap::with_capacity(policy.plans.len());
        for (name, plan) in policy.plans {
            let rules = compile(Some(&name), plan)
                .map_err(|error| error.within(format_args!("plan {name:?}")))?;
            all.extend_from_slice(&rules.all);
            if plans.contains_key(&name) {
                return Err(BuildError::new("plan name", format!("two plans are called {name:?}")));
            }
            plans.insert(name, rules);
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
        let (layer, has_named_unknown_plan) = (engine.store.name.clone(), AtomicBool::new(false));
        Ok(Self {
            default,
            plans,
            dimensions,
            has_overrides,
            has_named_unknown_plan,
            layer,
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
        if !self.has_named_unknown_plan.load(Relaxed)
            && !self.has_named_unknown_plan.swap(true, Relaxed)
        {
            let (layer, plan) = (&self.layer, plan.get(..64).unwrap_or(plan));
            log::guard(
                || tracing::warn!(target: "tower_quota", layer, plan, "the policy has no such plan, so the default applies"),
            );
        }
        None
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
        meter_units: &Option<Arc<[Arc<str>]>>,
    ) -> Result<Self, BuildError> {
        if plan.limits.is_empty() && plan.routes.is_empty() && !plan.is_unlimited {
            let problem = "there is none; add one with `.limit(..)`, or use `Plan::unlimited()`";
            return Err(BuildError::new("limit", problem));
        }
        let set_of = |rules| RuleSet::new(rules, name.clone(), meter_units.clone());
        let base = plan
            .limits
            .iter()
            .map(|limit| compiler.compile(limit, None))
            .collect::<Result<Vec<_>, _>>()?;
        let mut all = base.clone();

        let mut by_route = BTreeMap::<Route, Vec<Rule>>::new();
        for (text, limit) in &plan.routes {
            let route = Route::parse("route", text)?;
            let rule = compiler
                .compile(limit, Some(&route))
                .map_err(|error| error.within(format_args!("route {text:?}")))?;
            all.push(rule.clone());
            by_route.entry(route).or_insert_with(|| base.clone()).push(rule);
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
    #[inline]
    pub(crate) fn rules<'a>(
        &self,
        endpoint: impl FnOnce() -> Option<Endpoint<'a>>,
    ) -> Option<Cow<'_, Arc<RuleSet>>> {
        match self.routes.as_ref().and_then(|routes| Some((routes, endpoint()?))) {
            Some((routes, endpoint)) => match routes.find(endpoint).ok()?[..] {
                [] => Some(Cow::Borrowed(&self.base)),
                [(set, Certainty::Exact)] => Some(Cow::Borrowed(set)),
                ref routes => RuleSet::of_routes(routes).map(Arc::new).map(Cow::Owned),
            },
            None => Some(Cow::Borrowed(&self.base)),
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
