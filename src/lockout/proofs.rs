//! The credentials that have lately been accepted.
//!
//! It is a cache of fixed size with no lock, since honest requests read it every time. Losing an
//! entry only sends one request through the gate.

use std::{
    num::NonZeroU64,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// 512 KiB in all.
const SETS: usize = 8_192;
const WAYS: usize = 8;
const VACANT: u64 = 0;

/// Something that a success proves.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim(NonZeroU64);

pub(super) struct Proofs {
    sets: Box<[Set]>,
}

#[derive(Default)]
#[repr(align(64))]
struct Set([AtomicU64; WAYS]);

impl Claim {
    #[inline]
    pub(super) fn new(hash: u64) -> Self {
        Self(NonZeroU64::new(hash).unwrap_or(NonZeroU64::MIN))
    }
}

impl Proofs {
    pub(super) fn new() -> Self {
        Self { sets: (0..SETS).map(|_| Set::default()).collect() }
    }

    #[inline]
    pub(super) fn contains(&self, claim: Claim) -> bool {
        // With no branch, since the processor cannot guess which way it is in.
        self.ways(claim)
            .iter()
            .fold(false, |found, way| found | (way.load(Relaxed) == claim.0.get()))
    }

    #[inline]
    pub(super) fn insert(&self, claim: Claim) {
        if !self.contains(claim) {
            let ways = self.ways(claim);
            let vacant = ways.iter().find(|way| way.load(Relaxed) == VACANT);
            vacant
                .unwrap_or_else(|| &ways[rand::random_range(..WAYS)])
                .store(claim.0.get(), Relaxed);
        }
    }

    pub(super) fn remove(&self, claim: Claim) {
        for way in self.ways(claim) {
            _ = way.compare_exchange(claim.0.get(), VACANT, Relaxed, Relaxed);
        }
    }

    #[inline]
    fn ways(&self, claim: Claim) -> &[AtomicU64; WAYS] {
        &self.sets[claim.0.get() as usize % SETS].0
    }
}
