//! A mistake that would lose money is refused, with the fix.

use tower::Layer;
use tower_quota::{
    Cause, ClientIp, Concurrency, FixedWindow, Key, Plan, Policy, StoreErrorKind, TopUpError,
    UsageCap,
};

use super::*;

#[track_caller]
fn assert_says(error: impl ToString, words: &str) {
    assert!(error.to_string().contains(words), "{}", error.to_string());
}

#[test]
fn meter_that_no_plan_listens_to_is_a_500_that_costs_nothing() {
    let layer = funded(Credits::new(), 5);
    for _ in 0..5 {
        let request = start(&layer);
        let refusal = request.reserve(1_000).unwrap_err();
        assert_eq!((refusal.cause(), request.charge(1).is_err()), (Cause::Misconfigured, true));
        assert_says(&refusal, "`.metered()`");
        request.finish(refusal.status().as_u16());
    }
    assert_eq!(balance(&layer.limiter()), 5);
    for limiter in [layer.limiter(), limiter(&ManualClock::new(), FixedWindow::new(9, HOUR))] {
        assert!(at_once(at_once(limiter.check("a")).unwrap().meter().reserve(1)).is_err());
    }
}

#[test]
fn meter_in_a_unit_that_nothing_meters_is_refused() {
    let layer = limits(&ManualClock::new(), UsageCap::daily(9).unit("cents").metered());
    let layer = layer.unit("cents", |_| 1).unit("tokens", |_| 1).build().unwrap();
    let request = start(&layer);
    assert_says(request.reserve(1).unwrap_err(), r#"use `meter.unit("cents")`"#);
    assert_says(at_once(request.meter.unit("tokens").reserve(1)).unwrap_err(), r#""tokens""#);
}

#[test]
fn meter_does_nothing_for_a_plan_or_an_exempt_request_that_has_no_metered_limit() {
    let policy = Policy::new(Plan::new().limit(FixedWindow::new(9, HOUR)))
        .plan("unlimited", Plan::unlimited())
        .plan("capped", Plan::new().limit(UsageCap::daily(9).name("flat")))
        .plan("paid", Plan::new().limit(Credits::new().metered()));
    let layer = RateLimitLayer::builder(Key::header("x-api-key")).policy(policy).in_store();
    let layer = layer.plan_by(|request| request.extensions().get().copied());
    let layer = layer.exempt(|request| request.uri().path() == "/free").build().unwrap();
    let plans = ["default", "unlimited", "capped"];
    for request in
        plans.map(|plan| keyed("a").extension(plan)).into_iter().chain([keyed("a").to("GET /free")])
    {
        InFlight::start(&layer, request).unwrap().charge(1_000).unwrap();
    }
    for plan in plans {
        let permit = at_once(layer.limiter().plan(plan).check("a")).unwrap();
        at_once(permit.meter().reserve(1_000)).unwrap();
    }
}

#[test]
fn renaming_is_refused_until_the_old_name_is_given() {
    let limiter = funded(Credits::new(), 5_000).limiter();
    let replace = |limit: Limit| limiter.replace(Policy::new(Plan::new().limit(limit)));
    let paid = || Credits::new().name("paid");
    assert_says(replace(paid().into()).unwrap_err(), r#"`.stored_as("credits")`"#);
    assert!(replace(paid().stored_as("credit").into()).is_err());
    assert!(replace(UsageCap::daily(1).then(paid()).into()).is_err());
    replace(FixedWindow::new(1, HOUR).into()).unwrap();
    assert!(replace(paid().into()).is_err());

    replace(paid().stored_as("credits").into()).unwrap();
    assert_eq!(
        (balance(&limiter), at_once(limiter.usage("a")).unwrap()[0].name()),
        (5_000, "paid")
    );
    replace(paid().stored_as("paid").into()).unwrap();
    assert_eq!(balance(&limiter), 0);
}

#[test]
fn cap_or_scope_that_would_start_from_nothing_is_refused_and_a_further_one_is_not() {
    let limiter = limiter(&ManualClock::new(), UsageCap::monthly(9));
    let replace = |plan| limiter.replace(Policy::new(plan));
    let cap = || UsageCap::monthly(9);
    assert_says(replace(Plan::new().limit(cap().unit("cents"))).unwrap_err(), r#"("cap-month")"#);
    assert_says(
        replace(Plan::new().limit(cap().name("cap-month").each("key"))).unwrap_err(),
        "scopes",
    );
    replace(Plan::new().limit(cap()).route("/a", cap())).unwrap();
    replace(Plan::new().limit(cap()).limit(cap().name("more")).route("/b", cap())).unwrap();
}

#[test]
fn bad_input_to_the_handle_is_named_and_changes_nothing() {
    let plan = Plan::new()
        .limit(Credits::new())
        .limit(Concurrency::new(5))
        .route("POST /sms", FixedWindow::new(1, HOUR));
    let policy = Policy::new(plan).plan("promo", Plan::new().limit(Credits::new().name("promo")));
    let limiter = Limiter::builder().policy(policy).in_store().build().unwrap();
    for (handle, name) in
        [(limiter.plan("promos"), "promos"), (limiter.route("POST /smss"), "/smss")]
    {
        assert_says(at_once(handle.top_up("a", "id", 5)).unwrap_err(), name);
        assert_says(at_once(handle.debit("a", "id", 5)).unwrap_err(), name);
        assert_says(at_once(handle.reset("a")).unwrap_err(), name);
    }
    assert_says(at_once(limiter.route("POST /smss").check("a")).unwrap_err(), "/smss");
    for limit in ["", "rates", "credits", "concurrency"] {
        let error = at_once(limiter.reset_limit("a", limit)).unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::InvalidInput);
        assert_says(error, &format!("{limit:?}"));
    }

    let promo = limiter.plan("promo");
    let debit = |key, id, amount| at_once(promo.debit(key, id, amount));
    assert_eq!(at_once(limiter.debit("a", "id", 1)), Err(TopUpError::SeveralCredits));
    assert_eq!(
        [debit("a", "", 1), debit("", "id", 1)],
        [Err(TopUpError::EmptyId), Err(TopUpError::EmptyKey)]
    );
    assert_eq!(
        [MAX_COUNT + 1, u64::MAX].map(|amount| debit("a", "id", amount)),
        [const { Err(TopUpError::TooLarge) }; 2]
    );
    assert_eq!((used(&limiter, "a"), balance(&promo)), (vec![0; 3], 0));
    assert!(debit("a", "id", MAX_COUNT).unwrap().is_new && debit("a", "2", MAX_COUNT).is_ok());
    assert_eq!(debit("a", "3", 1), Err(TopUpError::TooLarge));
    assert_eq!(at_once(limiter.plan("default").top_up("a", "id", 5)).unwrap().balance, 5);
}

#[test]
fn text_for_an_address_key_is_that_address_or_an_error() {
    let layer = RateLimitLayer::builder(Key::client_ip(ClientIp::peer())).limit(Credits::new());
    let layer = layer.in_store().build().unwrap();
    at_once(layer.limiter().top_up("203.0.113.1", "first", 2)).unwrap();
    assert_eq!(layer.layer(Api::default()).admits(9, request().peer("203.0.113.1")), 2);
    assert_says(at_once(layer.limiter().top_up("alice", "first", 2)).unwrap_err(), "`IpAddr`");
}

#[test]
fn layer_that_is_added_twice_bills_once() {
    let (layer, other) = (prepaid(100), prepaid(100));
    let request = InFlight::start(&(&layer, &other, &layer, &layer), keyed("a")).unwrap();
    request.charge(7).unwrap();
    request.finish(200);
    assert_eq!([&layer, &other].map(|it| balance(&it.limiter())), [93, 93]);

    let flat = funded(Credits::new(), 5);
    assert_eq!((&flat, &flat).layer(Api::default()).admits(9, keyed("a")), 5);
}
