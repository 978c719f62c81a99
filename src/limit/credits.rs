//! Prepaid credits.

use super::{
    Algorithm, Arithmetic, Class, Fit, MAX_COUNT, MAX_USED, Moment, Options, Shape, Spending,
    add_units,
};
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
///
/// Read [renaming](crate::guide::billing#renaming) before you change the name of a balance or of its Layer.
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
    /// What requests in progress have set aside. Only this is ever given back, so no refund can mint.
    pub(crate) held: u64,
}

/// A change that the provider makes to a balance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transfer {
    TopUp,
    Debit,
}

impl Arithmetic for Prepaid {
    type State = Balance;

    const UNUSED: Balance = Balance { granted: 0, spent: 0, held: 0 };
    const CLASS: Class = Class::Credits;

    #[inline]
    fn capacity(&self, balance: &Balance) -> u64 {
        balance.granted
    }

    #[inline]
    fn check(&self, balance: &Balance, now: Moment, cost: u64) -> Fit {
        if self.used(balance, now) + cost <= balance.granted { Fit::Now } else { Fit::Never }
    }

    /// Having no credits is not a limit of zero: what is free can still pass.
    #[inline]
    fn fit(&self, balance: &Balance, now: Moment, cost: u64) -> Fit {
        self.check(balance, now, cost)
    }

    #[inline]
    fn commit(&self, balance: &mut Balance, _: Moment, cost: u64) {
        balance.held += cost;
    }

    fn refund(&self, balance: &mut Balance, _: Moment, _: Moment, units: u64) {
        balance.held = balance.held.saturating_sub(units);
    }

    /// This is not usage, and stays.
    fn reset(&self, _: &mut Balance, _: Moment) {}

    fn expires_at(&self, balance: &Balance, now: Moment) -> Tick {
        Tick(if balance.granted == 0 && self.used(balance, now) == 0 { 0 } else { u64::MAX })
    }

    #[inline]
    fn used(&self, balance: &Balance, _: Moment) -> u64 {
        balance.spent + balance.held
    }
}

impl Balance {
    /// Returns what is free to spend, which is negative in an overdraft.
    pub(crate) fn net(&self) -> i64 {
        self.granted as i64 - (self.spent + self.held) as i64
    }

    pub(crate) fn spend(&mut self, units: u64) -> Spending {
        let before = self.spent;
        self.spent = add_units(before, units);
        Spending { before, after: self.spent, capacity: self.granted, is_late: false }
    }

    /// Returns `None` if the amount, the balance or the debt would be too large.
    pub(crate) fn after(&self, transfer: Transfer, amount: u64) -> Option<Self> {
        let &Self { granted, spent, held } = self;
        let (granted, spent) = match transfer {
            _ if amount > MAX_COUNT => return None,
            Transfer::TopUp => {
                ((granted + amount).saturating_sub(spent), spent.saturating_sub(granted + amount))
            }
            // A debit is not usage, so it comes out of what was granted for as long as that lasts.
            Transfer::Debit => {
                (granted.saturating_sub(amount), spent + amount.saturating_sub(granted))
            }
        };
        (granted <= MAX_COUNT && spent <= MAX_USED).then_some(Self { granted, spent, held })
    }
}
