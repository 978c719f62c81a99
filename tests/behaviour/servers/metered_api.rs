//! The `metered_api` example's own stack.

#[expect(dead_code, reason = "its `main`")]
#[path = "../../../examples/metered_api.rs"]
pub(crate) mod example;

use serde_json::json;
use tower_quota::{FileStore, Limiter, ManualClock, RateLimitBuilder, Replies};

use super::{Caller, Protocol, serve_axum};
use crate::support::*;

const APP: &str = "demo-app-acme";
const USER: &str = "demo-user-alice";

struct Running {
    caller: Caller,
    limiter: Limiter,
    clock: ManualClock,
    _folder: tempfile::TempDir,
}

async fn run(adjust: fn(RateLimitBuilder) -> RateLimitBuilder) -> Running {
    let (folder, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
    let store = FileStore::open(folder.path().join("usage.db")).unwrap();
    let limits = adjust(example::limits(store)).clock(&clock).build().unwrap();
    let limiter = limits.limiter();
    let caller = Caller::new(serve_axum(example::app(limits)).await, Protocol::Http1);
    Running { caller, limiter, clock, _folder: folder }
}

impl Running {
    async fn send(&self, key: &str, line: &str) -> Reply {
        self.caller.send(keyed(key).to(line)).await
    }

    async fn posts_read(&self, key: &str) -> u64 {
        let usage = self.send(key, "GET /v2/usage").await.json();
        assert_eq!(usage["cap"], 3_000_000);
        usage["used"].as_u64().unwrap()
    }
}

fn standing(reply: &Reply) -> (u16, u64, u64, u64) {
    let number = |name| reply.number(&format!("x-rate-limit-{name}")).unwrap();
    (reply.status, number("limit"), number("remaining"), number("reset") - START)
}

#[tokio::test]
async fn each_endpoint_has_its_window_for_each_kind_of_key() {
    let api = run(|limits| limits).await;
    let windows = [
        (APP, "GET /v2/posts/7", 450, 900),
        (USER, "GET /v2/posts/7", 900, 900),
        (APP, "GET /v2/search?n=2", 450, 900),
        (USER, "GET /v2/search?n=2", 300, 900),
        (APP, "GET /v2/archive?n=1", 1, 1),
        (USER, "GET /v2/archive?n=1", 1, 1),
        (APP, "POST /v2/posts", 10_000, 86_400),
        (USER, "POST /v2/posts", 100, 900),
    ];
    // Each is spent in turn, so those that follow show that the others' 429s leave them alive.
    for (key, line, limit, reset) in windows {
        for remaining in (0..limit).rev() {
            assert_eq!(
                standing(&api.send(key, line).await),
                (200, limit, remaining, reset),
                "{key} {line}"
            );
        }
        let reply = api.send(key, line).await;
        assert_eq!(standing(&reply), (429, limit, 0, reset));
        assert_eq!(reply.json()["type"], "/problems/rate-limit-exceeded");
    }
    assert_eq!(api.send(APP, "GET /v2/posts/8").await.status, 429);
    assert_eq!(
        (api.posts_read(APP).await, api.posts_read(USER).await),
        (450 + 900 + 1, 900 + 600 + 1)
    );
    assert_eq!(standing(&api.send(APP, "GET /v2/usage").await), (200, 50, 48, 900));
    assert_eq!(api.send("stolen", "GET /v2/usage").await.status, 401);
}

#[tokio::test]
async fn archive_has_a_second_window_for_apps_only() {
    let api = run(|limits| limits).await;
    for _ in 0..300 {
        for key in [APP, USER] {
            assert_eq!(api.send(key, "GET /v2/archive").await.status, 200);
        }
        api.clock.advance(SECOND);
    }
    assert_eq!(standing(&api.send(APP, "GET /v2/archive").await), (429, 300, 0, 900));
    assert_eq!(api.send(USER, "GET /v2/archive").await.status, 200);
}

#[tokio::test]
async fn cap_is_charged_by_the_post_and_told_from_a_rate_limit() {
    let api = run(|limits| limits).await;
    for (query, posts) in [("n=3", 3), ("n=0", 0), ("n=5000", 100)] {
        let reply = api.send(APP, &format!("GET /v2/search?{query}")).await;
        assert_eq!(reply.json()["data"].as_array().unwrap().len(), posts);
    }
    assert_eq!(api.send(APP, "GET /v2/search?n=many").await.status, 400);
    assert_eq!(api.posts_read(APP).await, 103);

    let search = api.limiter.plan("app").route("GET /v2/search");
    search.check(APP).await.unwrap().meter().add(3_000_000 - 103 - 40);
    let too_many = api.send(APP, "GET /v2/search?n=41").await;
    assert_eq!(too_many.json()["type"], "/problems/usage-capped");
    assert_eq!(
        standing(&api.send(APP, "GET /v2/search?n=40").await),
        (200, 3_000_000, 0, 31 * 86_400)
    );

    for line in ["GET /v2/search?n=1", "GET /v2/posts/7", "GET /v2/archive"] {
        let reply = api.send(APP, line).await;
        assert_eq!(
            (reply.refusal(), reply.retry_after()),
            ((429, "USAGE_CAPPED".into()), Some(31 * 86_400))
        );
    }
    assert_eq!(
        api.send(APP, "GET /v2/usage").await.json(),
        json!({ "used": 3_000_000, "cap": 3_000_000 })
    );
    assert_eq!(api.send(APP, "POST /v2/posts").await.status, 200);
    assert_eq!(api.send(USER, "GET /v2/posts/7").await.status, 200);
}

#[tokio::test]
async fn fifty_may_be_in_flight_and_no_refusal_spends_cap_or_credits() {
    let api = run(|limits| limits).await;
    assert_eq!(
        api.send(APP, "POST /v2/translations").await.refusal(),
        (402, "INSUFFICIENT_CREDITS".into())
    );
    for _ in 0..2 {
        assert_eq!(api.send(APP, "POST /v2/credits/trial").await.json(), json!({ "balance": 5 }));
    }

    let mut in_flight: Vec<_> = (0..50).map(|_| at_once(api.limiter.check(APP)).unwrap()).collect();
    for line in ["POST /v2/translations", "GET /v2/search"] {
        assert_eq!(api.send(APP, line).await.refusal(), (429, "CONCURRENCY_LIMIT_EXCEEDED".into()));
    }
    in_flight.pop();
    assert_eq!(api.posts_read(APP).await, 0);
    for status in [200, 200, 200, 200, 200, 402] {
        assert_eq!(api.send(APP, "POST /v2/translations").await.status, status);
    }
}

#[tokio::test]
async fn older_error_body_is_a_custom_reply() {
    const OLDER: &str = r#"{"errors":[{"code":88,"message":"Rate limit exceeded"}]}"#;
    let api =
        run(|limits| limits.replies(Replies::new().body("application/json", |_| Some(OLDER))))
            .await;
    api.send(USER, "GET /v2/archive").await;
    let reply = api.send(USER, "GET /v2/archive").await;
    assert_eq!(
        (reply.header("content-type"), standing(&reply)),
        (Some("application/json"), (429, 1, 0, 1))
    );
    assert_eq!(reply.body, OLDER);
}
