//! What a remote store reports of a key's state.
//!
//! The store only decides and charges. Waits and usage are worked out here, by the same arithmetic
//! as in memory.

use crate::{
    limit::{Algorithm, Arithmetic, Balance, Cap, Debt, Fit, Moment, Opening, PeriodUsage, Usage},
    store::types::{Charge, Decision, LimitPart, Rule},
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
        let [first, second, third] = self.numbers;
        match part.algorithm {
            Algorithm::Window(_) => {
                part.cost.is_none_or(|cost| cost == self.cost)
                    && (first == 0 || now.tick.0 < second)
            }
            // The store must hear of a new billing day.
            Algorithm::Cap(cap) => !now.moves_period || cap.end_minute(now) == minute(third),
            _ => true,
        }
    }

    /// Returns what a cap's key spent in the period before. `history` is the rest of its state.
    pub(in crate::store) fn previous(
        &self,
        cap: &Cap,
        history: [u64; 3],
        now: Moment,
    ) -> Option<u64> {
        let [spent, previous_plus_one, day] = history;
        let (previous, end_minute) = (previous_plus_one.wrapping_sub(1), minute(self.numbers[2]));
        cap.previous(
            &PeriodUsage { spent, previous, end_minute, day: day as u8, ..Cap::UNUSED },
            now,
        )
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
            Algorithm::Cap(kind) => of(
                kind,
                PeriodUsage { spent: second, end_minute: minute(third), ..Cap::UNUSED },
                now,
                cost,
            ),
            Algorithm::Credits(kind) => {
                of(kind, Balance { granted: first, spent: second, held: 0 }, now, cost)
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

impl Decision {
    /// Works out what the store decides from `readings`, each with whether its limit can fall short.
    pub(super) fn from_readings(
        rules: &[Rule],
        charge: &Charge,
        readings: &[(Reading, bool)],
        now: Moment,
    ) -> Self {
        let cap =
            rules.iter().zip(readings).position(|(rule, reading)| rule.has_overage && reading.1);
        let split = cap.map(|limit| {
            let (_, usage) = readings[limit].0.assess(charge.part(rules, limit), now);
            charge.split(rules, limit, usage.remaining())
        });
        let (mut decision, parts) = (Self::new(now), split.as_ref().unwrap_or(charge).parts(rules));
        for ((limit, part), (reading, is_short)) in parts.enumerate().zip(readings) {
            let (fit, usage) = reading.assess(part, now);
            decision.weigh(limit, part.rule, if *is_short { fit } else { Fit::Now });
            decision.usage.push(usage);
        }
        decision
    }
}

fn minute(date: u64) -> u32 {
    u32::try_from(date / MINUTE).unwrap_or(u32::MAX)
}
