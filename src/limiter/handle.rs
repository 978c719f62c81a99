//! The public handle on a policy and its usage.

use std::{borrow::Cow, sync::Arc};

use super::{Allowance, CompiledPolicy, Engine, LimiterBuilder, Permit, Policy, RuleSet};
use crate::{
    error::{BuildError, StoreError, TopUpError},
    key::{Endpoint, KeyValue},
    limit::Class,
    reply::{Caller, Refusal},
    store::{
        Store,
        types::{Answer, Charge, Rule, TopUp},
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
    plan: Option<Box<str>>,
    route: Option<Box<str>>,
    billing_day: Option<u8>,
}

impl Limiter {
    /// Starts a limiter that belongs to no Layer.
    pub fn builder() -> LimiterBuilder {
        LimiterBuilder::default()
    }

    /// A handle that applies the plan called `name`, or the default if there is no such plan.
    #[must_use]
    pub fn plan(&self, name: &str) -> Self {
        Self { plan: Some(name.into()), ..self.clone() }
    }

    /// A handle that also applies the limits of `route`, such as `GET /users/{id}`.
    #[must_use]
    pub fn route(&self, route: &str) -> Self {
        Self { route: Some(route.into()), ..self.clone() }
    }

    /// A handle for keys whose months start on `day`. A day outside 1 to 31 is taken as the nearest.
    #[must_use]
    pub fn billing_day(&self, day: u8) -> Self {
        Self { billing_day: Some(day), ..self.clone() }
    }

    /// Charges `key` one unit under every limit, or refuses and charges nothing.
    #[inline]
    pub async fn check<'a>(&self, key: impl Into<KeyValue<'a>>) -> Result<Permit, Refusal> {
        self.charge(key.into(), 1).get().await
    }

    /// Charges `key` `cost` units under every limit, or refuses and charges nothing.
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
        let (rules, charge) = self.engine.policy.with(|policy| {
            let rules =
                self.rules_in_view(policy).unwrap_or_else(|| Arc::clone(&policy.plan(None).all));
            let charge = self.charge_for(policy, &rules, &key.into(), 0);
            (rules, charge)
        });
        let usage = self.engine.store.usage(&rules, &charge).await?;
        Ok(usage
            .into_iter()
            .zip(0..)
            .map(|(usage, limit)| Allowance::new(&rules, limit, usage))
            .collect())
    }

    /// Forgives what `key` has used under the chosen plan or route, or with neither, under all.
    /// Credits and held slots stay as they are.
    pub async fn reset<'a>(&self, key: impl Into<KeyValue<'a>>) -> Result<(), StoreError> {
        let (rules, charge) = self.engine.policy.with(|policy| {
            let rules = self.rules_in_view(policy).unwrap_or_else(|| Arc::clone(&policy.all));
            let charge = self.charge_for(policy, &rules, &key.into(), 0);
            (rules, charge)
        });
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
        let (rules, charge) = self.engine.policy.with(|policy| {
            // A payment can come before the change of plan that it pays for.
            let rules = match only_credits(&self.rules_in_view(policy).unwrap_or_default()) {
                Err(TopUpError::NoCredits) => only_credits(&policy.all),
                chosen => chosen,
            }?;
            let charge = self.charge_for(policy, &rules, &key, amount);
            Ok::<_, TopUpError>((rules, charge))
        })?;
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
        Self { engine, plan: None, route: None, billing_day: None }
    }

    #[inline]
    fn charge(&self, key: KeyValue<'_>, cost: u64) -> Answer<Result<Permit, Refusal>> {
        let engine = &self.engine;
        engine.policy.with(
            #[inline(always)]
            |policy| {
                let set = self.rule_set(policy);
                let charge = self.charge_for(policy, &set.rules, &key, cost);
                let caller = || {
                    let account = engine.key_options.are_loggable.then(|| key.reveal());
                    Caller { account, key: Some(charge.key), ..Caller::of_task() }
                };
                match engine.charge(&set, &charge, false) {
                    Answer::Now(ref decision) => Answer::Now(
                        engine.conclude(&set, &charge, decision, false, caller).map(Permit),
                    ),
                    Answer::Later(decision) => {
                        let (engine, set, caller) =
                            (Arc::clone(engine), set.into_owned(), caller());
                        Answer::Later(Box::pin(async move {
                            engine
                                .conclude(&set, &charge, &decision.await, false, || caller.clone())
                                .map(Permit)
                        }))
                    }
                }
            },
        )
    }

    #[inline(always)]
    fn charge_for(
        &self,
        policy: &CompiledPolicy,
        rules: &[Rule],
        key: &KeyValue<'_>,
        cost: u64,
    ) -> Charge {
        let (now, key) = (self.engine.now(self.billing_day), self.engine.digest(key));
        Charge { key, cost, now, parts: self.engine.parts(policy, rules, key, cost) }
    }

    #[inline]
    fn rule_set<'a>(&self, policy: &'a CompiledPolicy) -> Cow<'a, Arc<RuleSet>> {
        let plan = policy.plan(self.plan.as_deref());
        plan.rules(|| self.route.as_deref().map(Endpoint::parse))
            .unwrap_or(Cow::Borrowed(&plan.base))
    }

    /// Returns the limits of this handle's route or plan, if it has chosen either.
    fn rules_in_view(&self, policy: &CompiledPolicy) -> Option<Arc<[Rule]>> {
        match (&self.route, &self.plan) {
            (Some(_), _) => Some(Arc::clone(&self.rule_set(policy).rules)),
            (None, Some(plan)) => Some(Arc::clone(&policy.plan(Some(plan)).all)),
            (None, None) => None,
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
