//! 20 calls a second for each partner, summed over all of its keys and routes.
//! Keys look like `demo-<partner>-<client>`, and only refusals have rate-limit headers.
//!
//! `cargo run --example partner_bucket [address]`, then
//! `curl -i -H 'x-api-key: demo-acme-web' http://127.0.0.1:3000/v1/stats`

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
use tower_quota::{Headers, Key, RateLimitBuilder, RateLimitLayer, RequestIdLayer, TokenBucket};

/// What auth has verified.
#[derive(Clone)]
struct Partner(String);

/// Not yet built, so that a test can give it a manual clock.
pub(crate) fn limits() -> RateLimitBuilder {
    RateLimitLayer::builder(Key::extension(|Partner(name)| name.into()).loggable())
        .limit(TokenBucket::new(20, Duration::from_secs(1)).burst(20))
        .headers(Headers::default().on_refusals_only())
}

pub(crate) fn app(limits: RateLimitLayer) -> Router {
    Router::new()
        .route("/v1/stats", get(async || Json(json!({ "listeners": 42 }))))
        .route("/v1/broadcasts", get(async || Json(json!({ "broadcasts": [] }))))
        .layer(limits)
        .layer(middleware::from_fn(auth))
        .layer(RequestIdLayer::new())
}

async fn auth(mut request: Request, next: Next) -> Response {
    let key = request.headers().get("x-api-key").and_then(|key| key.to_str().ok());
    let Some(partner) = key.and_then(|key| key.strip_prefix("demo-")?.split('-').next()) else {
        return (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "ApiKey")]).into_response();
    };
    let partner = Partner(partner.to_owned());
    request.extensions_mut().insert(partner);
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
