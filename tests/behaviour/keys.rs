//! Which requests share an allowance.

use tower::Layer;
use tower_quota::{ClientIp, Key, KeyValue, ManualClock, MemoryStore, SlidingWindow, TokenBucket};

use crate::support::*;

#[derive(Clone)]
struct Account(&'static str);

fn account() -> Key {
    Key::extension(|Account(name)| (*name).into())
}

fn authorization(value: &str) -> Req {
    request().header("authorization", value)
}

#[test]
fn bearer_token_is_one_key_however_it_is_spelled() {
    for key in [Key::bearer(), Key::header("Authorization")] {
        let spellings = ["Bearer abc", "bearer   abc", " bEaReR\tabc ", "Bearer ABC"];
        assert_eq!(
            limited(once_for(key)).statuses(spellings.map(authorization)),
            [200, 429, 429, 200]
        );
    }
}

#[test]
fn other_schemes_are_not_bearer_tokens() {
    let api = limited(once_for(Key::bearer()));
    let keyless = ["Basic one", "Basic two", "Bearer", "Bearerabc"];
    assert_eq!(api.statuses(keyless.map(authorization)), [200, 429, 429, 429]);
}

#[test]
fn header_key_ignores_surrounding_space_and_takes_any_bytes() {
    let api = limited(once_for(Key::header("X-Api-Key")));
    assert_eq!(api.statuses([keyed("abc"), keyed(" abc\t"), keyed("a bc")]), [200, 429, 200]);
    assert_eq!(api.statuses([keyed(b"\xff"), keyed(b"\xfe"), keyed(b"\xff")]), [200, 200, 429]);

    let long = |end| keyed("k".repeat(1 << 20) + end);
    assert_eq!(api.statuses([long("a"), long("b"), long("a")]), [200, 200, 429]);
}

#[test]
fn header_key_is_the_same_among_few_many_or_repeated_headers() {
    let api = limited(once_for(Key::header("x-api-key")));
    let crowded = (0..50).fold(keyed("abc"), |request, n| request.header(&format!("x-{n}"), "1"));
    let repeated = keyed("abc").header("accept", "a").header("accept", "b");
    let twice = keyed("abc").header("x-api-key", "abc ");
    assert_eq!(api.statuses([keyed("abc"), crowded, repeated, twice]), [200, 429, 429, 429]);
}

#[test]
fn query_key_is_decoded() {
    let api = limited(once_for(Key::query("key")));
    let queries =
        ["key=a+b", "x=1&%6Bey=%61%20b", "key=a%2Bb", "key=%FF", "key=%FE", "monkey=1", "key="];
    let requests = queries.map(|query| request().to(&format!("GET /?{query}")));
    assert_eq!(api.statuses(requests), [200, 429, 200, 200, 200, 200, 429]);
}

#[test]
fn conflicting_copies_of_the_credential_get_400_and_cost_nobody() {
    let either = || Key::any_of([Key::header("x-api-key"), Key::bearer()]);
    let cases = [
        (Key::header("x-api-key"), keyed("a").header("x-api-key", "b")),
        (Key::header("x-api-key"), keyed("").header("x-api-key", "a")),
        (Key::header("x-api-key").or(Key::global()), keyed("a").header("x-api-key", "b")),
        (Key::bearer(), authorization("Basic x").header("authorization", "Bearer a")),
        (Key::query("key"), request().to("GET /?key=a&key=b")),
        (either(), keyed("a").header("authorization", "Bearer b")),
        (account().and(Key::header("x-api-key")), keyed("a").header("x-api-key", "b")),
    ];
    for (key, request) in cases {
        let layer = once_for(key).build().unwrap();
        let api = Api::default();
        let reply = layer.layer(api.clone()).ask(request);
        assert_eq!((reply.status, &reply.json()["code"]), (400, &"CONFLICTING_CREDENTIALS".into()));
        assert_eq!((api.calls(), layer.limiter().store().stats().keys), (0, 0));
    }
}

#[test]
fn credential_with_several_places_is_one_key() {
    let api = limited(once_for(Key::any_of([
        Key::header("x-api-key"),
        Key::bearer(),
        Key::query("key"),
    ])));
    let both = keyed("abc").header("authorization", "Bearer abc");
    let places = [
        keyed("abc"),
        authorization("Bearer abc"),
        request().to("GET /?key=abc"),
        both,
        keyed("b"),
    ];
    assert_eq!(api.statuses(places), [200, 429, 429, 429, 200]);
}

#[test]
fn parts_of_a_key_do_not_run_together() {
    let api = limited(once_for(Key::header("x-api-key").and(Key::header("x-part"))));
    let parts = [("aa", "b"), ("a", "ab"), ("b", "aa"), ("aa", "b")];
    assert_eq!(
        api.statuses(parts.map(|(a, b)| keyed(a).header("x-part", b))),
        [200, 200, 200, 429]
    );
}

#[test]
fn kinds_of_key_never_share_an_allowance() {
    let api = limited(once_for(
        account().or(Key::header("x-api-key")).or(Key::client_ip(ClientIp::peer())),
    ));
    let same_text = || [request().extension(Account("192.0.2.1")), keyed("192.0.2.1"), request()];
    assert_eq!(api.statuses(same_text()), [200; 3]);
    assert_eq!(api.statuses(same_text()), [429; 3]);
    assert_eq!(api.status(keyed([192, 32, 32, 33]).peer("192.32.32.33")), 200);
    assert_eq!(api.status(request().peer("192.32.32.33")), 200);
}

#[test]
fn key_that_spells_a_limits_name_reaches_no_other_state() {
    let limits = limits(&ManualClock::new(), SlidingWindow::new(1, HOUR).name("a"))
        .limit(TokenBucket::new(1, HOUR).name("b"))
        .name("api")
        .store(MemoryStore::new().max_keys(100));
    let keys = ["api/a/window-3600s", "api/b/bucket-3600s", "a/window-3600s", "b/bucket-3600s"];
    assert_eq!(limited(limits).statuses(keys.map(keyed)), [200; 4]);
}

#[test]
fn requests_without_the_key_share_one_allowance() {
    for key in [Key::header("x-api-key"), Key::from_fn(|_| None), Key::bearer().and(Key::global())]
    {
        let keyless = [request(), request().peer("192.0.2.2"), keyed(""), keyed("  ")];
        assert_eq!(limited(once_for(key)).statuses(keyless), [200, 429, 429, 429]);
    }
}

#[test]
fn requests_without_the_key_use_the_fallback() {
    let api = limited(once_for(Key::header("x-api-key").or(Key::client_ip(ClientIp::peer()))));
    let requests = [request(), keyed(""), request().peer("192.0.2.2"), keyed("a")];
    assert_eq!(api.statuses(requests), [200, 429, 200, 200]);
}

#[test]
fn empty_value_from_a_closure_uses_the_fallback_too() {
    let address = || Key::client_ip(ClientIp::peer());
    let blank = || Key::from_fn(|_| Some("".into()));
    for key in [account().or(address()), account().or(blank()).or(address())] {
        let nameless = || request().extension(Account(""));
        let requests = [nameless(), request(), nameless().peer("192.0.2.2")];
        assert_eq!(limited(once_for(key)).statuses(requests), [200, 429, 200]);
    }
}

#[test]
fn extension_key_survives_key_rotation() {
    let api = limited(once_for(account()));
    let requests = [("old", "acme"), ("new", "acme"), ("old", "zenith")];
    assert_eq!(
        api.statuses(requests.map(|(key, name)| keyed(key).extension(Account(name)))),
        [200, 429, 200]
    );
}

#[test]
fn missing_extension_or_peer_is_a_500() {
    let address = || Key::client_ip(ClientIp::peer());
    for key in [account(), address(), Key::bearer().or(address()), Key::bearer().and(account())] {
        let reply = limited(once_for(key)).ask(Req::default());
        assert_eq!((reply.status, &reply.json()["code"]), (500, &"LIMITER_MISCONFIGURED".into()));
    }
    let lockout = lockout(&ManualClock::new(), 5).build().unwrap();
    assert_eq!(lockout.layer(Api::default()).status(Req::default()), 500);
}

#[test]
fn closure_can_borrow_its_key_from_the_request() {
    let tenant = Key::from_fn(|request| Some(request.uri().path().split('/').nth(1)?.into()));
    let lines = ["GET /acme/a", "GET /acme/b", "GET /zenith/a"];
    assert_eq!(
        limited(once_for(tenant)).statuses(lines.map(|line| request().to(line))),
        [200, 429, 200]
    );
}

#[test]
fn global_key_is_one_for_everyone() {
    assert_eq!(
        limited(once_for(Key::global())).statuses([keyed("a"), keyed("b").peer("::1")]),
        [200, 429]
    );
}

#[track_caller]
fn assert_routes<B>(api: &impl Ask<B>, expected: &[(&str, bool)]) {
    for &(line, is_new) in expected {
        let request = request().to(line).header("content-type", "text/plain");
        assert_eq!(api.status(request) != 429, is_new, "{line}");
    }
}

const USER_ROUTES: [(&str, bool); 8] = [
    ("GET /users/1", true),
    ("GET /users/2?page=3", false),
    ("HEAD /users/3", false),
    ("DELETE /users/1", true),
    ("GET /teams", true),
    ("GET /made-up", true),
    ("GET /made-up/too", false),
    ("POST /nor.This/One", false),
];

#[test]
fn listed_routes_count_by_template() {
    let routes = ["GET /users/{id}", "delete /users/{id}", "/teams", "/shop.Orders/Create"];
    let api = limited(once_for(Key::route_in(routes)));
    assert_routes(&api, &USER_ROUTES);
    assert_routes(
        &api,
        &[
            ("POST /shop.Orders/Create", true),
            ("PUT /shop.Orders/Create", false),
            ("FOO /users/1", false),
        ],
    );
}

#[cfg(feature = "axum")]
#[test]
fn axum_routes_count_by_template() {
    use axum::{Router, routing::any};

    let routes =
        Router::new().route("/users/{id}", any(async || ())).route("/teams", any(async || ()));
    let api = routes.layer(once_for(Key::axum_route()).build().unwrap());
    assert_routes(&api, &USER_ROUTES);
    assert_routes(&api, &[("FOO /teams", true), ("BAR /teams", false)]);
}

#[test]
fn exempt_requests_are_not_counted_and_get_no_headers() {
    let limits = once_for(Key::global())
        .exempt(|request| request.uri().path() == "/health")
        .exempt(|request| request.headers().contains_key("x-internal"))
        .client_ip(ClientIp::behind(["10.0.0.1"]))
        .exempt_addresses(["198.51.100.0/24"])
        .exempt_addresses(["2001:db8::1"]);
    let api = limited(limits);
    let exempt = || {
        [
            request().to("GET /health"),
            request().header("x-internal", "1"),
            request().peer("::ffff:198.51.100.7"),
            request().peer("10.0.0.1").header("x-forwarded-for", "2001:db8::1"),
        ]
    };
    assert_eq!(exempt().map(|request| api.ask(request).remaining()), [None; 4]);
    let forged = request().header("x-forwarded-for", "198.51.100.7");
    assert_eq!(api.statuses([request(), forged, request().peer("2001:db8::2")]), [200, 429, 429]);
    assert_eq!(api.statuses(exempt()), [200; 4]);
}

#[test]
fn no_two_keys_of_a_chain_of_fallbacks_share_an_allowance() {
    let [a, b, c] = ["a", "b", "c"].map(|name| {
        move || Key::from_fn(move |request| request.headers().get(name).map(Into::into))
    });
    for key in [a().or(b()).or(c()), a().or(b().or(c())), a().or(b()).loggable().or(c())] {
        let layer = once_for(key).build().unwrap();
        let requests = ["a", "b", "c"].map(|name| request().header(name, "42"));
        assert_eq!(layer.layer(Api::default()).statuses(requests), [200; 3]);
        assert!(
            at_once(layer.limiter().check(KeyValue::fallback(KeyValue::fallback(42)))).is_err()
        );
    }
}
