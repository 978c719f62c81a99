//! The concurrency slots that this instance holds of one key.
//!
//! Redis is told how many there are, and never to free one. So saying it again does no harm, and
//! puts right whatever a lost call or a restart of the server has done.

use crate::store::{redis::codec::Call, remote::Target};
use crate::{
    limit::Class,
    store::types::{Decision, LimitPart},
    util::digest::KeyDigest,
};

#[derive(Default)]
pub(in crate::store::redis) struct Leases(Vec<Lease>);

struct Lease {
    id: KeyDigest,
    /// The limit is the one at this position.
    target: (Target, usize),
    slots: u64,
    is_due: bool,
    is_in_flight: bool,
}

impl Leases {
    /// A call is about to ask for a slot, and may take one without this instance hearing of it.
    pub(in crate::store::redis) fn expect(&mut self, target: &Target) {
        for (limit, part) in slot_limits(target) {
            if self.find(part.id()).is_none() {
                let (id, target) = (part.id(), (target.clone(), limit));
                self.0.push(Lease { id, target, slots: 0, is_due: false, is_in_flight: false });
            }
        }
    }

    /// So many requests have each had this `admission`.
    pub(in crate::store::redis) fn take(
        &mut self,
        target: &Target,
        admission: &Decision,
        count: u64,
    ) {
        self.expect(target);
        for (_, part) in slot_limits(target).filter(|&(limit, _)| admission.has_charged(limit)) {
            if let Some(lease) = self.find(part.id()) {
                lease.slots += count;
            }
        }
    }

    pub(super) fn release(&mut self, id: KeyDigest) {
        if let Some(lease) = self.find(id) {
            (lease.slots, lease.is_due) = (lease.slots.saturating_sub(1), true);
        }
    }

    pub(super) fn renew(&mut self) {
        self.0.iter_mut().for_each(|lease| lease.is_due = true);
    }

    pub(super) fn write(&mut self, call: &mut Call) {
        for lease in self.0.iter_mut().filter(|lease| lease.is_due) {
            call.step("hold").limits(&lease.target.0, Some(lease.target.1)).number(lease.slots);
            (lease.is_due, lease.is_in_flight) = (false, true);
        }
    }

    /// The call is over. Forgets the leases that Redis knows to be empty.
    pub(super) fn on_reply(&mut self, has_run: bool) {
        for lease in &mut self.0 {
            lease.is_due |= std::mem::take(&mut lease.is_in_flight) && !has_run;
        }
        self.0.retain(|lease| lease.slots > 0 || lease.is_due);
    }

    pub(super) fn are_due(&self) -> bool {
        self.0.iter().any(|lease| lease.is_due)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn find(&mut self, id: KeyDigest) -> Option<&mut Lease> {
        self.0.iter_mut().find(|lease| lease.id == id)
    }
}

fn slot_limits(target: &Target) -> impl Iterator<Item = (usize, LimitPart<'_>)> {
    let takes_slot =
        |part: &LimitPart<'_>| part.rule.class == Class::Concurrency && part.cost.is_some();
    target.parts().enumerate().filter(move |(_, part)| takes_slot(part))
}
