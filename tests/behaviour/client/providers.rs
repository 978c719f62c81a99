//! Refusals in the forms that public APIs send them.

use super::*;

/// Expects one wait of `millis`, and then success.
#[track_caller]
fn assert_one_wait(millis: u64, status: u16, headers: &[&str]) {
    let date = format!("date: {DATE}");
    let wait = wait_after_answer(answer(status, &[headers, &[&date]].concat()), request());
    let expected = Duration::from_millis(millis)..=Duration::from_millis(millis + 1_001);
    assert!(wait.is_some_and(|wait| expected.contains(&wait)), "{wait:?} after {headers:?}");
}

#[test]
fn shopify_gives_seconds_with_a_fraction() {
    assert_one_wait(2_000, 429, &["retry-after: 2.0"]);
    assert_one_wait(45_000, 429, &["retry-after: 45.0"]);
    assert_one_wait(7_500, 429, &["retry-after: 7.5"]);
}

#[test]
fn discord_gives_a_fractional_date_and_a_length() {
    let spent = "x-ratelimit-remaining: 0";
    assert_one_wait(12_250, 429, &[spent, "x-ratelimit-reset: 1767225612.250"]);
    // The length is believed, since the date depends on a clock.
    let [date, length] = ["x-ratelimit-reset: 1767225650.5", "x-ratelimit-reset-after: 12.25"];
    assert_one_wait(12_250, 429, &[spent, date, length, "retry-after: 12"]);
}

#[test]
fn azure_gives_milliseconds() {
    assert_one_wait(7_500, 429, &["retry-after-ms: 7500"]);
    assert_one_wait(7_500, 429, &["retry-after-ms: 7500", "retry-after: 7"]);
    assert_one_wait(7_500, 503, &["x-ms-retry-after-ms: 7500"]);
    for garbled in ["-7500", "7.5s", "1767225645000"] {
        assert_one_wait(1_000, 429, &[&format!("retry-after-ms: {garbled}")]);
    }
}

#[test]
fn mastodon_gives_a_date_in_any_zone() {
    for date in
        ["2026-01-01T00:00:45+00:00", "2026-01-01T00:00:45.000000Z", "2026-01-01T09:00:45+09:00"]
    {
        assert_one_wait(
            45_000,
            429,
            &["x-ratelimit-remaining: 0", &format!("x-ratelimit-reset: {date}")],
        );
    }
}

#[test]
fn openai_gives_a_duration_for_each_unit() {
    let with = |requests: &str, reset: &str| {
        [
            format!("x-ratelimit-remaining-requests: {requests}"),
            format!("x-ratelimit-reset-requests: {reset}"),
            "x-ratelimit-remaining-tokens: 0".into(),
            "x-ratelimit-reset-tokens: 8.5s".into(),
        ]
    };
    for (millis, headers) in
        [(8_500, with("59", "6m0s")), (8_500, with("0", "20ms")), (40_000, with("0", "0m40s"))]
    {
        assert_one_wait(millis, 429, &headers.each_ref().map(String::as_str));
    }
    assert_eq!(wait_after(&with("0", "6m0s")), None);
}

#[test]
fn anthropic_gives_a_date_for_each_unit() {
    let headers = [
        "anthropic-ratelimit-requests-remaining: 3",
        "anthropic-ratelimit-requests-reset: 2026-01-01T00:00:55Z",
        "anthropic-ratelimit-input-tokens-remaining: 0",
        "anthropic-ratelimit-input-tokens-reset: 2026-01-01T00:00:30Z",
    ];
    assert_one_wait(30_000, 429, &headers);
    // Its dates say when a bucket is full again, which is later than there is room.
    assert_one_wait(4_000, 429, &[&headers[..], &["retry-after: 4"]].concat());
}

#[test]
fn github_limits_with_403_and_refuses_with_it_too() {
    let reset = "x-ratelimit-reset: 1767225630";
    for status in [403, 429] {
        assert_one_wait(30_000, status, &["x-ratelimit-remaining: 0", reset]);
        assert_one_wait(9_000, status, &["retry-after: 9", "x-ratelimit-remaining: 4000", reset]);
    }
    for headers in [&["x-ratelimit-remaining: 4000", reset][..], &[reset], &[]] {
        assert_eq!(wait_after_answer(answer(403, headers), request()), None);
    }
}
