//! The Layer as reqwest's middleware, against a server on loopback.

use axum::{
    Router,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Redirect},
    routing::any,
};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};

use super::*;
use crate::servers::serve_axum;

/// `/echo` answers the statuses in `x-statuses` in turn, and then 200. Returns its URL and its calls.
async fn serve() -> (String, Arc<Mutex<Vec<Instant>>>) {
    let calls = Arc::<Mutex<Vec<Instant>>>::default();
    let record = Arc::clone(&calls);
    let echo = async move |headers: HeaderMap, body: String| {
        let mut calls = record.lock().unwrap();
        let statuses = headers.get("x-statuses").map_or("", |it| it.to_str().unwrap());
        let status = statuses.split_terminator(' ').nth(calls.len()).unwrap_or("200");
        calls.push(Instant::now());
        (status.parse::<StatusCode>().unwrap(), [("retry-after", "2.0")], body).into_response()
    };
    let app = Router::new()
        .route("/echo", any(echo))
        .route("/moved", any(async || Redirect::temporary("/echo")))
        .route("/done", any(async || Redirect::to("/echo")));
    (format!("http://{}", serve_axum(app).await), calls)
}

fn reqwest_client(builder: PoliteBuilder) -> ClientWithMiddleware {
    let client = reqwest::Client::builder().no_proxy().pool_idle_timeout(None).build().unwrap();
    ClientBuilder::new(client).with(builder.build().unwrap()).build()
}

#[tokio::test(start_paused = true)]
async fn retry_follows_a_redirect_with_its_body_and_the_url_is_the_last_one() {
    let (server, calls) = serve().await;
    let request = reqwest_client(polite()).put(format!("{server}/moved")).body("order");
    let response = request.header("x-statuses", "429 503").send().await.unwrap();
    assert_eq!((response.status().as_u16(), response.url().path()), (200, "/echo"));
    assert_eq!(response.text().await.unwrap(), "order");
    let calls = calls.lock().unwrap();
    assert!(calls.len() == 3 && calls.windows(2).all(|pair| pair[1] - pair[0] >= 2 * SECOND));
}

#[tokio::test]
async fn last_response_keeps_its_url_its_length_and_its_body() {
    let (server, _) = serve().await;
    let request = reqwest_client(polite().retries(0)).post(format!("{server}/moved")).body("why");
    let response = request.header("x-statuses", "429").send().await.unwrap();
    let error = response.error_for_status_ref().unwrap_err();
    assert_eq!(error.url().unwrap().as_str(), format!("{server}/echo"));
    assert!(response.remote_addr().is_some());
    assert_eq!(response.content_length(), Some(3));
    assert_eq!(response.text().await.unwrap(), "why");
}

#[tokio::test(start_paused = true)]
async fn post_is_sent_again_unless_it_was_answered_with_a_redirect() {
    for (path, expected) in [("echo", (200, 2)), ("done", (429, 1))] {
        let (server, calls) = serve().await;
        let request = reqwest_client(polite()).post(format!("{server}/{path}")).body("order");
        let response = request.header("x-statuses", "429").send().await.unwrap();
        assert_eq!((response.status().as_u16(), calls.lock().unwrap().len()), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn pace_spaces_calls() {
    let (server, _) = serve().await;
    let (client, start) = (reqwest_client(polite().pace(1, MINUTE)), Instant::now());
    for _ in 0..4 {
        client.get(format!("{server}/echo")).send().await.unwrap().error_for_status().unwrap();
    }
    assert!(start.elapsed() >= 3 * MINUTE);
}
