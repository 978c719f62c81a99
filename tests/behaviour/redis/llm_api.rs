//! The `llm_api` example, as three instances.

#[expect(dead_code, reason = "its `main`")]
#[path = "../../../examples/llm_api.rs"]
mod example;

use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::runtime::Runtime;

use super::*;
use crate::{
    servers::{Caller, Protocol, serve_axum},
    support::{DAY, request},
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
            let app = example::app(example::limits(store).clock(&clock).build().unwrap());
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
fn all_limits_take_one_script_call_and_the_headers_tell_of_each_unit() {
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

    // One call admits it, and one that nobody waits for settles it.
    let before = server.script_calls();
    let reply = fleet.runtime.block_on(fleet.callers[1].send({
        let mut request =
            request().to("POST /v1/chat").header("authorization", "Bearer demo-acme-2");
        *request.body_mut() = r#"{"model":"large","prompt":"a b","max_tokens":2}"#.into();
        request.header("content-type", "application/json")
    }));
    block_on(fleet.stores[1].flush()).unwrap();
    assert_eq!((reply.status, server.script_calls() - before), (200, 2));
}

#[test]
#[ignore = "needs redis-server"]
fn included_usage_and_then_credits_are_sold_and_invoiced() {
    let _turn = turn();
    let server = Server::start();
    let fleet = Fleet::start(&server);
    let call = |instance: usize, line, body: serde_json::Value| {
        let mut request = request().to(line).header("authorization", "Bearer demo-initech");
        *request.body_mut() = body.to_string().into();
        let request = request.header("content-type", "application/json");
        let reply = fleet.runtime.block_on(fleet.callers[instance].send(request));
        block_on(fleet.stores[instance].flush()).unwrap();
        reply
    };
    assert_eq!(fleet.admits("demo-initech", "small", (10, 10), "credits"), 50);
    assert_eq!(log().matches("has used 80%").count(), 1, "{}", log());

    // A top-up can take a quarter of a second to reach other instances.
    assert_eq!(call(0, "POST /v1/trial", json!({})).json()["balance"], 20);
    let chat =
        json!({ "model": "large", "prompt": "a ".repeat(900), "max_tokens": 900, "stream": true });
    let text = String::from_utf8(call(0, "POST /v1/chat", chat.clone()).body.into()).unwrap();
    assert_eq!(text.matches("a a a a a a a a a a\n").count(), 20, "{text}");
    assert!(text.ends_with("INSUFFICIENT_CREDITS\n"));
    assert_eq!(call(0, "POST /v1/chat", chat).status, 402);

    fleet.clock.advance(31 * DAY);
    assert_eq!(fleet.send(3, "demo-initech", "small", (25, 99))[2].status, 200);
    let usage = call(2, "GET /v1/usage", json!({})).json();
    assert_eq!(usage, json!({ "this_month": 9, "last_month": 50, "balance": 0 }));
}
