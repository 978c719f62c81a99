//! Windows and buckets on timelines that other limiters have got wrong.

use std::{
    thread,
    time::{Duration, SystemTime},
};

use tower_quota::{Cause, Limit, Limiter, ManualClock, SlidingWindow, TokenBucket};

use crate::support::*;

fn both_kinds(count: u64, period: Duration) -> [Limit; 2] {
    [SlidingWindow::new(count, period).into(), TokenBucket::new(count, period).into()]
}

#[test]
fn window_does_not_reset_on_the_hour() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, SlidingWindow::new(10_000, HOUR));
    clock.advance(3_599 * SECOND);
    assert_eq!(passes(&limiter, "key", 10_001), 10_000);

    let mut now = 3_599;
    for (then, admitted) in [(3_601, 0), (5_400, 0), (7_198, 0), (7_200, 10_000)] {
        clock.advance((then - now) * SECOND);
        now = then;
        assert_eq!(passes(&limiter, "key", 10_001), admitted, "at {then}");
    }
}

#[test]
fn window_gives_a_lone_hit_back_on_the_microsecond() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, SlidingWindow::new(1, MINUTE));
    assert_eq!(passes(&limiter, "key", 2), 1);
    clock.advance(MINUTE - Duration::from_micros(1));
    assert_eq!(passes(&limiter, "key", 1), 0);
    clock.advance(Duration::from_micros(1));
    assert_eq!(passes(&limiter, "key", 2), 1);
}

#[test]
fn window_never_refuses_a_steady_caller_under_the_limit() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, SlidingWindow::new(10_000, HOUR));
    for _ in 0..12_000 {
        assert_eq!(passes(&limiter, "key", 1), 1);
        clock.advance(Duration::from_millis(900));
    }
}

#[test]
fn drained_bucket_keeps_up_with_its_exact_rate() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, TokenBucket::new(20, SECOND));
    assert_eq!(passes(&limiter, "key", 21), 20);
    for _ in 0..200 {
        clock.advance(Duration::from_millis(50));
        assert_eq!(passes(&limiter, "key", 2), 1);
    }
}

#[test]
fn idle_bucket_holds_only_its_burst() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, TokenBucket::new(5, SECOND));
    for idle in [Duration::ZERO, 2 * SECOND, 12 * HOUR, 10 * 365 * 24 * HOUR, Duration::MAX] {
        clock.advance(idle);
        assert_eq!(passes(&limiter, "key", 9), 5, "after {idle:?}");
    }
}

#[test]
fn bucket_does_not_drift_at_a_rate_that_divides_badly() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, TokenBucket::new(700, MINUTE));
    assert_eq!(passes(&limiter, "key", 701), 700);
    let mut admitted = 0;
    for _ in 0..20_000 {
        clock.advance(Duration::from_millis(30));
        admitted += passes(&limiter, "key", 1);
    }
    assert_eq!(admitted, 7_000);
}

#[test]
fn bucket_does_not_drift_at_300_million_a_second() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, TokenBucket::new(300_000_000, SECOND));
    at_once(limiter.check_n("key", 300_000_000)).unwrap();
    for _ in 0..1_000 {
        clock.advance(Duration::from_micros(7));
        at_once(limiter.check_n("key", 2_100)).unwrap();
        assert_eq!(passes(&limiter, "key", 1), 0);
    }
}

#[test]
fn bucket_is_exact_at_the_largest_settings() {
    let (count, year) = (MAX_COUNT, 366 * 24 * HOUR);
    let clock = ManualClock::new();
    let limiter = limiter(&clock, TokenBucket::new(count, year));
    at_once(limiter.check_n("key", count)).unwrap();
    clock.advance(year / 3);
    assert!(at_once(limiter.check_n("key", count / 3 + 1)).is_err());
    at_once(limiter.check_n("key", count / 3)).unwrap();
}

#[test]
fn bucket_takes_a_period_finer_than_a_microsecond() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, TokenBucket::new(1, Duration::from_nanos(2_500)).burst(1_000));
    at_once(limiter.check_n("key", 1_000)).unwrap();
    clock.advance(Duration::from_millis(1));
    assert_eq!(passes(&limiter, "key", 500), 400);
}

#[cfg(feature = "governor")]
#[test]
fn governor_quota_is_a_bucket() {
    let count = |count| std::num::NonZeroU32::new(count).unwrap();
    let clock = ManualClock::new();
    let quota = governor::Quota::per_second(count(3)).allow_burst(count(7));
    let limiter = limiter(&clock, TokenBucket::from(quota));
    assert_eq!(passes(&limiter, "key", 9), 7);
    clock.advance(SECOND);
    assert_eq!(passes(&limiter, "key", 9), 3);
}

#[test]
fn limit_of_one_admits_one() {
    for limit in both_kinds(1, MINUTE) {
        let api = limited(limits(&ManualClock::new(), limit));
        assert_eq!(api.statuses([keyed("a"), keyed("a"), keyed("b")]), [200, 429, 200]);
    }
}

#[test]
fn limit_of_zero_refuses_everything_and_promises_no_wait() {
    let no_refill = TokenBucket::new(0, SECOND).burst(5).into();
    let no_room = TokenBucket::new(5, SECOND).burst(0).into();
    for limit in both_kinds(0, MINUTE).into_iter().chain([no_refill, no_room]) {
        let clock = ManualClock::new();
        let api = limited(limits(&clock, limit));
        for _ in 0..3 {
            let reply = api.ask(keyed("a"));
            assert_eq!(
                (reply.status, reply.retry_after(), reply.remaining()),
                (429, None, Some(0))
            );
            assert_eq!(reply.header("x-ratelimit-reset"), None);
            clock.advance(HOUR);
        }
    }
}

#[test]
fn cost_that_does_not_fit_is_not_charged() {
    for limit in both_kinds(5, MINUTE) {
        let limiter = limiter(&ManualClock::new(), limit);
        let cause =
            |cost| at_once(limiter.check_n("key", cost)).err().map(|refusal| refusal.cause());
        assert_eq!(cause(3), None);
        assert_eq!(cause(5), Some(Cause::RateLimit));
        assert_eq!(cause(6), Some(Cause::CostExceedsLimit));
        assert_eq!(cause(u64::MAX), Some(Cause::CostExceedsLimit));
        assert_eq!(cause(2), None);
        assert_eq!(cause(0), None);
        assert_eq!(cause(1), Some(Cause::RateLimit));
    }
}

#[test]
fn limits_of_one_layer_are_charged_all_or_none_and_the_longest_wait_is_told() {
    let clock = ManualClock::new();
    let api =
        limited(limits(&clock, TokenBucket::new(2, SECOND)).limit(SlidingWindow::new(4, MINUTE)));
    assert_eq!(api.admits(50, keyed("a")), 2);
    assert_eq!(api.ask(keyed("a")).retry_after(), Some(1));
    clock.advance(SECOND);
    assert_eq!(api.admits(50, keyed("a")), 2);
    assert_eq!(api.ask(keyed("a")).retry_after(), Some(59));
}

#[test]
fn clock_that_steps_back_mints_nothing() {
    for limit in both_kinds(10, 10 * SECOND) {
        let clock = ManualClock::new();
        let limiter = limiter(&clock, limit);
        assert_eq!(passes(&limiter, "key", 4), 4);
        clock.rewind(5 * SECOND);
        assert_eq!(passes(&limiter, "key", 20), 6);
        clock.advance(5 * SECOND);
        assert_eq!(passes(&limiter, "key", 20), 0);
        clock.advance(10 * SECOND);
        assert_eq!(passes(&limiter, "key", 20), 10);
    }
}

#[test]
fn change_of_date_moves_the_reset_header_and_no_limit() {
    let clock = ManualClock::new();
    let api = limited(limits(&clock, SlidingWindow::new(1, MINUTE)));
    assert_eq!(api.ask(keyed("a")).trio(), Some((1, 0, 60)));
    clock.set_wall_time(clock.wall_time() + HOUR);
    let reply = api.ask(keyed("a"));
    assert_eq!(
        (reply.status, reply.retry_after(), reply.trio()),
        (429, Some(60), Some((1, 0, 3_660)))
    );
}

#[test]
fn system_clock_runs_with_the_operating_systems() {
    let limit = SlidingWindow::new(1, HOUR);
    let api =
        limited(tower_quota::RateLimitLayer::builder(tower_quota::Key::global()).limit(limit));
    let unix = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let before = unix();
    let reset = api.ask(request()).number("x-ratelimit-reset").unwrap();
    assert!((before + 3_600..=unix() + 3_602).contains(&reset));

    // Each new admission shows that a millisecond has passed.
    let limiter =
        Limiter::builder().limit(SlidingWindow::new(1, Duration::from_millis(1))).build().unwrap();
    let start = std::time::Instant::now();
    let mut admitted = 0;
    while admitted < 21 {
        admitted += passes(&limiter, "key", 1);
    }
    assert!(start.elapsed() >= Duration::from_micros(19_800));
}

#[test]
fn many_threads_on_one_key_admit_exactly_the_limit() {
    for limit in both_kinds(10_000, HOUR) {
        let roomy = TokenBucket::new(20_000, MINUTE);
        let limiter = Limiter::builder()
            .limit(limit)
            .limit(roomy)
            .clock(&ManualClock::new())
            .build()
            .unwrap();
        let admitted: usize = thread::scope(|scope| {
            let threads: Vec<_> =
                (0..16).map(|_| scope.spawn(|| passes(&limiter, "key", 1_000))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        assert_eq!(admitted, 10_000);
        assert_eq!(at_once(limiter.usage("key")).unwrap()[1].used(), 10_000);
    }
}

#[test]
fn limit_of_zero_refuses_even_what_is_free() {
    for limit in both_kinds(0, HOUR) {
        assert!(at_once(limiter(&ManualClock::new(), limit).check_n("a", 0)).is_err());
    }
}

#[test]
fn hit_made_while_the_clock_is_behind_comes_back_no_earlier() {
    let [window, bucket] = both_kinds(2, HOUR);
    for limits in [vec![window.clone()], vec![bucket.clone()], vec![window, bucket]] {
        let clock = ManualClock::new();
        let builder = limits.into_iter().fold(Limiter::builder(), |builder, it| builder.limit(it));
        let limiter = builder.clock(&clock).in_store().build().unwrap();
        assert_eq!(passes(&limiter, "a", 1), 1);
        clock.rewind(HOUR / 2);
        assert_eq!(passes(&limiter, "a", 5), 1);
        clock.advance(HOUR / 2);
        assert_eq!(passes(&limiter, "a", 5), 0);
    }
}

#[test]
fn wait_is_true_after_the_clock_steps_back_and_no_longer_than_the_period_after_a_long_step() {
    for step in [10 * SECOND, 2 * MINUTE, HOUR, 365 * DAY] {
        let [window, bucket] = both_kinds(5, 5 * MINUTE);
        for limit in [window, bucket, tower_quota::FixedWindow::new(5, 5 * MINUTE).into()] {
            let clock = ManualClock::new();
            let limiter = limiter(&clock, limit);
            clock.advance(step);
            assert_eq!(passes(&limiter, "a", 9), 5);
            clock.rewind(step);
            let wait = at_once(limiter.check("a")).unwrap_err().retry_after().unwrap();
            assert!(wait <= 5 * MINUTE + if step > 5 * MINUTE { Duration::ZERO } else { step });
            clock.advance(wait - SECOND);
            assert_eq!(passes(&limiter, "a", 1), 0);
            clock.advance(SECOND);
            assert_eq!(passes(&limiter, "a", 1), 1);
        }
    }
}

#[test]
fn window_shorter_than_a_millisecond_still_slides() {
    let (clock, length) = (ManualClock::new(), Duration::from_micros(100));
    let limiter = limiter(&clock, SlidingWindow::new(2, length));
    for _ in 0..20 {
        assert_eq!(passes(&limiter, "a", 5), 2);
        clock.advance(length);
    }
}

#[test]
fn large_slow_bucket_counts_no_part_of_a_token_as_whole() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, TokenBucket::new(1_000_000, 366 * DAY));
    drop(at_once(limiter.check_n("a", 1_000_000)).unwrap());
    clock.advance(SECOND);
    assert_eq!(used(&limiter, "a"), [1_000_000]);
}
