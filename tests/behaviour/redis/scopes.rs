//! Scopes and units on a Cluster, and their expiry.

use tower_quota::SlidingWindow;

use super::{server::cluster, *};
use crate::{model, support::MILLISECOND};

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
    assert!(nodes.iter().map(|node| node.script_calls()).sum::<u64>() > 1_000);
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
