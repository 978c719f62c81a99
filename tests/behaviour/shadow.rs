//! Shadow mode changes nothing that a caller sees.

use std::time::Duration;

use tower::Layer;
use tower_quota::{
    Concurrency, Credits, FixedWindow, Headers, Key, Limit, ManualClock, MemoryStore, Plan, Policy,
    RateLimitLayer, SlidingWindow, TokenBucket, UsageCap,
};

use crate::support::{in_flight::InFlight, slow_auth::*, *};

fn shadows(count: u64) -> [Limit; 6] {
    [
        SlidingWindow::new(count, MINUTE).shadow().into(),
        TokenBucket::new(count, MINUTE).shadow().into(),
        FixedWindow::new(count, MINUTE).shadow().into(),
        Concurrency::new(count).shadow().into(),
        UsageCap::daily(count).shadow().into(),
        Credits::new().shadow().into(),
    ]
}

#[test]
fn replies_are_the_same_with_a_shadow_limit_as_without() {
    for headers in [Headers::default(), Headers::ietf()] {
        let replies = |shadow: Option<Limit>| {
            let real = limits(&ManualClock::new(), SlidingWindow::new(3, HOUR)).headers(headers);
            let api = limited(shadow.into_iter().fold(real, |builder, limit| builder.limit(limit)));
            [(); 5]
                .map(|()| api.ask(keyed("a")))
                .map(|reply| (reply.status, reply.head.headers, reply.body))
        };
        for shadow in shadows(0).into_iter().chain(shadows(1)) {
            assert_eq!(replies(Some(shadow)), replies(None));
        }
    }
}

#[test]
fn layer_of_shadows_sends_no_header_no_400_and_no_500() {
    for (key, headers) in [
        (Key::header("x-api-key"), Headers::ietf()),
        (Key::extension(|id: &u64| id.into()), Headers::default()),
    ] {
        let layer = RateLimitLayer::builder(key)
            .limit(SlidingWindow::new(1, HOUR).shadow())
            .headers(headers);
        let api = limited(layer);
        for request in [keyed("a"), keyed("a"), keyed("a").header("x-api-key", "b")] {
            let reply = api.ask(request);
            assert_eq!((reply.status, reply.head.headers.len()), (200, 0));
        }
    }
}

#[test]
fn shadow_limit_counts_only_what_it_would_have_admitted() {
    for shadow in shadows(2) {
        let layer = limits(&ManualClock::new(), shadow).build().unwrap();
        _ = at_once(layer.limiter().top_up("a", "first", 2));
        let [_first, _second, spared] =
            [(); 3].map(|()| InFlight::start(&layer, keyed("a")).unwrap());
        spared.finish(500);
        let usage = at_once(layer.limiter().usage("a")).unwrap();
        assert_eq!((usage[0].used(), usage[0].is_shadow()), (2, true));
    }
}

#[test]
fn shadow_limit_refuses_no_reservation_and_needs_no_room() {
    let layer = limits(&ManualClock::new(), UsageCap::daily(10).metered().shadow())
        .store(MemoryStore::new().max_keys(1));
    let layer = layer.build().unwrap();
    for key in ["a", "b"] {
        let request = InFlight::start(&layer, keyed(key)).unwrap();
        request.reserve(500).unwrap();
        assert_eq!(request.finish(200).status, 200);
        assert_eq!(used(&layer.limiter(), key), [0]);
    }
}

#[test]
fn limit_that_leaves_shadow_mode_keeps_its_usage() {
    let limiter = limiter(&ManualClock::new(), SlidingWindow::new(5, HOUR).shadow());
    assert_eq!(passes(&limiter, "a", 3), 3);
    limiter.replace(Policy::new(Plan::new().limit(SlidingWindow::new(5, HOUR)))).unwrap();
    assert_eq!(passes(&limiter, "a", 9), 2);
}

#[tokio::test(start_paused = true)]
async fn shadow_lockout_lists_its_locks_and_neither_refuses_nor_queues() {
    let layer = lockout(&ManualClock::new(), 3).shadow().build().unwrap();
    let delay = Duration::from_millis(50);
    let api = layer.layer(slow(&Api::default(), delay));
    let start = tokio::time::Instant::now();
    let replies = all(&api, (0..100).map(|n| keyed(format!("wrong-{n}")))).await;
    assert_eq!((count(&replies, 401), start.elapsed()), (100, delay));
    assert_eq!(layer.locks().list().await.unwrap().len(), 1);
    assert_eq!(count(&all(&api, [keyed("valid"), Req::default()].into_iter()).await, 200), 2);
}
