//! A prepaid balance.

use http::StatusCode;
use tower::Layer;
use tower_quota::{Credits, FixedWindow, Limiter, ManualClock, Plan, Policy, TopUpError};

use crate::support::{in_flight::InFlight, *};

fn top_up(limiter: &Limiter, id: &str, amount: u64) -> (bool, i64) {
    let top_up = at_once(limiter.top_up("a", id, amount)).unwrap();
    (top_up.is_new, top_up.balance)
}

#[test]
fn only_a_top_up_raises_the_balance() {
    let clock = ManualClock::new();
    let layer = limits(&clock, Credits::new()).build().unwrap();
    let (api, limiter) = (layer.layer(Api::default()), layer.limiter());
    let reply = api.ask(keyed("a"));
    assert_eq!(
        (reply.refusal(), reply.retry_after()),
        ((402, "INSUFFICIENT_CREDITS".into()), None)
    );
    assert_eq!(reply.json()["type"], "/problems/insufficient-credits");
    assert_eq!(limiter.store().stats().keys, 0);

    assert_eq!(top_up(&limiter, "first", 3), (true, 3));
    assert_eq!(api.ask(keyed("a")).remaining(), Some(2));
    at_once(limiter.reset("a")).unwrap();
    clock.advance(1_000 * DAY);
    assert_eq!((api.admits(5, keyed("a")), api.admits(5, keyed("b"))), (2, 0));
    at_once(limiter.reset("a")).unwrap();
    assert_eq!(api.status(keyed("a")), 402);
}

#[test]
fn repeating_a_top_up_adds_nothing() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, Credits::new());
    assert_eq!(top_up(&limiter, "first", 10), (true, 10));
    assert_eq!(passes(&limiter, "a", 20), 10);
    for _ in 0..600 {
        clock.advance(DAY);
        passes(&limiter, "other", 1);
    }
    assert_eq!([top_up(&limiter, "first", 10), top_up(&limiter, "first", 99)], [(false, 0); 2]);
    assert_eq!(top_up(&limiter, "second", 5), (true, 5));
    assert!(at_once(limiter.top_up("b", "first", 10)).unwrap().is_new);

    let new = std::thread::scope(|scope| {
        [(); 8]
            .map(|()| scope.spawn(|| top_up(&limiter, "third", 1).0))
            .map(|thread| thread.join().unwrap())
    });
    assert_eq!((new.iter().filter(|&&new| new).count(), passes(&limiter, "a", 20)), (1, 6));
}

#[test]
fn top_up_pays_an_overdraft_first() {
    let limiter = limiter(&ManualClock::new(), Credits::new().metered());
    top_up(&limiter, "first", 10);
    at_once(limiter.check("a")).unwrap().meter().add(25);
    assert!(at_once(limiter.check_n("a", 0)).is_err());
    assert_eq!(at_once(limiter.usage("a")).unwrap()[0].overdraft(), 15);
    assert_eq!(
        [top_up(&limiter, "second", 10), top_up(&limiter, "third", 10)],
        [(true, -5), (true, 5)]
    );
}

#[test]
fn refund_after_a_top_up_is_not_lost() {
    let layer = limits(&ManualClock::new(), Credits::new()).cost_by(|_| 4).build().unwrap();
    top_up(&layer.limiter(), "first", 4);
    let failing = InFlight::start(&layer, keyed("a")).unwrap();
    assert_eq!(top_up(&layer.limiter(), "second", 1), (true, 1));
    failing.finish(503);
    assert_eq!(passes(&layer.limiter(), "a", 9), 5);
}

#[test]
fn permit_refunds_as_its_status_would() {
    let limiter = limiter(&ManualClock::new(), Credits::new());
    top_up(&limiter, "first", 10);
    for status in [StatusCode::INTERNAL_SERVER_ERROR, StatusCode::NOT_FOUND] {
        at_once(limiter.check_n("a", 3)).unwrap().finish(status);
    }
    assert_eq!(used(&limiter, "a"), [3]);
}

#[test]
fn bad_top_up_is_an_error_and_does_not_use_up_its_id() {
    let clock = ManualClock::new();
    let credits = limiter(&clock, Credits::new());
    assert_eq!(at_once(credits.top_up("a", "", 1)), Err(TopUpError::EmptyId));
    assert_eq!(at_once(credits.top_up("", "first", 1)), Err(TopUpError::EmptyKey));
    for amount in [1_000_000_000_000_000, u64::MAX] {
        assert_eq!(at_once(credits.top_up("a", "first", amount)), Err(TopUpError::TooLarge));
    }
    assert_eq!(top_up(&credits, "first", 1), (true, 1));
    assert_eq!(
        at_once(limiter(&clock, FixedWindow::new(1, HOUR)).top_up("a", "first", 1)),
        Err(TopUpError::NoCredits)
    );
}

#[test]
fn top_up_finds_the_balance_by_plan_or_route() {
    let build = |policy| Limiter::builder().policy(policy).in_store().build().unwrap();
    let free = || Plan::new().limit(FixedWindow::new(1, HOUR));

    let one = build(
        Policy::new(free())
            .plan("pro", Plan::new().route("/a", Credits::new()).route("/b", Credits::new())),
    );
    top_up(&one, "first", 3);
    assert_eq!(
        (
            passes(&one.plan("pro").route("/a"), "a", 2),
            passes(&one.plan("pro").route("/b"), "a", 2)
        ),
        (2, 1)
    );

    let two = build(Policy::new(
        free()
            .route("/sms", Credits::new().name("sms"))
            .route("/mail", Credits::new().name("mail")),
    ));
    assert_eq!(at_once(two.top_up("a", "first", 3)), Err(TopUpError::SeveralCredits));
    assert_eq!(top_up(&two.route("/sms"), "first", 3), (true, 3));
    // An id is used up for the key, whichever balance a retry is aimed at.
    assert_eq!(top_up(&two.route("/mail"), "first", 4), (false, 0));
    assert_eq!(top_up(&two.route("/mail"), "second", 4), (true, 4));
}

#[test]
fn overdraft_without_a_top_up_is_never_forgotten() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, Credits::new().metered());
    at_once(limiter.check_n("a", 0)).unwrap().meter().add(7);
    for _ in 0..300 {
        clock.advance(DAY);
        assert_eq!(passes(&limiter, "other", 1), 0);
    }
    assert_eq!(top_up(&limiter, "first", 10), (true, 3));
}

#[test]
fn balance_can_reach_its_maximum_and_keeps_room_for_a_refund() {
    let limiter = limiter(&ManualClock::new(), Credits::new());
    assert_eq!(top_up(&limiter, "first", MAX_COUNT), (true, MAX_COUNT as i64));
    let permit = at_once(limiter.check("a")).unwrap();
    assert_eq!(at_once(limiter.top_up("a", "second", 1)), Err(TopUpError::TooLarge));
    permit.finish(StatusCode::BAD_GATEWAY);
    assert_eq!(at_once(limiter.usage("a")).unwrap()[0].remaining(), MAX_COUNT);
}

#[test]
fn status_past_those_that_http_defines_is_not_refunded() {
    let layer = limits(&ManualClock::new(), Credits::new()).build().unwrap();
    top_up(&layer.limiter(), "first", 10);
    assert_eq!(layer.layer(Api::default()).status(keyed("a").header("x-status", "999")), 999);
    assert_eq!(used(&layer.limiter(), "a"), [1]);
}
