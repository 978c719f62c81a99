//! A streamed answer, charged by the token, with a free and a paid plan that auth chooses.
//!
//! `cargo run --example token_stream [address]`, then
//! `curl -iN -H 'x-api-key: demo-alice' 'http://127.0.0.1:3000/v1/complete?max_tokens=600'`
//!
//! Keys that start with `demo-paid-` are on the paid plan.

use std::{convert::Infallible, env, error::Error, net::SocketAddr, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::{Query, Request},
    http::{StatusCode, header::WWW_AUTHENTICATE},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use tokio::net::TcpListener;
use tower_quota::{
    Concurrency, Key, MemoryStore, Meter, Plan, Policy, RateLimitBuilder, RateLimitLayer, Refusal,
    SlidingWindow, UsageCap,
};

/// What auth has verified.
#[derive(Clone)]
struct Account {
    name: String,
    plan: &'static str,
}

/// Not yet built, so that a test can give it a manual clock.
pub(crate) fn limits() -> RateLimitBuilder {
    let plan = |streams, tokens_a_minute, tokens_a_day| {
        Plan::new()
            .limit(Concurrency::new(streams))
            .limit(SlidingWindow::new(tokens_a_minute, Duration::from_mins(1)).metered())
            .limit(UsageCap::daily(tokens_a_day).metered())
    };
    RateLimitLayer::builder(Key::extension(|account: &Account| account.name.as_str().into()))
        .policy(Policy::new(plan(1, 1_000, 2_000)).plan("paid", plan(10, 50_000, 5_000_000)))
        .plan_by(|request| request.extensions().get().map(|account: &Account| account.plan))
        .store(MemoryStore::new()) // A `FileStore` would keep the daily cap across restarts.
}

pub(crate) fn app(limits: RateLimitLayer) -> Router {
    Router::new()
        .route("/v1/complete", get(complete))
        .layer(limits)
        .layer(middleware::from_fn(auth))
}

#[derive(Deserialize)]
struct Prompt {
    max_tokens: u64,
}

async fn complete(meter: Meter, Query(prompt): Query<Prompt>) -> Result<Body, Refusal> {
    // Refuse before the stream starts if the longest answer could not be paid for.
    meter.reserve(prompt.max_tokens).await?;
    // A caller who hangs up before this returns pays the reservation, since the model may run on.
    // After that it pays for what is streamed, even if that is nothing.
    meter.add(0);
    let answer = ["la "; 500].into_iter().take(prompt.max_tokens as usize);
    Ok(Body::from_stream(stream::iter(answer).map(move |token| {
        meter.add(1);
        Ok::<_, Infallible>(token)
    })))
}

async fn auth(mut request: Request, next: Next) -> Response {
    let key = request.headers().get("x-api-key").and_then(|key| key.to_str().ok());
    let Some(name) = key.and_then(|key| key.strip_prefix("demo-")) else {
        return (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "ApiKey")]).into_response();
    };
    let account = Account {
        name: name.into(),
        plan: if name.starts_with("paid-") { "paid" } else { "free" },
    };
    request.extensions_mut().insert(account);
    next.run(request).await
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt::init();
    let listener =
        TcpListener::bind(env::args().nth(1).as_deref().unwrap_or("127.0.0.1:3000")).await?;
    println!("Listening on http://{}", listener.local_addr()?);
    let app = app(limits().build()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
