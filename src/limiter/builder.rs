//! The settings that a limiter has, alone or in a Layer.

use super::{Context, Limiter, Plan, Policy, Traits};
use crate::{
    BuildError, Headers, Limit, ManualClock, Replies, Store, key::DEFAULT_IPV6_PREFIX,
    reply::Voice, store::Placement,
};

/// Builds a [`Limiter`], or as [`RateLimitBuilder`](crate::RateLimitBuilder), a Layer around one.
#[derive(Debug)]
#[must_use]
pub struct LimiterBuilder<For = Alone> {
    limits: Plan,
    policy: Option<Policy>,
    headers: Headers,
    replies: Replies,
    placement: Placement,
    pub(crate) layer: For,
}

impl<For> LimiterBuilder<For> {
    pub(crate) fn new(layer: For) -> Self {
        Self {
            limits: Plan::new(),
            policy: None,
            headers: Headers::default(),
            replies: Replies::default(),
            placement: Placement::default(),
            layer,
        }
    }

    /// Adds a limit. A request must fit all of them, and is charged to all or none.
    pub fn limit(mut self, limit: impl Into<Limit>) -> Self {
        self.limits = self.limits.limit(limit);
        self
    }

    /// Sets limits that differ by plan or route, in place of calls to [`limit`](Self::limit).
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy: Some(policy), ..self }
    }

    /// Chooses the rate-limit headers. The default is `X-RateLimit-*` on every response.
    pub fn headers(self, headers: Headers) -> Self {
        Self { headers, ..self }
    }

    /// Changes the status or body of refusals.
    pub fn replies(self, replies: Replies) -> Self {
        Self { replies, ..self }
    }

    /// Names this limiter in the log and in its store, with ASCII letters, digits and `-_.`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.placement.name = Some(name.into());
        self
    }

    /// Keeps state in `store`. The default is a [`MemoryStore`](crate::MemoryStore) of its own.
    pub fn store(mut self, store: impl Into<Store>) -> Self {
        self.placement.store = Some(store.into());
        self
    }

    /// Takes the time from `clock`, for tests.
    pub fn clock(mut self, clock: &ManualClock) -> Self {
        self.placement.clock = Some(clock.clone());
        self
    }

    pub(crate) fn build_limiter(self, traits: Traits) -> Result<(Limiter, For), BuildError> {
        if self.policy.is_some() && !self.limits.limits.is_empty() {
            return Err(BuildError::new(
                "policy",
                "with a policy, limits go in its plans and not on the builder",
            ));
        }
        let namespace = self.placement.build()?;
        let voice = Voice::new(namespace.name.clone(), self.headers, self.replies)?;
        let policy = self.policy.unwrap_or_else(|| Policy::new(self.limits));
        Ok((Limiter::new(Context { namespace, voice, traits }, policy)?, self.layer))
    }
}

/// The settings of a limiter without a Layer. Public only because [`LimiterBuilder`] names it.
#[derive(Debug, Default)]
pub struct Alone {
    keys_are_loggable: bool,
}

impl LimiterBuilder {
    /// Declares that the keys are no secret, so that refusals are logged with them as `account`.
    pub fn loggable_keys(mut self) -> Self {
        self.layer.keys_are_loggable = true;
        self
    }

    /// Checks the settings and makes the limiter.
    pub fn build(self) -> Result<Limiter, BuildError> {
        let keys_are_loggable = self.layer.keys_are_loggable;
        let traits =
            Traits { ipv6_prefix: DEFAULT_IPV6_PREFIX, keys_are_loggable, can_choose_plans: true };
        self.build_limiter(traits).map(|(limiter, _)| limiter)
    }
}
