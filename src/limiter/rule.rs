//! Checking a [`Limit`] into a [`Rule`].

use std::{collections::BTreeSet, sync::Arc};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{Dimensions, Plan};
use crate::{
    error::{BuildError, checked_name},
    key::Route,
    limit::{Class, Limit, Options, Shape},
    store::{
        LayerStore,
        types::{RecordKind, Rule},
    },
    util::{metrics::Decisions, statuses::Statuses},
};

/// What a route may have that a name in a header may not.
const NOT_IN_NAMES: &AsciiSet = &CONTROLS.add(b'"').add(b'\\').add(b',').add(b';').add(b'%');

/// Checks what can be checked of a limit by itself.
pub(super) fn check(limit: &Limit) -> Result<(), BuildError> {
    let options = limit.checked().map(|_| limit.options())?;
    options.name.clone().map(|name| checked_name("limit name", name)).transpose()?;
    match options.refund_on.iter().flatten().find(|status| !(100..600).contains(*status)) {
        Some(status) => {
            Err(BuildError::new("refund_on", format!("{status} is not an HTTP status")))
        }
        None => Ok(()),
    }
}

/// What the limits of one plan are compiled against.
pub(super) struct Compiler<'a> {
    pub(super) store: &'a LayerStore,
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
    pub(super) fn compile(&self, limit: &Limit, route: Option<&Route>) -> Result<Rule, BuildError> {
        check(limit)?;
        let (Self { store, dimensions, header_unit }, options) = (self, limit.options());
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
        Ok(Rule {
            id: store.id_of(RecordKind::of(class), &format!("{name}/{}", shape.name)),
            decisions: Decisions::new(store.name.as_deref(), &name),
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
