//! Accounts with counts of their own.

use std::time::Duration;

use tower::Layer;
use tower_quota::{
    Concurrency, Credits, FixedWindow, Headers, Key, Limit, Limiter, ManualClock, Plan, Policy,
    RateLimitLayer, SlidingWindow, TokenBucket, UsageCap,
};

use crate::support::*;

fn layer(policy: Policy) -> RateLimitLayer {
    let layer = RateLimitLayer::builder(Key::header("x-api-key")).policy(policy);
    let layer = layer.plan_by(|request| request.extensions().get().copied());
    layer.headers(Headers::ietf()).clock(&ManualClock::new()).in_store().build().unwrap()
}

fn hourly(count: u64) -> Plan {
    Plan::new().limit(SlidingWindow::new(count, HOUR).name("hourly"))
}

#[test]
fn override_is_one_accounts_in_every_plan_and_on_every_route() {
    let pro = hourly(20).route("GET /search", FixedWindow::new(2, HOUR));
    let policy = Policy::new(hourly(3)).plan("pro", pro).plan("staff", Plan::unlimited());
    let policy = policy.override_count("acme", "hourly", 8).override_count(7, "hourly", 0);
    let layer = layer(policy.override_count("acme", "GET /search fixed-3600s", 4));
    let api = layer.layer(Api::default());

    assert_eq!([api.admits(9, keyed("other")), api.admits(9, keyed("7"))], [3, 0]);
    assert_eq!(api.admits(9, keyed("more").extension("pro").to("GET /search")), 2);
    assert_eq!(api.admits(9, keyed("acme").extension("pro").to("GET /search")), 4);
    assert_eq!(api.ask(keyed("acme")).header("ratelimit-policy"), Some(r#""hourly";q=8;w=3600"#));
    assert_eq!(passes(&layer.limiter().plan("pro"), "acme", 9), 3);
    assert_eq!(api.admits(9, keyed("acme").extension("staff")), 9);

    let limits = |key| {
        at_once(layer.limiter().plan("pro").usage(key))
            .unwrap()
            .iter()
            .map(|it| it.limit())
            .collect::<Vec<_>>()
    };
    assert_eq!([limits("acme"), limits("other")], [[8, 4], [20, 2]]);
}

#[test]
fn usage_carries_over_when_an_override_comes_and_goes() {
    let layer = layer(Policy::new(hourly(10)));
    let (api, limiter) = (layer.layer(Api::default()), layer.limiter());
    assert_eq!(api.admits(50, keyed("acme")), 10);
    limiter.replace(Policy::new(hourly(10)).override_count("acme", "hourly", 25)).unwrap();
    assert_eq!(api.admits(50, keyed("acme")), 15);
    limiter.replace(Policy::new(hourly(27))).unwrap();
    assert_eq!(api.admits(50, keyed("acme")), 2);
}

#[test]
fn every_kind_with_a_count_can_be_overridden() {
    let odd_period = HOUR + Duration::from_nanos(1);
    let limits: [Limit; 6] = [
        TokenBucket::new(0, HOUR).name("it").into(),
        TokenBucket::new(2, HOUR).name("it").into(),
        TokenBucket::new(2, odd_period / 1_000).name("it").into(),
        FixedWindow::new(2, HOUR).name("it").into(),
        UsageCap::monthly(2).name("it").into(),
        Concurrency::new(2).name("it").into(),
    ];
    for limit in limits {
        let limiter =
            layer(Policy::new(Plan::new().limit(limit)).override_count("acme", "it", 5)).limiter();
        let held: Vec<_> = (0..9).filter_map(|_| at_once(limiter.check("acme")).ok()).collect();
        assert_eq!(held.len(), 5);
    }
}

#[test]
fn buckets_rate_and_burst_change_together() {
    for period in [SECOND, SECOND + Duration::from_nanos(1)] {
        let (clock, bucket) =
            (ManualClock::new(), TokenBucket::new(10, period).burst(30).name("it"));
        let policy = Policy::new(Plan::new().limit(bucket)).override_count("acme", "it", 25);
        let limiter = Limiter::builder().policy(policy).clock(&clock).in_store().build().unwrap();
        assert_eq!(passes(&limiter, "acme", 100), 75);
        clock.advance(SECOND + Duration::from_micros(1));
        assert_eq!(passes(&limiter, "acme", 100), 25);
    }
}

#[test]
fn inner_refusal_is_refunded_to_an_overridden_limit() {
    let outer = layer(Policy::new(hourly(1)).override_count("acme", "hourly", 5));
    let api = (&outer, layer(Policy::new(hourly(2)))).layer(Api::default());
    assert_eq!((api.admits(9, keyed("acme")), used(&outer.limiter(), "acme")), (2, vec![2]));
}

#[test]
fn bad_override_is_named_without_its_account() {
    let policy = || Policy::new(hourly(1).limit(Credits::new()));
    let limiter = layer(policy()).limiter();
    for (policy, cause) in [
        (policy().override_count("s3cr3t", "daily", 5), r#"called "daily"; there are ["hourly"]"#),
        (policy().override_count("s3cr3t", "credits", 5), r#"called "credits""#),
        (policy().override_count("s3cr3t", "hourly", u64::MAX), "is more than"),
        (policy().override_count("", "hourly", 5), "empty account"),
        (
            policy().override_count("s3cr3t", "hourly", 5).override_count("s3cr3t", "hourly", 6),
            "has two",
        ),
    ] {
        let shown = format!("{policy:?} {}", limiter.replace(policy.clone()).unwrap_err());
        assert!(shown.contains(cause) && !shown.contains("s3cr3t"), "{shown}");
    }
}

#[test]
fn override_that_can_never_match_the_layers_key_is_an_error() {
    let pair = || tower_quota::Key::header("x-api-key").and(tower_quota::Key::header("x-user"));
    let policy = Policy::new(hourly(1)).override_count("a", "hourly", 5);
    let error = RateLimitLayer::builder(pair()).policy(policy).build().unwrap_err();
    assert!(error.to_string().contains("override"), "{error}");

    let policy = Policy::new(hourly(1)).override_count(("a", "ann"), "hourly", 5);
    let api = limited(RateLimitLayer::builder(pair()).policy(policy).in_store());
    assert_eq!(api.admits(9, keyed("a").header("x-user", "ann")), 5);
}

#[test]
fn burst_that_grows_with_an_override_stops_at_the_largest_count() {
    let plan = Plan::new().limit(TokenBucket::new(1, SECOND).burst(1_000).name("burst"));
    let limiter = layer(Policy::new(plan).override_count("a", "burst", MAX_COUNT)).limiter();
    assert_eq!(at_once(limiter.usage("a")).unwrap()[0].remaining(), MAX_COUNT);
}
