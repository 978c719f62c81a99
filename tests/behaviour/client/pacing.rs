//! Spacing calls, and pausing those that a 429 speaks for.

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tower::limit::ConcurrencyLimitLayer;

use super::*;

/// The first request gets a 429 that asks for ten seconds.
fn refused_once(builder: PoliteBuilder) -> Client {
    client(
        builder.retries(0),
        |turn, _| if turn == 0 { answer(429, &["retry-after: 10"]) } else { ok() },
    )
    .0
}

#[tokio::test(start_paused = true)]
async fn calls_are_spaced_evenly_and_in_order_with_no_burst_after_a_rest() {
    let (client, seen) = client(polite().pace(20, SECOND), |_, _| ok());
    for _ in 0..2 {
        join_all((0..30).map(|n| send(&client, request().to(&format!("GET /{n}"))))).await;
        sleep(MINUTE).await;
    }
    let gaps = seen.gaps();
    assert!(
        gaps.iter().enumerate().all(|(turn, &gap)| turn == 29 || gap == 50 * MILLISECOND),
        "{gaps:?}"
    );
    let order: Vec<_> =
        seen.0.lock().unwrap().iter().map(|(_, head, _)| head.uri.to_string()).collect();
    assert!(order.into_iter().eq((0..60).map(|n| format!("/{}", n % 30))));
}

#[tokio::test(start_paused = true)]
async fn pace_neither_drifts_nor_is_held_back_by_the_timer() {
    for (count, period) in [(3, SECOND), (700, MINUTE), (5_000, SECOND)] {
        let (client, _) = client(polite().pace(count, period), |_, _| ok());
        let start = Instant::now();
        join_all((0..8).map(|_| async {
            for _ in 0..250 {
                send(&client, request()).await;
            }
        }))
        .await;
        let ideal = period * 1_999 / count as u32;
        assert!(
            (ideal..=ideal + 2 * MILLISECOND).contains(&start.elapsed()),
            "{:?} for {ideal:?}",
            start.elapsed()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn retries_keep_the_pace_and_calls_that_give_up_take_no_turn() {
    let (client, seen) = client(polite().pace(1, 10 * SECOND), |turn, _| {
        answer(if turn == 0 { 500 } else { 200 }, &[""; 0])
    });
    send(&client, request()).await;
    join_all((0..100).map(|_| timeout(SECOND, send(&client, request())))).await;
    send(&client, request()).await;
    assert_eq!(seen.gaps(), [10 * SECOND; 2]);
}

#[tokio::test(start_paused = true)]
async fn refusal_pauses_that_endpoint_for_that_credential_and_nothing_else() {
    let to = |line: &str| keyed("a").to(line);
    for (other, is_paused) in [
        (to("GET http://one/search?page=2"), true),
        (to("GET http://one/search").header("accept", "*/*"), true),
        (to("GET http://one/users"), false),
        (to("POST http://one/search"), false),
        (to("GET http://two/search"), false),
        (keyed("b").to("GET http://one/search"), false),
        (to("GET http://one/search").header("authorization", "Bearer a"), false),
        (to("GET http://one/search").header("x-token", "a"), false),
    ] {
        let client = refused_once(polite().credential_header("X-Token"));
        assert_eq!(timed(&client, to("GET http://one/search")).await, (429, Duration::ZERO));
        sleep(3 * SECOND).await;
        let (_, time) = timed(&client, other).await;
        assert!(if is_paused { is_about(time, 7) } else { time.is_zero() }, "{time:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn host_header_keeps_apart_requests_that_have_only_a_path() {
    let (client, at) = (refused_once(polite()), |host| request().header("host", host));
    send(&client, at("one")).await;
    assert!(timed(&client, at("two")).await.1.is_zero());
    assert!(is_about(timed(&client, at("one")).await.1, 10));
}

#[tokio::test(start_paused = true)]
async fn sdk_can_say_which_paths_are_one_endpoint() {
    let client = refused_once(
        polite().endpoint_by(|request| request.uri().path().split('/').nth(1).unwrap().into()),
    );
    send(&client, request().to("GET /users/1")).await;
    assert!(timed(&client, request().to("GET /posts/1")).await.1.is_zero());
    assert!(is_about(timed(&client, request().to("PUT /users/2")).await.1, 10));
}

#[tokio::test(start_paused = true)]
async fn calls_already_waiting_for_their_turn_are_paused_too() {
    let client = refused_once(polite().pace(10, SECOND));
    let times = join_all((0..5).map(|_| timed(&client, request()))).await;
    assert!(
        times[1..].iter().all(|&(status, time)| status == 200 && time >= 10 * SECOND),
        "{times:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn pause_beyond_the_maximum_holds_nobody() {
    let client = refused_once(polite().max_wait(9 * SECOND));
    send(&client, request()).await;
    assert_eq!(timed(&client, request()).await, (200, Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn paused_call_holds_none_of_the_inner_services_room() {
    let api = service_fn(async |request: Request<_>| {
        Ok::<_, Infallible>(if request.uri() == "/busy" {
            answer(429, &["retry-after: 10"])
        } else {
            ok()
        })
    });
    let client = (polite().build().unwrap(), ConcurrencyLimitLayer::new(1)).layer(api);
    for _ in 0..3 {
        tokio::spawn(client.clone().oneshot(request().to("GET /busy")));
    }
    sleep(SECOND).await;
    timeout(MILLISECOND, client.oneshot(request())).await.unwrap().unwrap();
}

#[test]
fn settings_that_make_no_sense_are_named() {
    for (builder, setting) in [
        (polite().pace(0, SECOND), "pace count"),
        (polite().pace(1, Duration::ZERO), "pace period"),
        (polite().pace(1, Duration::MAX), "pace period"),
        (polite().credential_header("x token"), "credential_header"),
    ] {
        assert!(builder.build().unwrap_err().to_string().contains(setting));
    }
    assert!(polite().pace(u64::MAX, SECOND).build().is_ok());
}
