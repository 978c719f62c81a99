//! Caps, credits and held slots, which a full store must keep.

use super::*;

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

    let rate = ten_an_hour(&clock, &store);
    (0..2_000).for_each(|key: u64| drop(at_once(rate.check_n(key, 10))));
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
        assert!((8..=10).contains(&passes(&rate, "newcomer", 20)) && store.stats().keys <= 100);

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
fn freed_slot_makes_room_at_once() {
    let (clock, store) = (ManualClock::new(), room_for(100));
    let limiter = Limiter::builder().limit(SlidingWindow::new(9, HOUR)).limit(Concurrency::new(1));
    let limiter = limiter.clock(&clock).store(store.clone()).build().unwrap();
    let mut permits: Vec<_> = (0..90).map(|key| at_once(limiter.check(key)).unwrap()).collect();
    for key in 90..100 {
        assert_eq!(at_once(limiter.check(key)).unwrap_err().cause(), Cause::Unavailable);
        permits.remove(0);
        permits.push(at_once(limiter.check(key)).unwrap());
    }
    assert!(
        (10..100).all(|key| at_once(limiter.check(key)).unwrap_err().cause() == Cause::Concurrency)
    );
}

#[test]
fn customers_of_a_full_store_are_served_by_the_caps_that_they_have() {
    let (clock, store) = (ManualClock::new(), room_for(100));
    use_each(&capped(&store, &clock, Plan::new()), "customer", 90, 1);
    let with_window = capped(&store, &clock, Plan::new().limit(SlidingWindow::new(9, HOUR)));
    assert_eq!((passes(&with_window, "customer-0", 9), passes(&with_window, "new", 1)), (4, 0));
}

fn capped(store: &Store, clock: &ManualClock, plan: Plan) -> Limiter {
    let policy = Policy::new(plan.limit(UsageCap::monthly(5)));
    Limiter::builder().policy(policy).name("api").clock(clock).store(store.clone()).build().unwrap()
}

#[test]
fn keys_keep_their_own_usage_when_freed_slots_are_cleared_from_under_them() {
    let (clock, store) = (ManualClock::new(), room_for(100));
    let slots = limiter_in(&store, &clock, Concurrency::new(1));
    use_each(&slots, "done", 89, 1);
    assert_eq!(passes(&capped(&store, &clock, Plan::new()), "customer", 2), 2);
    let with_slots = capped(&store, &clock, Plan::new().limit(Concurrency::new(1)));
    assert_eq!(passes(&with_slots, "customer", 9), 3);
}

#[test]
fn overdrafts_are_kept_in_a_store_that_has_nothing_to_forget() {
    let (clock, store) = (ManualClock::new(), room_for(2));
    let limiter = limiter_in(&store, &clock, Credits::new().metered());
    let meters = (0..9).map(|key| {
        clock.advance(MINUTE);
        at_once(limiter.check_n(key, 0)).unwrap().meter()
    });
    meters.collect::<Vec<_>>().iter().for_each(|meter| meter.add(3));
    assert!((0..9).all(|key| at_once(limiter.usage(key)).unwrap()[0].overdraft() == 3));
}

#[test]
fn finished_periods_make_room_for_new_visitors() {
    let (clock, store) = (ManualClock::new(), room_for(20_000));
    let limiter = limiter_in(&store, &clock, UsageCap::daily(1));
    for day in 0..40 {
        use_each(&limiter, &format!("day-{day}"), 1_200, 1);
        assert_eq!(passes(&limiter, &format!("day-{day}-0"), 1), 0);
        clock.advance(DAY);
    }
}

#[test]
fn many_top_up_ids_on_one_key_are_all_remembered_through_sweeps() {
    let (clock, store) = (ManualClock::new(), Store::from(MemoryStore::new()));
    let limiter = limiter_in(&store, &clock, Credits::new());
    for id in 0..100_000 {
        assert!(at_once(limiter.top_up("a", &id.to_string(), 2)).unwrap().is_new);
        assert_eq!(passes(&limiter, "a", 1), 1);
        clock.advance(SECOND);
    }
    let again = at_once(limiter.top_up("a", "0", 2)).unwrap();
    assert_eq!((again.is_new, again.balance), (false, 100_000));
}
