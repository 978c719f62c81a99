//! Checking, reading and resetting outside a request.

use tower::Layer;
use tower_quota::{ClientIp, Key, KeyValue, ManualClock, SlidingWindow, TokenBucket};

use crate::support::*;

#[test]
fn handle_shares_the_layers_allowances() {
    let clock = ManualClock::new();
    let layer = limits(&clock, SlidingWindow::new(5, HOUR).name("hourly"))
        .limit(TokenBucket::new(6, MINUTE))
        .build()
        .unwrap();
    let (api, limiter) = (layer.layer(Api::default()), layer.limiter());
    let usage = || -> Vec<_> {
        let usage = at_once(limiter.usage("a")).unwrap();
        let row = |it: &tower_quota::Allowance| {
            (
                it.name().to_owned(),
                it.limit(),
                it.used(),
                it.remaining(),
                it.reset_after().unwrap().as_secs(),
            )
        };
        usage.iter().map(row).collect()
    };
    let unused = [("hourly".into(), 5, 0, 5, 0), ("bucket-60s".into(), 6, 0, 6, 0)];
    assert_eq!(usage(), unused);
    assert_eq!(limiter.store().stats().keys, 0);

    assert_eq!(
        (api.admits(2, keyed("a")), passes(&limiter, "a", 1), passes(&limiter, "b", 5)),
        (2, 1, 5)
    );
    clock.advance(12 * SECOND);
    for _ in 0..2 {
        assert_eq!(usage(), [("hourly".into(), 5, 3, 2, 3_588), ("bucket-60s".into(), 6, 2, 4, 8)]);
    }

    at_once(limiter.reset("a")).unwrap();
    assert_eq!(usage(), unused);
    assert_eq!((api.admits(9, keyed("a")), api.admits(9, keyed("b"))), (5, 0));
}

#[test]
fn handle_can_name_every_kind_of_key() {
    let uuid = "67e55044-10b1-426f-9247-bb680e5fe0c8";
    let header = || Key::header("x-api-key");
    let address = || Key::client_ip(ClientIp::peer().ipv6_prefix(48));
    let route = || Key::route_in(["GET /users/{id}"]);
    let cases: [(Key, Req, KeyValue<'_>); 11] = [
        (Key::bearer(), request().header("authorization", "Bearer abc"), "abc".into()),
        (header(), keyed("42"), 42.into()),
        (header(), keyed("-42"), (-42).into()),
        (header(), keyed(uuid), uuid::Uuid::parse_str(uuid).unwrap().into()),
        (Key::extension(|id: &u64| (*id).into()), request().extension(7_u64), "7".into()),
        (header(), request(), KeyValue::shared()),
        (Key::global(), keyed("a"), KeyValue::shared()),
        (
            header().or(address()),
            request().peer("2001:db8:0:1::1"),
            ip("2001:db8:0:ff00::2").into(),
        ),
        (Key::bearer().or(header()), keyed("a"), KeyValue::fallback("a")),
        (header().and(route()), keyed("a").to("HEAD /users/1"), ("a", "GET /users/{id}").into()),
        (
            header().and(address().and(route())),
            keyed("1"),
            (1, ip("192.0.2.1"), "unmatched").into(),
        ),
    ];
    for (case, (key, request, value)) in cases.into_iter().enumerate() {
        let layer = once_for(key).build().unwrap();
        at_once(layer.limiter().check(value)).unwrap();
        assert_eq!(layer.layer(Api::default()).status(request), 429, "case {case}");
    }
}

#[cfg(feature = "axum")]
#[test]
fn handles_refusal_is_the_layers_response() {
    use axum::{Router, extract::State, routing::get};
    use tower_quota::{Limiter, Refusal, RequestIdLayer};

    async fn handler(State(limiter): State<Limiter>) -> Result<(), Refusal> {
        limiter.check(&String::from("a")).await?;
        Ok(())
    }
    let layer = once_for(Key::header("x-api-key")).build().unwrap();
    let api = Router::new()
        .route("/handler", get(handler))
        .route("/layer", get(async || ()).layer(layer.clone()))
        .with_state(layer.limiter())
        .layer(RequestIdLayer::new().trust_incoming());
    let ask = |line| api.ask(keyed("a").to(line).header("x-request-id", "abc"));

    assert_eq!(ask("GET /handler").status, 200);
    let (handler, layer) = (ask("GET /handler"), ask("GET /layer"));
    assert_eq!((handler.status, &handler.json()["request_id"]), (429, &"abc".into()));
    assert_eq!((handler.head.headers, handler.body), (layer.head.headers, layer.body));
}

#[cfg(feature = "tonic")]
#[test]
fn handles_refusal_is_the_layers_grpc_status() {
    use tonic_types::StatusExt;

    let limiter = limiter(&ManualClock::new(), TokenBucket::new(2, 3 * SECOND).burst(1));
    assert_eq!(passes(&limiter, "a", 1), 1);
    let status = tonic::Status::from(at_once(limiter.check("a")).unwrap_err());
    assert_eq!(status.code(), tonic::Code::ResourceExhausted);
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "1500");
    assert_eq!(status.get_details_retry_info().unwrap().retry_delay, Some(3 * SECOND / 2));
}
