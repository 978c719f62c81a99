//! The memory store's bounds, and how much of them is in use.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::{entry::Content, table::BYTES_PER_KEY};
use crate::{
    BuildError,
    log_budget::LogBudget,
    metrics::Occupancy,
    time::{MINUTE, Tick},
};

/// Room for a few full windows, however large their limits.
const MIN_BYTES: usize = 256 << 10;

/// Settings for the default store, which keeps state in this process.
///
/// It drops expired keys by itself. When it is full it forgets the least-used keys outside the
/// newest tenth, and only when there are none, exhausted keys and locks, soonest-ending first.
/// So a flood of new keys frees nobody, and newcomers are still limited.
///
/// Caps, credits and held slots are never forgotten. They may fill nine tenths of the store, and
/// past that a new one gets a 503.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MemoryStore {
    max_keys: usize,
    max_bytes: usize,
}

impl MemoryStore {
    /// Room for 2,000,000 keys and 256 MiB. Memory is taken only as it is needed.
    pub fn new() -> Self {
        Self { max_keys: 2_000_000, max_bytes: 256 << 20 }
    }

    /// Bounds the number of keys. A key counts once for each limit that it has used.
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { max_keys, ..self }
    }

    /// Bounds the memory that keys take. It must be at least 256 KiB.
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

/// A reading of a [`Store`](crate::Store).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreStats {
    /// The keys and addresses held, counted as [`MemoryStore::max_keys`] counts them.
    pub keys: usize,
    /// The most memory that they can be taking.
    pub bytes: usize,
    /// How many were forgotten before they expired. If this grows, the store is too small.
    pub evictions: u64,
}

/// Shared by all shards, and written only when a key comes, goes or changes in size.
#[repr(align(64))]
pub(super) struct Budget {
    bounds: MemoryStore,
    keys: AtomicUsize,
    /// Those of the keys that cannot be evicted.
    pinned: AtomicUsize,
    bytes: AtomicUsize,
    evictions: AtomicU64,
    warnings: LogBudget,
    errors: LogBudget,
    metrics: Occupancy,
}

/// What some entries take of the budget.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    keys: usize,
    pinned: usize,
    bytes: usize,
}

impl Size {
    pub(super) fn and(self, content: &Content) -> Self {
        Self {
            keys: self.keys + 1,
            pinned: self.pinned + usize::from(content.is_pinned()),
            bytes: self.bytes + BYTES_PER_KEY + content.heap_bytes(),
        }
    }
}

impl Budget {
    pub(super) fn new(bounds: MemoryStore, kind: &str) -> Self {
        Self {
            bounds,
            keys: AtomicUsize::new(0),
            pinned: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
            evictions: AtomicU64::new(0),
            warnings: LogBudget::new(1, MINUTE),
            errors: LogBudget::new(1, MINUTE),
            metrics: Occupancy::new(kind),
        }
    }

    pub(super) fn check_settings(&self) -> Result<(), BuildError> {
        if self.bounds.max_keys == 0 {
            return Err(BuildError::new("max_keys", "it must be at least 1"));
        }
        if self.bounds.max_bytes < MIN_BYTES {
            return Err(BuildError::new("max_bytes", "it must be at least 256 KiB"));
        }
        Ok(())
    }

    pub(super) fn most_keys(&self) -> usize {
        self.bounds.max_keys.min(self.bounds.max_bytes / BYTES_PER_KEY)
    }

    pub(super) fn is_exceeded(&self) -> bool {
        let StoreStats { keys, bytes, .. } = self.stats();
        keys > self.bounds.max_keys || bytes > self.bounds.max_bytes
    }

    /// The last tenth is for keys that can be evicted, so that rate limits go on working.
    pub(super) fn can_pin(&self) -> bool {
        self.pinned.load(Relaxed) < self.most_keys() - self.most_keys() / 10
    }

    pub(super) fn add(&self, size: Size) {
        self.metrics.keys.increment(size.keys as f64);
        self.keys.fetch_add(size.keys, Relaxed);
        self.pinned.fetch_add(size.pinned, Relaxed);
        self.bytes.fetch_add(size.bytes, Relaxed);
    }

    pub(super) fn remove(&self, size: Size) {
        self.metrics.keys.decrement(size.keys as f64);
        self.keys.fetch_sub(size.keys, Relaxed);
        self.pinned.fetch_sub(size.pinned, Relaxed);
        self.bytes.fetch_sub(size.bytes, Relaxed);
    }

    /// Notes a change in a key's size, and says whether it grew.
    #[inline]
    pub(super) fn resize(&self, before: usize, after: usize) -> bool {
        if after != before {
            self.bytes.fetch_add(after.wrapping_sub(before), Relaxed);
        }
        after > before
    }

    pub(super) fn report_evictions(&self, count: usize, now: Tick) {
        self.metrics.evictions.increment(count as u64);
        self.evictions.fetch_add(count as u64, Relaxed);
        if self.warnings.take(now) {
            let StoreStats { keys, bytes, evictions } = self.stats();
            tracing::warn!(
                target: "tower_quota",
                keys,
                bytes,
                evictions,
                "the memory store is full and is forgetting keys; raise `max_keys` or `max_bytes`",
            );
        }
    }

    pub(super) fn report_no_room(&self, now: Tick) {
        if self.errors.take(now) {
            tracing::error!(
                target: "tower_quota",
                keys = self.stats().keys,
                "the store has no room for more caps, credits or slots; raise `max_keys` or `max_bytes`",
            );
        }
    }

    pub(super) fn stats(&self) -> StoreStats {
        StoreStats {
            keys: self.keys.load(Relaxed),
            bytes: self.bytes.load(Relaxed),
            evictions: self.evictions.load(Relaxed),
        }
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        self.metrics.keys.decrement(self.stats().keys as f64);
    }
}
