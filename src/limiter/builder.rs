//! The settings that a limiter has, alone or in a Layer.

use std::sync::Arc;

use super::{KeyTraits, LIMITERS, Limiter, Shared};
use crate::{
    BuildError, Headers, Limit, ManualClock, Replies, Store, key::DEFAULT_IPV6_PREFIX, limit::Rule,
    reply::Voice, store::Placement,
};

/// Builds a [`Limiter`], or as [`RateLimitBuilder`](crate::RateLimitBuilder), a Layer around one.
#[derive(Debug)]
#[must_use]
pub struct LimiterBuilder<For = Alone> {
    limits: Vec<Limit>,
    headers: Headers,
    replies: Replies,
    placement: Placement,
    pub(crate) layer: For,
}

impl<For> LimiterBuilder<For> {
    pub(crate) fn new(layer: For) -> Self {
        Self {
            limits: Vec::new(),
            headers: Headers::default(),
            replies: Replies::default(),
            placement: Placement::default(),
            layer,
        }
    }

    /// Adds a limit. A request must fit all of them, and is charged to all or none.
    pub fn limit(mut self, limit: impl Into<Limit>) -> Self {
        self.limits.push(limit.into());
        self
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

    pub(crate) fn build_limiter(self, keys: KeyTraits) -> Result<(Limiter, For), BuildError> {
        if self.limits.is_empty() {
            return Err(BuildError::new("limit", "there is none; add one with `.limit(..)`"));
        }
        let namespace = self.placement.build()?;
        let mut rules = Vec::<Arc<Rule>>::new();
        for limit in self.limits {
            let rule = limit.into_rule(|identity| namespace.scope(identity))?;
            if rules.iter().any(|other| other.name.eq_ignore_ascii_case(&rule.name)) {
                let problem = format!(
                    "two limits are called {:?}; tell them apart with `.name(..)`",
                    rule.name
                );
                return Err(BuildError::new("limit name", problem));
            }
            rules.push(Arc::new(rule));
        }
        let voice = Voice::new(namespace.name.clone(), self.headers, self.replies)?;
        let shared = LIMITERS.insert(|ticket| Shared {
            namespace,
            rules: rules.into(),
            voice,
            keys,
            ticket,
        });
        Ok((Limiter(shared), self.layer))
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
        let keys = KeyTraits {
            ipv6_prefix: DEFAULT_IPV6_PREFIX,
            are_loggable: self.layer.keys_are_loggable,
        };
        self.build_limiter(keys).map(|(limiter, _)| limiter)
    }
}
