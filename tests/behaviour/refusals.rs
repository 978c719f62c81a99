//! What a refusal looks like, and that an admitted response passes through whole.

use bytes::Bytes;
use http::StatusCode;
use http_body::Body;
use http_body_util::Full;
use serde_json::{Value, json};
use tonic::{Code, Status};
use tonic_types::StatusExt;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{
    Cause, Concurrency, Credits, Key, Limit, ManualClock, MemoryStore, RateLimitBuilder, Refusal,
    Replies, RequestIdLayer, ResponseBody, SlidingWindow, UsageCap,
};

use crate::support::*;

/// The reply to `request` once the allowance is spent.
fn refusal(builder: RateLimitBuilder, request: Req) -> Reply {
    let api = limited(builder);
    api.ask(request.clone());
    api.ask(request)
}

#[test]
fn refusal_is_a_problem_document_with_a_typed_extension() {
    let api = RequestIdLayer::new().layer(limited(once_for(Key::global())));
    let [_, reply] = [(); 2].map(|()| api.ask(request()));
    let id = reply.header("x-request-id").unwrap();
    assert_eq!(reply.header("content-type"), Some("application/problem+json"));
    let expected = json!({
        "type": "/problems/rate-limit-exceeded",
        "title": "Rate limit exceeded",
        "status": 429,
        "detail": "Too many requests. Wait, and then try again.",
        "code": "RATE_LIMIT_EXCEEDED",
        "limit": "window-3600s",
        "retry_after": 3_600,
        "request_id": id,
    });
    assert_eq!(reply.json(), expected);

    let refusal: &Refusal = reply.head.extensions.get().unwrap();
    assert_eq!(
        (refusal.cause(), refusal.status()),
        (Cause::RateLimit, StatusCode::TOO_MANY_REQUESTS)
    );
    assert_eq!((refusal.limit_name(), refusal.retry_after()), (Some("window-3600s"), Some(HOUR)));
    assert_eq!(refusal.request_id().unwrap().as_str(), id);
    assert_eq!(refusal.to_string(), "Rate limit exceeded (window-3600s); retry after 3600 s");
}

#[test]
fn cost_that_can_never_fit_has_its_own_type_and_no_wait() {
    let document =
        refusal(limits(&ManualClock::new(), SlidingWindow::new(0, HOUR)), request()).json();
    assert_eq!(document["type"], "/problems/cost-exceeds-limit");
    assert_eq!(document["code"], "COST_EXCEEDS_LIMIT");
    assert_eq!(
        (document.get("retry_after"), document.get("request_id")),
        (Some(&json!(null)), Some(&json!(null)))
    );
}

#[test]
fn base_of_the_type_is_a_setting() {
    for (base, start) in
        [("https://example.com/errors", "https://example.com/errors/"), ("urn:api:", "urn:api:")]
    {
        let reply =
            refusal(once_for(Key::global()).replies(Replies::new().type_base(base)), request());
        assert_eq!(reply.json()["type"], format!("{start}rate-limit-exceeded"));
    }
}

#[test]
fn status_and_body_can_be_replaced_without_losing_the_headers() {
    let replies = Replies::new()
        .status(Cause::RateLimit, StatusCode::SERVICE_UNAVAILABLE)
        .status(Cause::Lockout, StatusCode::FORBIDDEN)
        .body("text/plain", |refusal| {
            refusal.limit_name().map(|limit| format!("{limit} is spent"))
        });
    let reply = refusal(once_for(Key::global()).replies(replies.clone()), request());
    assert_eq!((reply.status, reply.header("content-type")), (503, Some("text/plain")));
    assert_eq!(reply.body, "window-3600s is spent");
    assert_eq!((reply.retry_after(), reply.trio()), (Some(3_600), Some((1, 0, 3_600))));

    let api =
        lockout(&ManualClock::new(), 1).replies(replies).build().unwrap().layer(Api::default());
    let [_, reply] = [(); 2].map(|()| api.ask(keyed("wrong")));
    assert_eq!(
        (reply.status, &reply.json()["status"], reply.retry_after()),
        (403, &json!(403), Some(300))
    );
}

#[test]
fn head_gets_the_headers_of_get_and_no_body() {
    let get = refusal(once_for(Key::global()), request());
    let head = refusal(once_for(Key::global()), request().to("HEAD /"));
    assert_eq!((head.status, head.retry_after(), head.body.len()), (429, Some(3_600), 0));
    assert_eq!(head.number("content-length"), Some(get.body.len() as u64));
}

#[test]
fn grpc_and_grpc_web_get_a_trailers_only_status() {
    for content_type in [
        "application/grpc",
        "Application/GRPC+proto",
        "application/grpc-web",
        "application/grpc-web-text+proto",
    ] {
        let reply =
            refusal(once_for(Key::global()), request().header("content-type", content_type));
        assert_eq!((reply.status, reply.header("content-type")), (200, Some(content_type)));
        assert!(reply.body.is_empty() && reply.trailers.is_none());

        let status = Status::from_header_map(&reply.head.headers).unwrap();
        assert_eq!(status.code(), Code::ResourceExhausted);
        assert!(status.message().starts_with("RATE_LIMIT_EXCEEDED"));
        assert_eq!(status.get_details_retry_info().unwrap().retry_delay, Some(HOUR));
    }
    assert_eq!(
        refusal(once_for(Key::global()), request().header("content-type", "application/grpcish"))
            .status,
        429
    );
}

#[test]
fn grpc_pushback_says_not_to_retry_a_cap_or_a_long_wait() {
    let cases: [(Limit, _, _); 4] = [
        (SlidingWindow::new(1, MINUTE).into(), "60000", Some(MINUTE)),
        (SlidingWindow::new(1, HOUR).into(), "-1", Some(HOUR)),
        (SlidingWindow::new(0, MINUTE).into(), "-1", None),
        (UsageCap::daily(1).into(), "-1", Some(SECOND)),
    ];
    for (limit, pushback, delay) in cases {
        let clock = ManualClock::new();
        clock.advance(DAY - SECOND);
        let reply =
            refusal(limits(&clock, limit), request().header("content-type", "application/grpc"));
        assert_eq!(reply.header("grpc-retry-pushback-ms"), Some(pushback));
        let status = Status::from_header_map(&reply.head.headers).unwrap();
        assert_eq!(
            status.check_error_details().unwrap().retry_info().and_then(|info| info.retry_delay),
            delay
        );
    }
}

#[test]
fn connect_gets_its_own_error_in_a_call_and_in_a_stream() {
    let capped = |request| refusal(limits(&ManualClock::new(), UsageCap::daily(1)), request);
    let error = json!({
        "code": "resource_exhausted",
        "message": "USAGE_CAPPED: This request would pass the usage cap for the current period.",
        // It is a `RetryInfo` of 86,400 seconds.
        "details": [{ "type": "google.rpc.RetryInfo", "value": "CgYIgKMFEAA" }],
    });
    for call in [
        request().to("POST /a.B/C").header("connect-protocol-version", "1"),
        request().to("GET /a.B/C?encoding=json&connect=v1"),
    ] {
        let reply = capped(call);
        assert_eq!((reply.status, reply.header("content-type")), (429, Some("application/json")));
        assert_eq!(reply.json(), error);
    }
    for content_type in ["application/connect+proto", "application/connect+json"] {
        let reply = capped(request().to("POST /a.B/C").header("content-type", content_type));
        assert_eq!((reply.status, reply.header("content-type")), (200, Some(content_type)));
        let (head, message) = reply.body.split_at(5);
        assert_eq!(head, [&[2][..], &(message.len() as u32).to_be_bytes()].concat());
        assert_eq!(serde_json::from_slice::<Value>(message).unwrap(), json!({ "error": error }));
    }
}

/// One real refusal for each cause.
fn every_refusal() -> Vec<Reply> {
    let clock = ManualClock::new();
    let locked = lockout(&clock, 1).build().unwrap().layer(Api::default());
    locked.ask(keyed("wrong"));
    let named = RequestIdLayer::new().layer(limited(once_for(Key::global())));
    named.ask(request());
    let busy = limited(limits(&clock, Concurrency::new(1)));
    let _held = at_once(busy.clone().oneshot(request()));
    let full = limited(limits(&clock, UsageCap::daily(5)).store(MemoryStore::new().max_keys(64)));
    let unavailable =
        (0..1_000).map(|key| full.ask(keyed(key.to_string()))).find(|it| it.status == 503);
    let routed = limited(once_for(Key::route_in(["/users/{id}", "/users/me"])));
    let guard = lockout(&clock, 1).build().unwrap();
    let meanwhile = guard.layer(Api::default());
    let withholding = guard.layer(service_fn(move |request: Req| {
        let wrong = meanwhile.clone().oneshot(keyed("wrong"));
        async {
            wrong.await?;
            Api::default().oneshot(request).await
        }
    }));
    vec![
        named.ask(request()),
        locked.ask(keyed("a")),
        busy.ask(request()),
        refusal(limits(&clock, UsageCap::daily(1)), request()),
        refusal(limits(&clock, Credits::new()), request()),
        unavailable.unwrap(),
        refusal(limits(&clock, SlidingWindow::new(0, HOUR)), request()),
        refusal(once_for(Key::header("x-api-key")), keyed("a").header("x-api-key", "b")),
        refusal(once_for(Key::extension(|id: &u64| (*id).into())), request()),
        withholding.ask(request()),
        routed.ask(request().to("GET /users/%6De")),
    ]
}

#[test]
fn schema_in_the_manual_fits_every_refusal_and_nothing_looser() {
    let schema: Value =
        serde_json::from_str(include_str!("../../docs/refusal.schema.json")).unwrap();
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.enable_format_assertions();
    compiler.add_resource("urn:refusal", schema.clone()).unwrap();
    let index = compiler.compile("urn:refusal", &mut schemas).unwrap();

    let mut codes = Vec::new();
    for document in every_refusal().iter().map(Reply::json) {
        schemas.validate(&document, index).unwrap_or_else(|error| panic!("{error:#}"));
        for field in document.as_object().unwrap().keys() {
            let mut wrong = document.clone();
            wrong[field] = json!([]);
            assert!(
                schemas.validate(&wrong, index).is_err(),
                "the schema does not describe {field}"
            );
        }
        codes.push(document["code"].clone());
    }
    codes.dedup();
    assert_eq!(json!(codes), schema["properties"]["code"]["enum"]);
}

#[test]
fn grpc_gets_its_own_codes_for_conflicts_and_wiring_mistakes() {
    let code = |key, request: Req| {
        let reply = limited(once_for(key)).ask(request.header("content-type", "application/grpc"));
        Status::from_header_map(&reply.head.headers).unwrap().code()
    };
    assert_eq!(
        code(Key::header("x-api-key"), keyed("a").header("x-api-key", "b")),
        Code::InvalidArgument
    );
    assert_eq!(code(Key::extension(|id: &u64| (*id).into()), request()), Code::Internal);
}

#[test]
fn body_reports_its_length_and_its_end() {
    let api = limited(once_for(Key::global()));
    let shape = |request| {
        let body = at_once(api.clone().oneshot(request)).unwrap().into_body();
        (body.size_hint().exact(), body.is_end_stream())
    };
    assert_eq!(shape(request()), (Some(5), false));
    assert_eq!(shape(request()), (Some(api.ask(request()).body.len() as u64), false));
    assert_eq!(shape(request().header("content-type", "application/grpc")), (Some(0), true));
    assert!(ResponseBody::<Full<Bytes>>::default().is_end_stream());
}
