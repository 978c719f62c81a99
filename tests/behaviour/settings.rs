//! A setting that makes no sense fails `build()`, by name.

use std::{fmt::Debug, time::Duration};

use http::StatusCode;
use tower_quota::{
    BuildError, Cause, ClientIp, Concurrency, Credits, FixedWindow, Key, Limit, Limiter,
    LockoutLayer, ManualClock, MemoryStore, Plan, Policy, RateLimitLayer, Replies, RequestIdLayer,
    SlidingWindow, Store, TokenBucket, UsageCap,
};

use crate::support::*;

#[track_caller]
fn assert_names(result: Result<impl Debug, BuildError>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}

fn build(limit: impl Into<Limit>) -> Result<Limiter, BuildError> {
    Limiter::builder().limit(limit).build()
}

#[test]
fn bad_limits() {
    for period in [Duration::ZERO, Duration::MAX, 367 * 24 * HOUR] {
        assert_names(build(SlidingWindow::new(1, period)), "SlidingWindow window");
        assert_names(build(TokenBucket::new(1, period)), "TokenBucket period");
    }
    assert_names(build(SlidingWindow::new(u64::MAX, HOUR)), "SlidingWindow limit");
    assert_names(build(TokenBucket::new(u64::MAX, HOUR)), "TokenBucket count");
    assert_names(build(TokenBucket::new(1, HOUR).burst(u64::MAX)), "TokenBucket burst");
    assert_names(build(TokenBucket::new(1, HOUR).burst(1_000_000)), "century");
    assert_names(
        build(TokenBucket::new(1, 24 * HOUR + Duration::from_nanos(1))),
        "whole microseconds",
    );
    assert_names(Limiter::builder().build(), "invalid limit:");
}

#[test]
fn bad_names() {
    for name in ["", "two words", "quote\"", "naïve", &"x".repeat(65)] {
        assert_names(build(SlidingWindow::new(1, HOUR).name(name)), "invalid limit name");
        assert_names(once_for(Key::global()).name(name).build(), "invalid name");
    }
    let with_second = |limit: SlidingWindow| once_for(Key::global()).limit(limit).build();
    assert_names(
        with_second(SlidingWindow::new(5, HOUR)),
        "two limits are called \"window-3600s\"",
    );
    assert_names(with_second(SlidingWindow::new(5, MINUTE).name("WINDOW-3600s")), "two limits");
    assert!(with_second(SlidingWindow::new(5, HOUR).name("other")).is_ok());
}

#[test]
fn bad_keys() {
    let cases = [
        (Key::header("x api key"), "Key::header"),
        (Key::bearer().or(Key::query("")), "Key::query"),
        (Key::bearer().loggable(), "Key::loggable"),
        (Key::global().and(Key::header("x-api-key")).loggable(), "Key::loggable"),
        (Key::route_in(["/users/:id"]), "`{id}`"),
        (Key::any_of([]), "Key::any_of"),
        (Key::any_of([Key::bearer(), Key::global()]), "Key::any_of"),
        (Key::route_in(["users"]), "Key::route_in: \"users\""),
        (Key::route_in(["/a/{id"]), "Key::route_in: \"/a/{id\""),
        (Key::route_in(["GET /a/{x}", "HEAD /a/{y}"]), "Key::route_in: \"GET /a/{y}\""),
    ];
    for (key, words) in cases {
        assert_names(once_for(key.clone()).build(), words);
        assert_names(LockoutLayer::builder(ClientIp::peer()).credential(key).build(), words);
    }
}

#[test]
fn bad_addresses() {
    let proxy = || ClientIp::behind(["10.0.0.0/8"]);
    let cases = [
        (ClientIp::behind(["10.0.0.0/33"]), "ClientIp::behind: \"10.0.0.0/33\""),
        (ClientIp::behind([""; 0]), "ClientIp::peer()"),
        (ClientIp::behind(["0.0.0.0/0"]), "trusting every address"),
        (ClientIp::peer().header("x-real-ip"), "ClientIp::header"),
        (ClientIp::peer().ipv6_prefix(129), "ClientIp::ipv6_prefix"),
        (proxy().ipv6_prefix(0), "ClientIp::ipv6_prefix"),
        (proxy().hops(0), "ClientIp::hops"),
        (proxy().hops(2).header("x-real-ip"), "ClientIp::hops"),
        (proxy().header("not a name"), "ClientIp::header"),
    ];
    for (client_ip, words) in cases {
        assert_names(LockoutLayer::builder(client_ip.clone()).build(), words);
        assert_names(once_for(Key::client_ip(client_ip)).build(), words);
    }
    assert_names(
        LockoutLayer::builder(proxy()).exempt_addresses(["office"]).build(),
        "exempt_addresses: \"office\"",
    );
    assert_names(once_for(Key::bearer()).exempt_addresses(["10.0.0.1"]).build(), ".client_ip(..)");
}

#[test]
fn bad_lockouts() {
    let lockout = || LockoutLayer::builder(ClientIp::peer());
    assert_names(lockout().failures(0, MINUTE).build(), "failures count");
    assert_names(lockout().failures(5, Duration::ZERO).build(), "failures window");
    assert_names(lockout().cooldown(Duration::ZERO).build(), "invalid cooldown");
    assert_names(lockout().cooldown(Duration::MAX).build(), "invalid cooldown");
    assert_names(lockout().auth_time(Duration::ZERO).build(), "invalid auth_time");
    assert_names(lockout().double_cooldown_up_to(SECOND).build(), "double_cooldown_up_to");
}

#[test]
fn bad_replies_and_stores() {
    let limits = || once_for(Key::global());
    assert_names(
        limits().replies(Replies::new().type_base("a \"b\"")).build(),
        "Replies::type_base",
    );
    let success = Replies::new().status(Cause::RateLimit, StatusCode::OK);
    assert_names(limits().replies(success).build(), "Replies::status");
    assert_names(
        limits().replies(Replies::new().body("a\nb", |_| Some(""))).build(),
        "Replies::body",
    );
    assert_names(limits().store(MemoryStore::new().max_keys(0)).build(), "max_keys");
    assert_names(limits().store(MemoryStore::new().max_bytes(1_000)).build(), "max_bytes");

    let store = Store::from(MemoryStore::new());
    limits().store(store.clone()).build().unwrap();
    assert_names(limits().store(store).clock(&ManualClock::new()).build(), "invalid clock");
}

#[test]
fn layers_can_be_kept_and_shared_without_type_parameters() {
    fn shareable<T: Clone + Debug + Send + Sync + 'static>() {}
    shareable::<(RateLimitLayer, LockoutLayer, RequestIdLayer, Limiter, tower_quota::Refusal)>();
}

#[test]
fn bad_paid_limits() {
    assert_names(build(FixedWindow::new(1, Duration::ZERO)), "FixedWindow window");
    assert_names(build(FixedWindow::new(u64::MAX, HOUR)), "FixedWindow limit");
    assert_names(build(Concurrency::new(u64::MAX)), "Concurrency limit");
    assert_names(build(UsageCap::daily(u64::MAX)), "UsageCap cap");
    assert_names(
        build(UsageCap::daily(1).time_zone("Mars/Olympus")),
        "UsageCap::time_zone: \"Mars/Olympus\"",
    );
    for cap in [
        UsageCap::monthly(1).billing_day(0),
        UsageCap::monthly(1).billing_day(32),
        UsageCap::daily(1).billing_day(1),
    ] {
        assert_names(build(cap), "UsageCap::billing_day");
    }
    assert_names(build(FixedWindow::new(1, HOUR).refund_on([600])), "refund_on: 600");
}

#[test]
fn caps_and_credits_have_no_default_store() {
    assert_names(build(UsageCap::monthly(1)), "invalid store: a restart would erase \"cap-month\"");
    assert_names(build(Credits::new()), "invalid store: a restart would erase \"credits\"");
}

#[test]
fn bad_policies() {
    let window = || FixedWindow::new(1, HOUR);
    let plan = || Plan::new().limit(window());
    let cases = [
        (Policy::new(Plan::new()), "invalid limit: there is none"),
        (Policy::new(plan()).plan("pro", Plan::new()), "(in plan \"pro\")"),
        (
            Policy::new(plan()).plan("pro", plan()).plan("pro", plan()),
            "two plans are called \"pro\"",
        ),
        (Policy::new(plan().route("search", window())), "invalid route: \"search\""),
        (Policy::new(plan().route("GTE /search", window())), "not a standard method"),
        (Policy::new(plan().route("GET /search?q", window())), "no query"),
        (
            Policy::new(plan().route("/a/{x}", window()).route("/a/{y}", window())),
            "invalid route: \"/a/{y}\"",
        ),
        (
            Policy::new(plan().route("GET /a", window()).route("get  /a", window())),
            "(in route \"GET /a\")",
        ),
        (
            Policy::new(plan().route("GET /a", FixedWindow::new(1, Duration::ZERO))),
            "(in route \"GET /a\")",
        ),
        (
            Policy::new(
                Plan::new().limit(Credits::new()).route("/a", Credits::new().name("other")),
            ),
            "only one balance",
        ),
    ];
    for (policy, words) in cases {
        assert_names(Limiter::builder().policy(policy).store(MemoryStore::new()).build(), words);
    }
    assert_names(
        Limiter::builder().limit(window()).policy(Policy::new(plan())).build(),
        "invalid policy",
    );
    let unchosen = Policy::new(plan()).plan("pro", plan());
    assert_names(RateLimitLayer::builder(Key::global()).policy(unchosen).build(), ".plan_by(..)");
}
