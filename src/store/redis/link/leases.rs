//! What this instance holds of one key: concurrency slots, and units of caps and credits.
//!
//! Redis is told how many there are, and never to free some. So saying it again does no harm, and
//! puts right whatever a lost call or a restart of the server has done. If the instance dies, they lapse.

use crate::{
    limit::Class,
    store::{
        redis::codec::Call,
        remote::{Release, Target},
    },
    util::{digest::KeyDigest, time::Micros},
};

#[derive(Default)]
pub(in crate::store::redis) struct Leases(Vec<Lease>);

struct Lease {
    id: KeyDigest,
    /// The limit is the one at this position.
    target: (Target, usize),
    units: u64,
    /// Names the period of a cap that the units are held in. A reset starts another.
    period: u64,
    /// The date of the earliest hold in that period.
    held_from: Micros,
    is_due: bool,
    is_in_flight: bool,
}

impl Leases {
    /// A call is about to ask for units, and may take them without this instance hearing of it.
    pub(in crate::store::redis) fn expect(&mut self, target: &Target) {
        for (limit, part) in target.parts().enumerate() {
            if part.rule.class != Class::Rate && (part.cost.is_some() || part.rule.is_overage) {
                self.open(target, limit);
            }
        }
    }

    /// The limit at this position has taken `units` at `date`, in `period`.
    pub(in crate::store::redis) fn take(
        &mut self,
        (target, limit): (&Target, usize),
        units: u64,
        date: Micros,
        period: u64,
    ) {
        if units > 0 && target.rules[limit].class != Class::Rate {
            let lease = self.open(target, limit);
            if lease.period != period {
                (lease.period, lease.units, lease.held_from) = (period, 0, date);
            }
            (lease.units, lease.held_from) = (lease.units + units, lease.held_from.min(date));
        }
    }

    pub(super) fn release(&mut self, release: &mut Release) {
        let units = std::mem::take(&mut release.units);
        if let Some(lease) = self.0.iter_mut().find(|lease| lease.id == release.id)
            && release.stamp.unix >= lease.held_from
        {
            (lease.units, lease.is_due) = (lease.units.saturating_sub(units), true);
        }
    }

    pub(super) fn renew(&mut self) {
        self.0.iter_mut().for_each(|lease| lease.is_due = true);
    }

    pub(super) fn write(&mut self, call: &mut Call) {
        for lease in self.0.iter_mut().filter(|lease| lease.is_due) {
            let (target, limit) = &lease.target;
            call.step("hold").limits(target, *limit..limit + 1);
            call.number(lease.units).number(lease.period);
            (lease.is_due, lease.is_in_flight) = (false, true);
        }
    }

    /// The call is over. Forgets the leases that Redis knows to be empty.
    pub(super) fn on_reply(&mut self, has_run: bool) {
        for lease in &mut self.0 {
            lease.is_due |= std::mem::take(&mut lease.is_in_flight) && !has_run;
        }
        self.0.retain(|lease| lease.units > 0 || lease.is_due);
    }

    pub(super) fn are_due(&self) -> bool {
        self.0.iter().any(|lease| lease.is_due)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn open(&mut self, target: &Target, limit: usize) -> &mut Lease {
        let id = target.part(limit).id();
        let place = self.0.iter().position(|lease| lease.id == id).unwrap_or_else(|| {
            self.0.push(Lease {
                id,
                target: (target.clone(), limit),
                units: 0,
                period: 0,
                held_from: Micros::MAX,
                is_due: false,
                is_in_flight: false,
            });
            self.0.len() - 1
        });
        &mut self.0[place]
    }
}
