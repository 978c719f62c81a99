//! One shard's entries: a list in order of arrival, and a hash table of positions in it.
//!
//! A hash table is up to half empty, so it holds four-byte positions and not the entries. The list
//! also tells the newest keys from the rest at no cost.

mod reclaim;

use std::sync::Arc;

use hashbrown::{HashSet, HashTable};

use super::{
    budget::{Budget, Size},
    entry::{Content, Entry, Offender},
};
use crate::{
    KeyDigest,
    decision::Standings,
    limit::{Moment, Rule, State},
    time::Tick,
};

/// An entry, with its share of the list's spare room and of the hash table at its emptiest.
pub(super) const BYTES_PER_KEY: usize = size_of::<Entry>() * 5 / 4 + 12;

/// Sets the note of a reset beside the state that was reset.
const RESET_SCOPE: KeyDigest = KeyDigest { high: u64::MAX, low: u64::MAX };

/// In this order, so that what every request reads is in the lock's cache line.
#[derive(Default)]
#[repr(C)]
pub(super) struct Table {
    entries: Vec<Entry>,
    rows: HashTable<u32>,
    /// The durable entries that have changed since they were last written, if there is a file.
    pub(super) unwritten: Option<HashSet<KeyDigest>>,
    /// Where the sweep that is under way goes on.
    next_to_sweep: usize,
    /// Until then, or until a slot is freed, there is known to be no room to win back.
    pub(super) is_packed_until: Tick,
}

impl Table {
    #[inline(always)]
    pub(super) fn find(&self, id: KeyDigest) -> Option<usize> {
        let row = self.rows.find(id.low, |&row| self.entries[row as usize].id == id)?;
        Some(*row as usize)
    }

    #[inline(always)]
    pub(super) fn content(&self, row: usize) -> &Content {
        &self.entries[row].content
    }

    #[inline(always)]
    pub(super) fn state(&self, row: Option<usize>) -> Option<&State> {
        match self.content(row?) {
            Content::Usage { state, .. } => Some(state),
            _ => None,
        }
    }

    /// Reads the state in `row`, or with no row, that of a key which has used nothing.
    #[inline(always)]
    pub(super) fn read<T>(
        &self,
        row: Option<usize>,
        rule: &Rule,
        read: impl FnOnce(&State) -> T,
    ) -> T {
        let unused;
        read(match self.state(row) {
            Some(state) => state,
            None => {
                unused = rule.new_state();
                &unused
            }
        })
    }

    /// Adds to `standings` that of each rule, whose state is in the matching row.
    #[inline]
    pub(super) fn report(
        &self,
        rules: &[Arc<Rule>],
        rows: &[Option<usize>],
        now: Moment,
        standings: &mut Standings,
    ) {
        for (rule, &row) in rules.iter().zip(rows) {
            standings.push(self.read(row, rule, |state| rule.standing(state, now)));
        }
    }

    #[inline]
    pub(super) fn offender(&self, row: usize) -> Option<&Offender> {
        match self.content(row) {
            Content::Offender(offender) => Some(offender),
            _ => None,
        }
    }

    pub(super) fn offenders(&self) -> impl Iterator<Item = &Offender> {
        (0..self.entries.len()).filter_map(|row| self.offender(row))
    }

    /// Adds an entry and moves no other. Call [`keep_within`](Self::keep_within) before unlocking.
    pub(super) fn insert(&mut self, id: KeyDigest, content: Content, budget: &Budget) -> usize {
        budget.add(Size::default().and(&content));
        if content.is_durable() {
            self.note_change(id);
        }
        let row = self.entries.len();
        if row == self.entries.capacity() {
            self.entries.reserve_exact(spare_room(row));
        }
        self.entries.push(Entry { id, content });
        self.index(row);
        row
    }

    /// Changes the state in `row`, and says whether it grew.
    #[inline(always)]
    pub(super) fn update(
        &mut self,
        row: usize,
        applied: &Arc<Rule>,
        budget: &Budget,
        update: impl FnOnce(&mut State),
    ) -> bool {
        if applied.class.is_durable() {
            self.note_change(self.entries[row].id);
        }
        let Content::Usage { rule, state } = &mut self.entries[row].content else {
            unreachable!("a limit's scope is not a lockout's");
        };
        if !Arc::ptr_eq(rule, applied) {
            *rule = Arc::clone(applied);
        }
        let before = state.heap_bytes();
        update(state);
        budget.resize(before, state.heap_bytes())
    }

    pub(super) fn update_offender<T>(
        &mut self,
        row: usize,
        budget: &Budget,
        update: impl FnOnce(&mut Offender) -> T,
    ) -> T {
        let Content::Offender(offender) = &mut self.entries[row].content else {
            unreachable!("a lockout's scope is not a limit's");
        };
        let (bytes, locks) = (offender.record.heap_bytes(), offender.record.locks);
        let outcome = update(offender);
        budget.resize(bytes, offender.record.heap_bytes());
        if offender.record.locks != locks {
            self.note_change(self.entries[row].id);
        }
        outcome
    }

    /// Notes that the rate limit at `id` has been reset, and had usage that would last until `until`.
    pub(super) fn note_reset(&mut self, id: KeyDigest, now: Tick, until: Tick, budget: &Budget) {
        let id = id.within(RESET_SCOPE);
        let row = self.find(id).unwrap_or_else(|| {
            self.insert(id, Content::Reset { at: now, expires_at: until }, budget)
        });
        if let Content::Reset { at, expires_at } = &mut self.entries[row].content {
            (*at, *expires_at) = (now, until.max(*expires_at));
        }
    }

    pub(super) fn was_reset_after(&self, id: KeyDigest, stamp: Tick) -> bool {
        let reset = self.find(id.within(RESET_SCOPE)).map(|row| self.content(row));
        matches!(reset, Some(&Content::Reset { at, .. }) if at > stamp)
    }

    fn note_change(&mut self, id: KeyDigest) {
        if let Some(unwritten) = &mut self.unwritten {
            unwritten.insert(id);
        }
    }

    #[inline]
    fn index(&mut self, row: usize) {
        let hash = |&row: &u32| self.entries[row as usize].id.low;
        let row = row as u32;
        self.rows.insert_unique(hash(&row), row, hash);
    }
}

fn spare_room(len: usize) -> usize {
    len / 8 + 1
}
