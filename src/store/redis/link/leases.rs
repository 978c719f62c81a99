//! The concurrency slots that this instance holds of one key.
//!
//! Redis is told how many there are, and never to free one. So saying it again does no harm, and
//! puts right whatever a lost call or a restart of the server has done.

use std::sync::Arc;

use crate::{KeyDigest, limit::Rule, store::redis::wire::Call};

#[derive(Default)]
pub(in crate::store::redis) struct Leases(Vec<Lease>);

struct Lease {
    rule: Arc<Rule>,
    slots: u64,
    is_due: bool,
    is_in_flight: bool,
}

impl Leases {
    /// A call is about to ask for a slot, and may take one without this instance hearing of it.
    pub(in crate::store::redis) fn expect(&mut self, rule: &Arc<Rule>) {
        if self.find(rule.scope).is_none() {
            self.0.push(Lease {
                rule: Arc::clone(rule),
                slots: 0,
                is_due: false,
                is_in_flight: false,
            });
        }
    }

    pub(in crate::store::redis) fn take(&mut self, rule: &Arc<Rule>) {
        self.expect(rule);
        self.find(rule.scope).into_iter().for_each(|lease| lease.slots += 1);
    }

    pub(super) fn release(&mut self, scope: KeyDigest) {
        if let Some(lease) = self.find(scope) {
            (lease.slots, lease.is_due) = (lease.slots.saturating_sub(1), true);
        }
    }

    pub(super) fn renew(&mut self) {
        self.0.iter_mut().for_each(|lease| lease.is_due = true);
    }

    pub(super) fn write(&mut self, call: &mut Call) {
        for lease in self.0.iter_mut().filter(|lease| lease.is_due) {
            call.step("hold").limit(&lease.rule, None).number(lease.slots);
            (lease.is_due, lease.is_in_flight) = (false, true);
        }
    }

    /// The call is over. Forgets the leases that Redis knows to be empty.
    pub(super) fn land(&mut self, has_run: bool) {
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

    fn find(&mut self, scope: KeyDigest) -> Option<&mut Lease> {
        self.0.iter_mut().find(|lease| lease.rule.scope == scope)
    }
}
