//! Winning room back: sweeping what has expired, and evicting what is worth least.

use hashbrown::HashTable;

use super::{BYTES_PER_KEY, Table, spare_room};
use crate::{
    limit::Moment,
    store::memory::{
        budget::{Budget, Size},
        entry::{Entry, Worth},
    },
    time::SECOND,
};

/// Ranking a table takes a pass over it, so each pass frees this share of it.
const EVICTED_PER_PASS: usize = 32;

/// One call looks at this many. Each may have a log to read and to free, far away in memory.
const SWEPT_PER_CALL: usize = 1_024;

impl Table {
    /// Forgets what has expired in the next part of the table, and says whether that was the last.
    pub(in crate::store::memory) fn sweep(&mut self, budget: &Budget, now: Moment) -> bool {
        let (before, part) =
            (self.entries.len(), self.next_to_sweep..self.next_to_sweep + SWEPT_PER_CALL);
        self.forget(budget, |row, entry| {
            part.contains(&row) && entry.content.expires_at(now) <= now.tick
        });
        let is_last = part.end >= before;
        self.next_to_sweep = if is_last { 0 } else { part.end - (before - self.entries.len()) };
        is_last
    }

    /// Forgets free slots and old caps, for a store that has no room for another.
    pub(in crate::store::memory) fn unpin_expired(&mut self, budget: &Budget, now: Moment) {
        if now.tick >= self.is_packed_until {
            self.forget(budget, |_, Entry { content, .. }| {
                content.is_pinned() && content.expires_at(now) <= now.tick
            });
            self.is_packed_until = now.tick.plus(SECOND);
        }
    }

    /// Makes up for growth. Shards are alike, so each pays for its own and locks no other.
    pub(in crate::store::memory) fn keep_within(&mut self, budget: &Budget, now: Moment) {
        while budget.is_exceeded() && self.evict(budget, now) {}
    }

    /// Forgets the entries that are worth least. Returns false if there is none to forget.
    #[cold]
    fn evict(&mut self, budget: &Budget, now: Moment) -> bool {
        let len = self.entries.len();
        let newest_tenth = len.saturating_sub(self.newcomers());
        let mut victims: Vec<(Worth, usize)> = (self.entries.iter().zip(0..))
            .map(|(entry, row)| (entry.content.worth(now), row))
            .filter(|&(worth, row)| {
                worth == Worth::Expired || (row < newest_tenth && worth != Worth::Pinned)
            })
            .collect();
        let is_blocked = |worth| matches!(worth, Worth::Blocked { .. });
        if !victims.iter().all(|&(worth, _)| is_blocked(worth)) {
            victims.retain(|&(worth, _)| !is_blocked(worth));
        }

        let expired = victims.iter().filter(|&&(worth, _)| worth == Worth::Expired).count();
        let count = (len / EVICTED_PER_PASS).max(1).max(expired);
        if count < victims.len() {
            victims.select_nth_unstable(count);
            victims.truncate(count);
        }
        let mut doomed = vec![false; len];
        for &(_, row) in &victims {
            doomed[row] = true;
        }
        self.forget(budget, |row, _| doomed[row]);
        if victims.len() > expired {
            budget.report_evictions(victims.len() - expired, now.tick);
        }
        !victims.is_empty()
    }

    /// How many entries are the newest tenth, in number and in bytes. Without protection they would
    /// push each other out, and never be limited.
    fn newcomers(&self) -> usize {
        let bytes = |entry: &Entry| BYTES_PER_KEY + entry.content.heap_bytes();
        let mut room = self.entries.iter().map(bytes).sum::<usize>() / 10;
        let newest = self.entries.iter().rev().take(self.entries.len() / 10);
        let count = newest
            .map_while(|entry| room.checked_sub(bytes(entry)).map(|left| room = left))
            .count();
        count.max(1)
    }

    fn forget(&mut self, budget: &Budget, doomed: impl Fn(usize, &Entry) -> bool) {
        let before = self.entries.len();
        let (mut row, mut freed) = (0, Size::default());
        self.entries.retain(|entry| {
            row += 1;
            if !doomed(row - 1, entry) {
                return true;
            }
            freed = freed.and(&entry.content);
            if let Some(unwritten) = self.unwritten.as_mut().filter(|_| entry.content.is_durable())
            {
                unwritten.insert(entry.id);
            }
            false
        });
        let len = self.entries.len();
        if len == before {
            return;
        }
        budget.remove(freed);

        if self.entries.capacity() > len + 2 * spare_room(len) {
            self.entries.shrink_to(len + spare_room(len));
        }
        self.rows = HashTable::with_capacity(len + spare_room(len));
        (0..len).for_each(|row| self.index(row));
    }
}
