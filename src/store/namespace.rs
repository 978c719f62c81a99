//! A Layer's own part of a store.

use super::{MemoryStore, Store};
use crate::{BuildError, KeyDigest, ManualClock, clock::Clock, error::checked_name};

/// The builder settings that say where a Layer's state is and what time it is there.
#[derive(Debug, Default)]
pub(crate) struct Placement {
    pub(crate) name: Option<String>,
    pub(crate) store: Option<Store>,
    pub(crate) clock: Option<ManualClock>,
}

#[derive(Debug)]
pub(crate) struct Namespace {
    pub(crate) name: Option<String>,
    pub(crate) store: Store,
    /// Whether the user named the store, and so has chosen what a restart does to it.
    pub(crate) is_store_chosen: bool,
    pub(crate) clock: Clock,
    /// The name, or for a Layer without one, something that no other Layer has.
    id: String,
}

impl Placement {
    pub(crate) fn build(self) -> Result<Namespace, BuildError> {
        let name = self.name.map(|name| checked_name("name", name)).transpose()?;
        let is_store_chosen = self.store.is_some();
        let store = self.store.unwrap_or_else(|| MemoryStore::new().into());
        let clock = Clock::new(self.clock);
        store.join(name.as_deref(), &clock)?;
        let id = name.clone().unwrap_or_else(|| format!("#{}", rand::random::<u128>()));
        Ok(Namespace { name, store, is_store_chosen, clock, id })
    }
}

impl Namespace {
    /// An id holds for the whole Layer, so that a retry after a change of plan adds nothing either.
    pub(crate) fn top_up_scope(&self, id: &str) -> KeyDigest {
        self.store
            .digester()
            .fields()
            .add(b'L', self.id.as_bytes())
            .add(b'i', id.as_bytes())
            .finish()
    }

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
