//! Billing days, and the total of the last period.

use tower_quota::{FixedWindow, MemoryStore, UsageCap};

use super::*;

/// The last period's total, and this one's.
fn totals(limiter: &Limiter) -> (Option<u64>, u64) {
    let cap = at_once(limiter.usage("a")).unwrap().remove(0);
    (cap.previous_used(), cap.used())
}

#[test]
fn upgrade_on_the_20th_gives_one_allowance_until_the_next_20th() {
    for free in [10, 100] {
        let clock = ManualClock::new();
        let limiter = limiter(&clock, UsageCap::monthly(free).name("month"));
        assert_eq!(passes(&limiter, "a", 200), free as usize);
        clock.advance(19 * DAY);
        let paid = limiter.count("month", 100);
        let mut admitted = passes(&paid.billing_day(20), "a", 200);
        for _ in 0..30 {
            clock.advance(DAY);
            admitted += passes(&paid, "a", 200);
        }
        assert_eq!(admitted as u64, 100 - free);
        clock.advance(DAY);
        assert_eq!(
            (totals(&limiter), passes(&paid.billing_day(20), "a", 200)),
            ((Some(100), 0), 100)
        );
    }
}

#[test]
fn older_request_does_not_move_the_period_back() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, UsageCap::monthly(100).metered());
    let stream = at_once(limiter.billing_day(5).check("a")).unwrap();
    at_once(limiter.billing_day(20).check("a")).unwrap();
    at_once(stream.meter().charge(9)).unwrap();
    drop(stream);
    at_once(limiter.billing_day(3).usage("a")).unwrap();
    assert_eq!(at_once(limiter.usage("a")).unwrap()[0].reset_after(), Some(19 * DAY));
}

#[test]
fn last_total_is_readable_throughout_the_next_period_and_no_longer() {
    for (day, is_busy) in [(1, false), (1, true), (5, false), (31, false), (31, true)] {
        let clock = ManualClock::new();
        let limiter = limiter(&clock, UsageCap::monthly(99));
        let own = limiter.billing_day(day);
        assert_eq!((passes(&own, "a", 7), totals(&limiter)), (7, (Some(0), 7)));
        clock.advance(at_once(limiter.usage("a")).unwrap()[0].reset_after().unwrap());
        at_once(limiter.reset("a")).unwrap();
        let next = passes(&own, "a", is_busy.into()) as u64;

        clock.advance(if day == 5 { 31 } else { 28 } * DAY - SECOND);
        assert_eq!(totals(&limiter), (Some(7), next), "{day}");
        clock.advance(SECOND);
        assert_eq!(totals(&limiter), (Some(next), 0), "{day}");
        assert_eq!((passes(&own, "a", 1), totals(&limiter)), (1, (Some(next), 1)));
    }
    assert_eq!(totals(&limiter(&ManualClock::new(), FixedWindow::new(1, DAY))), (None, 0));
}

#[test]
fn work_that_is_settled_late_goes_to_the_period_that_it_began_in() {
    let (clock, heard) = (ManualClock::new(), Heard::default());
    let layer =
        limits(&clock, UsageCap::monthly(100).metered()).on_usage(heard.hook()).build().unwrap();
    let (limiter, reserved, plain, socket) =
        (layer.limiter(), start(&layer), start(&layer), start(&layer));
    reserved.reserve(90).unwrap();
    clock.advance(31 * DAY + MINUTE);
    assert_eq!(passes(&limiter, "a", 200), 100);
    plain.meter.add(8);
    plain.finish(200);
    clock.advance(DAY);
    reserved.meter.add(30);
    reserved.finish(200);
    assert_eq!(totals(&limiter), (Some(38), 100));
    assert_eq!(
        heard.take(&limiter).iter().filter(|it| it.is_late()).map(UsageEvent::units).sum::<u64>(),
        38
    );

    // Only its admission was in January.
    socket.meter.add(6);
    assert_eq!(totals(&limiter), (Some(39), 105));
}

#[test]
fn reset_of_one_limit_leaves_the_months_usage() {
    let limiter = limits(&ManualClock::new(), UsageCap::monthly(99))
        .limit(FixedWindow::new(5, HOUR).name("rate"));
    let limiter = limiter.build().unwrap().limiter();
    assert_eq!(passes(&limiter, "a", 9), 5);
    at_once(limiter.reset_limit("a", "rate")).unwrap();
    assert_eq!(used(&limiter, "a"), [5, 0]);

    let in_progress = at_once(limiter.check("a")).unwrap();
    at_once(limiter.reset_limit("a", "cap-month")).unwrap();
    drop(in_progress);
    assert_eq!(used(&limiter, "a")[1], 1);
}

#[test]
fn full_store_keeps_last_totals_through_a_flood_and_never_reports_a_lost_one_as_zero() {
    let (clock, store) =
        (ManualClock::new(), tower_quota::Store::from(MemoryStore::new().max_keys(100)));
    let build = |limit: Limit| {
        Limiter::builder().limit(limit).clock(&clock).store(store.clone()).build().unwrap()
    };
    let (cap, rate) =
        (build(UsageCap::monthly(9).into()), build(FixedWindow::new(99, HOUR).into()));
    assert_eq!(passes(&cap, "a", 7), 7);
    clock.advance(31 * DAY);
    (0..1_000).for_each(|key| _ = passes(&rate, &key.to_string(), 1));
    assert_eq!(totals(&cap), (Some(7), 0));
    assert!((0..90).all(|key| passes(&cap, &key.to_string(), 1) == 1));
    assert_eq!(totals(&cap), (None, 0));
}
