//! The memory store stays within its bounds, and forgets the right keys.

use std::time::Duration;

use tower::Layer;
use tower_quota::{
    Cause, Concurrency, Credits, Limit, Limiter, ManualClock, MemoryStore, SlidingWindow, Store,
    TokenBucket, TopUpError, UsageCap,
};

use crate::support::*;

fn room_for(keys: usize) -> Store {
    MemoryStore::new().max_keys(keys).into()
}

fn ten_an_hour(clock: &ManualClock, store: &Store) -> Limiter {
    Limiter::builder()
        .limit(SlidingWindow::new(10, HOUR))
        .clock(clock)
        .store(store.clone())
        .build()
        .unwrap()
}

fn use_each(limiter: &Limiter, prefix: &str, keys: usize, times: usize) {
    (0..keys).for_each(|n| assert_eq!(passes(limiter, &format!("{prefix}-{n}"), times), times));
}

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
    let limiter = Limiter::builder()
        .limit(SlidingWindow::new(10_000, HOUR))
        .clock(&clock)
        .store(store.clone())
        .build()
        .unwrap();
    for _ in 0..1_000 {
        use_each(&limiter, "key", 100, 1);
        clock.advance(SECOND);
        assert!(store.stats().bytes <= max_bytes);
    }
    assert!(store.stats().evictions > 0);
}

#[test]
fn layers_on_one_store_share_usage_only_by_name() {
    let (clock, store) = (ManualClock::new(), room_for(100));
    let builder = |limit| Limiter::builder().limit(limit).clock(&clock).store(store.clone());
    let hourly = |count| SlidingWindow::new(count, HOUR);
    for _ in 0..2 {
        assert_eq!(passes(&builder(hourly(10)).build().unwrap(), "a", 50), 10);
    }
    let named = |name, limit| builder(limit).name(name).build().unwrap();
    assert_eq!(passes(&named("api", hourly(10)), "a", 50), 10);
    assert_eq!(passes(&named("api", hourly(10)), "a", 50), 0);
    assert_eq!(passes(&named("other", hourly(10)), "a", 50), 10);

    // A new count keeps the usage, and a new period starts afresh.
    assert_eq!(passes(&named("api", hourly(20)), "a", 50), 10);
    assert_eq!(passes(&named("api", SlidingWindow::new(20, MINUTE)), "a", 50), 20);
    let lowered = at_once(named("api", hourly(5)).usage("a")).unwrap();
    assert_eq!(
        (lowered[0].used(), lowered[0].remaining(), lowered[0].reset_after()),
        (20, 0, Some(HOUR))
    );
}

#[test]
fn caps_credits_and_held_slots_are_never_forgotten() {
    let (clock, store) = (ManualClock::new(), room_for(100));
    let paid = Limiter::builder()
        .limit(UsageCap::monthly(5))
        .limit(Credits::new())
        .limit(Concurrency::new(2));
    let paid = paid.clock(&clock).store(store.clone()).build().unwrap();
    at_once(paid.top_up("a", "first", 10)).unwrap();
    let _held = at_once(paid.check("a")).unwrap();

    use_each(&ten_an_hour(&clock, &store), "flood", 2_000, 10);
    assert_eq!(used(&paid, "a"), [1, 1, 1]);
    assert!(!at_once(paid.top_up("a", "first", 10)).unwrap().is_new);
    assert!(store.stats().keys <= 100);
}

#[test]
fn without_room_a_new_cap_or_slot_gets_503_and_rate_limits_go_on() {
    let kinds: [Limit; 2] = [UsageCap::monthly(5).into(), Concurrency::new(5).into()];
    for limit in kinds {
        let (clock, store) = (ManualClock::new(), room_for(100));
        let layer = limits(&clock, limit).store(store.clone()).build().unwrap();
        let (api, limiter) = (layer.layer(Api::default()), layer.limiter());
        let permits: Vec<_> = (0..90).map(|key| at_once(limiter.check(key)).unwrap()).collect();

        let reply = api.ask(keyed("new"));
        assert_eq!(reply.refusal(), (503, "LIMITER_UNAVAILABLE".into()));
        assert_eq!((reply.retry_after(), reply.remaining()), (Some(1), None));
        let grpc = api.ask(keyed("new").header("content-type", "application/grpc"));
        assert_eq!(grpc.number("grpc-status"), Some(14));
        assert_eq!(api.status(keyed("7")), 200);

        let rate = ten_an_hour(&clock, &store);
        use_each(&rate, "flood", 500, 1);
        assert_eq!((passes(&rate, "newcomer", 20), store.stats().keys <= 100), (10, true));

        // Room comes back as slots are freed and months are over.
        drop(permits);
        clock.advance(70 * DAY);
        assert_eq!(api.status(keyed("new")), 200);
    }
}

#[test]
fn top_up_without_room_fails_whole() {
    let limiter = Limiter::builder().limit(Credits::new()).store(room_for(4)).build().unwrap();
    let top_up = |key| at_once(limiter.top_up(key, "first", 10));
    assert!(top_up("a").is_ok() && top_up("b").is_ok());
    assert!(
        matches!(top_up("c"), Err(TopUpError::Store(error)) if error.to_string().contains("max_keys"))
    );
    assert_eq!(at_once(limiter.check("c")).unwrap_err().cause(), Cause::InsufficientCredits);
}

#[test]
fn bytes_are_bounded_when_the_newest_keys_are_the_largest() {
    let (clock, max_bytes) = (ManualClock::new(), 256 << 10);
    let store = Store::from(MemoryStore::new().max_bytes(max_bytes));
    let build = |limit: Limit| {
        Limiter::builder().limit(limit).clock(&clock).store(store.clone()).build().unwrap()
    };
    use_each(&build(UsageCap::monthly(5).into()), "pinned", 3_000, 1);
    let windows = build(SlidingWindow::new(10_000, HOUR).into());
    for _ in 0..300 {
        use_each(&windows, "busy", 50, 1);
        clock.advance(SECOND);
        assert!(store.stats().bytes <= max_bytes);
    }
}
