//! The public handle on a policy and its usage.

use std::sync::{
    Arc,
    atomic::{
        AtomicBool,
        Ordering::{Acquire, Release},
    },
};

use arc_swap::ArcSwap;

use super::{
    Admission, Allowance, Context, LimiterBuilder, Order, Permit, Policy, RuleSet, Waiver,
    builder::Alone,
    caller::{Direct, Remembered},
    rulebook::Rulebook,
};
use crate::{
    BuildError, KeyDigest, KeyValue, Refusal, Store, StoreError, TopUp, TopUpError,
    decision::Answer,
    key::Endpoint,
    limit::{Class, Moment, Rule},
    reply::Voice,
    store::Namespace,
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
    shared: Arc<Shared>,
    plan: Option<Box<str>>,
    route: Option<Box<str>>,
    billing_day: Option<u8>,
}

/// Until the policy is replaced, requests read `original` and pay nothing for the chance of it.
#[derive(Debug)]
struct Shared {
    context: Arc<Context>,
    /// The original's one set of limits, if it has only one and that is simple.
    simple: Option<Arc<RuleSet>>,
    is_replaced: AtomicBool,
    original: Arc<Rulebook>,
    current: ArcSwap<Rulebook>,
}

impl Limiter {
    /// Starts a limiter that belongs to no Layer.
    pub fn builder() -> LimiterBuilder {
        LimiterBuilder::new(Alone::default())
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
        let key = self.digest(key);
        let rules = self.with_rulebook(|book| {
            book.overrides.rules(key, self.rules_in_view(book).unwrap_or(&book.plan(None).all))
        });
        let standings = self.namespace().standings(key, &rules, self.now(self.billing_day)).await?;
        let allowance = |(rule, standing)| Allowance::new(rule, standing);
        Ok(rules.iter().zip(standings).map(allowance).collect())
    }

    /// Forgives what `key` has used under the chosen plan or route, or with neither, under all.
    /// Credits and held slots stay as they are.
    pub async fn reset<'a>(&self, key: impl Into<KeyValue<'a>>) -> Result<(), StoreError> {
        let key = self.digest(key);
        let rules =
            self.with_rulebook(|book| Arc::clone(self.rules_in_view(book).unwrap_or(&book.all)));
        self.namespace().reset(key, &rules, self.now(None)).await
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
        let key = self.digest(key);
        let rule = self.with_rulebook(|book| {
            // A payment can come before the change of plan that it pays for.
            let chosen = self
                .rules_in_view(book)
                .map_or(Err(TopUpError::NoCredits), |rules| only_credits(rules));
            if matches!(chosen, Err(TopUpError::NoCredits)) {
                only_credits(&book.all)
            } else {
                chosen
            }
        })?;
        self.namespace().top_up(key, &rule, id, amount, self.now(None)).await
    }

    /// Puts `policy` in force at once, for the Layer and every handle. Usage carries over.
    /// If it has a bad setting, the policy in force stays.
    pub fn replace(&self, policy: Policy) -> Result<(), BuildError> {
        self.shared.current.store(Arc::new(Rulebook::new(policy, &self.shared.context, true)?));
        self.shared.is_replaced.store(true, Release);
        Ok(())
    }

    /// What stands for `key` in this limiter's log events.
    #[inline(always)]
    pub fn digest<'a>(&self, key: impl Into<KeyValue<'a>>) -> KeyDigest {
        self.shared.context.digest(&key.into())
    }

    /// The store that holds this limiter's state.
    #[inline]
    pub fn store(&self) -> &Store {
        &self.namespace().store
    }

    #[inline]
    fn namespace(&self) -> &Namespace {
        &self.shared.context.namespace
    }

    pub(super) fn new(context: Context, policy: Policy) -> Result<Self, BuildError> {
        let context = Arc::new(context);
        let original = Arc::new(Rulebook::new(policy, &context, false)?);
        let shared = Shared {
            context,
            simple: original.only_rules().filter(|set| set.is_simple()).cloned(),
            is_replaced: AtomicBool::new(false),
            current: ArcSwap::new(Arc::clone(&original)),
            original,
        };
        Ok(Self { shared: Arc::new(shared), plan: None, route: None, billing_day: None })
    }

    #[inline(always)]
    fn charge(&self, key: KeyValue<'_>, cost: u64) -> Answer<Result<Permit, Refusal>> {
        let now = self.now(self.billing_day);
        let digest = self.shared.context.digest(&key);
        let subject = || Direct {
            digest,
            account: self.shared.context.traits.keys_are_loggable.then_some(&key),
        };
        match self.simple_rules() {
            Some(set) => Answer::Now(match set.charge_simply(digest, now, cost, None) {
                Ok(_) => Ok(Permit(None)),
                Err(denial) => Err(set.refuse(&set.rules, denial, now, &subject())),
            }),
            None => self.charge_by_policy(
                &subject(),
                Order { key: digest, now, cost, waiver: Waiver::NONE },
            ),
        }
    }

    #[inline(never)]
    fn charge_by_policy(
        &self,
        subject: &Direct<'_>,
        order: Order,
    ) -> Answer<Result<Permit, Refusal>> {
        let permit = |admission: Admission| Permit(admission.tab);
        self.with_rulebook(|book| {
            let set = &*book.for_key(order.key, self.rule_set(book));
            match set.charge(order, false) {
                Answer::Now(ruling) => {
                    Answer::Now(set.conclude(order, ruling, subject).map(permit))
                }
                Answer::Later(ruling) => {
                    let (set, caller) = (Arc::clone(set), Remembered::of(subject));
                    Answer::Later(Box::pin(async move {
                        set.conclude(order, ruling.await, &caller).map(permit)
                    }))
                }
            }
        })
    }

    fn rule_set<'a>(&self, book: &'a Rulebook) -> &'a Arc<RuleSet> {
        let plan = book.plan(self.plan.as_deref());
        plan.rules(|| self.route.as_deref().map(Endpoint::parse))
            .map_or(plan.base(), |(set, _)| set)
    }

    /// The limits of this handle's route or plan, if it has chosen either.
    fn rules_in_view<'a>(&self, book: &'a Rulebook) -> Option<&'a Arc<[Arc<Rule>]>> {
        match (&self.route, &self.plan) {
            (Some(_), _) => Some(&self.rule_set(book).rules),
            (None, Some(plan)) => Some(&book.plan(Some(plan)).all),
            (None, None) => None,
        }
    }

    /// The limits of every request, if all have the same and they are simple.
    #[inline(always)]
    pub(crate) fn simple_rules(&self) -> Option<&RuleSet> {
        self.shared.simple.as_deref().filter(|_| !self.shared.is_replaced.load(Acquire))
    }

    #[inline]
    pub(crate) fn with_rulebook<T>(&self, read: impl FnOnce(&Rulebook) -> T) -> T {
        let replacement = self.shared.is_replaced.load(Acquire).then(|| self.shared.current.load());
        read(replacement.as_deref().unwrap_or(&self.shared.original))
    }

    #[inline]
    pub(crate) fn voice(&self) -> &Arc<Voice> {
        &self.shared.context.voice
    }

    /// Call this before making the digest: the processor then does the two at once.
    #[inline]
    pub(crate) fn now(&self, billing_day: Option<u8>) -> Moment {
        self.shared.context.now(billing_day)
    }
}

fn only_credits(rules: &[Arc<Rule>]) -> Result<Arc<Rule>, TopUpError> {
    let mut credits = rules.iter().filter(|rule| rule.class == Class::Credits);
    match (credits.next(), credits.next()) {
        (Some(rule), None) => Ok(Arc::clone(rule)),
        (Some(_), Some(_)) => Err(TopUpError::SeveralCredits),
        (None, _) => Err(TopUpError::NoCredits),
    }
}
