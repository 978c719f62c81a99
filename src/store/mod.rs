//! Keeps state, and applies all of a key's limits in one atomic step.

mod memory;

use std::{
    error::Error,
    fmt,
    sync::{Arc, OnceLock},
};

use self::memory::Memory;
pub use self::memory::{MemoryStore, StoreStats};
use crate::{
    BuildError, ClientAddr, KeyDigest, ManualClock,
    clock::Clock,
    decision::{Decision, Standings},
    digest::Digester,
    error::checked_name,
    limit::{Access, FailureRule, Failures, Rule},
    time::{Micros, Tick},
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
    backend: Backend,
    digester: Digester,
    /// Set by the first Layer to use the store.
    clock: OnceLock<Clock>,
}

enum Backend {
    Memory(Memory),
}

/// A store could not answer. The memory store always can.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum StoreError {}

impl fmt::Display for StoreError {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {}
    }
}

impl Error for StoreError {}

/// The builder settings that say where a Layer's state is and what time it is there.
#[derive(Debug, Default)]
pub(crate) struct Placement {
    pub(crate) name: Option<String>,
    pub(crate) store: Option<Store>,
    pub(crate) clock: Option<ManualClock>,
}

/// A Layer's own part of a store.
#[derive(Debug)]
pub(crate) struct Namespace {
    pub(crate) name: Option<String>,
    pub(crate) store: Store,
    pub(crate) clock: Clock,
    /// The name, or for a Layer without one, something that no other Layer has.
    id: String,
}

impl Placement {
    pub(crate) fn build(self) -> Result<Namespace, BuildError> {
        let name = self.name.map(|name| checked_name("name", name)).transpose()?;
        let store = self.store.unwrap_or_else(|| MemoryStore::new().into());
        let Backend::Memory(memory) = &store.0.backend;
        memory.check_settings()?;
        let clock = Clock::new(self.clock);
        if !store.0.clock.get_or_init(|| clock.clone()).is_same_as(&clock) {
            return Err(BuildError::new("clock", "Layers that share a store must share a clock"));
        }
        let id = name.clone().unwrap_or_else(|| format!("#{}", rand::random::<u128>()));
        Ok(Namespace { name, store, clock, id })
    }
}

impl Namespace {
    /// What sets the state of this Layer's `limit` apart from all other state.
    pub(crate) fn scope(&self, limit: &str) -> KeyDigest {
        // No key has fields with these tags, so a caller cannot send one that cancels a scope.
        self.store
            .digester()
            .fields()
            .add(b'L', self.id.as_bytes())
            .add(b'l', limit.as_bytes())
            .finish()
    }
}

impl Store {
    /// How full the store is, and how much it has had to forget.
    pub fn stats(&self) -> StoreStats {
        self.memory().stats()
    }

    #[inline]
    pub(crate) fn digester(&self) -> &Digester {
        &self.0.digester
    }

    /// Charges `cost` to all of `rules` or to none. An admission fills `standings`, if given.
    #[inline]
    pub(crate) fn charge(
        &self,
        key: KeyDigest,
        rules: &[Arc<Rule>],
        now: Tick,
        cost: u64,
        standings: Option<&mut Standings>,
    ) -> Decision {
        self.memory().charge(key, rules, now, cost, standings)
    }

    /// Corrects the charge made at `stamp` by `delta` units.
    pub(crate) fn settle(
        &self,
        key: KeyDigest,
        rules: &[Arc<Rule>],
        now: Tick,
        stamp: Tick,
        delta: i64,
    ) {
        self.memory().settle(key, rules, now, stamp, delta);
    }

    pub(crate) fn standings(&self, key: KeyDigest, rules: &[Arc<Rule>], now: Tick) -> Standings {
        self.memory().standings(key, rules, now)
    }

    pub(crate) fn reset(&self, key: KeyDigest, rules: &[Arc<Rule>]) {
        self.memory().reset(key, rules);
    }

    #[inline]
    pub(crate) fn access(&self, key: KeyDigest, rule: &FailureRule, now: Tick) -> Access {
        self.memory().access(key, rule, now)
    }

    pub(crate) fn update_failures<T>(
        &self,
        (key, address): (KeyDigest, ClientAddr),
        rule: &Arc<FailureRule>,
        now: Tick,
        update: impl FnOnce(&mut Failures) -> T,
    ) -> T {
        self.memory().update_failures((key, address), rule, now, update)
    }

    /// Each locked address, with the time that its lock has left.
    pub(crate) fn locks(&self, rule: &FailureRule, now: Tick) -> Vec<(ClientAddr, Micros)> {
        self.memory().locks(rule, now)
    }

    #[inline]
    fn memory(&self) -> &Memory {
        let Backend::Memory(memory) = &self.0.backend;
        memory
    }
}

impl From<MemoryStore> for Store {
    fn from(settings: MemoryStore) -> Self {
        Self(Arc::new(Shared {
            backend: Backend::Memory(Memory::new(settings)),
            digester: Digester::random(),
            clock: OnceLock::new(),
        }))
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.stats()).finish()
    }
}
