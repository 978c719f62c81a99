//! The client against the examples' own stacks.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::{Router, extract::Request as Incoming, middleware::Next};
use futures_util::future::join_all;
use hyper_util::{client::legacy, rt::TokioExecutor};
use tower::Service;
use tower_quota::{FileStore, Headers, ManualClock};

use super::*;
use crate::servers::{
    examples::{partner_bucket, two_tier},
    metered_api::example as metered_api,
    serve_axum,
};

/// What a stack has answered.
#[derive(Default)]
struct Traffic {
    requests: AtomicUsize,
    refusals: AtomicUsize,
}

impl Traffic {
    fn counts(&self) -> (usize, usize) {
        (self.requests.load(SeqCst), self.refusals.load(SeqCst))
    }
}

/// Makes `clock` follow Tokio's, and dates responses by it, as a server would.
fn watched(app: Router, clock: ManualClock) -> (Router, Arc<Traffic>) {
    let (traffic, last) = (Arc::<Traffic>::default(), Arc::new(Mutex::new(Instant::now())));
    let counter = Arc::clone(&traffic);
    let watch = move |request: Incoming, next: Next| {
        let (now, traffic) = (Instant::now(), Arc::clone(&counter));
        clock.advance(now - std::mem::replace(&mut *last.lock().unwrap(), now));
        let date = httpdate::fmt_http_date(clock.wall_time());
        async move {
            let mut response = next.run(request).await;
            response.headers_mut().insert("date", date.parse().unwrap());
            traffic.requests.fetch_add(1, SeqCst);
            traffic.refusals.fetch_add((response.status() == 429).into(), SeqCst);
            response
        }
    };
    (app.layer(axum::middleware::from_fn(watch)), traffic)
}

fn partner_stack(headers: Headers) -> (Router, Arc<Traffic>) {
    let clock = ManualClock::new();
    let limits = partner_bucket::limits().headers(headers).clock(&clock).build().unwrap();
    watched(partner_bucket::app(limits), clock)
}

async fn call<S, B>(client: &S, request: Req) -> Reply
where
    S: Service<Req, Response = Response<B>, Error: std::fmt::Debug> + Clone,
    B: http_body::Body<Error: std::fmt::Debug>,
{
    Reply::read(client.clone().oneshot(request).await.unwrap()).await
}

/// 200 calls from 8 tasks, which must all succeed. Says how long they took.
async fn bulk_run(builder: PoliteBuilder, app: Router) -> Duration {
    let (client, start) = (builder.build().unwrap().layer(app), Instant::now());
    let task = |_| {
        let client = client.clone();
        tokio::spawn(async move {
            for _ in 0..25 {
                let request = keyed("demo-acme-job").to("GET /v1/stats");
                assert_eq!(client.clone().oneshot(request).await.unwrap().status(), 200);
            }
        })
    };
    join_all((0..8).map(task)).await.into_iter().for_each(Result::unwrap);
    start.elapsed()
}

#[tokio::test(start_paused = true)]
async fn paced_bulk_run_meets_no_429_and_takes_the_ideal_time() {
    let (app, traffic) = partner_stack(Headers::default().on_refusals_only());
    let time = bulk_run(polite().pace(20, SECOND), app).await;
    assert_eq!((time.as_millis(), traffic.counts()), (9_950, (200, 0)));
}

#[tokio::test(start_paused = true)]
async fn unpaced_bulk_run_finishes_through_retries_in_every_header_style() {
    for headers in [Headers::default(), Headers::hyphenated(), Headers::ietf(), Headers::none()] {
        let (app, traffic) = partner_stack(headers);
        let time = bulk_run(polite(), app).await;
        let (requests, refusals) = traffic.counts();
        assert!(requests == 200 + refusals && (1..100).contains(&refusals), "{refusals}");
        assert!(time < MINUTE, "{time:?}");
    }
}

#[tokio::test]
async fn wrong_key_is_sent_once_through_hyper_and_so_locks_nobody_out() {
    let (app, traffic) = watched(two_tier::app(new_store()).unwrap(), ManualClock::new());
    let line = format!("GET http://{}/v1/balance", serve_axum(app).await);
    let client =
        polite().build().unwrap().layer(legacy::Client::builder(TokioExecutor::new()).build_http());
    for _ in 0..9 {
        assert_eq!(call(&client, keyed("wrong").to(&line)).await.status, 401);
    }
    assert_eq!(call(&client, keyed("demo-a").to(&line)).await.json()["balance"], 1_250);
    assert_eq!(traffic.counts(), (10, 0));
}

#[tokio::test(start_paused = true)]
async fn spent_cap_comes_back_at_once_and_one_endpoints_wait_delays_no_other() {
    let (folder, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
    // So that the cap's wait is one that the client would otherwise accept.
    clock.advance(31 * DAY - 30 * SECOND);
    let limits = metered_api::limits(FileStore::open(folder.path().join("usage.db")).unwrap());
    let limits = limits.clock(&clock).build().unwrap();
    let spend = limits.limiter().route("GET /v2/search").check("demo-user-spent").await;
    spend.unwrap().meter().add(3_000_000);
    let (app, traffic) = watched(metered_api::app(limits), clock);
    let (client, start) = (polite().build().unwrap().layer(app), Instant::now());
    let timed = async |key, line| (call(&client, keyed(key).to(line)).await, start.elapsed());

    let (capped, time) = timed("demo-user-spent", "GET /v2/search").await;
    assert_eq!(
        (capped.json()["type"].as_str(), capped.retry_after()),
        (Some("/problems/usage-capped"), Some(30))
    );
    assert_eq!((time, traffic.counts()), (Duration::ZERO, (1, 1)));

    let calls = ["GET /v2/archive", "GET /v2/archive", "GET /v2/search"]
        .map(|line| timed("demo-user-a", line));
    let outcomes: Vec<_> =
        join_all(calls).await.iter().map(|(reply, time)| (reply.status, time.is_zero())).collect();
    assert_eq!(outcomes, [(200, true), (200, false), (200, true)]);
}

/// As the manual has it.
#[tokio::test(start_paused = true)]
async fn reqwest_sends_a_refused_body_again() {
    let clock = ManualClock::new();
    let limits = limits(&clock, tower_quota::FixedWindow::new(1, 30 * SECOND)).build().unwrap();
    let echo = Router::new().route("/", axum::routing::post(async |body: String| body));
    let (app, traffic) = watched(echo.layer(limits), clock);
    let url = format!("http://{}/", serve_axum(app).await);

    let http = reqwest::Client::builder().no_proxy().pool_idle_timeout(None).build().unwrap();
    let sender = http.clone();
    let client = polite().build().unwrap().layer(service_fn(
        move |request: Request<Body<reqwest::Body>>| {
            let sent =
                request.map(reqwest::Body::wrap).try_into().map(|request| sender.execute(request));
            async { sent?.await.map(Response::from) }
        },
    ));
    for text in ["first", "second"] {
        let request = Request::try_from(http.post(&url).body(text).build().unwrap()).unwrap();
        let response = client.clone().oneshot(request).await.unwrap();
        let response = reqwest::Response::from(response.map(reqwest::Body::wrap));
        assert_eq!(response.error_for_status().unwrap().text().await.unwrap(), text);
    }
    assert_eq!(traffic.counts(), (3, 1));
}
