//! Limits that change without a deploy: a policy file that reloads, metrics, and routes for support.
//! Keys look like `demo-<account>`, or `demo-pro-<account>` on the `pro` plan.
//!
//! `ADMIN_TOKEN=secret cargo run --example operate --features metrics,serde [address]`, then
//! `curl -i -H 'x-api-key: demo-alice' http://127.0.0.1:3000/v1/balance`
//!
//! The policy is in `POLICY_FILE`, or `examples/policy.toml`. `LOG_LEVEL=debug` logs every refusal.
//! Prometheus text is at `/metrics`.
//! These take `Authorization: Bearer <token>`:
//!
//! - `GET /admin/usage/<account>[?plan=pro]`, and `DELETE` to reset it
//! - `GET /admin/locks`, and `DELETE /admin/locks/<address>` to lift one

use std::{env, error::Error, fs, net::SocketAddr, path::PathBuf, thread, time::Duration};

use axum::{
    Json, Router,
    extract::{Path, Query, Request, State},
    http::{StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{delete, get},
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use serde::Deserialize;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tower_quota::{
    Allowance, BuildError, ClientIp, Key, Limiter, Lock, LockoutLayer, Locks, Policy,
    RateLimitBuilder, RateLimitLayer, RequestIdLayer, StoreError,
};

/// What auth has verified. Limits go by the id, so the policy file holds no credential.
#[derive(Clone)]
struct Account {
    id: String,
    plan: Option<&'static str>,
}

/// Not yet built, so that a test can give it a manual clock.
pub(crate) fn limits(policy: Policy) -> RateLimitBuilder {
    RateLimitLayer::builder(Key::extension(|account: &Account| (&account.id).into()).loggable())
        .policy(policy)
        .plan_by(|request| request.extensions().get::<Account>()?.plan)
        .name("api")
}

pub(crate) fn app(
    limits: RateLimitLayer,
    admin_token: String,
    metrics: PrometheusHandle,
) -> Result<Router, BuildError> {
    let lockout = |name| LockoutLayer::builder(ClientIp::peer()).name(name).build();
    let (callers, admins) = (lockout("auth")?, lockout("admin")?);
    // Support has a lockout of its own, so that it can lift a lock on its own address.
    let admin = Router::new()
        .route("/usage/{account}", get(usage).delete(reset).with_state(limits.limiter()))
        .route("/usage/{account}/{limit}", delete(reset_limit).with_state(limits.limiter()))
        .route("/locks", get(list_locks))
        .route("/locks/{*address}", delete(lift_lock))
        .with_state(callers.locks())
        .layer(middleware::from_fn_with_state(admin_token, admin_auth))
        .layer(admins);

    Ok(Router::new()
        .route("/v1/balance", get(async || Json(json!({ "balance": 1_250 }))))
        .route_layer(limits)
        .route_layer(middleware::from_fn(auth))
        .route_layer(callers)
        .nest("/admin", admin)
        .route("/metrics", get(async move || metrics.render()))
        .layer(RequestIdLayer::new()))
}

async fn auth(mut request: Request, next: Next) -> Response {
    let key = request.headers().get("x-api-key").and_then(|key| key.to_str().ok());
    let account = match key.and_then(|key| key.strip_prefix("demo-")) {
        None => {
            return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "ApiKey")])
                .into_response();
        }
        Some(id) => match id.strip_prefix("pro-") {
            Some(id) => Account { id: id.into(), plan: Some("pro") },
            None => Account { id: id.into(), plan: None },
        },
    };
    request.extensions_mut().insert(account);
    next.run(request).await
}

async fn admin_auth(State(token): State<String>, request: Request, next: Next) -> Response {
    let sent = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|line| line.as_bytes().strip_prefix(b"Bearer "));
    if sent.is_some_and(|sent| sent.ct_eq(token.as_bytes()).into()) {
        return next.run(request).await;
    }
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")]).into_response()
}

#[derive(Deserialize)]
struct Under {
    plan: Option<String>,
}

async fn usage(
    State(limiter): State<Limiter>,
    Path(account): Path<String>,
    Query(Under { plan }): Query<Under>,
) -> Result<Json<Value>, StoreError> {
    let usage = plan.map(|plan| limiter.plan(&plan)).unwrap_or(limiter).usage(account).await?;
    let row = |it: &Allowance| json!({ "name": it.name(), "limit": it.limit(), "used": it.used(), "remaining": it.remaining(), "shadow": it.is_shadow() });
    Ok(Json(usage.iter().map(row).collect()))
}

async fn reset(
    State(limiter): State<Limiter>,
    Path(account): Path<String>,
) -> Result<StatusCode, StoreError> {
    tracing::info!(account, "support resets usage");
    limiter.reset(account).await.map(|()| StatusCode::NO_CONTENT)
}

async fn reset_limit(
    State(limiter): State<Limiter>,
    Path((account, limit)): Path<(String, String)>,
) -> Result<StatusCode, StoreError> {
    tracing::info!(account, limit, "support resets one limit");
    limiter.reset_limit(account, &limit).await.map(|()| StatusCode::NO_CONTENT)
}

async fn list_locks(State(locks): State<Locks>) -> Result<Json<Value>, StoreError> {
    let row = |lock: &Lock| json!({ "address": lock.address.to_string(), "seconds": lock.remaining.as_secs() });
    Ok(Json(locks.list().await?.iter().map(row).collect()))
}

async fn lift_lock(State(locks): State<Locks>, Path(address): Path<String>) -> Response {
    tracing::info!(address, "support lifts a lock");
    match address.parse::<tower_quota::ClientAddr>() {
        Ok(address) => locks.lift(address).await.map(|()| StatusCode::NO_CONTENT).into_response(),
        Err(error) => (StatusCode::BAD_REQUEST, error.to_string()).into_response(),
    }
}

/// Follows the policy file by its text, which also notices a replaced file or a changed link.
pub(crate) struct Watch {
    path: PathBuf,
    /// What the last look found, and whether that has been acted on.
    seen: Result<String, String>,
    is_handled: bool,
}

impl Watch {
    pub(crate) fn start(path: PathBuf) -> Result<(Self, Policy), String> {
        let watch = Self { seen: read(&path), path, is_handled: true };
        let policy =
            watch.policy().map_err(|error| format!("{}: {error}", watch.path.display()))?;
        Ok((watch, policy))
    }

    /// A change counts once two looks agree, so a file that is still being written does not.
    pub(crate) fn look(&mut self, limiter: &Limiter) {
        let text = read(&self.path);
        if text != self.seen {
            (self.seen, self.is_handled) = (text, false);
        } else if !std::mem::replace(&mut self.is_handled, true) {
            let replace = |policy| limiter.replace(policy).map_err(|error| error.to_string());
            let (path, outcome) = (self.path.display(), self.policy().and_then(replace));
            metrics::gauge!("policy_file_rejected").set(u8::from(outcome.is_err()));
            match outcome {
                Ok(()) => tracing::info!("{path} is now in force"),
                Err(error) => {
                    tracing::error!("{path} is not used, and the running policy stays: {error}")
                }
            }
        }
    }

    fn policy(&self) -> Result<Policy, String> {
        toml::from_str(self.seen.as_ref()?).map_err(|error| error.to_string())
    }
}

fn read(path: &PathBuf) -> Result<String, String> {
    fs::read_to_string(path).map_err(|error| error.to_string())
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    let level = env::var("LOG_LEVEL").ok().and_then(|level| level.parse().ok());
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(level.unwrap_or(tracing::Level::INFO))
        .init();
    let outcome = serve().await.inspect_err(|error| eprintln!("{error}"));
    u8::from(outcome.is_err()).into()
}

async fn serve() -> Result<(), Box<dyn Error>> {
    // Before any Layer is built, since that is when its metrics are registered.
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let path = env::var_os("POLICY_FILE").unwrap_or("examples/policy.toml".into());
    let (mut watch, policy) = Watch::start(path.into())?;
    let limits = limits(policy).build()?;
    let limiter = limits.limiter();
    thread::spawn(move || {
        loop {
            thread::sleep(Duration::from_millis(400));
            watch.look(&limiter);
        }
    });

    let admin_token =
        env::var("ADMIN_TOKEN").ok().filter(|token| !token.is_empty()).unwrap_or_else(|| {
            let token = uuid::Uuid::new_v4().simple().to_string();
            println!("ADMIN_TOKEN is not set, so for this run it is {token}");
            token
        });
    let listener =
        TcpListener::bind(env::args().nth(1).as_deref().unwrap_or("127.0.0.1:3000")).await?;
    println!("Listening on http://{}", listener.local_addr()?);
    let app = app(limits, admin_token, metrics)?;
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
