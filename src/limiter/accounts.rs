//! What an operator or a billing job does with the handle: reading, resetting, topping up and debiting.

use std::{collections::BTreeSet, sync::Arc};

use super::{Allowance, CompiledPolicy, Limiter};
use crate::{
    error::{StoreError, TopUpError},
    key::KeyValue,
    limit::{Class, Transfer},
    store::types::{Charge, Rule, TopUp},
};

type Rules = Arc<[Rule]>;

impl Limiter {
    /// Where `key` stands under each of the plan's limits, or with a [`route`](Self::route), under
    /// those that apply to it. They are in the order they were added, routes last. It changes nothing.
    ///
    /// # Errors
    ///
    /// Fails if Redis cannot be reached, or if this handle names a route, scope, unit or limit that the
    /// policy does not have.
    pub async fn usage<'a>(
        &self,
        key: impl Into<KeyValue<'a>>,
    ) -> Result<Vec<Allowance>, StoreError> {
        let (rules, charge) = self
            .target(&key.into(), 0, |policy| self.rules_in_view(policy, &policy.plan(None).all))
            .map_err(StoreError::invalid_input)?;
        let statements = self.engine.store.usage(&rules, &charge).await?;
        let allowance = |((usage, previous), limit)| {
            let mut allowance = Allowance::new(&rules, limit, usage);
            allowance.previous = previous;
            allowance
        };
        Ok(statements.into_iter().zip(0..).map(allowance).collect())
    }

    /// Forgives what `key` has used under the chosen plan or route, or with neither, under all.
    /// That includes the month's usage of any cap, so to lift one limit use
    /// [`reset_limit`](Self::reset_limit).
    ///
    /// Credits, held slots and the totals of past periods stay as they are. A limit with scopes is
    /// reset only for the values that this handle has.
    ///
    /// # Errors
    ///
    /// Fails if the change cannot be stored, or if this handle names a plan, route or scope that the policy
    /// does not have.
    pub async fn reset<'a>(&self, key: impl Into<KeyValue<'a>>) -> Result<(), StoreError> {
        let (rules, charge) = self
            .target(&key.into(), 0, |policy| self.rules_to_change(policy))
            .map_err(StoreError::invalid_input)?;
        self.engine.store.reset(&rules, &charge).await
    }

    /// Does as [`reset`](Self::reset) does, for only the limit called `limit`.
    ///
    /// # Errors
    ///
    /// Fails as [`reset`](Self::reset) does, and if no window, bucket or cap has that name.
    pub async fn reset_limit<'a>(
        &self,
        key: impl Into<KeyValue<'a>>,
        limit: &str,
    ) -> Result<(), StoreError> {
        let named = |policy: &CompiledPolicy| {
            let rules = self.rules_to_change(policy)?;
            let rules =
                || rules.iter().filter(|rule| matches!(rule.class, Class::Rate | Class::Cap));
            let named: Rules = rules().filter(|rule| *rule.name == *limit).cloned().collect();
            if named.is_empty() {
                let known: BTreeSet<_> = rules().map(|rule| &rule.name).collect();
                let known: Vec<_> = known.into_iter().take(20).collect();
                return Err(format!(
                    "no window, bucket or cap is called {limit:?}; there are {known:?}"
                ));
            }
            Ok(named)
        };
        let (rules, charge) =
            self.target(&key.into(), 0, named).map_err(StoreError::invalid_input)?;
        self.engine.store.reset(&rules, &charge).await
    }

    /// Adds `amount` to the key's [`Credits`](crate::Credits), and returns once that is stored.
    ///
    /// `id` names this top-up, as a payment's id would. Repeating it adds nothing, so it is always
    /// safe to retry.
    ///
    /// # Errors
    ///
    /// After [`TopUpError::Store`] the amount may or may not have been added, so retry with the same `id`.
    /// Any other [`TopUpError`] means that the input was wrong, and that nothing was changed.
    pub async fn top_up<'a>(
        &self,
        key: impl Into<KeyValue<'a>>,
        id: &str,
        amount: u64,
    ) -> Result<TopUp, TopUpError> {
        self.transfer(key.into(), Transfer::TopUp, id, amount).await
    }

    /// Takes `amount` from the key's [`Credits`](crate::Credits), into debt if need be, and returns
    /// once that is stored. It is for a chargeback or a correction, and is not usage.
    ///
    /// Repeating `id` takes nothing more. It may be the id of a top-up, since the two are kept apart.
    ///
    /// # Errors
    ///
    /// Fails as [`top_up`](Self::top_up) does.
    pub async fn debit<'a>(
        &self,
        key: impl Into<KeyValue<'a>>,
        id: &str,
        amount: u64,
    ) -> Result<TopUp, TopUpError> {
        self.transfer(key.into(), Transfer::Debit, id, amount).await
    }

    async fn transfer(
        &self,
        key: KeyValue<'_>,
        transfer: Transfer,
        id: &str,
        amount: u64,
    ) -> Result<TopUp, TopUpError> {
        if id.is_empty() {
            return Err(TopUpError::EmptyId);
        }
        if key.is_empty() {
            return Err(TopUpError::EmptyKey);
        }
        let balance = self.balance(&self.engine.policy.get())?;
        let (rules, charge) =
            self.target(&key, amount, |_| Ok(balance)).map_err(TopUpError::InvalidInput)?;
        self.engine.store.transfer(&rules, &charge, transfer, id).await
    }

    /// Returns the one balance that this handle can mean.
    fn balance(&self, policy: &CompiledPolicy) -> Result<Rules, TopUpError> {
        // A payment can come before the change of plan that it pays for.
        let rule =
            match only_credits(&self.rules_to_change(policy).map_err(TopUpError::InvalidInput)?) {
                Err(TopUpError::NoCredits) => only_credits(&policy.all),
                chosen => chosen,
            }?;
        let lacks_value = |&(_, scope): &(usize, &str)| {
            let empty =
                [KeyValue::shared(), "".into()].map(|it| self.engine.scope_digest(scope, &it, 128));
            self.choices.scopes.get(scope).is_none_or(|value| empty.contains(&value))
        };
        if let Some((_, scope)) = policy.dimensions.scopes_of(&rule).find(lacks_value) {
            let problem =
                format!("there is a balance for each {scope:?}; choose one with `.scope(..)`");
            return Err(TopUpError::InvalidInput(problem));
        }
        Ok(Arc::new([rule]))
    }

    fn target(
        &self,
        key: &KeyValue<'_>,
        cost: u64,
        rules: impl FnOnce(&CompiledPolicy) -> Result<Rules, String>,
    ) -> Result<(Rules, Charge), String> {
        let policy = &self.engine.policy.get();
        let rules = rules(policy)?;
        let charge = self.charge_for(policy, &rules, key, cost)?;
        Ok((rules, Charge { now: charge.now.leaving_period(), ..charge }))
    }

    /// A mistyped plan must not be taken for the default where something is changed.
    fn rules_to_change(&self, policy: &CompiledPolicy) -> Result<Rules, String> {
        self.choices.plan.as_deref().map_or(Ok(()), |plan| policy.check_plan(plan))?;
        self.rules_in_view(policy, &policy.all)
    }

    /// Returns the limits of this handle's route or plan, or if it has chosen neither, the `usual` ones.
    fn rules_in_view(&self, policy: &CompiledPolicy, usual: &Rules) -> Result<Rules, String> {
        Ok(match (&self.choices.route, &self.choices.plan) {
            (Some(_), _) => Arc::clone(&self.rule_set(policy)?.rules),
            (None, Some(plan)) => Arc::clone(&policy.plan(Some(plan)).all),
            (None, None) => Arc::clone(usual),
        })
    }
}

fn only_credits(rules: &[Rule]) -> Result<Rule, TopUpError> {
    let mut credits = rules.iter().filter(|rule| rule.class == Class::Credits);
    match (credits.next(), credits.next()) {
        (Some(rule), None) => Ok(rule.clone()),
        (Some(_), Some(_)) => Err(TopUpError::SeveralCredits),
        (None, _) => Err(TopUpError::NoCredits),
    }
}
