//! One shard's states of one kind, inline in a hash table.

use hashbrown::{HashSet, HashTable};

use super::budget::{Budget, Size};
use crate::util::{
    digest::KeyDigest,
    time::{SECOND, Tick},
};

/// Ranking a table takes a pass over it, so each pass frees this share of it.
const FREED_PER_PASS: usize = 32;

/// A state that a table can hold.
pub(super) trait Stored {
    type Id: Id;

    /// Whether it is never forgotten before it expires.
    const IS_PINNED: bool;

    fn heap_bytes(&self) -> usize {
        0
    }

    /// Whether a store with a file keeps it there.
    fn is_durable(&self) -> bool {
        false
    }
}

/// What a table knows a key under a limit by.
pub(super) trait Id: Copy + Eq + std::hash::Hash {
    fn new(key: KeyDigest, limit: KeyDigest) -> Self;

    /// The id is a keyed hash already, so this is only a part of it.
    fn hash(self) -> u64;
}

/// An id for state that no file holds: 80 bits of the key under the limit, and 16 of the limit alone.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(Rust, packed(4))]
pub(super) struct ShortId {
    pub(super) low: u64,
    pub(super) high: u32,
}

/// A time in whole seconds, rounded up so that nothing expires early. Any time after the year 2105 is
/// taken as "never".
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Expiry(u32);

pub(super) struct Entry<S: Stored> {
    pub(super) id: S::Id,
    pub(super) expiry: Expiry,
    pub(super) state: S,
}

pub(super) struct Table<S: Stored> {
    entries: HashTable<Entry<S>>,
    /// The durable entries that have changed since they were last written, if there is a file.
    pub(super) unwritten: Option<Box<Unwritten<S>>>,
}

type Unwritten<S> = HashSet<<S as Stored>::Id>;

impl Id for KeyDigest {
    #[inline]
    fn new(key: KeyDigest, limit: KeyDigest) -> Self {
        key.under(limit)
    }

    #[inline]
    fn hash(self) -> u64 {
        self.low
    }
}

impl Id for ShortId {
    #[inline]
    fn new(key: KeyDigest, limit: KeyDigest) -> Self {
        Self {
            low: key.low ^ limit.low,
            high: (key.high as u32 & 0xffff) | (limit.high as u32) << 16,
        }
    }

    #[inline]
    fn hash(self) -> u64 {
        self.low
    }
}

impl ShortId {
    /// Returns what all ids under one limit have in common, and few others do.
    pub(super) fn limit_tag(self) -> u16 {
        (self.high >> 16) as u16
    }
}

impl Expiry {
    pub(super) const NEVER: Self = Self(u32::MAX);

    #[inline]
    pub(super) fn at(time: Tick) -> Self {
        Self(u32::try_from(time.0.div_ceil(SECOND)).unwrap_or(u32::MAX))
    }

    pub(super) fn tick(self) -> Tick {
        Tick(if self == Self::NEVER { u64::MAX } else { u64::from(self.0) * SECOND })
    }

    pub(super) fn has_passed(self, now: Tick) -> bool {
        self.tick() <= now
    }
}

impl<S: Stored> Entry<S> {
    /// An entry's room in a table that is at its emptiest.
    pub(super) const BYTES: usize = (size_of::<Self>() + 1) * 5 / 2;

    fn size(&self) -> Size {
        Size::of_key(Self::BYTES + self.state.heap_bytes(), S::IS_PINNED)
    }
}

impl<S: Stored> Table<S> {
    #[inline]
    pub(super) fn get(&self, id: S::Id) -> Option<&Entry<S>> {
        self.entries.find(id.hash(), |entry| entry.id == id)
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Entry<S>> {
        self.entries.iter()
    }

    /// Changes the entry under `id`, if there is one.
    #[inline(always)]
    pub(super) fn update<T>(
        &mut self,
        id: S::Id,
        budget: &Budget,
        update: impl FnOnce(&mut Entry<S>) -> T,
    ) -> Option<T> {
        let entry = self.entries.find_mut(id.hash(), |entry| entry.id == id)?;
        let bytes = entry.state.heap_bytes();
        let outcome = update(entry);
        budget.resize(bytes, entry.state.heap_bytes());
        Some(outcome)
    }

    /// Changes the entries that are `chosen`.
    pub(super) fn update_each(
        &mut self,
        budget: &Budget,
        chosen: impl Fn(&Entry<S>) -> bool,
        update: impl Fn(&mut S),
    ) {
        for entry in self.entries.iter_mut().filter(|entry| chosen(entry)) {
            let bytes = entry.state.heap_bytes();
            update(&mut entry.state);
            budget.resize(bytes, entry.state.heap_bytes());
        }
    }

    /// Call this after changing a durable entry.
    #[inline]
    pub(super) fn note_change(&mut self, id: S::Id) {
        if let Some(unwritten) = &mut self.unwritten {
            unwritten.insert(id);
        }
    }

    pub(super) fn insert(&mut self, entry: Entry<S>, budget: &Budget) {
        budget.add(entry.size());
        if entry.state.is_durable() {
            self.note_change(entry.id);
        }
        if self.entries.len() == self.entries.capacity() {
            // Left to itself, a table that is clogged by removals would double.
            let mut rebuilt = HashTable::with_capacity(self.room());
            for entry in self.entries.drain() {
                rebuilt.insert_unique(entry.id.hash(), entry, |entry| entry.id.hash());
            }
            self.entries = rebuilt;
        }
        self.entries.insert_unique(entry.id.hash(), entry, |entry| entry.id.hash());
    }

    /// Removes up to `most` of the entries that are `doomed`, and returns how many it removed.
    pub(super) fn remove(
        &mut self,
        budget: &Budget,
        most: usize,
        mut doomed: impl FnMut(&Entry<S>) -> bool,
    ) -> usize {
        let (before, mut freed) = (self.len(), Size::default());
        for entry in self.entries.extract_if(|entry| doomed(entry)).take(most) {
            freed += entry.size();
            if let Some(unwritten) = self.unwritten.as_mut().filter(|_| entry.state.is_durable()) {
                unwritten.insert(entry.id);
            }
        }
        if self.len() < before {
            budget.remove(freed);
            let room = if self.entries.is_empty() { 0 } else { self.room() };
            self.entries.shrink_to(room, |entry| entry.id.hash());
        }
        before - self.len()
    }

    /// Returns a test for the entries with the lowest ranks, of those that have one.
    pub(super) fn lowest<R: Ord, F: Fn(&Entry<S>) -> Option<R>>(
        &self,
        rank: F,
    ) -> impl Fn(&Entry<S>) -> bool + use<S, R, F> {
        let rank = move |entry: &Entry<S>| Some((rank(entry)?, entry.id.hash()));
        let mut ranks: Vec<_> = self.iter().filter_map(&rank).collect();
        let last = (self.len() / FREED_PER_PASS).clamp(1, ranks.len().max(1)) - 1;
        let cutoff = (!ranks.is_empty()).then(|| {
            ranks.select_nth_unstable(last);
            ranks.swap_remove(last)
        });
        move |entry| rank(entry).is_some_and(|rank| Some(&rank) <= cutoff.as_ref())
    }

    fn room(&self) -> usize {
        self.len() + self.len() / 16 + 1
    }
}

impl<S: Stored> Default for Table<S> {
    fn default() -> Self {
        Self { entries: HashTable::new(), unwritten: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{limit::Opening, store::MemoryStore};

    fn entry(number: u64) -> Entry<Opening> {
        let key = KeyDigest { high: 0, low: number.wrapping_mul(0x9e37_79b9_7f4a_7c15) };
        let state = Opening { at: Tick(0), used: number };
        Entry { id: ShortId::new(key, KeyDigest { high: 0, low: 0 }), expiry: Expiry::NEVER, state }
    }

    #[test]
    fn table_stays_within_the_bytes_that_it_is_counted_as_through_any_churn() {
        for size in (100..4_000).step_by(397) {
            let (mut table, budget) =
                (Table::default(), Budget::new(MemoryStore::new(), 1, "test"));
            for number in 0..20 * size {
                table.insert(entry(number), &budget);
                if table.len() as u64 > size {
                    let doomed = table.lowest(|entry| Some(entry.state.used));
                    assert_eq!(table.remove(&budget, usize::MAX, doomed), (size as usize + 1) / 32);
                    assert!(table.entries.allocation_size() <= budget.stats().bytes, "{size}");
                }
            }
            assert!(table.iter().all(|entry| entry.state.used >= 19 * size));
        }
    }

    #[test]
    fn expiry_is_never_early() {
        for time in [0, 1, 999_999, 1_000_000, 1 << 52, u64::MAX - 1] {
            assert!(Expiry::at(Tick(time)).tick() >= Tick(time));
        }
    }
}
