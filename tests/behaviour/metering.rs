//! Costs, meters and refunds.

use std::{convert::Infallible, panic::AssertUnwindSafe};

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use http_body_util::Full;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{
    Cause, Credits, FixedWindow, Limit, ManualClock, Meter, RateLimitLayer, SlidingWindow,
    TokenBucket, UsageCap,
};

use crate::support::{in_flight::InFlight, *};

/// A Layer with 1,000 metered units for each kind of limit that can be metered.
fn each_kind() -> impl Iterator<Item = RateLimitLayer> {
    let kinds: [Limit; 5] = [
        SlidingWindow::new(1_000, HOUR).metered().into(),
        TokenBucket::new(1_000, HOUR).metered().into(),
        FixedWindow::new(1_000, HOUR).metered().into(),
        UsageCap::monthly(1_000).metered().into(),
        Credits::new().metered().into(),
    ];
    kinds.into_iter().map(|limit| funded(limits(&ManualClock::new(), limit).build().unwrap()))
}

fn funded(layer: RateLimitLayer) -> RateLimitLayer {
    _ = at_once(layer.limiter().top_up("a", "first", 1_000));
    layer
}

fn start(layer: &RateLimitLayer) -> InFlight {
    InFlight::start(layer, keyed("a")).unwrap()
}

fn spent(layer: &RateLimitLayer) -> u64 {
    used(&layer.limiter(), "a")[0]
}

fn cost_header(request: tower_quota::RequestHead<'_>) -> u64 {
    request.headers()["x-cost"].to_str().unwrap().parse().unwrap()
}

#[test]
fn cost_comes_from_the_request_and_one_that_does_not_fit_is_not_charged() {
    let api =
        limited(limits(&ManualClock::new(), SlidingWindow::new(10, HOUR)).cost_by(cost_header));
    let ask = |cost: u64| api.ask(keyed("a").header("x-cost", cost.to_string()));
    assert_eq!(ask(8).remaining(), Some(2));
    assert_eq!((ask(5).status, ask(5).remaining()), (429, Some(2)));
    for cost in [11, u64::MAX] {
        assert_eq!(
            (ask(cost).refusal(), ask(cost).retry_after()),
            ((429, "COST_EXCEEDS_LIMIT".into()), None)
        );
    }
    assert_eq!((ask(2).status, ask(0).status, ask(1).status), (200, 200, 429));
}

#[test]
fn inner_refusal_gives_back_the_whole_cost_under_every_kind() {
    for layer in each_kind().chain([limits(&ManualClock::new(), FixedWindow::new(9, HOUR))
        .cost_by(|_| 7)
        .build()
        .unwrap()])
    {
        assert_eq!(
            layer
                .layer(limited(limits(&ManualClock::new(), FixedWindow::new(0, HOUR))))
                .status(keyed("a")),
            429
        );
        assert_eq!(spent(&layer), 0);
    }
}

#[test]
fn stream_that_meters_900_is_charged_900_though_the_caller_hangs_up() {
    for layer in each_kind() {
        let mut stream = start(&layer);
        stream.respond(200);
        (0..900).for_each(|_| stream.meter.add(1));
        assert_eq!(spent(&layer), 900);
        drop(stream);
        assert_eq!(spent(&layer), 900);
    }
}

#[test]
fn request_pays_what_was_added_or_else_reserved_or_else_its_cost() {
    let cases: [(&[u64], &[u64], u64); 6] = [
        (&[], &[], 1),
        (&[], &[0], 0),
        (&[0], &[], 0),
        (&[30, 20], &[], 50),
        (&[30, 20], &[3, 4], 7),
        (&[5], &[60], 60),
    ];
    for (reservations, additions, owed) in cases {
        for layer in each_kind() {
            let mut request = start(&layer);
            reservations.iter().for_each(|&units| request.reserve(units).unwrap());
            additions.iter().for_each(|&units| request.meter.add(units));
            request.meter = Meter::default();
            assert_eq!(request.finish(200).remaining(), Some(1_000 - owed));
            assert_eq!(spent(&layer), owed);
        }
    }
}

#[test]
fn reservations_cannot_overdraw_and_a_refused_one_costs_nothing() {
    for layer in each_kind() {
        let (first, second) = (start(&layer), start(&layer));
        first.meter.add(100);
        first.reserve(800).unwrap();
        assert_eq!(spent(&layer), 901);
        assert!(second.reserve(101).is_err() && second.reserve(u64::MAX).is_err());
        second.finish(429);
        assert_eq!(spent(&layer), 900);

        assert!(first.reserve(101).is_err());
        first.reserve(100).unwrap();
        first.finish(200);
        assert_eq!(spent(&layer), 100);
    }
}

#[test]
fn overdraft_is_kept_and_refuses_later_calls() {
    let clock = ManualClock::new();
    let layer = limits(&clock, TokenBucket::new(10, SECOND).metered()).build().unwrap();
    start(&layer).meter.add(39);
    assert_eq!(layer.layer(Api::default()).ask(keyed("a")).retry_after(), Some(3));
    clock.advance(3 * SECOND);
    assert_eq!(passes(&layer.limiter(), "a", 5), 1);

    for layer in each_kind() {
        let requests = [(); 3].map(|()| start(&layer));
        requests.iter().for_each(|request| (0..2).for_each(|_| request.meter.add(u64::MAX)));
        drop(requests);
        assert!(spent(&layer) > 1_000 && InFlight::start(&layer, keyed("a")).is_err());
    }
}

#[test]
fn work_that_goes_on_after_the_caller_has_left_is_charged() {
    for layer in each_kind() {
        let meter = start(&layer).respond(200).meter.clone();
        meter.add(40);
        assert_eq!(spent(&layer), 40);
        at_once(meter.reserve(500)).unwrap();
        assert_eq!(spent(&layer), 540);
        drop(meter);
        assert_eq!(spent(&layer), 40);
    }
}

#[test]
fn handler_that_panics_is_charged_what_it_metered() {
    let panicking = service_fn(async |request: Req| -> Result<Response<Full<Bytes>>, Infallible> {
        Meter::of(request.extensions()).add(70);
        panic!("in the handler")
    });
    for layer in each_kind() {
        assert!(
            at_once(AssertUnwindSafe(layer.layer(panicking).oneshot(keyed("a"))).catch_unwind())
                .is_err()
        );
        assert_eq!(spent(&layer), 70);
    }
}

#[test]
fn caps_and_credits_refund_401_and_5xx_and_windows_do_not() {
    let layer = limits(&ManualClock::new(), FixedWindow::new(99, HOUR))
        .limit(UsageCap::daily(99))
        .limit(Credits::new());
    let layer = funded(layer.build().unwrap());
    for status in [401, 500, 503, 599] {
        start(&layer).finish(status);
    }
    start(&layer).fail();
    assert_eq!(used(&layer.limiter(), "a"), [5, 0, 0]);
    for status in [200, 304, 400, 403, 429] {
        start(&layer).finish(status);
    }
    drop(start(&layer));
    assert_eq!(used(&layer.limiter(), "a"), [11, 6, 6]);
}

#[test]
fn grpc_status_in_the_headers_refunds_as_its_http_equivalent_does() {
    let grpc = service_fn(async |request: Req| {
        Response::builder()
            .header("grpc-status", &request.headers()["x-code"])
            .body(Full::<Bytes>::default())
    });
    let refunded: Vec<_> = (0..=17)
        .filter(|code| {
            let layer = limits(&ManualClock::new(), UsageCap::daily(9)).build().unwrap();
            layer.layer(grpc).ask(keyed("a").header("x-code", code.to_string()));
            spent(&layer) == 0
        })
        .collect();
    assert_eq!(refunded, [2, 4, 12, 13, 14, 15, 16, 17]);
}

#[test]
fn http_failure_with_a_grpc_content_type_is_refunded() {
    let gateway = service_fn(async |request: Req| {
        let mut response = Api::default().answer(&request);
        response.headers_mut().insert("content-type", "application/grpc".parse()?);
        Ok::<_, http::Error>(response)
    });
    let layer = limits(&ManualClock::new(), UsageCap::daily(9)).build().unwrap();
    for status in ["401", "502", "200"] {
        layer.layer(gateway).ask(keyed("a").header("x-status", status));
    }
    assert_eq!(spent(&layer), 1);
}

#[test]
fn refunds_can_be_set_by_status() {
    let layer = limits(&ManualClock::new(), SlidingWindow::new(9, HOUR).refund_on([304]))
        .limit(UsageCap::daily(99).refund_on([]));
    let layer = layer.build().unwrap();
    assert_eq!(
        [304, 500].map(|status| start(&layer).finish(status).remaining()),
        [Some(9), Some(8)]
    );
    assert_eq!(used(&layer.limiter(), "a"), [1, 2]);
}

#[test]
fn failure_refunds_a_reservation_but_not_work_that_was_metered() {
    let layer = limits(&ManualClock::new(), UsageCap::daily(999).metered()).build().unwrap();
    for (added, owed) in [(None, 0), (Some(30), 30)] {
        let request = start(&layer);
        request.reserve(100).unwrap();
        added.into_iter().for_each(|units| request.meter.add(units));
        request.finish(500);
        assert_eq!(spent(&layer), owed);
    }
}

#[test]
fn one_meter_serves_every_layer_and_reserves_in_all_or_none() {
    let clock = ManualClock::new();
    let outer = limits(&clock, UsageCap::daily(500).metered())
        .limit(FixedWindow::new(9, HOUR))
        .build()
        .unwrap();
    let inner = limits(&clock, FixedWindow::new(100, HOUR).metered()).build().unwrap();
    let both = || [used(&outer.limiter(), "a"), used(&inner.limiter(), "a")].concat();

    let request = InFlight::start(&(&outer, &inner), keyed("a")).unwrap();
    request.reserve(60).unwrap();
    assert_eq!(request.reserve(60).unwrap_err().cause(), Cause::CostExceedsLimit);
    assert_eq!(both(), [60, 1, 60]);
    request.meter.add(25);
    request.finish(200);
    assert_eq!(both(), [25, 1, 25]);
}

#[test]
fn reservation_that_can_never_fit_promises_no_wait() {
    for layer in each_kind() {
        let request = start(&layer);
        assert_eq!(request.reserve(1_001).unwrap_err().retry_after(), None);
        request.reserve(600).unwrap();
        assert_eq!(request.reserve(401).unwrap_err().retry_after(), None);
    }
}

#[test]
fn reservation_lasts_until_the_last_meter_is_dropped() {
    for layer in each_kind() {
        let request = start(&layer);
        let meter = request.meter.clone();
        request.reserve(900).unwrap();
        meter.add(2);
        request.finish(200);
        at_once(meter.reserve(10)).unwrap();
        meter.add(1);
        assert_eq!(spent(&layer), 910);
        drop(meter);
        assert_eq!(spent(&layer), 3);
    }
}

#[test]
fn many_small_reservations_are_all_given_back() {
    for layer in each_kind() {
        let request = start(&layer);
        (0..1_000).for_each(|_| request.reserve(1).unwrap());
        request.meter.add(3);
        request.finish(200);
        assert_eq!(spent(&layer), 3);
    }
}

#[test]
fn reset_header_allows_for_an_overdraft() {
    let clock = ManualClock::new();
    let cases: [(Limit, u64); 2] = [
        (TokenBucket::new(1, SECOND).burst(100).metered().into(), 401),
        (SlidingWindow::new(100, MINUTE).metered().into(), 60),
    ];
    for (limit, wait) in cases {
        let layer = limits(&clock, limit).build().unwrap();
        let request = start(&layer);
        request.meter.add(500);
        assert_eq!(request.finish(200).trio(), Some((100, 0, wait)));
        assert_eq!(layer.layer(Api::default()).ask(keyed("a")).retry_after(), Some(wait));
    }
}

#[test]
fn refused_reservation_tells_what_remains_without_the_waived_cost() {
    for layer in each_kind() {
        start(&layer).meter.add(700);
        let request = start(&layer);
        let refusal: Response<Full<Bytes>> = request.reserve(301).unwrap_err().into();
        drop(request);
        assert_eq!((at_once(Reply::read(refusal)).remaining(), spent(&layer)), (Some(300), 700));
    }
}

#[test]
fn refund_of_what_a_reset_has_forgiven_adds_nothing() {
    let kinds: [Limit; 3] = [
        SlidingWindow::new(100, DAY).metered().into(),
        TokenBucket::new(100, DAY).metered().into(),
        FixedWindow::new(100, DAY).metered().into(),
    ];
    for limit in kinds {
        let clock = ManualClock::new();
        let layer = limits(&clock, limit).build().unwrap();
        let before = start(&layer);
        before.reserve(100).unwrap();
        clock.advance(SECOND);
        at_once(layer.limiter().reset("a")).unwrap();

        let after = start(&layer);
        after.reserve(100).unwrap();
        before.meter.add(0);
        before.finish(200);
        assert_eq!(spent(&layer), 100);
        after.meter.add(40);
        after.finish(200);
        assert_eq!(spent(&layer), 40);
    }
}
