//! The memory store's bounds, and how much of them is in use.

use std::{
    ops::AddAssign,
    sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use super::table::Entry;
use crate::{
    error::BuildError,
    limit::Debt,
    util::{
        log::{self, LogBudget},
        metrics::Occupancy,
        time::{MINUTE, Tick},
    },
};

/// Room for a few full windows, however large their limits.
const MIN_BYTES: usize = 256 << 10;

/// Settings for the default store, which keeps state in this process.
///
/// It drops expired keys by itself, and a full store gives nobody an allowance back. Short of bytes,
/// it makes windows coarser, so that hits come back later. Short of keys, it forgets the least used,
/// and keeps what they had used in a summary that errs towards refusing. Locks go last.
///
/// Caps, credits and held slots are never forgotten. They may fill nine tenths of the store, and
/// past that a new one gets a 503.
///
/// A store that is too small can refuse new keys early. See [when it is full](crate::guide::stores#when-it-is-full).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MemoryStore {
    max_keys: usize,
    max_bytes: usize,
    /// Room beyond those bounds, in keys and bytes, that only what is never forgotten can take.
    pinned_room: (usize, usize),
}

impl MemoryStore {
    /// Room for 2,000,000 keys and 256 MiB. Memory is taken only as it is needed.
    pub fn new() -> Self {
        Self { max_keys: 2_000_000, max_bytes: 256 << 20, pinned_room: (0, 0) }
    }

    /// Bounds the number of keys. A key counts once for each limit that it has used.
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { max_keys, ..self }
    }

    /// Bounds the memory that keys take. It must be at least 256 KiB.
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    /// Adds room for a million accounts that each have a balance, a cap and ten top-ups.
    #[cfg(feature = "persist")]
    pub(in crate::store) fn with_room_for_accounts(self) -> Self {
        Self { pinned_room: (12_000_000, 1 << 30), ..self }
    }

    pub(super) fn most_keys(self) -> usize {
        self.max_keys.min(self.max_bytes / Entry::<Debt>::BYTES)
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

/// How much of a store is in use. It is written only when a key comes, goes or changes in size.
#[repr(align(64))]
pub(super) struct Budget {
    /// Whether there may be room to make or something to log. Every request reads this.
    needs_attention: AtomicBool,
    bounds: MemoryStore,
    /// How many cells a shard's summary has for each limit.
    pub(super) summary_cells: usize,
    used: Used,
    has_evicted: AtomicBool,
    has_coarsened: AtomicBool,
    has_lacked_room: AtomicBool,
    warnings: LogBudget,
    errors: LogBudget,
    metrics: Occupancy,
}

#[derive(Default)]
#[repr(align(64))]
struct Used {
    keys: AtomicUsize,
    bytes: AtomicUsize,
    pinned_keys: AtomicUsize,
    pinned_bytes: AtomicUsize,
    evictions: AtomicU64,
}

/// What some entries take of the budget. They are all pinned, or none is.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    keys: usize,
    bytes: usize,
    is_pinned: bool,
}

impl Size {
    pub(super) fn of_key(bytes: usize, is_pinned: bool) -> Self {
        Self { keys: 1, bytes, is_pinned }
    }
}

impl AddAssign for Size {
    fn add_assign(&mut self, other: Self) {
        *self = Self { keys: self.keys + other.keys, bytes: self.bytes + other.bytes, ..other };
    }
}

impl Budget {
    pub(super) fn new(bounds: MemoryStore, shards: usize, kind: &str) -> Self {
        // With a cell for eight keys, a flood of five times the store's size puts about 40 hits in each.
        // A store of few keys gets more, if it has the bytes.
        let cells = (bounds.most_keys() / 8).max((bounds.max_bytes / 512).min(16_384));
        Self {
            summary_cells: (cells / shards).min(16_384),
            needs_attention: AtomicBool::new(false),
            bounds,
            used: Used::default(),
            has_evicted: AtomicBool::new(false),
            has_coarsened: AtomicBool::new(false),
            has_lacked_room: AtomicBool::new(false),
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

    #[inline]
    pub(super) fn needs_attention(&self) -> bool {
        self.needs_attention.load(Relaxed)
    }

    pub(super) fn is_exceeded(&self) -> bool {
        let apart = self.used.pinned_bytes.load(Relaxed).min(self.bounds.pinned_room.1);
        self.has_too_many_keys()
            || self.used.bytes.load(Relaxed).saturating_sub(apart) > self.bounds.max_bytes
    }

    pub(super) fn has_too_many_keys(&self) -> bool {
        let apart = self.used.pinned_keys.load(Relaxed).min(self.bounds.pinned_room.0);
        self.used.keys.load(Relaxed).saturating_sub(apart) > self.bounds.max_keys
    }

    /// The last tenth is for keys that can be evicted, so that rate limits go on working.
    pub(super) fn can_pin(&self) -> bool {
        let MemoryStore { max_keys, max_bytes, pinned_room } = self.bounds;
        let has_room = |pinned: &AtomicUsize, apart: usize, most: usize| {
            pinned.load(Relaxed).saturating_sub(apart) < most - most / 10
        };
        has_room(&self.used.pinned_keys, pinned_room.0, max_keys)
            && has_room(&self.used.pinned_bytes, pinned_room.1, max_bytes)
    }

    pub(super) fn add(&self, size: Size) {
        self.metrics.keys.increment(size.keys as f64);
        self.shift(size);
    }

    pub(super) fn remove(&self, size: Size) {
        self.metrics.keys.decrement(size.keys as f64);
        self.shift(Size {
            keys: size.keys.wrapping_neg(),
            bytes: size.bytes.wrapping_neg(),
            ..size
        });
    }

    /// Notes a change in the size of something that is no key, or of a key that is not pinned.
    #[inline]
    pub(super) fn resize(&self, before: usize, after: usize) {
        if after != before {
            self.shift(Size { keys: 0, bytes: after.wrapping_sub(before), is_pinned: false });
        }
    }

    /// The sums wrap, so that this can subtract too.
    fn shift(&self, Size { keys, bytes, is_pinned }: Size) {
        self.used.keys.fetch_add(keys, Relaxed);
        self.used.bytes.fetch_add(bytes, Relaxed);
        if is_pinned {
            self.used.pinned_keys.fetch_add(keys, Relaxed);
            self.used.pinned_bytes.fetch_add(bytes, Relaxed);
        }
        if self.is_exceeded() {
            self.needs_attention.store(true, Relaxed);
        }
    }

    pub(super) fn note_evictions(&self, count: usize) {
        self.metrics.evictions.increment(count as u64);
        self.used.evictions.fetch_add(count as u64, Relaxed);
        self.has_evicted.fetch_or(count > 0, Relaxed);
    }

    pub(super) fn note_coarsening(&self) {
        self.has_coarsened.store(true, Relaxed);
    }

    pub(super) fn note_no_room(&self) {
        self.has_lacked_room.store(true, Relaxed);
        self.needs_attention.store(true, Relaxed);
    }

    /// Logs what has been noted. A log can block, so no shard may be locked.
    pub(super) fn report(&self, now: Tick) {
        if !self.needs_attention() {
            return;
        }
        self.needs_attention.store(false, Relaxed);
        let StoreStats { keys, bytes, evictions } = self.stats();
        let (has_evicted, has_coarsened) =
            (self.has_evicted.swap(false, Relaxed), self.has_coarsened.swap(false, Relaxed));
        if (has_evicted || has_coarsened) && self.warnings.take(now) {
            let remedy = if has_evicted { "forgetting keys" } else { "giving hits back late" };
            log::emit(move || {
                tracing::warn!(
                    target: "tower_quota",
                    keys,
                    bytes,
                    evictions,
                    "the memory store is full and is {remedy}; raise `max_keys` or `max_bytes`",
                )
            });
        }
        if self.has_lacked_room.swap(false, Relaxed) && self.errors.take(now) {
            log::emit(move || {
                tracing::error!(
                    target: "tower_quota",
                    keys,
                    "the store has no room for more caps, credits or slots; raise `max_keys` or `max_bytes`",
                )
            });
        }
    }

    pub(super) fn stats(&self) -> StoreStats {
        let Used { keys, bytes, evictions, .. } = &self.used;
        StoreStats {
            keys: keys.load(Relaxed),
            bytes: bytes.load(Relaxed),
            evictions: evictions.load(Relaxed),
        }
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        self.metrics.keys.decrement(self.stats().keys as f64);
    }
}
