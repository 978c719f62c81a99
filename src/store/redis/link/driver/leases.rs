//! What this instance holds of one key: concurrency slots, and units of caps and credits.
//!
//! Redis is told how many there are at least, and at most if charges are on their way. With none on its
//! way the two are the same, which puts right whatever a lost call or a restart of the server has done.
//! If the instance dies, they lapse.

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::{
    limit::{Class, MAX_USED},
    store::{
        redis::codec::Call,
        remote::{Action, Op, Target},
    },
    util::{digest::KeyDigest, time::Micros},
};

#[derive(Default)]
pub(in crate::store::redis) struct Leases {
    /// They go by the id of the state.
    all: HashMap<KeyDigest, Lease>,
    due: Vec<KeyDigest>,
}

/// The leases that one call is about, each with the most that the call can add to it.
pub(super) type Mentions = SmallVec<(KeyDigest, u64), 2>;

struct Lease {
    /// The limit is the one at this position.
    target: (Target, usize),
    /// What Redis has granted, and this instance has not let go of.
    units: u64,
    /// What it has let go of since Redis was last told.
    released: u64,
    /// The most that the calls in flight can add, and how often they mention it.
    asked: u128,
    mentions: usize,
    /// Names the period of a cap that the units are held in. A reset starts another.
    period: u64,
    /// The date of the earliest hold in that period.
    held_from: Micros,
    is_due: bool,
}

impl Leases {
    /// A call is about to ask for units, and may take them without this instance hearing of it.
    pub(super) fn expect(&mut self, op: &Op, mentions: &mut Mentions) {
        let Action::Charge(requests) = &op.action else { return };
        let (target, mut last_cost) = (&requests.target, None);
        for (limit, part) in target.parts().enumerate() {
            last_cost = if part.rule.is_overage { last_cost } else { part.cost };
            if let Some(cost) = last_cost.filter(|_| part.rule.class != Class::Rate) {
                let lease = self.all.entry(part.id()).or_insert_with(|| Lease::new(target, limit));
                let most = cost.saturating_mul(requests.len() as u64);
                (lease.asked, lease.mentions) =
                    (lease.asked + u128::from(most), lease.mentions + 1);
                mentions.push((part.id(), most));
            }
        }
    }

    /// The state with this `id` has taken `units` at `date`, in `period`.
    pub(in crate::store::redis) fn take(
        &mut self,
        id: KeyDigest,
        units: u64,
        date: Micros,
        period: u64,
    ) {
        if let Some(lease) = self.all.get_mut(&id).filter(|_| units > 0) {
            if lease.period != period {
                (lease.period, lease.units, lease.released, lease.held_from) = (period, 0, 0, date);
            }
            (lease.units, lease.held_from) = (lease.units + units, lease.held_from.min(date));
        }
    }

    /// Takes what `op` lets go of out of the leases. Doing so again changes nothing.
    pub(super) fn release(&mut self, op: &mut Op) {
        let Action::Adjust(changes) = &mut op.action else { return };
        for release in changes.releases.iter_mut().filter(|release| release.units > 0) {
            let units = std::mem::take(&mut release.units);
            // Only a cap has periods, whose end lets go of all that was held.
            let counts =
                |lease: &&mut Lease| lease.period == 0 || release.stamp.unix >= lease.held_from;
            if let Some(lease) = self.all.get_mut(&release.id).filter(counts) {
                let units = units.min(lease.units);
                (lease.units, lease.released) = (lease.units - units, lease.released + units);
                self.due.extend(lease.make_due().then_some(release.id));
            }
        }
    }

    pub(super) fn renew(&mut self) {
        self.due
            .extend(self.all.iter_mut().filter_map(|(&id, lease)| lease.make_due().then_some(id)));
    }

    pub(super) fn write(&mut self, call: &mut Call, mentions: &mut Mentions) {
        for id in self.due.drain(..) {
            let lease = self.all.get_mut(&id).expect("a lease that is due is kept");
            let ((target, limit), asked) = (&lease.target, lease.asked.min(MAX_USED.into()) as u64);
            call.step("hold").limits(target, *limit..limit + 1).number(lease.period);
            call.number(lease.released).number(lease.units).number(asked);
            (lease.is_due, lease.released, lease.mentions) = (false, 0, lease.mentions + 1);
            mentions.push((id, 0));
        }
    }

    /// A call is over. Forgets the leases that Redis knows to be empty.
    pub(super) fn on_answer(&mut self, mentions: Mentions, has_run: bool) {
        for (id, most) in mentions {
            let lease = self.all.get_mut(&id).expect("a lease in flight is kept");
            (lease.asked, lease.mentions) = (lease.asked - u128::from(most), lease.mentions - 1);
            self.due.extend((!has_run && lease.make_due()).then_some(id));
            if lease.units == 0 && lease.mentions == 0 && !lease.is_due {
                self.all.remove(&id);
            }
        }
    }

    pub(super) fn are_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }
}

impl Lease {
    fn new(target: &Target, limit: usize) -> Self {
        Self {
            target: (target.clone(), limit),
            units: 0,
            released: 0,
            asked: 0,
            mentions: 0,
            period: 0,
            held_from: Micros::MAX,
            is_due: false,
        }
    }

    /// Says whether it was not due before.
    fn make_due(&mut self) -> bool {
        !std::mem::replace(&mut self.is_due, true)
    }
}
