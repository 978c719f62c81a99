//! The only caller of stores: plans, shadow mode and settlement, and the handles that users hold.

mod allowance;
mod builder;
mod caller;
mod handle;
mod locks;
mod meter;
mod overrides;
mod policy;
mod rule_set;
mod rulebook;
mod tab;

use std::sync::Arc;

pub use self::{
    allowance::Allowance,
    builder::LimiterBuilder,
    handle::Limiter,
    locks::{Lock, Locks},
    meter::{Meter, Permit},
    policy::{Plan, Policy},
};
pub(crate) use self::{
    rule_set::{Admission, Order, RuleSet, SetRef},
    rulebook::{PlanRules, Rulebook},
    tab::{OpenTab, Outcome, Waiver},
};
pub(crate) use crate::store::Placement;
use crate::{KeyDigest, KeyValue, limit::Moment, reply::Voice, store::Namespace};

/// The part of a limiter that stays when its policy is replaced.
#[derive(Debug)]
struct Context {
    namespace: Namespace,
    voice: Arc<Voice>,
    traits: Traits,
}

/// What a limiter must know of the Layer that it serves.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Traits {
    /// How IPv6 addresses are grouped.
    pub(crate) ipv6_prefix: u8,
    pub(crate) keys_are_loggable: bool,
    pub(crate) can_choose_plans: bool,
}

impl Context {
    #[inline(always)]
    fn digest(&self, key: &KeyValue<'_>) -> KeyDigest {
        key.digest(self.namespace.store.digester(), self.traits.ipv6_prefix)
    }

    #[inline]
    fn now(&self, billing_day: Option<u8>) -> Moment {
        Moment::new(self.namespace.clock.now(), billing_day)
    }
}
