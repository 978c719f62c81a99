//! Windows and buckets as bytes, so that they outlast a clean stop.
//!
//! A shard is a run of unsigned LEB128 numbers: the date, its position and the number of shards, and then
//! items that each start with a tag. Times are ages, and expiries are times left.

use super::{
    Memory,
    budget::Budget,
    shard::Tables,
    summary::{Lane, Summary, Trace},
    table::{Entry, Expiry, ShortId, Stored, Table},
};
use crate::{
    limit::{Debt, Hits, MAX_USED, Opening},
    util::{
        digest::KeyDigest,
        time::{Micros, Now, Tick},
    },
};

const BUCKET: u64 = 0;
const WINDOW: u64 = 1;
const FIXED: u64 = 2;
/// Added to one of those, it is for a lane of that kind's summary.
const LANE: u64 = 3;

/// No window has more, and so many cannot overflow a sum.
const MAX_BATCHES: u64 = 8_000;

struct Writer {
    bytes: Vec<u8>,
    now: Tick,
}

struct Reader<'a> {
    bytes: &'a [u8],
    now: Tick,
    /// The time since the snapshot was taken.
    elapsed: Micros,
}

impl Memory {
    /// Returns each shard that has any windows or buckets. It locks one at a time.
    pub(in crate::store) fn snapshot(&self, now: Now) -> impl Iterator<Item = Vec<u8>> {
        self.shards.iter().zip(0..).filter_map(move |(shard, position)| {
            let (mut out, tables) = (Writer { bytes: Vec::new(), now: now.tick }, shard.lock());
            out.numbers([now.unix, position, self.shards.len() as u64]);
            let heading = out.bytes.len();
            out.table(BUCKET, &tables.buckets, |out, debt| out.amount(debt.latest(), debt.parts()));
            out.table(FIXED, &tables.fixed, |out, it| out.amount(it.at, it.used.into()));
            out.table(WINDOW, &tables.windows, |out, hits| {
                out.numbers([hits.batches().count() as u64]);
                hits.batches().for_each(|(at, units)| out.amount(at, units.into()));
            });
            out.summary(BUCKET, &tables.forgotten_buckets);
            out.summary(WINDOW, &tables.forgotten_windows);
            out.summary(FIXED, &tables.forgotten_fixed);
            (out.bytes.len() > heading).then_some(out.bytes)
        })
    }

    /// Takes in one shard of a snapshot, or returns `None` if it cannot have been written so.
    pub(in crate::store) fn restore_snapshot(&self, bytes: &[u8], now: Now) -> Option<()> {
        let mut input = Reader { bytes, now: now.tick, elapsed: 0 };
        input.elapsed = now.unix.saturating_sub(input.number()?);
        let (position, shards) = (input.number()? as usize, input.number()? as usize);
        while !input.bytes.is_empty() {
            let tag = input.number()?;
            if let Some(kind) = tag.checked_sub(LANE) {
                let lane = input.lane()?;
                // Its cells mean nothing in a store of another size.
                if (shards, lane.cells.len()) == (self.shards.len(), self.budget.summary_cells) {
                    self.budget.resize(0, size_of_val(&*lane.cells));
                    self.shards.get(position)?.lock().summary(kind)?.lanes.push(lane);
                }
                continue;
            }
            let id = ShortId { low: input.number()?, high: input.number()?.try_into().ok()? };
            let (expiry, budget) = (input.expiry()?, &self.budget);
            let tables = &mut *self.lock(KeyDigest { high: id.high.into(), low: id.low });
            match tag {
                BUCKET => {
                    let (at, parts) = input.amount()?;
                    tables
                        .buckets
                        .restore(Entry { id, expiry, state: Debt::new(at, parts) }, budget);
                }
                FIXED => {
                    let (at, used) = input.units()?;
                    tables.fixed.restore(Entry { id, expiry, state: Opening { at, used } }, budget);
                }
                _ => tables.windows.restore(Entry { id, expiry, state: input.hits()? }, budget),
            }
        }
        Some(())
    }
}

impl Tables {
    fn summary(&mut self, kind: u64) -> Option<&mut Summary> {
        match kind {
            BUCKET => Some(&mut self.forgotten_buckets),
            WINDOW => Some(&mut self.forgotten_windows),
            FIXED => Some(&mut self.forgotten_fixed),
            _ => None,
        }
    }
}

impl<S: Stored> Table<S> {
    fn restore(&mut self, entry: Entry<S>, budget: &Budget) {
        if entry.expiry != Expiry::default() {
            self.insert(entry, budget);
        }
    }
}

impl Writer {
    fn numbers<const N: usize>(&mut self, numbers: [u64; N]) {
        for number in numbers {
            leb128::write::unsigned(&mut self.bytes, number).expect("a Vec takes any write");
        }
    }

    fn amount(&mut self, at: Tick, amount: u128) {
        self.numbers([self.now.since(at), (amount >> 64) as u64, amount as u64]);
    }

    fn table<S: Stored<Id = ShortId>>(
        &mut self,
        tag: u64,
        table: &Table<S>,
        state: fn(&mut Self, &S),
    ) {
        for entry in table.iter() {
            if let left @ 1.. = entry.expiry.tick().since(self.now) {
                self.numbers([tag, entry.id.low, entry.id.high.into(), left]);
                state(self, &entry.state);
            }
        }
    }

    fn summary(&mut self, tag: u64, summary: &Summary) {
        for Lane { limit_tag, cells, .. } in &summary.lanes {
            self.numbers([LANE + tag, limit_tag.map_or(u64::MAX, u64::from), cells.len() as u64]);
            for &Trace { used, latest, expiry } in cells {
                self.amount(latest, used);
                self.numbers([expiry.tick().since(self.now)]);
            }
        }
    }
}

impl Reader<'_> {
    fn number(&mut self) -> Option<u64> {
        leb128::read::unsigned(&mut self.bytes).ok()
    }

    /// Returns the default for one that has passed.
    fn expiry(&mut self) -> Option<Expiry> {
        let left = self.number()?.saturating_sub(self.elapsed);
        Some(if left > 0 { Expiry::at(self.now.plus(left)) } else { Expiry::default() })
    }

    fn amount(&mut self) -> Option<(Tick, u128)> {
        let at = Tick(self.now.0.saturating_sub(self.number()?.saturating_add(self.elapsed)));
        Some((at, u128::from(self.number()?) << 64 | u128::from(self.number()?)))
    }

    fn units(&mut self) -> Option<(Tick, u64)> {
        self.amount().map(|(at, units)| (at, units.min(MAX_USED.into()) as u64))
    }

    fn hits(&mut self) -> Option<Hits> {
        let mut hits = Hits::all_at(Tick(0), 0);
        for _ in 0..self.number().filter(|&count| count <= MAX_BATCHES)? {
            let (at, units) = self.units()?;
            hits.push_saved(at, units);
        }
        Some(hits)
    }

    fn lane(&mut self) -> Option<Lane> {
        let (limit_tag, count) = (self.number()?.try_into().ok(), self.number()?);
        let trace = |_| {
            let (latest, used) = self.amount()?;
            Some(Trace { used, latest, expiry: self.expiry()? })
        };
        let cells: Box<[_]> = (0..count).map(trace).collect::<Option<_>>()?;
        Some(Lane { limit_tag, expiry: cells.iter().map(|cell| cell.expiry).max()?, cells })
    }
}
