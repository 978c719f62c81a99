//! A lockout's records: read and written by the Layer, and by operators.

use std::{sync::Arc, time::Duration};

use crate::{
    error::{BuildError, StoreError},
    key::ClientAddr,
    limit::{Access, Change, FailureRule},
    store::{
        LayerStore, Store, StoreConfig,
        types::{Address, Answer, Lookup, RecordKind},
    },
    util::{
        clock::Clock,
        digest::KeyDigest,
        log::{self, LogBudget},
        metrics::{self, Counter},
        time::{CENTURY, Micros, Now, SECOND, Tick, micros, whole_seconds},
    },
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
/// locks.set("203.0.113.7".parse::<IpAddr>()?, Duration::from_hours(1)).await?;
/// for lock in locks.list().await? {
///     locks.lift(lock.address).await?;
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Locks(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    store: LayerStore,
    rule: FailureRule,
    ipv6_prefix: u8,
    is_shadow: bool,
    warnings: LogBudget,
    earned: Counter,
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
    /// `rule` is given the id of its records.
    pub(crate) fn new(
        store_config: StoreConfig,
        rule: impl FnOnce(KeyDigest) -> Result<FailureRule, BuildError>,
        ipv6_prefix: u8,
        is_shadow: bool,
    ) -> Result<Self, BuildError> {
        let store = store_config.build()?;
        let rule = rule(store.id_of(RecordKind::Lock, "lockout"))?;
        store.watch_locks();
        let (warnings, earned) =
            (LogBudget::new(10, SECOND), metrics::locks(store.name.as_deref()));
        Ok(Self(Arc::new(Inner { store, rule, ipv6_prefix, is_shadow, warnings, earned })))
    }

    /// Every lock in force, by address.
    ///
    /// # Errors
    ///
    /// Fails if Redis cannot be reached.
    pub async fn list(&self) -> Result<Vec<Lock>, StoreError> {
        let mut locks = self.0.store.locks(&self.0.rule).await?;
        locks.sort_unstable();
        let lock = |(address, wait)| Lock { address, remaining: Duration::from_micros(wait) };
        Ok(locks.into_iter().map(lock).collect())
    }

    /// Locks `address` for `duration` (at most a century), in place of any lock it has.
    /// Trusted and exempt addresses are let in all the same.
    ///
    /// # Errors
    ///
    /// Fails if the change cannot be stored, or if `address` is a network of several clients.
    pub async fn set(
        &self,
        address: impl Into<ClientAddr>,
        duration: Duration,
    ) -> Result<(), StoreError> {
        let now = self.now();
        let until = now.tick.plus(micros(duration).min(CENTURY));
        self.change(address.into(), now, Change::Lock { until }).await
    }

    /// Lets `address` in again, and forgets its failures and earlier locks.
    ///
    /// # Errors
    ///
    /// Fails as [`set`](Self::set) does.
    pub async fn lift(&self, address: impl Into<ClientAddr>) -> Result<(), StoreError> {
        self.change(address.into(), self.now(), Change::Lift).await
    }

    /// The store that holds the locks.
    #[inline]
    pub fn store(&self) -> &Store {
        &self.0.store.store
    }

    #[inline]
    pub(crate) fn digest(&self, address: ClientAddr) -> KeyDigest {
        self.0.store.digest_of(address)
    }

    /// Brings what [`access`](Self::access) knows of an address up to date.
    #[inline]
    pub(crate) fn look_up(&self, address: Address, now: Now) -> Answer<Lookup> {
        self.0.store.look_up(address, &self.0.rule, now)
    }

    #[inline]
    pub(crate) fn access(&self, address: KeyDigest, now: Now) -> Access {
        self.0.store.access(address, &self.0.rule, now)
    }

    /// Counts the failure of a request that was let in at `admitted`. The cooldown that it earned,
    /// if any, is returned, or else is given to `later` when a shared store has answered.
    pub(crate) fn count_failure(
        &self,
        address: ClientAddr,
        admitted: Tick,
        later: impl FnOnce(Option<Micros>) + Send + 'static,
    ) -> Option<Micros> {
        let address = (self.digest(address), address);
        self.0.store.count_failure(address, &self.0.rule, admitted, later)
    }

    /// How long a failure stays in the count.
    pub(crate) fn window(&self) -> Micros {
        self.0.rule.window.length
    }

    /// Logs any trouble that counting a failure has made for the store.
    pub(crate) fn report_room(&self, now: Tick) {
        self.0.store.report_room(now);
    }

    pub(crate) fn report_lock(&self, address: ClientAddr, cooldown: Micros) {
        self.0.earned.increment(1);
        if self.0.warnings.take(self.now().tick) {
            let (layer, seconds) = (self.0.store.name.clone(), whole_seconds(cooldown));
            let message =
                if self.0.is_shadow { "address would be locked out" } else { "address locked out" };
            log::emit(
                move || tracing::warn!(target: "tower_quota", layer, %address, seconds, "{message}"),
            );
        }
    }

    /// Whether the locks are only reported.
    #[inline]
    pub(crate) fn is_shadow(&self) -> bool {
        self.0.is_shadow
    }

    #[inline]
    pub(crate) fn clock(&self) -> &Clock {
        &self.0.store.clock
    }

    #[inline]
    pub(crate) fn now(&self) -> Now {
        self.clock().now()
    }

    async fn change(
        &self,
        address: ClientAddr,
        now: Now,
        change: Change,
    ) -> Result<(), StoreError> {
        address.check_is_one_client(self.0.ipv6_prefix).map_err(StoreError::invalid_input)?;
        let address = address.grouped(self.0.ipv6_prefix);
        let address = (self.digest(address), address);
        self.0.store.change_record(address, &self.0.rule, now, change).await
    }
}
