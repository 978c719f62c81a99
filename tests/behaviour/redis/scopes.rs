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

#[test]
#[ignore = "needs redis-server"]
fn settlement_keeps_a_key_about_as_long_as_the_scoped_state_that_it_changed() {
    let (_turn, server) = (turn(), Server::start());
    let (window, cap) =
        (tower_quota::SlidingWindow::new(9, MINUTE), tower_quota::UsageCap::monthly(9));
    let limits: [Limit; 2] =
        [window.each("model").metered().into(), cap.each("model").metered().into()];
    for (limit, (key, seconds)) in limits.into_iter().zip([("a", 55..120), ("b", 86_000..100_000)])
    {
        let limiter = limiter(connected(patient(&server)), None, limit).scope("model", "large");
        block_on(limiter.check(key)).unwrap().meter().add(3);
        block_on(limiter.store().flush()).unwrap();
        let life =
            server.query::<i64>(&format!("TTL tower-quota:1:api:{{{}}}", limiter.digest(key)));
        assert!(seconds.contains(&life), "{life}");
    }
}
