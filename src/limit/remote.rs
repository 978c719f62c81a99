//! Limits whose arithmetic is done elsewhere: what must be said of them, and what comes back.
//!
//! The other side only decides and charges. Waits and standings are worked out here, from readings.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::{
    Balance, FailureRule, Fit, Moment, Rule, Standing, State,
    concurrency::Slots,
    fixed_window::Opening,
    rule::Algorithm,
    sliding_window::Window,
    token_bucket::{Bucket, Debt},
    usage_cap::{MEMORY, PeriodUsage},
};
use crate::time::{MINUTE, Micros, Tick};

/// A limit as a kind and numbers by name.
pub(crate) struct Recipe {
    /// The name of its state, among those of one key.
    pub(crate) field: String,
    pub(crate) kind: &'static str,
    pub(crate) numbers: SmallVec<[(&'static str, u64); 6]>,
}

/// A key's state under one limit, or of a sliding window, as much as one cost needs.
pub(crate) enum Reading {
    Whole(State),
    Window { limit: u64, cost: u64, used: u64, rises_at: Tick, fits_at: Tick },
}

impl Rule {
    /// A cap's recipe holds for a day or more after `from`.
    pub(crate) fn recipe(&self, from: Moment) -> Recipe {
        let (kind, mut numbers): (_, SmallVec<_>) = match &self.algorithm {
            Algorithm::Window(window) => ("window", window.numbers()),
            Algorithm::Bucket(bucket) => (
                "bucket",
                smallvec![
                    ("limit", bucket.burst),
                    ("parts_per_token", bucket.parts_per_token),
                    ("parts_per_micro", bucket.parts_per_micro),
                ],
            ),
            Algorithm::Fixed(fixed) => {
                ("fixed", smallvec![("limit", fixed.limit), ("length", fixed.length)])
            }
            Algorithm::Slots(Slots(limit)) => ("slots", smallvec![("limit", *limit)]),
            Algorithm::Cap(cap) => {
                let end = |unix| Micros::from(cap.end_minute(Moment { unix, ..from })) * MINUTE;
                let first_end = end(from.unix);
                let numbers = smallvec![
                    ("limit", cap.limit),
                    ("memory", MEMORY),
                    ("from", from.unix),
                    ("first_end", first_end),
                    ("second_end", end(first_end)),
                ];
                ("cap", numbers)
            }
            Algorithm::Credits(_) => ("credits", smallvec![]),
        };
        numbers.extend(self.is_shadow.then_some(("shadow", 1)));
        let field = if self.name == self.terms.shape {
            self.name.clone()
        } else {
            [&self.name, "/", &self.terms.shape].concat()
        };
        Recipe { field, kind, numbers }
    }

    /// Makes sense of what the other side reports when it is asked for `cost`.
    pub(crate) fn reading(&self, [first, second, third]: [u64; 3], cost: u64) -> Reading {
        Reading::Whole(match &self.algorithm {
            Algorithm::Window(window) => {
                let (rises_at, fits_at) = (Tick(second), Tick(third));
                return Reading::Window {
                    limit: window.limit,
                    cost,
                    used: first,
                    rises_at,
                    fits_at,
                };
            }
            Algorithm::Bucket(bucket) => {
                State::Bucket(Debt::new(Tick(first), bucket.parts(second) + u128::from(third)))
            }
            Algorithm::Fixed(_) => State::Fixed(Opening { at: Tick(first), used: second }),
            Algorithm::Slots(_) => State::Slots(first),
            Algorithm::Cap(_) => {
                let end_minute = u32::try_from(third / MINUTE).unwrap_or(u32::MAX);
                State::Cap(PeriodUsage { since: first, used: second, end_minute })
            }
            Algorithm::Credits(_) => State::Credits(Balance { granted: first, spent: second }),
        })
    }

    /// This limit as one of `instances` applies it when it counts alone, rounded up.
    /// A rule is in one store, and so is always asked with the same number.
    pub(crate) fn share(&self, instances: u64) -> &Arc<Rule> {
        self.share.get_or_init(|| {
            let mut share = self.with_count(self.terms.count.unwrap_or(0).div_ceil(instances));
            // Smaller parts give the exact rate, where a whole count would not.
            if let Algorithm::Bucket(bucket) = &self.algorithm {
                let (burst, parts_per_token) =
                    (bucket.burst.div_ceil(instances), bucket.parts_per_token * instances);
                share.algorithm = Algorithm::Bucket(Bucket { burst, parts_per_token, ..*bucket });
            }
            Arc::new(share)
        })
    }
}

impl Reading {
    /// Whether it gives the right answers for `cost` at `now`, if nothing has been charged since.
    pub(crate) fn is_exact(&self, now: Moment, cost: u64) -> bool {
        match *self {
            Self::Whole(_) => true,
            Self::Window { cost: asked, used, rises_at, .. } => {
                cost == asked && (used == 0 || now.tick < rises_at)
            }
        }
    }

    /// A window's reading is of one limit, which a new policy may have changed.
    pub(crate) fn is_of(&self, rule: &Rule) -> bool {
        match (self, &rule.algorithm) {
            (Self::Window { limit, .. }, Algorithm::Window(window)) => *limit == window.limit,
            _ => true,
        }
    }

    /// Where the reading is not exact, the wait may be too short but is never too long.
    pub(crate) fn check(&self, rule: &Rule, now: Moment, cost: u64) -> Fit {
        match *self {
            Self::Whole(ref state) => rule.check(state, rule.present(state, now), rule.units(cost)),
            Self::Window { limit, .. } if cost.max(1) > limit => Fit::Never,
            Self::Window { limit, used, .. } if used + cost <= limit => Fit::Now,
            Self::Window { cost: asked, rises_at, fits_at, .. } => {
                Fit::after(if cost >= asked { fits_at } else { rises_at }.since(now.tick))
            }
        }
    }

    pub(crate) fn standing(&self, rule: &Rule, now: Moment) -> Standing {
        match *self {
            Self::Whole(ref state) => rule.standing(state, rule.present(state, now)),
            Self::Window { limit: 0, used, .. } => Standing { capacity: 0, used, rises_in: 0 },
            Self::Window { limit, used, rises_at, .. } => {
                Standing { capacity: limit, used, rises_in: rises_at.since(now.tick) }
            }
        }
    }
}

impl FailureRule {
    /// The record of locks, and the window of failures.
    pub(crate) fn recipes(&self) -> [Recipe; 2] {
        let numbers = smallvec![
            ("cooldown", self.cooldown),
            ("cap", self.cap.unwrap_or(0)),
            ("memory", self.memory()),
        ];
        [
            Recipe { field: "lockout:locks".into(), kind: "locks", numbers },
            Recipe {
                field: "lockout:failures".into(),
                kind: "window",
                numbers: self.window.numbers(),
            },
        ]
    }
}

impl Window {
    fn numbers(&self) -> SmallVec<[(&'static str, u64); 6]> {
        smallvec![("limit", self.limit), ("length", self.length), ("slack", self.slack.into())]
    }
}
