//! Handing durable entries to a file, and taking them back.

use std::sync::Arc;

use super::{
    Memory, Shard,
    entry::{Content, Offender},
};
use crate::{
    ClientAddr, Credits, KeyDigest, Limit, UsageCap,
    limit::{Balance, Failures, LockHistory, PeriodUsage, State},
    time::{Micros, Now, Tick},
};

/// A durable entry in a form that outlasts the process: its times are dates.
#[derive(Clone, Copy, Debug)]
pub(in crate::store) enum Record {
    Cap(PeriodUsage),
    Credits(Balance),
    TopUp,
    Lock {
        scope: KeyDigest,
        address: ClientAddr,
        locked_until: Micros,
        counted_from: Micros,
        expires_at: Micros,
        offences: u32,
    },
}

impl Memory {
    /// Takes in what a file holds, whatever the bounds, and starts noting changes.
    pub(in crate::store) fn restore(&self, records: Vec<(KeyDigest, Record)>, now: Now) {
        // These states expire by themselves, so any rule of their kind will do until one is applied.
        let stand_in = |limit: Limit| {
            let rule = limit.to_rule(None, |_| KeyDigest { high: 0, low: 0 });
            Arc::new(rule.expect("default settings are valid"))
        };
        let (cap, credits) = (stand_in(UsageCap::daily(0).into()), stand_in(Credits::new().into()));
        let tick = |unix: Micros| match unix {
            0 => Tick(0),
            _ => Tick(now.tick.plus(unix).0.saturating_sub(now.unix)),
        };
        for (id, record) in records {
            let content = match record {
                Record::Cap(usage) => {
                    Content::Usage { rule: Arc::clone(&cap), state: State::Cap(usage) }
                }
                Record::Credits(balance) => {
                    Content::Usage { rule: Arc::clone(&credits), state: State::Credits(balance) }
                }
                Record::TopUp => Content::TopUp,
                Record::Lock {
                    scope,
                    address,
                    locked_until,
                    counted_from,
                    expires_at,
                    offences,
                } => {
                    let locks = LockHistory {
                        locked_until: tick(locked_until),
                        counted_from: tick(counted_from),
                        offences,
                    };
                    let (record, expires_at) = (Failures::after(locks), tick(expires_at));
                    Content::Offender(Box::new(Offender {
                        scope,
                        address,
                        record,
                        expires_at,
                        weight: offences.into(),
                    }))
                }
            };
            self.lock(id).insert(id, content, &self.budget);
        }
        for Shard(table) in &self.shards {
            table.lock().unwritten = Some(Default::default());
        }
    }

    /// Gives `write` each entry that has changed since the last call; `None` if it is gone.
    /// All of one key's entries are read at one moment, so a balance agrees with its top-up ids.
    pub(in crate::store) fn take_changes(
        &self,
        now: Now,
        mut write: impl FnMut(KeyDigest, Option<Record>),
    ) {
        for Shard(table) in &self.shards {
            let mut table = table.lock();
            let ids = table.unwritten.as_mut().map(std::mem::take).unwrap_or_default();
            let record = |id| table.find(id).and_then(|row| record_of(table.content(row), now));
            let changes: Vec<_> = ids.into_iter().map(|id| (id, record(id))).collect();
            drop(table);
            changes.into_iter().for_each(|(id, record)| write(id, record));
        }
    }
}

fn record_of(content: &Content, now: Now) -> Option<Record> {
    let unix = |tick: Tick| match tick {
        Tick(0) => 0,
        _ => tick.plus(now.unix).since(now.tick),
    };
    match *content {
        Content::Usage { state: State::Cap(usage), .. } => Some(Record::Cap(usage)),
        Content::Usage { state: State::Credits(balance), .. } => Some(Record::Credits(balance)),
        Content::TopUp => Some(Record::TopUp),
        Content::Offender(ref offender) if content.is_durable() => {
            let LockHistory { locked_until, counted_from, offences } = offender.record.locks;
            Some(Record::Lock {
                scope: offender.scope,
                address: offender.address,
                locked_until: unix(locked_until),
                counted_from: unix(counted_from),
                expires_at: unix(offender.expires_at),
                offences,
            })
        }
        Content::Usage { .. } | Content::Offender(_) | Content::Reset { .. } => None,
    }
}
