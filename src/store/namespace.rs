//! A Layer's own part of a store, and all that it can ask of it.

use std::sync::Arc;

use super::{Charge, Memory, MemoryStore, Store};
use crate::{
    BuildError, ClientAddr, KeyDigest, ManualClock, StoreError, TopUp, TopUpError,
    clock::Clock,
    decision::{Answer, Correction, Decision, Footing, Report, Ruling, Standings},
    error::checked_name,
    limit::{Access, Change, FailureRule, Moment, Rule},
    time::{Micros, Now, Tick},
};

/// Hands the call to Redis, if that is where the state is.
macro_rules! if_shared {
    ($namespace:expr, |$redis:ident| $call:expr) => {
        #[cfg(feature = "redis")]
        if let Some($redis) = &$namespace.redis {
            return $call;
        }
    };
}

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
    #[cfg(feature = "redis")]
    redis: Option<Arc<super::redis::Section>>,
}

impl Placement {
    pub(crate) fn build(self) -> Result<Namespace, BuildError> {
        let name = self.name.map(|name| checked_name("name", name)).transpose()?;
        let is_store_chosen = self.store.is_some();
        let store = self.store.unwrap_or_else(|| MemoryStore::new().into());
        let clock = Clock::new(self.clock);
        store.join(name.as_deref(), &clock)?;
        let id = name.clone().unwrap_or_else(|| format!("#{}", rand::random::<u128>()));
        Ok(Namespace {
            #[cfg(feature = "redis")]
            redis: match &store.0.backing {
                super::Backing::Redis(Ok(redis)) => Some(redis.section(&id, &clock)),
                _ => None,
            },
            name,
            store,
            is_store_chosen,
            clock,
            id,
        })
    }
}

impl Namespace {
    /// An id holds for the whole Layer, so that a retry after a change of plan adds nothing either.
    fn top_up_scope(&self, id: &str) -> KeyDigest {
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

    /// Whether every answer comes at once.
    pub(crate) fn is_local(&self) -> bool {
        if_shared!(self, |_redis| false);
        true
    }

    /// [`charge`](Self::charge) with nothing to unpack, for a store that [is local](Self::is_local).
    #[inline(always)]
    pub(crate) fn charge_locally(
        &self,
        charge: &Charge<'_>,
        report: Option<&mut Report>,
    ) -> Decision {
        self.memory().charge(charge, report)
    }

    /// Charges all of the limits or none. Shadow limits need the report.
    #[inline(always)]
    pub(crate) fn charge(&self, charge: &Charge<'_>, wants_report: bool) -> Answer<Ruling> {
        if_shared!(self, |redis| redis.charge(charge, wants_report));
        let mut report = Report::default();
        let decision = self.charge_locally(charge, wants_report.then_some(&mut report));
        Answer::Now(Ruling { decision, report, unix: charge.now.unix })
    }

    /// It cannot wait, since it is called from `Drop`. What is asked of the key next sees its effect.
    pub(crate) fn settle(&self, key: KeyDigest, now: Moment, corrections: &[Correction<'_>]) {
        if_shared!(self, |redis| redis.settle(key, now, corrections));
        if !corrections.is_empty() {
            self.memory().settle(key, now, corrections);
        }
    }

    pub(crate) async fn standings(
        &self,
        key: KeyDigest,
        rules: &Arc<[Arc<Rule>]>,
        now: Moment,
    ) -> Result<Standings, StoreError> {
        if_shared!(self, |redis| redis.standings(key, rules, now).await);
        Ok(self.memory().standings(key, rules, now))
    }

    pub(crate) async fn reset(
        &self,
        key: KeyDigest,
        rules: &Arc<[Arc<Rule>]>,
        now: Moment,
    ) -> Result<(), StoreError> {
        if_shared!(self, |redis| redis.reset(key, rules, now).await);
        self.memory().reset(key, rules, now);
        self.store.flush().await
    }

    /// Adds `amount` to the balance under `rule`, unless the key has had the top-up `id`.
    pub(crate) async fn top_up(
        &self,
        key: KeyDigest,
        rule: &Arc<Rule>,
        id: &str,
        amount: u64,
        now: Moment,
    ) -> Result<TopUp, TopUpError> {
        let receipt = self.top_up_scope(id);
        if_shared!(self, |redis| redis.top_up(key, rule, receipt, amount, now).await);
        let top_up = self.memory().top_up(key, rule, receipt, amount, now)?;
        self.store.flush().await?;
        Ok(top_up)
    }

    /// Brings what [`access`](Self::access) knows of an address up to date.
    #[inline(always)]
    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    pub(crate) fn look_up(
        &self,
        address: (KeyDigest, ClientAddr),
        rule: &FailureRule,
        now: Now,
    ) -> Answer<Footing> {
        if_shared!(self, |redis| redis.look_up(address, rule, now));
        Answer::Now(Footing::Record)
    }

    #[inline(always)]
    pub(crate) fn access(&self, key: KeyDigest, rule: &FailureRule, now: Now) -> Access {
        if_shared!(self, |redis| redis.access(key, rule, now));
        self.memory().access(key, rule, now)
    }

    /// [`access`](Self::access) knows of the failure at once. The cooldown that it earned, if any,
    /// is returned, or else is given to `later` when Redis has answered.
    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    pub(crate) fn count_failure(
        &self,
        address: (KeyDigest, ClientAddr),
        rule: &FailureRule,
        admitted: Tick,
        later: impl FnOnce(Option<Micros>) + Send + 'static,
    ) -> Option<Micros> {
        let now = self.clock.now();
        if_shared!(self, |redis| redis.count_failure(
            address,
            rule,
            now,
            admitted,
            Box::new(later)
        ));
        self.memory().change_record(address, rule, now, Change::Count { admitted })
    }

    pub(crate) async fn change_record(
        &self,
        address: (KeyDigest, ClientAddr),
        rule: &FailureRule,
        now: Now,
        change: Change,
    ) -> Result<(), StoreError> {
        if_shared!(self, |redis| redis.order(address, rule, now, Some(change)).await.map(drop));
        self.memory().change_record(address, rule, now, change);
        self.store.flush().await
    }

    /// Each locked address, with the time that its lock has left.
    pub(crate) async fn locks(
        &self,
        rule: &FailureRule,
    ) -> Result<Vec<(ClientAddr, Micros)>, StoreError> {
        if_shared!(self, |redis| redis.locks(rule, |address| self.digest_of(address)).await);
        Ok(self.memory().locks(rule, self.clock.now().tick))
    }

    #[inline(always)]
    pub(crate) fn digest_of(&self, address: ClientAddr) -> KeyDigest {
        // No caller's text is ever under a lockout's scope, so the quicker form is safe.
        address.with_bytes(|bytes| self.store.digester().text(bytes))
    }

    #[inline(always)]
    fn memory(&self) -> &Memory {
        &self.store.0.memory
    }
}
