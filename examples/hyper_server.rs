//! Plain hyper, over HTTP/1 and HTTP/2: 5 calls a minute for each key, and a lockout.
//!
//! `cargo run --example hyper_server [address]`, then
//! `curl -i -H 'x-api-key: demo-alice' http://127.0.0.1:3000/`

use std::{convert::Infallible, env, error::Error, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header::WWW_AUTHENTICATE};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::net::TcpListener;
use tower::{Layer, ServiceBuilder};
use tower_http::validate_request::ValidateRequestHeaderLayer;
use tower_quota::{
    ClientIp, Key, LockoutLayer, PeerAddrLayer, RateLimitLayer, RequestIdLayer, ResponseBody,
    SlidingWindow,
};

type Body = Full<Bytes>;

pub(crate) async fn serve(listener: TcpListener) -> Result<(), Box<dyn Error + Send + Sync>> {
    let lockout = LockoutLayer::builder(ClientIp::peer()).build()?;
    let limits = RateLimitLayer::builder(Key::header("x-api-key"))
        .limit(SlidingWindow::new(5, Duration::from_mins(1)))
        .build()?;

    // With `ServiceBuilder`, the first is outermost.
    let service = ServiceBuilder::new()
        .layer(RequestIdLayer::new())
        .layer(lockout)
        .layer(ValidateRequestHeaderLayer::custom(auth))
        .layer(limits)
        .service_fn(hello);

    loop {
        let (stream, peer) = listener.accept().await?;
        let service = TowerToHyperService::new(PeerAddrLayer::new(peer).layer(service.clone()));
        tokio::spawn(async move {
            let server = auto::Builder::new(TokioExecutor::new());
            if let Err(error) = server.serve_connection(TokioIo::new(stream), service).await {
                tracing::debug!(error, "connection failed");
            }
        });
    }
}

async fn hello(_: Request<Incoming>) -> Result<Response<Body>, Infallible> {
    Ok(Response::new(Body::from("hello\n")))
}

fn auth(request: &mut Request<Incoming>) -> Result<(), Response<ResponseBody<Body>>> {
    if request.headers().get("x-api-key").is_some_and(|key| key.as_bytes().starts_with(b"demo-")) {
        return Ok(());
    }
    let mut response = Response::default();
    *response.status_mut() = StatusCode::UNAUTHORIZED;
    response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("ApiKey"));
    Err(response)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    tracing_subscriber::fmt::init();
    let listener =
        TcpListener::bind(env::args().nth(1).as_deref().unwrap_or("127.0.0.1:3000")).await?;
    println!("Listening on http://{}", listener.local_addr()?);
    serve(listener).await
}
