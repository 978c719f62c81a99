//! State in Redis, shared among instances.
//!
//! A Layer's [`Section`] turns each question into one of the [`commands`]. The [`link`] is a thread
//! that sends the commands which are waiting in one call of the script, and sees to outages. When
//! it has no answer, the [`fallback`] gives one.

mod commands;
mod fallback;
mod link;
mod section;
mod servers;
mod settings;
mod wire;

use std::sync::Arc;

pub(super) use self::section::Section;
pub use self::settings::{Outage, RedisStore};
use self::{
    commands::{Addresses, Refusals},
    link::{Link, LinkThread},
    settings::Settings,
};
use super::Memory;
use crate::{BuildError, StoreError, clock::Clock, digest::Digester};

/// Redis's side of a store. Dropping it sends what is left, and stops the link.
pub(super) struct Redis {
    shared: Arc<Shared>,
    _thread: LinkThread,
}

/// What all of a store's Layers have in common.
struct Shared {
    settings: Arc<Settings>,
    link: Link,
    /// Counts what Redis could not be asked about.
    local: Arc<Memory>,
    /// Anyone can work out a stored digest, so the tables here go by a secret hash of it.
    scrambler: Digester,
    refusals: Refusals,
    addresses: Addresses,
}

impl Redis {
    fn start(settings: Settings, local: Arc<Memory>) -> Result<Self, BuildError> {
        let settings = Arc::new(settings);
        let (link, thread) = Link::start(Arc::clone(&settings)).map_err(|error| {
            BuildError::new("store", format!("its thread could not be started: {error}"))
        })?;
        local.set_can_persist(false);
        let shared = Shared {
            settings,
            link,
            local,
            scrambler: Digester::random(),
            refusals: Refusals::default(),
            addresses: Addresses::default(),
        };
        Ok(Self { shared: Arc::new(shared), _thread: thread })
    }

    pub(super) fn section(&self, layer: &str, clock: &Clock) -> Arc<Section> {
        Arc::new(Section::new(Arc::clone(&self.shared), layer, clock.clone()))
    }

    pub(super) async fn ready(&self) -> Result<(), StoreError> {
        self.shared.link.ready().await
    }

    pub(super) async fn flush(&self) -> Result<(), StoreError> {
        self.shared.link.flush().await
    }
}
