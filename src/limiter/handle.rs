//! The public handle on a policy and its usage.

use std::{borrow::Cow, sync::Arc};

use super::{
    Admitted, CompiledPolicy, Engine, LimiterBuilder, Permit, Policy, RuleSet, choices::Choices,
};
use crate::{
    error::BuildError,
    key::{DEFAULT_IPV6_PREFIX, Endpoint, KeyValue, Source},
    limit::Moment,
    limiter::KeyOptions,
    reply::{Caller, Refusal},
    store::{
        Store,
        types::{Answer, Charge, Decision, Listener, Rule},
    },
    util::digest::KeyDigest,
};

/// Limits without a Layer: for jobs, WebSocket messages, support tools, and handlers whose auth
/// is an extractor or an interceptor. Clones share their state.
///
/// Take one from [`RateLimitLayer::limiter`](crate::RateLimitLayer::limiter) to share a Layer's
/// allowances, or build one alone.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{Limiter, TokenBucket};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = Limiter::builder().limit(TokenBucket::new(5, Duration::from_mins(1))).build()?;
///
/// limiter.check_n("alice", 2).await?;
/// assert_eq!(limiter.usage("alice").await?[0].remaining(), 3);
/// limiter.reset("alice").await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Limiter {
    pub(super) engine: Arc<Engine>,
    pub(super) choices: Choices,
}

impl Limiter {
    /// Starts a limiter that belongs to no Layer.
    pub fn builder() -> LimiterBuilder {
        LimiterBuilder::default()
    }

    /// A handle that applies the plan called `name`, or the default if there is no such plan.
    /// For a top-up, a debit or a reset, an unknown plan is an error, and the default is `"default"`.
    #[must_use]
    pub fn plan(&self, name: &str) -> Self {
        self.with(|choices| choices.plan = Some(name.into()))
    }

    /// A handle that also applies the limits of `route`, such as `GET /users/{id}`.
    /// A route that no plan has is an error when the handle is used.
    #[must_use]
    pub fn route(&self, route: &str) -> Self {
        self.with(|choices| choices.route = Some(route.into()))
    }

    /// A handle for keys whose months start on `day`. A day outside 1 to 31 is taken as the nearest.
    #[must_use]
    pub fn billing_day(&self, day: u8) -> Self {
        self.with(|choices| choices.billing_day = Some(day))
    }

    /// A handle for work that has this `value` in `scope`, such as one model.
    ///
    /// Work that is given no value for a scope shares one allowance, as requests without one do.
    #[must_use]
    pub fn scope<'a>(&self, scope: &str, value: impl Into<KeyValue<'a>>) -> Self {
        let KeyOptions { dimensions, scope_prefixes, .. } = &self.engine.key_options;
        let declared = dimensions.as_ref().and_then(|it| it.scope(scope).ok());
        let prefix = declared.map_or(DEFAULT_IPV6_PREFIX, |position| scope_prefixes[position]);
        let value = value.into();
        self.with(|choices| {
            choices.scopes.set(scope, self.engine.scope_digest(scope, &value, prefix));
            if self.engine.on_usage.0.is_some() {
                choices.scope_texts.insert(0, (scope.into(), value.to_text()));
            }
        })
    }

    /// A handle for work that costs so much in `unit`. Without this, work costs 1 in each named unit.
    #[must_use]
    pub fn cost(&self, unit: &str, cost: u64) -> Self {
        self.with(|choices| choices.costs.set(unit, cost))
    }

    /// A handle that gives the limit called `limit` this `count`, whatever the policy says.
    #[must_use]
    pub fn count(&self, limit: &str, count: u64) -> Self {
        self.with(|choices| choices.counts.set(limit, count))
    }

    /// Charges `key` for one request under every limit, or refuses and charges nothing.
    ///
    /// # Errors
    ///
    /// Returns a [`Refusal`] if a limit has no room, or if the store cannot keep the charge. A route, scope,
    /// unit or limit that the policy does not have is refused as
    /// [`Misconfigured`](crate::Cause::Misconfigured), and the refusal's message names it.
    #[inline]
    pub async fn check<'a>(&self, key: impl Into<KeyValue<'a>>) -> Result<Permit, Refusal> {
        match self.charge(key.into(), 1) {
            Answer::Now(answer) => answer,
            Answer::Later(wait) => wait.await,
        }
    }

    /// Does as [`check`](Self::check) does, for `cost` requests. Named units keep their own
    /// [`cost`](Self::cost).
    ///
    /// # Errors
    ///
    /// It is refused as [`check`](Self::check) is.
    #[inline]
    pub async fn check_n<'a>(
        &self,
        key: impl Into<KeyValue<'a>>,
        cost: u64,
    ) -> Result<Permit, Refusal> {
        match self.charge(key.into(), cost) {
            Answer::Now(answer) => answer,
            Answer::Later(wait) => wait.await,
        }
    }

    /// Puts `policy` in force at once, for the Layer and every handle. Usage carries over.
    ///
    /// # Errors
    ///
    /// Fails if the policy has a bad setting, or renames a cap or credits without `stored_as`. The policy
    /// in force then stays.
    pub fn replace(&self, policy: Policy) -> Result<(), BuildError> {
        self.engine.replace(policy)
    }

    /// What stands for `key` in this limiter's log events.
    pub fn digest<'a>(&self, key: impl Into<KeyValue<'a>>) -> KeyDigest {
        self.engine.digest(&key.into())
    }

    /// The store that holds this limiter's state.
    #[inline]
    pub fn store(&self) -> &Store {
        &self.engine.store.store
    }

    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        Self { engine, choices: Choices::default() }
    }

    fn with(&self, choose: impl FnOnce(&mut Choices)) -> Self {
        let mut handle = self.clone();
        choose(&mut handle.choices);
        handle
    }

    #[inline]
    fn charge(&self, key: KeyValue<'_>, cost: u64) -> Answer<Result<Permit, Refusal>> {
        let engine = &self.engine;
        let policy = &engine.policy.get();
        macro_rules! or_refuse {
            ($found:expr) => {
                match $found {
                    Ok(found) => found,
                    Err(mistake) => return Answer::Now(Err(self.refuse_mistake(mistake))),
                }
            };
        }
        // These are the steps of `charge_for`. Calling that would copy the charge, which stalls the processor.
        let set = or_refuse!(self.rule_set(policy));
        let now = engine.store.clock.now();
        let digest = or_refuse!(self.identify(&key));
        let now = || Moment::new(now, self.choices.billing_day);
        let mut charge = Charge { key: digest, cost, now: now(), parts: None };
        or_refuse!(self.add_parts(&mut charge, policy, &set.rules));
        let caller = || {
            let account = engine.key_options.are_loggable.then(|| key.reveal());
            Caller { account, key: Some(charge.key), ..Caller::of_task() }
        };
        let listener =
            || engine.listener(&set, || (key.to_text(), self.choices.scope_texts.clone()));
        let mut decision = Decision::new(now());
        let Some(later) = engine.charge(&set, &charge, false, &mut decision) else {
            return Answer::Now(permit(engine, &set, &charge, &decision, caller, listener));
        };
        let (caller, listener) = (caller(), listener());
        let (engine, set) = (Arc::clone(engine), set.into_owned());
        Answer::Later(Box::pin(async move {
            permit(&engine, &set, &charge, &later.await, || caller.clone(), || listener)
        }))
    }

    #[cold]
    fn refuse_mistake(&self, mistake: String) -> Refusal {
        let now = self.engine.now(None).tick;
        self.engine.responder.refuse_mistake(mistake, Caller::of_task(), now)
    }

    pub(super) fn charge_for(
        &self,
        policy: &CompiledPolicy,
        rules: &[Rule],
        key: &KeyValue<'_>,
        cost: u64,
    ) -> Result<Charge, String> {
        let (now, key) = (self.engine.now(self.choices.billing_day), self.identify(key)?);
        let mut charge = Charge { key, cost, now, parts: None };
        self.add_parts(&mut charge, policy, rules).map(|()| charge)
    }

    #[inline(always)]
    fn identify(&self, key: &KeyValue<'_>) -> Result<KeyDigest, String> {
        Ok(match &self.engine.key_options.source {
            Some(source) if !source.can_be(key) => self.engine.digest(&as_address(key, source)?),
            _ => self.engine.digest(key),
        })
    }

    #[inline(always)]
    fn add_parts(
        &self,
        charge: &mut Charge,
        policy: &CompiledPolicy,
        rules: &[Rule],
    ) -> Result<(), String> {
        let Self { engine, choices } = self;
        choices.check(policy, rules)?;
        engine.add_parts(charge, (policy, rules), choices.has_counts(), || (&**engine, choices))
    }

    #[inline]
    pub(super) fn rule_set<'a>(
        &self,
        policy: &'a CompiledPolicy,
    ) -> Result<Cow<'a, Arc<RuleSet>>, String> {
        let plan = policy.plan(self.choices.plan.as_deref());
        let Some(route) = self.choices.route.as_deref() else {
            return Ok(Cow::Borrowed(&plan.base));
        };
        let endpoint = Endpoint::parse(route);
        let is_known =
            |set: &Cow<'_, _>| !Arc::ptr_eq(set, &plan.base) || policy.has_route(endpoint);
        plan.rules(|| Some(endpoint)).filter(is_known).ok_or_else(|| {
            format!("no plan has limits for the route {route:?}; write it as the policy does, or leave `.route(..)` out")
        })
    }
}

/// Takes text for the address that it spells, where the Layer's key could be nothing else.
#[cold]
fn as_address(key: &KeyValue<'_>, source: &Source) -> Result<KeyValue<'static>, String> {
    key.as_address().filter(|address| source.can_be(address)).ok_or_else(|| {
        "the key is a value that the Layer's key never has; give a tuple for `Key::and`, and an `IpAddr` for an address".into()
    })
}

#[inline(always)]
fn permit(
    engine: &Arc<Engine>,
    set: &Arc<RuleSet>,
    charge: &Charge,
    decision: &Decision,
    caller: impl Fn() -> Caller,
    listener: impl FnOnce() -> Option<Listener>,
) -> Result<Permit, Refusal> {
    match (decision.denied, set.id) {
        (Some(_), _) => Err(engine.refuse(set, charge, decision.clone(), caller())),
        (None, Some(id)) => Ok(Permit(engine.admit_finally(set, id, charge, decision))),
        (None, None) => Ok(Permit(Admitted::Open(engine.open_ledger(
            set,
            (charge, decision),
            &caller,
            listener(),
        )))),
    }
}
