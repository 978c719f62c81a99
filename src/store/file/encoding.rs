//! A record as bytes: a tag, then unsigned LEB128 numbers, then for a lock its address as text.
//!
//! Files written in this form must open in every later version.

use crate::{
    KeyDigest,
    limit::{Balance, PeriodUsage},
    store::memory::Record,
};

/// Rises when an older version would misread a file.
pub(super) const FORMAT: u64 = 1;

const CAP: u8 = 1;
const CREDITS: u8 = 2;
const TOP_UP: u8 = 3;
const LOCK: u8 = 4;

pub(super) fn encode(record: Record, bytes: &mut Vec<u8>) {
    let mut write = |tag, numbers: &[u64], text: &str| {
        bytes.push(tag);
        for &number in numbers {
            leb128::write::unsigned(bytes, number).expect("a Vec takes any write");
        }
        bytes.extend_from_slice(text.as_bytes());
    };
    match record {
        Record::Cap(PeriodUsage { since, used, end_minute }) => {
            write(CAP, &[since, used, end_minute.into()], "")
        }
        Record::Credits(Balance { granted, spent }) => write(CREDITS, &[granted, spent], ""),
        Record::TopUp => write(TOP_UP, &[], ""),
        Record::Lock { scope, address, locked_until, counted_from, expires_at, offences } => {
            let numbers =
                [scope.high, scope.low, locked_until, counted_from, expires_at, offences.into()];
            write(LOCK, &numbers, &address.to_string());
        }
    }
}

pub(super) fn decode(bytes: &[u8]) -> Option<Record> {
    let (&tag, mut rest) = bytes.split_first()?;
    let mut number = || leb128::read::unsigned(&mut rest).ok();
    Some(match tag {
        CAP => Record::Cap(PeriodUsage {
            since: number()?,
            used: number()?,
            end_minute: number()?.try_into().ok()?,
        }),
        CREDITS => Record::Credits(Balance { granted: number()?, spent: number()? }),
        TOP_UP => Record::TopUp,
        LOCK => Record::Lock {
            scope: KeyDigest { high: number()?, low: number()? },
            locked_until: number()?,
            counted_from: number()?,
            expires_at: number()?,
            offences: number()?.try_into().ok()?,
            address: str::from_utf8(rest).ok()?.parse().ok()?,
        },
        _ => return None,
    })
}
