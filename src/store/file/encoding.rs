//! A record as bytes: a tag, then unsigned LEB128 numbers, then for a lock its address as text.
//!
//! Version 0.1 wrote only the first three numbers of a cap, and ignores the rest. Nothing that is
//! only held is written, so a crash bills no reservation.
//!
//! Files written in this form must open in every later version.

use crate::store::memory::Record;
use crate::{
    limit::{Arithmetic, Balance, Cap, MAX_COUNT, MAX_USED, PeriodUsage},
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
        Record::Cap(PeriodUsage {
            since, spent, previous, end_minute, closed_minute, day, ..
        }) => {
            let numbers =
                [since, spent, end_minute.into(), previous, closed_minute.into(), day.into()];
            write(CAP, &numbers, "")
        }
        Record::Credits(Balance { granted, spent, .. }) => write(CREDITS, &[granted, spent], ""),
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
            let (since, spent) = (up_to(u64::MAX)?, up_to(MAX_USED)?);
            let end_minute = up_to(u32::MAX.into())? as u32;
            let previous = if since == 0 { 0 } else { PeriodUsage::UNKNOWN };
            let mut usage = PeriodUsage { since, spent, end_minute, previous, ..Cap::UNUSED };
            if let Some(previous) = up_to(u64::MAX) {
                usage.previous = if previous <= MAX_USED { previous } else { PeriodUsage::UNKNOWN };
                usage.closed_minute =
                    up_to(if previous <= MAX_USED { u32::MAX.into() } else { 0 })? as u32;
                usage.day = up_to(PeriodUsage::DAILY.into())? as u8;
            }
            (RecordKind::Cap, Record::Cap(usage))
        }
        CREDITS => {
            let (granted, spent) = (up_to(MAX_COUNT)?, up_to(MAX_USED)?);
            (RecordKind::Credits, Record::Credits(Balance { granted, spent, held: 0 }))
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
