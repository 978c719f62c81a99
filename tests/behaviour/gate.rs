//! Guessing in parallel gains nothing, and honest parallel callers lose nothing.
//!
//! Auth's delay is on Tokio's paused clock, and the lockout's deadlines are on a manual one.

use std::{
    sync::{Arc, Mutex},
    task::{Context, Wake, Waker},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::time::Instant;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_quota::{AuthenticatedLayer, Key, LockoutBuilder, ManualClock, service::LockoutService};

use crate::support::{slow_auth::*, *};

const AUTH_TIME: Duration = Duration::from_millis(50);

fn ten_failures() -> LockoutBuilder {
    lockout(&ManualClock::new(), 10)
}

fn guarded(builder: LockoutBuilder, delay: Duration) -> (LockoutService<Slow>, Api) {
    let auth = Api::default();
    (builder.build().unwrap().layer(slow(&auth, delay)), auth)
}

fn keys(prefix: &'static str, count: usize) -> impl Iterator<Item = Req> {
    (0..count).map(move |n| keyed(format!("{prefix}-{n}")))
}

#[tokio::test(start_paused = true)]
async fn of_a_thousand_parallel_guesses_only_the_threshold_reach_auth() {
    let (api, auth) = guarded(ten_failures(), AUTH_TIME);
    let replies = all(&api, keys("wrong", 1_000)).await;
    assert_eq!((auth.calls(), count(&replies, 401), count(&replies, 429)), (10, 10, 990));
    assert_eq!(replies[999].retry_after(), Some(300));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn threads_cannot_slip_a_guess_between_a_verdict_and_the_next_turn() {
    for _ in 0..20 {
        let auth = Api::default();
        let api = ten_failures().build().unwrap().layer(auth.clone());
        all(&api, keys("wrong", 200)).await;
        assert_eq!(auth.calls(), 10);
    }
}

#[tokio::test(start_paused = true)]
async fn earlier_failures_narrow_the_gate_and_successes_never_widen_it() {
    let (api, auth) = guarded(ten_failures(), AUTH_TIME);
    all(&api, keys("wrong", 7)).await;
    all(&api, keys("valid", 100)).await;
    all(&api, keys("wrong-again", 100)).await;
    assert_eq!(auth.calls(), 7 + 100 + 3);
}

#[tokio::test(start_paused = true)]
async fn junk_is_not_proven_by_a_public_route() {
    let (api, auth) = guarded(ten_failures(), AUTH_TIME);
    let replies = all(&api, keys("wrong", 1_000).map(|request| request.to("GET /public"))).await;
    assert_eq!(count(&replies, 200), 1_000);
    all(&api, keys("wrong", 1_000)).await;
    assert_eq!(auth.calls(), 1_000 + 10);
}

#[tokio::test(start_paused = true)]
async fn junk_is_not_proven_by_another_method_another_address_or_a_grpc_response_head() {
    let ok = |request: Req| request.header("x-status", "200");
    let provers: [&dyn Fn(Req) -> Req; 3] = [
        &|request| ok(request).to("OPTIONS /"),
        &|request| ok(request).peer("192.0.2.2"),
        &|request| ok(request).header("x-reply-type", "application/grpc"),
    ];
    for prove in provers {
        let auth = Api::default();
        let inner = slow(&auth, AUTH_TIME);
        let typed = tower::service_fn(move |request: Req| {
            let content_type = request.headers().get("x-reply-type").cloned();
            let response = tower::ServiceExt::oneshot(inner.clone(), request);
            async move {
                let mut response = response.await?;
                response
                    .headers_mut()
                    .extend(content_type.map(|value| (http::header::CONTENT_TYPE, value)));
                Ok::<_, std::convert::Infallible>(response)
            }
        });
        let api = ten_failures().build().unwrap().layer(typed);
        all(&api, keys("wrong", 100).map(prove)).await;
        all(&api, keys("wrong", 100)).await;
        assert_eq!(auth.calls(), 100 + 10);
    }
}

#[tokio::test(start_paused = true)]
async fn quick_answer_to_a_twin_request_does_not_free_the_slot() {
    let (api, _) = guarded(ten_failures(), AUTH_TIME);
    let twins = keys("wrong", 200).flat_map(|request| [request.clone(), request.to("GET /public")]);
    assert_eq!(count(&all(&api, twins).await, 401), 10);
}

#[tokio::test(start_paused = true)]
async fn guesses_are_told_apart_by_either_header_and_by_every_line() {
    let guesses: [fn(usize) -> Req; 3] = [
        |n| keyed("wrong").header("authorization", format!("Bearer {n}")),
        |n| keyed("wrong").header("x-api-key", n.to_string()),
        |n| request().header("x-status", "401").header("authorization", n.to_string()),
    ];
    for guess in guesses {
        let (api, auth) = guarded(ten_failures(), AUTH_TIME);
        all(&api, (0..100).map(guess)).await;
        assert_eq!(auth.calls(), 10);
    }
}

#[tokio::test(start_paused = true)]
async fn named_credential_and_login_preset_are_gated() {
    let guess =
        |query: String| request().header("x-status", "401").to(&format!("POST /login?{query}"));
    type Query = fn(usize) -> String;
    let cases: [(_, Query); 3] = [
        (ten_failures().credential(Key::query("token")), |n| format!("token={n}")),
        (ten_failures().credential(Key::query("token")), |n| format!("token=same&token={n}")),
        (ten_failures().for_login(), |_| String::new()),
    ];
    for (builder, query) in cases {
        let (api, auth) = guarded(builder, AUTH_TIME);
        all(&api, (0..100).map(query).map(guess)).await;
        assert_eq!(auth.calls(), 10);
    }
}

#[tokio::test(start_paused = true)]
async fn one_credential_no_credential_and_proven_credentials_are_not_delayed() {
    let (api, _) = guarded(ten_failures(), AUTH_TIME);
    assert_eq!(count(&all(&api, keys("valid", 1_000)).await, 200), 1_000);

    let start = Instant::now();
    let one = (0..1_000).map(|_| keyed("unproven"));
    let none = (0..1_000).map(|_| request());
    let replies = all(&api, one.chain(none).chain(keys("valid", 1_000))).await;
    assert_eq!((count(&replies, 200), start.elapsed()), (3_000, AUTH_TIME));
}

#[tokio::test(start_paused = true)]
async fn queued_requests_with_one_credential_go_in_together() {
    let (api, _) = guarded(lockout(&ManualClock::new(), 1), AUTH_TIME);
    let start = Instant::now();
    all(&api, ["a", "b", "c", "b", "c", "b"].into_iter().map(keyed)).await;
    assert_eq!(start.elapsed(), 3 * AUTH_TIME);
}

#[tokio::test(start_paused = true)]
async fn rejected_credential_loses_its_proof() {
    let clock = ManualClock::new();
    let (api, auth) = guarded(lockout(&clock, 10), AUTH_TIME);
    let revoked = || keys("valid", 9).map(|request| request.header("x-status", "401"));
    all(&api, keys("valid", 9)).await;
    all(&api, revoked()).await;
    clock.advance(5 * SECOND);
    all(&api, revoked()).await;
    all(&api, revoked()).await;
    assert_eq!(auth.calls(), 9 + 9 + 9 + 1);
}

#[tokio::test(start_paused = true)]
async fn slot_is_freed_after_a_second_and_no_sooner_by_a_drop() {
    let clock = ManualClock::new();
    let (api, auth) = guarded(lockout(&clock, 2), HOUR);
    let calls: Vec<_> = keys("valid", 9).map(|request| spawn(&api, request)).collect();
    settle().await;

    // One that is in, and the next in the queue.
    calls[2].abort();
    calls[0].abort();
    for (wait, reached) in [(0, 2), (999, 2), (1, 4)] {
        clock.advance(Duration::from_millis(wait));
        settle().await;
        assert_eq!(auth.calls(), reached);
    }
}

#[tokio::test(start_paused = true)]
async fn slow_auth_holds_guesses_back_for_the_time_that_it_is_given() {
    let clock = ManualClock::new();
    let (api, auth) = guarded(lockout(&clock, 2).auth_time(5 * SECOND), HOUR);
    let _calls: Vec<_> = keys("wrong", 9).map(|request| spawn(&api, request)).collect();
    for (wait, reached) in [(0, 2), (4_999, 2), (1, 4)] {
        clock.advance(Duration::from_millis(wait));
        settle().await;
        assert_eq!(auth.calls(), reached);
    }
}

#[tokio::test(start_paused = true)]
async fn queue_that_is_full_or_stands_still_gives_an_uncounted_429() {
    let clock = ManualClock::new();
    let layer = lockout(&clock, 1).for_login().build().unwrap();
    let api = layer.layer(slow(&Api::default(), HOUR));
    let calls: Vec<_> = keys("valid", 1 + 1_024 + 5).map(|request| spawn(&api, request)).collect();
    let answered = || calls.iter().filter(|call| call.is_finished()).count();
    settle().await;
    assert_eq!(answered(), 5);

    for _ in 0..9 {
        clock.advance(SECOND);
        settle().await;
    }
    assert_eq!(answered(), 5);
    clock.advance(SECOND);
    settle().await;
    assert_eq!(answered(), 5 + 1_024);

    for call in calls.into_iter().filter(|call| call.is_finished()) {
        let reply = call.await.unwrap();
        assert_eq!((reply.status, reply.retry_after()), (429, Some(1)));
    }
    assert_eq!(layer.locks().list().await.unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn callers_who_hang_up_leave_room_in_the_queue() {
    let (api, _) = guarded(lockout(&ManualClock::new(), 1), AUTH_TIME);
    let calls: Vec<_> = keys("valid", 1 + 1_024).map(|request| spawn(&api, request)).collect();
    settle().await;
    calls[2..].iter().for_each(|call| call.abort());
    settle().await;
    assert_eq!(spawn(&api, keyed("late")).await.unwrap().status, 200);
}

#[tokio::test(start_paused = true)]
async fn marker_gives_the_verdict_before_a_slow_handler_does() {
    for builder in [ten_failures(), ten_failures().for_login()] {
        let api = ServiceBuilder::new()
            .layer(builder.build().unwrap())
            .layer(AuthenticatedLayer::new())
            .service(slow(&Api::default(), AUTH_TIME));
        let start = Instant::now();
        let replies = all(&api, keys("signed", 2_000)).await;
        assert_eq!((count(&replies, 200), start.elapsed()), (2_000, AUTH_TIME));
    }
}

#[tokio::test(start_paused = true)]
async fn queue_of_one_address_does_not_hold_the_inner_services_readiness() {
    let api = ServiceBuilder::new()
        .layer(lockout(&ManualClock::new(), 1).build().unwrap())
        .concurrency_limit(2)
        .service(slow(&Api::default(), HOUR));
    let queued: Vec<_> = keys("valid", 50).map(|request| spawn(&api, request)).collect();
    settle().await;

    let start = Instant::now();
    let reply = spawn(&api, keyed("other").peer("192.0.2.2").to("GET /public")).await.unwrap();
    assert_eq!((reply.status, start.elapsed()), (200, Duration::ZERO));
    assert_eq!(count(&futures_util::future::try_join_all(queued).await.unwrap(), 200), 50);
}

#[tokio::test(start_paused = true)]
async fn lock_that_is_set_while_a_request_queues_refuses_it() {
    let layer = lockout(&ManualClock::new(), 1).build().unwrap();
    let api = layer.layer(slow(&Api::default(), AUTH_TIME));
    let [first, second] = ["a", "b"].map(|key| spawn(&api, keyed(key)));
    settle().await;
    layer.locks().set(ip("192.0.2.1"), HOUR).await.unwrap();
    assert_eq!(
        (first.await.unwrap().status, second.await.unwrap().retry_after()),
        (200, Some(3_600))
    );
}

#[tokio::test(start_paused = true)]
async fn guesses_do_not_pile_up_behind_a_busy_inner_service() {
    let (clock, auth) = (ManualClock::new(), Api::default());
    let busy = ServiceBuilder::new().concurrency_limit(100).service(slow(&auth, AUTH_TIME));
    let api = lockout(&clock, 10).build().unwrap().layer(busy.clone());
    let guesses: Vec<_> = keys("wrong", 200).map(|request| spawn(&api, request)).collect();
    settle().await;

    // The ten that were in hang up, and others take all of the inner service.
    guesses[..10].iter().for_each(|guess| guess.abort());
    let mut hogs: Vec<_> = (0..100).map(|_| busy.clone()).collect();
    futures_util::future::join_all(hogs.iter_mut().map(ServiceExt::<Req>::ready)).await;
    for _ in 0..8 {
        clock.advance(SECOND);
        settle().await;
    }
    drop(hogs);
    futures_util::future::join_all(guesses).await;
    assert_eq!(auth.calls(), 10 + 10);
}

#[tokio::test(start_paused = true)]
async fn busy_unproven_credential_does_not_keep_others_out() {
    let clock = ManualClock::new();
    let (api, _) = guarded(lockout(&clock, 1), HOUR);
    let busy = || spawn(&api, keyed("busy"));
    busy();
    let other = spawn(&api, keyed("other").to("GET /public"));
    for _ in 0..5 {
        settle().await;
        clock.advance(Duration::from_millis(400));
        busy();
    }
    settle().await;
    assert!(other.is_finished());
    assert_eq!(other.await.unwrap().status, 200);
}

#[cfg(feature = "axum")]
#[tokio::test(start_paused = true)]
async fn junk_is_not_proven_by_a_public_path_under_a_wildcard_route() {
    let auth = Api::default();
    let inner = ServiceBuilder::new()
        .map_request(|request: http::Request<_>| request.map(|_| Default::default()));
    let gateway =
        axum::Router::new().route_service("/{*path}", inner.service(slow(&auth, AUTH_TIME)));
    let api = gateway.layer(ten_failures().build().unwrap());
    all(&api, keys("wrong", 100).map(|request| request.to("GET /public"))).await;
    all(&api, keys("wrong", 100).map(|request| request.to("GET /secret"))).await;
    assert_eq!(auth.calls(), 100 + 10);
}

#[cfg(feature = "axum")]
#[tokio::test(start_paused = true)]
async fn junk_is_not_proven_by_the_same_path_in_another_nested_router() {
    let (auth, lockout) = (Api::default(), ten_failures().build().unwrap());
    let part = || {
        // Puts back the prefix that nesting takes off, since auth goes by it.
        let inner = ServiceBuilder::new().map_request(|mut request: http::Request<_>| {
            let axum::extract::OriginalUri(whole) = request.extensions().get().cloned().unwrap();
            *request.uri_mut() = whole.path().strip_suffix("/file").unwrap().parse().unwrap();
            request.map(|_| Default::default())
        });
        let files = inner.service(slow(&auth, AUTH_TIME));
        axum::Router::new().route_service("/{*path}", files).layer(lockout.clone())
    };
    let api = axum::Router::new().nest("/public", part()).nest("/secret", part());
    all(&api, keys("wrong", 100).map(|request| request.to("GET /public/file"))).await;
    all(&api, keys("wrong", 100).map(|request| request.to("GET /secret/file"))).await;
    assert_eq!(auth.calls(), 100 + 10);
}

#[tokio::test(start_paused = true)]
async fn gate_is_as_wide_as_the_failures_that_are_left() {
    let (api, auth) = guarded(ten_failures(), AUTH_TIME);
    all(&api, keys("wrong", 4)).await;
    keys("valid", 20).for_each(|request| _ = spawn(&api, request));
    settle().await;
    assert_eq!(auth.calls(), 4 + 6);
}

#[tokio::test(start_paused = true)]
async fn slow_credential_never_waits_for_itself() {
    let clock = ManualClock::new();
    let (api, auth) = guarded(lockout(&clock, 1), HOUR);
    for sent in 1..=5 {
        spawn(&api, keyed("slow"));
        settle().await;
        assert_eq!(auth.calls(), sent);
        clock.advance(Duration::from_millis(600));
    }
}

#[tokio::test(start_paused = true)]
async fn waiter_takes_the_first_slot_that_expires() {
    let clock = ManualClock::new();
    let (api, auth) = guarded(lockout(&clock, 2), HOUR);
    for request in keys("slow", 3) {
        spawn(&api, request);
        settle().await;
        clock.advance(Duration::from_millis(350));
    }
    settle().await;
    assert_eq!(auth.calls(), 3);
}

#[tokio::test(start_paused = true)]
async fn nobody_queues_past_ten_seconds_for_a_slow_auth() {
    let clock = ManualClock::new();
    let (api, _) = guarded(lockout(&clock, 1).auth_time(MINUTE), HOUR);
    let [_, second] = ["a", "b"].map(|key| spawn(&api, keyed(key)));
    settle().await;
    clock.advance(10 * SECOND);
    settle().await;
    assert!(second.is_finished());
    assert_eq!(second.await.unwrap().status, 429);
}

#[tokio::test(start_paused = true)]
async fn logins_go_in_in_the_order_that_they_came() {
    let (api, _) = guarded(lockout(&ManualClock::new(), 1).for_login(), AUTH_TIME);
    let start = Instant::now();
    for (login, turn) in [(); 4].map(|()| spawn(&api, request())).into_iter().zip(1..) {
        assert_eq!((login.await.unwrap().status, start.elapsed()), (200, turn * AUTH_TIME));
    }
}

#[tokio::test(start_paused = true)]
async fn guess_that_queued_through_a_lift_is_counted() {
    let clock = ManualClock::new();
    let layer = lockout(&clock, 1).build().unwrap();
    let api = layer.layer(slow(&Api::default(), AUTH_TIME));
    let [_, guess] = ["valid", "wrong"].map(|key| spawn(&api, keyed(key)));
    settle().await;
    clock.advance(AUTH_TIME);
    layer.locks().lift(ip("192.0.2.1")).await.unwrap();
    assert_eq!(guess.await.unwrap().status, 401);
    assert_eq!(layer.locks().list().await.unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn marker_proves_a_credential_while_its_handler_runs() {
    let handler = Api::default();
    let layer = lockout(&ManualClock::new(), 1).build().unwrap();
    let marked = (&layer, AuthenticatedLayer::new()).layer(slow(&handler, HOUR));
    spawn(&marked, keyed("valid"));
    spawn(&layer.layer(slow(&Api::default(), HOUR)), keyed("fills-the-gate"));
    spawn(&marked, keyed("valid"));
    settle().await;
    assert_eq!(handler.calls(), 2);
}

#[tokio::test(start_paused = true)]
async fn request_that_lost_its_slot_queues_again_without_the_inner_services_readiness() {
    let (clock, auth) = (ManualClock::new(), Api::default());
    let layer = lockout(&clock, 1).build().unwrap();
    let mut busy = ServiceBuilder::new().concurrency_limit(2).service(slow(&auth, HOUR));
    let [_, queued] = ["a", "b"].map(|key| spawn(&layer.layer(busy.clone()), keyed(key)));
    settle().await;

    // Its turn comes while the service is full, and passes to a request for another route.
    ServiceExt::<Req>::ready(&mut busy).await.unwrap();
    for _ in 0..2 {
        clock.advance(SECOND);
        settle().await;
    }
    spawn(&layer.layer(slow(&Api::default(), HOUR)), keyed("c"));
    settle().await;
    let mut other = busy.clone();
    drop(busy);
    settle().await;
    assert!(ServiceExt::<Req>::ready(&mut other).now_or_never().is_some());
    assert_eq!(auth.calls(), 1);

    drop(other);
    clock.advance(SECOND);
    assert_eq!(queued.await.unwrap().status, 200);
}

#[test]
fn caller_who_hangs_up_just_as_its_turn_is_handed_over_blocks_nobody() {
    /// Drops one request when another is woken.
    struct HangUp<F>(Mutex<Option<F>>);

    impl<F> Wake for HangUp<F> {
        fn wake(self: Arc<Self>) {
            drop(self.0.lock().unwrap().take());
        }
    }

    let mut api = lockout(&ManualClock::new(), 1).build().unwrap().layer(Api::default());
    let [first, mut second, third] = ["a", "b", "b"].map(|key| Box::pin(api.call(keyed(key))));
    let hang_up = Arc::new(HangUp(Mutex::new(Some(third))));
    let waker = Waker::from(Arc::clone(&hang_up));
    assert!(second.poll_unpin(&mut Context::from_waker(&waker)).is_pending());

    // Frees the slot for both of those that wait. It would never return if the gate were still locked.
    first.now_or_never().unwrap().unwrap();
    assert!(hang_up.0.lock().unwrap().is_none());
}
