//! Redis as a remote store.
//!
//! The [`link`] is a thread that sends the operations which are waiting in one call of the script,
//! and sees to outages. The [`codec`] writes that call and reads its reply.

mod codec;
mod config;
mod link;
mod servers;

use std::sync::Arc;

pub use self::config::RedisStore;
use self::{config::RedisSettings, link::LinkThread};
use super::{Memory, remote::Remote};
use crate::error::{BuildError, StoreError};

/// Redis's side of a store. Dropping it sends what is left, and stops the link.
pub(super) struct Redis {
    pub(super) remote: Arc<Remote>,
    thread: LinkThread,
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.thread.stop();
        self.remote.events.wait_a_moment();
    }
}

impl Redis {
    fn start(settings: RedisSettings, local: Arc<Memory>) -> Result<Self, BuildError> {
        let RedisSettings { outage, instances, .. } = settings;
        let (link, thread) = link::start(Arc::new(settings)).map_err(|error| {
            BuildError::new("store", format!("its thread could not be started: {error}"))
        })?;
        Ok(Self { remote: Arc::new(Remote::new(link, outage, instances, local)), thread })
    }

    pub(super) async fn ready(&self) -> Result<(), StoreError> {
        self.thread.ready().await?;
        self.remote.check_money().await
    }
}
