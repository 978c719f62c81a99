//! Keeps state, and applies all of a key's limits in one atomic step.

#[cfg(feature = "persist")]
mod file;
mod memory;
mod namespace;

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

#[cfg(feature = "persist")]
pub use self::file::FileStore;
use self::memory::Memory;
pub use self::memory::{MemoryStore, StoreStats};
pub(crate) use self::{
    memory::Charge,
    namespace::{Namespace, Placement},
};
use crate::{
    BuildError, ClientAddr, KeyDigest, StoreError, TopUp, TopUpError,
    clock::Clock,
    decision::{Correction, Decision, Report, Standings},
    digest::Digester,
    limit::{Access, FailureRule, Failures, Moment, Rule},
    time::{Micros, Now, Tick},
};

/// Where usage and locks are kept. Clones are the same store.
///
/// Each Layer has a [`MemoryStore`] of its own unless it is given a store. Layers that share one
/// share its bounds, and Layers that also have the same name share their usage.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{Key, MemoryStore, RateLimitLayer, SlidingWindow, Store};
///
/// let store = Store::from(MemoryStore::new().max_keys(100_000));
/// let limits = RateLimitLayer::builder(Key::bearer())
///     .limit(SlidingWindow::new(100, Duration::from_secs(60)))
///     .store(store.clone())
///     .build()?;
///
/// assert_eq!(store.stats().keys, 0);
/// # Ok::<(), tower_quota::BuildError>(())
/// ```
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    /// Where decisions are made.
    memory: Arc<Memory>,
    backing: Backing,
    digester: Digester,
    /// Set by the first Layer to use the store.
    clock: OnceLock<Clock>,
}

/// What outlasts the process.
enum Backing {
    None,
    #[cfg(feature = "persist")]
    File(Box<file::File>),
}

impl Store {
    /// How full the store is, and how much it has had to forget.
    pub fn stats(&self) -> StoreStats {
        self.0.memory.stats()
    }

    /// Waits until all usage so far is in the store's file, if it has one.
    ///
    /// Dropping the last clone of a store does the same. Call this before exiting if one may
    /// still be alive, in a static or a task.
    pub async fn flush(&self) -> Result<(), StoreError> {
        match &self.0.backing {
            Backing::None => Ok(()),
            #[cfg(feature = "persist")]
            Backing::File(file) => file.flush().await,
        }
    }

    fn new(memory: Arc<Memory>, digester: Digester, backing: Backing) -> Self {
        Self(Arc::new(Shared { memory, backing, digester, clock: OnceLock::new() }))
    }

    /// Takes on one more Layer.
    fn join(&self, name: Option<&str>, clock: &Clock) -> Result<(), BuildError> {
        self.0.memory.check_settings()?;
        if !self.0.clock.get_or_init(|| clock.clone()).is_same_as(clock) {
            return Err(BuildError::new("clock", "Layers that share a store must share a clock"));
        }
        match (&self.0.backing, name) {
            (Backing::None, _) => Ok(()),
            #[cfg(feature = "persist")]
            (Backing::File(file), Some(_)) => file.start(&self.0.memory, clock),
            #[cfg(feature = "persist")]
            (Backing::File(_), None) => Err(BuildError::new(
                "name",
                "a file store finds a Layer's usage by its name; give it one with `.name(..)`",
            )),
        }
    }

    #[inline]
    pub(crate) fn digester(&self) -> &Digester {
        &self.0.digester
    }

    /// Charges all of the limits or none. An admission fills `report`, which shadow limits need.
    #[inline(always)]
    pub(crate) fn charge(&self, charge: &Charge<'_>, report: Option<&mut Report>) -> Decision {
        self.0.memory.charge(charge, report)
    }

    pub(crate) fn settle(&self, key: KeyDigest, now: Moment, corrections: &[Correction<'_>]) {
        if !corrections.is_empty() {
            self.0.memory.settle(key, now, corrections);
        }
    }

    pub(crate) fn standings(&self, key: KeyDigest, rules: &[Arc<Rule>], now: Moment) -> Standings {
        self.0.memory.standings(key, rules, now)
    }

    pub(crate) fn reset(&self, key: KeyDigest, rules: &[Arc<Rule>], now: Moment) {
        self.0.memory.reset(key, rules, now);
    }

    /// Adds `amount` to the balance under `rule`, unless the key has had the top-up whose scope is `receipt`.
    pub(crate) fn top_up(
        &self,
        key: KeyDigest,
        rule: &Arc<Rule>,
        receipt: KeyDigest,
        amount: u64,
        now: Moment,
    ) -> Result<TopUp, TopUpError> {
        self.0.memory.top_up(key, rule, receipt, amount, now)
    }

    #[inline]
    pub(crate) fn access(&self, key: KeyDigest, rule: &FailureRule, now: Now) -> Access {
        self.0.memory.access(key, rule, now)
    }

    pub(crate) fn update_failures<T>(
        &self,
        (key, address): (KeyDigest, ClientAddr),
        rule: &FailureRule,
        now: Now,
        update: impl FnOnce(&mut Failures) -> T,
    ) -> T {
        self.0.memory.update_failures((key, address), rule, now, update)
    }

    /// Each locked address, with the time that its lock has left.
    pub(crate) fn locks(&self, rule: &FailureRule, now: Tick) -> Vec<(ClientAddr, Micros)> {
        self.0.memory.locks(rule, now)
    }
}

impl From<MemoryStore> for Store {
    fn from(bounds: MemoryStore) -> Self {
        Self::new(Arc::new(Memory::new(bounds)), Digester::random(), Backing::None)
    }
}

#[cfg(feature = "persist")]
impl From<FileStore> for Store {
    fn from(store: FileStore) -> Self {
        let (memory, digester, file) = store.into_parts();
        Self::new(memory, digester, Backing::File(Box::new(file)))
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.stats()).finish()
    }
}
