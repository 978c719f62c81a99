//! The headers tell the truth.

use std::time::Duration;

use sfv::{List, ListEntry, Parser};
use tower::Layer;
use tower_quota::{
    Concurrency, Credits, FixedWindow, Headers, Key, ManualClock, Plan, Policy, RateLimitLayer,
    SlidingWindow, TokenBucket, UsageCap,
};

use crate::support::*;

fn per_minute(count: u64, headers: Headers) -> RateLimitLayer {
    limits(&ManualClock::new(), SlidingWindow::new(count, MINUTE)).headers(headers).build().unwrap()
}

#[test]
fn retry_after_is_rounded_up_and_at_least_one() {
    let api = limited(limits(&ManualClock::new(), TokenBucket::new(20, SECOND)));
    assert_eq!(api.admits(20, keyed("a")), 20);
    assert_eq!(api.ask(keyed("a")).retry_after(), Some(1));

    for (millis, seconds) in [(1_000, 1), (1_001, 2)] {
        let api = limited(limits(
            &ManualClock::new(),
            TokenBucket::new(1, Duration::from_millis(millis)),
        ));
        assert_eq!([(); 2].map(|()| api.ask(keyed("a")).retry_after()), [None, Some(seconds)]);
    }
}

#[test]
fn window_reports_when_its_oldest_hit_leaves() {
    let clock = ManualClock::new();
    let api = limited(limits(&clock, SlidingWindow::new(2, MINUTE)));
    assert_eq!(api.ask(keyed("a")).trio(), Some((2, 1, 60)));
    clock.advance(10 * SECOND);
    assert_eq!(api.ask(keyed("a")).trio(), Some((2, 0, 60)));
    clock.advance(10 * SECOND);
    let reply = api.ask(keyed("a"));
    assert_eq!((reply.retry_after(), reply.trio()), (Some(40), Some((2, 0, 60))));
    clock.advance(40 * SECOND);
    assert_eq!(api.ask(keyed("a")).trio(), Some((2, 0, 70)));
}

#[test]
fn bucket_reports_its_burst_and_its_next_token() {
    let clock = ManualClock::new();
    let api = limited(limits(&clock, TokenBucket::new(6, MINUTE).burst(3)));
    clock.advance(Duration::from_millis(500));
    assert_eq!([(); 2].map(|()| api.ask(keyed("a")).trio()), [Some((3, 2, 11)), Some((3, 1, 11))]);
}

#[test]
fn tightest_layer_is_reported_once_in_either_order() {
    for (outer, inner) in [(100, 2), (2, 100)] {
        let api = (per_minute(outer, Headers::default()), per_minute(inner, Headers::default()))
            .layer(Api::default());
        let replies = [(); 3]
            .map(|()| api.ask(keyed("a")))
            .map(|reply| (reply.status, reply.trio().unwrap()));
        assert_eq!(replies, [(200, (2, 1, 60)), (200, (2, 0, 60)), (429, (2, 0, 60))]);
    }
}

#[test]
fn of_equally_tight_limits_the_last_to_rise_is_reported() {
    let clock = ManualClock::new();
    let window = |period| SlidingWindow::new(1, period);
    for (first, second) in [(MINUTE, HOUR), (HOUR, MINUTE)] {
        let one_layer = limited(limits(&clock, window(first)).limit(window(second)));
        assert_eq!(one_layer.ask(keyed("a")).trio(), Some((1, 0, 3_600)));
        let two_layers = limits(&clock, window(first))
            .build()
            .unwrap()
            .layer(limited(limits(&clock, window(second))));
        assert_eq!(two_layers.ask(keyed("a")).trio(), Some((1, 0, 3_600)));
    }
}

#[test]
fn outer_layer_claims_no_allowance_on_an_inner_refusal() {
    let api =
        (per_minute(100, Headers::default()), per_minute(0, Headers::none())).layer(Api::default());
    let reply = api.ask(keyed("a"));
    assert_eq!((reply.status, reply.remaining()), (429, None));
}

#[test]
fn each_style_sends_its_own_headers_always_or_on_refusals() {
    let styles: [(Headers, &[&str]); 4] = [
        (Headers::default(), &["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"]),
        (
            Headers::hyphenated(),
            &["x-rate-limit-limit", "x-rate-limit-remaining", "x-rate-limit-reset"],
        ),
        (Headers::ietf(), &["ratelimit", "ratelimit-policy"]),
        (Headers::none(), &[]),
    ];
    for (style, names) in styles {
        let sent = |style| {
            let api = per_minute(1, style).layer(Api::default());
            [(); 2].map(|()| {
                let mut sent: Vec<_> =
                    api.ask(keyed("a")).head.headers.keys().map(ToString::to_string).collect();
                sent.retain(|name| name != "content-type" && name != "cache-control");
                sent.sort_by_key(|name| (name == "retry-after", name.clone()));
                sent
            })
        };
        let refused = [names, &["retry-after"]].concat();
        assert_eq!(sent(style), [names, &refused]);
        assert_eq!(sent(style.on_refusals_only()), [&[][..], &refused]);
        let grpc =
            ["grpc-status", "grpc-message", "grpc-status-details-bin", "grpc-retry-pushback-ms"];
        assert_eq!(style.names(), [&refused[..], &["x-request-id"], &grpc].concat());
    }
}

#[test]
fn lockout_can_send_a_styles_reset_and_nothing_else() {
    for (style, name) in [
        (Headers::none(), None),
        (Headers::ietf(), None),
        (Headers::default(), Some("x-ratelimit-reset")),
        (Headers::hyphenated(), Some("x-rate-limit-reset")),
    ] {
        let clock = ManualClock::new();
        let api = lockout(&clock, 1).headers(style).build().unwrap().layer(Api::default());
        assert!(api.ask(keyed("wrong")).head.headers.is_empty());
        clock.advance(100 * SECOND);
        let reply = api.ask(keyed("a"));
        let sent =
            reply.head.headers.keys().map(|it| it.as_str()).filter(|it| it.contains("limit"));
        assert_eq!(sent.collect::<Vec<_>>(), name.as_slice());
        assert_eq!(name.and_then(|name| reply.number(name)), name.and(Some(START + 300)));
    }
}

/// The members of a structured field, as an independent parser reads them.
fn members(reply: &Reply, name: &str) -> Vec<String> {
    let list: List = Parser::new(reply.header(name).unwrap()).parse().unwrap();
    let member = |entry| {
        let ListEntry::Item(item) = entry else { panic!("an inner list") };
        let parameters = item.params.iter().map(|(key, value)| {
            format!(
                " {key}={}",
                value
                    .as_integer()
                    .map_or_else(|| value.as_string().unwrap().to_string(), |n| n.to_string())
            )
        });
        item.bare_item.as_string().unwrap().to_string() + &parameters.collect::<String>()
    };
    list.into_iter().map(member).collect()
}

#[test]
fn ietf_fields_list_every_limit_with_the_tightest_first() {
    let limits = limits(&ManualClock::new(), SlidingWindow::new(100, HOUR).name("hourly"))
        .limit(TokenBucket::new(1, Duration::from_millis(250)))
        .headers(Headers::ietf());
    let api = limited(limits);
    for status in [200, 429] {
        let reply = api.ask(keyed("a"));
        assert_eq!(reply.status, status);
        assert_eq!(
            members(&reply, "ratelimit-policy"),
            ["hourly q=100 w=3600", "bucket-250ms q=4 w=1"]
        );
        assert_eq!(
            members(&reply, "ratelimit"),
            ["bucket-250ms a=0 w=1 r=0 t=1", "hourly a=99 w=3600 r=99 t=3600"]
        );
    }
}

#[test]
fn ietf_fields_of_several_layers_merge_without_repeating_a_name() {
    let stack = |outer, inner| {
        (per_minute(outer, Headers::ietf()), per_minute(inner, Headers::ietf()))
            .layer(Api::default())
    };
    let reply = stack(1, 5).ask(keyed("a"));
    assert_eq!(
        members(&reply, "ratelimit"),
        ["window-60s-2 a=0 w=60 r=0 t=60", "window-60s a=4 w=60 r=4 t=60"]
    );

    let api = stack(5, 1);
    let (admitted, refused) = (api.ask(keyed("a")), api.ask(keyed("a")));
    assert_eq!(
        members(&admitted, "ratelimit"),
        ["window-60s a=0 w=60 r=0 t=60", "window-60s-2 a=4 w=60 r=4 t=60"]
    );
    assert_eq!(members(&refused, "ratelimit"), ["window-60s a=0 w=60 r=0 t=60"]);
    for reply in [admitted, refused] {
        assert_eq!(
            members(&reply, "ratelimit-policy"),
            ["window-60s q=1 w=60", "window-60s-2 q=5 w=60"]
        );
    }
}

#[test]
fn ietf_fields_parse_at_the_extremes() {
    let huge = TokenBucket::new(MAX_COUNT, Duration::from_micros(1));
    let limits = limits(&ManualClock::new(), huge)
        .limit(SlidingWindow::new(0, SECOND))
        .headers(Headers::ietf());
    let reply = limited(limits).ask(keyed("a"));
    assert_eq!(
        members(&reply, "ratelimit-policy"),
        ["bucket-1us q=999999999999999 w=1", "window-1s q=0 w=1"]
    );
    assert_eq!(members(&reply, "ratelimit")[0], "window-1s a=0 r=0");
}

#[test]
fn ietf_fields_describe_every_kind_of_limit() {
    let plan = Plan::new()
        .limit(Concurrency::new(8))
        .limit(UsageCap::daily(100))
        .limit(Credits::new())
        .route("GET /ünï;\"x\",/{id}", FixedWindow::new(50, MINUTE));
    let layer = RateLimitLayer::builder(Key::header("x-api-key"))
        .policy(Policy::new(plan))
        .headers(Headers::ietf());
    let layer = layer.clock(&ManualClock::new()).in_store().build().unwrap();
    at_once(layer.limiter().top_up("a", "first", 70)).unwrap();

    let reply = layer.layer(Api::default()).ask(keyed("a").to("GET /ünï;\"x\",/1"));
    let route = "GET /%C3%BCn%C3%AF%3B%22x%22%2C/{id} fixed-60s";
    let policies = [
        "concurrency q=8 qu=concurrent-requests",
        "cap-day q=100",
        "credits q=70",
        &format!("{route} q=50 w=60"),
    ];
    assert_eq!(members(&reply, "ratelimit-policy"), policies);
    let first = format!("{route} a=49 w=60 r=49 t=60");
    let standings =
        [&first, "concurrency a=7 r=7", "cap-day a=99 w=86400 r=99 t=86400", "credits a=69 r=69"];
    assert_eq!(members(&reply, "ratelimit"), standings);
}

#[test]
fn tighter_credits_outside_leave_no_reset_of_the_inner_limit() {
    let credits = limits(&ManualClock::new(), Credits::new()).build().unwrap();
    at_once(credits.limiter().top_up("a", "first", 3)).unwrap();
    let reply =
        (credits, per_minute(100, Headers::default())).layer(Api::default()).ask(keyed("a"));
    assert_eq!((reply.remaining(), reply.header("x-ratelimit-reset")), (Some(2), None));
}

#[test]
fn numbers_of_every_length_are_plain_decimals() {
    let api = limited(limits(&ManualClock::new(), FixedWindow::new(10_002, HOUR)));
    for remaining in (0..10_002).rev() {
        assert_eq!(
            api.ask(keyed("a")).header("x-ratelimit-remaining"),
            Some(&*remaining.to_string())
        );
    }
}

#[test]
fn ietf_quota_of_a_bucket_is_never_less_than_what_remains() {
    let bucket = TokenBucket::new(2, Duration::from_millis(500)).burst(10).name("b");
    let reply =
        limited(limits(&ManualClock::new(), bucket).headers(Headers::ietf())).ask(keyed("a"));
    assert_eq!(members(&reply, "ratelimit-policy"), ["b q=10 w=3"]);
    assert_eq!(members(&reply, "ratelimit"), ["b a=9 w=1 r=9 t=1"]);
}
