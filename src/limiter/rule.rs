//! Checking a [`Limit`] into a [`Rule`].

use std::{collections::BTreeSet, sync::Arc};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{Dimensions, Plan, Policy};
use crate::{
    error::{BuildError, checked_name},
    key::Route,
    limit::{Class, Limit, Options, Shape},
    store::{
        LayerStore, StoredName,
        types::{RecordKind, Rule},
    },
    util::{
        metrics::{self, Decisions},
        statuses::Statuses,
    },
};

/// What a route may have that a name in a header may not.
const NOT_IN_NAMES: &AsciiSet = &CONTROLS.add(b'"').add(b'\\').add(b',').add(b';').add(b'%');

/// Checks what can be checked of a limit by itself.
pub(super) fn check(limit: &Limit) -> Result<(), BuildError> {
    let options = limit.checked().map(|_| limit.options())?;
    options.name.clone().map(|name| checked_name("limit name", name)).transpose()?;
    let is_unfit = |name: &&String| name.is_empty() || name.contains(char::is_control);
    if let Some(name) = options.stored_as.as_ref().filter(is_unfit) {
        return Err(BuildError::new("stored_as", format!("{name:?} is not the name of a limit")));
    }
    if let Some(credits) = &options.overage {
        let credits = Limit::from((**credits).clone());
        let own = credits.options();
        if options.is_shadow || own.is_shadow {
            return Err(BuildError::new("then", "a cap with credits behind it has no shadow mode"));
        }
        if own.unit.is_some() && own.unit != options.unit
            || own.refund_on.is_some() && own.refund_on != options.refund_on
            || own.is_metered && !options.is_metered
        {
            let problem = "the cap's `unit`, `metered` and `refund_on` hold for its credits too; set them on the cap";
            return Err(BuildError::new("then", problem));
        }
        check(&credits)?;
    }
    match options.refund_on.iter().flatten().find(|status| !(100..600).contains(*status)) {
        Some(status) => {
            Err(BuildError::new("refund_on", format!("{status} is not an HTTP status")))
        }
        None => Ok(()),
    }
}

/// Returns where `policy` keeps its money. A route's cap with no name is left out, since routes come and go.
pub(super) fn stored_names(policy: &Policy) -> Result<Vec<StoredName>, BuildError> {
    let mut names = Vec::new();
    for plan in policy.all_plans() {
        let routes = plan.routes.iter().map(|(_, limit)| (limit, true));
        for (limit, is_on_route) in plan.limits.iter().map(|limit| (limit, false)).chain(routes) {
            for limit in [Some(limit.clone()), limit.overage()].into_iter().flatten() {
                let ((algorithm, shape), options) = (limit.checked()?, limit.options());
                let (class, given) =
                    (algorithm.class(), options.stored_as.as_ref().or(options.name.as_ref()));
                if class == Class::Credits
                    || class == Class::Cap && (given.is_some() || !is_on_route)
                {
                    let name = given
                        .cloned()
                        .unwrap_or_else(|| default_name(&shape, class, options, None));
                    let is_new = options.stored_as.is_some() && options.stored_as == options.name;
                    names.push(StoredName::new(&shape.name, &name, &options.scopes, is_new));
                }
            }
        }
    }
    names.sort_unstable();
    names.dedup();
    Ok(names)
}

/// What the limits of one plan are compiled against.
pub(super) struct Compiler<'a> {
    pub(super) store: &'a LayerStore,
    pub(super) plan: &'a str,
    pub(super) dimensions: &'a Dimensions,
    pub(super) header_unit: Option<&'a str>,
}

/// Returns the one unit that the built-in headers of `plan` speak of: requests if any limit that they
/// report counts those, or else the unit of the first.
pub(super) fn header_unit(plan: &Plan) -> Option<&str> {
    let is_reported = |limit: &&Limit| {
        !limit.options().is_shadow
            && limit.checked().is_ok_and(|(it, _)| it.class() != Class::Concurrency)
    };
    let units = plan.all_limits().filter(is_reported).map(|limit| limit.options().unit.as_deref());
    units.min_by_key(Option::is_some).flatten()
}

impl Compiler<'_> {
    /// A cap with credits behind it makes two rules.
    pub(super) fn compile(
        &self,
        limit: &Limit,
        route: Option<&Route>,
    ) -> Result<Vec<Rule>, BuildError> {
        let mut rules = vec![self.compile_one(limit, route, false)?];
        if let Some(credits) = limit.overage() {
            rules.push(self.compile_one(&credits, route, true)?);
        }
        Ok(rules)
    }

    fn compile_one(
        &self,
        limit: &Limit,
        route: Option<&Route>,
        is_overage: bool,
    ) -> Result<Rule, BuildError> {
        check(limit)?;
        let (Self { store, plan, dimensions, header_unit }, options) = (self, limit.options());
        let (algorithm, shape) = limit.checked()?;
        let class = algorithm.class();
        let name =
            options.name.clone().unwrap_or_else(|| default_name(&shape, class, options, route));
        let unknown = |setting, problem| {
            BuildError::new(setting, problem).within(format_args!("limit {name:?}"))
        };
        let mut scopes = 0;
        for scope in &options.scopes {
            scopes |= 1 << dimensions.scope(scope).map_err(|problem| unknown("each", problem))?;
        }
        let unit = options.unit.as_deref().map(|unit| dimensions.unit(unit)).transpose();
        let unit =
            unit.map_err(|problem| unknown("unit", problem + "; a limit on requests has no unit"))?;
        if class.is_durable() && !store.is_store_chosen {
            let problem = format!(
                "a restart would erase {name:?}; name a store with `.store(..)`: a FileStore, a RedisStore, or a MemoryStore if that is acceptable",
            );
            return Err(BuildError::new("store", problem));
        }
        let refund_on = match &options.refund_on {
            Some(statuses) => Statuses::default().with(statuses.iter().copied()),
            None if class.is_durable() => Statuses::default().with([401]).with(500..600),
            None => Statuses::default(),
        };
        let stored_name = options.stored_as.as_ref().unwrap_or(&name);
        Ok(Rule {
            id: store.id_of(RecordKind::of(class), &format!("{stored_name}/{}", shape.name)),
            #[cfg(feature = "redis")]
            stored_name: stored_name.as_str().into(),
            has_overage: options.overage.is_some(),
            is_overage,
            decisions: Decisions::new(store.name.as_deref(), plan, &name),
            units_charged: match is_overage {
                true => metrics::unreported(),
                false => {
                    metrics::units(store.name.as_deref(), plan, &name, options.unit.as_deref())
                }
            },
            name: name.into(),
            shape,
            class,
            algorithm,
            scopes,
            unit: unit.map(|position| (position, Arc::clone(&dimensions.units[position]))),
            is_in_header_unit: options.unit.as_deref() == *header_unit,
            is_shadow: options.is_shadow,
            is_metered: options.is_metered,
            refund_on,
        })
    }
}

/// It is like `GET /chat window-60s tokens each key each model`.
fn default_name(shape: &Shape, class: Class, options: &Options, route: Option<&Route>) -> String {
    // A customer has one balance, whichever route spends it and whatever its unit comes to be called.
    if class == Class::Credits {
        return shape.name.to_string();
    }
    let route =
        route.map(|route| utf8_percent_encode(&route.to_string(), NOT_IN_NAMES).to_string());
    let scopes: BTreeSet<_> = options.scopes.iter().map(|scope| format!("each {scope}")).collect();
    let words = route.into_iter().chain([shape.name.to_string()]).chain(options.unit.clone());
    words.chain(scopes).collect::<Vec<_>>().join(" ")
}

#[cfg(feature = "governor")]
impl From<governor::Quota> for crate::limit::TokenBucket {
    fn from(quota: governor::Quota) -> Self {
        Self::new(1, quota.replenish_interval()).burst(quota.burst_size().get().into())
    }
}
