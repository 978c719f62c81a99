//! Limits that depend on the request, and replacing them while serving.

use tower::Layer;
use tower_quota::{
    Concurrency, FixedWindow, Key, Limit, ManualClock, Plan, Policy, RateLimitLayer, SlidingWindow,
    TokenBucket, UsageCap,
};

use crate::support::{in_flight::InFlight, *};

fn layer(policy: Policy) -> RateLimitLayer {
    RateLimitLayer::builder(Key::header("x-api-key"))
        .policy(policy)
        .plan_by(|request| request.extensions().get().copied())
        .clock(&ManualClock::new())
        .in_store()
        .build()
        .unwrap()
}

fn hourly(count: u64) -> FixedWindow {
    FixedWindow::new(count, HOUR)
}

fn only(limit: impl Into<Limit>) -> Plan {
    Plan::new().limit(limit)
}

fn on(plan: &'static str, key: &str) -> Req {
    keyed(key).extension(plan)
}

#[test]
fn each_plan_has_its_limits_and_an_unknown_plan_gets_the_default() {
    let policy =
        Policy::new(only(hourly(2))).plan("prö", only(hourly(5))).plan("staff", Plan::unlimited());
    let layer = layer(policy);
    let api = layer.layer(Api::default());
    let requests = [keyed("a"), on("prö", "b"), on("PRÖ", "c"), on("", "d"), on("staff", "e")];
    assert_eq!(requests.map(|request| api.admits(9, request)), [2, 5, 2, 2, 9]);
    assert_eq!(["prö", "gone"].map(|plan| passes(&layer.limiter().plan(plan), plan, 9)), [5, 2]);
}

#[test]
fn handle_finds_a_route_by_any_spelling_that_a_plan_accepts() {
    for route in ["GET /search", "get /search", " GET \t /search ", "head /search"] {
        let layer = layer(Policy::new(only(hourly(5)).route(route, hourly(2))));
        assert_eq!(passes(&layer.limiter().route(route), "a", 9), 2, "{route:?}");
    }
}

#[test]
fn usage_carries_over_a_change_of_plan() {
    let api =
        layer(Policy::new(only(hourly(2))).plan("pro", only(hourly(5)))).layer(Api::default());
    assert_eq!(
        (api.admits(9, keyed("a")), api.admits(9, on("pro", "a")), api.admits(9, keyed("a"))),
        (2, 3, 0)
    );
}

#[test]
fn request_gets_the_plans_limits_and_those_of_its_best_route() {
    let plan = only(hourly(20))
        .route("GET /users/{id}", hourly(2))
        .route("GET /users/me", hourly(3))
        .route("/users/{id}", hourly(1))
        .route("/files/{*path}", hourly(2));
    let api = layer(Policy::new(plan)).layer(Api::default());
    let admitted = [
        ("GET /users/1", 2),
        ("HEAD /users/2?x=1", 0),
        ("GET /users/me", 3),
        ("DELETE /users/1", 1),
        ("FOO /users/1", 0),
        ("PUT /files/a/b", 2),
        ("GET /made-up", 9),
        ("GET /made-up-too", 3),
    ];
    for (line, count) in admitted {
        assert_eq!(api.admits(9, keyed("a").to(line)), count, "{line}");
    }
}

#[test]
fn routes_share_a_limit_by_naming_it() {
    let writes = || hourly(3).name("writes");
    let api = layer(Policy::new(Plan::new().route("POST /a", writes()).route("POST /b", writes())))
        .layer(Api::default());
    assert_eq!(
        ["POST /a", "POST /b", "GET /a"].map(|line| api.admits(2, keyed("a").to(line))),
        [2, 1, 2]
    );
}

#[cfg(feature = "axum")]
#[test]
fn routes_are_whole_paths_inside_a_nested_router() {
    use axum::{Router, routing::get};

    let limits = layer(Policy::new(Plan::new().route("GET /v1/users/{id}", hourly(1))));
    let api = Router::new()
        .nest("/v1", Router::new().route("/users/{id}", get(async || ())).layer(limits));
    assert_eq!(api.admits(3, keyed("a").to("GET /v1/users/1")), 1);
}

#[test]
fn raising_a_limit_from_10_to_20_admits_exactly_10_more() {
    let kinds: [fn(u64) -> Limit; 4] = [
        |count| SlidingWindow::new(count, HOUR).into(),
        |count| TokenBucket::new(count, HOUR).into(),
        |count| hourly(count).into(),
        |count| UsageCap::monthly(count).into(),
    ];
    for (limit, headers) in kinds
        .into_iter()
        .flat_map(|kind| [(kind, Default::default()), (kind, tower_quota::Headers::none())])
    {
        let layer = limits(&ManualClock::new(), limit(10)).headers(headers).build().unwrap();
        let (api, limiter) = (layer.layer(Api::default()), layer.limiter());
        assert_eq!(api.admits(50, keyed("a")), 10);
        limiter.replace(Policy::new(only(limit(20)))).unwrap();
        assert_eq!((api.admits(5, keyed("a")), passes(&limiter, "a", 50)), (5, 5));
        limiter.replace(Policy::new(only(limit(5)))).unwrap();
        assert_eq!((api.admits(50, keyed("a")), api.admits(50, keyed("b"))), (0, 5));
    }
}

#[test]
fn usage_follows_a_limits_name_and_not_its_position() {
    let layer = layer(Policy::new(only(hourly(9)).limit(hourly(9).name("other"))));
    let limiter = layer.limiter();
    passes(&limiter, "a", 4);
    limiter
        .replace(Policy::new(
            only(FixedWindow::new(9, DAY)).limit(hourly(9).name("other")).limit(hourly(9)),
        ))
        .unwrap();
    assert_eq!(used(&limiter, "a"), [0, 4, 4]);
}

#[test]
fn bad_replacement_leaves_the_policy_in_force() {
    let layer = limits(&ManualClock::new(), hourly(2)).build().unwrap();
    assert!(layer.limiter().replace(Policy::new(Plan::new())).is_err());
    assert!(
        layer
            .limiter()
            .replace(Policy::new(only(hourly(9))).plan("never-chosen", only(hourly(9))))
            .is_err()
    );
    assert_eq!(layer.layer(Api::default()).admits(9, keyed("a")), 2);
}

#[test]
fn requests_in_flight_settle_under_the_policy_that_admitted_them() {
    let policy = |count| Policy::new(only(hourly(count)).route("/slow", Concurrency::new(count)));
    let layer = layer(policy(5));
    let (limiter, refuser) =
        (layer.limiter(), limits(&ManualClock::new(), hourly(0)).build().unwrap());
    let mut in_flight = Vec::new();
    for count in [6, 7] {
        let doomed =
            tower::Service::call(&mut (&layer, &refuser).layer(Api::default()), keyed("a"));
        in_flight.push((doomed, InFlight::start(&layer, keyed("a").to("GET /slow")).unwrap()));
        limiter.replace(policy(count)).unwrap();
    }
    assert_eq!(used(&limiter, "a"), [4, 2]);
    in_flight.into_iter().for_each(|(doomed, _)| drop(at_once(doomed)));
    assert_eq!(used(&limiter, "a"), [2, 0]);
}

#[test]
fn replacing_under_load_admits_exactly_the_limit() {
    let limiter = layer(Policy::new(only(hourly(5_000)))).limiter();
    let admitted: usize = std::thread::scope(|scope| {
        let callers = [(); 4].map(|()| scope.spawn(|| passes(&limiter, "a", 2_000)));
        (0..200).for_each(|_| limiter.replace(Policy::new(only(hourly(5_000)))).unwrap());
        callers.into_iter().map(|caller| caller.join().unwrap()).sum()
    });
    assert_eq!(admitted, 5_000);
}

#[test]
fn handle_reads_and_resets_by_plan_and_route() {
    let pro =
        only(FixedWindow::new(50, DAY)).route("GET /a/{id}", hourly(9)).route("GET /b", hourly(9));
    let limiter = layer(Policy::new(only(hourly(9))).plan("pro", pro)).limiter();
    let pro = limiter.plan("pro");
    let spend = || {
        passes(&limiter, "a", 1);
        passes(&pro.route("GET /a/{id}"), "a", 2);
        passes(&pro.route("HEAD /b"), "a", 3);
    };
    spend();
    let names: Vec<_> =
        at_once(pro.usage("a")).unwrap().iter().map(|it| it.name().to_owned()).collect();
    assert_eq!(names, ["fixed-86400s", "GET /a/{id} fixed-3600s", "GET /b fixed-3600s"]);
    assert_eq!(
        (used(&limiter, "a"), used(&pro, "a"), used(&pro.route("GET /a/7"), "a")),
        (vec![1], vec![5, 2, 3], vec![5, 2])
    );

    at_once(pro.route("GET /b").reset("a")).unwrap();
    assert_eq!(used(&pro, "a"), [0, 2, 0]);
    at_once(pro.reset("a")).unwrap();
    assert_eq!((used(&limiter, "a"), used(&pro, "a")), (vec![1], vec![0; 3]));
    spend();
    at_once(limiter.reset("a")).unwrap();
    assert_eq!((used(&limiter, "a"), used(&pro, "a")), (vec![0], vec![0; 3]));
}
