//! Checking a [`Limit`] into a [`Rule`].

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::{
    error::{BuildError, checked_name},
    key::Route,
    limit::{Class, Limit},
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
    let (_, options) = limit.checked()?;
    options.name.clone().map(|name| checked_name("limit name", name)).transpose()?;
    match options.refund_on.iter().flatten().find(|status| !(100..600).contains(*status)) {
        Some(status) => {
            Err(BuildError::new("refund_on", format!("{status} is not an HTTP status")))
        }
        None => Ok(()),
    }
}

pub(super) fn compile(
    limit: &Limit,
    route: Option<&Route>,
    store: &LayerStore,
) -> Result<Rule, BuildError> {
    check(limit)?;
    let ((algorithm, shape), options) = limit.checked()?;
    let class = algorithm.class();
    let name = match (&options.name, route) {
        (Some(name), _) => name.clone(),
        // A customer has one balance, whichever route spends it.
        (None, Some(route)) if class != Class::Credits => {
            format!("{} {}", utf8_percent_encode(&route.to_string(), NOT_IN_NAMES), shape.name)
        }
        (None, _) => shape.name.to_string(),
    };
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
        is_shadow: options.is_shadow,
        is_metered: options.is_metered,
        refund_on,
    })
}

#[cfg(feature = "governor")]
impl From<governor::Quota> for crate::limit::TokenBucket {
    fn from(quota: governor::Quota) -> Self {
        Self::new(1, quota.replenish_interval()).burst(quota.burst_size().get().into())
    }
}
