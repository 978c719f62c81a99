//! Winning room back: sweeping what has expired, and forgetting what is worth least.

use std::cmp::Reverse;

use super::{
    budget::Budget,
    shard::{Offender, Tables},
    summary::{Summary, Trace},
    table::{Entry, Expiry, ShortId, Stored, Table},
};
use crate::{
    limit::{Hits, Moment},
    util::{
        digest::KeyDigest,
        time::{SECOND, Tick},
    },
};

/// One call forgets at most this many. Each may have a log to free, far away in memory.
const SWEPT_PER_CALL: usize = 1_024;

/// How long ago a cap's period ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Age {
    /// The next has ended too.
    Unreadable,
    /// Its total can still be read, so it goes only if a caller would otherwise get a 503.
    Ended,
}

impl Tables {
    /// Forgets some of what has expired, and says whether that was all of it.
    pub(super) fn sweep(&mut self, budget: &Budget, now: Moment) -> bool {
        fn expired<S: Stored>(now: Moment) -> impl Fn(&Entry<S>) -> bool {
            move |entry| entry.expiry.has_passed(now.tick)
        }
        let mut left = SWEPT_PER_CALL;
        left -= self.buckets.remove(budget, left, expired(now));
        left -= self.windows.remove(budget, left, expired(now));
        left -= self.fixed.remove(budget, left, expired(now));
        left -= self.offenders.remove(budget, left, expired(now));
        left -= self.resets.remove(budget, left, expired(now));
        left -= self.slots.remove(budget, left, expired(now));
        left -= self.balances.remove(budget, left, expired(now));
        // A cap goes by the date, which may have been changed since its entry was.
        left -= self.caps.remove(budget, left, |cap| cap.state.forgotten_at() <= now.unix);
        self.may_have_old_caps = [true; 2];
        for summary in
            [&mut self.forgotten_buckets, &mut self.forgotten_windows, &mut self.forgotten_fixed]
        {
            summary.sweep(budget, now.tick);
        }
        left > 0
    }

    /// Sweeps, unless that can find nothing new. Says whether it did.
    fn sweep_for_room(&mut self, budget: &Budget, now: Moment) -> bool {
        let is_due = now.tick >= self.swept_until || self.swept_until > now.tick.plus(SECOND);
        if is_due && self.sweep(budget, now) {
            self.swept_until = Expiry::at(now.tick.plus(1)).tick();
        }
        is_due
    }

    /// Says whether there is room for another cap, balance or slot.
    pub(super) fn make_room_to_pin(&mut self, budget: &Budget, now: Moment) -> bool {
        if !budget.can_pin() && std::mem::take(&mut self.has_free_slots) {
            self.slots.remove(budget, usize::MAX, |slots| slots.state == 0);
        }
        if !budget.can_pin() {
            self.sweep_for_room(budget, now);
        }
        while !budget.can_pin()
            && (self.forget_caps(Age::Unreadable, budget, now)
                || self.forget_caps(Age::Ended, budget, now))
        {}
        budget.can_pin()
    }

    /// Makes up for growth. Shards are alike, so each pays for its own and locks no other.
    pub(super) fn keep_within(&mut self, budget: &Budget, now: Moment, spared: Option<KeyDigest>) {
        while budget.is_exceeded() {
            let has_tried = self.sweep_for_room(budget, now)
                || !budget.has_too_many_keys() && self.coarsen_windows(budget)
                || self.forget_caps(Age::Unreadable, budget, now)
                || self.evict(budget, now, spared);
            if !has_tried {
                break;
            }
        }
    }

    /// Forgets the oldest caps of this `age`, and says whether there were any.
    fn forget_caps(&mut self, age: Age, budget: &Budget, now: Moment) -> bool {
        if !self.may_have_old_caps[age as usize] {
            return false;
        }
        let is_doomed = self.caps.lowest(|Entry { state, .. }| {
            Some(if age == Age::Ended { state.end() } else { state.readable_until() })
                .filter(|&date| date <= now.unix)
        });
        let lost_until = &mut self.totals_lost_until;
        let forgotten = self.caps.remove(budget, usize::MAX, |cap| {
            is_doomed(cap) && {
                *lost_until = cap.state.readable_until().max(*lost_until);
                true
            }
        });
        if age == Age::Ended {
            budget.note_evictions(forgotten);
        }
        self.may_have_old_caps[age as usize] = forgotten > 0;
        forgotten > 0
    }

    /// Shortens the longest logs, and says whether there were any. Of logs as long, the least used
    /// lose least by it.
    fn coarsen_windows(&mut self, budget: &Budget) -> bool {
        let chosen = self.windows.lowest(|Entry { state: hits, .. }| {
            hits.can_coarsen().then(|| (Reverse(hits.heap_bytes()), hits.units()))
        });
        let has_any = self.windows.iter().any(&chosen);
        if has_any {
            self.windows.update_each(budget, chosen, Hits::coarsen);
            budget.note_coarsening();
        }
        has_any
    }

    /// Forgets the least used entries of the largest table, and says whether there were any.
    ///
    /// `spared` is an address that has just failed. Only such a one can push out a lock.
    fn evict(&mut self, budget: &Budget, now: Moment, spared: Option<KeyDigest>) -> bool {
        let unlocked = self.offenders.len().saturating_sub(self.locks_seen);
        let sizes = [self.buckets.len(), self.windows.len(), self.fixed.len()];
        let largest = sizes.into_iter().max().unwrap_or(0);
        let mut evicted = 0;
        if largest <= unlocked {
            evicted = self.evict_offenders(budget, now.tick, spared, largest == 0);
        }
        if evicted == 0 {
            let now = now.tick;
            evicted = match sizes.map(|size| size == largest) {
                [true, ..] => self.buckets.evict(
                    &mut self.forgotten_buckets,
                    &self.resets,
                    budget,
                    now,
                    |it| (it.parts(), it.latest()),
                ),
                [_, true, _] => self.windows.evict(
                    &mut self.forgotten_windows,
                    &self.resets,
                    budget,
                    now,
                    |it| (it.units().into(), it.latest()),
                ),
                _ => self.fixed.evict(&mut self.forgotten_fixed, &self.resets, budget, now, |it| {
                    (it.used.into(), it.at)
                }),
            };
        }
        if evicted == 0 {
            let oldest = self.resets.lowest(|reset| Some(reset.state));
            evicted = self.resets.remove(budget, usize::MAX, oldest);
        }
        budget.note_evictions(evicted);
        evicted > 0
    }

    fn evict_offenders(
        &mut self,
        budget: &Budget,
        now: Tick,
        spared: Option<KeyDigest>,
        is_last_resort: bool,
    ) -> usize {
        let lock_end = |it: &Offender| Some(it.record.locks.locked_until).filter(|&end| end > now);
        self.locks_seen = self.offenders.iter().filter_map(|entry| lock_end(&entry.state)).count();
        // Failures must have a tenth of the room, or nobody new could ever be locked.
        let are_locks_crowding = self.locks_seen * 10 >= (self.offenders.len().max(1) - 1) * 9;
        let takes_locks =
            is_last_resort && spared.is_some() && are_locks_crowding && self.locks_seen > 0;
        let doomed = self.offenders.lowest(|entry| match lock_end(&entry.state) {
            _ if Some(entry.id) == spared => None,
            Some(end) => takes_locks.then_some((false, end.0)),
            None => Some((true, entry.state.weight)),
        });
        self.offenders.remove(budget, usize::MAX, doomed)
    }
}

impl<S: Stored<Id = ShortId>> Table<S> {
    /// Moves the least used entries into `summary`. `used` says what a state has taken, and when last.
    ///
    /// A key that has been reset stays, since the summary cannot forget what it had used before.
    fn evict(
        &mut self,
        summary: &mut Summary,
        resets: &Table<Tick>,
        budget: &Budget,
        now: Tick,
        used: impl Fn(&S) -> (u128, Tick),
    ) -> usize {
        let is_doomed =
            self.lowest(|entry| resets.get(entry.id).is_none().then(|| used(&entry.state).0));
        self.remove(budget, usize::MAX, |entry| {
            let is_doomed = is_doomed(entry);
            if let (true, (used @ 1.., latest)) = (is_doomed, used(&entry.state)) {
                summary.add(entry.id, Trace { used, latest, expiry: entry.expiry }, budget, now);
            }
            is_doomed
        })
    }
}
