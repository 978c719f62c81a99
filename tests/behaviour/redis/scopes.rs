//! Scopes and units across instances and on a Cluster.

#[expect(dead_code, reason = "its `main`")]
#[path = "../../../examples/llm_api.rs"]
mod llm_api;

use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::runtime::Runtime;
use tower_quota::SlidingWindow;

use super::{server::cluster, *};
use crate::{
    model,
    servers::{Caller, Protocol, serve_axum},
    support::{MILLISECOND, request},
};

/// Three instances of the `llm_api` example on one Redis.
struct Fleet {
    runtime: Runtime,
    callers: [Caller; 3],
    stores: [Store; 3],
    clock: ManualClock,
}

impl Fleet {
    fn start(server: &Server) -> Self {
        let (runtime, clock) = (Runtime::new().unwrap(), ManualClock::new());
        let stores = [(); 3].map(|()| connected(patient(server)));
        let callers = stores.clone().map(|store| {
            let app = llm_api::app(llm_api::limits(store).clock(&clock).build().unwrap());
            Caller::new(runtime.block_on(serve_axum(app)), Protocol::Http1)
        });
        Self { runtime, callers, stores, clock }
    }

    /// Sends `calls` copies of a chat, 24 at a time, to each instance in turn.
    fn send(&self, calls: usize, key: &str, model: &str, tokens: (usize, u64)) -> Vec<Reply> {
        let chat =
            json!({ "model": model, "prompt": "a ".repeat(tokens.0), "max_tokens": tokens.1 });
        let mut request = request()
            .to("POST /v1/chat")
            .header("authorization", format!("Bearer {key}"))
            .header("content-type", "application/json");
        *request.body_mut() = chat.to_string().into();
        let calls = stream::iter(self.callers.iter().cycle().take(calls));
        let replies = calls.map(|caller| caller.send(request.clone())).buffer_unordered(24);
        let replies = self.runtime.block_on(replies.collect());
        self.stores.iter().for_each(|store| block_on(store.flush()).unwrap());
        replies
    }

    /// Returns how many calls pass, after checking that `limit` refused all the others.
    fn admits(&self, key: &str, model: &str, tokens: (usize, u64), limit: &str) -> usize {
        let (passed, refused): (Vec<_>, Vec<_>) =
            self.send(300, key, model, tokens).into_iter().partition(|reply| reply.status == 200);
        assert!(refused.iter().all(|reply| reply.json()["limit"] == limit), "{:?}", refused[0]);
        passed.len()
    }
}

#[test]
#[ignore = "needs redis-server"]
fn three_instances_admit_exactly_each_limit_of_the_llm_api() {
    let _turn = turn();
    let server = Server::start();
    let fleet = Fleet::start(&server);
    let cases =
        [("requests", (1, 1), 60, 40), ("input", (500, 1), 40, 20), ("output", (200, 200), 30, 20)];
    for (limit, tokens, for_one_key, left_for_the_other) in cases {
        for model in ["small", "large"] {
            let of_key = format!("key-{limit}");
            assert_eq!(fleet.admits("demo-acme-1", model, tokens, &of_key), for_one_key);
            assert_eq!(fleet.admits("demo-acme-2", model, tokens, limit), left_for_the_other);
        }
        fleet.clock.advance(MINUTE);
    }
    assert_eq!(fleet.admits("demo-globex", "large", (1, 1), "requests"), 250);
    assert_eq!(fleet.send(1, "demo-acme-1", "made-up", (1, 1))[0].status, 404);
}

#[test]
#[ignore = "needs redis-server"]
fn six_limits_take_one_script_call_and_the_headers_tell_of_each_unit() {
    let _turn = turn();
    let server = Server::start();
    let fleet = Fleet::start(&server);
    let call = |key, tokens| {
        let reply = fleet.send(1, key, "large", tokens).remove(0);
        let units = ["requests", "tokens", "output-tokens"];
        (
            reply.status,
            units.map(|unit| reply.number(&format!("x-ratelimit-remaining-{unit}")).unwrap()),
        )
    };
    assert_eq!(call("demo-acme-1", (10, 5_000)), (200, [59, 19_990, 5_990]));
    assert_eq!(call("demo-acme-1", (19_991, 1)), (429, [59, 19_990, 5_990]));

    // This call writes as much as it asked for, so there is nothing to settle.
    let before = server.calls("evalsha");
    let reply = fleet.runtime.block_on(fleet.callers[1].send({
        let mut request =
            request().to("POST /v1/chat").header("authorization", "Bearer demo-acme-2");
        *request.body_mut() = r#"{"model":"large","prompt":"a b","max_tokens":2}"#.into();
        request.header("content-type", "application/json")
    }));
    assert_eq!((reply.status, server.calls("evalsha") - before), (200, 1));
}

#[test]
#[ignore = "needs redis-server"]
fn cluster_agrees_with_the_model_of_scopes_and_units() {
    let _turn = turn();
    let nodes = cluster();
    let stores = std::cell::Cell::new(0);
    model::scopes::check_on(30, model::scopes::Room::Enough, || {
        let prefix = format!("run-{}", stores.replace(stores.get() + 1));
        connected(RedisStore::cluster([nodes[0].url()]).prefix(prefix).deadline(MINUTE))
    });
    assert!(nodes.iter().map(|node| node.calls("evalsha")).sum::<u64>() > 1_000);
}

#[test]
#[ignore = "needs redis-server"]
fn scope_values_of_a_busy_key_expire_one_by_one() {
    let _turn = turn();
    let server = Server::start();
    let limiter =
        limiter(patient(&server), None, SlidingWindow::new(9, 200 * MILLISECOND).each("user"));
    let count = || server.query::<Vec<String>>("KEYS *{*}:*").len();
    for user in 0..20_u64 {
        block_on(limiter.scope("user", user).check("org")).unwrap();
    }
    assert!(count() > 1);
    eventually("only the busy value is left", || {
        _ = block_on(limiter.scope("user", "busy").check("org"));
        count() == 1
    });
}
