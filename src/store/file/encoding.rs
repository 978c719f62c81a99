//! A record as bytes: a tag, then unsigned LEB128 numbers, then for a lock its address as text.
//!
//! Files written in this form must open in every later version.

use crate::store::memory::Record;
use crate::{
    limit::{Balance, MAX_COUNT, MAX_USED, PeriodUsage},
    store::types::RecordKind,
    util::digest::KeyDigest,
};

/// Rises when an older version would misread a file.
pub(super) const FORMAT: u64 = 1;

const CAP: u8 = RecordKind::Cap as u8;
const CREDITS: u8 = RecordKind::Credits as u8;
const TOP_UP: u8 = RecordKind::TopUp as u8;
const LOCK: u8 = RecordKind::Lock as u8;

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
        Record::Lock { lockout, address, locked_until, counted_from, expires_at, offences } => {
            let numbers = [
                lockout.high,
                lockout.low,
                locked_until,
                counted_from,
                expires_at,
                offences.into(),
            ];
            write(LOCK, &numbers, &address.to_string());
        }
    }
}

/// `None` for anything that could not have been written at `id`.
pub(super) fn decode(id: KeyDigest, bytes: &[u8]) -> Option<Record> {
    let (&tag, mut rest) = bytes.split_first()?;
    let mut up_to = |most| leb128::read::unsigned(&mut rest).ok().filter(|&number| number <= most);
    let (mark, record) = match tag {
        CAP => {
            let (since, used) = (up_to(u64::MAX)?, up_to(MAX_USED)?);
            let end_minute = up_to(u32::MAX.into())? as u32;
            (RecordKind::Cap, Record::Cap(PeriodUsage { since, used, end_minute }))
        }
        CREDITS => {
            let (granted, spent) = (up_to(MAX_COUNT)?, up_to(MAX_USED)?);
            (RecordKind::Credits, Record::Credits(Balance { granted, spent }))
        }
        TOP_UP => (RecordKind::TopUp, Record::TopUp),
        LOCK => {
            let lock = Record::Lock {
                lockout: KeyDigest { high: up_to(u64::MAX)?, low: up_to(u64::MAX)? },
                locked_until: up_to(u64::MAX)?,
                counted_from: up_to(u64::MAX)?,
                expires_at: up_to(u64::MAX)?,
                offences: up_to(u32::MAX.into())? as u32,
                address: str::from_utf8(rest).ok()?.parse().ok()?,
            };
            (RecordKind::Lock, lock)
        }
        _ => return None,
    };
    (id.marked(mark as u8) == id).then_some(record)
}
