//! Which keys a full store forgets.

use super::*;

#[test]
fn flood_of_new_keys_frees_nobody() {
    // One shard, and several.
    for (room, flood) in [(100, 10_000), (20_000, 60_000)] {
        let (clock, store) = (ManualClock::new(), room_for(room));
        let limiter = ten_an_hour(&clock, &store);
        let guarded =
            lockout(&clock, 3).store(store.clone()).build().unwrap().layer(Api::default());
        assert_eq!((passes(&limiter, "exhausted", 11), passes(&limiter, "busy", 9)), (10, 9));
        assert_eq!(guarded.statuses([(); 3].map(|()| keyed("wrong"))), [401; 3]);

        use_each(&limiter, "flood", flood, 1);
        (0..200).for_each(|n| {
            assert_eq!(guarded.status(keyed("wrong").peer(&format!("198.51.100.{n}"))), 401)
        });

        assert_eq!((passes(&limiter, "exhausted", 1), passes(&limiter, "busy", 9)), (0, 1));
        assert_eq!(guarded.status(keyed("valid")), 429);
        assert_eq!(passes(&limiter, "newcomer", 11), 10);
        let stats = store.stats();
        assert!((room * 9 / 10..=room).contains(&stats.keys), "{stats:?}");
        assert_eq!(stats.keys + stats.evictions as usize, flood + 204);
    }
}

#[test]
fn newcomers_to_a_full_store_are_limited() {
    for uses in [2, 10] {
        let limiter = ten_an_hour(&ManualClock::new(), &room_for(100));
        use_each(&limiter, "old", 100, uses);
        let admitted: usize =
            (0..10_000).map(|turn| passes(&limiter, ["a", "b"][turn % 2], 1)).sum();
        assert_eq!(admitted, 20);
    }
}

#[test]
fn store_forgets_nothing_until_it_is_full() {
    let store = room_for(40_000);
    use_each(&ten_an_hour(&ManualClock::new(), &store), "key", 40_000, 1);
    assert_eq!((store.stats().keys, store.stats().evictions), (40_000, 0));
}

#[test]
fn expired_keys_go_before_live_ones() {
    let (clock, store) = (ManualClock::new(), room_for(100));
    let limiter = ten_an_hour(&clock, &store);
    use_each(&limiter, "expired", 50, 10);
    clock.advance(HOUR - SECOND);
    use_each(&limiter, "live", 50, 1);
    clock.advance(SECOND);
    use_each(&limiter, "new", 50, 1);
    assert_eq!((store.stats().keys, store.stats().evictions), (100, 0));
}

#[test]
fn exhausted_keys_go_last_and_soonest_ending_first() {
    let clock = ManualClock::new();
    let limiter = ten_an_hour(&clock, &room_for(20));
    assert_eq!(passes(&limiter, "first-in-last-out", 1), 1);
    for n in 0..18 {
        clock.advance(10 * SECOND);
        assert_eq!(passes(&limiter, &format!("key-{n}"), 10), 10);
        if n == 5 {
            assert_eq!(passes(&limiter, "light", 9), 9);
        }
    }
    assert_eq!(passes(&limiter, "first-in-last-out", 9), 9);

    assert_eq!(passes(&limiter, "new-1", 10), 10);
    assert_eq!((used(&limiter, "light")[0], used(&limiter, "key-0")[0]), (0, 10));
    assert_eq!(passes(&limiter, "new-2", 10), 10);
    assert_eq!(
        ["key-0", "key-1", "first-in-last-out"].map(|key| used(&limiter, key)[0]),
        [0, 10, 10]
    );
}

#[test]
fn smallest_store_still_limits_its_newest_key() {
    let limiter = ten_an_hour(&ManualClock::new(), &room_for(1));
    assert_eq!(["a", "b"].map(|key| passes(&limiter, key, 20)), [10, 10]);
}

#[test]
fn flood_frees_nobody_from_a_store_that_is_nearly_all_blocked() {
    let (clock, store) = (ManualClock::new(), room_for(320));
    let limiter = ten_an_hour(&clock, &store);
    // Hits at two times, so that these keys are larger than the flood's.
    for _ in 0..2 {
        use_each(&limiter, "exhausted", 285, 5);
        clock.advance(SECOND);
    }
    use_each(&limiter, "flood", 1_000, 1);
    assert!((0..285).all(|n| passes(&limiter, &format!("exhausted-{n}"), 1) == 0));
}

#[test]
fn address_with_more_failures_outlasts_a_flood_of_addresses_with_one() {
    let layer = lockout(&ManualClock::new(), 3).store(room_for(20)).build().unwrap();
    let api = layer.layer(Api::default());
    assert_eq!(api.statuses(["wrong"; 2].map(keyed)), [401; 2]);
    (0..200).for_each(|n| _ = api.ask(keyed("wrong").peer(&format!("198.51.100.{n}"))));
    assert_eq!(api.statuses(["wrong", "valid"].map(keyed)), [401, 429]);
}

#[test]
fn key_is_judged_by_the_limit_that_it_last_met() {
    let plan = |count| Plan::new().limit(SlidingWindow::new(count, HOUR));
    let limiter = Limiter::builder().policy(Policy::new(plan(10)).plan("small", plan(2)));
    let limiter = limiter.clock(&ManualClock::new()).store(room_for(20)).build().unwrap();
    assert_eq!((passes(&limiter, "a", 1), passes(&limiter.plan("small"), "a", 9)), (1, 1));
    use_each(&limiter, "heavier", 100, 5);
    assert_eq!(passes(&limiter.plan("small"), "a", 1), 0);
}

#[test]
fn newest_keys_go_first_if_they_have_expired_and_are_not_counted_as_evicted() {
    let (clock, store) = (ManualClock::new(), room_for(320));
    let lasting = ten_an_hour(&clock, &store);
    use_each(&lasting, "old", 317, 1);
    use_each(&limiter_in(&store, &clock, TokenBucket::new(1, SECOND)), "brief", 3, 1);
    clock.advance(SECOND);
    use_each(&lasting, "new", 1, 1);
    let stats = store.stats();
    assert_eq!(stats.keys + stats.evictions as usize, 317 + 1);
}

#[test]
fn refund_for_a_forgotten_key_takes_no_more_than_was_used_at_that_time() {
    for (pause, left) in [(Duration::ZERO, 1), (SECOND, 2)] {
        let clock = ManualClock::new();
        let limiter = limiter_in(&room_for(1), &clock, SlidingWindow::new(10, HOUR).metered());
        let permit = at_once(limiter.check_n("a", 5)).unwrap();
        assert_eq!(passes(&limiter, "takes-its-place", 1), 1);
        for pause in [pause, MINUTE] {
            clock.advance(pause);
            assert_eq!(passes(&limiter, "a", 1), 1);
        }
        permit.meter().add(0);
        drop(permit);
        assert_eq!(used(&limiter, "a"), [left]);
    }
}

#[test]
fn lock_that_has_just_ended_has_no_claim_over_a_used_key() {
    let (clock, store) = (ManualClock::new(), room_for(2));
    let layer = lockout(&clock, 1).cooldown(SECOND).store(store.clone()).build().unwrap();
    let limiter = ten_an_hour(&clock, &store);
    assert_eq!(passes(&limiter, "a", 5), 5);
    assert_eq!(layer.layer(Api::default()).status(keyed("wrong")), 401);
    clock.advance(SECOND);
    assert_eq!((passes(&limiter, "b", 1), used(&limiter, "a")), (1, vec![5]));
}
