//! A tonic server: 5 calls a minute for each key and method, and a lockout.
//! It serves the standard health service, so building it needs no `protoc`.
//!
//! `cargo run --example tonic_server --features tonic [address]`, then call
//! `grpc.health.v1.Health/Check` with the metadata `x-api-key: demo-alice`.

use std::{env, error::Error, time::Duration};

use tokio::net::TcpListener;
use tonic::{
    Request, Status,
    service::InterceptorLayer,
    transport::{Server, server::TcpIncoming},
};
use tower_quota::{ClientIp, Key, LockoutLayer, RateLimitLayer, RequestIdLayer, SlidingWindow};

pub(crate) async fn serve(listener: TcpListener) -> Result<(), Box<dyn Error + Send + Sync>> {
    let lockout = LockoutLayer::builder(ClientIp::peer()).build()?;
    let method = Key::route_in(["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"]);
    let limits = RateLimitLayer::builder(Key::header("x-api-key").and(method))
        .limit(SlidingWindow::new(5, Duration::from_mins(1)))
        .build()?;
    let (_reporter, health) = tonic_health::server::health_reporter();

    // With tonic, the first is outermost.
    Server::builder()
        .layer(RequestIdLayer::new())
        .layer(lockout)
        .layer(InterceptorLayer::new(auth))
        .layer(limits)
        .add_service(health)
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)))
        .await?;
    Ok(())
}

fn auth(request: Request<()>) -> Result<Request<()>, Status> {
    match request.metadata().get("x-api-key") {
        Some(key) if key.as_bytes().starts_with(b"demo-") => Ok(request),
        _ => Err(Status::unauthenticated("unknown API key")),
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    tracing_subscriber::fmt::init();
    let listener =
        TcpListener::bind(env::args().nth(1).as_deref().unwrap_or("127.0.0.1:3000")).await?;
    println!("Listening on http://{}", listener.local_addr()?);
    serve(listener).await
}
