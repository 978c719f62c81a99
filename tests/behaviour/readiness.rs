//! The tower readiness contract, over services that enforce it.

use futures_util::FutureExt;
use tower::{Service, ServiceBuilder, ServiceExt};
use tower_quota::{Key, ManualClock, RequestIdLayer, SlidingWindow};

use crate::support::{slow_auth::*, *};

#[tokio::test(start_paused = true)]
async fn stack_works_over_buffer_and_concurrency_limit() {
    let clock = ManualClock::new();
    let api = ServiceBuilder::new()
        .layer(RequestIdLayer::new())
        .layer(lockout(&clock, 3).build().unwrap())
        .concurrency_limit(2)
        .layer(limits(&clock, SlidingWindow::new(5, HOUR)).build().unwrap())
        .buffer(1)
        .concurrency_limit(1)
        .service(slow(&Api::default(), SECOND));
    let replies = all(&api, (0..200).map(|n| keyed(format!("key-{}", n % 20)))).await;
    assert_eq!((count(&replies, 200), count(&replies, 429)), (100, 100));
}

#[tokio::test]
async fn refusal_gives_back_what_readiness_reserved() {
    async fn check<B>(
        mut held: impl Service<Req, Response = http::Response<B>, Error: std::fmt::Debug> + Clone,
    ) {
        let mut other = held.clone();
        for status in [401, 429] {
            let response = held.ready().await.unwrap().call(keyed("wrong")).await.unwrap();
            assert_eq!(response.status(), status);
        }
        assert!(other.ready().now_or_never().is_some());
    }
    let inner = || ServiceBuilder::new().concurrency_limit(1).service(Api::default());
    check(tower::Layer::layer(&once_for(Key::global()).build().unwrap(), inner())).await;
    check(tower::Layer::layer(&lockout(&ManualClock::new(), 1).build().unwrap(), inner())).await;
}

#[tokio::test]
async fn layers_are_not_ready_until_the_inner_service_is() {
    let mut api = ServiceBuilder::new()
        .layer(RequestIdLayer::new())
        .layer(lockout(&ManualClock::new(), 3).build().unwrap())
        .layer(once_for(Key::global()).build().unwrap())
        .concurrency_limit(1)
        .service(Api::default());
    let in_flight = ServiceExt::<Req>::ready(&mut api).await.unwrap().call(request());
    assert!(ServiceExt::<Req>::ready(&mut api).now_or_never().is_none());
    in_flight.await.unwrap();
    assert!(ServiceExt::<Req>::ready(&mut api).now_or_never().is_some());
}

#[test]
fn each_service_gives_up_the_one_inside_it() {
    use tower_quota::{AuthenticatedLayer, Key, PeerAddrLayer, RequestIdLayer};

    let peer = PeerAddrLayer::new(([192, 0, 2, 1], 1).into());
    let lockout = lockout(&ManualClock::new(), 1).build().unwrap();
    let limits = once_for(Key::global()).build().unwrap();
    let mut stack = tower::Layer::layer(
        &(peer, RequestIdLayer::new(), lockout, AuthenticatedLayer::new(), limits),
        Api::default(),
    );
    assert_eq!(stack.admits(2, request()), 1);
    assert_eq!(stack.get_ref().get_ref().get_ref().get_ref().get_ref().calls(), 1);
    *stack.get_mut().get_mut().get_mut().get_mut().get_mut() = Api::default();
    let api = stack.into_inner().into_inner().into_inner().into_inner().into_inner();
    assert_eq!((api.admits(2, request()), api.calls()), (2, 2));
}
