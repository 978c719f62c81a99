//! Correcting charges once a request's cost is known.

use std::{any::Any, iter, sync::Arc};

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

fn is_by_redis(stamp: Moment) -> bool {
    stamp.tick.0 & BY_REDIS != 0
}

struct Settle {
    now: Moment,
    changes: SmallVec<[Change; 2]>,
}

struct Change {
    rule: Arc<Rule>,
    stamp: Moment,
    delta: i64,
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
        let (mut changes, mut slots) = (SmallVec::<[_; 2]>::new(), SmallVec::<[_; 2]>::new());
        for &correction in corrections.iter().filter(|correction| correction.delta != 0) {
            let Correction { rule, stamp, delta } = correction;
            if !is_by_redis(stamp) && !rule.class.is_durable() {
                self.settle_locally(key.id, now, correction);
            } else if rule.class == Class::Concurrency {
                slots.push(rule.scope);
            } else {
                changes.push(Change { rule: Arc::clone(rule), stamp, delta });
            }
        }
        if !changes.is_empty() {
            let settle = Settle { now, changes };
            settle.outdate_refusals(self, key);
            self.post(key, settle);
        }
        // Last, so that whoever gets a slot also meets what its request cost.
        slots.into_iter().for_each(|scope| self.shared.link.release(key, scope));
    }
}

impl Settle {
    fn outdate_refusals(&self, section: &Section, key: Key) {
        for Change { rule, delta, .. } in &self.changes {
            match delta {
                1.. => section.shared.refusals.mark_stale(key.id, rule),
                _ => section.shared.refusals.forget(key.id, iter::once(rule)),
            }
        }
    }

    fn summand(&self, next: &Change) -> Option<usize> {
        let adds_up =
            |change: &Change| Arc::ptr_eq(&change.rule, &next.rule) && change.is_timeless();
        self.changes.iter().position(adds_up).filter(|_| next.is_timeless())
    }
}

impl Change {
    /// Whether it is money, and does not matter when the charge that it corrects was made.
    fn is_timeless(&self) -> bool {
        match self.rule.class {
            Class::Cap => self.delta > 0 || !is_by_redis(self.stamp),
            class => class == Class::Credits,
        }
    }
}

impl Command for Settle {
    fn now(&self) -> Now {
        self.now.into()
    }

    fn write(&self, call: &mut Call, _: &mut Leases) {
        for &Change { ref rule, stamp, delta } in &self.changes {
            let units = delta.unsigned_abs().min(MAX_UNITS);
            if delta > 0 {
                call.step("add").limit(rule, self.now.billing_day).number(units);
            } else if delta < 0 {
                call.step("refund").limit(rule, None).number(units);
                call.number(stamp.tick.0 & !BY_REDIS).number(stamp.unix);
            }
        }
    }

    fn read(&mut self, _: &mut Reply<'_>, context: &mut Context<'_>) -> Result<(), Garbled> {
        self.outdate_refusals(context.section, context.key);
        Ok(())
    }

    fn if_lost(&self) -> IfLost {
        let moves_money = self.changes.iter().any(|change| change.rule.class.is_durable());
        if moves_money { IfLost::FindOut } else { IfLost::Forget }
    }

    /// In an outage a busy key's debts and refunds add up, so that they take the room of one.
    fn absorb(&mut self, next: &mut dyn Command, _: &Section) -> bool {
        let Some(next) = (next as &dyn Any).downcast_ref::<Self>() else {
            return false;
        };
        let places = next.changes.iter().map(|change| self.summand(change));
        let Some(places) = places.collect::<Option<SmallVec<[_; 2]>>>() else {
            return false;
        };
        for (place, change) in places.into_iter().zip(&next.changes) {
            let sum = &mut self.changes[place];
            (sum.delta, sum.stamp) = (sum.delta.saturating_add(change.delta), change.stamp);
        }
        self.now = next.now;
        true
    }
}
