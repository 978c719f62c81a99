//! No spelling of a path escapes its route's limits.

use tower::Layer;
use tower_quota::{
    Credits, FixedWindow, Key, ManualClock, Plan, Policy, RateLimitLayer, service::RateLimitService,
};

use crate::support::*;

fn layer(plan: Plan) -> RateLimitLayer {
    let builder = RateLimitLayer::builder(Key::header("x-api-key")).policy(Policy::new(plan));
    builder.clock(&ManualClock::new()).in_store().build().unwrap()
}

fn paid(route: &str) -> RateLimitService<Api> {
    layer(Plan::new().route(route, Credits::new())).layer(Api::default())
}

fn post(path: &str) -> Req {
    keyed("a").to(&format!("POST {path}"))
}

#[test]
fn every_spelling_that_a_backend_may_tidy_is_held_to_the_route() {
    let cases: [(&str, &[&str], &[&str]); 7] = [
        (
            "/models/large/run",
            &["/models/%6Carge/run", "/%6dodels/large/ru%6E", "/models%2Flarge%2frun"],
            &["/models/small/run", "/models/%256Carge/run", "/models/Large/run"],
        ),
        (
            "POST /v1/{project}/generate",
            &["/v1//generate", "/v1/a%2Fb/generate", "/v1/../generate"],
            &["/v1/generate"],
        ),
        (
            "/v{n}/files/{name}.json",
            &["/v/files/a.json", "/v1/files/a%2Ejson"],
            &["/v1/files/a.xml"],
        ),
        (
            "/export",
            &[
                "/export/",
                "//export",
                "/a/../export",
                "/./export/.",
                "/../export",
                "/a/%2e%2E/export",
                "/a%2F..%2Fexport",
                "/a//../export",
                "/a//../../export",
                "/export;v=1",
                "/a/..;/export",
                "/a\\..\\export",
                "/a%5C..%5Cexport",
                "/export///?a=b",
            ],
            &[
                "/exports",
                "/export/a",
                "/a/export",
                "/export%",
                "/export%2",
                "/export%zz",
                "/export%FF",
            ],
        ),
        ("/export/", &["/export", "/export//"], &["/export/a"]),
        ("/caf%C3%A9/a%40b", &["/caf%c3%a9/a@b", "/café/a@b"], &["/cafe/a@b"]),
        ("/files/{*path}", &["//files/a", "/files/../other", "/files/%"], &["/files", "/files/"]),
    ];
    for (route, held, free) in cases {
        let api = paid(route);
        held.iter().for_each(|path| assert_eq!(api.status(post(path)), 402, "{path}"));
        free.iter().for_each(|path| assert_eq!(api.status(post(path)), 200, "{path}"));
    }
}

#[test]
fn path_that_reads_as_two_routes_escapes_neither() {
    let hourly = |count| FixedWindow::new(count, HOUR);
    for (first, second) in [(0, 9), (9, 0)] {
        let plan =
            Plan::new().route("/users/{id}", hourly(first)).route("/users/me", hourly(second));
        assert_eq!(layer(plan).layer(Api::default()).status(post("/users/%6De")), 429);
    }
    let plan = Plan::new().route("/users/{id}", hourly(2)).route("/users/me", hourly(1));
    let paths = ["/users/%6De", "/users/me", "/users/7", "/users/7"];
    assert_eq!(layer(plan).layer(Api::default()).statuses(paths.map(post)), [200, 429, 200, 429]);

    let keyed_by_route = limited(once_for(Key::route_in(["/users/{id}", "/users/me"])));
    assert_eq!(keyed_by_route.ask(post("/users/%6De")).refusal(), (400, "AMBIGUOUS_PATH".into()));
    assert_eq!(keyed_by_route.statuses(["/users/7", "//users/8/"].map(post)), [200, 429]);
}

#[test]
fn routes_that_are_listed_with_and_without_a_slash_stay_apart() {
    let hourly = |count| FixedWindow::new(count, HOUR);
    let api =
        layer(Plan::new().route("/a", hourly(1)).route("/a/", hourly(2))).layer(Api::default());
    assert_eq!(["/a/", "/a"].map(|path| api.admits(5, post(path))), [2, 1]);
}

#[test]
fn loose_match_that_goes_nowhere_costs_no_money_and_still_counts_against_a_rate() {
    let plan =
        Plan::new().route("/export", Credits::new()).route("/export", FixedWindow::new(99, HOUR));
    let cases = [
        ("/export/", [404, 405, 301, 302, 307, 308].as_slice(), 0),
        ("/export/", &[200, 304, 400], 1),
        ("/export", &[404, 405, 302], 1),
    ];
    for (path, statuses, cost) in cases {
        for status in statuses {
            let layer = layer(plan.clone());
            at_once(layer.limiter().top_up("a", "invoice", 5)).unwrap();
            layer.layer(Api::default()).ask(post(path).header("x-status", status.to_string()));
            assert_eq!(used(&layer.limiter(), "a"), [cost, 1], "{path} {status}");
        }
    }
}

#[test]
fn huge_and_tangled_paths_are_answered_and_never_let_through() {
    let api = paid("/export");
    let paths = [
        format!("{}/export", "/a/..".repeat(10_000)),
        format!("{}/export", "/.".repeat(10_000)),
        format!("{}export", "/".repeat(65_000)),
        format!("{}/export", "/%2e%2e".repeat(9_000)),
        format!("{}/export", "/a%2Fb;c\\..//../%2e%2e/..".repeat(2_500)),
    ];
    for path in paths {
        assert!(matches!(api.status(post(&path)), 400 | 402), "{}", &path[..40]);
    }
    assert_eq!(api.status(post(&"/%".repeat(32_000))), 200);
}

#[cfg(feature = "axum")]
mod with_axum {
    use axum::{
        Router,
        extract::{MatchedPath, RawPathParams},
        response::Redirect,
        routing::any,
    };
    use proptest::prelude::*;

    use super::*;
    use crate::{
        model::seeded,
        servers::{Caller, Protocol, serve_axum},
    };

    #[tokio::test(flavor = "multi_thread")]
    async fn what_axum_routes_to_a_paid_handler_is_paid_for() {
        let plan = ["/models/large/run", "POST /v1/{project}/generate", "/export"]
            .into_iter()
            .fold(Plan::new(), |plan, route| plan.route(route, Credits::new()));
        let layer = layer(plan);
        let app = Router::new()
            .route("/models/{name}/run", any(async || Redirect::to("/result")))
            .route("/v1/{project}/generate", any(async || ()))
            .nest_service("/export", any(async || ()))
            .layer(layer.clone());
        let caller = Caller::new(serve_axum(app).await, Protocol::Http1);
        let paths = ["/models/%6Carge/run", "/v1//generate", "/export/"];
        for path in paths {
            assert_eq!(caller.send(post(path)).await.status, 402, "{path}");
        }

        layer.limiter().top_up("a", "invoice", 10).await.unwrap();
        for (path, status) in paths.into_iter().zip([303, 200, 200]).chain([("//export", 404)]) {
            assert_eq!(caller.send(post(path)).await.status, status);
        }
        assert_eq!(layer.limiter().usage("a").await.unwrap()[0].remaining(), 7);
    }

    #[test]
    fn made_up_paths_do_not_spend_a_nested_services_allowance() {
        let app = Router::new()
            .nest_service("/s", Router::new().route("/a", any(async || ())))
            .layer(once_for(Key::axum_route()).build().unwrap());
        let paths = ["/made-up", "/made-up-too", "/s/made-up", "/s/a", "/s/a"];
        assert_eq!(app.statuses(paths.map(post)), [404, 429, 404, 200, 429]);
    }

    fn path_of(pieces: &'static [&'static str], most: usize) -> impl Strategy<Value = String> {
        prop::collection::vec(prop::sample::select(pieces), 1..=most)
            .prop_map(|segments| format!("/{}", segments.join("/")))
    }

    fn template() -> impl Strategy<Value = String> {
        let ending = prop::sample::select(vec!["", "", "", "/", "/{*rest}"]);
        (path_of(&["a", "b", "ab", "{x}", "{x}", "a{x}"], 3), ending).prop_map(|(path, ending)| {
            let parts = path.split("{x").enumerate();
            let named: String = parts
                .map(|(n, it)| if n == 0 { it.into() } else { format!("{{x{n}{it}") })
                .collect();
            named + ending
        })
    }

    const SEGMENTS: &[&str] = &[
        "a", "a", "b", "b", "ab", "c", "", "%61", "a%62", "%62", ".", "..", "%2e", "a%2Fb", "b;a",
        "%",
    ];

    proptest! {
        #![proptest_config(seeded(150))]

        /// Each handler names its own template, and its path with the parameters decoded. A policy
        /// may list either, beside all of the other templates.
        #[test]
        fn whatever_reaches_a_handler_was_held_to_its_routes_limits(
            templates in prop::collection::btree_set(template(), 1..6),
            paths in prop::collection::vec(path_of(SEGMENTS, 4), 60),
        ) {
            let handler = any(async |template: MatchedPath, parameters: RawPathParams| {
                let template = template.as_str();
                let decoded = parameters.iter().fold(template.to_owned(), |path, (name, value)| {
                    path.replace(&format!("{{{name}}}"), value).replace(&format!("{{*{name}}}"), value)
                });
                format!("{template} {decoded}")
            });
            // axum panics at templates that conflict, so its own matcher picks them out first.
            let mut matcher = matchit::Router::new();
            let templates: Vec<_> = templates.into_iter().filter(|it| matcher.clone().insert(it, ()).is_ok() && matcher.insert(it, ()).is_ok()).collect();
            let app = templates.iter().fold(Router::new(), |app, it| app.route(it, handler.clone()));

            for path in paths {
                let reply = app.ask(post(&path));
                let Some((reached, decoded)) = str::from_utf8(&reply.body).unwrap().split_once(' ').filter(|_| reply.status == 200) else {
                    continue;
                };
                // A slash that a parameter decodes to is in no template.
                let listable = !decoded.contains(['%', ';']) && !path.contains("%2F");
                for closed in [reached].into_iter().chain(listable.then_some(decoded)) {
                    // Templates that differ only in their spelling are told apart as they are sent.
                    let tidy = |it: &str| it.split('/').filter(|it| !it.is_empty()).collect::<Vec<_>>().join("/");
                    let is_twin = |other: &str| closed != reached && (tidy(other) == tidy(closed) || closed.contains("/."));
                    let others = templates.iter().filter(|&other| other != closed && !is_twin(other));
                    let plan = others.fold(Plan::new(), |plan, it| plan.route(it, FixedWindow::new(9, HOUR)));
                    let guarded = app.clone().layer(layer_in_memory(plan.route(closed, FixedWindow::new(0, HOUR))));
                    prop_assert_ne!(guarded.status(post(&path)), 200, "{} reached {}", path, closed);
                }
            }
        }
    }

    fn layer_in_memory(plan: Plan) -> RateLimitLayer {
        let store = tower_quota::MemoryStore::new().max_keys(100);
        RateLimitLayer::builder(Key::global())
            .policy(Policy::new(plan))
            .store(store)
            .build()
            .unwrap()
    }
}
