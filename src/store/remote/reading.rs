//! What a remote store reports of a key's state.
//!
//! The store only decides and charges. Waits and usage are worked out here, by the same arithmetic
//! as in memory.

use crate::{
    limit::{Algorithm, Arithmetic, Balance, Debt, Fit, Moment, Opening, PeriodUsage, Usage},
    store::types::LimitPart,
    util::time::{MINUTE, Tick},
};

/// A key's state under one limit, or of a sliding window, as much of it as one cost needs.
#[derive(Clone, Copy)]
pub(in crate::store) struct Reading {
    numbers: [u64; 3],
    cost: u64,
    capacity: Option<u64>,
}

impl Reading {
    pub(in crate::store) fn new(numbers: [u64; 3], part: LimitPart<'_>) -> Self {
        Self { numbers, cost: part.cost.unwrap_or(0), capacity: part.algorithm.capacity() }
    }

    /// Whether it says anything of `part`. A window's reading holds only for the count it was made with.
    pub(super) fn is_of(&self, part: LimitPart<'_>) -> bool {
        !matches!(part.algorithm, Algorithm::Window(window) if Some(window.limit) != self.capacity)
    }

    /// Whether it gives the right answers for `part` at `now`, if nothing has been charged since.
    pub(super) fn is_exact(&self, part: LimitPart<'_>, now: Moment) -> bool {
        let [used, rises_at, _] = self.numbers;
        !matches!(part.algorithm, Algorithm::Window(_))
            || part.cost.is_none_or(|cost| cost == self.cost)
                && (used == 0 || now.tick.0 < rises_at)
    }

    /// Where the reading is not exact, the wait may be too short but is never too long.
    pub(in crate::store) fn assess(&self, part: LimitPart<'_>, now: Moment) -> (Fit, Usage) {
        fn of<A: Arithmetic>(kind: &A, state: A::State, now: Moment, cost: u64) -> (Fit, Usage) {
            let now = now.not_before(kind.latest(&state));
            (kind.fit(&state, now, cost), kind.usage(&state, now))
        }
        let ([first, second, third], cost) = (self.numbers, part.cost.unwrap_or(0));
        let (fit, usage) = match part.algorithm {
            Algorithm::Window(window) => self.of_window(window.limit, now.tick, cost),
            Algorithm::Bucket(kind) => {
                of(kind, Debt::new(Tick(first), kind.parts(second) + u128::from(third)), now, cost)
            }
            Algorithm::Fixed(kind) => {
                of(kind, Opening { at: Tick(first), used: second }, now, cost)
            }
            Algorithm::Slots(kind) => of(kind, first, now, cost),
            Algorithm::Cap(kind) => {
                let end_minute = u32::try_from(third / MINUTE).unwrap_or(u32::MAX);
                of(kind, PeriodUsage { since: first, used: second, end_minute }, now, cost)
            }
            Algorithm::Credits(kind) => {
                of(kind, Balance { granted: first, spent: second }, now, cost)
            }
        };
        (if part.cost.is_some() { fit } else { Fit::Now }, usage)
    }

    fn of_window(&self, limit: u64, now: Tick, cost: u64) -> (Fit, Usage) {
        let [used, rises_at, fits_at] = self.numbers;
        let fit = if cost.max(1) > limit {
            Fit::Never
        } else if used + cost <= limit {
            Fit::Now
        } else {
            Fit::after(Tick(if cost >= self.cost { fits_at } else { rises_at }).since(now))
        };
        let rises_in = if limit == 0 { 0 } else { Tick(rises_at).since(now) };
        (fit, Usage { capacity: limit, used, rises_in })
    }
}
