//! Two tiers of protection: 10,000 calls in the trailing hour for each key, and a lockout for
//! each address that keeps sending wrong keys.
//!
//! `cargo run --example two_tier [address]`, then
//! `curl -i -H 'x-api-key: demo-alice' http://127.0.0.1:3000/v1/balance`
//!
//! With `--features redis` and `REDIS_URL=redis://127.0.0.1:6379`, all instances share one count.

use std::{env, error::Error, net::SocketAddr, time::Duration};

use axum::{
    Json, Router,
    extract::Request,
    http::{StatusCode, header::WWW_AUTHENTICATE},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use serde_json::json;
use tokio::net::TcpListener;
use tower_quota::{
    BuildError, ClientIp, Key, LockoutLayer, MemoryStore, RateLimitBuilder, RateLimitLayer,
    RequestIdLayer, SlidingWindow, Store,
};

pub(crate) fn limits(store: Store) -> RateLimitBuilder {
    RateLimitLayer::builder(Key::header("x-api-key"))
        .limit(SlidingWindow::new(10_000, Duration::from_hours(1)))
        .name("api")
        .store(store)
}

pub(crate) fn app(store: Store) -> Result<Router, BuildError> {
    let limits = limits(store.clone()).build()?;
    let lockout = LockoutLayer::builder(ClientIp::peer()).name("auth").store(store).build()?;

    Ok(Router::new()
        .route("/v1/balance", get(async || Json(json!({ "balance": 1_250 }))))
        .layer(limits)
        .layer(middleware::from_fn(auth))
        .layer(lockout)
        .layer(RequestIdLayer::new()))
}

fn store() -> Store {
    #[cfg(feature = "redis")]
    if let Ok(url) = env::var("REDIS_URL") {
        return tower_quota::RedisStore::new(url).into();
    }
    MemoryStore::new().into()
}

async fn auth(request: Request, next: Next) -> Response {
    match request.headers().get("x-api-key") {
        Some(key) if key.as_bytes().starts_with(b"demo-") => next.run(request).await,
        _ => (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "ApiKey")]).into_response(),
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt::init();
    let listener =
        TcpListener::bind(env::args().nth(1).as_deref().unwrap_or("127.0.0.1:3000")).await?;
    println!("Listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app(store())?.into_make_service_with_connect_info::<SocketAddr>())
        .await?;
    Ok(())
}
