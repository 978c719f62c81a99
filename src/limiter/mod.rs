//! The only caller of stores for limits: policies, shadow mode, refunds, and the handles that users hold.
//!
//! A [`Policy`] is [`compiled`] into a [`RuleSet`] for each plan and route. Charging one gives an
//! [`Admitted`], which has a [`ledger`] if there is anything to settle later.

mod accounts;
mod admitted;
mod allowance;
mod builder;
mod choices;
mod compiled;
mod current;
mod dimensions;
mod handle;
mod ledger;
mod meter;
mod overrides;
mod policy;
#[cfg(feature = "serde")]
mod policy_file;
mod rule;
mod rule_set;
mod usage_event;

use std::{collections::HashMap, sync::Arc};

use arc_swap::ArcSwapOption;
use parking_lot::RwLock;

pub(crate) use self::{
    admitted::Admitted,
    builder::{Settings, shared_settings},
    compiled::{CompiledPolicy, PlanRules},
    dimensions::{Dimensions, Inputs},
    ledger::{Ending, OpenLedger},
    rule_set::RuleSet,
    usage_event::{AccountText, UsageHook},
};
pub use self::{
    allowance::Allowance,
    builder::LimiterBuilder,
    handle::Limiter,
    meter::{Meter, Permit},
    policy::{Plan, Policy},
    usage_event::UsageEvent,
};
use self::{current::Current, overrides::Overrides};
use crate::{
    error::BuildError,
    key::{KeyValue, Source},
    limit::Moment,
    reply::Responder,
    store::LayerStore,
    util::{
        digest::KeyDigest,
        registry::{Registry, Ticket},
    },
};

static ENGINES: Registry<Engine> = Registry::new();

/// The state that a Layer and all of its handles share.
#[derive(Debug)]
pub(crate) struct Engine {
    pub(crate) store: LayerStore,
    pub(crate) responder: Arc<Responder>,
    on_usage: UsageHook,
    key_options: KeyOptions,
    pub(crate) policy: Current,
    /// These are apart from the policy, so that a large list is freed as soon as it is replaced.
    overrides: ArcSwapOption<Overrides>,
    /// The latest form of each set that has been in force, for the refunds of requests that hold none.
    sets: RwLock<HashMap<u64, Arc<RuleSet>>>,
    ticket: Ticket,
}

/// What a limiter must know of the keys that it will be given.
#[derive(Clone, Debug)]
pub(crate) struct KeyOptions {
    /// The Layer's key. A limiter without a Layer has none.
    pub(crate) source: Option<Source>,
    /// How IPv6 addresses are grouped.
    pub(crate) ipv6_prefix: u8,
    /// The scopes and units that the Layer declares.
    pub(crate) dimensions: Option<Dimensions>,
    /// How IPv6 addresses are grouped in each of those scopes.
    pub(crate) scope_prefixes: Vec<u8>,
    pub(crate) are_loggable: bool,
    pub(crate) can_choose_plans: bool,
}

impl Engine {
    fn new(
        store: LayerStore,
        responder: Arc<Responder>,
        on_usage: UsageHook,
        key_options: KeyOptions,
        policy: Policy,
    ) -> Result<Arc<Self>, BuildError> {
        let (overrides, sets, current) =
            (ArcSwapOption::empty(), RwLock::default(), Current::new());
        let engine = ENGINES.insert(|ticket| Self {
            store,
            responder,
            on_usage,
            key_options,
            policy: current,
            overrides,
            sets,
            ticket,
        });
        engine.replace(policy).map(|()| engine)
    }

    fn replace(&self, mut policy: Policy) -> Result<(), BuildError> {
        let overrides = std::mem::take(&mut policy.overrides);
        let compiled = CompiledPolicy::new(&policy, self, !overrides.is_empty())?;
        let overrides = compiled
            .has_overrides
            .then(|| Overrides::new(overrides, &compiled.all, self))
            .transpose()?;
        let names = rule::stored_names(&policy)?;
        self.store
            .declare(names, &compiled.all)
            .map_err(|problem| BuildError::new("limit name", problem))?;
        // The lock also keeps two replacements from being mixed.
        let mut sets = self.sets.write();
        sets.extend(compiled.sets().filter_map(|set| Some((set.id?, Arc::clone(set)))));
        let replaced = self.overrides.swap(overrides.map(Arc::new));
        self.policy.set(compiled);
        drop((sets, replaced));
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn digest(&self, key: &KeyValue<'_>) -> KeyDigest {
        key.digest(self.store.store.digester(), self.key_options.ipv6_prefix)
    }

    #[inline]
    pub(crate) fn now(&self, billing_day: Option<u8>) -> Moment {
        Moment::new(self.store.clock.now(), billing_day)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        ENGINES.remove(self.ticket);
    }
}
