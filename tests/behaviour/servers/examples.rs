//! The axum examples' own stacks.

#[expect(dead_code, reason = "its `main`")]
#[path = "../../../examples/partner_bucket.rs"]
pub(crate) mod partner_bucket;
#[expect(dead_code, reason = "its `main`")]
#[path = "../../../examples/quickstart.rs"]
mod quickstart;
#[expect(dead_code, reason = "its `main`")]
#[path = "../../../examples/two_tier.rs"]
pub(crate) mod two_tier;

use std::{net::SocketAddr, time::Duration};

use futures_util::{StreamExt, stream};
use hyper_util::client::legacy::connect::HttpConnector;
use tower_quota::ManualClock;

use super::{Caller, Protocol, serve_axum};
use crate::support::{slow_auth::count, *};

/// Calls `app` from a loopback address other than 127.0.0.1.
async fn caller_elsewhere(app: axum::Router) -> Caller {
    // Linux and Windows have all of 127.0.0.0/8; other systems have only ::1 besides.
    let local = if cfg!(any(target_os = "linux", windows)) { ip("127.0.0.2") } else { ip("::1") };
    let listener = tokio::net::TcpListener::bind((local, 0)).await.unwrap();
    let server = listener.local_addr().unwrap();
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
            .into_future(),
    );
    let mut connector = HttpConnector::new();
    connector.set_local_address(Some(local));
    Caller::with_connector(server, Protocol::Http1, connector)
}

#[tokio::test(flavor = "multi_thread")]
async fn two_tier_admits_exactly_10_000_of_12_000_parallel_requests() {
    let caller =
        Caller::new(serve_axum(two_tier::app(new_store()).unwrap()).await, Protocol::Http1);
    let send = |_| {
        let caller = caller.clone();
        tokio::spawn(async move { caller.send(keyed("demo-a").to("GET /v1/balance")).await })
    };
    let replies: Vec<_> =
        stream::iter(0..12_000).map(send).buffer_unordered(64).map(Result::unwrap).collect().await;
    assert_eq!((count(&replies, 200), count(&replies, 429)), (10_000, 2_000));

    let (admitted, refused): (Vec<_>, Vec<_>) =
        replies.iter().partition(|reply| reply.status == 200);
    let mut remaining: Vec<_> = admitted.iter().map(|reply| reply.remaining().unwrap()).collect();
    remaining.sort_unstable();
    assert!(remaining.into_iter().eq(0..10_000));
    for reply in refused {
        assert_eq!(reply.json()["code"], "RATE_LIMIT_EXCEEDED");
        assert!(reply.retry_after().unwrap() <= 3_600);
    }
    assert_eq!(caller.send(keyed("demo-b").to("GET /v1/balance")).await.status, 200);
}

#[tokio::test]
async fn two_tier_locks_one_address_and_serves_the_same_key_from_another() {
    let app = two_tier::app(new_store()).unwrap();
    let here = Caller::new(serve_axum(app.clone()).await, Protocol::Http1);
    let balance = |key: &str| keyed(key).to("GET /v1/balance");
    for n in 0..10 {
        assert_eq!(here.send(balance("demo-a")).await.status, 200);
        assert_eq!(here.send(balance(&format!("guess-{n}"))).await.status, 401);
    }
    let reply = here.send(balance("demo-a").header("x-forwarded-for", "203.0.113.7")).await;
    assert_eq!((reply.status, &reply.json()["code"]), (429, &"RATE_LIMIT_EXCEEDED".into()));
    assert_eq!(caller_elsewhere(app).await.send(balance("demo-a")).await.remaining(), Some(9_989));
}

#[tokio::test]
async fn partner_bucket_sums_a_partners_keys_and_routes() {
    let clock = ManualClock::new();
    let app = partner_bucket::app(partner_bucket::limits().clock(&clock).build().unwrap());
    let caller = Caller::new(serve_axum(app).await, Protocol::Http1);
    let send = async |key: &str, line| {
        let reply = caller.send(keyed(key).to(line)).await;
        assert!(reply.header("x-request-id").is_some());
        reply
    };

    for n in 0..20 {
        let reply =
            send(&format!("demo-acme-{n}"), ["GET /v1/stats", "GET /v1/broadcasts"][n % 2]).await;
        assert_eq!(reply.status, 200);
        assert!(reply.head.headers.keys().all(|name| !name.as_str().starts_with("x-ratelimit")));
    }
    let reply = send("demo-acme-web", "GET /v1/stats").await;
    assert_eq!((reply.status, reply.retry_after(), reply.trio()), (429, Some(1), Some((20, 0, 1))));
    assert_eq!(send("demo-zenith-web", "GET /v1/stats").await.status, 200);
    assert_eq!(send("stolen", "GET /v1/stats").await.status, 401);
    assert_eq!(send("demo-zenith-web", "GET /nowhere").await.status, 404);

    clock.advance(Duration::from_millis(50));
    assert_eq!(send("demo-acme-web", "GET /v1/stats").await.status, 200);
    assert_eq!(send("demo-acme-app", "GET /v1/broadcasts").await.status, 429);
}

#[tokio::test]
async fn quickstart_does_what_it_prints() {
    let caller = Caller::new(serve_axum(quickstart::app().unwrap()).await, Protocol::Http1);
    for (key, times, status) in
        [("demo-alice", 5, 200), ("demo-alice", 1, 429), ("wrong", 3, 401), ("demo-bob", 1, 429)]
    {
        for _ in 0..times {
            assert_eq!(caller.send(keyed(key)).await.status, status);
        }
    }
}
