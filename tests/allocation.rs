//! How much memory is really taken. A binary of its own, since it replaces the allocator.

#[expect(dead_code, reason = "shared with the other tests")]
#[path = "behaviour/support/mod.rs"]
mod support;

use allocation_counter::measure;
use tower::{Layer, Service};
use tower_quota::{
    Headers, Limit, Limiter, ManualClock, MemoryStore, Plan, Policy, SlidingWindow, TokenBucket,
};

use crate::support::*;

#[test]
fn a_million_keys_take_under_64_bytes_each() {
    let kinds: [Limit; 2] = [TokenBucket::new(5, HOUR).into(), SlidingWindow::new(5, HOUR).into()];
    for limit in kinds {
        let limiter = limiter(&ManualClock::new(), limit);
        let taken = measure(|| {
            (0..1_000_000).for_each(|key: u64| _ = at_once(limiter.check(key)).unwrap())
        });
        let stats = limiter.store().stats();
        assert_eq!(stats.keys, 1_000_000);
        assert!(taken.bytes_current <= 64_000_000, "{taken:?}");
        assert!(taken.bytes_current as usize <= stats.bytes, "{stats:?}");
    }
}

#[test]
fn key_of_any_length_takes_the_same_space() {
    let taken = |len| {
        let (limiter, key) =
            (limiter(&ManualClock::new(), SlidingWindow::new(5, HOUR)), "k".repeat(len));
        measure(|| assert_eq!(passes(&limiter, &key, 1), 1)).bytes_total
    };
    assert_eq!(taken(8), taken(1 << 20));
}

#[test]
fn full_window_is_bounded_whatever_its_limit_and_is_freed_when_it_expires() {
    for (limit, most) in [(100, 1 << 10), (10_000, 20 << 10), (1_000_000, 24 << 10)] {
        let clock = ManualClock::new();
        let limiter = limiter(&clock, SlidingWindow::new(limit, HOUR));
        let calls = limit.min(20_000);
        let taken = measure(|| {
            for _ in 0..calls {
                clock.advance(HOUR / (calls as u32 + 1));
                at_once(limiter.check_n("key", limit / calls)).unwrap();
            }
        });
        assert_eq!(passes(&limiter, "key", 1), 0);
        assert!(taken.bytes_current <= most, "{limit}: {taken:?}");

        clock.advance(HOUR);
        let freed = measure(|| _ = at_once(limiter.check_n("key", limit)).unwrap());
        assert!(taken.bytes_current + freed.bytes_current < 400, "{limit}: {freed:?}");
    }
}

#[test]
fn store_under_a_flood_holds_no_more_than_its_bytes() {
    let max_bytes = 1 << 20;
    let limiter = Limiter::builder()
        .limit(SlidingWindow::new(5, HOUR))
        .store(MemoryStore::new().max_bytes(max_bytes));
    let limiter = limiter.build().unwrap();
    let taken =
        measure(|| (0..60_000).for_each(|key: u64| _ = at_once(limiter.check(key)).unwrap()));
    assert!(limiter.store().stats().evictions > 0);
    assert!(taken.bytes_current as usize <= max_bytes, "{taken:?}");
}

#[test]
fn known_caller_is_admitted_without_allocating() {
    let clock = ManualClock::new();
    let limits = limits(&clock, SlidingWindow::new(5, HOUR))
        .limit(TokenBucket::new(5, HOUR))
        .headers(Headers::none());
    let layers = (lockout(&clock, 5).build().unwrap(), limits.build().unwrap());
    let mut api = layers.layer(Api::default());
    assert_eq!(api.status(keyed("a")), 200);

    let request = keyed("a");
    assert_eq!(
        measure(|| assert_eq!(at_once(api.call(request)).unwrap().status(), 200)).count_total,
        0
    );
}

#[test]
fn dropped_layers_and_finished_guesses_leave_nothing_behind() {
    let clock = ManualClock::new();
    let api = lockout(&clock, 5).build().unwrap().layer(Api::default());
    let churn = |round: u32| {
        for n in 0..2_000_u32 {
            let peer = std::net::Ipv4Addr::from_bits(round << 24 | n).to_string();
            assert_eq!(api.status(keyed("key").peer(&peer)), 200);
        }
        for _ in 0..200 {
            assert_eq!(
                limited(limits(&clock, SlidingWindow::new(5, HOUR))).status(keyed("a")),
                200
            );
        }
    };
    churn(1);
    assert!(measure(|| churn(2)).bytes_current < 2_000);
}

#[test]
fn endless_stream_of_reservations_takes_bounded_memory() {
    let limiter = limiter(&ManualClock::new(), TokenBucket::new(1_000_000, HOUR).metered());
    let permit = at_once(limiter.check("a")).unwrap();
    let meter = permit.meter();
    assert!(
        measure(|| (0..50_000).for_each(|_| at_once(meter.reserve(1)).unwrap())).bytes_max
            < 16 << 10
    );
}

#[cfg(feature = "client")]
#[test]
fn client_takes_bounded_memory_however_many_endpoints_refuse_it() {
    use tower::ServiceExt;

    let refuse = tower::service_fn(async |_| {
        http::Response::builder().status(429).header("retry-after", "50").body(String::new())
    });
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let client =
        tower_quota::client::PoliteLayer::builder().retries(0).build().unwrap().layer(refuse);
    let heap = allocation_counter::measure(|| {
        for user in 0..300_000 {
            let request = http::Request::get(format!("/users/{user}")).body(String::new()).unwrap();
            assert_eq!(runtime.block_on(client.clone().oneshot(request)).unwrap().status(), 429);
        }
    });
    assert!(heap.bytes_max < 9 << 20, "{}", heap.bytes_max);
}

#[test]
fn store_never_holds_more_than_it_reports_as_it_grows_and_shrinks() {
    let clock = ManualClock::new();
    let limiter = Limiter::builder().limit(SlidingWindow::new(5, HOUR)).clock(&clock);
    let limiter = limiter.store(MemoryStore::new().max_keys(8_000)).build().unwrap();
    let mut taken = 0;
    let mut check = |key: u64| {
        taken += measure(|| _ = at_once(limiter.check(key))).bytes_current;
        assert!(taken as usize <= limiter.store().stats().bytes + 500, "{key}: {taken}");
    };
    for key in 0..5_000 {
        clock.advance(HOUR / 5_000);
        check(key);
    }
    for _ in 0..3_600 {
        clock.advance(SECOND);
        check(0);
    }
}

fn with_overrides(plan: &Plan, accounts: u64) -> Policy {
    (0..accounts)
        .fold(Policy::new(plan.clone()), |policy, key| policy.override_count(key, "hourly", 900))
}

#[test]
fn accounts_with_overrides_keep_nothing_outside_the_store_for_the_routes_that_they_visit() {
    let hourly = Plan::new().limit(SlidingWindow::new(1, HOUR).name("hourly"));
    let routes: Vec<_> = (0..200).map(|route| format!("GET /{route}")).collect();
    let per_route = || TokenBucket::new(900, HOUR).name("routes");
    let plan = routes.iter().fold(hourly, |plan, route| plan.route(route, per_route()));
    let limiter = Limiter::builder().policy(with_overrides(&plan, 200)).clock(&ManualClock::new());
    let limiter = limiter.build().unwrap();
    let taken = measure(|| {
        for route in &routes {
            (0..200_u64).for_each(|key| _ = at_once(limiter.route(route).check(key)).unwrap());
        }
    });
    let stats = limiter.store().stats();
    assert!(taken.bytes_current as usize <= stats.bytes + (16 << 10), "{taken:?} {stats:?}");
}

#[test]
fn overrides_are_freed_when_they_are_replaced() {
    let plan = Plan::new().limit(SlidingWindow::new(1, HOUR).name("hourly"));
    let limiter = Limiter::builder().policy(with_overrides(&plan, 0)).build().unwrap();
    let taken = measure(|| {
        limiter.replace(with_overrides(&plan, 100_000)).unwrap();
        assert!((0..5).all(|_| at_once(limiter.check(7_u64)).is_ok()));
        limiter.replace(with_overrides(&plan, 0)).unwrap();
    });
    assert!(taken.bytes_max > 1 << 20 && taken.bytes_current < 16 << 10, "{taken:?}");
}
