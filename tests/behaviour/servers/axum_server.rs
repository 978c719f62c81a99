//! axum, which makes and clones services in many places, and tower-http beside our Layers.

use std::{net::SocketAddr, time::Duration};

use axum::{
    Router,
    body::Body,
    response::{IntoResponse, Response},
    routing::get,
};
use http::{Request, StatusCode};
use tower::{Layer, ServiceBuilder};
use tower_http::{
    auth::AsyncRequireAuthorizationLayer,
    cors::{Any, CorsLayer},
    trace::TraceLayer,
};
use tower_quota::{
    ClientIp, Headers, Key, LockoutLayer, ManualClock, RateLimitLayer, RequestIdLayer,
    SlidingWindow,
};

use super::{Caller, PROTOCOLS, Protocol, listen, serve_axum};
use crate::support::{slow_auth::count, *};

fn two_routes() -> Router {
    Router::new().route("/a", get(async || "a")).route("/b", get(async || "b"))
}

#[tokio::test]
async fn routes_and_connections_share_one_state_however_the_layer_is_added() {
    let ways: [fn(RateLimitLayer) -> Router; 4] = [
        |limits| Router::new().nest("/v1", two_routes()).layer(limits),
        |limits| Router::new().nest("/v1", two_routes()).route_layer(limits),
        |limits| Router::new().nest("/v1", two_routes().layer(limits)),
        |limits| Router::new().nest_service("/v1", limits.layer(two_routes())),
    ];
    for (way, protocol) in ways.iter().flat_map(|way| PROTOCOLS.map(|protocol| (way, protocol))) {
        let app = way(limits(&ManualClock::new(), SlidingWindow::new(5, HOUR)).build().unwrap());
        // Served like this, axum calls `layer` again for each connection.
        let (listener, server) = listen().await;
        tokio::spawn(axum::serve(listener, app).into_future());

        let mut replies = Vec::new();
        for line in ["GET /v1/a", "GET /v1/b"].repeat(25) {
            replies.push(Caller::new(server, protocol).send(keyed("a").to(line)).await);
        }
        assert_eq!((count(&replies, 200), count(&replies, 429)), (5, 45));
    }
}

#[tokio::test]
async fn forgetting_connect_info_is_a_500() {
    let (listener, server) = listen().await;
    let app = two_routes().layer(LockoutLayer::builder(ClientIp::peer()).build().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    assert_eq!(Caller::new(server, Protocol::Http1).send(request().to("GET /a")).await.status, 500);
}

#[derive(Clone)]
struct Account(u64);

async fn authorize(mut request: Request<Body>) -> Result<Request<Body>, Response> {
    if request.headers().get("authorization").is_none_or(|value| value != "Bearer valid") {
        return Err(StatusCode::UNAUTHORIZED.into_response());
    }
    request.extensions_mut().insert(Account(7));
    Ok(request)
}

/// The stack in the docs: CORS outside everything that can refuse.
fn browser_api(clock: &ManualClock) -> Router {
    let limits = RateLimitLayer::builder(Key::extension(|&Account(id)| id.into()))
        .limit(SlidingWindow::new(2, MINUTE));
    let cors = CorsLayer::new().allow_origin(Any).allow_headers([http::header::AUTHORIZATION]);
    let outer = ServiceBuilder::new()
        .layer(RequestIdLayer::new())
        .layer(TraceLayer::new_for_http())
        .layer(cors.expose_headers(Headers::default().names()))
        .layer(lockout(clock, 2).build().unwrap())
        .layer(AsyncRequireAuthorizationLayer::new(authorize));
    two_routes().layer(limits.clock(clock).build().unwrap()).layer(outer)
}

#[tokio::test]
async fn preflights_cost_nothing_and_a_browser_can_read_a_refusal() {
    for protocol in PROTOCOLS {
        let caller = Caller::new(serve_axum(browser_api(&ManualClock::new())).await, protocol);
        let send =
            async |request: Req| caller.send(request.header("origin", "https://app.example")).await;
        let get = |token| request().to("GET /a").header("authorization", token);

        for status in [200, 200, 429] {
            let preflight =
                request().to("OPTIONS /a").header("access-control-request-method", "GET");
            assert_eq!(send(preflight).await.status, 200);
            let reply = send(get("Bearer valid")).await;
            assert_eq!(
                (reply.status, reply.header("access-control-allow-origin")),
                (status, Some("*"))
            );
            let exposed = reply.header("access-control-expose-headers").unwrap();
            assert!(
                ["retry-after", "x-ratelimit-reset", "x-request-id"]
                    .iter()
                    .all(|name| exposed.contains(name))
            );
        }
        for status in [401, 401, 429] {
            let reply = send(get("Bearer guess")).await;
            assert_eq!(
                (reply.status, reply.header("access-control-allow-origin")),
                (status, Some("*"))
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn parallel_guesses_over_http2_stop_at_the_threshold() {
    let auth = Api::default();
    let slow = slow_auth::slow(&auth, Duration::from_millis(50));
    let slow = ServiceBuilder::new()
        .map_request(|request: Request<Body>| request.map(|_| Default::default()))
        .service(slow);
    let app = Router::new()
        .fallback_service(slow)
        .layer(lockout(&ManualClock::new(), 10).build().unwrap());
    let server: SocketAddr = serve_axum(app).await;

    let callers: Vec<_> = (0..10).map(|_| Caller::new(server, Protocol::Http2)).collect();
    let guesses = (0..1_000).map(|n| callers[n % 10].send(keyed(format!("wrong-{n}"))));
    let replies = futures_util::future::join_all(guesses).await;
    assert_eq!((auth.calls(), count(&replies, 429)), (10, 990));
}
