//! Who pays what when a request ends in each way.

use std::{convert::Infallible, panic::AssertUnwindSafe};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::Response;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Cause, Meter, SlidingWindow, UsageCap};

use super::*;

#[test]
fn each_ending_pays_what_the_manual_says() {
    let endings: [(fn(InFlight), _); 7] = [
        (|request| drop(request.finish(200)), [1, 50, 7, 7, 0, 60]),
        (|request| drop(request.finish(404)), [1, 50, 7, 7, 0, 60]),
        (|mut request| _ = request.respond(200), [1, 50, 7, 7, 0, 60]),
        (drop, [1, 50, 7, 50, 50, 60]),
        (|request| drop(request.finish(503)), [0, 0, 7, 7, 0, 60]),
        (InFlight::fail, [0, 0, 7, 7, 0, 60]),
        (InFlight::panic, [0, 0, 7, 7, 0, 60]),
    ];
    let handlers = [
        (None, None),
        (Some(50), None),
        (None, Some(7)),
        (Some(50), Some(7)),
        (Some(50), Some(0)),
        (Some(50), Some(60)),
    ];
    for (row, (end, owed)) in endings.into_iter().enumerate() {
        let paid = handlers.map(|(reserved, added)| {
            let layer = prepaid(100);
            let request = start(&layer);
            reserved.inspect(|&units| request.reserve(units).unwrap());
            added.inspect(|&units| request.meter.add(units));
            end(request);
            100 - balance(&layer.limiter())
        });
        assert_eq!(paid, owed, "row {row}");
    }
}

#[test]
fn callers_who_hang_up_on_an_upstream_get_only_what_they_pay_for() {
    for has_task in [false, true] {
        let (layer, mut tasks, mut served) = (prepaid(1_000), Vec::new(), 0);
        for _ in 0..40 {
            if let Ok(request) = InFlight::start(&layer, keyed("a"))
                && request.reserve(500).is_ok()
            {
                request.meter.add(0);
                tasks.extend(has_task.then(|| request.meter.clone()));
                served += 1;
            }
        }
        tasks.into_iter().for_each(|meter| meter.add(500));
        assert_eq!((served, balance(&layer.limiter())), (2, 0));
    }
}

#[test]
fn socket_that_charges_for_each_message_stops_at_zero() {
    for (credits, price) in [(50, 1), (5_000, 1), (1_000, 7)] {
        let layer = prepaid(credits);
        let request = start(&layer);
        let meter = request.meter.clone();
        request.finish(101);
        let messages = (0..9_000).take_while(|_| at_once(meter.charge(price)).is_ok()).count();
        assert_eq!(at_once(meter.charge(price)).unwrap_err().cause(), Cause::InsufficientCredits);
        drop(meter);
        assert_eq!(
            (messages as u64, balance(&layer.limiter()) as u64),
            (credits / price, credits % price)
        );
    }
}

#[test]
fn charge_uses_up_a_reservation_first_and_pays_in_every_layer_or_none() {
    let (outer, inner) = (prepaid(100), prepaid(60));
    let request = InFlight::start(&(&outer, &inner), keyed("a")).unwrap();
    request.reserve(60).unwrap();
    request.charge(45).unwrap();
    assert!(request.charge(16).is_err() && request.charge(u64::MAX).is_err());
    request.charge(5).unwrap();
    request.finish(200);
    assert_eq!([&outer, &inner].map(|layer| balance(&layer.limiter())), [50, 10]);
}

#[test]
fn remaining_counts_a_reservation_for_as_long_as_it_is_held() {
    for limit in [
        Limit::from(SlidingWindow::new(500, HOUR).metered()),
        UsageCap::daily(500).metered().into(),
    ] {
        let layer = limits(&ManualClock::new(), limit).build().unwrap();
        let (stream, mut plain) = (start(&layer), start(&layer));
        plain.reserve(50).unwrap();
        plain.meter.add(0);
        plain.meter = Meter::default();
        assert_eq!(plain.finish(200).remaining(), Some(499));

        stream.reserve(400).unwrap();
        stream.meter.add(0);
        let meter = stream.meter.clone();
        assert_eq!(stream.finish(200).remaining(), Some(100));
        assert_eq!(passes(&layer.limiter(), "a", 200), 100);
        drop(meter);
        assert_eq!(used(&layer.limiter(), "a"), [100]);
    }
}

#[test]
fn body_that_holds_the_meter_is_settled_at_its_end_and_its_panic_is_a_500() {
    for (panics, paid) in [(false, 50), (true, 0)] {
        let handler = service_fn(async |request: Req| {
            let meter = Meter::of(request.extensions());
            meter.reserve(50).await.unwrap();
            let frames = stream::iter([Bytes::from("a")]).map(move |bytes| {
                assert!(!panics, "in the body that has {meter:?}");
                Ok::<_, Infallible>(Frame::data(bytes))
            });
            Ok::<_, Infallible>(Response::new(StreamBody::new(frames)))
        });
        let layer = prepaid(100);
        let mut response = at_once(layer.layer(handler).oneshot(keyed("a"))).unwrap();
        let read = async { while response.body_mut().frame().await.is_some() {} };
        assert_eq!(at_once(AssertUnwindSafe(read).catch_unwind()).is_err(), panics);
        if panics {
            drop(response);
        }
        assert_eq!(balance(&layer.limiter()), 100 - paid);
    }
}

#[test]
fn permit_is_refunded_if_its_holder_panics_or_cancels_but_its_work_is_not() {
    let limiter = prepaid(100).limiter();
    let permit = |added| {
        let permit = at_once(limiter.check("a")).unwrap();
        at_once(permit.meter().reserve(50)).unwrap();
        Option::into_iter(added).for_each(|units| permit.meter().add(units));
        permit
    };
    let holder = AssertUnwindSafe(permit(None));
    let panic = std::panic::catch_unwind(|| {
        let _held = holder;
        std::panic::resume_unwind(Box::new("in the job"))
    });
    permit(Some(3)).cancel();
    assert_eq!((panic.is_err(), balance(&limiter)), (true, 97));
}

#[test]
fn debit_lowers_the_balance_once_and_into_debt() {
    let limiter = prepaid(100).limiter();
    let debit =
        |id, amount| at_once(limiter.debit("a", id, amount)).map(|it| (it.is_new, it.balance));
    at_once(limiter.check_n("a", 30)).unwrap();
    assert_eq!([debit("first", 50), debit("first", 9)], [Ok((true, 20)), Ok((false, 20))]);
    assert_eq!(used(&limiter, "a"), [30]);
    assert_eq!(debit("second", 500), Ok((true, -480)));
    assert_eq!(at_once(limiter.top_up("a", "second", 481)).unwrap().balance, 1);
    assert_eq!(at_once(limiter.debit("new", "first", 5)).unwrap().balance, -5);
}
