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
}

impl Meter {
    /// The meter in a request's extensions.
    pub fn of(extensions: &Extensions) -> Self {
        extensions.get().cloned().unwrap_or_default()
    }

    /// Sets `units` aside under every metered limit, beyond what has been reserved or added so far,
    /// or refuses and sets aside nothing. A reservation lasts until the request ends.
    pub async fn reserve(&self, units: u64) -> Result<(), Refusal> {
        let mut made = SmallVec::<[_; 1]>::new();
        for ledger in &self.ledgers {
            match ledger.reserve(units).await {
                Ok(reservation) => made.push((ledger, reservation)),
                Err(refusal) => {
                    made.into_iter().for_each(|(ledger, reservation)| ledger.cancel(reservation));
                    self.ledgers.iter().for_each(|ledger| ledger.waive_cost());
                    return Err(refusal);
                }
            }
        }
        Ok(())
    }

    /// Records `units` of work done. It cannot fail: what goes past a limit is an overdraft, which
    /// is kept and refuses later calls. Work added after the request has ended is charged at once.
    pub fn add(&self, units: u64) {
        self.ledgers.iter().for_each(|ledger| ledger.add(units));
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
            && ledger.is_metered()
        {
            ledger.connect(&mut meter);
        }
        meter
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
