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

use smallvec::SmallVec;
use spin::{
    mutex::{SpinMutex, SpinMutexGuard},
    relax::Yield,
};

pub use self::budget::{MemoryStore, StoreStats};
use self::{
    budget::Budget,
    entry::{Content, Offender},
    table::Table,
};
use crate::{
    BuildError, ClientAddr, KeyDigest,
    decision::{Decision, Denial, Shortfall, Standings},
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
///
/// The lock is held for nanoseconds, so a waiter yields instead of sleeping. With no sleeper to
/// wake, unlocking is a plain store, which halves the lock's cost.
#[derive(Default)]
#[repr(align(64))]
struct Shard(SpinMutex<Table, Yield>);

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

    pub(super) fn charge(
        &self,
        key: KeyDigest,
        rules: &[Arc<Rule>],
        now: Tick,
        cost: u64,
        standings: Option<&mut Standings>,
    ) -> Decision {
        self.sweep_if_due(now);
        // Told the number of limits, the compiler unrolls the loops over them.
        match rules.len() {
            1 => self.charge_rows(key, rules, &mut [None; 1], now, cost, standings),
            2 => self.charge_rows(key, rules, &mut [None; 2], now, cost, standings),
            len => {
                let mut rows = SmallVec::<[_; 8]>::from_elem(None, len);
                self.charge_rows(key, rules, &mut rows, now, cost, standings)
            }
        }
    }

    /// `rows` is room to note where each limit's state is.
    #[inline(always)]
    fn charge_rows(
        &self,
        key: KeyDigest,
        rules: &[Arc<Rule>],
        rows: &mut [Option<usize>],
        now: Tick,
        cost: u64,
        standings: Option<&mut Standings>,
    ) -> Decision {
        let mut table = self.lock(key);

        let mut stamp = now;
        for (rule, row) in rules.iter().zip(&mut *rows) {
            *row = table.find(key.within(rule.scope));
            stamp = stamp.max(table.state(*row, rule).latest());
        }

        let mut worst = (Fit::Now, 0);
        for (limit, (rule, &row)) in rules.iter().zip(&*rows).enumerate() {
            let fit = rule.check(table.state(row, rule), stamp, cost);
            if fit > worst.0 {
                worst = (fit, limit);
            }
        }
        if worst.0 != Fit::Now {
            let wait = if let Fit::After(wait) = worst.0 { Some(wait) } else { None };
            let mut standings = Standings::new();
            table.report(rules, rows, stamp, &mut standings);
            drop(table);
            return Err(Box::new(Denial {
                shortfall: Shortfall { limit: worst.1, wait },
                standings,
            }));
        }

        let mut grew = false;
        for (rule, row) in rules.iter().zip(&mut *rows) {
            grew |= row.is_none();
            let row = *row.get_or_insert_with(|| {
                table.insert(key.within(rule.scope), Content::usage(rule), &self.budget)
            });
            grew |= table.update(row, rule, &self.budget, |state| rule.commit(state, stamp, cost));
        }
        if let Some(standings) = standings {
            table.report(rules, rows, stamp, standings);
        }
        if grew {
            table.keep_within(&self.budget, now);
        }
        Ok(stamp)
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
    fn lock(&self, key: KeyDigest) -> SpinMutexGuard<'_, Table, Yield> {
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
