//! The settings that a limiter has, alone or in a Layer.

use std::sync::Arc;

use super::{Engine, KeyOptions, Limiter, Plan, Policy, UsageEvent, UsageHook};
use crate::{
    error::BuildError,
    key::DEFAULT_IPV6_PREFIX,
    limit::Limit,
    limiter::Allowance,
    reply::{CustomHeaders, Headers, Replies, Responder},
    store::{Store, StoreConfig},
    util::clock::ManualClock,
};

/// Builds a [`Limiter`] that belongs to no Layer.
#[derive(Debug, Default)]
#[must_use]
pub struct LimiterBuilder {
    settings: Settings,
    keys_are_loggable: bool,
}

/// What the builders of a limiter and of a Layer have in common.
#[derive(Debug, Default)]
pub(crate) struct Settings {
    pub(crate) limits: Plan,
    pub(crate) policy: Option<Policy>,
    pub(crate) headers: Headers,
    pub(crate) custom_headers: CustomHeaders,
    pub(crate) replies: Replies,
    pub(crate) on_usage: UsageHook,
    pub(crate) store: StoreConfig,
}

/// Gives a builder the methods that fill in its `settings`.
macro_rules! shared_settings {
    () => {
        /// Adds a limit. A request must fit all of them, and is charged to all or none.
        pub fn limit(mut self, limit: impl Into<Limit>) -> Self {
            self.settings.limits = self.settings.limits.limit(limit);
            self
        }

        /// Sets limits that differ by plan or route, in place of calls to [`limit`](Self::limit).
        pub fn policy(mut self, policy: Policy) -> Self {
            self.settings.policy = Some(policy);
            self
        }

        /// Chooses the rate-limit headers. The default is `X-RateLimit-*` on every response.
        pub fn headers(mut self, headers: Headers) -> Self {
            self.settings.headers = headers;
            self
        }

        /// Adds headers of your own, to admissions and refusals alike. `write` sees how the key stands
        /// under each of the request's limits, except those in shadow mode.
        ///
        /// The [built-in headers](Self::headers) are sent too, unless you turn them off.
        pub fn headers_with(
            mut self,
            write: impl Fn(&[Allowance], &mut http::HeaderMap) + Send + Sync + 'static,
        ) -> Self {
            self.settings.custom_headers.0 = Some(Box::new(write));
            self
        }

        /// Calls `hook` once for each final charge to a cap or credits, such as to warn a customer
        /// at a threshold.
        ///
        /// It is called with no lock held, and a panic in it harms nothing. It should be quick: for
        /// slow work, spawn a task. A crash can lose an event, so make invoices from
        /// [totals](crate::Allowance::previous_used).
        pub fn on_usage(mut self, hook: impl Fn(UsageEvent) + Send + Sync + 'static) -> Self {
            self.settings.on_usage.0 = Some(Arc::new(hook));
            self
        }

        /// Changes the status or body of refusals.
        pub fn replies(mut self, replies: Replies) -> Self {
            self.settings.replies = replies;
            self
        }

        /// Names this limiter in the log and in its store, with ASCII letters, digits and `-_.`.
        ///
        /// A file or Redis finds usage by this name. Under a new one, every balance starts from zero.
        pub fn name(mut self, name: impl Into<String>) -> Self {
            self.settings.store.name = Some(name.into());
            self
        }

        /// Keeps state in `store`. The default is a [`MemoryStore`](crate::MemoryStore) of its own.
        pub fn store(mut self, store: impl Into<Store>) -> Self {
            self.settings.store.store = Some(store.into());
            self
        }

        /// Takes the time from `clock`, for tests.
        pub fn clock(mut self, clock: &ManualClock) -> Self {
            self.settings.store.clock = Some(clock.clone());
            self
        }
    };
}
pub(crate) use shared_settings;

impl LimiterBuilder {
    shared_settings!();

    /// Declares that the keys are no secret, so that refusals are logged with them as `account`.
    pub fn loggable_keys(self) -> Self {
        Self { keys_are_loggable: true, ..self }
    }

    /// Checks the settings and makes the limiter.
    ///
    /// # Errors
    ///
    /// Fails if a setting is out of bounds or at odds with another, if there is no limit, or if there are
    /// caps or credits and no store has been named. The error names the setting.
    pub fn build(self) -> Result<Limiter, BuildError> {
        let (ipv6_prefix, are_loggable) = (DEFAULT_IPV6_PREFIX, self.keys_are_loggable);
        let options = KeyOptions {
            source: None,
            dimensions: None,
            scope_prefixes: Vec::new(),
            ipv6_prefix,
            are_loggable,
            can_choose_plans: true,
        };
        self.settings.build(options).map(Limiter::new)
    }
}

impl Settings {
    pub(crate) fn build(self, options: KeyOptions) -> Result<Arc<Engine>, BuildError> {
        if self.policy.is_some() && !self.limits.limits.is_empty() {
            let problem = "with a policy, limits go in its plans and not on the builder";
            return Err(BuildError::new("policy", problem));
        }
        let store = self.store.build()?;
        let responder =
            Responder::new(store.name.clone(), self.headers, self.custom_headers, self.replies)?;
        Engine::new(
            store,
            responder,
            self.on_usage,
            options,
            self.policy.unwrap_or_else(|| Policy::new(self.limits)),
        )
    }
}
