//! A window's closed batches, oldest first, at about four bytes each.
//!
//! A batch is two variable-length numbers: the time since the batch before, and its units. They are
//! cut into blocks that each know the time and the running total at their start, so a question
//! costs a binary search and the reading of one block.

use std::{collections::VecDeque, io::Cursor, iter, ops::Range};

use crate::util::time::{Micros, Tick};

/// Makes a block two cache lines.
const BLOCK_BYTES: usize = 111;

#[derive(Debug)]
pub(super) struct Log {
    blocks: VecDeque<Block>,
    /// The times of the first and last batches.
    oldest: Tick,
    newest: Tick,
    /// Those of the first batch. Most questions are about it, and so need read no block.
    oldest_units: u64,
    units: u64,
    /// How much later than its hits a batch can be, because batches were merged.
    grain: Micros,
}

#[derive(Debug)]
struct Block {
    /// The time of the batch before this block's first.
    start: Tick,
    /// The units of all earlier batches, forgotten ones too. It wraps: only differences matter.
    units_before: u64,
    len: u8,
    bytes: [u8; BLOCK_BYTES],
}

#[derive(Clone, Copy)]
struct Batch {
    at: Tick,
    units: u64,
}

/// A batch, and where it stands in the log.
struct Found {
    batch: Batch,
    block: usize,
    units_before: u64,
}

impl Log {
    /// Starts a log whose first batch will be no earlier than `start`.
    pub(super) fn new(start: Tick) -> Self {
        Self {
            blocks: VecDeque::new(),
            oldest: start,
            newest: start,
            oldest_units: 0,
            units: 0,
            grain: 0,
        }
    }

    #[inline]
    pub(super) fn units(&self) -> u64 {
        self.units
    }

    #[inline]
    pub(super) fn heap_bytes(&self) -> usize {
        self.blocks.capacity() * size_of::<Block>()
    }

    pub(super) fn push(&mut self, at: Tick, units: u64) {
        if units == 0 {
            return;
        }
        if self.blocks.is_empty() {
            (self.oldest, self.oldest_units) = (at, units);
        }
        let batch = Batch { at, units };
        while !self.blocks.back_mut().is_some_and(|block| block.push(self.newest, batch)) {
            if self.blocks.len() == self.blocks.capacity() {
                // Doubling would leave a full window half empty.
                self.blocks.reserve_exact(self.blocks.len() / 8 + 1);
            }
            self.blocks.push_back(Block::new(self.newest, self.base().wrapping_add(self.units)));
        }
        self.newest = at;
        self.units += units;
    }

    #[cfg(feature = "persist")]
    pub(super) fn batches(&self) -> impl Iterator<Item = (Tick, u64)> {
        self.blocks.iter().flat_map(Block::batches).map(|(batch, _)| (batch.at, batch.units))
    }

    /// The time of the batch that holds the `nth` unit, counting from one.
    #[inline]
    pub(super) fn time_of_unit(&self, nth: u64) -> Option<Tick> {
        if nth <= self.oldest_units {
            return Some(self.oldest);
        }
        self.find(|_, total| total >= nth).map(|found| found.batch.at)
    }

    /// The units of the oldest batches, for as long as they have `expired`.
    #[inline]
    pub(super) fn units_while(&self, expired: impl Fn(Tick) -> bool) -> u64 {
        if !expired(self.oldest) {
            return 0;
        }
        self.find(|at, _| !expired(at)).map_or(self.units, |found| found.units_before)
    }

    /// Drops the oldest batches, for as long as they have `expired`.
    pub(super) fn forget(&mut self, expired: impl Fn(Tick) -> bool) {
        if !expired(self.oldest) {
            return;
        }
        let Some(kept) = self.find(|at, _| !expired(at)) else {
            self.blocks = VecDeque::new();
            (self.oldest_units, self.units) = (0, 0);
            return;
        };
        let base = self.base().wrapping_add(kept.units_before);
        self.blocks.drain(..kept.block);
        self.blocks[0].start_from(kept.batch.at, base);
        (self.oldest, self.oldest_units) = (kept.batch.at, kept.batch.units);
        self.units -= kept.units_before;
        if self.blocks.len() < self.blocks.capacity() / 2 {
            self.blocks.shrink_to_fit();
        }
    }

    /// Drops the oldest `units`, which must be fewer than it has.
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    pub(super) fn drop_oldest(&mut self, units: u64) {
        let kept = self.units - units;
        if let Some(last) = self.time_of_unit(units) {
            self.forget(|at| at < last);
            self.take(last..last.plus(1), self.units - kept);
        }
    }

    /// Takes up to `units` out of the first batch within `times`.
    pub(super) fn take(&mut self, times: Range<Tick>, units: u64) {
        let found = self.find(|at, _| at >= times.start);
        let Some(Found { batch, block, .. }) =
            found.filter(|found| found.batch.at < times.end.plus(self.grain))
        else {
            return;
        };
        let units = units.min(batch.units);
        self.blocks[block].replace(Batch { at: batch.at, units: batch.units - units });
        for later in self.blocks.range_mut(block + 1..) {
            later.units_before = later.units_before.wrapping_sub(units);
        }
        self.units -= units;
        if batch.at == self.oldest {
            self.oldest_units -= units;
        }
    }

    /// Merges batches until they fill half as many blocks. Returns false if there is only one.
    ///
    /// Batches are merged within the steps of a fixed grid, and each grid's steps are twice as long as
    /// the last's. So however often a hit is moved, it stays within one step of where it was.
    pub(super) fn coarsen(&mut self) -> bool {
        let mut batches: Vec<_> =
            self.blocks.iter().flat_map(Block::batches).map(|it| it.0).collect();
        let most_blocks = self.blocks.len() / 2;
        let mut grain =
            (self.newest.since(self.oldest) / batches.len().max(1) as u64).next_power_of_two();
        while self.blocks.len() > most_blocks.max(1) {
            batches.dedup_by(|later, kept| {
                let is_merged = later.at.0 / grain == kept.at.0 / grain;
                if is_merged {
                    *kept = Batch { at: later.at, units: kept.units + later.units };
                }
                is_merged
            });
            *self = Self { grain: grain.max(self.grain), ..Self::new(self.oldest) };
            batches.iter().for_each(|batch| self.push(batch.at, batch.units));
            grain = grain.saturating_mul(2);
        }
        self.blocks.shrink_to_fit();
        most_blocks > 0
    }

    /// The first batch whose time and running total have `reached` some point.
    fn find(&self, reached: impl Fn(Tick, u64) -> bool) -> Option<Found> {
        let base = self.base();
        let starts_short =
            |block: &Block| !reached(block.start, block.units_before.wrapping_sub(base));
        // Nearly every question is about the oldest batches, and needs no search.
        let index = match self.blocks.get(1) {
            Some(second) if starts_short(second) => self.blocks.partition_point(starts_short) - 1,
            _ => 0,
        };
        let block = self.blocks.get(index)?;
        let mut units_before = block.units_before.wrapping_sub(base);
        for (batch, _) in block.batches() {
            if reached(batch.at, units_before + batch.units) {
                return Some(Found { batch, block: index, units_before });
            }
            units_before += batch.units;
        }
        None
    }

    fn base(&self) -> u64 {
        self.blocks.front().map_or(0, |block| block.units_before)
    }
}

impl Block {
    fn new(start: Tick, units_before: u64) -> Self {
        Self { start, units_before, len: 0, bytes: [0; BLOCK_BYTES] }
    }

    /// Each batch, with the offset at which it ends.
    fn batches(&self) -> impl Iterator<Item = (Batch, usize)> {
        let len = usize::from(self.len);
        let mut unread = &self.bytes[..len];
        let mut at = self.start;
        iter::from_fn(move || {
            at = at.plus(leb128::read::unsigned(&mut unread).ok()?);
            let units = leb128::read::unsigned(&mut unread).ok()?;
            Some((Batch { at, units }, len - unread.len()))
        })
    }

    /// Appends `batch` after the one at `previous`, if there is room.
    fn push(&mut self, previous: Tick, batch: Batch) -> bool {
        let mut free = Cursor::new(&mut self.bytes[self.len.into()..]);
        let numbers = [batch.at.since(previous), batch.units];
        let fits =
            numbers.into_iter().all(|number| leb128::write::unsigned(&mut free, number).is_ok());
        if fits {
            self.len += free.position() as u8;
        }
        fits
    }

    /// Drops the batches before the one at `first`.
    fn start_from(&mut self, first: Tick, units_before: u64) {
        if let Some((last, end)) = self.batches().take_while(|(batch, _)| batch.at < first).last() {
            self.bytes.copy_within(end.., 0);
            self.len -= end as u8;
            self.start = last.at;
        }
        self.units_before = units_before;
    }

    /// Puts `smaller` in place of the batch with the same time. A smaller number always fits.
    fn replace(&mut self, smaller: Batch) {
        let mut rewritten = Self::new(self.start, self.units_before);
        let mut previous = self.start;
        for (batch, _) in self.batches() {
            rewritten.push(previous, if batch.at == smaller.at { smaller } else { batch });
            previous = batch.at;
        }
        *self = rewritten;
    }
}
