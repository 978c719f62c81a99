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
    decision::{Decision, Report, Standings},
    limit::Rule,
    reply::{Breach, Snapshot, Subject, Voice},
    store::Namespace,
    time::{Micros, Tick},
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
    ipv6_prefix: u8,
}

/// What an admitted request was charged, and where that left its key.
#[derive(Debug)]
pub(crate) struct Receipt {
    key: KeyDigest,
    stamp: Tick,
    cost: u64,
    unix: Micros,
    /// Empty unless they were asked for.
    standings: Standings,
}

impl Limiter {
    /// Starts a limiter that belongs to no Layer.
    pub fn builder() -> LimiterBuilder {
        LimiterBuilder::new(())
    }

    /// Charges `key` one unit under every limit, or refuses and charges nothing.
    #[inline]
    pub async fn check<'a>(&self, key: impl Into<KeyValue<'a>>) -> Result<(), Refusal> {
        self.charge_directly(&key.into(), 1)
    }

    /// Charges `key` `cost` units under every limit, or refuses and charges nothing.
    #[inline]
    pub async fn check_n<'a>(
        &self,
        key: impl Into<KeyValue<'a>>,
        cost: u64,
    ) -> Result<(), Refusal> {
        self.charge_directly(&key.into(), cost)
    }

    /// Where `key` stands under each limit, in the order they were added. It spends nothing.
    pub async fn usage<'a>(
        &self,
        key: impl Into<KeyValue<'a>>,
    ) -> Result<Vec<Allowance>, StoreError> {
        let standings = self.store().standings(self.digest(key), self.rules(), self.now());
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
    #[inline]
    pub fn digest<'a>(&self, key: impl Into<KeyValue<'a>>) -> KeyDigest {
        self.digest_of(&key.into())
    }

    /// The store that holds this limiter's state.
    #[inline]
    pub fn store(&self) -> &Store {
        &self.0.namespace.store
    }

    #[inline]
    fn charge_directly(&self, key: &KeyValue<'_>, cost: u64) -> Result<(), Refusal> {
        let key = self.digest_of(key);
        self.charge(key, cost, false, &Direct(key)).map(drop)
    }

    #[inline]
    pub(crate) fn digest_of(&self, key: &KeyValue<'_>) -> KeyDigest {
        key.digest(self.store().digester(), self.0.ipv6_prefix)
    }

    #[inline]
    pub(crate) fn charge(
        &self,
        key: KeyDigest,
        cost: u64,
        with_standings: bool,
        subject: &impl Subject,
    ) -> Result<Receipt, Refusal> {
        let now = self.0.namespace.clock.now();
        let mut standings = Standings::new();
        let report = Report { standings: &mut standings, on_admission: with_standings };
        match self.store().charge(key, self.rules(), now.tick, cost, report) {
            Decision::Admitted { stamp } => {
                Ok(Receipt { key, stamp, cost, unix: now.unix, standings })
            }
            Decision::Refused(shortfall) => {
                let breach = Breach {
                    rules: Arc::clone(&self.0.rules),
                    standings,
                    unix: now.unix,
                    shortfall,
                };
                Err(self.voice().refuse_breach(breach, subject, now.tick))
            }
        }
    }

    pub(crate) fn refund(&self, receipt: &Receipt) {
        let delta = 0_i64.saturating_sub_unsigned(receipt.cost);
        self.store().settle(receipt.key, self.rules(), self.now(), receipt.stamp, delta);
    }

    /// Only for a receipt that was asked to have standings.
    #[inline]
    pub(crate) fn snapshot<'a>(&'a self, receipt: &'a Receipt) -> Snapshot<'a> {
        Snapshot {
            rules: self.rules(),
            standings: &receipt.standings,
            unix: receipt.unix,
            shortfall: None,
        }
    }

    pub(crate) fn tightest(&self, receipt: &Receipt) -> Allowance {
        let limit = self.snapshot(receipt).tightest();
        Allowance::new(&self.rules()[limit], receipt.standings[limit])
    }

    #[inline]
    pub(crate) fn rules(&self) -> &[Arc<Rule>] {
        &self.0.rules
    }

    #[inline]
    pub(crate) fn voice(&self) -> &Arc<Voice> {
        &self.0.voice
    }

    pub(crate) fn now(&self) -> Tick {
        self.0.namespace.clock.now().tick
    }
}

/// A caller that the handle was asked about, with no request at hand.
struct Direct(KeyDigest);

impl Subject for Direct {
    fn request_id(&self) -> Option<RequestId> {
        RequestId::current()
    }

    fn address(&self) -> Option<ClientAddr> {
        None
    }

    fn key(&self) -> Option<KeyDigest> {
        Some(self.0)
    }
}
