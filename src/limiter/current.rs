//! The policy in force, which requests read without writing to shared memory.
//!
//! Each thread keeps the policy that it last used, and checks that by its version.

use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{
            AtomicU64, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use arc_swap::ArcSwap;

use super::CompiledPolicy;

/// A process with more limiters than this has some that share a slot, and are a little slower.
const SLOTS: usize = 16;

static VERSIONS: AtomicU64 = AtomicU64::new(0);
static LIMITERS: AtomicUsize = AtomicUsize::new(0);

/// A policy, after its version.
type Slot = RefCell<Option<(u64, Arc<CompiledPolicy>)>>;

thread_local! {
    static KEPT: [Slot; SLOTS] = const { [const { RefCell::new(None) }; SLOTS] };
}

#[derive(Debug)]
pub(crate) struct Current {
    /// No two policies in the process have the same one.
    version: AtomicU64,
    slot: usize,
    policy: ArcSwap<CompiledPolicy>,
}

impl Current {
    /// It must be [`set`](Self::set) before it is read.
    pub(super) fn new() -> Self {
        Self {
            version: AtomicU64::new(0),
            slot: LIMITERS.fetch_add(1, Relaxed),
            policy: ArcSwap::default(),
        }
    }

    pub(super) fn set(&self, policy: CompiledPolicy) {
        self.policy.store(Arc::new(policy));
        self.version.store(VERSIONS.fetch_add(1, Relaxed), Release);
    }

    #[inline(always)]
    pub(crate) fn with<T>(&self, read: impl FnOnce(&CompiledPolicy) -> T) -> T {
        let version = self.version.load(Acquire);
        KEPT.with(
            #[inline(always)]
            |slots| {
                let slot = &slots[self.slot % SLOTS];
                let (mut kept, mut latest) = (slot.borrow(), None);
                if kept.as_ref().is_none_or(|&(kept, _)| kept != version) {
                    drop(kept);
                    latest = Some(self.refresh(slot, version));
                    kept = slot.borrow();
                }
                read(
                    latest
                        .as_ref()
                        .or(kept.as_ref().map(|(_, policy)| policy))
                        .expect("one of them is set"),
                )
            },
        )
    }

    #[cold]
    fn refresh(&self, slot: &Slot, version: u64) -> Arc<CompiledPolicy> {
        let latest = self.policy.load_full();
        // The slot is in use if a user's closure has called another limiter that shares it.
        if let Ok(mut slot) = slot.try_borrow_mut() {
            *slot = Some((version, Arc::clone(&latest)));
        }
        latest
    }
}
