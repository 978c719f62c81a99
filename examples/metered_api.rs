//! A paid API: windows for each endpoint and kind of key, a limit on requests in flight, a monthly
//! cap on posts read, and prepaid credits. Usage is kept in `USAGE_FILE`, or a temporary file.
//!
//! `cargo run --example metered_api --features persist [address]`, then
//! `curl -i -H 'x-api-key: demo-app-acme' 'http://127.0.0.1:3000/v2/search?n=3'`

use std::{env, error::Error, net::SocketAddr, time::Duration};

use axum::{
    Json, Router,
    extract::{Path, Query, Request, State},
    http::{HeaderMap, StatusCode, header::WWW_AUTHENTICATE},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tower_quota::{
    Concurrency, Credits, FileStore, FixedWindow, Headers, Key, Limiter, Meter, Plan, Policy,
    RateLimitBuilder, RateLimitLayer, Refusal, RequestIdLayer, StoreError, UsageCap,
};

const SECOND: Duration = Duration::from_secs(1);
const QUARTER_HOUR: Duration = Duration::from_secs(15 * 60);
const DAY: Duration = Duration::from_secs(24 * 3_600);

fn policy() -> Policy {
    let window = |count| FixedWindow::new(count, QUARTER_HOUR);
    // The name makes it one cap for all three routes.
    let posts_read = || UsageCap::monthly(3_000_000).name("posts").metered().refund_on(400..600);
    let any_key = Plan::new()
        .limit(Concurrency::new(50))
        .route("GET /v2/posts/{id}", posts_read())
        .route("GET /v2/search", posts_read())
        .route("GET /v2/archive", posts_read())
        .route("GET /v2/archive", FixedWindow::new(1, SECOND))
        .route("GET /v2/usage", window(50))
        .route("POST /v2/translations", Credits::new());
    let app = (any_key.clone())
        .route("GET /v2/posts/{id}", window(450))
        .route("GET /v2/search", window(450))
        .route("GET /v2/archive", window(300))
        .route("POST /v2/posts", FixedWindow::new(10_000, DAY));
    let user = any_key
        .route("GET /v2/posts/{id}", window(900))
        .route("GET /v2/search", window(300))
        .route("POST /v2/posts", window(100));
    Policy::new(user).plan("app", app)
}

/// Not yet built, so that a test can give it a manual clock.
pub(crate) fn limits(store: FileStore) -> RateLimitBuilder {
    RateLimitLayer::builder(Key::header("x-api-key"))
        .policy(policy())
        .plan_by(|request| api_key(request.headers()).starts_with(b"demo-app-").then_some("app"))
        .headers(Headers::hyphenated())
        .name("api")
        .store(store)
}

pub(crate) fn app(limits: RateLimitLayer) -> Router {
    Router::new()
        .route(
            "/v2/posts/{id}",
            get(async |Path(id): Path<String>| Json(json!({ "data": { "id": id } }))),
        )
        .route("/v2/search", get(search))
        .route("/v2/archive", get(search))
        .route("/v2/posts", post(async || Json(json!({ "data": { "id": "1" } }))))
        .route("/v2/usage", get(usage))
        .route("/v2/translations", post(async || Json(json!({ "text": "bonjour" }))))
        .route("/v2/credits/trial", post(grant_trial))
        .with_state(limits.limiter())
        .layer(limits)
        .layer(middleware::from_fn(auth))
        .layer(RequestIdLayer::new())
}

#[derive(Deserialize)]
struct Search {
    n: Option<u64>,
}

async fn search(meter: Meter, Query(Search { n }): Query<Search>) -> Result<Json<Value>, Refusal> {
    let count = n.unwrap_or(10).min(100);
    meter.reserve(count).await?;
    let posts: Vec<_> = (0..count).map(|id| json!({ "id": id.to_string() })).collect();
    meter.add(posts.len() as u64);
    Ok(Json(json!({ "data": posts })))
}

async fn usage(
    State(limiter): State<Limiter>,
    headers: HeaderMap,
) -> Result<Json<Value>, StoreError> {
    let usage = limiter.usage(api_key(&headers)).await?;
    let posts = usage.iter().find(|allowance| allowance.name() == "posts");
    Ok(Json(posts.map(|posts| json!({ "used": posts.used(), "cap": posts.limit() })).into()))
}

/// A payment webhook would do the same with the payment's id. Repeating an id adds nothing.
async fn grant_trial(
    State(limiter): State<Limiter>,
    headers: HeaderMap,
) -> Result<Json<Value>, StatusCode> {
    let top_up = limiter.top_up(api_key(&headers), "trial", 5).await;
    Ok(Json(json!({ "balance": top_up.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?.balance })))
}

fn api_key(headers: &HeaderMap) -> &[u8] {
    headers.get("x-api-key").map_or(&[], |key| key.as_bytes())
}

async fn auth(request: Request, next: Next) -> Response {
    if api_key(request.headers()).starts_with(b"demo-") {
        return next.run(request).await;
    }
    (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "ApiKey")]).into_response()
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt::init();
    let temporary = tempfile::tempdir()?;
    let path =
        env::var_os("USAGE_FILE").map_or_else(|| temporary.path().join("usage.db"), Into::into);
    let limits = limits(FileStore::open(path)?).build()?;
    let limiter = limits.limiter();

    let listener =
        TcpListener::bind(env::args().nth(1).as_deref().unwrap_or("127.0.0.1:3000")).await?;
    println!("Listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app(limits).into_make_service_with_connect_info::<SocketAddr>())
        .with_graceful_shutdown(stop_signal()?)
        .await?;
    Ok(limiter.store().flush().await?)
}

/// Ctrl-C, or the signal with which a service manager stops a process.
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_close()?;
    Ok(async move {
        tokio::select! {
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    })
}
