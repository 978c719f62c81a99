//! A lockout's records: read and written by the Layer, and by operators.

use std::{sync::Arc, time::Duration};

use crate::{
    ClientAddr, KeyDigest, Store, StoreError,
    clock::Clock,
    limit::{Access, FailureRule, Failures},
    log_budget::LogBudget,
    store::Namespace,
    time::{CENTURY, SECOND, Tick, micros, whole_seconds},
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
    rule: Arc<FailureRule>,
    ipv6_prefix: u8,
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
    pub(crate) fn new(namespace: Namespace, rule: FailureRule, ipv6_prefix: u8) -> Self {
        let warnings = LogBudget::new(10, SECOND);
        Self(Arc::new(Shared { namespace, rule: Arc::new(rule), ipv6_prefix, warnings }))
    }

    /// Every lock in force, by address.
    pub async fn list(&self) -> Result<Vec<Lock>, StoreError> {
        let mut locks = self.store().locks(&self.0.rule, self.now());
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
        Ok(())
    }

    /// Lets `address` in again, and forgets its failures and earlier locks.
    pub async fn lift(&self, address: impl Into<ClientAddr>) -> Result<(), StoreError> {
        self.update(address.into(), Failures::lift);
        Ok(())
    }

    /// The store that holds the locks.
    #[inline]
    pub fn store(&self) -> &Store {
        &self.0.namespace.store
    }

    #[inline]
    pub(crate) fn digest(&self, address: ClientAddr) -> KeyDigest {
        let mut fields = self.store().digester().fields();
        address.add_to(&mut fields);
        fields.finish()
    }

    #[inline]
    pub(crate) fn access(&self, address: KeyDigest, now: Tick) -> Access {
        self.store().access(address, &self.0.rule, now)
    }

    /// Counts the failure of a request that was let in at `admitted`.
    pub(crate) fn count_failure(&self, address: ClientAddr, admitted: Tick) {
        let cooldown = self.update(address, |record, now| self.0.rule.count(record, now, admitted));
        if let Some(cooldown) = cooldown
            && self.0.warnings.take(self.now())
        {
            let (layer, seconds) = (&self.0.namespace.name, whole_seconds(cooldown));
            tracing::warn!(target: "tower_quota", layer, %address, seconds, "address locked out");
        }
    }

    #[inline]
    pub(crate) fn clock(&self) -> &Clock {
        &self.0.namespace.clock
    }

    #[inline]
    pub(crate) fn now(&self) -> Tick {
        self.clock().now().tick
    }

    fn update<T>(&self, address: ClientAddr, update: impl FnOnce(&mut Failures, Tick) -> T) -> T {
        let (address, now) = (address.grouped(self.0.ipv6_prefix), self.now());
        let update = |record: &mut Failures| update(record, now);
        self.store().update_failures((self.digest(address), address), &self.0.rule, now, update)
    }
}
