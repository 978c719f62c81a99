//! Scopes, units and counts from the request, through the Layer, the handle and the meter.

use tower::Layer;
use tower_quota::{
    Allowance, Cause, Concurrency, Credits, FixedWindow, Headers, Key, Limit, Limiter, ManualClock,
    Plan, Policy, RateLimitBuilder, RateLimitLayer, RequestHead, SlidingWindow, StoreErrorKind,
    TokenBucket, TopUpError, UsageCap,
};

use crate::support::{in_flight::InFlight, *};

fn number(request: RequestHead<'_>, name: &str) -> Option<u64> {
    request.headers().get(name)?.to_str().ok()?.parse().ok()
}

fn builder(clock: &ManualClock) -> RateLimitBuilder {
    RateLimitLayer::builder(Key::header("x-api-key"))
        .scope("model", Key::header("x-model"))
        .scope("user", Key::header("x-user"))
        .unit("tokens", |request| number(request, "x-tokens").unwrap_or(1))
        .unit("cents", |_| 1)
        .count_by(|request, limit| number(request, &format!("x-count-{limit}")))
        .clock(clock)
        .in_store()
}

fn layer<const N: usize>(limits: [Limit; N]) -> RateLimitLayer {
    limits.into_iter().fold(builder(&ManualClock::new()), RateLimitBuilder::limit).build().unwrap()
}

fn window(name: &str, count: u64) -> SlidingWindow {
    SlidingWindow::new(count, MINUTE).name(name)
}

fn costing(tokens: u64) -> Req {
    keyed("a").header("x-tokens", tokens.to_string())
}

#[test]
fn values_count_apart_within_a_key_and_never_across_keys_or_scopes() {
    let limit = window("pair", 1).each("model").each("user");
    let api = layer([limit.into()]).layer(Api::default());
    let calls = [
        ("a", "x", "y"),
        ("a", "y", "x"),
        ("b", "x", "y"),
        ("a", "x", "x"),
        ("a", "y", "y"),
        ("a", "xy", ""),
    ];
    for (key, model, user) in calls {
        assert_eq!(api.admits(3, keyed(key).header("x-model", model).header("x-user", user)), 1);
    }
}

#[test]
fn missing_or_conflicting_value_is_treated_as_a_key_would_be() {
    let layer = layer([window("each", 2).each("model").into()]);
    let api = layer.layer(Api::default());
    assert_eq!(api.admits(3, keyed("a")), 2);
    assert_eq!((used(&layer.limiter(), "a"), api.admits(3, keyed("b"))), (vec![2], 2));
    assert_eq!(api.status(keyed("c").header("x-model", "x").header("x-model", "y")), 400);
    // No limit needs the user, so nothing is asked of it.
    assert_eq!(api.status(keyed("c").header("x-user", "x").header("x-user", "y")), 200);

    let unwired =
        builder(&ManualClock::new()).scope("team", Key::extension(|id: &u64| (*id).into()));
    assert_eq!(limited(unwired.limit(window("each", 2).each("team"))).status(keyed("a")), 500);
}

#[test]
fn request_that_is_too_large_takes_nothing_from_small_ones_even_for_a_moment() {
    let api = layer([window("requests", 30).into(), window("tokens", 1_000).unit("tokens").into()])
        .layer(Api::default());
    std::thread::scope(|threads| {
        for _ in 0..8 {
            threads.spawn(|| assert_eq!(api.admits(100, costing(2_000)), 0));
        }
        assert_eq!(api.admits(31, costing(10)), 30);
    });
}

#[test]
fn messages_refused_at_the_last_level_spend_nothing_at_the_first() {
    let limits =
        [window("org", 10), window("model", 10).each("model"), window("user", 0).each("user")];
    let limiter =
        layer(limits.map(Limit::from)).limiter().scope("model", "large").scope("user", 7_u64);
    for _ in 0..12 {
        let refusal = at_once(limiter.check("a")).unwrap_err();
        assert_eq!(
            refusal.allowance().map(|it| (it.name().to_owned(), it.remaining())),
            Some(("user".into(), 0))
        );
    }
    assert_eq!(used(&limiter, "a"), [0, 0, 0]);
}

#[test]
fn each_unit_is_metered_by_itself() {
    let layer = layer([
        window("requests", 9).metered().into(),
        window("tokens", 100).unit("tokens").metered().into(),
        Credits::new().unit("cents").metered().into(),
    ]);
    let limiter = layer.limiter();
    at_once(limiter.top_up("a", "first", 50)).unwrap();
    let meter = at_once(limiter.check("a")).unwrap().meter();
    meter.unit("tokens").add(40);
    assert_eq!(used(&limiter, "a"), [1, 40, 1]);

    let permit = at_once(limiter.check("a")).unwrap();
    assert_eq!(at_once(permit.meter().unit("cents").reserve(50)).unwrap_err().status(), 402);
    at_once(permit.meter().unit("tokens").reserve(60)).unwrap();
    permit.meter().unit("cents").add(3);
    drop(permit);
    assert_eq!(used(&limiter, "a"), [2, 100, 4]);
}

#[test]
fn refused_reservation_frees_the_other_units_only_if_the_request_fails() {
    for (status, expected) in [(200, [0, 50, 1]), (429, [0, 0, 0])] {
        let units = [
            window("tokens", 9).unit("tokens"),
            window("cents", 99).unit("cents"),
            window("requests", 9),
        ];
        let limiter = layer(units.map(|limit| limit.metered().into())).limiter();
        let permit = at_once(limiter.check("a")).unwrap();
        at_once(permit.meter().unit("cents").reserve(50)).unwrap();
        assert!(at_once(permit.meter().unit("tokens").reserve(10)).is_err());
        permit.finish(status.try_into().unwrap());
        assert_eq!(used(&limiter, "a"), expected);
    }
}

#[test]
fn handle_and_layer_share_each_value_and_a_cancelled_permit_gives_all_back() {
    let layer = layer([
        window("requests", 5).each("model").into(),
        TokenBucket::new(1_000, HOUR).each("model").unit("tokens").into(),
        UsageCap::daily(5).unit("cents").into(),
        Concurrency::new(2).each("model").into(),
    ]);
    assert_eq!(layer.layer(Api::default()).status(costing(100).header("x-model", "large")), 200);
    let large = layer.limiter().scope("model", "large");
    let permit = at_once(large.cost("tokens", 900).check("a")).unwrap();
    assert_eq!(used(&large, "a"), [2, 1_000, 2, 1]);
    permit.cancel();
    assert_eq!(used(&large, "a"), [1, 100, 1, 0]);
    assert_eq!(used(&large.scope("model", "small"), "a"), [0, 0, 1, 0]);

    at_once(large.scope("model", "small").reset("a")).unwrap();
    assert_eq!(used(&large, "a"), [1, 100, 0, 0]);

    let plain = limiter(&ManualClock::new(), window("plain", 1));
    at_once(plain.check("a")).unwrap().cancel();
    assert_eq!(passes(&plain, "a", 2), 1);
}

#[test]
fn balance_for_each_value_is_topped_up_only_by_naming_the_value() {
    let limiter = layer([Credits::new().each("user").into()]).limiter();
    let error = at_once(limiter.top_up("a", "first", 2)).unwrap_err();
    assert!(
        matches!(error, TopUpError::InvalidInput(_)) && error.to_string().contains("\"user\""),
        "{error}"
    );
    assert!(at_once(limiter.scope("user", "").top_up("a", "first", 2)).is_err());
    at_once(limiter.scope("user", "ann").top_up("a", "first", 2)).unwrap();
    assert_eq!(["bob", "ann"].map(|user| passes(&limiter.scope("user", user), "a", 5)), [0, 2]);
}

#[test]
fn count_from_the_request_comes_before_an_override() {
    let policy = Policy::new(Plan::new().limit(window("rate", 2))).override_count("a", "rate", 4);
    let layer = builder(&ManualClock::new()).policy(policy).build().unwrap();
    let api = layer.layer(Api::default());
    assert_eq!(api.admits(9, keyed("a").header("x-count-rate", "3")), 3);
    assert_eq!(api.admits(9, keyed("a")), 1);
    assert_eq!(api.ask(keyed("a").header("x-count-rate", "7")).trio(), Some((7, 2, 60)));
    assert_eq!(passes(&layer.limiter().count("rate", 8), "a", 9), 3);
}

#[test]
fn count_or_cost_of_nothing_or_everything_gives_nothing_back() {
    let kinds: [Limit; 4] = [
        SlidingWindow::new(10, HOUR).name("it").unit("tokens").into(),
        TokenBucket::new(10, HOUR).name("it").unit("tokens").into(),
        FixedWindow::new(10, HOUR).name("it").unit("tokens").into(),
        UsageCap::daily(10).name("it").unit("tokens").into(),
    ];
    for limit in kinds {
        let clock = ManualClock::new();
        let api = limited(builder(&clock).limit(limit));
        let status =
            |count: u64, cost| api.status(costing(cost).header("x-count-it", count.to_string()));
        assert_eq!(status(10, 6), 200);
        assert_eq!(
            [status(0, 1), status(0, u64::MAX), status(10, u64::MAX), status(u64::MAX, u64::MAX)],
            [429; 4]
        );
        clock.advance(SECOND);
        assert_eq!([status(10, 0), status(u64::MAX, 0)], [200; 2]);
        status(0, 0);
        assert_eq!(api.admits(9, costing(1)), 4);
        assert_eq!([status(u64::MAX, 1), status(10, 1)], [200, 429]);
    }
}

#[test]
fn unknown_name_fails_the_build_and_a_replacement() {
    let limiter = layer([window("rate", 1).into()]).limiter();
    for limit in [window("it", 1).each("modle"), window("it", 1).unit("modle")] {
        let built = builder(&ManualClock::new()).limit(limit.clone()).build().map(drop);
        for error in [built, limiter.replace(Policy::new(Plan::new().limit(limit)))] {
            assert!(error.unwrap_err().to_string().contains("\"modle\""));
        }
    }
    assert_eq!(passes(&limiter, "a", 2), 1);
    let twice = builder(&ManualClock::new()).unit("cents", |_| 2).limit(window("it", 1));
    assert!(twice.build().unwrap_err().to_string().contains("two are called \"cents\""));
}

#[test]
fn unknown_name_is_an_error_on_the_handle_and_the_meter() {
    let limiter = layer([window("tokens", 9).unit("tokens").metered().into()]).limiter();
    for handle in [limiter.scope("modle", "x"), limiter.cost("modle", 1), limiter.count("modle", 1)]
    {
        let refusal = at_once(handle.check("a")).unwrap_err();
        assert!(
            refusal.cause() == Cause::Misconfigured && refusal.to_string().contains("\"modle\"")
        );
        assert_eq!(at_once(handle.usage("a")).unwrap_err().kind(), StoreErrorKind::InvalidInput);
        assert_eq!(at_once(handle.reset("a")).unwrap_err().kind(), StoreErrorKind::InvalidInput);
    }
    let permit = at_once(limiter.check("a")).unwrap();
    let refusal = at_once(permit.meter().unit("token").reserve(1)).unwrap_err();
    assert!(refusal.status() == 500 && refusal.to_string().contains("\"token\""));
}

#[test]
fn limiter_without_a_layer_has_the_names_that_its_limits_use() {
    let limiter: Limiter =
        limiter(&ManualClock::new(), window("it", 10).each("queue").unit("rows"));
    for queue in ["mail", "print"] {
        assert_eq!(passes(&limiter.scope("queue", queue).cost("rows", 4), "a", 5), 2);
    }
}

#[test]
fn built_in_headers_keep_to_one_unit_and_the_body_names_the_limit() {
    let api = layer([window("tokens", 100).unit("tokens").into(), window("requests", 50).into()])
        .layer(Api::default());
    assert_eq!(api.ask(costing(99)).trio(), Some((50, 49, 60)));
    let reply = api.ask(costing(2));
    assert_eq!((reply.remaining(), reply.retry_after()), (Some(49), Some(60)));
    assert_eq!(reply.json()["limit"], "tokens");

    let only_tokens = layer([window("tokens", 100).unit("tokens").into()]).layer(Api::default());
    assert_eq!(only_tokens.ask(costing(99)).trio(), Some((100, 1, 60)));
}

#[test]
fn stacked_layers_keep_to_one_unit_whichever_is_tighter() {
    let requests = || layer([window("requests", 50).into()]);
    let tokens = |count| layer([window("tokens", count).unit("tokens").into()]);
    let cents = || layer([window("cents", 5).unit("cents").into()]);
    for (layers, limit) in [
        ([requests(), tokens(100), tokens(200)], 50),
        ([tokens(100), requests(), tokens(200)], 50),
        ([tokens(100), tokens(200), requests()], 50),
        ([tokens(100), cents(), tokens(200)], 100),
    ] {
        let api = <(_, _, _)>::from(layers).layer(Api::default());
        let limits = [1, 95].map(|tokens| api.ask(costing(tokens)).number("x-ratelimit-limit"));
        assert_eq!(limits, [Some(limit); 2]);
    }
}

#[test]
fn own_headers_see_every_enforced_limit_on_admissions_and_refusals() {
    let write = |allowances: &[Allowance], headers: &mut http::HeaderMap| {
        let each = allowances
            .iter()
            .map(|it| format!("{}={}", it.unit().unwrap_or("requests"), it.remaining()));
        headers.insert("x-left", each.collect::<Vec<_>>().join(" ").parse().unwrap());
    };
    let limits = builder(&ManualClock::new())
        .limit(window("requests", 5))
        .limit(window("tokens", 100).unit("tokens"))
        .limit(window("trial", 1).shadow());
    let api = limited(limits.headers(Headers::none()).headers_with(write));
    for status in [200, 429] {
        let reply = api.ask(costing(60));
        assert_eq!((reply.status, reply.header("x-left")), (status, Some("requests=4 tokens=40")));
        assert_eq!(reply.remaining(), None);
    }

    let outer = builder(&ManualClock::new()).limit(window("requests", 5)).headers_with(write);
    let api = (outer.build().unwrap(), layer([window("inner", 1).into()])).layer(Api::default());
    for status in [200, 429] {
        let reply = api.ask(keyed("a"));
        assert_eq!((reply.status, reply.header("x-left")), (status, Some("requests=4")));
    }
}

#[test]
fn refused_reservation_lists_its_limit_once_in_the_ietf_headers() {
    let layer = limits(&ManualClock::new(), window("tok", 10).metered())
        .headers(Headers::ietf())
        .build()
        .unwrap();
    let handler = tower::service_fn(async |request: Req| {
        let refusal = tower_quota::Meter::of(request.extensions()).reserve(11).await.unwrap_err();
        Ok::<http::Response<http_body_util::Full<bytes::Bytes>>, ()>(refusal.into())
    });
    let reply = layer.layer(handler).ask(keyed("a"));
    assert_eq!((reply.status, reply.header("ratelimit-policy")), (429, Some("\"tok\";q=10;w=60")));
    assert_eq!(reply.header("ratelimit").unwrap().matches("tok").count(), 1);
}

#[test]
fn free_plan_is_shed_first_by_one_concurrency_limit() {
    let slots = |count| Plan::new().limit(Concurrency::new(count).name("slots"));
    let layer = RateLimitLayer::builder(Key::global())
        .policy(Policy::new(slots(2)).plan("paid", slots(3)))
        .plan_by(|request| request.headers().contains_key("x-paid").then_some("paid"))
        .in_store()
        .build()
        .unwrap();
    let calls = [
        request(),
        request(),
        request(),
        request().header("x-paid", "1"),
        request().header("x-paid", "1"),
    ];
    let calls = calls.map(|request| InFlight::start(&layer, request));
    assert_eq!(calls.each_ref().map(Result::is_ok), [true, true, false, true, false]);
}
