//! The only caller of stores, and the handles through which users reach them.

mod allowance;
mod builder;
mod locks;

use std::sync::Arc;

pub use self::{
    allowance::Allowance,
    builder::LimiterBuilder,
    locks::{Lock, Locks},
};
use crate::{
    ClientAddr, KeyDigest, KeyValue, Refusal, RequestId, Store, StoreError,
    clock::Now,
    decision::{Decision, Denial, Standings},
    limit::Rule,
    registry::{Registry, Ticket},
    reply::{Breach, Subject, Voice},
    store::Namespace,
    time::Tick,
};

/// Limits without a Layer: for jobs, WebSocket messages, support tools, and handlers whose auth
/// is an extractor or an interceptor. Clones share their state.
///
/// Take one from [`RateLimitLayer::limiter`](crate::RateLimitLayer::limiter) to share a Layer's
/// allowances, or build one alone.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{Limiter, TokenBucket};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = Limiter::builder().limit(TokenBucket::new(5, Duration::from_secs(60))).build()?;
///
/// limiter.check_n("alice", 2).await?;
/// assert_eq!(limiter.usage("alice").await?[0].remaining(), 3);
/// limiter.reset("alice").await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Limiter(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    namespace: Namespace,
    rules: Arc<[Arc<Rule>]>,
    voice: Arc<Voice>,
    keys: KeyTraits,
    ticket: Ticket,
}

/// What a limiter must know of the keys that it is asked about.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeyTraits {
    /// How IPv6 addresses are grouped.
    pub(crate) ipv6_prefix: u8,
    pub(crate) are_loggable: bool,
}

static LIMITERS: Registry<Shared> = Registry::new();

impl Drop for Shared {
    fn drop(&mut self) {
        LIMITERS.remove(self.ticket);
    }
}

impl Limiter {
    /// Starts a limiter that belongs to no Layer.
    pub fn builder() -> LimiterBuilder {
        LimiterBuilder::new(builder::Alone::default())
    }

    /// Charges `key` one unit under every limit, or refuses and charges nothing.
    #[inline]
    pub async fn check<'a>(&self, key: impl Into<KeyValue<'a>>) -> Result<(), Refusal> {
        self.charge_directly(key.into(), 1)
    }

    /// Charges `key` `cost` units under every limit, or refuses and charges nothing.
    #[inline]
    pub async fn check_n<'a>(
        &self,
        key: impl Into<KeyValue<'a>>,
        cost: u64,
    ) -> Result<(), Refusal> {
        self.charge_directly(key.into(), cost)
    }

    /// Where `key` stands under each limit, in the order they were added. It spends nothing.
    pub async fn usage<'a>(
        &self,
        key: impl Into<KeyValue<'a>>,
    ) -> Result<Vec<Allowance>, StoreError> {
        let standings = self.store().standings(self.digest(key), self.rules(), self.now().tick);
        Ok(self
            .rules()
            .iter()
            .zip(standings)
            .map(|(rule, standing)| Allowance::new(rule, standing))
            .collect())
    }

    /// Gives `key` its whole allowance back.
    pub async fn reset<'a>(&self, key: impl Into<KeyValue<'a>>) -> Result<(), StoreError> {
        self.store().reset(self.digest(key), self.rules());
        Ok(())
    }

    /// What stands for `key` in this limiter's log events.
    #[inline(always)]
    pub fn digest<'a>(&self, key: impl Into<KeyValue<'a>>) -> KeyDigest {
        key.into().digest(self.store().digester(), self.0.keys.ipv6_prefix)
    }

    /// The store that holds this limiter's state.
    #[inline]
    pub fn store(&self) -> &Store {
        &self.0.namespace.store
    }

    #[inline(always)]
    fn charge_directly(&self, key: KeyValue<'_>, cost: u64) -> Result<(), Refusal> {
        let now = self.now();
        let digest = key.digest(self.store().digester(), self.0.keys.ipv6_prefix);
        match self.charge(digest, now, cost, None) {
            Ok(_) => Ok(()),
            Err(denial) => {
                let account = self.0.keys.are_loggable.then_some(&key);
                Err(self.refuse(denial, now, &Direct { digest, account }))
            }
        }
    }

    #[inline(always)]
    pub(crate) fn charge(
        &self,
        key: KeyDigest,
        now: Now,
        cost: u64,
        standings: Option<&mut Standings>,
    ) -> Decision {
        self.store().charge(key, self.rules(), now.tick, cost, standings)
    }

    #[cold]
    pub(crate) fn refuse(&self, denial: Box<Denial>, now: Now, subject: &impl Subject) -> Refusal {
        let breach = Breach { rules: Arc::clone(self.rules()), denial, unix: now.unix };
        self.voice().refuse_breach(breach, subject, now.tick)
    }

    /// Gives back `units` of the charge made at `stamp`.
    pub(crate) fn refund(&self, key: KeyDigest, stamp: Tick, units: u64) {
        let delta = 0_i64.saturating_sub_unsigned(units);
        self.store().settle(key, self.rules(), self.now().tick, stamp, delta);
    }

    /// What to [`find`](Self::find) this limiter by.
    #[inline]
    pub(crate) fn ticket(&self) -> Ticket {
        self.0.ticket
    }

    pub(crate) fn find(ticket: Ticket) -> Option<Self> {
        LIMITERS.get(ticket).map(Self)
    }

    #[inline]
    pub(crate) fn rules(&self) -> &Arc<[Arc<Rule>]> {
        &self.0.rules
    }

    #[inline]
    pub(crate) fn voice(&self) -> &Arc<Voice> {
        &self.0.voice
    }

    /// Call this before making the digest: the processor then does the two at once.
    #[inline]
    pub(crate) fn now(&self) -> Now {
        self.0.namespace.clock.now()
    }
}

/// A caller that the handle was asked about, with no request at hand.
struct Direct<'a> {
    digest: KeyDigest,
    account: Option<&'a KeyValue<'a>>,
}

impl Subject for Direct<'_> {
    fn request_id(&self) -> Option<RequestId> {
        RequestId::current()
    }

    fn address(&self) -> Option<ClientAddr> {
        None
    }

    fn account(&self) -> Option<String> {
        self.account.map(KeyValue::reveal)
    }

    fn key(&self) -> Option<KeyDigest> {
        Some(self.digest)
    }
}
