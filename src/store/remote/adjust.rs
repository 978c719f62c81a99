//! Adjusting charges once a request's cost is known.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Action, Patience, RemoteKey, RemoteLayer, Target};
use crate::{
    limit::{Class, MAX_USED, Moment},
    store::types::{Adjustment, Charge, Rule},
    util::time::Tick,
};

/// Marks the stamp of a charge that the store took, so that it is not adjusted in the memory that
/// counts during an outage, nor the other way round. No clock gets this far.
const TAKEN_REMOTELY: u64 = 1 << 63;

pub(super) fn stamped_remotely(tick: Tick) -> Tick {
    Tick(tick.0 | TAKEN_REMOTELY)
}

pub(super) fn is_remote(stamp: Moment) -> bool {
    stamp.tick.0 & TAKEN_REMOTELY != 0
}

/// Adjustments on their way to the store.
pub(in crate::store) struct Changes {
    pub(in crate::store) target: Target,
    list: SmallVec<[Adjustment; 2]>,
}

impl RemoteLayer {
    pub(in crate::store) fn adjust(
        self: &Arc<Self>,
        rules: &Arc<[Rule]>,
        charge: &Charge,
        adjustments: &[Adjustment],
    ) {
        let key = self.key(charge.key);
        let (mut list, mut slots) = (SmallVec::new(), SmallVec::<[_; 2]>::new());
        for &adjustment in adjustments {
            let part = charge.part(rules, adjustment.limit());
            let (Adjustment::Charge { stamp, .. } | Adjustment::Refund { stamp, .. }) = adjustment;
            if !is_remote(stamp) && !part.rule.class.is_durable() {
                self.adjust_alone(rules, charge, adjustment);
            } else if part.rule.class == Class::Concurrency {
                slots.push(part.id());
            } else {
                list.push(adjustment);
            }
        }
        if !list.is_empty() {
            let changes = Changes { target: Target::new(rules, charge), list };
            changes.outdate_refusals(self, key);
            self.send(key, charge.now.into(), Patience::None, Action::Adjust(changes));
        }
        // Slots are freed last, so that whoever gets one also meets what its request cost.
        slots.into_iter().for_each(|id| self.remote.link.release(key, id));
    }
}

impl Changes {
    /// Returns the adjustments, with their stamps as the store knows them.
    pub(in crate::store) fn iter(&self) -> impl Iterator<Item = Adjustment> {
        self.list.iter().copied().map(|mut adjustment| {
            let (Adjustment::Charge { stamp, .. } | Adjustment::Refund { stamp, .. }) =
                &mut adjustment;
            stamp.tick.0 &= !TAKEN_REMOTELY;
            adjustment
        })
    }

    pub(in crate::store) fn outdate_refusals(&self, layer: &RemoteLayer, key: RemoteKey) {
        for adjustment in &self.list {
            let part = self.target.part(adjustment.limit());
            match adjustment {
                Adjustment::Charge { .. } => layer.remote.cache.mark_stale(key, part),
                Adjustment::Refund { .. } => layer.remote.cache.forget(key, [part]),
            }
        }
    }

    pub(super) fn move_money(&self) -> bool {
        self.list.iter().any(|it| self.target.rules[it.limit()].class.is_durable())
    }

    /// In an outage a busy key's debts and refunds add up, so that they take the room of one.
    pub(super) fn absorb(&mut self, next: &Self) -> bool {
        let sum = |&other: &Adjustment| {
            let (id, added) = (next.target.part(other.limit()).id(), next.timeless_amount(other)?);
            self.list.iter().enumerate().find_map(|(place, &own)| {
                let limit =
                    Some(own.limit()).filter(|&limit| self.target.part(limit).id() == id)?;
                let (Adjustment::Charge { stamp, .. } | Adjustment::Refund { stamp, .. }) = other;
                let sum = self.timeless_amount(own)? + added;
                let units = u64::try_from(sum.abs()).ok().filter(|&units| units <= MAX_USED)?;
                let sum = if sum > 0 {
                    Adjustment::Charge { limit, units, stamp }
                } else {
                    Adjustment::Refund { limit, units, stamp }
                };
                Some((place, sum))
            })
        };
        // Two sums for one place would each leave the other out.
        let is_distinct = |sums: &SmallVec<[(usize, _); 2]>| {
            sums.iter().map(|it| it.0).is_sorted_by(|a, b| a < b)
        };
        let Some(sums) = next.list.iter().map(sum).collect::<Option<_>>().filter(is_distinct)
        else {
            return false;
        };
        sums.into_iter().for_each(|(place, sum)| self.list[place] = sum);
        true
    }

    /// Returns the amount, if it is money and it does not matter when it was first charged.
    fn timeless_amount(&self, adjustment: Adjustment) -> Option<i128> {
        match (adjustment, self.target.rules[adjustment.limit()].class) {
            (Adjustment::Charge { units, .. }, Class::Cap | Class::Credits) => Some(units.into()),
            (Adjustment::Refund { units, .. }, Class::Credits) => Some(-i128::from(units)),
            (Adjustment::Refund { units, stamp, .. }, Class::Cap) if !is_remote(stamp) => {
                Some(-i128::from(units))
            }
            _ => None,
        }
    }
}
