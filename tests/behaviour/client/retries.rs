//! What is sent again, how often, and after how long.

use std::time::SystemTime;

use proptest::prelude::*;

use super::*;
use crate::model::seeded;

#[test]
fn every_way_to_state_a_wait_is_read_by_the_servers_clock() {
    let date = &format!("date: {DATE}");
    assert_waits(7, &["retry-after: 7"]);
    assert_waits(7, &["retry-after:  007 "]);
    assert_waits(9, &["retry-after: 9", "retry-after: 7"]);
    for spelling in [
        "Thu, 01 Jan 2026 00:00:07 GMT",
        "Thursday, 01-Jan-26 00:00:07 GMT",
        "Thu Jan  1 00:00:07 2026",
    ] {
        assert_waits(7, &[&format!("retry-after: {spelling}"), date]);
    }
    assert_waits(7, &["X-RateLimit-Reset: 1767225607", date]);
    assert_waits(7, &["x-rate-limit-reset: 1767225607", "x-rate-limit-remaining: 0", date]);
    assert_waits(7, &["x-ratelimit-reset: 7"]);
    assert_waits(7, &["x-ratelimit-reset: 1767225607000", date]);
    assert_waits(7, &["ratelimit-reset: 7", "ratelimit-remaining: 0"]);
    assert_waits(7, &["ratelimit: limit=100, remaining=0, reset=7"]);
    assert_waits(7, &[r#"ratelimit: "day";r=5;t=50000, "a, b";r=0;t=7"#]);
    assert_waits(9, &["ratelimit: minute;a=0;w=7", r#"ratelimit: "hour";a=0;w=9;pk=:YWJj:"#]);
}

#[test]
fn retry_after_yields_only_to_the_plain_reset_of_a_spent_limit() {
    let date = &format!("date: {DATE}");
    assert_waits(9, &["retry-after: 9", "x-ratelimit-reset: 1767225607", date]);
    assert_waits(7, &["retry-after: 3", "x-ratelimit-reset: 1767225607", date]);
    assert_waits(2, &["retry-after: 2", r#"ratelimit: "h";r=0;t=3600"#]);
    assert_waits(
        3,
        &["retry-after: 3", "x-ratelimit-remaining: 40", "x-ratelimit-reset: 1767229200", date],
    );
    assert_waits(1, &["x-ratelimit-remaining: 40", "x-ratelimit-reset: 1767229200", date]);
}

#[test]
fn without_a_date_the_clients_own_clock_is_used() {
    let soon = SystemTime::now() + 50 * SECOND;
    let unix = soon.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
    for line in [
        format!("x-ratelimit-reset: {unix}"),
        format!("retry-after: {}", httpdate::fmt_http_date(soon)),
    ] {
        assert!((20 * SECOND..52 * SECOND).contains(&wait_after(&[line]).unwrap()));
    }
}

#[test]
fn nonsense_means_plain_backoff_and_a_long_wait_means_the_response() {
    for name in
        ["retry-after", "x-ratelimit-reset", "x-rate-limit-reset", "ratelimit-reset", "ratelimit"]
    {
        for value in [
            "",
            "-5",
            "+5",
            "7.5.1",
            "NaN",
            "inf",
            "-7s",
            "18446744073709551615",
            "999999999999999999999999999999",
            "99999999999999999999h",
            "17672256070000",
            "Fri, 31 Dec 9999 23:59:59 GMT",
            "9999-12-30T00:00:00Z",
            "a;r=0;t=999999999999999",
            "1e3",
            "soon",
            "5 s",
            "٥",
            "Thu, 32 Jan 2026 00:00:07 GMT",
            "Wed, 31 Dec 2025 00:00:00 GMT",
            "a;r=0;t=-3",
            "a;r=0;t=7.5",
            "a;;",
        ] {
            assert_waits(1, &[&format!("{name}: {value}"), &format!("date: {DATE}")]);
        }
    }
    assert_waits(1, &["x-ratelimit-reset: 1000000000", "date: yesterday"]);
    for line in [
        "retry-after: 61",
        "retry-after: 60.5",
        "x-ratelimit-reset: 30000000",
        "ratelimit: a;r=0;t=86400",
    ] {
        assert_eq!(wait_after(&[line]), None, "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn even_an_endless_maximum_gives_no_endless_sleep() {
    let refuse = |_, _: &_| answer(429, &["retry-after: 18446744073709551615"]);
    let (client, seen) = client(polite().max_wait(Duration::MAX), refuse);
    let (status, time) = timed(&client, request()).await;
    assert!((status, seen.count()) == (429, 6) && time < 37 * SECOND, "{time:?}");
}

#[tokio::test(start_paused = true)]
async fn defaults_are_five_retries_and_the_last_response_comes_back_whole() {
    let (client, seen) = client(polite(), |turn, _| answer(429, &[format!("x-turn: {turn}")]));
    let reply =
        send(&client, keyed("a").to("POST /things?x=1").extension(7_u8).map(|_| "order".into()))
            .await;
    assert_eq!(
        (reply.status, reply.header("x-turn"), &reply.body[..]),
        (429, Some("5"), &b"hello"[..])
    );
    assert!(seen.gaps().into_iter().zip([1, 2, 4, 8, 16]).all(|(gap, least)| is_about(gap, least)));
    for (_, head, body) in seen.0.lock().unwrap().iter() {
        assert_eq!(
            (head.uri.to_string(), head.extensions.get(), &body[..]),
            ("/things?x=1".into(), Some(&7_u8), &b"order"[..])
        );
        assert_eq!(head.headers["x-api-key"], "a");
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_limit_and_the_5xx_of_an_idempotent_request_are_retried() {
    for status in 200..600 {
        for method in ["GET", "HEAD", "PUT", "DELETE", "OPTIONS", "POST", "PATCH", "CHARGE"] {
            let (client, seen) =
                client(polite().retries(1), move |_, _| answer(status, &["retry-after: 1"]));
            assert_eq!(send(&client, request().to(&format!("{method} /"))).await.status, status);
            let is_retried = [403, 429].contains(&status)
                || status >= 500 && !["POST", "PATCH", "CHARGE"].contains(&method);
            assert_eq!(seen.count(), 1 + usize::from(is_retried), "{method} {status}");
        }
    }
}

#[test]
fn post_is_retried_after_a_5xx_only_if_it_cannot_be_carried_out_twice() {
    let is_retried = |request: Req, body: &'static str| {
        let error = answer(503, &["retry-after: 1"]).map(|_| body.into());
        wait_after_answer(error, request.to("POST /orders")).is_some()
    };
    assert!(is_retried(request().header("idempotency-key", "7"), ""));
    assert!(is_retried(request(), r#"{"code":"LIMITER_UNAVAILABLE"}"#));
    assert!(!is_retried(request(), r#"{"code":"RESPONSE_WITHHELD"}"#));
    assert!(!is_retried(request().header("idempotency-key", ""), ""));
}

#[tokio::test(start_paused = true)]
async fn server_error_waits_for_retry_after_but_not_for_a_limits_reset() {
    let headers = ["retry-after: 4", "x-ratelimit-reset: 3000"];
    let (client, seen) = client(polite().retries(1), move |_, _| answer(503, &headers));
    send(&client, request()).await;
    assert!(is_about(seen.gaps()[0], 4));
}

#[tokio::test(start_paused = true)]
async fn problem_that_waiting_cannot_help_is_neither_retried_nor_pauses_anything() {
    for (body, is_retried) in [
        (r#"{"type":"/problems/usage-capped"}"#, false),
        (r#"{"title":"x", "type": "https:\/\/api.example.com\/2\/problems\/usage-capped"}"#, false),
        (r#"{"type":"urn:example:cost-exceeds-limit"}"#, false),
        (r#"{"error":"insufficient_quota"}"#, false),
        (r#"{"code":"INSUFFICIENT_CREDITS"}"#, false),
        (r#"{"error":{"type":"insufficient_quota","code":"insufficient_quota"}}"#, false),
        (r#"{"error":{"code":"rate_limit_exceeded","message":"not insufficient_quota"}}"#, true),
        (r#"{"type":"/problems/rate-limit-exceeded","detail":"not usage-capped"}"#, true),
        (r#"{"type":"/problems/not-usage-capped"}"#, true),
        (r#"{"type":7}"#, true),
        (r#"["usage-capped"]"#, true),
    ] {
        let (client, seen) = client(polite().retries(1), move |_, _| {
            answer(429, &["retry-after: 5"]).map(|_| body.into())
        });
        let start = Instant::now();
        assert_eq!(
            (send(&client, request()).await.body, send(&client, request()).await.status),
            (body.into(), 429)
        );
        assert_eq!(
            (seen.count() > 2, start.elapsed() > Duration::ZERO),
            (is_retried, is_retried),
            "{body}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn error_comes_back_as_it_is_and_is_not_retried() {
    let api = Api::default();
    let failing = service_fn(move |request| {
        let calls = (api.answer(&request), api.calls()).1;
        async move { Err::<Answer, _>(calls) }
    });
    assert_eq!(polite().build().unwrap().layer(failing).oneshot(request()).await.unwrap_err(), 1);
}

#[tokio::test(start_paused = true)]
async fn jitter_covers_the_whole_second() {
    let mut tenths = [0; 11];
    for _ in 0..500 {
        let (client, seen) = client(polite().retries(1), |_, _| answer(429, &["retry-after: 3"]));
        send(&client, request()).await;
        tenths[(seen.gaps()[0].as_millis() as usize - 3_000) / 100] += 1;
    }
    assert!(tenths[..10].iter().all(|count| (10..120).contains(count)), "{tenths:?}");
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn waits_and_retries_follow_the_rule(
        retries in 0..9_u32,
        max_wait in 0..70_u64,
        refusals in prop::collection::vec((prop::bool::weighted(0.8), prop::option::of(0..45_u64), prop::option::of(0..45_u64)), 0..11),
    ) {
        let script = refusals.clone();
        let builder = polite().retries(retries).max_wait(Duration::from_secs(max_wait));
        let (client, seen) = client(builder, move |turn, _| {
            let Some(&(is_429, retry_after, reset)) = script.get(turn) else { return ok() };
            let mut headers = vec![format!("date: {DATE}")];
            headers.extend(retry_after.map(|seconds| format!("retry-after: {seconds}")));
            headers.extend(reset.map(|seconds| format!("x-ratelimit-reset: {}", START + seconds)));
            answer(if is_429 { 429 } else { 502 }, &headers)
        });
        let (status, time) = on_paused_clock(timed(&client, request()));

        let least = |(turn, &(is_429, retry_after, reset)): (usize, &(bool, Option<u64>, Option<u64>))| {
            let asked = retry_after.max(reset.filter(|_| is_429)).unwrap_or(0);
            asked.max((1 << turn).min(30))
        };
        let waits = refusals.iter().enumerate().map(least).take(retries as usize);
        let waits: Vec<_> = waits.take_while(|&wait| wait <= max_wait).collect();
        prop_assert_eq!(seen.gaps().len(), waits.len());
        for (gap, least) in seen.gaps().into_iter().zip(&waits) {
            prop_assert!(is_about(gap, *least) && gap.as_millis() as u64 <= max_wait * 1_000 + 1, "{:?}", gap);
        }
        prop_assert_eq!(time, seen.gaps().iter().sum::<Duration>());
        prop_assert_eq!(status, refusals.get(waits.len()).map_or(200, |it| if it.0 { 429 } else { 502 }));
    }

    #[test]
    fn no_header_causes_a_panic_or_a_wait_past_the_maximum(
        headers in prop::collection::vec(
            "(retry-after|date|x-ratelimit-(reset|remaining)(-after|-tokens)?|ratelimit): ([0-9.]{1,22}|([0-9.]{1,20}(h|m|s|ms)){1,3}|[0-9]{4}-01-01T00:00:[0-9]{2}Z|[ -~]{0,30}|a(;[arwt]=-?[0-9.]{1,17}){0,4})",
            0..5,
        ),
    ) {
        prop_assert!(wait_after(&headers).is_none_or(|wait| (SECOND..61 * SECOND).contains(&wait)));
    }
}
