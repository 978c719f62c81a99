//! The policy in force, which requests read without writing to shared memory.
//!
//! Each thread keeps the policy that it last used, and checks that by its version.

use std::{
    cell::RefCell,
    ops::Deref,
    rc::Rc,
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

thread_local! {
    static KEPT: [RefCell<Option<Rc<ThreadPolicy>>>; SLOTS] = const { [const { RefCell::new(None) }; SLOTS] };
}

/// One thread's hold on a policy. Its `Rc` is counted without an atomic operation.
pub(crate) struct ThreadPolicy {
    version: u64,
    policy: Arc<CompiledPolicy>,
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
    pub(crate) fn get(&self) -> Rc<ThreadPolicy> {
        let version = self.version.load(Acquire);
        match KEPT.try_with(|slots| slots[self.slot % SLOTS].borrow().clone()) {
            Ok(Some(kept)) if kept.version == version => kept,
            _ => self.refresh(version),
        }
    }

    #[cold]
    fn refresh(&self, version: u64) -> Rc<ThreadPolicy> {
        let kept = Rc::new(ThreadPolicy { version, policy: self.policy.load_full() });
        // A thread that is ending has no slots any more.
        _ = KEPT.try_with(|slots| slots[self.slot % SLOTS].replace(Some(Rc::clone(&kept))));
        kept
    }
}

impl Deref for ThreadPolicy {
    type Target = CompiledPolicy;

    #[inline]
    fn deref(&self) -> &CompiledPolicy {
        &self.policy
    }
}
