//! Caps follow the calendar.

use std::time::{Duration, SystemTime};

use tower::Layer;
use tower_quota::{ManualClock, UsageCap};

use crate::support::{in_flight::InFlight, *};

fn date(text: &str) -> SystemTime {
    SystemTime::UNIX_EPOCH + text.parse::<jiff::Timestamp>().unwrap().as_duration().unsigned_abs()
}

#[test]
fn cap_reopens_on_the_second_that_its_period_ends() {
    let monthly = || UsageCap::monthly(2);
    let daily = |zone| UsageCap::daily(2).time_zone(zone);
    let cases = [
        (monthly(), "2026-01-01T00:00Z", "2026-02-01T00:00Z"),
        (monthly(), "2026-12-31T23:00Z", "2027-01-01T00:00Z"),
        (monthly(), "2028-02-28T12:00Z", "2028-03-01T00:00Z"),
        (monthly().time_zone("+09:00"), "2026-01-31T15:00Z", "2026-02-28T15:00Z"),
        (monthly().time_zone("Asia/Tokyo"), "2026-01-31T14:00Z", "2026-01-31T15:00Z"),
        (monthly().billing_day(15), "2026-01-14T12:00Z", "2026-01-15T00:00Z"),
        (monthly().billing_day(15), "2026-01-15T00:00Z", "2026-02-15T00:00Z"),
        (monthly().billing_day(31), "2026-01-31T00:00Z", "2026-02-28T00:00Z"),
        (monthly().billing_day(31), "2028-01-31T00:00Z", "2028-02-29T00:00Z"),
        (monthly().billing_day(31), "2026-02-28T00:00Z", "2026-03-31T00:00Z"),
        (UsageCap::daily(2), "2026-06-10T08:00Z", "2026-06-11T00:00Z"),
        // A day of 23 hours, one of 25, and one whose midnight is skipped.
        (daily("America/New_York"), "2026-03-08T05:00Z", "2026-03-09T04:00Z"),
        (daily("America/New_York"), "2026-11-01T04:00Z", "2026-11-02T05:00Z"),
        (daily("America/Sao_Paulo"), "2018-11-03T12:00Z", "2018-11-04T03:00Z"),
    ];
    for (cap, spent, reopens) in cases {
        let clock = ManualClock::new();
        clock.set_wall_time(date(spent));
        let api = limited(limits(&clock, cap));
        assert_eq!(api.admits(3, keyed("a")), 2);

        clock.advance(date(reopens).duration_since(date(spent)).unwrap() - SECOND);
        let reply = api.ask(keyed("a"));
        assert_eq!(
            (reply.refusal(), reply.retry_after()),
            ((429, "USAGE_CAPPED".into()), Some(1)),
            "{reopens}"
        );
        let reset = SystemTime::UNIX_EPOCH
            + Duration::from_secs(reply.number("x-ratelimit-reset").unwrap());
        assert_eq!(
            (reset, &reply.json()["type"]),
            (date(reopens), &"/problems/usage-capped".into())
        );
        clock.advance(SECOND);
        assert_eq!(api.admits(3, keyed("a")), 2, "{reopens}");
    }
}

#[test]
fn billing_day_can_differ_by_key_and_changing_it_mints_nothing() {
    let clock = ManualClock::new();
    let layer = limits(&clock, UsageCap::monthly(1).billing_day(10))
        .billing_day_by(|request| request.extensions().get().copied())
        .build()
        .unwrap();
    let api = layer.layer(Api::default());
    let days_to_wait = |request: Req| {
        api.ask(request.clone());
        api.ask(request).retry_after().unwrap() / 86_400
    };
    assert_eq!(days_to_wait(keyed("usual")), 9);
    assert_eq!(days_to_wait(keyed("own").extension(20_u8)), 19);
    assert_eq!(days_to_wait(keyed("past-the-end").extension(200_u8)), 30);
    assert_eq!(passes(&layer.limiter().billing_day(5), "handle", 1), 1);
    assert_eq!(days_to_wait(keyed("handle")), 4);

    clock.advance(2 * DAY);
    assert_eq!(days_to_wait(keyed("own").extension(2_u8)), 30);
    assert_eq!((days_to_wait(keyed("own")), used(&layer.limiter(), "own")), (30, vec![1]));
}

#[test]
fn clock_that_steps_back_reopens_no_past_month() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, UsageCap::monthly(2));
    assert_eq!((passes(&limiter, "idle", 3), passes(&limiter, "busy", 3)), (2, 2));
    clock.advance(31 * DAY);
    // Long enough for every shard to be swept.
    for _ in 0..600 {
        clock.advance(SECOND);
        passes(&limiter, "other", 1);
    }
    assert_eq!(passes(&limiter, "busy", 1), 1);

    clock.set_wall_time(date("2026-01-31T12:00Z"));
    assert_eq!((passes(&limiter, "idle", 3), passes(&limiter, "busy", 3)), (0, 1));
    clock.set_wall_time(date("2026-02-02T12:00Z"));
    assert_eq!((passes(&limiter, "idle", 3), passes(&limiter, "busy", 3)), (2, 0));
}

#[test]
fn late_refund_adds_nothing_to_a_newer_month_or_after_a_reset() {
    let clock = ManualClock::new();
    let layer = limits(&clock, UsageCap::monthly(2)).build().unwrap();
    let limiter = layer.limiter();
    let slow = InFlight::start(&layer, keyed("a")).unwrap();
    clock.set_wall_time(date("2026-02-01T00:00Z"));
    assert_eq!(passes(&limiter, "a", 1), 1);
    slow.finish(500);
    assert_eq!(used(&limiter, "a"), [1]);

    let slow = InFlight::start(&layer, keyed("a")).unwrap();
    clock.advance(SECOND);
    at_once(limiter.reset("a")).unwrap();
    assert_eq!(passes(&limiter, "a", 3), 2);
    slow.finish(500);
    assert_eq!(used(&limiter, "a"), [2]);
}

#[test]
fn date_past_the_calendars_end_mints_nothing() {
    let clock = ManualClock::new();
    clock.advance(9_000 * 365 * DAY);
    assert_eq!(passes(&limiter(&clock, UsageCap::monthly(2)), "a", 5), 2);
}

#[test]
fn refund_survives_a_step_back_within_the_period() {
    let clock = ManualClock::new();
    let layer = limits(&clock, UsageCap::monthly(9)).build().unwrap();
    clock.advance(HOUR);
    assert_eq!(passes(&layer.limiter(), "a", 1), 1);
    clock.rewind(5 * SECOND);
    InFlight::start(&layer, keyed("a")).unwrap().finish(500);
    assert_eq!(used(&layer.limiter(), "a"), [1]);
}

#[test]
fn odd_time_zones_reopen_no_day_early() {
    let cases = [
        // At 00:01 that night, clocks went back to 23:01 of the day before.
        ("America/St_Johns", "2010-11-07T02:45Z", Duration::ZERO),
        // Midnight is half way through a minute of UTC.
        ("-00:00:30", "2026-03-01T12:00Z", 12 * HOUR + 29 * SECOND),
    ];
    for (zone, start, within_the_day) in cases {
        let clock = ManualClock::new();
        clock.set_wall_time(date(start));
        let limiter = limiter(&clock, UsageCap::daily(2).time_zone(zone));
        assert_eq!(passes(&limiter, "a", 5), 2, "{zone}");
        clock.advance(within_the_day);
        assert_eq!(passes(&limiter, "a", 5), 0, "{zone}");
    }
}

#[test]
fn jump_of_a_year_that_is_corrected_blocks_for_at_most_a_period() {
    for (cap, period) in [(UsageCap::daily(2), DAY), (UsageCap::monthly(2), 31 * DAY)] {
        let clock = ManualClock::new();
        let limiter = limiter(&clock, cap);
        clock.advance(365 * DAY);
        assert_eq!(passes(&limiter, "a", 2), 2);
        at_once(limiter.store().flush()).unwrap();
        clock.rewind(365 * DAY);
        assert_eq!(at_once(limiter.check("a")).unwrap_err().retry_after(), Some(period));
        clock.advance(period);
        assert_eq!(passes(&limiter, "a", 5), 2);
    }
}
