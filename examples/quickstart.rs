//! The whole stack, with limits small enough to reach by hand.
//!
//! `cargo run --example quickstart [address]`

use std::{env, error::Error, net::SocketAddr, time::Duration};

use axum::{
    Router,
    extract::Request,
    http::{StatusCode, header::WWW_AUTHENTICATE},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use tokio::net::TcpListener;
use tower_quota::{
    BuildError, ClientIp, Key, LockoutLayer, RateLimitLayer, RequestIdLayer, SlidingWindow,
    TokenBucket,
};

pub(crate) fn app() -> Result<Router, BuildError> {
    let lockout = LockoutLayer::builder(ClientIp::peer())
        .failures(3, Duration::from_mins(1))
        .cooldown(Duration::from_secs(30))
        .build()?;

    let limits = RateLimitLayer::builder(Key::header("x-api-key"))
        .limit(SlidingWindow::new(5, Duration::from_mins(1)))
        .limit(TokenBucket::new(20, Duration::from_secs(1)))
        .build()?;

    // The last is outermost: the lockout watches auth's verdicts, and limits count verified callers.
    Ok(Router::new()
        .route("/", get(async || "hello\n"))
        .layer(limits)
        .layer(middleware::from_fn(auth))
        .layer(lockout)
        .layer(RequestIdLayer::new()))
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
    let url = format!("http://{}/", listener.local_addr()?);
    println!(
        "Listening on {url}. In another terminal:

# A 200, with what is left in the headers:
curl -i -H 'x-api-key: demo-alice' {url}

# Five more, of which the last is a 429:
curl -H 'x-api-key: demo-alice' '{url}?[1-5]'

# Three wrong keys, and then a lockout for 30 seconds, even with a valid key:
curl -w '%{{http_code}}\\n' -H 'x-api-key: wrong' '{url}?[1-3]'
curl -i -H 'x-api-key: demo-bob' {url}
"
    );
    axum::serve(listener, app()?.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
