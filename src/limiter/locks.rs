//! A lockout's records: read and written by the Layer, and by operators.

use std::{sync::Arc, time::Duration};

use crate::{
    ClientAddr, KeyDigest, Store, StoreError,
    clock::Clock,
    limit::{Access, FailureRule, Failures},
    log_budget::LogBudget,
    store::Namespace,
    time::{CENTURY, Now, SECOND, Tick, micros, whole_seconds},
};

/// An operator's handle on a lockout, from [`LockoutLayer::locks`](crate::LockoutLayer::locks).
///
/// ```
/// use std::{net::IpAddr, time::Duration};
/// use tower_quota::{ClientIp, LockoutLayer};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let locks = LockoutLayer::builder(ClientIp::peer()).build()?.locks();
///
/// locks.set("203.0.113.7".parse::<IpAddr>()?, Duration::from_secs(3_600)).await?;
/// for lock in locks.list().await? {
///     locks.lift(lock.address).await?;
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Locks(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    namespace: Namespace,
    rule: FailureRule,
    ipv6_prefix: u8,
    is_shadow: bool,
    warnings: LogBudget,
}

/// A locked address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lock {
    /// Who is locked out.
    pub address: ClientAddr,
    /// The time until the lock ends.
    pub remaining: Duration,
}

impl Locks {
    pub(crate) fn new(
        namespace: Namespace,
        rule: FailureRule,
        ipv6_prefix: u8,
        is_shadow: bool,
    ) -> Self {
        let warnings = LogBudget::new(10, SECOND);
        Self(Arc::new(Shared { namespace, rule, ipv6_prefix, is_shadow, warnings }))
    }

    /// Every lock in force, by address.
    pub async fn list(&self) -> Result<Vec<Lock>, StoreError> {
        let mut locks = self.store().locks(&self.0.rule, self.now().tick);
        locks.sort_unstable();
        let lock = |(address, wait)| Lock { address, remaining: Duration::from_micros(wait) };
        Ok(locks.into_iter().map(lock).collect())
    }

    /// Locks `address` for `duration` (at most a century), in place of any lock it has.
    /// Trusted and exempt addresses are let in all the same.
    pub async fn set(
        &self,
        address: impl Into<ClientAddr>,
        duration: Duration,
    ) -> Result<(), StoreError> {
        let span = micros(duration).min(CENTURY);
        self.update(address.into(), |record, now| record.lock(now.plus(span)));
        self.store().flush().await
    }

    /// Lets `address` in again, and forgets its failures and earlier locks.
    pub async fn lift(&self, address: impl Into<ClientAddr>) -> Result<(), StoreError> {
        self.update(address.into(), Failures::lift);
        self.store().flush().await
    }

    /// The store that holds the locks.
    #[inline]
    pub fn store(&self) -> &Store {
        &self.0.namespace.store
    }

    #[inline]
    pub(crate) fn digest(&self, address: ClientAddr) -> KeyDigest {
        // No caller's text is ever under a lockout's scope, so the quicker form is safe.
        address.with_bytes(|bytes| self.store().digester().text(bytes))
    }

    #[inline]
    pub(crate) fn access(&self, address: KeyDigest, now: Now) -> Access {
        self.store().access(address, &self.0.rule, now)
    }

    /// Counts the failure of a request that was let in at `admitted`.
    pub(crate) fn count_failure(&self, address: ClientAddr, admitted: Tick) {
        let cooldown = self.update(address, |record, now| self.0.rule.count(record, now, admitted));
        if let Some(cooldown) = cooldown
            && self.0.warnings.take(self.now().tick)
        {
            let (layer, seconds) = (&self.0.namespace.name, whole_seconds(cooldown));
            let message =
                if self.0.is_shadow { "address would be locked out" } else { "address locked out" };
            tracing::warn!(target: "tower_quota", layer, %address, seconds, "{message}");
        }
    }

    /// Whether the locks are only reported.
    #[inline]
    pub(crate) fn is_shadow(&self) -> bool {
        self.0.is_shadow
    }

    #[inline]
    pub(crate) fn clock(&self) -> &Clock {
        &self.0.namespace.clock
    }

    #[inline]
    pub(crate) fn now(&self) -> Now {
        self.clock().now()
    }

    fn update<T>(&self, address: ClientAddr, update: impl FnOnce(&mut Failures, Tick) -> T) -> T {
        let (address, now) = (address.grouped(self.0.ipv6_prefix), self.now());
        let update = |record: &mut Failures| update(record, now.tick);
        self.store().update_failures((self.digest(address), address), &self.0.rule, now, update)
    }
}
