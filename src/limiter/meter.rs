//! How handlers say what a request cost.

use std::{fmt, sync::Arc};

use http::{Extensions, StatusCode};
use smallvec::SmallVec;

use super::{Admitted, Ending, ledger::Ledger};
use crate::reply::Refusal;

/// Tells a request's `metered` limits what it costs. Clones are the same meter.
///
/// With axum it is an extractor; elsewhere use [`Meter::of`]. If the request has no metered limit,
/// say because its plan has none, the meter does nothing.
///
/// A meter speaks to the limits of one unit. It starts with those that name no unit, and
/// [`unit`](Self::unit) gives a meter for another.
///
/// The request is charged the sum of what is [added](Self::add). If nothing is, it is charged what
/// was [reserved](Self::reserve), or failing that its ordinary cost. That is settled when the
/// response body ends or is dropped, so hanging up makes nothing free.
///
/// ```
/// use tower_quota::{Meter, Refusal};
///
/// async fn search(meter: Meter) -> Result<String, Refusal> {
///     meter.reserve(100).await?; // The most that this can cost.
///     let posts = ["one", "two"];
///     meter.add(posts.len() as u64); // The other 98 are given back.
///     Ok(posts.join("\n"))
/// }
/// ```
#[derive(Clone, Default)]
pub struct Meter {
    /// One for each Layer that has metered limits.
    pub(super) ledgers: SmallVec<[Arc<Ledger>; 1]>,
    /// It is `None` for the limits that count requests.
    unit: Option<Arc<str>>,
}

impl Meter {
    /// The meter in a request's extensions.
    pub fn of(extensions: &Extensions) -> Self {
        extensions.get().cloned().unwrap_or_default()
    }

    /// The same request's meter for the limits that count in `unit`.
    ///
    /// If there is no such unit, [`reserve`](Self::reserve) is refused as
    /// [`Misconfigured`](crate::Cause::Misconfigured), and [`add`](Self::add) logs an error.
    #[must_use]
    pub fn unit(&self, unit: &str) -> Self {
        let known = self.ledgers.iter().find_map(|ledger| ledger.unit(unit));
        Self {
            ledgers: self.ledgers.clone(),
            unit: Some(known.map_or_else(|| unit.into(), Arc::clone)),
        }
    }

    /// Sets `units` aside under every metered limit of this unit, beyond what has been reserved or added so far,
    /// or refuses and sets aside nothing. A reservation lasts until the request ends.
    pub async fn reserve(&self, units: u64) -> Result<(), Refusal> {
        self.check_unit().inspect_err(|_| self.waive_cost())?;
        let mut made = SmallVec::<[_; 1]>::new();
        for ledger in &self.ledgers {
            match ledger.reserve(self.unit.as_deref(), units).await {
                Ok(reservation) => made.push((ledger, reservation)),
                Err(refusal) => {
                    made.into_iter().for_each(|(ledger, reservation)| ledger.cancel(reservation));
                    self.waive_cost();
                    return Err(refusal);
                }
            }
        }
        Ok(())
    }

    /// Records `units` of work done. It cannot fail: what goes past a limit is an overdraft, which
    /// is kept and refuses later calls. Work added after the request has ended is charged at once.
    pub fn add(&self, units: u64) {
        if self.check_unit().is_ok() {
            self.ledgers.iter().for_each(|ledger| ledger.add(self.unit.as_deref(), units));
        }
    }

    fn check_unit(&self) -> Result<(), Refusal> {
        match (self.ledgers.first(), self.unit.as_deref()) {
            (Some(first), Some(unit)) if self.ledgers.iter().all(|it| it.unit(unit).is_none()) => {
                Err(first.refuse_unit(unit))
            }
            _ => Ok(()),
        }
    }

    fn waive_cost(&self) {
        self.ledgers.iter().for_each(|ledger| ledger.waive_cost(self.unit.as_deref()));
    }
}

impl fmt::Debug for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Meter").finish_non_exhaustive()
    }
}

/// Work that [`Limiter::check`](crate::Limiter::check) has admitted. Dropping it ends the work.
///
/// Keep it for as long as the work runs if there are concurrency or metered limits: it holds the
/// slot, and its meter is settled when it is dropped. Otherwise it can be ignored.
pub struct Permit(pub(super) Admitted);

impl Permit {
    /// The meter of this work's metered limits.
    pub fn meter(&self) -> Meter {
        let mut meter = Meter::default();
        if let Admitted::Open(ledger) = &self.0
            && ledger.has_meter()
        {
            ledger.connect(&mut meter);
        }
        meter
    }

    /// Ends the work, and gives back all that it was charged under every limit.
    pub fn cancel(self) {
        self.0.end(Ending::Cancelled);
    }

    /// Ends the work as a response with `status` would. So a 500 refunds caps and credits.
    pub fn finish(self, status: StatusCode) {
        if let Admitted::Open(ledger) = self.0 {
            ledger.set_ending(Ending::Status(status.as_u16()));
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}
