//! Keeps state, and applies all of a key's limits in one atomic step.

#[cfg(feature = "persist")]
mod file;
mod layer;
mod memory;
mod names;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "redis")]
mod remote;
pub(crate) mod types;

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

#[cfg(feature = "persist")]
pub use self::file::FileStore;
use self::memory::Memory;
pub use self::memory::{MemoryStore, StoreStats};
pub(crate) use self::{
    layer::{LayerStore, StoreConfig},
    names::StoredName,
};
#[cfg(feature = "redis")]
pub use self::{redis::RedisStore, remote::Outage};
use crate::{
    error::{BuildError, StoreError},
    util::{clock::Clock, digest::Digester},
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
///     .limit(SlidingWindow::new(100, Duration::from_mins(1)))
///     .store(store.clone())
///     .build()?;
///
/// assert_eq!(store.stats().keys, 0);
/// # Ok::<(), tower_quota::BuildError>(())
/// ```
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    /// Where decisions are made; with Redis, only in an outage.
    memory: Arc<Memory>,
    backend: Backend,
    digester: Digester,
    /// Set by the first Layer to use the store.
    clock: OnceLock<Clock>,
}

/// Where the state is kept.
enum Backend {
    Memory,
    #[cfg(feature = "persist")]
    File(Box<file::File>),
    #[cfg(feature = "redis")]
    Remote(Result<redis::Redis, BuildError>),
}

impl Store {
    /// How full the store is, and how much it has had to forget. With Redis, this is of the
    /// memory that keeps each key's last standing for an outage.
    pub fn stats(&self) -> StoreStats {
        self.0.memory.stats()
    }

    /// Waits for a Redis store's first attempt to connect. Call it after building the Layers. Other
    /// stores are always ready.
    ///
    /// Nothing needs to wait for this. It is for catching a wrong address or password at start-up,
    /// and for health checks.
    ///
    /// # Errors
    ///
    /// Fails with the cause if Redis is not connected now. It also fails if a Layer has caps or credits that
    /// the server may evict, or [renames](crate::Credits::stored_as) one by mistake.
    pub async fn ready(&self) -> Result<(), StoreError> {
        #[cfg(feature = "redis")]
        if let Backend::Remote(redis) = &self.0.backend {
            return started(redis)?.ready().await;
        }
        Ok(())
    }

    /// Waits until all usage so far is in the store's file or in Redis, and its events have been sent.
    ///
    /// Dropping the last clone of a store does the same. Call this before exiting if one may
    /// still be alive, in a static or a task.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be written, or if Redis cannot be reached. The store goes on trying.
    pub async fn flush(&self) -> Result<(), StoreError> {
        match &self.0.backend {
            Backend::Memory => Ok(()),
            #[cfg(feature = "persist")]
            Backend::File(file) => file.write(file::Extent::Everything).await,
            #[cfg(feature = "redis")]
            Backend::Remote(redis) => started(redis)?.remote.flush().await,
        }
    }

    /// Waits until a local store's file, if it has one, has every cap, balance and lock.
    async fn persist(&self) -> Result<(), StoreError> {
        #[cfg(feature = "persist")]
        if let Backend::File(file) = &self.0.backend {
            return file.write(file::Extent::Durable).await;
        }
        Ok(())
    }

    fn new(memory: Arc<Memory>, digester: Digester, backend: Backend) -> Self {
        Self(Arc::new(Inner { memory, backend, digester, clock: OnceLock::new() }))
    }

    /// Takes on one more Layer.
    fn join(&self, name: Option<&str>, clock: &Clock) -> Result<(), BuildError> {
        self.0.memory.check_settings()?;
        if !self.0.clock.get_or_init(|| clock.clone()).is_same_as(clock) {
            return Err(BuildError::new("clock", "Layers that share a store must share a clock"));
        }
        match (&self.0.backend, name) {
            (Backend::Memory, _) => Ok(()),
            #[cfg(feature = "persist")]
            (Backend::File(file), Some(_)) => file.start(&self.0.memory, clock),
            #[cfg(feature = "redis")]
            (Backend::Remote(Err(error)), _) => Err(error.clone()),
            #[cfg(feature = "redis")]
            (Backend::Remote(Ok(_)), Some(_)) => Ok(()),
            #[cfg(any(feature = "persist", feature = "redis"))]
            (_, None) => Err(BuildError::new(
                "name",
                "this store finds a Layer's usage by its name; give it one with `.name(..)`",
            )),
        }
    }

    #[inline]
    pub(crate) fn digester(&self) -> &Digester {
        &self.0.digester
    }
}

#[cfg(feature = "redis")]
fn started(redis: &Result<redis::Redis, BuildError>) -> Result<&redis::Redis, StoreError> {
    redis.as_ref().map_err(|error| StoreError::new(error.to_string()))
}

impl From<MemoryStore> for Store {
    fn from(bounds: MemoryStore) -> Self {
        Self::new(Arc::new(Memory::new(bounds, "memory")), Digester::random(), Backend::Memory)
    }
}

#[cfg(feature = "persist")]
impl From<FileStore> for Store {
    fn from(store: FileStore) -> Self {
        let (memory, digester, file) = store.into_parts();
        Self::new(memory, digester, Backend::File(Box::new(file)))
    }
}

#[cfg(feature = "redis")]
impl From<RedisStore> for Store {
    fn from(store: RedisStore) -> Self {
        let (memory, digester, redis) = store.into_parts();
        Self::new(memory, digester, Backend::Remote(redis))
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.stats()).finish()
    }
}
