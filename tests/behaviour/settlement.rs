//! Refunds and overdrafts at the edges: late, huge, or across a reset.

use std::time::Duration;

use tower_quota::{
    Concurrency, FixedWindow, Limit, Limiter, ManualClock, MemoryStore, Permit, SlidingWindow,
    TokenBucket, UsageCap,
};

use crate::support::*;

fn hold(limiter: &Limiter) -> Permit {
    at_once(limiter.check("a")).unwrap()
}

fn refund(permit: Permit) {
    permit.meter().add(0);
}

fn window(clock: &ManualClock, length: Duration) -> Limiter {
    limiter(clock, SlidingWindow::new(10, length).metered())
}

#[test]
fn refund_finds_its_hit_in_the_shortest_windows() {
    let clock = ManualClock::new();
    let limiter = window(&clock, 2 * MILLISECOND);
    let first = hold(&limiter);
    clock.advance(MILLISECOND);
    assert_eq!(passes(&limiter, "a", 1), 1);
    refund(first);
    assert_eq!(used(&limiter, "a"), [1]);
}

#[test]
fn refund_of_a_hit_that_has_left_takes_nothing_from_its_neighbour() {
    let clock = ManualClock::new();
    let limiter = window(&clock, HOUR);
    assert_eq!(passes(&limiter, "a", 1), 1);
    clock.advance(900 * MILLISECOND);
    let late = hold(&limiter);
    for pause in [100 * MILLISECOND, HOUR - 50 * MILLISECOND] {
        clock.advance(pause);
        assert_eq!(passes(&limiter, "a", 1), 1);
    }
    refund(late);
    assert_eq!(used(&limiter, "a"), [2]);
}

#[test]
fn refunded_hit_leaves_no_trace_in_later_waits() {
    let clock = ManualClock::new();
    let limiter = window(&clock, HOUR);
    refund(hold(&limiter));
    for _ in 0..2 {
        clock.advance(600 * MILLISECOND);
        assert_eq!((passes(&limiter, "a", 1), passes(&limiter, "b", 1)), (1, 1));
    }
    let wait = |key| at_once(limiter.usage(key)).unwrap()[0].reset_after();
    assert_eq!(wait("a"), wait("b"));
}

#[test]
fn no_overdraft_is_so_large_that_it_wraps_round() {
    let kinds: [(Limit, _); 2] = [
        (FixedWindow::new(5, HOUR).metered().into(), 20_000),
        (TokenBucket::new(MAX_COUNT, 366 * DAY).metered().into(), 10),
    ];
    for (limit, requests) in kinds {
        let limiter = limiter(&ManualClock::new(), limit);
        let free = || at_once(limiter.check_n("a", 0)).unwrap();
        for permit in (0..requests).map(|_| free()).collect::<Vec<_>>() {
            permit.meter().add(u64::MAX);
            drop(permit);
            assert_eq!(passes(&limiter, "a", 1), 0);
        }
    }
}

#[test]
fn work_that_is_added_after_a_reset_is_charged() {
    let clock = ManualClock::new();
    let limiter = window(&clock, HOUR);
    let permit = hold(&limiter);
    clock.advance(SECOND);
    at_once(limiter.reset("a")).unwrap();
    permit.meter().add(4);
    drop(permit);
    assert_eq!(used(&limiter, "a"), [3]);
}

#[test]
fn slot_that_is_held_through_a_reset_is_still_freed() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, Concurrency::new(1));
    let permit = hold(&limiter);
    clock.advance(SECOND);
    at_once(limiter.reset("a")).unwrap();
    drop(permit);
    assert_eq!(used(&limiter, "a"), [0]);
}

#[test]
fn what_one_of_several_resets_forgave_is_not_also_refunded() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, TokenBucket::new(10, 10 * HOUR).metered());
    let reset = || {
        clock.advance(SECOND);
        at_once(limiter.reset("a")).unwrap();
    };
    drop(hold(&limiter));
    reset();
    let forgiven = at_once(limiter.check_n("a", 10)).unwrap();
    reset();
    reset();
    // Time for the store to drop whatever it thinks it no longer needs.
    for _ in 0..300 {
        clock.advance(MINUTE);
        passes(&limiter, "other", 1);
    }
    assert_eq!(passes(&limiter, "a", 10), 10);
    refund(forgiven);
    assert_eq!(used(&limiter, "a"), [10]);
}

#[test]
fn reservation_of_a_forgotten_period_frees_nothing_in_this_one() {
    let clock = ManualClock::new();
    let limiter = Limiter::builder().limit(UsageCap::daily(10)).clock(&clock);
    let limiter = limiter.store(MemoryStore::new().max_keys(100)).build().unwrap();
    let old = at_once(limiter.check_n("a", 4)).unwrap();
    clock.advance(40 * DAY);
    assert_eq!(passes(&limiter, "b", 1), 1);
    assert_eq!(limiter.store().stats().keys, 1);

    let _new = at_once(limiter.check_n("a", 10)).unwrap();
    old.cancel();
    assert_eq!(passes(&limiter, "a", 1), 0);
}
