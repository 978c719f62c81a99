//! What forgotten keys had used, in a fixed amount of memory.
//!
//! A forgotten key is merged into two cells, each of which keeps the most that any of its keys had
//! used. So either cell is at least as strict as the key's own state was, and a key that has no entry
//! starts from the lesser of its two.

use super::{
    budget::Budget,
    table::{Expiry, Id, ShortId},
};
use crate::util::time::Tick;

/// Limits count in different sizes, so each has cells of its own. Past this many, the rest share some.
const LIMITS_APART: usize = 7;

/// One shard's summary for one kind of limit. It takes no memory until a key is forgotten.
#[derive(Default)]
pub(super) struct Summary {
    pub(super) lanes: Vec<Lane>,
}

/// The cells of one limit, or with no tag, of all that have no lane of their own.
pub(super) struct Lane {
    pub(super) limit_tag: Option<u16>,
    pub(super) expiry: Expiry,
    pub(super) cells: Box<[Trace]>,
}

/// A bound on a key's state: at most `used` was taken, and none of it after `latest`.
#[derive(Clone, Copy, Default)]
#[repr(Rust, packed(8))]
pub(super) struct Trace {
    pub(super) used: u128,
    pub(super) latest: Tick,
    pub(super) expiry: Expiry,
}

impl Summary {
    pub(super) fn add(&mut self, id: ShortId, trace: Trace, budget: &Budget, now: Tick) {
        let lane = self.position(id).unwrap_or_else(|| {
            let limit_tag = (self.lanes.len() < LIMITS_APART).then(|| id.limit_tag());
            let cells = vec![Trace::default(); budget.summary_cells].into();
            self.lanes.push(Lane { limit_tag, expiry: Expiry::default(), cells });
            budget.resize(0, budget.summary_cells * size_of::<Trace>());
            self.lanes.len() - 1
        });
        let lane = &mut self.lanes[lane];
        lane.expiry = lane.expiry.max(trace.expiry);
        for place in lane.places(id) {
            let cell = &mut lane.cells[place];
            *cell = if cell.expiry.has_passed(now) { trace } else { cell.combine(trace, true) };
        }
    }

    /// Returns what a key without an entry may have used.
    pub(super) fn get(&self, id: ShortId, now: Tick) -> Option<Trace> {
        let lane = &self.lanes[self.position(id)?];
        let [first, second] = lane.places(id).map(|place| lane.cells[place]);
        Some(first.combine(second, false)).filter(|trace| !trace.expiry.has_passed(now))
    }

    pub(super) fn sweep(&mut self, budget: &Budget, now: Tick) {
        for lane in self.lanes.extract_if(.., |lane| lane.expiry.has_passed(now)) {
            budget.resize(size_of_val(&*lane.cells), 0);
        }
    }

    /// The shared lane is always the last, so no limit gets its own while it has keys in that one.
    fn position(&self, id: ShortId) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.limit_tag.is_none_or(|tag| tag == id.limit_tag()))
    }
}

impl Lane {
    fn places(&self, id: ShortId) -> [usize; 2] {
        let place =
            |bits: u64| (((bits & u64::from(u32::MAX)) * self.cells.len() as u64) >> 32) as usize;
        [place(id.hash()), place(id.hash() >> 32)]
    }
}

impl Trace {
    fn combine(self, other: Self, takes_greater: bool) -> Self {
        fn pick<T: Ord>(takes_greater: bool, one: T, other: T) -> T {
            if takes_greater { one.max(other) } else { one.min(other) }
        }
        Self {
            used: pick(takes_greater, self.used, other.used),
            latest: pick(takes_greater, self.latest, other.latest),
            expiry: pick(takes_greater, self.expiry, other.expiry),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::{store::MemoryStore, util::digest::KeyDigest};

    #[test]
    fn no_key_of_any_limit_is_remembered_as_having_used_less_than_it_had() {
        let budget = Budget::new(MemoryStore::new().max_bytes(256 << 10), 1, "test");
        let (mut summary, mut random) = (Summary::default(), StdRng::seed_from_u64(1));
        let mut forgotten = Vec::new();
        for second in 0..2_000 {
            let now = Tick(second * 1_000_000);
            let key = KeyDigest { high: random.random(), low: random.random() };
            let id = ShortId::new(key, KeyDigest { high: random.random_range(..20_u64), low: 0 });
            let expiry = Expiry::at(now.plus(random.random_range(1..100_000_000)));
            let trace = Trace { used: random.random_range(1..1_000), latest: now, expiry };
            summary.sweep(&budget, now);
            summary.add(id, trace, &budget, now);
            forgotten.push((id, trace));
            forgotten.retain(|(_, trace)| !trace.expiry.has_passed(now));
            for &(id, trace) in &forgotten {
                let kept = summary.get(id, now).unwrap();
                assert!({ kept.used } >= { trace.used } && kept.latest >= trace.latest);
            }
        }
        summary.sweep(&budget, Tick(u64::MAX));
        assert_eq!(budget.stats().bytes, 0);
    }
}
