//! Any order of top-ups, debits, reservations, work and endings.

use tower_quota::{
    Concurrency, Credits, Limiter, ManualClock, MemoryStore, Permit, SlidingWindow, UsageCap,
};

use crate::{Target, support::*};

pub(crate) const MONEY: Target = Target {
    seeds: &[
        b"\x00\x28\x02\x05\x03\x14\x04\x09\x05\x03\x01\x07\x02\x01\x07\x01\x06\x00\x02\xff\x08\x00",
    ],
    run: what_is_paid_is_what_was_added,
};

/// Each step is two bytes: what to do, and an amount. All of the steps fall in one period.
fn what_is_paid_is_what_was_added(input: &[u8]) {
    let clock = ManualClock::new();
    let limiter = Limiter::builder()
        .limit(UsageCap::monthly(50).metered().then(Credits::new()))
        .limit(SlidingWindow::new(1 << 30, MINUTE).metered())
        .limit(Concurrency::new(5))
        .store(MemoryStore::new())
        .clock(&clock)
        .build()
        .unwrap();
    let (mut open, mut funds, mut work) = (Vec::<Permit>::new(), 0, 0);
    for (id, &[step, size]) in input.as_chunks().0.iter().take(1_000).enumerate() {
        let id = id.to_string();
        let amount = u64::from(size) << if size > 250 { 30 } else { 0 };
        // Asking for more than can ever be had must change nothing.
        let asked = if size == 255 { u64::MAX } else { amount };
        let which = usize::from(size) % open.len().max(1);
        match (step % 9, open.get(which).map(Permit::meter)) {
            (0, _) => {
                funds += at_once(limiter.top_up("k", &id, asked)).map_or(0, |_| amount as i64)
            }
            (1, _) => funds -= at_once(limiter.debit("k", &id, asked)).map_or(0, |_| amount as i64),
            (2, _) => open.extend(at_once(limiter.check_n("k", asked))),
            (3, Some(meter)) => _ = at_once(meter.reserve(asked)),
            (4, Some(meter)) => work += at_once(meter.charge(asked)).map_or(0, |()| amount as i64),
            (5, Some(meter)) => {
                meter.add(amount);
                work += amount as i64;
            }
            (6, Some(_)) => open.remove(which).cancel(),
            (7, Some(_)) => open.remove(which).finish(http::StatusCode::BAD_GATEWAY),
            _ => clock.advance(u32::from(size) * SECOND),
        }
    }
    open.into_iter().for_each(Permit::cancel);

    let usage = at_once(limiter.usage("k")).unwrap();
    let balance = usage[1].remaining() as i64 - usage[1].overdraft() as i64;
    assert_eq!(usage[0].used() as i64 + funds - balance, work);
    assert!(usage[0].used() <= 50 && usage[3].used() == 0);
}
