//! Requests, other providers' replies, and policy files.

use std::{
    convert::Infallible,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use axum::{Router, routing::any};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use http_body_util::Full;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{
    ClientIp, Headers, Key, Limiter, LockoutLayer, ManualClock, MemoryStore, Plan, Policy,
    RateLimitLayer, RequestIdLayer, SlidingWindow, client::PoliteLayer,
};

use crate::{Target, support::*};

pub(crate) const REQUEST: Target = Target {
    seeds: &[
        b"/export/?key=a%20b\nx-forwarded-for:203.0.113.9, 192.0.2.7:80\nauthorization:Bearer abc\nx-model:m",
        b"/a/..%2Ffiles/x;v=1\nforwarded:for=\"[2001:db8::1]:4\";by=x\nx-request-id:7\ncontent-type:application/grpc",
        b"/open\nx-api-key:a\nratelimit:\"a\";r=1;t=2\nx-ratelimit-remaining:3\ncache-control:private, max-age=5",
        b"/users/7?connect=v1\nx-api-key:a\nx-api-key:b\nwww-authenticate:Bearer error=\"expired\"",
    ],
    run: request_reaches_no_closed_route,
};

pub(crate) const REPLY: Target = Target {
    seeds: &[
        b"429\nretry-after:2.5\nx-ratelimit-reset-tokens:6m0s\n{\"error\":{\"code\":\"insufficient_quota\"}}",
        b"403\nx-ratelimit-remaining:0\nx-ratelimit-reset:1767225630\ndate:Thu, 01 Jan 2026 00:00:00 GMT",
        b"429\nratelimit:\"a\";r=0;t=20\nanthropic-ratelimit-tokens-reset:2026-01-01T00:00:09Z",
        b"503\nretry-after:Thu, 01 Jan 2026 00:00:09 GMT\n{\"code\":\"LIMITER_UNAVAILABLE\"}",
    ],
    run: reply_makes_the_client_neither_spin_nor_hang,
};

pub(crate) const POLICY: Target = Target {
    seeds: &[
        include_bytes!("../behaviour/fixtures/metered-api.toml"),
        br#"{"default":{"limits":[{"name":"a","kind":"token-bucket","count":"10,000","per":"1.5h","each":"m","unit":"t"}]},"overrides":{"k":{"a":5}}}"#,
        br#"{"default":{"limits":[{"kind":"monthly-cap","count":5,"time_zone":"+02:00","then":{"kind":"credits"}}]}}"#,
    ],
    run: policy_that_loads_can_be_used,
};

/// Returns the first line, the headers among the other lines, and the last line.
fn message(input: &[u8]) -> (&[u8], HeaderMap, &[u8]) {
    let lines: Vec<_> = input.split(|&byte| byte == b'\n').collect();
    let header = |line: &&[u8]| {
        let (name, value) = line.split_at(line.iter().position(|&byte| byte == b':')?);
        Some((HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(&value[1..]).ok()?))
    };
    (lines[0], lines[1..].iter().filter_map(header).collect(), lines[lines.len() - 1])
}

/// The handler of the open routes sends the request's headers back, as if they were an upstream's.
static APP: LazyLock<Router> = LazyLock::new(|| {
    const CLOSED: [&str; 3] = ["/export", "/files/{*path}", "/users/{id}"];
    let echo = async |headers: HeaderMap| {
        let is_wrong = headers.contains_key("www-authenticate");
        (if is_wrong { StatusCode::UNAUTHORIZED } else { StatusCode::OK }, headers)
    };
    let plan = Plan::new().limit(SlidingWindow::new(MAX_COUNT, HOUR).each("model"));
    let (mut router, mut plan) = (Router::new().fallback(echo), plan);
    for route in CLOSED {
        router = router.route(route, any(StatusCode::IM_A_TEAPOT));
        plan = plan.route(route, SlidingWindow::new(0, HOUR));
    }
    let limits = |headers| {
        let key = Key::any_of([Key::bearer(), Key::header("x-api-key"), Key::query("key")]);
        let builder = RateLimitLayer::builder(key).scope("model", Key::header("x-model"));
        builder.policy(Policy::new(plan.clone())).headers(headers).build().unwrap()
    };
    let lockout = |header| {
        let proxies = ClientIp::behind(["192.0.2.0/24"]).header(header);
        LockoutLayer::builder(proxies).cooldown(MILLISECOND).build().unwrap()
    };
    router.layer((
        RequestIdLayer::new().trust_incoming(),
        lockout("x-forwarded-for"),
        lockout("forwarded"),
        limits(Headers::default()),
        limits(Headers::ietf()),
    ))
});

fn request_reaches_no_closed_route(input: &[u8]) {
    let (path, headers, _) = message(input);
    let Ok(uri) = path.try_into() else { return };
    let mut request = request();
    (*request.uri_mut(), *request.headers_mut()) = (uri, headers);
    let reply = APP.ask(request);
    assert!([200, 400, 401, 429].contains(&reply.status), "{reply:?}");
    if matches!(reply.status, 400 | 429) {
        assert!(reply.json()["code"].is_string());
    }
}

fn reply_makes_the_client_neither_spin_nor_hang(input: &[u8]) {
    let (status, headers, body) = message(input);
    let Ok(status) = StatusCode::from_bytes(status) else { return };
    let mut response = Response::new(Full::new(Bytes::copy_from_slice(body)));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    let calls = Arc::new(AtomicU64::new(0));
    let counted = Arc::clone(&calls);
    let provider = service_fn(move |_| {
        counted.fetch_add(1, SeqCst);
        std::future::ready(Ok::<_, Infallible>(response.clone()))
    });
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let client = PoliteLayer::builder().retries(2).build().unwrap().layer(provider);
        let start = tokio::time::Instant::now();
        let reply = Reply::read(client.oneshot(request()).await.unwrap()).await;
        let retries = calls.load(SeqCst) as u32 - 1;
        assert!(retries <= 2 && reply.body == body);
        assert!((retries * SECOND..=retries * (MINUTE + SECOND)).contains(&start.elapsed()));
    });
}

fn policy_that_loads_can_be_used(input: &[u8]) {
    let policy = toml::from_slice::<Policy>(input).ok().or(serde_json::from_slice(input).ok());
    let Some(policy) = policy else { return };
    let builder = Limiter::builder().policy(policy).store(MemoryStore::new());
    let Ok(limiter) = builder.clock(&ManualClock::new()).build() else { return };
    let before = used(&limiter, "k");
    if let Ok(permit) = at_once(limiter.check("k")) {
        permit.cancel();
    }
    assert_eq!(used(&limiter, "k"), before);
}
