//! Several Layers in one stack.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use http_body_util::Full;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_quota::{Allowance, Key, Limit, ManualClock, RateLimitLayer, SlidingWindow, TokenBucket};

use crate::support::*;

fn per_minute(clock: &ManualClock, count: u64) -> RateLimitLayer {
    limits(clock, SlidingWindow::new(count, MINUTE)).build().unwrap()
}

fn remaining(layer: &RateLimitLayer) -> u64 {
    at_once(layer.limiter().usage("a")).unwrap()[0].remaining()
}

#[test]
fn refusal_by_one_layer_costs_nothing_in_the_other_in_either_order() {
    let kinds: [Limit; 2] =
        [SlidingWindow::new(10, MINUTE).into(), TokenBucket::new(10, MINUTE).into()];
    for (limit, route_is_inner) in kinds.iter().flat_map(|limit| [(limit, true), (limit, false)]) {
        let clock = ManualClock::new();
        let (overall, route) =
            (limits(&clock, limit.clone()).build().unwrap(), per_minute(&clock, 3));
        let layers = if route_is_inner { (&overall, &route) } else { (&route, &overall) };
        assert_eq!(layers.layer(Api::default()).admits(5, keyed("a")), 3);
        assert_eq!(remaining(&overall), 7);
    }
}

#[test]
fn lockout_400_and_grpc_refusals_are_refunded_too() {
    let clock = ManualClock::new();
    let outer = per_minute(&clock, 10);
    let stack =
        (&outer, lockout(&clock, 1).build().unwrap(), once_for(Key::bearer()).build().unwrap());
    let api = stack.layer(Api::default());
    let conflict =
        keyed("a").header("authorization", "Bearer 1").header("authorization", "Bearer 2");
    let grpc = keyed("a").header("content-type", "application/grpc");
    assert_eq!(
        api.statuses([conflict, keyed("a").header("x-status", "401"), keyed("a"), grpc]),
        [400, 401, 429, 200]
    );
    assert_eq!(remaining(&outer), 9);
}

#[test]
fn handlers_429_is_never_refunded() {
    let clock = ManualClock::new();
    let outer = per_minute(&clock, 10);
    assert_eq!(outer.layer(Api::default()).status(keyed("a").header("x-status", "429")), 429);

    let spent = limiter(&clock, SlidingWindow::new(0, MINUTE));
    let handler = service_fn(async |_: Req| {
        Ok::<Response<Full<Bytes>>, Infallible>(spent.check("a").await.unwrap_err().into())
    });
    let reply = outer.layer(handler).ask(keyed("a"));
    assert_eq!((reply.status, reply.remaining()), (429, Some(0)));
    assert_eq!(remaining(&outer), 8);
}

#[test]
fn layer_can_keep_its_charge() {
    let clock = ManualClock::new();
    let shield = limits(&clock, SlidingWindow::new(10, MINUTE))
        .keep_charge_on_inner_refusal()
        .build()
        .unwrap();
    assert_eq!((&shield, per_minute(&clock, 3)).layer(Api::default()).admits(5, keyed("a")), 3);
    assert_eq!(remaining(&shield), 5);
}

/// Starts a request that `outer` admits and an inner Layer refuses. Awaiting it makes the refund.
fn refused_inside(clock: &ManualClock, outer: &RateLimitLayer) -> impl Future + use<> {
    (outer, per_minute(clock, 0)).layer(Api::default()).call(keyed("a")).map(drop)
}

#[test]
fn late_refund_goes_to_the_hit_that_was_charged() {
    let clock = ManualClock::new();
    let outer = per_minute(&clock, 2);
    let refund = refused_inside(&clock, &outer);
    clock.advance(10 * SECOND);
    assert_eq!(passes(&outer.limiter(), "a", 2), 1);
    at_once(refund);
    assert_eq!(passes(&outer.limiter(), "a", 2), 1);
    assert_eq!(outer.layer(Api::default()).ask(keyed("a")).retry_after(), Some(60));
}

#[test]
fn refund_of_a_hit_that_has_expired_or_been_reset_adds_nothing() {
    let clock = ManualClock::new();
    let outer = per_minute(&clock, 1);
    let refund = refused_inside(&clock, &outer);
    clock.advance(MINUTE);
    assert_eq!(passes(&outer.limiter(), "a", 1), 1);
    at_once(refund);
    assert_eq!(remaining(&outer), 0);

    clock.advance(MINUTE);
    let refund = refused_inside(&clock, &outer);
    clock.advance(SECOND);
    at_once(outer.limiter().reset("a")).unwrap();
    assert_eq!(passes(&outer.limiter(), "a", 1), 1);
    at_once(refund);
    assert_eq!(remaining(&outer), 0);
}

#[test]
fn bucket_refund_leaves_out_what_has_refilled() {
    let clock = ManualClock::new();
    let outer = limits(&clock, TokenBucket::new(1, SECOND)).build().unwrap();
    let refund = refused_inside(&clock, &outer);
    clock.advance(SECOND);
    assert_eq!(passes(&outer.limiter(), "a", 2), 1);
    at_once(refund);
    assert_eq!(passes(&outer.limiter(), "a", 1), 0);

    clock.advance(SECOND);
    let refund = refused_inside(&clock, &outer);
    clock.advance(Duration::from_millis(400));
    at_once(refund);
    assert_eq!(passes(&outer.limiter(), "a", 2), 1);
}

#[test]
fn refund_reaches_a_limiter_that_outlives_its_layer() {
    let clock = ManualClock::new();
    let outer = per_minute(&clock, 1);
    let limiter = outer.limiter();
    let api = (outer, per_minute(&clock, 0)).layer(Api::default());
    at_once(api.oneshot(keyed("a"))).unwrap();
    assert_eq!(passes(&limiter, "a", 2), 1);
}

#[test]
fn handler_sees_the_tightest_allowance_if_it_asks() {
    let clock = ManualClock::new();
    let handler = service_fn(async |request: Req| {
        let seen =
            request.extensions().get().map(|seen: &Allowance| (seen.limit(), seen.remaining()));
        Ok::<_, Infallible>(Response::new(Full::<Bytes>::from(format!("{seen:?}"))))
    });
    let exposed = |count| {
        limits(&clock, SlidingWindow::new(count, MINUTE)).expose_allowance().build().unwrap()
    };
    assert_eq!(per_minute(&clock, 5).layer(handler).ask(keyed("a")).body, "None");
    assert_eq!((exposed(5), exposed(9)).layer(handler).ask(keyed("a")).body, "Some((5, 4))");
    assert_eq!((exposed(9), exposed(5)).layer(handler).ask(keyed("a")).body, "Some((5, 4))");
}
