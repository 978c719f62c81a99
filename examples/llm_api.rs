//! A language-model API in one Layer: requests, input tokens and output tokens a minute, for each
//! model, for an organisation and for each of its keys. It sells a month's included usage and then
//! credits. With `REDIS_URL`, instances count together.
//!
//! `cargo run --example llm_api --features redis [address]`, then
//! `curl -i -H 'authorization: Bearer demo-acme-1' http://127.0.0.1:3000/v1/chat --json
//! '{"model": "large", "prompt": "Say hello", "max_tokens": 100}'`
//!
//! Add `"stream": true` for a stream. `GET /v1/usage` has the totals, and `POST /v1/trial` adds credits.

use std::{convert::Infallible, env, error::Error, time::Duration};

use axum::{
    Extension, Json, Router,
    body::Body,
    extract::{FromRequest, Request, State},
    http::{
        HeaderMap, StatusCode,
        header::{AUTHORIZATION, WWW_AUTHENTICATE},
    },
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use futures_util::stream;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tower_quota::{
    Allowance, Credits, Headers, Key, Limiter, MemoryStore, Meter, RateLimitBuilder,
    RateLimitLayer, RedisStore, Refusal, RequestHead, SlidingWindow, Store, StoreError, UsageCap,
    UsageEvent,
};

const MODELS: [&str; 2] = ["small", "large"];
const TOKENS_FOR_A_CENT: usize = 10;

#[derive(Clone)]
struct Account {
    org: &'static str,
    key_id: u64,
    /// The counts of a custom deal, by the name of the limit.
    counts: &'static [(&'static str, u64)],
}

#[derive(Clone, Deserialize)]
struct Chat {
    model: String,
    prompt: String,
    max_tokens: u64,
    #[serde(default)]
    stream: bool,
}

/// The builder is not yet built, so that a test can give it a manual clock.
pub(crate) fn limits(store: impl Into<Store>) -> RateLimitBuilder {
    let org =
        |name, count| SlidingWindow::new(count, Duration::from_mins(1)).name(name).each("model");
    let key = |name, count| org(name, count).each("key");
    RateLimitLayer::builder(Key::extension(|account: &Account| account.org.into()))
        .scope("key", Key::extension(|account: &Account| account.key_id.into()))
        .scope("model", Key::extension(|chat: &Chat| chat.model.as_str().into()))
        .unit("input", |request| chat(request).map_or(0, |chat| count_tokens(&chat.prompt)))
        .unit("output", |request| chat(request).map_or(0, |chat| chat.max_tokens))
        .unit("cents", |_| 1)
        .limit(org("requests", 100))
        .limit(org("input", 30_000).unit("input"))
        .limit(org("output", 10_000).unit("output").metered())
        .limit(key("key-requests", 60))
        .limit(key("key-input", 20_000).unit("input"))
        .limit(key("key-output", 6_000).unit("output").metered())
        .limit(
            UsageCap::monthly(5_000).name("included").unit("cents").metered().then(Credits::new()),
        )
        .on_usage(warn_at_80_percent)
        .count_by(|request, limit| {
            let counts = request.extensions().get::<Account>()?.counts;
            counts.iter().find(|(name, _)| *name == limit).map(|&(_, count)| count)
        })
        .headers(Headers::none())
        .headers_with(write_headers)
        .name("llm")
        .store(store)
}

/// Of all instances' events, exactly one in each month crosses the level.
fn warn_at_80_percent(event: UsageEvent) {
    let level = event.limit() * 4 / 5;
    if event.limit_name() == "included"
        && event.used_before() < level
        && event.used_after() >= level
    {
        tracing::warn!(org = event.account(), "an organisation has used 80% of its included usage");
    }
}

fn chat(request: RequestHead<'_>) -> Option<&Chat> {
    request.extensions().get()
}

/// Tells the caller of whichever level has less left.
fn write_headers(allowances: &[Allowance], headers: &mut HeaderMap) {
    let units = [
        ("x-ratelimit-remaining-requests", None),
        ("x-ratelimit-remaining-tokens", Some("input")),
        ("x-ratelimit-remaining-output-tokens", Some("output")),
    ];
    for (name, unit) in units {
        let in_unit = allowances.iter().filter(|allowance| allowance.unit() == unit);
        if let Some(remaining) = in_unit.map(Allowance::remaining).min() {
            headers.insert(name, remaining.into());
        }
    }
}

pub(crate) fn app(limits: RateLimitLayer) -> Router {
    let limiter = limits.limiter();
    Router::new()
        .route("/v1/chat", post(complete))
        .route_layer(limits)
        .route_layer(middleware::from_fn(read_chat))
        .route("/v1/usage", get(usage))
        .route("/v1/trial", post(trial))
        .route_layer(middleware::from_fn(auth))
        .with_state(limiter)
}

/// The Layer has set `max_tokens` aside. What the model does not write is given back.
async fn complete(meter: Meter, Extension(chat): Extension<Chat>) -> Result<Response, Refusal> {
    let (output, cents) = (meter.unit("output"), meter.unit("cents"));
    let words = chat.prompt.split_whitespace().take(chat.max_tokens as usize);
    let words: Vec<_> = words.map(String::from).collect();
    if chat.stream {
        return Ok(stream_words(words, output, cents).into_response());
    }
    cents.charge(words.len().div_ceil(TOKENS_FOR_A_CENT) as u64).await?;
    output.add(words.len() as u64);
    Ok(Json(json!({ "model": chat.model, "text": words.join(" ") })).into_response())
}

/// Each line is paid for before it is sent, so the stream stops at a balance of zero.
fn stream_words(words: Vec<String>, output: Meter, cents: Meter) -> Body {
    // The caller pays for what is streamed, even if that is nothing.
    output.add(0);
    cents.add(0);
    let lines = stream::unfold((words, output, cents), async |(mut words, output, cents)| {
        let line: Vec<_> = words.drain(..words.len().min(TOKENS_FOR_A_CENT)).collect();
        if line.is_empty() {
            return None;
        }
        let text = match cents.charge(1).await {
            Ok(()) => {
                output.add(line.len() as u64);
                line.join(" ")
            }
            Err(refusal) => {
                words.clear();
                format!("error: {}", refusal.cause().code())
            }
        };
        Some((Ok::<_, Infallible>(text + "\n"), (words, output, cents)))
    });
    Body::from_stream(lines)
}

async fn usage(
    State(limiter): State<Limiter>,
    Extension(account): Extension<Account>,
) -> Result<Json<Value>, StoreError> {
    let usage = limiter.usage(account.org).await?;
    let named = |name| usage.iter().find(|it| it.name() == name).expect("the policy has it");
    Ok(Json(json!({
        "this_month": named("included").used(),
        "last_month": named("included").previous_used(),
        "balance": named("credits").remaining(),
    })))
}

/// A real service would top up when a payment arrives, with that payment's id.
async fn trial(State(limiter): State<Limiter>, Extension(account): Extension<Account>) -> Response {
    match limiter.top_up(account.org, "trial", 20).await {
        Ok(top_up) => Json(json!({ "balance": top_up.balance })).into_response(),
        Err(_) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    }
}

/// A real service would use the model's tokenizer.
fn count_tokens(text: &str) -> u64 {
    text.split_whitespace().count() as u64
}

/// The Layer reads no bodies, so this puts the parsed one where the Layer and the handler can see it.
async fn read_chat(request: Request, next: Next) -> Response {
    let (mut head, body) = request.into_parts();
    match Json::<Chat>::from_request(Request::from_parts(head.clone(), body), &()).await {
        // Each made-up name would otherwise come with a fresh allowance.
        Ok(Json(chat)) if !MODELS.contains(&chat.model.as_str()) => {
            (StatusCode::NOT_FOUND, "There is no such model.").into_response()
        }
        Ok(Json(chat)) => {
            head.extensions.insert(chat);
            next.run(Request::from_parts(head, Body::empty())).await
        }
        Err(rejection) => rejection.into_response(),
    }
}

/// A real service would read the account, and its deal, from a database.
async fn auth(mut request: Request, next: Next) -> Response {
    let account = match request.headers().get(AUTHORIZATION).and_then(|it| it.to_str().ok()) {
        Some("Bearer demo-acme-1") => Account { org: "acme", key_id: 1, counts: &[] },
        Some("Bearer demo-acme-2") => Account { org: "acme", key_id: 2, counts: &[] },
        Some("Bearer demo-globex") => Account {
            org: "globex",
            key_id: 3,
            counts: &[("requests", 250), ("key-requests", 250)],
        },
        Some("Bearer demo-initech") => {
            Account { org: "initech", key_id: 4, counts: &[("included", 50)] }
        }
        _ => return (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")]).into_response(),
    };
    request.extensions_mut().insert(account);
    next.run(request).await
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt::init();
    let store: Store = match env::var("REDIS_URL") {
        Ok(url) => RedisStore::new(url).into(),
        Err(_) => MemoryStore::new().into(),
    };
    let limits = limits(store.clone()).build()?;
    store.ready().await?;

    let listener =
        TcpListener::bind(env::args().nth(1).as_deref().unwrap_or("127.0.0.1:3000")).await?;
    println!("Listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app(limits)).await?)
}
