//! Streams over real connections: the `token_stream` example, and callers who hang up.

#[expect(dead_code, reason = "its `main`")]
#[path = "../../../examples/token_stream.rs"]
mod example;

use std::convert::Infallible;

use axum::{Router, body::Body, routing::get};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use tower::ServiceExt;
use tower_quota::{Concurrency, ManualClock, Meter, UsageCap};

use super::{Caller, PROTOCOLS, Protocol, serve_axum};
use crate::support::*;

#[tokio::test]
async fn tokens_are_charged_as_streamed_under_the_plan_that_auth_chose() {
    let clock = ManualClock::new();
    let caller = Caller::new(
        serve_axum(example::app(example::limits().clock(&clock).build().unwrap())).await,
        Protocol::Http1,
    );
    let complete = async |key, max: u64| {
        caller.send(keyed(key).to(&format!("GET /v1/complete?max_tokens={max}"))).await
    };

    for code in ["RATE_LIMIT_EXCEEDED", "USAGE_CAPPED"] {
        // The answer stops at 500 tokens, and the rest of the reservation comes back.
        assert_eq!(complete("demo-alice", 600).await.body.len(), 500 * "la ".len());
        assert_eq!(complete("demo-alice", 501).await.refusal().1, code);
        assert_eq!(complete("demo-alice", 500).await.status, 200);
        clock.advance(MINUTE);
    }
    assert_eq!(complete("demo-alice", 1).await.refusal().1, "USAGE_CAPPED");
    assert_eq!(complete("demo-bob", 4_000).await.refusal().1, "COST_EXCEEDS_LIMIT");
    assert_eq!(complete("demo-paid-carol", 4_000).await.status, 200);
}

#[tokio::test]
async fn caller_pays_for_the_tokens_that_were_made_wherever_it_hangs_up() {
    for frames in [0, 1, 77, 500, 501] {
        let layer = example::limits().clock(&ManualClock::new()).build().unwrap();
        let request = keyed("demo-alice").to("GET /v1/complete?max_tokens=600");
        let mut response = example::app(layer.clone()).oneshot(request).await.unwrap();
        assert_eq!(used(&layer.limiter(), "alice"), [1, 600, 600]);
        for _ in 0..frames {
            response.body_mut().frame().await;
        }
        drop(response);
        assert_eq!(used(&layer.limiter(), "alice"), [0, frames.min(500), frames.min(500)]);
    }
}

#[tokio::test]
async fn caller_who_hangs_up_before_the_head_pays_the_reservation() {
    for protocol in PROTOCOLS {
        let (arrived, mut arrivals) = tokio::sync::mpsc::unbounded_channel();
        let upstream = async move |meter: Meter| {
            meter.reserve(500).await.unwrap();
            meter.add(0);
            let (_running, has_stopped) = tokio::sync::oneshot::channel::<()>();
            arrived.send(has_stopped).unwrap();
            std::future::pending::<()>().await
        };
        let layer = limits(&ManualClock::new(), UsageCap::daily(5_000).metered());
        let layer = layer.limit(Concurrency::new(1)).build().unwrap();
        let app = Router::new().route("/", get(upstream).layer(layer.clone())).layer(layer.clone());
        let caller = Caller::new(serve_axum(app).await, protocol);
        let has_stopped = tokio::select! {
            reply = caller.send(keyed("a")) => panic!("{reply:?}"),
            arrival = arrivals.recv() => arrival.unwrap(),
        };
        _ = has_stopped.await;
        assert_eq!(used(&layer.limiter(), "a"), [500, 0]);
    }
}

#[tokio::test]
async fn caller_who_hangs_up_mid_stream_pays_and_frees_its_slot() {
    let endless = async |meter: Meter| {
        meter.add(900);
        Body::from_stream(stream::iter([Ok::<_, Infallible>("so far")]).chain(stream::pending()))
    };
    for protocol in PROTOCOLS {
        let layer = limits(&ManualClock::new(), UsageCap::daily(5_000).metered())
            .limit(Concurrency::new(1))
            .build()
            .unwrap();
        let limiter = layer.limiter();
        let caller = Caller::new(
            serve_axum(Router::new().route("/", get(endless)).layer(layer)).await,
            protocol,
        );

        let mut response = caller
            .client
            .request(keyed("a").to(&format!("GET http://{}/", caller.server)))
            .await
            .unwrap();
        response.body_mut().frame().await.unwrap().unwrap();
        assert_eq!(caller.send(keyed("a")).await.refusal().1, "CONCURRENCY_LIMIT_EXCEEDED");

        drop(response);
        let settled = async {
            while used(&limiter, "a")[1] > 0 {
                tokio::task::yield_now().await;
            }
        };
        tokio::time::timeout(MINUTE, settled).await.unwrap();
        assert_eq!(used(&limiter, "a"), [900, 0]);
    }
}
