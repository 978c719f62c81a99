//! Correcting charges once a request's cost is known.

use std::{any::Any, sync::Arc};

use smallvec::SmallVec;

use super::{Command, Context, IfLost};
use crate::{
    KeyDigest,
    decision::Correction,
    limit::{Class, Moment, Rule},
    store::redis::{
        Section,
        link::Leases,
        section::Key,
        wire::{Call, Garbled, MAX_UNITS, Reply},
    },
    time::{Now, Tick},
};

/// Marks the stamp of a charge that Redis took, so that it is not corrected in the memory that
/// counts during an outage, nor the other way round. No clock gets this far.
const BY_REDIS: u64 = 1 << 63;

pub(super) fn stamped_by_redis(tick: Tick) -> Tick {
    Tick(tick.0 | BY_REDIS)
}

struct Settle {
    now: Moment,
    changes: SmallVec<[Item; 2]>,
}

type Item = (Arc<Rule>, Change);

#[derive(Clone, Copy)]
enum Change {
    Add(u64),
    Refund { units: u64, stamp: Moment },
}

impl Section {
    pub(in crate::store) fn settle(
        self: &Arc<Self>,
        key: KeyDigest,
        now: Moment,
        corrections: &[Correction<'_>],
    ) {
        self.correct(self.key(key), now, corrections);
    }

    pub(in crate::store::redis) fn correct(
        self: &Arc<Self>,
        key: Key,
        now: Moment,
        corrections: &[Correction<'_>],
    ) {
        let mut changes = SmallVec::new();
        for &correction in corrections.iter().filter(|correction| correction.delta != 0) {
            let Correction { rule, stamp, delta } = correction;
            let units = delta.unsigned_abs().min(MAX_UNITS);
            if stamp.tick.0 & BY_REDIS == 0 && !rule.class.is_durable() {
                self.settle_locally(key.id, now, correction);
            } else if rule.class == Class::Concurrency {
                self.shared.link.release(key, rule.scope);
            } else if delta > 0 {
                changes.push((Arc::clone(rule), Change::Add(units)));
            } else {
                let stamp = Moment { tick: Tick(stamp.tick.0 & !BY_REDIS), ..stamp };
                changes.push((Arc::clone(rule), Change::Refund { units, stamp }));
            }
        }
        self.shared.refusals.forget(key.id, corrections.iter().map(|correction| correction.rule));
        if !changes.is_empty() {
            self.post(key, Settle { now, changes });
        }
    }
}

impl Command for Settle {
    fn now(&self) -> Now {
        self.now.into()
    }

    fn write(&self, call: &mut Call, _: &mut Leases) {
        for (rule, change) in &self.changes {
            match *change {
                Change::Add(units) => {
                    call.step("add").limit(rule, self.now.billing_day).number(units)
                }
                Change::Refund { units, stamp } => {
                    call.step("refund").limit(rule, None).number(units);
                    call.number(stamp.tick.0).number(stamp.unix)
                }
            };
        }
    }

    fn read(&mut self, _: &mut Reply<'_>, context: &mut Context<'_>) -> Result<(), Garbled> {
        let rules = self.changes.iter().map(|(rule, _)| rule);
        context.section.shared.refusals.forget(context.key.id, rules);
        Ok(())
    }

    fn if_lost(&self) -> IfLost {
        let moves_money = self.changes.iter().any(|(rule, _)| rule.class.is_durable());
        if moves_money { IfLost::FindOut } else { IfLost::Forget }
    }

    /// In an outage a busy key's debts add up, so that they take the room of one.
    fn absorb(&mut self, next: &mut dyn Command, _: &Section) -> bool {
        let Some(next) = (next as &dyn Any).downcast_ref::<Self>() else {
            return false;
        };
        let sums = self.changes.iter().zip(&next.changes).map(sum).collect::<Option<_>>();
        let sums = sums.filter(|_| self.changes.len() == next.changes.len());
        sums.map(|sums| self.changes = sums).is_some()
    }
}

fn sum(((rule, change), (other, more)): (&Item, &Item)) -> Option<Item> {
    match (*change, *more) {
        (Change::Add(units), Change::Add(more))
            if Arc::ptr_eq(rule, other) && rule.class.is_durable() =>
        {
            Some((Arc::clone(rule), Change::Add((units + more).min(MAX_UNITS))))
        }
        _ => None,
    }
}
