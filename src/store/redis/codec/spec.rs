//! Limits as the script is told of them.

use smallvec::SmallVec;

use crate::{
    limit::{Algorithm, Bucket, Cap, FailureRule, Moment, Slots, Window},
    store::types::LimitPart,
    util::time::{MINUTE, Micros},
};

type Numbers = SmallVec<(&'static str, u64), 8>;

/// A limit as a kind and numbers by name.
pub(super) struct RuleSpec {
    /// The name of its state, among the fields of a key's hash.
    pub(super) field: String,
    pub(super) kind: &'static str,
    pub(super) numbers: Numbers,
}

impl RuleSpec {
    /// A cap's spec holds for a day or more after `from`.
    pub(super) fn of_limit(LimitPart { rule, algorithm, .. }: LimitPart<'_>, from: Moment) -> Self {
        let (kind, mut numbers) = match algorithm {
            Algorithm::Window(window) => ("window", window_numbers(window)),
            &Algorithm::Bucket(Bucket { burst, parts_per_token, parts_per_micro, .. }) => (
                "bucket",
                Numbers::inline([
                    ("limit", burst),
                    ("parts_per_token", parts_per_token),
                    ("parts_per_micro", parts_per_micro),
                ]),
            ),
            Algorithm::Fixed(fixed) => {
                ("fixed", Numbers::inline([("limit", fixed.limit), ("length", fixed.length)]))
            }
            Algorithm::Slots(Slots(limit)) => ("slots", Numbers::inline([("limit", *limit)])),
            Algorithm::Cap(cap) => {
                let end = |unix| Micros::from(cap.end_minute(Moment { unix, ..from })) * MINUTE;
                let first_end = end(from.unix);
                let mut numbers = Numbers::inline([
                    ("limit", cap.limit),
                    ("day", cap.day(from).into()),
                    ("reach", cap.period_and_a_half()),
                    ("farthest", cap.farthest_end()),
                    ("memory", Cap::MEMORY),
                    ("from", from.unix),
                    ("first_end", first_end),
                    ("second_end", end(first_end)),
                ]);
                numbers.extend(from.moves_period.then_some(("moves", 1)));
                numbers.extend(rule.has_overage.then_some(("has_overage", 1)));
                ("cap", numbers)
            }
            Algorithm::Credits(_) => ("credits", Numbers::new()),
        };
        numbers.extend(rule.is_shadow.then_some(("shadow", 1)));
        let (name, shape) = (&*rule.stored_name, &*rule.shape.name);
        Self {
            field: if name == shape { name.into() } else { [name, "/", shape].concat() },
            kind,
            numbers,
        }
    }

    /// Returns the record of locks, and the window of failures.
    pub(super) fn of_lockout(rule: &FailureRule) -> [Self; 2] {
        let numbers = Numbers::inline([
            ("cooldown", rule.cooldown),
            ("cap", rule.cap.unwrap_or(0)),
            ("memory", rule.memory()),
        ]);
        [
            Self { field: "lockout:locks".into(), kind: "locks", numbers },
            Self {
                field: "lockout:failures".into(),
                kind: "window",
                numbers: window_numbers(&rule.window),
            },
        ]
    }
}

fn window_numbers(window: &Window) -> Numbers {
    Numbers::inline([
        ("limit", window.limit),
        ("length", window.length),
        ("slack", window.slack.into()),
    ])
}
