//! A bulk job against an API that allows 20 calls a second: once paced, and once left to retries.
//!
//! `cargo run --example polite_client --features client`

use std::{
    error::Error,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Empty};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{net::TcpListener, task::JoinSet};
use tower::{ServiceBuilder, ServiceExt};
use tower_quota::client::PoliteLayer;

#[expect(dead_code, reason = "its `main`")]
#[path = "partner_bucket.rs"]
mod partner_bucket;

const TASKS: u32 = 8;
const CALLS_PER_TASK: u32 = 25;

type Failure = Box<dyn Error + Send + Sync>;

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let server = listener.local_addr()?;
    let app = partner_bucket::app(partner_bucket::limits().build()?);
    tokio::spawn(axum::serve(listener, app).into_future());

    run("paced", PoliteLayer::builder().pace(20, Duration::from_secs(1)).build()?, server).await?;
    run("unpaced", PoliteLayer::builder().build()?, server).await
}

/// Each run is another partner, and so starts with a full bucket.
async fn run(name: &'static str, polite: PoliteLayer, server: SocketAddr) -> Result<(), Failure> {
    let sent = Arc::new(AtomicU32::new(0));
    let counter = Arc::clone(&sent);
    let client = ServiceBuilder::new()
        .layer(polite)
        .map_request(move |request| {
            counter.fetch_add(1, Relaxed);
            request
        })
        .service(Client::builder(TokioExecutor::new()).build_http());

    let (start, mut tasks) = (Instant::now(), JoinSet::<Result<(), Failure>>::new());
    for _ in 0..TASKS {
        let client = client.clone();
        tasks.spawn(async move {
            for _ in 0..CALLS_PER_TASK {
                let request = Request::get(format!("http://{server}/v1/stats"))
                    .header("x-api-key", format!("demo-{name}-job"))
                    .body(Empty::<Bytes>::new())?;
                let response = client.clone().oneshot(request).await?;
                if !response.status().is_success() {
                    return Err(format!("gave up with {}", response.status()).into());
                }
                response.into_body().collect().await?;
            }
            Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect::<Result<(), _>>()?;

    let (calls, sent, seconds) =
        (TASKS * CALLS_PER_TASK, sent.load(Relaxed), start.elapsed().as_secs_f64());
    println!("{name}: {calls} calls, {sent} requests, {} retries, {seconds:.2} s", sent - calls);
    Ok(())
}
