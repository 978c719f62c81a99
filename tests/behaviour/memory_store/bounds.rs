//! Keys and bytes stay within their bounds, and come back when they are done with.

use super::*;

#[test]
fn expired_keys_are_reclaimed_by_traffic_for_other_keys() {
    let (clock, store) = (ManualClock::new(), Store::from(MemoryStore::new()));
    let limiter =
        Limiter::builder().limit(SlidingWindow::new(5, MINUTE)).limit(TokenBucket::new(5, SECOND));
    let limiter = limiter.clock(&clock).store(store.clone()).build().unwrap();
    let guarded = lockout(&clock, 1)
        .cooldown(SECOND)
        .store(store.clone())
        .build()
        .unwrap()
        .layer(Api::default());
    assert_eq!(guarded.status(keyed("wrong")), 401);
    for _ in 0..2 {
        use_each(&limiter, "gone", 5_000, 1);
        clock.advance(SECOND);
    }
    assert!(store.stats().keys >= 10_000);

    for _ in 0..1_500 {
        clock.advance(Duration::from_millis(100));
        assert_eq!(guarded.status(keyed("valid")), 200);
    }
    assert_eq!((store.stats().keys, store.stats().bytes, store.stats().evictions), (0, 0, 0));
}

#[test]
fn bytes_are_bounded_as_windows_fill() {
    let (clock, max_bytes) = (ManualClock::new(), 256 << 10);
    let store = Store::from(MemoryStore::new().max_bytes(max_bytes));
    let limiter = limiter_in(&store, &clock, SlidingWindow::new(10_000, HOUR));
    for _ in 0..1_000 {
        use_each(&limiter, "key", 100, 1);
        clock.advance(SECOND);
        assert!(store.stats().bytes <= max_bytes);
    }
    assert_eq!((store.stats().evictions, used(&limiter, "key-7")), (0, vec![1_000]));
}

#[test]
fn bytes_are_bounded_when_the_newest_keys_are_the_largest() {
    let (clock, max_bytes) = (ManualClock::new(), 256 << 10);
    let store = Store::from(MemoryStore::new().max_bytes(max_bytes));
    use_each(&limiter_in(&store, &clock, UsageCap::monthly(5)), "pinned", 1_400, 1);
    let windows = limiter_in(&store, &clock, SlidingWindow::new(10_000, HOUR));
    for _ in 0..300 {
        use_each(&windows, "busy", 50, 1);
        clock.advance(SECOND);
        assert!(store.stats().bytes <= max_bytes);
    }
}

#[test]
fn bytes_are_bounded_when_several_limits_or_settlements_grow_a_key() {
    for is_settled_later in [false, true] {
        let (clock, max_bytes) = (ManualClock::new(), 256 << 10);
        let limiter = Limiter::builder()
            .limit(SlidingWindow::new(10_000, HOUR).metered())
            .limit(TokenBucket::new(9, HOUR));
        let limiter =
            limiter.clock(&clock).store(MemoryStore::new().max_bytes(max_bytes)).build().unwrap();
        let meters: Vec<_> =
            (0..1_500).map(|key| at_once(limiter.check(key)).unwrap().meter()).collect();
        clock.advance(SECOND);
        for (meter, key) in meters.iter().zip(0..) {
            if is_settled_later {
                meter.add(2)
            } else {
                drop(at_once(limiter.check(key)))
            }
            assert!(limiter.store().stats().bytes <= max_bytes);
        }
    }
}

#[test]
fn keys_are_bounded_by_every_call_that_adds_one() {
    let (clock, store) = (ManualClock::new(), room_for(20));
    let window = limiter_in(&store, &clock, SlidingWindow::new(10, HOUR).metered());
    let forgotten = at_once(window.check("forgotten")).unwrap().meter();
    use_each(&window, "key", 40, 2);
    let credits = limiter_in(&store, &clock, Credits::new());
    let calls: [&dyn Fn(); 3] =
        [&|| forgotten.add(5), &|| at_once(window.reset("key-39")).unwrap(), &|| {
            _ = at_once(credits.top_up("a", "first", 1)).unwrap()
        }];
    for call in calls {
        call();
        assert_eq!(store.stats().keys, 20);
    }
}

#[test]
fn window_holds_only_the_hits_that_still_count() {
    let (clock, store) = (ManualClock::new(), room_for(100));
    let limiter = limiter_in(&store, &clock, SlidingWindow::new(10_000, HOUR));
    let bytes_after = |calls, pause| {
        for _ in 0..calls {
            clock.advance(pause);
            assert_eq!(passes(&limiter, "a", 1), 1);
        }
        store.stats().bytes
    };
    let lone_hit = bytes_after(1, SECOND);
    assert!(bytes_after(4 * 3_600, SECOND) < 20 << 10);
    assert!(bytes_after(120, MINUTE) < 2 << 10);
    // A sweep has just been, so this key is not dropped before its next hit.
    clock.advance(HOUR - SECOND);
    assert_eq!(passes(&limiter, "b", 1), 1);
    assert_eq!(bytes_after(1, SECOND), 2 * lone_hit);
}

#[test]
fn spread_failures_refunded_hits_and_empty_balances_leave_nothing_behind() {
    let (clock, store) = (ManualClock::new(), room_for(100));
    let window = limiter_in(&store, &clock, SlidingWindow::new(10, HOUR).metered());
    let guarded = lockout(&clock, 9).store(store.clone()).build().unwrap().layer(Api::default());
    let mut sizes = Vec::new();
    for _ in 0..2 {
        at_once(window.check("a")).unwrap().meter().add(0);
        sizes.push(store.stats().bytes);
        clock.advance(2 * SECOND);
    }
    assert_eq!(sizes[0], sizes[1]);
    for _ in 0..2 {
        assert_eq!(guarded.status(keyed("wrong")), 401);
        clock.advance(2 * SECOND);
    }
    drop(at_once(limiter_in(&store, &clock, Credits::new()).check_n("free", 0)).unwrap());
    clock.advance(MINUTE);
    assert_eq!(guarded.status(keyed("valid")), 200);
    assert_eq!((store.stats().keys, store.stats().bytes), (0, 0));
}

#[test]
fn each_call_sweeps_a_part_and_the_next_go_on_from_there() {
    let (clock, store) = (ManualClock::new(), room_for(8_000));
    let (lasting, brief) =
        (ten_an_hour(&clock, &store), limiter_in(&store, &clock, TokenBucket::new(1, SECOND)));
    use_each(&lasting, "before", 1_500, 1);
    use_each(&brief, "gone", 4_000, 1);
    use_each(&lasting, "after", 1_500, 1);
    clock.advance(MINUTE);
    for _ in 0..10 {
        let before = store.stats().keys;
        passes(&lasting, "before-0", 1);
        assert!(before - store.stats().keys < 2_000);
    }
    assert_eq!(store.stats().keys, 3_000);
}

#[test]
fn store_without_bounds_takes_memory_only_as_it_is_needed() {
    let store = MemoryStore::new().max_keys(usize::MAX).max_bytes(usize::MAX).into();
    assert_eq!(passes(&ten_an_hour(&ManualClock::new(), &store), "a", 11), 10);
}

#[test]
fn sweep_spares_an_offender_whose_next_lock_would_be_longer() {
    let clock = ManualClock::new();
    let layer = lockout(&clock, 1).double_cooldown_up_to(HOUR).store(room_for(100));
    let api = layer.build().unwrap().layer(Api::default());
    for seconds in [300, 600] {
        assert_eq!(
            ["wrong"; 2].map(|key| api.ask(keyed(key)).retry_after()),
            [None, Some(seconds)]
        );
        clock.advance(HOUR);
    }
}

#[test]
fn scope_values_of_a_busy_key_expire_one_by_one() {
    let (clock, store) = (ManualClock::new(), room_for(10_000));
    let limiter = limiter_in(&store, &clock, SlidingWindow::new(9, HOUR).each("user"));
    for user in 0..4_000_u64 {
        clock.advance(HOUR / 1_000);
        at_once(limiter.scope("user", user).check("org")).unwrap();
    }
    assert!((1_000..1_200).contains(&store.stats().keys), "{:?}", store.stats());
    assert_eq!(store.stats().evictions, 0);
}
