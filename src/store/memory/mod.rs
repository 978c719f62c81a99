//! State in this process, in shards that each have a lock.
//!
//! A key's digest picks its [`shard`], which has a [`table`] for each kind of state. A [`charge`]
//! locks the shards of all of its limits. When the [`budget`] is spent, a shard must [`reclaim`] room,
//! and what it forgets goes into a [`summary`].

mod adjust;
mod budget;
mod charge;
#[cfg(feature = "persist")]
mod journal;
mod reclaim;
mod shard;
#[cfg(feature = "persist")]
mod snapshot;
mod summary;
mod table;

use std::{
    fmt,
    sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

pub use self::budget::{MemoryStore, StoreStats};
#[cfg(feature = "persist")]
pub(super) use self::journal::Record;
use self::{
    budget::Budget,
    shard::{Locked, Offender, Shard},
    table::{Entry, Expiry, Stored},
};
use super::names::Names;
use crate::{
    error::BuildError,
    key::ClientAddr,
    limit::{Access, Change, FailureRule, Failures, Moment},
    store::types::Address,
    util::{
        digest::KeyDigest,
        time::{Micros, Now, SECOND, Tick},
    },
};

/// Growing, sweeping and evicting each go over one shard, so this bounds the slowest call.
const KEYS_PER_SHARD: usize = 8_192;
const MAX_SHARDS: usize = 4_096;

/// How long the calls to a busy store take to sweep all of it.
const SWEEP_ROUND: Micros = 60 * SECOND;

/// The state behind a memory store or a file store, and behind a remote one in an outage.
pub(super) struct Memory {
    shards: Box<[Shard]>,
    budget: Budget,
    pub(super) names: Names,
    /// It is false if caps and credits charged here would not be kept.
    can_persist: AtomicBool,
    sweep_due: AtomicU64,
    sweeps: AtomicUsize,
}

impl Memory {
    /// `kind` is that of the store which it is in, for metrics.
    pub(super) fn new(settings: MemoryStore, kind: &str) -> Self {
        let shards = (settings.most_keys() / KEYS_PER_SHARD).clamp(1, MAX_SHARDS);
        Self {
            shards: (0..shards).map(|_| Shard::default()).collect(),
            budget: Budget::new(settings, shards, kind),
            names: Names::default(),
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

    #[inline]
    pub(super) fn access(&self, key: KeyDigest, rule: &FailureRule, now: Now) -> Access {
        self.sweep_if_due(&Moment::new(now, None));
        let access = self.lock(key).offenders.update(key.under(rule.id), &self.budget, |entry| {
            rule.follow_clock(&mut entry.state.record, now.tick);
            rule.access(&entry.state.record, now.tick)
        });
        access.unwrap_or(rule.clean())
    }

    /// Returns the cooldown if the change is a failure that locks the address.
    pub(super) fn change_record(
        &self,
        (key, address): Address,
        rule: &FailureRule,
        now: Now,
        change: Change,
    ) -> Option<Micros> {
        let (mut tables, id) = (self.lock(key), key.under(rule.id));
        let offenders = &mut tables.offenders;
        if offenders.get(id).is_none() {
            let state =
                Box::new(Offender { lockout: rule.id, address, record: Failures::NONE, weight: 0 });
            offenders.insert(Entry { id, expiry: Expiry::default(), state }, &self.budget);
        }
        let (cooldown, is_durable) =
            offenders.update(id, &self.budget, |Entry { expiry, state, .. }| {
                let was_durable = state.is_durable();
                let cooldown = rule.apply(&mut state.record, now.tick, change);
                *expiry = Expiry::at(rule.expires_at(&state.record));
                state.weight = rule.used(&state.record, now.tick);
                (cooldown, was_durable || state.is_durable())
            })?;
        if is_durable {
            offenders.note_change(id);
        }
        tables.keep_within(&self.budget, Moment::new(now, None), Some(id));
        cooldown
    }

    pub(super) fn report_room(&self, now: Tick) {
        self.budget.report(now);
    }

    pub(super) fn locks(&self, rule: &FailureRule, now: Tick) -> Vec<(ClientAddr, Micros)> {
        let mut locks = Vec::new();
        for shard in &self.shards {
            for Entry { state, .. } in shard.lock().offenders.iter() {
                if state.lockout == rule.id
                    && let Access::Locked { wait } = rule.access(&state.record, now)
                {
                    locks.push((state.address, wait));
                }
            }
        }
        locks
    }

    /// Makes room in shards that may have grown, and logs only once all of them are unlocked.
    #[inline(always)]
    fn keep_within_bounds<'a>(&self, shards: impl IntoIterator<Item = Locked<'a>>, now: Moment) {
        if self.budget.needs_attention() {
            for mut tables in shards {
                tables.keep_within(&self.budget, now, None);
            }
            self.budget.report(now.tick);
        }
    }

    #[inline]
    fn lock(&self, key: KeyDigest) -> Locked<'_> {
        self.shards[self.index_of(key)].lock()
    }

    /// The last shard gets twice as many keys as the first. Hash tables grow by doubling, so even
    /// shards would all be half empty at the same time, and would all stall to grow at once.
    #[inline]
    fn index_of(&self, key: KeyDigest) -> usize {
        let even = key.high & KeyDigest::SHARD_BITS;
        let skewed = even * (4 * (KeyDigest::SHARD_BITS + 1) - even) / 3;
        ((skewed * self.shards.len() as u64) >> 32) as usize
    }

    /// Calls take turns to sweep a shard, so expired keys go without a background task.
    #[inline]
    fn sweep_if_due(&self, now: &Moment) {
        let due = self.sweep_due.load(Relaxed);
        if now.tick.0 >= due {
            self.sweep_next_shard(due, *now);
        }
    }

    #[cold]
    fn sweep_next_shard(&self, due: u64, now: Moment) {
        let next_due = now.tick.plus(SWEEP_ROUND / self.shards.len() as u64);
        if self.sweep_due.compare_exchange(due, next_due.0, Relaxed, Relaxed).is_ok() {
            let turn = self.sweeps.load(Relaxed) % self.shards.len();
            if self.shards[turn].lock().sweep(&self.budget, now) {
                self.sweeps.fetch_add(1, Relaxed);
            } else {
                self.sweep_due.store(due, Relaxed);
            }
        }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.stats().fmt(f)
    }
}
