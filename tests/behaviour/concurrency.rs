//! Slots are held until the body ends, and freed exactly once.

use std::{convert::Infallible, panic::AssertUnwindSafe};

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::Response;
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Cause, Concurrency, FixedWindow, ManualClock, RateLimitLayer};

use crate::support::{in_flight::InFlight, *};

fn slots(count: u64) -> RateLimitLayer {
    limits(&ManualClock::new(), Concurrency::new(count)).build().unwrap()
}

fn held(layer: &RateLimitLayer) -> u64 {
    used(&layer.limiter(), "a")[0]
}

#[test]
fn second_request_is_refused_until_the_body_ends_or_is_dropped() {
    let layer = slots(1);
    let api = layer.layer(Api::default());
    let mut first = InFlight::start(&layer, keyed("a")).unwrap();
    let reply = api.ask(keyed("a"));
    assert_eq!(
        (reply.refusal(), reply.retry_after()),
        ((429, "CONCURRENCY_LIMIT_EXCEEDED".into()), Some(1))
    );
    assert_eq!(reply.json()["type"], "/problems/concurrency-limit-exceeded");
    assert_eq!(api.status(keyed("b")), 200);

    first.respond(200);
    assert_eq!(api.status(keyed("a")), 429);
    first.read_body();
    assert_eq!(api.status(keyed("a")), 200);

    let mut second = InFlight::start(&layer, keyed("a")).unwrap();
    second.respond(200);
    // The first has ended already, and must not free the second's slot.
    drop(first);
    assert_eq!(api.status(keyed("a")), 429);
    drop(second);
    assert_eq!(api.status(keyed("a")), 200);
}

#[test]
fn slot_is_freed_once_by_an_error_a_hang_up_a_panic_or_an_inner_refusal() {
    let layer = slots(5);
    let _other = InFlight::start(&layer, keyed("a")).unwrap();

    InFlight::start(&layer, keyed("a")).unwrap().fail();
    drop(InFlight::start(&layer, keyed("a")).unwrap());
    assert_eq!(held(&layer), 1);

    let panicking = service_fn(async |_: Req| -> Result<Response<Full<Bytes>>, Infallible> {
        panic!("in the handler")
    });
    assert!(
        at_once(AssertUnwindSafe(layer.layer(panicking).oneshot(keyed("a"))).catch_unwind())
            .is_err()
    );
    assert_eq!(held(&layer), 1);

    let broken = service_fn(async |_: Req| {
        Ok::<_, Infallible>(Response::new(StreamBody::new(stream::iter([Err::<Frame<Bytes>, _>(
            "broken",
        )]))))
    });
    let mut response = at_once(layer.layer(broken).oneshot(keyed("a"))).unwrap();
    assert!(at_once(response.body_mut().frame()).unwrap().is_err());
    assert_eq!(held(&layer), 1);

    assert_eq!((&layer, slots(0)).layer(Api::default()).status(keyed("a")), 429);
    assert_eq!(held(&layer), 1);
}

#[test]
fn request_takes_one_slot_whatever_it_costs_and_a_reset_frees_none() {
    let layer = limits(&ManualClock::new(), Concurrency::new(2))
        .cost_by(|_| 100)
        .keep_charge_on_inner_refusal();
    let layer = layer.build().unwrap();
    let _held = InFlight::start(&layer, keyed("a")).unwrap();
    at_once(layer.limiter().reset("a")).unwrap();
    assert_eq!((&layer, slots(0)).layer(Api::default()).status(keyed("a")), 429);
    assert_eq!(held(&layer), 1);
}

#[test]
fn slots_are_in_the_headers_only_when_they_refuse_and_that_costs_nothing() {
    let layer = limits(&ManualClock::new(), Concurrency::new(1))
        .limit(FixedWindow::new(450, MINUTE))
        .build()
        .unwrap();
    let first = InFlight::start(&layer, keyed("a")).unwrap();
    assert_eq!(layer.layer(Api::default()).ask(keyed("a")).trio(), Some((1, 0, 1)));
    assert_eq!(first.finish(200).trio(), Some((450, 449, 60)));
    assert_eq!(used(&layer.limiter(), "a"), [0, 1]);
    assert_eq!(slots(5).layer(Api::default()).ask(keyed("a")).remaining(), None);
}

#[test]
fn permit_holds_a_slot_for_the_handle() {
    let limiter = slots(1).limiter();
    let permit = at_once(limiter.check("a")).unwrap();
    assert_eq!(at_once(limiter.check("a")).unwrap_err().cause(), Cause::Concurrency);
    drop(permit);
    assert_eq!(passes(&limiter, "a", 3), 3);
}

#[test]
fn threads_never_hold_more_than_the_limit() {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    let (layer, inside) = (slots(3), AtomicU64::new(0));
    let work = || {
        let limiter = layer.limiter();
        for _ in 0..2_000 {
            if let Ok(_permit) = at_once(limiter.check("a")) {
                assert!(inside.fetch_add(1, SeqCst) < 3);
                std::thread::yield_now();
                inside.fetch_sub(1, SeqCst);
            }
        }
    };
    std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(work)));
    assert_eq!(held(&layer), 0);
}
