//! Lets a future find its Layer's state without holding it.
//!
//! Cloning and dropping an `Arc` is a fifth of what a Layer adds to a request, and far more when
//! cores contend for the count. Few responses need the state, so a future carries only a number.

use std::{
    collections::BTreeMap,
    num::NonZeroU64,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::RwLock;

pub(crate) struct Registry<T> {
    issued: AtomicU64,
    live: RwLock<BTreeMap<Ticket, Weak<T>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(NonZeroU64);

impl<T> Registry<T> {
    pub(crate) const fn new() -> Self {
        Self { issued: AtomicU64::new(0), live: RwLock::new(BTreeMap::new()) }
    }

    /// What `make` returns must [`remove`](Self::remove) its ticket when it is dropped.
    pub(crate) fn insert(&self, make: impl FnOnce(Ticket) -> T) -> Arc<T> {
        let ticket = Ticket(NonZeroU64::MIN.saturating_add(self.issued.fetch_add(1, Relaxed)));
        let value = Arc::new(make(ticket));
        self.live.write().insert(ticket, Arc::downgrade(&value));
        value
    }

    /// `None` once every Layer, service and handle that shared the state is gone.
    pub(crate) fn get(&self, ticket: Ticket) -> Option<Arc<T>> {
        self.live.read().get(&ticket)?.upgrade()
    }

    pub(crate) fn remove(&self, ticket: Ticket) {
        self.live.write().remove(&ticket);
    }
}
