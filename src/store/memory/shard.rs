//! The tables that share one lock, and which kind of limit keeps its state in which.

use parking_lot::{Mutex, MutexGuard};

use super::{
    budget::Budget,
    summary::{Summary, Trace},
    table::{Entry, Expiry, Id, ShortId, Stored, Table},
};
use crate::{
    key::ClientAddr,
    limit::{
        Arithmetic, Balance, Bucket, Cap, Debt, Failures, Fixed, Hits, LockHistory, Moment,
        Opening, PeriodUsage, Prepaid, Slots, Window,
    },
    store::types::LimitPart,
    util::{
        digest::KeyDigest,
        time::{Micros, Tick},
    },
};

/// It is aligned so that two cores in different shards never share a cache line.
///
/// A spin lock would save a few nanoseconds, but starves callers when threads outnumber cores.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Shard(Mutex<Tables>);

pub(super) type Locked<'a> = MutexGuard<'a, Tables>;

/// The first two are next to the lock, since most requests read one of them.
#[derive(Default)]
#[repr(C)]
pub(super) struct Tables {
    pub(super) buckets: Table<Debt>,
    pub(super) windows: Table<Hits>,
    pub(super) offenders: Table<Box<Offender>>,
    pub(super) fixed: Table<Opening>,
    pub(super) slots: Table<u64>,
    pub(super) caps: Table<PeriodUsage>,
    pub(super) balances: Table<Balance>,
    pub(super) top_ups: Table<Receipt>,
    /// When each rate limit was reset. That is kept until what was forgiven would have come back
    /// anyway, so that a refund of it is not taken out of later usage.
    pub(super) resets: Table<Tick>,
    pub(super) forgotten_buckets: Summary,
    pub(super) forgotten_windows: Summary,
    pub(super) forgotten_fixed: Summary,
    /// Until then, no more can have expired than when the tables were last swept for room.
    pub(super) swept_until: Tick,
    pub(super) has_free_slots: bool,
    /// Whether a search for caps that are unreadable, and for those that have ended, can find any.
    /// Each is false once one has found none, until the next sweep.
    pub(super) may_have_old_caps: [bool; 2],
    /// Until this date, a key that has no cap here may have had a total for the last period.
    pub(super) totals_lost_until: Micros,
    /// How many of the offenders were locked when they were last ranked.
    pub(super) locks_seen: usize,
}

/// A lockout's record of one address.
pub(super) struct Offender {
    pub(super) lockout: KeyDigest,
    pub(super) address: ClientAddr,
    pub(super) record: Failures,
    /// The failures that forgetting the record would have forgiven, when it last changed.
    pub(super) weight: u64,
}

/// The entry's id stands for a top-up or debit that has been applied.
pub(super) struct Receipt;

/// A kind of limit, as the memory store keeps it.
pub(super) trait Kept: Arithmetic<State: Stored> {
    fn table(tables: &mut Tables) -> &mut Table<Self::State>;

    /// Returns a state that is at least as strict as the one that a key had, if it may have been forgotten.
    fn recall(&self, _: &Tables, _: IdOf<Self>, _: Moment) -> Option<Entry<Self::State>> {
        None
    }
}

pub(super) type IdOf<K> = <<K as Arithmetic>::State as Stored>::Id;

macro_rules! kept {
    ($($kind:ty => $table:ident $(, $summary:ident => $restore:expr)?;)*) => {$(
        impl Kept for $kind {
            #[inline]
            fn table(tables: &mut Tables) -> &mut Table<Self::State> {
                &mut tables.$table
            }

            $(fn recall(&self, tables: &Tables, id: ShortId, now: Moment) -> Option<Entry<Self::State>> {
                let restore: fn(&Self, Trace, Tick) -> Option<Self::State> = $restore;
                let trace = tables.$summary.get(id, now.tick)?;
                Some(Entry { id, expiry: trace.expiry, state: restore(self, trace, now.tick)? })
            })?
        }
    )*};
}

kept! {
    Bucket => buckets, forgotten_buckets => |_, trace, _| Some(Debt::new(trace.latest, trace.used));
    Window => windows, forgotten_windows => |_, trace, _| Some(Hits::all_at(trace.latest, trace.used as u64));
    // The window may be another key's, so it opens now. Otherwise this key's could end early.
    Fixed => fixed, forgotten_fixed => |fixed, trace, now| {
        let at = now.max(trace.latest);
        (now.since(trace.latest) < fixed.length).then_some(Opening { at, used: trace.used as u64 })
    };
    Slots => slots;
    Prepaid => balances;
}

impl Kept for Cap {
    #[inline]
    fn table(tables: &mut Tables) -> &mut Table<PeriodUsage> {
        &mut tables.caps
    }

    fn recall(&self, tables: &Tables, id: KeyDigest, now: Moment) -> Option<Entry<PeriodUsage>> {
        let state = PeriodUsage { previous: PeriodUsage::UNKNOWN, ..Self::UNUSED };
        (now.unix < tables.totals_lost_until).then_some(Entry { id, expiry: Expiry::NEVER, state })
    }
}

macro_rules! stored {
    ($($state:ty: $id:ty, pinned: $is_pinned:literal $(, $method:item)*;)*) => {$(
        impl Stored for $state {
            type Id = $id;
            const IS_PINNED: bool = $is_pinned;
            $(#[inline] $method)*
        }
    )*};
}

stored! {
    Debt: ShortId, pinned: false;
    Opening: ShortId, pinned: false;
    Tick: ShortId, pinned: false;
    Hits: ShortId, pinned: false, fn heap_bytes(&self) -> usize { Hits::heap_bytes(self) };
    u64: ShortId, pinned: true;
    PeriodUsage: KeyDigest, pinned: true, fn is_durable(&self) -> bool { true };
    Balance: KeyDigest, pinned: true, fn is_durable(&self) -> bool { true };
    Receipt: KeyDigest, pinned: true, fn is_durable(&self) -> bool { true };
    Box<Offender>: KeyDigest, pinned: false,
        fn heap_bytes(&self) -> usize { size_of::<Offender>() + self.record.heap_bytes() },
        fn is_durable(&self) -> bool { self.record.locks != LockHistory::NONE };
}

impl Shard {
    #[inline]
    pub(super) fn lock(&self) -> Locked<'_> {
        self.0.lock()
    }
}

impl Tables {
    /// Returns the entry that a key which has none starts from.
    pub(super) fn new_entry<K: Kept>(&self, kind: &K, id: IdOf<K>, now: Moment) -> Entry<K::State> {
        kind.recall(self, id, now).unwrap_or(Entry {
            id,
            expiry: Expiry::default(),
            state: K::UNUSED,
        })
    }

    /// Changes a key's state under one limit, whether or not there is room for it.
    pub(super) fn change<K: Kept>(
        &mut self,
        kind: &K,
        part: LimitPart<'_>,
        now: Moment,
        budget: &Budget,
        change: impl FnOnce(&mut K::State, Moment),
    ) {
        let id = Id::new(part.key, part.rule.id);
        if K::table(self).get(id).is_none() {
            let entry = self.new_entry(kind, id, now);
            K::table(self).insert(entry, budget);
        }
        K::table(self).update(id, budget, |entry| {
            let now = now.not_before(kind.latest(&entry.state));
            change(&mut entry.state, now);
            entry.expiry = Expiry::at(kind.expires_at(&entry.state, now));
        });
        K::table(self).note_change(id);
    }
}
