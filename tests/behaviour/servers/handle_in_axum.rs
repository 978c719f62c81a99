//! A service whose auth is an extractor, so that no Layer can know the account.

use axum::{
    Router,
    extract::FromRequestParts,
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Response},
    routing::get,
};
use tower_quota::{
    Concurrency, Limiter, ManualClock, Permit, Plan, Policy, RequestIdLayer, SlidingWindow,
};

use super::{Caller, Protocol, serve_axum};
use crate::support::*;

struct Account {
    id: u64,
    _permit: Permit,
}

impl FromRequestParts<Limiter> for Account {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, limiter: &Limiter) -> Result<Self, Response> {
        let (id, plan) = match parts.headers["x-api-key"].as_bytes() {
            b"free" => (1, "free"),
            b"pro-old" | b"pro-new" => (2, "pro"),
            _ => return Err(StatusCode::UNAUTHORIZED.into_response()),
        };
        Ok(Self { id, _permit: limiter.plan(plan).check(id).await? })
    }
}

#[tokio::test]
async fn extractor_limits_by_account_through_the_handle() {
    let hourly =
        |count| Plan::new().limit(SlidingWindow::new(count, HOUR)).limit(Concurrency::new(1));
    let limiter = Limiter::builder()
        .policy(Policy::new(hourly(1)).plan("pro", hourly(2)))
        .clock(&ManualClock::new());
    let app = Router::new().route("/", get(async |account: Account| account.id.to_string()));
    let app = app.with_state(limiter.build().unwrap()).layer(RequestIdLayer::new());
    let caller = Caller::new(serve_axum(app).await, Protocol::Http1);

    for (key, id) in [("free", "1"), ("pro-old", "2"), ("pro-new", "2")] {
        assert_eq!(caller.send(keyed(key)).await.body, id);
    }
    for (key, limit) in [("free", 1), ("pro-old", 2), ("pro-new", 2)] {
        let reply = caller.send(keyed(key)).await;
        assert_eq!(
            (reply.status, reply.retry_after(), reply.trio()),
            (429, Some(3_600), Some((limit, 0, 3_600)))
        );
        assert_eq!(reply.json()["request_id"], reply.header("x-request-id").unwrap());
    }
    assert_eq!(caller.send(keyed("guess")).await.status, 401);
}
