//! A Layer's own part of a store, and all that it can ask of it.

use std::sync::Arc;

use self::LayerBackend::*;
#[cfg(feature = "redis")]
use super::remote::RemoteLayer;
use super::{Memory, MemoryStore, Store, StoredName};
use crate::{
    error::{BuildError, StoreError, TopUpError, checked_name},
    key::ClientAddr,
    limit::{Access, Change, FailureRule, Transfer},
    store::types::{
        Address, Answer, Charge, Decision, Lookup, RecordKind, Rule, Settlement, Statement, TopUp,
        Wait,
    },
    util::{
        clock::{Clock, ManualClock},
        digest::KeyDigest,
        time::{Micros, Now, Tick},
    },
};

/// The builder settings that say where a Layer's state is and what time it is there.
#[derive(Debug, Default)]
pub(crate) struct StoreConfig {
    pub(crate) name: Option<String>,
    pub(crate) store: Option<Store>,
    pub(crate) clock: Option<ManualClock>,
}

/// A store as one Layer sees it.
#[derive(Debug)]
pub(crate) struct LayerStore {
    pub(crate) name: Option<String>,
    pub(crate) store: Store,
    /// Whether the user named the store, and so has chosen what a restart does to it.
    pub(crate) is_store_chosen: bool,
    pub(crate) clock: Clock,
    /// The name, or for a Layer without one, something that no other Layer has.
    id: String,
    backend: LayerBackend,
}

#[derive(Debug)]
enum LayerBackend {
    Local(Arc<Memory>),
    #[cfg(feature = "redis")]
    Remote(Arc<RemoteLayer>),
}

impl StoreConfig {
    pub(crate) fn build(self) -> Result<LayerStore, BuildError> {
        let name = self.name.map(|name| checked_name("name", name)).transpose()?;
        let is_store_chosen = self.store.is_some();
        let store = self.store.unwrap_or_else(|| MemoryStore::new().into());
        let clock = Clock::new(self.clock);
        store.join(name.as_deref(), &clock)?;
        let id = name.clone().unwrap_or_else(|| format!("#{}", rand::random::<u128>()));
        let backend = match &store.0.backend {
            #[cfg(feature = "redis")]
            super::Backend::Remote(redis) => {
                Remote(RemoteLayer::new(&redis.as_ref().map_err(Clone::clone)?.remote, &id, &clock))
            }
            _ => Local(Arc::clone(&store.0.memory)),
        };
        Ok(LayerStore { name, store, is_store_chosen, clock, id, backend })
    }
}

impl LayerStore {
    /// Returns the id that sets this Layer's `limit` apart from all other state.
    pub(crate) fn id_of(&self, kind: RecordKind, limit: &str) -> KeyDigest {
        self.digest(b'l', limit).marked(kind as u8)
    }

    /// No key has fields with these tags, so a caller cannot send one that cancels an id.
    fn digest(&self, tag: u8, name: &str) -> KeyDigest {
        let mut fields = self.store.digester().fields();
        fields.add(b'L', self.id.as_bytes()).add(tag, name.as_bytes()).finish()
    }

    /// Charges all of the limits or none. It fills in `decision`, or returns one to be waited for.
    ///
    /// Returning a decision would copy it just after it was written, which stalls the processor.
    #[inline]
    pub(crate) fn charge(
        &self,
        rules: &Arc<[Rule]>,
        charge: &Charge,
        wants_usage: bool,
        decision: &mut Decision,
    ) -> Option<Wait<Decision>> {
        match &self.backend {
            Local(memory) => memory.charge(rules, charge, wants_usage, decision),
            #[cfg(feature = "redis")]
            Remote(remote) => match remote.charge(rules, charge, wants_usage) {
                Answer::Now(known) => *decision = known,
                Answer::Later(later) => return Some(later),
            },
        }
        None
    }

    /// It cannot wait, since it is called from `Drop`. What is asked of the key next sees its effect.
    pub(crate) fn settle(&self, rules: &Arc<[Rule]>, charge: &Charge, settlement: Settlement<'_>) {
        match &self.backend {
            Local(_) if settlement.adjustments.is_empty() => {}
            Local(memory) => memory.settle(rules, charge, settlement),
            #[cfg(feature = "redis")]
            Remote(remote) => remote.settle(rules, charge, settlement),
        }
    }

    /// Has a remote store keep this Layer's list of locks at hand.
    pub(crate) fn watch_locks(&self) {
        #[cfg(feature = "redis")]
        if let Remote(remote) = &self.backend {
            remote.remote.link.watch(remote, super::remote::Watch::Locks);
        }
    }

    /// Whether each charge waits for a round trip.
    pub(crate) fn is_remote(&self) -> bool {
        !matches!(self.backend, Local(_))
    }

    /// Has a remote store's thread do `job` in a second. It must not block.
    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    pub(crate) fn in_a_second(&self, job: impl FnOnce() + Send + 'static) {
        #[cfg(feature = "redis")]
        if let Remote(remote) = &self.backend {
            remote.remote.link.in_a_second(Box::new(job));
        }
    }

    /// Takes in where a new policy keeps money, or says why that looks like a mistake. A remote
    /// store may find that out only later, and then refuses caps and credits.
    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    pub(crate) fn declare(&self, names: Vec<StoredName>, rules: &[Rule]) -> Result<(), String> {
        match &self.backend {
            Local(memory) => memory.names.declare(&self.id, &names),
            #[cfg(feature = "redis")]
            Remote(remote) => remote.declare(names, rules),
        }
    }

    pub(crate) async fn usage(
        &self,
        rules: &Arc<[Rule]>,
        charge: &Charge,
    ) -> Result<Vec<Statement>, StoreError> {
        match &self.backend {
            Local(memory) => Ok(memory.usage(rules, charge)),
            #[cfg(feature = "redis")]
            Remote(remote) => remote.usage(rules, charge).await,
        }
    }

    pub(crate) async fn reset(
        &self,
        rules: &Arc<[Rule]>,
        charge: &Charge,
    ) -> Result<(), StoreError> {
        match &self.backend {
            Local(memory) => memory.reset(rules, charge),
            #[cfg(feature = "redis")]
            Remote(remote) => return remote.reset(rules, charge).await,
        }
        self.store.persist().await
    }

    /// Moves the balance under the one rule by the charge's cost, unless it has had this `id` before.
    pub(crate) async fn transfer(
        &self,
        rules: &Arc<[Rule]>,
        charge: &Charge,
        transfer: Transfer,
        id: &str,
    ) -> Result<TopUp, TopUpError> {
        // An id holds for the whole Layer, so that a retry after a change of plan adds nothing either.
        // A chargeback may have the id of its payment.
        let receipt = self.digest(if transfer == Transfer::TopUp { b'i' } else { b'd' }, id);
        let top_up = match &self.backend {
            Local(memory) => {
                memory.transfer(rules, charge, transfer, receipt.marked(RecordKind::TopUp as u8))?
            }
            #[cfg(feature = "redis")]
            Remote(remote) => return remote.transfer(rules, charge, transfer, receipt).await,
        };
        self.store.persist().await?;
        Ok(top_up)
    }

    /// Brings what [`access`](Self::access) knows of an address up to date.
    #[inline]
    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    pub(crate) fn look_up(&self, address: Address, rule: &FailureRule, now: Now) -> Answer<Lookup> {
        match &self.backend {
            Local(_) => Answer::Now(Lookup::Known),
            #[cfg(feature = "redis")]
            Remote(remote) => remote.look_up(address, rule, now),
        }
    }

    #[inline]
    pub(crate) fn access(&self, address: KeyDigest, rule: &FailureRule, now: Now) -> Access {
        match &self.backend {
            Local(memory) => memory.access(address, rule, now),
            #[cfg(feature = "redis")]
            Remote(remote) => remote.access(address, rule, now),
        }
    }

    /// [`access`](Self::access) knows of the failure at once. The cooldown that it earned, if any,
    /// is returned, or else is given to `later` when a remote store has answered.
    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    pub(crate) fn count_failure(
        &self,
        address: Address,
        rule: &FailureRule,
        admitted: Tick,
        later: impl FnOnce(Option<Micros>) + Send + 'static,
    ) -> Option<Micros> {
        let now = self.clock.now();
        match &self.backend {
            Local(memory) => memory.change_record(address, rule, now, Change::Count { admitted }),
            #[cfg(feature = "redis")]
            Remote(remote) => remote.count_failure(address, rule, now, admitted, Box::new(later)),
        }
    }

    pub(crate) async fn change_record(
        &self,
        address: Address,
        rule: &FailureRule,
        now: Now,
        change: Change,
    ) -> Result<(), StoreError> {
        match &self.backend {
            Local(memory) => _ = memory.change_record(address, rule, now, change),
            #[cfg(feature = "redis")]
            Remote(remote) => {
                return remote.order(address, rule, now, Some(change)).await.map(drop);
            }
        }
        self.store.persist().await
    }

    /// Changing a record logs nothing, since the lockout holds a lock meanwhile. This does.
    pub(crate) fn report_room(&self, now: Tick) {
        self.store.0.memory.report_room(now);
    }

    /// Returns each locked address, with the time that its lock has left.
    pub(crate) async fn locks(
        &self,
        rule: &FailureRule,
    ) -> Result<Vec<(ClientAddr, Micros)>, StoreError> {
        match &self.backend {
            Local(memory) => Ok(memory.locks(rule, self.clock.now().tick)),
            #[cfg(feature = "redis")]
            Remote(remote) => remote.locks(rule, |address| self.digest_of(address)).await,
        }
    }

    #[inline]
    pub(crate) fn digest_of(&self, address: ClientAddr) -> KeyDigest {
        // No caller's text is ever under a lockout's id, so the quicker form is safe.
        address.with_bytes(|bytes| self.store.digester().text(bytes))
    }
}
