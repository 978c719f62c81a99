//! A lockout's settings.

use std::{fmt, sync::Arc, time::Duration};

use http::response::Parts;

use super::{
    Lockout, LockoutLayer, Locks,
    gate::Gate,
    guess::{Credential, GuessReader},
    history::History,
    outcome::Predicates,
    warnings::Warnings,
};
use crate::{
    error::{BuildError, checked_period},
    key::{ClientIp, Exemptions, Key, RequestHead},
    limit::FailureRule,
    reply::{CustomHeaders, Headers, Replies, Responder},
    store::{Store, StoreConfig},
    util::{clock::ManualClock, metrics::Decisions},
};

/// Builds a [`LockoutLayer`].
#[must_use]
pub struct LockoutBuilder {
    client_ip: ClientIp,
    failures: (u64, Duration),
    cooldown: Duration,
    cap: Option<Duration>,
    auth_time: Duration,
    credential: Result<Credential, BuildError>,
    predicates: Predicates,
    is_shadow: bool,
    exemptions: Exemptions,
    headers: Headers,
    replies: Replies,
    store_config: StoreConfig,
}

impl LockoutBuilder {
    pub(super) fn new(client_ip: ClientIp) -> Self {
        Self {
            client_ip,
            failures: (10, Duration::from_mins(1)),
            cooldown: Duration::from_mins(5),
            cap: None,
            auth_time: Duration::from_secs(1),
            credential: Ok(Credential::UsualHeaders),
            predicates: Predicates::default(),
            is_shadow: false,
            exemptions: Exemptions::default(),
            headers: Headers::none(),
            replies: Replies::default(),
            store_config: StoreConfig::default(),
        }
    }

    /// Locks an address at its `count`th failure within `window`. The default is 10 in 60 seconds.
    pub fn failures(self, count: u64, window: Duration) -> Self {
        Self { failures: (count, window), ..self }
    }

    /// Sets how long a lock lasts. The default is 5 minutes.
    pub fn cooldown(self, cooldown: Duration) -> Self {
        Self { cooldown, ..self }
    }

    /// Doubles the cooldown each time an address is locked again, up to `cap`.
    /// An address that stays unlocked for as long as `cap` starts over.
    pub fn double_cooldown_up_to(self, cap: Duration) -> Self {
        Self { cap: Some(cap), ..self }
    }

    /// Says where the credential is, so that parallel guesses can be told apart.
    /// The default is the `Authorization` and `x-api-key` headers together.
    pub fn credential(self, credential: Key) -> Self {
        Self { credential: credential.build().map(Box::new).map(Credential::Named), ..self }
    }

    /// Treats every request as a different guess: for login forms, whose credential is in the body.
    ///
    /// A request then holds its place in the gate until it is answered, and every 401 counts.
    pub fn for_login(self) -> Self {
        Self { credential: Ok(Credential::Unseen), ..self }
    }

    /// Sets the longest that auth takes to refuse a credential. The default is 1 second.
    ///
    /// An unproven credential holds back other guesses from its address for that long at most, so
    /// that slow handlers do not, and so does one whose caller has hung up. Raise it for a password hash
    /// that can be slower under load.
    pub fn auth_time(self, auth_time: Duration) -> Self {
        Self { auth_time, ..self }
    }

    /// Also counts responses for which `is_failure` is true. Each call adds a predicate.
    ///
    /// If it panics, the response counts unless it is a success.
    pub fn also_count(
        mut self,
        is_failure: impl Fn(&Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.predicates.also_count.push(Box::new(is_failure));
        self
    }

    /// Does not count responses for which `is_harmless` is true, even 401s and those that
    /// [`also_count`](Self::also_count) picks. Each call adds a predicate.
    ///
    /// Pick only what a wrong credential can never get, such as the 401 for a session that was
    /// once valid. A predicate that panics ignores nothing.
    pub fn ignore(mut self, is_harmless: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.predicates.ignore.push(Box::new(is_harmless));
        self
    }

    /// Counts failures and logs what it would refuse, but refuses and delays nothing.
    pub fn shadow(self) -> Self {
        Self { is_shadow: true, ..self }
    }

    /// Neither counts nor refuses requests for which `exempt` is true. Each call adds a predicate.
    pub fn exempt(
        mut self,
        exempt: impl Fn(RequestHead<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.exemptions.add_predicate(exempt);
        self
    }

    /// Never locks clients in `ranges`, such as `10.0.0.0/8`.
    pub fn exempt_addresses(mut self, ranges: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.exemptions.add_addresses(ranges);
        self
    }

    /// Adds the style's reset header to refusals, for clients that ignore `Retry-After`, such as tweepy.
    ///
    /// The limit and what remains are never sent, since the threshold is secret. The IETF style has no
    /// reset header of its own, and adds nothing.
    pub fn headers(self, headers: Headers) -> Self {
        Self { headers, ..self }
    }

    /// Changes the status or body of refusals.
    pub fn replies(self, replies: Replies) -> Self {
        Self { replies, ..self }
    }

    /// Names this lockout in the log and in its store, with ASCII letters, digits and `-_.`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.store_config.name = Some(name.into());
        self
    }

    /// Keeps state in `store`. The default is a [`MemoryStore`](crate::MemoryStore) of its own.
    pub fn store(mut self, store: impl Into<Store>) -> Self {
        self.store_config.store = Some(store.into());
        self
    }

    /// Takes the time from `clock`, for tests. The queue's deadlines follow it too.
    pub fn clock(mut self, clock: &ManualClock) -> Self {
        self.store_config.clock = Some(clock.clone());
        self
    }

    /// Checks the settings and makes the Layer and its state.
    ///
    /// # Errors
    ///
    /// Fails if a setting is out of bounds or at odds with another. The error names the setting.
    pub fn build(self) -> Result<LockoutLayer, BuildError> {
        let resolver = self.client_ip.build()?;
        let name = self.store_config.name.clone();
        let rule = |scope| FailureRule::new(scope, self.failures, self.cooldown, self.cap);
        let locks = Locks::new(self.store_config, rule, resolver.ipv6_prefix, self.is_shadow)?;
        let decisions = Decisions::new(name.as_deref(), "", "lockout");
        let responder = Responder::new(name, self.headers, CustomHeaders::default(), self.replies)?;
        let auth_time = checked_period("auth_time", self.auth_time)?;
        let credential = self.credential?;
        let is_login = matches!(credential, Credential::Unseen);
        let lockout = Lockout {
            resolver,
            exemptions: self.exemptions.build()?,
            guesses: GuessReader::new(credential),
            predicates: self.predicates,
            gate: Arc::new(Gate::new(locks.clone(), auth_time, is_login)),
            history: History::new(locks.window()),
            locks,
            responder,
            decisions,
            warnings: Warnings::new(),
        };
        Ok(LockoutLayer { shared: Arc::new(lockout) })
    }
}

impl fmt::Debug for LockoutBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockoutBuilder")
            .field("client_ip", &self.client_ip)
            .field("failures", &self.failures)
            .field("cooldown", &self.cooldown)
            .finish_non_exhaustive()
    }
}
