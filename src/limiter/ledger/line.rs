//! What one request holds under one limit, and what it owes.
//!
//! Units are held first, and then either spent or let go. Only what is held can be given back.

use smallvec::SmallVec;

use super::Ending;
use crate::{
    limit::{Class, MAX_COUNT, MAX_USED, Moment},
    store::types::{Adjustment, Decision, LimitPart, Rule},
    util::time::HOUR,
};

/// The most holds under one limit that a request remembers apart, however long it streams.
const MAX_HOLDS: usize = 128;

pub(super) type Adjustments = SmallVec<Adjustment, 2>;

#[derive(Debug)]
pub(super) struct Line {
    pub(super) limit: usize,
    /// They are in the order they were made.
    holds: SmallVec<Hold, 1>,
    /// When the latest was made.
    stamp: Moment,
    pub(super) held: u64,
    pub(super) paid: u64,
    /// What is set aside and has not been added as work.
    unused: u64,
    /// Whether that is still the request's ordinary cost, which the first reservation replaces.
    pub(super) is_estimate: bool,
    pub(super) has_added: bool,
    /// The limit counts none of the request, as when it is a shadow limit that would have refused.
    pub(super) is_spared: bool,
    /// A reservation was refused, which may be why the request ends in an error.
    pub(super) is_excused: bool,
    /// The units of each [`Purpose`] that this Layer has granted while another is being asked.
    pub(super) claimed: [u64; 2],
    /// What has been charged in the last second, and what the limit had left when it last said.
    pub(super) pace: u64,
    pub(super) room: u64,
}

/// Why a meter wants units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Reserve,
    Charge,
}

#[derive(Clone, Copy, Debug)]
struct Hold {
    stamp: Moment,
    units: u64,
    /// How many of them the balance behind a cap holds.
    overage: u64,
}

impl Line {
    /// It starts with what the `admission` took under the limit at this position.
    #[inline]
    pub(super) fn new(limit: usize, part: LimitPart<'_>, admission: &Decision) -> Self {
        let cost = part.cost.filter(|_| admission.has_charged(limit));
        let (overage, stamp) = (admission.overage_of(part.rule), admission.stamp);
        let units = cost.unwrap_or(0);
        Self {
            limit,
            holds: SmallVec::inline([Hold { stamp, units, overage }]),
            stamp,
            held: units,
            paid: 0,
            unused: units,
            is_estimate: true,
            has_added: false,
            is_spared: cost.is_none(),
            is_excused: false,
            claimed: [0; 2],
            pace: 0,
            room: 0,
        }
    }

    /// Returns what the request owes beyond what it has paid, if it does no more work.
    pub(super) fn due(&self, rule: &Rule, ending: Ending, has_work: bool) -> u64 {
        let is_let_off = match ending {
            Ending::Cancelled => true,
            Ending::Status(status) if !has_work && rule.refund_on.contains(status) => true,
            // The work that was set in motion may go on unseen.
            Ending::HungUp => false,
            Ending::Status(400..) if self.is_excused => true,
            Ending::Status(_) | Ending::Unknown => self.has_added,
        };
        if is_let_off || self.is_spared || rule.class == Class::Concurrency {
            0
        } else {
            self.unused
        }
    }

    /// Returns what must be held for `units` more to be claimed.
    pub(super) fn needed(&self, purpose: Purpose, units: u64) -> u64 {
        let mut claimed = self.claimed;
        claimed[purpose as usize] = claimed[purpose as usize].saturating_add(units);
        let [reserving, charging] = claimed;
        self.reserved().max(charging).saturating_add(reserving).min(MAX_COUNT + 1)
    }

    pub(super) fn reserve(&mut self, units: u64, out: &mut Adjustments) {
        self.unused = self.reserved().saturating_add(units).min(MAX_COUNT);
        if std::mem::take(&mut self.is_estimate) {
            self.release_surplus(out);
        }
    }

    pub(super) fn hold(&mut self, stamp: Moment, units: u64, overage: u64, rule: &Rule) {
        if self.holds.len() == MAX_HOLDS {
            let mut merged = self.holds[0];
            for Hold { stamp, units, overage } in self.holds.drain(1..MAX_HOLDS / 2) {
                (merged.units, merged.overage) = (merged.units + units, merged.overage + overage);
                // A window's refund must never be too large, and a hold on money never left behind.
                if rule.class.is_durable() && stamp.tick >= merged.stamp.tick {
                    merged.stamp = stamp;
                }
            }
            self.holds[0] = merged;
        }
        self.holds.push(Hold { stamp, units, overage });
        (self.held, self.stamp) = (self.held + units, stamp);
    }

    /// Pays for `units` out of the oldest holds, each in its own period, and for the rest as they come.
    pub(super) fn pay(&mut self, units: u64, rule: &Rule, now: Moment, out: &mut Adjustments) {
        let (limit, is_money) = (self.limit, rule.class.is_durable());
        let mut left = units.min(if is_money { MAX_USED } else { MAX_COUNT });
        rule.units_charged.increment(left);
        (self.unused, self.paid) =
            (self.unused.saturating_sub(left), self.paid.saturating_add(left));
        while let Some(hold) = self.holds.first_mut().filter(|_| left > 0) {
            let (spent, stamp) = (left.min(hold.units), hold.stamp);
            let released = spent.min(hold.units - hold.overage);
            (hold.units, hold.overage) = (hold.units - spent, hold.overage - (spent - released));
            (left, self.held) = (left - spent, self.held - spent);
            if hold.units == 0 {
                self.holds.remove(0);
            }
            if spent > released {
                out.push(Adjustment::release(limit + 1, stamp, spent - released));
            }
            if is_money && spent > 0 {
                out.push(Adjustment { limit, stamp, released, spent });
            }
        }
        if left > 0 {
            // Work that ends just after a period does belongs to it, but a socket can stay open for weeks.
            let stamp =
                Moment { unix: self.stamp.unix.max(now.unix.saturating_sub(HOUR)), ..self.stamp };
            out.push(Adjustment { limit, stamp, released: 0, spent: left });
        }
    }

    /// Lets go of what is held above `most`: the latest first, and credits before a cap.
    pub(super) fn release_above(&mut self, most: u64, out: &mut Adjustments) {
        while let Some(hold) = self.holds.last_mut().filter(|_| self.held > most) {
            let units = hold.units.min(self.held - most);
            let overage = units.min(hold.overage);
            if overage > 0 {
                out.push(Adjustment::release(self.limit + 1, hold.stamp, overage));
            }
            if units > overage {
                out.push(Adjustment::release(self.limit, hold.stamp, units - overage));
            }
            (hold.units, hold.overage) = (hold.units - units, hold.overage - overage);
            self.held -= units;
            if hold.units == 0 {
                self.holds.pop();
            }
        }
    }

    /// Lets go of what nothing is set aside or claimed for.
    pub(super) fn release_surplus(&mut self, out: &mut Adjustments) {
        self.release_above(self.unused.max(self.needed(Purpose::Reserve, 0)), out);
    }

    /// Returns how much of what is held is the balance's, and not the cap's.
    pub(super) fn held_as_overage(&self) -> u64 {
        self.holds.iter().map(|hold| hold.overage).sum()
    }

    fn reserved(&self) -> u64 {
        if self.is_estimate { 0 } else { self.unused }
    }
}
