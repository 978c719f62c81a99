//! The public handle on a policy and its usage.

use std::{borrow::Cow, sync::Arc};

use super::{
    Admitted, Allowance, CompiledPolicy, Engine, LimiterBuilder, Permit, Policy, RuleSet,
    choices::Choices,
};
use crate::{
    error::{BuildError, StoreError, TopUpError},
    key::{DEFAULT_IPV6_PREFIX, Endpoint, KeyValue},
    limit::Class,
    limiter::KeyOptions,
    reply::{Caller, Refusal},
    store::{
        Store,
        types::{Answer, Charge, Decision, Rule, TopUp},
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
/// let limiter = Limiter::builder().limit(TokenBucket::new(5, Duration::from_secs(60))).build()?;
///
/// limiter.check_n("alice", 2).await?;
/// assert_eq!(limiter.usage("alice").await?[0].remaining(), 3);
/// limiter.reset("alice").await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Limiter {
    engine: Arc<Engine>,
    choices: Choices,
}

impl Limiter {
    /// Starts a limiter that belongs to no Layer.
    pub fn builder() -> LimiterBuilder {
        LimiterBuilder::default()
    }

    /// A handle that applies the plan called `name`, or the default if there is no such plan.
    #[must_use]
    pub fn plan(&self, name: &str) -> Self {
        self.with(|choices| choices.plan = Some(name.into()))
    }

    /// A handle that also applies the limits of `route`, such as `GET /users/{id}`.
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
        let digest = self.engine.scope_digest(scope, &value.into(), prefix);
        self.with(|choices| choices.scopes.set(scope, digest))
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
    /// A scope, unit or limit that the policy does not have is refused as
    /// [`Misconfigured`](crate::Cause::Misconfigured), and the refusal's message names it.
    #[inline]
    pub async fn check<'a>(&self, key: impl Into<KeyValue<'a>>) -> Result<Permit, Refusal> {
        self.charge(key.into(), 1).get().await
    }

    /// Does as [`check`](Self::check) does, for `cost` requests. Named units keep their own
    /// [`cost`](Self::cost).
    #[inline]
    pub async fn check_n<'a>(
        &self,
        key: impl Into<KeyValue<'a>>,
        cost: u64,
    ) -> Result<Permit, Refusal> {
        self.charge(key.into(), cost).get().await
    }

    /// Where `key` stands under each of the plan's limits, or with a [`route`](Self::route), under
    /// those that apply to it. They are in the order they were added, routes last. It spends nothing.
    pub async fn usage<'a>(
        &self,
        key: impl Into<KeyValue<'a>>,
    ) -> Result<Vec<Allowance>, StoreError> {
        let (rules, charge) = {
            let policy = &self.engine.policy.get();
            let rules =
                self.rules_in_view(policy).unwrap_or_else(|| Arc::clone(&policy.plan(None).all));
            let charge = self.charge_for(policy, &rules, &key.into(), 0);
            (rules, charge.map_err(StoreError::invalid_input)?)
        };
        let usage = self.engine.store.usage(&rules, &charge).await?;
        Ok(usage
            .into_iter()
            .zip(0..)
            .map(|(usage, limit)| Allowance::new(&rules, limit, usage))
            .collect())
    }

    /// Forgives what `key` has used under the chosen plan or route, or with neither, under all.
    /// Credits and held slots stay as they are. A limit with scopes is reset only for the values that
    /// this handle has.
    pub async fn reset<'a>(&self, key: impl Into<KeyValue<'a>>) -> Result<(), StoreError> {
        let (rules, charge) = {
            let policy = &self.engine.policy.get();
            let rules = self.rules_in_view(policy).unwrap_or_else(|| Arc::clone(&policy.all));
            let charge = self.charge_for(policy, &rules, &key.into(), 0);
            (rules, charge.map_err(StoreError::invalid_input)?)
        };
        self.engine.store.reset(&rules, &charge).await
    }

    /// Adds `amount` to the key's [`Credits`](crate::Credits), and returns once that is stored.
    ///
    /// `id` names this top-up, as a payment's id would. Repeating it adds nothing, so it is always
    /// safe to retry.
    pub async fn top_up<'a>(
        &self,
        key: impl Into<KeyValue<'a>>,
        id: &str,
        amount: u64,
    ) -> Result<TopUp, TopUpError> {
        if id.is_empty() {
            return Err(TopUpError::EmptyId);
        }
        let key = Some(key.into()).filter(|key| !key.is_empty()).ok_or(TopUpError::EmptyKey)?;
        let (rules, charge) = {
            let policy = &self.engine.policy.get();
            // A payment can come before the change of plan that it pays for.
            let rules = match only_credits(&self.rules_in_view(policy).unwrap_or_default()) {
                Err(TopUpError::NoCredits) => only_credits(&policy.all),
                chosen => chosen,
            }?;
            let charge =
                self.charge_for(policy, &rules, &key, amount).map_err(StoreError::invalid_input)?;
            let lacks_value = |scope: &str| {
                let empty = [KeyValue::shared(), "".into()]
                    .map(|it| self.engine.scope_digest(scope, &it, 128));
                self.choices.scopes.get(scope).is_none_or(|value| empty.contains(&value))
            };
            if let Some((_, scope)) =
                policy.dimensions.scopes_of(&rules[0]).find(|(_, scope)| lacks_value(scope))
            {
                let problem =
                    format!("there is a balance for each {scope:?}; choose one with `.scope(..)`");
                return Err(StoreError::invalid_input(problem).into());
            }
            (rules, charge)
        };
        self.engine.store.top_up(&rules, &charge, id).await
    }

    /// Puts `policy` in force at once, for the Layer and every handle. Usage carries over.
    /// If it has a bad setting, the policy in force stays.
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
        let set = self.rule_set(policy);
        let charge = match self.charge_for(policy, &set.rules, &key, cost) {
            Ok(charge) => charge,
            Err(mistake) => {
                let (caller, now) = (Caller::of_task(), engine.now(None).tick);
                return Answer::Now(Err(engine.responder.refuse_mistake(mistake, caller, now)));
            }
        };
        let caller = || {
            let account = engine.key_options.are_loggable.then(|| key.reveal());
            Caller { account, key: Some(charge.key), ..Caller::of_task() }
        };
        let mut decision = Decision::new(charge.now);
        let Some(later) = engine.charge(&set, &charge, false, &mut decision) else {
            return Answer::Now(permit(engine, &set, &charge, &decision, caller));
        };
        let (engine, set, caller) = (Arc::clone(engine), set.into_owned(), caller());
        Answer::Later(Box::pin(async move {
            permit(&engine, &set, &charge, &later.await, || caller.clone())
        }))
    }

    #[inline(always)]
    fn charge_for(
        &self,
        policy: &CompiledPolicy,
        rules: &[Rule],
        key: &KeyValue<'_>,
        cost: u64,
    ) -> Result<Charge, String> {
        let Self { engine, choices } = self;
        let (now, key) = (engine.now(choices.billing_day), engine.digest(key));
        choices.check(policy, rules)?;
        Ok(Charge {
            key,
            cost,
            now,
            parts: engine.parts(policy, rules, (key, cost), &(&**engine, choices))?,
        })
    }

    #[inline]
    fn rule_set<'a>(&self, policy: &'a CompiledPolicy) -> Cow<'a, Arc<RuleSet>> {
        let plan = policy.plan(self.choices.plan.as_deref());
        plan.rules(|| self.choices.route.as_deref().map(Endpoint::parse))
            .unwrap_or(Cow::Borrowed(&plan.base))
    }

    /// Returns the limits of this handle's route or plan, if it has chosen either.
    fn rules_in_view(&self, policy: &CompiledPolicy) -> Option<Arc<[Rule]>> {
        match (&self.choices.route, &self.choices.plan) {
            (Some(_), _) => Some(Arc::clone(&self.rule_set(policy).rules)),
            (None, Some(plan)) => Some(Arc::clone(&policy.plan(Some(plan)).all)),
            (None, None) => None,
        }
    }
}

#[inline]
fn permit(
    engine: &Arc<Engine>,
    set: &Arc<RuleSet>,
    charge: &Charge,
    decision: &Decision,
    caller: impl Fn() -> Caller,
) -> Result<Permit, Refusal> {
    match (decision.denied, set.id) {
        (Some(_), _) => Err(engine.refuse(set, charge, decision.clone(), caller())),
        (None, Some(id)) => Ok(Permit(engine.admit_finally(set, id, charge, decision))),
        (None, None) => {
            Ok(Permit(Admitted::Open(engine.open_ledger(set, charge, decision, &caller))))
        }
    }
}

fn only_credits(rules: &[Rule]) -> Result<Arc<[Rule]>, TopUpError> {
    let mut credits = rules.iter().filter(|rule| rule.class == Class::Credits);
    match (credits.next(), credits.next()) {
        (Some(rule), None) => Ok(Arc::new([rule.clone()])),
        (Some(_), Some(_)) => Err(TopUpError::SeveralCredits),
        (None, _) => Err(TopUpError::NoCredits),
    }
}
