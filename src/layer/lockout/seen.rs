//! A set of hashes that have lately been seen.
//!
//! It has a fixed size and no lock, since honest requests read it every time. When it is full, a
//! new hash replaces one at random.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// This makes 512 KiB in all.
const SETS: usize = 8_192;
const WAYS: usize = 8;
const VACANT: u64 = 0;

pub(super) struct Seen {
    sets: Box<[Set]>,
}

#[derive(Default)]
#[repr(align(64))]
struct Set([AtomicU64; WAYS]);

impl Seen {
    #[inline]
    pub(super) fn contains(&self, hash: u64) -> bool {
        let (ways, hash) = self.ways(hash);
        // This has no branch, since the processor cannot guess which way the hash is in.
        ways.iter().fold(false, |found, way| found | (way.load(Relaxed) == hash))
    }

    pub(super) fn insert(&self, hash: u64) {
        if !self.contains(hash) {
            let (ways, hash) = self.ways(hash);
            let vacant = ways.iter().find(|way| way.load(Relaxed) == VACANT);
            vacant.unwrap_or_else(|| &ways[rand::random_range(..WAYS)]).store(hash, Relaxed);
        }
    }

    pub(super) fn remove(&self, hash: u64) {
        let (ways, hash) = self.ways(hash);
        for way in ways {
            _ = way.compare_exchange(hash, VACANT, Relaxed, Relaxed);
        }
    }

    /// Returns where `hash` belongs, and the form in which it is kept there.
    #[inline]
    fn ways(&self, hash: u64) -> (&[AtomicU64; WAYS], u64) {
        (&self.sets[hash as usize % SETS].0, hash.max(VACANT + 1))
    }
}

impl Default for Seen {
    fn default() -> Self {
        Self { sets: (0..SETS).map(|_| Set::default()).collect() }
    }
}
