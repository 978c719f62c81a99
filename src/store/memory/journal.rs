//! Handing durable entries to a file, and taking them back.

use super::{
    Memory,
    shard::{Offender, Receipt},
    table::{Entry, Expiry, Stored, Table},
};
use crate::{
    key::ClientAddr,
    limit::{Arithmetic, Balance, Failures, LockHistory, Moment, PeriodUsage, Prepaid},
    util::{
        digest::KeyDigest,
        time::{Micros, Now, Tick},
    },
};

/// A durable entry in a form that outlasts the process: its times are dates.
#[derive(Clone, Copy, Debug)]
pub(in crate::store) enum Record {
    Cap(PeriodUsage),
    Credits(Balance),
    TopUp,
    Lock {
        lockout: KeyDigest,
        address: ClientAddr,
        locked_until: Micros,
        counted_from: Micros,
        expires_at: Micros,
        offences: u32,
    },
}

impl Memory {
    /// Takes in what a file holds, whatever the bounds, and starts noting changes.
    pub(in crate::store) fn restore(
        &self,
        records: impl Iterator<Item = (KeyDigest, Record)>,
        now: Now,
    ) {
        let tick = |unix: Micros| match unix {
            0 => Tick(0),
            _ => Tick(now.tick.plus(unix).0.saturating_sub(now.unix)),
        };
        let (budget, moment) = (&self.budget, Moment::new(now, None));
        for (id, record) in records {
            let (mut tables, expiry) = (self.lock(id), Expiry::NEVER);
            match record {
                Record::Cap(state) => tables.caps.insert(Entry { id, expiry, state }, budget),
                Record::Credits(state) => {
                    let expiry = Expiry::at(Arithmetic::expires_at(&Prepaid, &state, moment));
                    tables.balances.insert(Entry { id, expiry, state }, budget);
                }
                Record::TopUp => {
                    tables.top_ups.insert(Entry { id, expiry, state: Receipt }, budget)
                }
                Record::Lock {
                    lockout,
                    address,
                    locked_until,
                    counted_from,
                    expires_at,
                    offences,
                } => {
                    let (locked_until, counted_from) = (tick(locked_until), tick(counted_from));
                    let record =
                        Failures::after(LockHistory { locked_until, counted_from, offences });
                    let state =
                        Box::new(Offender { lockout, address, record, weight: offences.into() });
                    let expiry = Expiry::at(tick(expires_at));
                    tables.offenders.insert(Entry { id, expiry, state }, budget);
                }
            }
        }
        for shard in &self.shards {
            let mut tables = shard.lock();
            tables.caps.unwritten = Some(Box::default());
            tables.balances.unwritten = Some(Box::default());
            tables.top_ups.unwritten = Some(Box::default());
            tables.offenders.unwritten = Some(Box::default());
        }
    }

    /// Gives `write` each entry that has changed since the last call; `None` if it is gone.
    /// All of one key's entries are read at one moment, so a balance agrees with its top-up ids.
    pub(in crate::store) fn take_changes(
        &self,
        now: Now,
        mut write: impl FnMut(KeyDigest, Option<Record>),
    ) {
        for shard in &self.shards {
            let (mut tables, mut changes) = (shard.lock(), Vec::new());
            take(&mut tables.caps, &mut changes, |cap| Record::Cap(cap.state));
            take(&mut tables.balances, &mut changes, |balance| Record::Credits(balance.state));
            take(&mut tables.top_ups, &mut changes, |_| Record::TopUp);
            take(&mut tables.offenders, &mut changes, |offender| lock_record(offender, now));
            drop(tables);
            changes.into_iter().for_each(|(id, record)| write(id, record));
        }
    }
}

fn take<S: Stored<Id = KeyDigest>>(
    table: &mut Table<S>,
    changes: &mut Vec<(KeyDigest, Option<Record>)>,
    record: impl Fn(&Entry<S>) -> Record,
) {
    for id in table.unwritten.as_deref_mut().map(std::mem::take).unwrap_or_default() {
        changes.push((id, table.get(id).filter(|entry| entry.state.is_durable()).map(&record)));
    }
}

fn lock_record(Entry { expiry, state, .. }: &Entry<Box<Offender>>, now: Now) -> Record {
    let unix = |tick: Tick| match tick {
        Tick(0) => 0,
        _ => tick.plus(now.unix).since(now.tick),
    };
    let LockHistory { locked_until, counted_from, offences } = state.record.locks;
    Record::Lock {
        lockout: state.lockout,
        address: state.address,
        locked_until: unix(locked_until),
        counted_from: unix(counted_from),
        expires_at: unix(expiry.tick()),
        offences,
    }
}
