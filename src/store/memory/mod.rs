//! State in this process, in shards that each have a lock.
//!
//! A key's digest picks the shard, so one lock covers all of that key's limits.

mod budget;
mod entry;
mod table;

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

pub use self::budget::{MemoryStore, StoreStats};
use self::{
    budget::Budget,
    entry::{Content, Offender},
    table::Table,
};
use crate::{
    BuildError, ClientAddr, KeyDigest,
    decision::{Decision, Report, Shortfall, Standings},
    limit::{Access, FailureRule, Failures, Fit, Rule},
    time::{Micros, SECOND, Tick},
};

/// Growing, sweeping and evicting each go over one shard, so this bounds the slowest call.
const KEYS_PER_SHARD: usize = 8_192;
const MAX_SHARDS: usize = 16_384;

/// How long the calls to a busy store take to sweep all of it.
const SWEEP_ROUND: Micros = 60 * SECOND;

pub(super) struct Memory {
    shards: Box<[Shard]>,
    budget: Budget,
    sweep_due: AtomicU64,
    sweeps: AtomicUsize,
}

/// Aligned so that two cores in different shards never share a cache line.
#[derive(Default)]
#[repr(align(64))]
struct Shard(Mutex<Table>);

impl Memory {
    pub(super) fn new(settings: MemoryStore) -> Self {
        let budget = Budget::new(settings);
        let shards = (budget.most_keys() / KEYS_PER_SHARD).min(MAX_SHARDS).next_power_of_two();
        Self {
            shards: (0..shards).map(|_| Shard::default()).collect(),
            budget,
            sweep_due: AtomicU64::new(0),
            sweeps: AtomicUsize::new(0),
        }
    }

    pub(super) fn check_settings(&self) -> Result<(), BuildError> {
        self.budget.check_settings()
    }

    pub(super) fn stats(&self) -> StoreStats {
        self.budget.stats()
    }

    #[inline]
    pub(super) fn charge(
        &self,
        key: KeyDigest,
        rules: &[Arc<Rule>],
        now: Tick,
        cost: u64,
        report: Report<'_>,
    ) -> Decision {
        self.sweep_if_due(now);
        let mut table = self.lock(key);

        let mut rows = SmallVec::<[Option<usize>; 4]>::new();
        let mut stamp = now;
        for rule in rules {
            let row = table.find(key.within(rule.scope));
            stamp = stamp.max(table.state(row, rule).latest());
            rows.push(row);
        }

        let mut worst = (Fit::Now, 0);
        for (limit, (rule, &row)) in rules.iter().zip(&rows).enumerate() {
            let fit = rule.check(table.state(row, rule), stamp, cost);
            if fit > worst.0 {
                worst = (fit, limit);
            }
        }
        let decision = match worst {
            (Fit::Now, _) => Decision::Admitted { stamp },
            (Fit::After(wait), limit) => Decision::Refused(Shortfall { limit, wait: Some(wait) }),
            (Fit::Never, limit) => Decision::Refused(Shortfall { limit, wait: None }),
        };

        let mut grew = false;
        if let Decision::Admitted { .. } = decision {
            for (rule, row) in rules.iter().zip(&mut rows) {
                grew |= row.is_none();
                let row = *row.get_or_insert_with(|| {
                    table.insert(key.within(rule.scope), Content::usage(rule), &self.budget)
                });
                grew |=
                    table.update(row, rule, &self.budget, |state| rule.commit(state, stamp, cost));
            }
        }
        if report.on_admission || matches!(decision, Decision::Refused(_)) {
            for (rule, &row) in rules.iter().zip(&rows) {
                report.standings.push(rule.standing(table.state(row, rule), stamp));
            }
        }
        if grew {
            table.keep_within(&self.budget, now);
        }
        decision
    }

    pub(super) fn settle(
        &self,
        key: KeyDigest,
        rules: &[Arc<Rule>],
        now: Tick,
        stamp: Tick,
        delta: i64,
    ) {
        let mut table = self.lock(key);
        for rule in rules {
            if let Some(row) = table.find(key.within(rule.scope)) {
                table.update(row, rule, &self.budget, |state| {
                    rule.settle(state, now.max(state.latest()), stamp, delta);
                });
            }
        }
    }

    pub(super) fn standings(&self, key: KeyDigest, rules: &[Arc<Rule>], now: Tick) -> Standings {
        let table = self.lock(key);
        let standing = |rule: &Arc<Rule>| {
            let state = table.state(table.find(key.within(rule.scope)), rule);
            rule.standing(state, now.max(state.latest()))
        };
        rules.iter().map(standing).collect()
    }

    pub(super) fn reset(&self, key: KeyDigest, rules: &[Arc<Rule>]) {
        let mut table = self.lock(key);
        for rule in rules {
            if let Some(row) = table.find(key.within(rule.scope)) {
                table.update(row, rule, &self.budget, |state| *state = rule.new_state());
            }
        }
    }

    #[inline]
    pub(super) fn access(&self, key: KeyDigest, rule: &FailureRule, now: Tick) -> Access {
        self.sweep_if_due(now);
        let table = self.lock(key);
        let offender = table.find(key.within(rule.scope)).and_then(|row| table.offender(row));
        rule.access(offender.map_or(&Failures::NONE, |offender| &offender.record), now)
    }

    pub(super) fn update_failures<T>(
        &self,
        (key, address): (KeyDigest, ClientAddr),
        rule: &Arc<FailureRule>,
        now: Tick,
        update: impl FnOnce(&mut Failures) -> T,
    ) -> T {
        let mut table = self.lock(key);
        let id = key.within(rule.scope);
        let row = table.find(id).unwrap_or_else(|| {
            let offender = Offender { rule: Arc::clone(rule), address, record: Failures::NONE };
            table.insert(id, Content::Offender(Box::new(offender)), &self.budget)
        });
        let outcome = table.update_offender(row, &self.budget, update);
        table.keep_within(&self.budget, now);
        outcome
    }

    pub(super) fn locks(&self, rule: &FailureRule, now: Tick) -> Vec<(ClientAddr, Micros)> {
        let mut locks = Vec::new();
        for Shard(table) in &self.shards {
            let table = table.lock();
            for offender in table.offenders().filter(|offender| offender.rule.scope == rule.scope) {
                if let Access::Locked { wait } = rule.access(&offender.record, now) {
                    locks.push((offender.address, wait));
                }
            }
        }
        locks
    }

    #[inline]
    fn lock(&self, key: KeyDigest) -> MutexGuard<'_, Table> {
        // Tables index by the low word, so the two choices are independent.
        self.shards[key.high as usize & (self.shards.len() - 1)].0.lock()
    }

    /// Calls take turns to sweep a shard, so expired keys go without a background task.
    #[inline]
    fn sweep_if_due(&self, now: Tick) {
        let due = self.sweep_due.load(Relaxed);
        if now.0 >= due {
            self.sweep_next_shard(due, now);
        }
    }

    #[cold]
    fn sweep_next_shard(&self, due: u64, now: Tick) {
        let next_due = now.plus(SWEEP_ROUND / self.shards.len() as u64);
        if self.sweep_due.compare_exchange(due, next_due.0, Relaxed, Relaxed).is_ok() {
            let turn = self.sweeps.fetch_add(1, Relaxed) % self.shards.len();
            self.shards[turn].0.lock().sweep(&self.budget, now);
        }
    }
}
