//! The polite client, on Tokio's paused clock.

mod bodies;
mod pacing;
mod providers;
mod retries;
#[cfg(all(feature = "axum", feature = "persist"))]
mod stacks;
#[cfg(all(feature = "axum", feature = "reqwest"))]
mod with_reqwest;

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use http_body_util::{BodyExt, Full};
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn, util::BoxCloneSyncService};
use tower_quota::client::{Body, PoliteBuilder, PoliteLayer, PoliteService};

use crate::support::*;

const DATE: &str = "Thu, 01 Jan 2026 00:00:00 GMT";

type Answer = Response<Full<Bytes>>;
type Client = PoliteService<BoxCloneSyncService<Request<Body<Full<Bytes>>>, Answer, Infallible>>;

/// The requests that have reached an API.
#[derive(Clone, Default)]
struct Seen(Arc<Mutex<Vec<(Instant, Parts, Bytes)>>>);

impl Seen {
    fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    fn gaps(&self) -> Vec<Duration> {
        self.0.lock().unwrap().windows(2).map(|pair| pair[1].0 - pair[0].0).collect()
    }
}

fn polite() -> PoliteBuilder {
    PoliteLayer::builder()
}

/// A client of an API whose `answer` is given how many requests came before, and this one.
fn client(
    builder: PoliteBuilder,
    answer: impl Fn(usize, &Parts) -> Answer + Clone + Send + Sync + 'static,
) -> (Client, Seen) {
    let seen = Seen::default();
    let record = seen.clone();
    let api = service_fn(move |request: Request<Body<Full<Bytes>>>| {
        let (record, answer) = (record.clone(), answer.clone());
        async move {
            let (head, body) = request.into_parts();
            let body = body.collect().await?.to_bytes();
            let response = answer(record.count(), &head);
            record.0.lock().unwrap().push((Instant::now(), head, body));
            Ok(response)
        }
    });
    (builder.build().unwrap().layer(BoxCloneSyncService::new(api)), seen)
}

/// `headers` are lines such as `retry-after: 2`.
fn answer(status: u16, headers: &[impl AsRef<str>]) -> Answer {
    let mut response = Response::builder().status(status);
    for line in headers {
        let (name, value) = line.as_ref().split_once(": ").unwrap();
        response = response.header(name, value.as_bytes());
    }
    response.body(Full::from("hello")).unwrap()
}

fn ok() -> Answer {
    Response::new(Full::from("hello"))
}

async fn send(client: &Client, request: Req) -> Reply {
    Reply::read(client.clone().oneshot(request).await.unwrap()).await
}

/// The reply, and how long it took.
async fn timed(client: &Client, request: Req) -> (u16, Duration) {
    let start = Instant::now();
    (send(client, request).await.status, start.elapsed())
}

/// Whether `wait` is `seconds`, with jitter and the timer's rounding.
fn is_about(wait: Duration, seconds: u64) -> bool {
    (seconds * 1_000..=seconds * 1_000 + 1_001).contains(&(wait.as_millis() as u64))
}

fn on_paused_clock<T>(future: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(future)
}

/// The wait before the retry of `refusal`, which then succeeds. `None` if the refusal came back at once.
fn wait_after_answer(refusal: Answer, request: Req) -> Option<Duration> {
    let refused = refusal.status().as_u16();
    let (client, seen) =
        client(polite(), move |turn, _| if turn == 0 { refusal.clone() } else { ok() });
    let (status, time) = on_paused_clock(timed(&client, request));
    let wait = seen.gaps().first().copied();
    assert_eq!((status, time), wait.map_or((refused, Duration::ZERO), |wait| (200, wait)));
    wait
}

/// The same, for a 429 with `headers`.
fn wait_after(headers: &[impl AsRef<str>]) -> Option<Duration> {
    wait_after_answer(answer(429, headers), request())
}

#[track_caller]
fn assert_waits(seconds: u64, headers: &[&str]) {
    let wait = wait_after(headers);
    assert!(wait.is_some_and(|wait| is_about(wait, seconds)), "{wait:?} after {headers:?}");
}
