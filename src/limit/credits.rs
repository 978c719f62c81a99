//! Prepaid credits.

use super::{Algorithm, Arithmetic, Class, Fit, MAX_COUNT, Moment, Options, Shape, add_units};
use crate::{error::BuildError, util::time::Tick};

/// A prepaid balance, which starts at zero and which only
/// [`Limiter::top_up`](crate::Limiter::top_up) raises. A request that it cannot pay for gets a 402.
///
/// It needs a store that you name, since a restart would erase the default one.
///
/// ```
/// use tower_quota::{Credits, Limiter, MemoryStore};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = Limiter::builder().limit(Credits::new()).store(MemoryStore::new()).build()?;
///
/// limiter.top_up("alice", "invoice-1", 100).await?;
/// limiter.check_n("alice", 30).await?;
/// assert_eq!(limiter.usage("alice").await?[0].remaining(), 70);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Credits {
    pub(super) options: Options,
}

impl Credits {
    /// A balance for each key.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn checked(&self) -> Result<(Algorithm, Shape), BuildError> {
        Ok((Algorithm::Credits(Prepaid), Shape::untimed("credits")))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Prepaid;

/// The balance just after the last top-up, and what has been spent since.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Balance {
    pub(crate) granted: u64,
    pub(crate) spent: u64,
}

impl Arithmetic for Prepaid {
    type State = Balance;

    const UNUSED: Balance = Balance { granted: 0, spent: 0 };
    const CLASS: Class = Class::Credits;

    #[inline]
    fn capacity(&self, balance: &Balance) -> u64 {
        balance.granted
    }

    #[inline]
    fn check(&self, balance: &Balance, _: Moment, cost: u64) -> Fit {
        if balance.spent.saturating_add(cost) <= balance.granted { Fit::Now } else { Fit::Never }
    }

    /// Having no credits is not a limit of zero: what is free can still pass.
    #[inline]
    fn fit(&self, balance: &Balance, now: Moment, cost: u64) -> Fit {
        self.check(balance, now, cost)
    }

    #[inline]
    fn commit(&self, balance: &mut Balance, _: Moment, cost: u64) {
        balance.spent = add_units(balance.spent, cost);
    }

    /// A charge from before the last top-up is no longer in `spent`, and is still owed back.
    fn refund(&self, balance: &mut Balance, _: Moment, _: Moment, units: u64) {
        balance.granted = (balance.granted + units.saturating_sub(balance.spent)).min(MAX_COUNT);
        balance.spent = balance.spent.saturating_sub(units);
    }

    /// This is not usage, and stays.
    fn reset(&self, _: &mut Balance, _: Moment) {}

    fn expires_at(&self, balance: &Balance, _: Moment) -> Tick {
        Tick(if balance.granted == 0 && balance.spent == 0 { 0 } else { u64::MAX })
    }

    #[inline]
    fn used(&self, balance: &Balance, _: Moment) -> u64 {
        balance.spent
    }
}

impl Balance {
    /// Negative in an overdraft.
    pub(crate) fn net(&self) -> i64 {
        self.granted as i64 - self.spent as i64
    }

    /// An overdraft is paid off first. `None` if the balance would be too large.
    pub(crate) fn topped_up(&self, amount: u64) -> Option<Self> {
        let net = self.net().checked_add_unsigned(amount).filter(|&net| net <= MAX_COUNT as i64)?;
        Some(Self { granted: net.max(0) as u64, spent: net.min(0).unsigned_abs() })
    }
}
