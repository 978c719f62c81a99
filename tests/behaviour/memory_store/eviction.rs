//! A full store gives no allowance back, and refuses little that it need not.

use super::*;

fn rate_limits(count: u64) -> [Limit; 3] {
    [
        SlidingWindow::new(count, HOUR).into(),
        TokenBucket::new(count, HOUR).into(),
        FixedWindow::new(count, HOUR).into(),
    ]
}

/// Returns the most that any of 200 new keys is taken to have used.
fn cost_to_newcomers(limiter: &Limiter) -> u64 {
    (0..200).map(|n| used(limiter, &format!("newcomer-{n}"))[0]).max().unwrap()
}

#[test]
fn flood_of_five_times_the_store_frees_nobody_and_costs_a_newcomer_under_a_hundredth() {
    // The first has one shard and the fewest bytes. In the others, heavy keys leave the flood little room.
    let stores = [(2_000, 256 << 10, 0), (2_000, 256 << 10, 1_990), (20_000, 2 << 20, 19_900)];
    for (limit, (room, bytes, heavy)) in
        rate_limits(10_000).into_iter().flat_map(|it| stores.map(|store| (it.clone(), store)))
    {
        let (clock, store) =
            (ManualClock::new(), Store::from(MemoryStore::new().max_keys(room).max_bytes(bytes)));
        let limiter = limiter_in(&store, &clock, limit);
        let guarded =
            lockout(&clock, 1).store(store.clone()).build().unwrap().layer(Api::default());
        assert_eq!(guarded.status(keyed("wrong")), 401);
        assert!(at_once(limiter.check_n("exhausted", 10_000)).is_ok());
        (0..heavy).for_each(|key: u64| drop(at_once(limiter.check_n(key, 50)).unwrap()));

        use_each(&limiter, "flood", 5 * room, 1);
        assert_eq!((passes(&limiter, "exhausted", 1), guarded.status(keyed("valid"))), (0, 429));
        assert!(cost_to_newcomers(&limiter) <= 100, "{}", cost_to_newcomers(&limiter));
        let stats = store.stats();
        assert!(
            stats.keys <= room && stats.bytes <= bytes && stats.evictions >= 4 * room as u64,
            "{stats:?}"
        );
    }
}

#[test]
fn forgotten_key_gets_its_allowance_back_on_time_and_no_sooner() {
    for limit in rate_limits(10) {
        let (clock, store) = (ManualClock::new(), room_for(1));
        let limiter = limiter_in(&store, &clock, limit);
        assert_eq!(["a", "b", "c"].map(|key| passes(&limiter, key, 20)), [10; 3]);
        clock.advance(MINUTE);
        let wait = at_once(limiter.check_n("b", 10)).unwrap_err().retry_after().unwrap();
        assert!((59 * MINUTE..=HOUR).contains(&wait));
        clock.advance(59 * MINUTE - MILLISECOND);
        assert!(at_once(limiter.check_n("b", 10)).is_err());
        clock.advance(MILLISECOND);
        assert!(at_once(limiter.check_n("b", 10)).is_ok());
    }
}

#[test]
fn what_one_limit_forgot_costs_another_nothing_and_a_reset_clears_it() {
    let (clock, store) =
        (ManualClock::new(), Store::from(MemoryStore::new().max_keys(10).max_bytes(256 << 10)));
    let tokens = limiter_in(&store, &clock, SlidingWindow::new(1_000_000, HOUR));
    (0..5_000).for_each(|key: u64| drop(at_once(tokens.check_n(key, 1_000))));
    assert_eq!(cost_to_newcomers(&ten_an_hour(&clock, &store)), 0);

    let (clock, store) = (ManualClock::new(), room_for(3));
    let limiter = ten_an_hour(&clock, &store);
    use_each(&limiter, "heavy", 3, 10);
    assert_eq!(passes(&limiter, "forgotten", 5), 5);
    clock.advance(SECOND);
    use_each(&limiter, "later", 3, 10);
    clock.advance(HOUR - 2 * SECOND);
    at_once(limiter.reset("forgotten")).unwrap();
    assert_eq!(passes(&limiter, "forgotten", 20), 10);
}

/// Each customer asks for `tries` calls, spread over the hour. Returns the least and most admitted.
fn admitted_in_an_hour(store: MemoryStore, customers: u64, limit: u64, tries: u32) -> (u64, u64) {
    let (clock, store) = (ManualClock::new(), Store::from(store));
    let limiter = limiter_in(&store, &clock, SlidingWindow::new(limit, HOUR));
    let mut admitted = vec![0; customers as usize];
    for _ in 0..tries {
        for (customer, count) in (0..customers).zip(&mut admitted) {
            *count += u64::from(at_once(limiter.check(customer)).is_ok());
        }
        clock.advance(HOUR / tries);
    }
    assert_eq!(store.stats().evictions, 0);
    (*admitted.iter().min().unwrap(), *admitted.iter().max().unwrap())
}

/// `CUSTOMERS=130000` runs the default store's own figure, which takes minutes in a release build.
#[test]
fn customers_with_two_kilobytes_each_get_exactly_their_limit() {
    let customers = std::env::var("CUSTOMERS").map_or(130, |count| count.parse().unwrap());
    let store = MemoryStore::new().max_bytes(((256 << 20) * customers / 130_000) as usize);
    let tries = std::env::var("TRIES").map_or(12_000, |count| count.parse().unwrap());
    assert_eq!(admitted_in_an_hour(store, customers, 10_000, tries), (10_000, 10_000));
}

#[test]
fn coarse_window_keeps_serving_a_steady_customer_and_never_admits_one_more() {
    let (clock, store) = (ManualClock::new(), Store::from(MemoryStore::new().max_bytes(256 << 10)));
    let limiter = limiter_in(&store, &clock, SlidingWindow::new(900, HOUR));
    let mut hits = vec![Vec::new(); 130];
    for step in 0..3 * 1_200 {
        for (customer, hits) in hits.iter_mut().enumerate() {
            hits.extend(at_once(limiter.check(customer)).is_ok().then_some(step));
        }
        clock.advance(3 * SECOND);
    }
    for hits in hits {
        assert!(hits.windows(901).all(|run| run[900] - run[0] >= 1_200));
        assert!(hits.len() >= 3 * 900 * 97 / 100, "{}", hits.len());
    }
}

#[test]
fn locks_outlast_a_flood_in_a_store_that_is_nine_tenths_balances() {
    let (clock, store) = (ManualClock::new(), room_for(20_000));
    let credits = limiter_in(&store, &clock, Credits::new());
    assert_eq!(
        (0..).take_while(|&key: &u64| at_once(credits.top_up(key, "first", 1)).is_ok()).count(),
        9_000
    );
    let locks = lockout(&clock, 1).store(store.clone()).build().unwrap().locks();
    (0..1_000).for_each(|n| at_once(locks.set(IpAddr::V4(n.into()), HOUR)).unwrap());

    use_each(&limiter_in(&store, &clock, SlidingWindow::new(10_000, HOUR)), "flood", 240_000, 1);
    assert_eq!(at_once(locks.list()).unwrap().len(), 1_000);
}

#[test]
fn store_that_is_full_of_locks_can_still_lock_a_newcomer() {
    let (clock, store) = (ManualClock::new(), room_for(100));
    let layer = lockout(&clock, 3).store(store.clone()).build().unwrap();
    (0..100)
        .for_each(|n| at_once(layer.locks().set(IpAddr::V4(n.into()), (n + 1) * HOUR)).unwrap());
    assert_eq!(layer.layer(Api::default()).statuses(["wrong"; 4].map(keyed)), [401, 401, 401, 429]);
    let locks = at_once(layer.locks().list()).unwrap();
    assert!(locks.len() >= 97 && locks.iter().any(|lock| lock.remaining == 100 * HOUR));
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
    (0..1_000).for_each(|key: u64| drop(at_once(limiter.check(key))));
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
fn refund_for_a_forgotten_key_takes_no_more_than_was_charged() {
    for (pause, left) in [(Duration::ZERO, 2), (SECOND, 2)] {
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
