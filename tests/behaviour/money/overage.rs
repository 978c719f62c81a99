//! A cap with credits behind it.

use tower::Layer;
use tower_quota::{Headers, UsageCap};

use super::*;

fn included(cap: u64) -> UsageCap {
    UsageCap::monthly(cap).name("included").metered().then(Credits::new())
}

#[test]
fn cap_pays_first_and_one_cost_is_split() {
    let limiter = funded(included(10), 5).limiter();
    let check = |cost| at_once(limiter.check_n("a", cost)).map(|_| used(&limiter, "a"));
    assert_eq!([check(8).unwrap(), check(4).unwrap()], [[8, 0], [10, 2]]);
    let refusal = check(4).unwrap_err();
    assert_eq!((refusal.status().as_u16(), refusal.limit_name()), (402, Some("credits")));
    assert_eq!(check(3).unwrap(), [10, 5]);
}

#[test]
fn cost_larger_than_the_cap_passes_and_so_does_included_usage_in_debt() {
    for cap in [0, 10] {
        assert!(at_once(funded(included(cap), 100).limiter().check_n("a", 100 + cap)).is_ok());
    }
    let limiter = funded(included(10), 0).limiter();
    at_once(limiter.debit("a", "chargeback", 50)).unwrap();
    assert_eq!((passes(&limiter, "a", 20), balance(&limiter)), (10, -50));
}

#[test]
fn refunds_go_to_credits_first_and_an_overdraft_is_theirs() {
    for (added, expected) in [(0, [0, 0]), (60, [60, 0]), (120, [100, 20]), (400, [100, 300])] {
        let layer = funded(included(100), 100);
        let request = start(&layer);
        request.reserve(150).unwrap();
        assert_eq!(used(&layer.limiter(), "a"), [100, 50]);
        request.meter.add(added);
        request.finish(200);
        assert_eq!(used(&layer.limiter(), "a"), expected);
    }
}

#[test]
fn room_that_another_request_gives_back_is_used_before_credits() {
    let layer = funded(included(100), 100);
    let first = start(&layer);
    first.reserve(100).unwrap();
    let second = start(&layer);
    second.reserve(80).unwrap();
    first.meter.add(30);
    first.finish(200);
    second.finish(200);
    assert_eq!(used(&layer.limiter(), "a"), [100, 10]);
}

#[test]
fn requests_at_once_take_exactly_the_two_together() {
    let limiter = funded(included(100), 50).limiter();
    let permits = at_once(futures_util::future::join_all((0..40).map(|_| limiter.check_n("a", 7))));
    let permits: Vec<_> = permits.into_iter().flatten().collect();
    assert_eq!((permits.len(), used(&limiter, "a")), (21, vec![100, 47]));
    permits.into_iter().for_each(|permit| permit.cancel());
    assert_eq!(used(&limiter, "a"), [0, 0]);
}

#[test]
fn headers_speak_of_the_two_as_one_limit() {
    let api = funded(included(2), 3).layer(Api::default());
    let replies = [(); 6].map(|()| api.ask(keyed("a")));
    assert_eq!(replies.each_ref().map(|it| it.remaining().unwrap()), [4, 3, 2, 1, 0, 0]);
    assert_eq!(replies[5].refusal(), (402, "INSUFFICIENT_CREDITS".into()));

    let layer = limits(&ManualClock::new(), included(0)).headers(Headers::ietf()).build().unwrap();
    at_once(layer.limiter().top_up("a", "first", 3)).unwrap();
    let reply = layer.layer(Api::default()).ask(keyed("a"));
    assert_eq!(reply.header("ratelimit-policy"), Some(r#""included";q=3"#));
    assert!(reply.header("ratelimit").unwrap().starts_with(r#""included";a=2;"#));
}

#[test]
fn caps_of_each_key_share_their_owners_credits_and_the_unit() {
    let limit = included(10).each("key").unit("cents");
    let limiter = limiter(&ManualClock::new(), limit).cost("cents", 4);
    at_once(limiter.top_up("a", "first", 3)).unwrap();
    assert_eq!([1, 2].map(|key| passes(&limiter.scope("key", key), "a", 9)), [3, 2]);
    assert_eq!(at_once(limiter.usage("a")).unwrap()[1].unit(), Some("cents"));
}

#[test]
fn settings_that_the_two_cannot_have_are_refused() {
    let cap = || UsageCap::monthly(5);
    for limit in [
        cap().then(Credits::new().metered()),
        cap().then(Credits::new().unit("cents")),
        cap().shadow().then(Credits::new()),
    ] {
        let error = limits(&ManualClock::new(), limit).build().unwrap_err();
        assert!(error.to_string().starts_with("invalid then"), "{error}");
    }
    let twice = limits(&ManualClock::new(), included(5)).limit(Credits::new().name("other"));
    assert!(twice.build().unwrap_err().to_string().contains("only one balance"));
}

#[cfg(feature = "serde")]
#[test]
fn policy_file_has_overage() {
    let parse =
        |limit| toml::from_str::<tower_quota::Policy>(&format!("default.limits = [{{ {limit} }}]"));
    let policy =
        parse(r#"kind = "monthly-cap", count = 2, then = { kind = "credits", name = "paid" }"#);
    let limiter = Limiter::builder().policy(policy.unwrap()).in_store().build().unwrap();
    at_once(limiter.top_up("a", "first", 3)).unwrap();
    assert_eq!(passes(&limiter, "a", 9), 5);
    for limit in [
        r#"kind = "credits", then = { kind = "credits" }"#,
        r#"kind = "daily-cap", count = 1, then = { kind = "monthly-cap", count = 2 }"#,
    ] {
        assert!(parse(limit).unwrap_err().message().contains("`then`"));
    }
}

#[test]
fn hundreds_of_reservations_are_each_given_back_to_whoever_held_them() {
    let layer = funded(included(10), 1_000);
    let request = start(&layer);
    (0..300).for_each(|_| request.reserve(2).unwrap());
    assert_eq!(used(&layer.limiter(), "a"), [10, 590]);
    request.meter.add(4);
    request.finish(200);
    assert_eq!(used(&layer.limiter(), "a"), [4, 0]);
}
