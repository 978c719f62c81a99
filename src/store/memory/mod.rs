//! State in this process, in shards that each have a lock.
//!
//! A key's digest picks the shard, so one lock covers all of that key's limits.

mod budget;
mod charge;
mod entry;
#[cfg(feature = "persist")]
mod journal;
mod table;

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use spin::{
    mutex::{SpinMutex, SpinMutexGuard},
    relax::Yield,
};

pub use self::budget::{MemoryStore, StoreStats};
pub(crate) use self::charge::Charge;
#[cfg(feature = "persist")]
pub(super) use self::journal::Record;
use self::{
    budget::Budget,
    entry::{Content, Offender},
    table::Table,
};
use crate::{
    BuildError, ClientAddr, KeyDigest, StoreError, TopUp, TopUpError,
    decision::{Correction, Standings},
    digest::Mark,
    limit::{Access, Balance, Change, Class, FailureRule, Failures, Moment, Rule, State},
    time::{Micros, Now, SECOND, Tick},
};

/// Growing, sweeping and evicting each go over one shard, so this bounds the slowest call.
const KEYS_PER_SHARD: usize = 8_192;
const MAX_SHARDS: usize = KeyDigest::HOME as usize + 1;

/// How long the calls to a busy store take to sweep all of it.
const SWEEP_ROUND: Micros = 60 * SECOND;

pub(super) struct Memory {
    shards: Box<[Shard]>,
    budget: Budget,
    /// False if caps and credits charged here would not be kept.
    can_persist: AtomicBool,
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
    /// `kind` is that of the store which it is in, for metrics.
    pub(super) fn new(settings: MemoryStore, kind: &str) -> Self {
        let budget = Budget::new(settings, kind);
        let shards = (budget.most_keys() / KEYS_PER_SHARD).min(MAX_SHARDS).next_power_of_two();
        Self {
            shards: (0..shards).map(|_| Shard::default()).collect(),
            budget,
            can_persist: AtomicBool::new(true),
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

    #[cfg(any(feature = "persist", feature = "redis"))]
    pub(super) fn set_can_persist(&self, can_persist: bool) {
        self.can_persist.store(can_persist, Relaxed);
    }

    /// A settlement is never refused: the work has been done, and there must be a record of it.
    pub(super) fn settle(&self, key: KeyDigest, now: Moment, corrections: &[Correction<'_>]) {
        let mut table = self.lock(key);
        let mut grew = false;
        for &Correction { rule, stamp, delta } in corrections {
            let id = key.within(rule.scope);
            if rule.class == Class::Concurrency {
                table.is_packed_until = Tick(0);
            }
            if delta.is_negative() && table.was_reset_after(id, stamp.tick) {
                continue;
            }
            let row = table.find(id).unwrap_or_else(|| {
                grew = true;
                table.insert(id, Content::usage(rule), &self.budget)
            });
            grew |= table.update(row, rule, &self.budget, |state| {
                rule.settle(state, rule.present(state, now), stamp, delta);
            });
        }
        if grew {
            table.keep_within(&self.budget, now);
        }
    }

    pub(super) fn standings(&self, key: KeyDigest, rules: &[Arc<Rule>], now: Moment) -> Standings {
        let table = self.lock(key);
        let standing = |rule: &Arc<Rule>| {
            let row = table.find(key.within(rule.scope));
            table.read(row, rule, |state| rule.standing(state, rule.present(state, now)))
        };
        rules.iter().map(standing).collect()
    }

    pub(super) fn reset(&self, key: KeyDigest, rules: &[Arc<Rule>], now: Moment) {
        let mut table = self.lock(key);
        for rule in rules {
            let id = key.within(rule.scope);
            let Some(row) = table.find(id) else {
                continue;
            };
            if rule.class == Class::Rate {
                let until = table.content(row).expires_at(now);
                table.note_reset(id, now.tick, until, &self.budget);
            }
            table.update(row, rule, &self.budget, |state| state.reset(now));
        }
        table.keep_within(&self.budget, now);
    }

    /// `receipt` is the scope of the top-up's id.
    pub(super) fn top_up(
        &self,
        key: KeyDigest,
        rule: &Arc<Rule>,
        receipt: KeyDigest,
        amount: u64,
        now: Moment,
    ) -> Result<TopUp, TopUpError> {
        let mut table = self.lock(key);
        let (id, receipt) = (key.within(rule.scope), key.within(receipt.marked(Mark::TopUp)));
        let row = table.find(id);
        let balance = match table.state(row) {
            Some(&State::Credits(balance)) => balance,
            _ => Balance::NONE,
        };
        if table.find(receipt).is_some() {
            return Ok(TopUp { is_new: false, balance: balance.net() });
        }
        let balance = balance.topped_up(amount).ok_or(TopUpError::TooLarge)?;
        if !self.budget.can_pin() {
            return Err(
                StoreError("the store is full; raise `max_keys` or `max_bytes`".into()).into()
            );
        }
        let row = row.unwrap_or_else(|| table.insert(id, Content::usage(rule), &self.budget));
        table.update(row, rule, &self.budget, |state| *state = State::Credits(balance));
        table.insert(receipt, Content::TopUp, &self.budget);
        table.keep_within(&self.budget, now);
        Ok(TopUp { is_new: true, balance: balance.net() })
    }

    #[inline(always)]
    pub(super) fn access(&self, key: KeyDigest, rule: &FailureRule, now: Now) -> Access {
        self.sweep_if_due(Moment::new(now, None));
        let table = self.lock(key);
        let offender = table.find(key.within(rule.scope)).and_then(|row| table.offender(row));
        offender.map_or(rule.clean(), |offender| rule.access(&offender.record, now.tick))
    }

    /// Returns the cooldown if the change is a failure that locks the address.
    pub(super) fn change_record(
        &self,
        (key, address): (KeyDigest, ClientAddr),
        rule: &FailureRule,
        now: Now,
        change: Change,
    ) -> Option<Micros> {
        let mut table = self.lock(key);
        let id = key.within(rule.scope);
        let row = table.find(id).unwrap_or_else(|| {
            let record = Failures::NONE;
            let offender =
                Offender { scope: rule.scope, address, record, expires_at: now.tick, weight: 0 };
            table.insert(id, Content::Offender(Box::new(offender)), &self.budget)
        });
        let outcome = table.update_offender(row, &self.budget, |offender| {
            let outcome = rule.apply(&mut offender.record, now.tick, change);
            offender.expires_at = rule.expires_at(&offender.record);
            offender.weight = rule.used(&offender.record, now.tick);
            outcome
        });
        table.keep_within(&self.budget, Moment::new(now, None));
        outcome
    }

    pub(super) fn locks(&self, rule: &FailureRule, now: Tick) -> Vec<(ClientAddr, Micros)> {
        let mut locks = Vec::new();
        for Shard(table) in &self.shards {
            let table = table.lock();
            for offender in table.offenders().filter(|offender| offender.scope == rule.scope) {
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

    /// Calls take turns to sweep a part of a shard, so expired keys go without a background task.
    #[inline]
    fn sweep_if_due(&self, now: Moment) {
        let due = self.sweep_due.load(Relaxed);
        if now.tick.0 >= due {
            self.sweep_next_shard(due, now);
        }
    }

    #[cold]
    fn sweep_next_shard(&self, due: u64, now: Moment) {
        let next_due = now.tick.plus(SWEEP_ROUND / self.shards.len() as u64);
        if self.sweep_due.compare_exchange(due, next_due.0, Relaxed, Relaxed).is_ok() {
            let turn = self.sweeps.load(Relaxed) % self.shards.len();
            if self.shards[turn].0.lock().sweep(&self.budget, now) {
                self.sweeps.fetch_add(1, Relaxed);
            } else {
                self.sweep_due.store(due, Relaxed);
            }
        }
    }
}
