//! Sentinel and Cluster, while their keys move.

use redis::InfoDict;
use rustix::process::Signal;
use tower_quota::{Cause, Credits, FixedWindow, UsageCap};

use super::{
    load::Load,
    server::{cluster, cluster_with},
    *,
};

/// A primary, its replica, and a Sentinel that knows of both.
pub(super) fn watched_pair() -> [Server; 3] {
    let primary = Server::start();
    let replica = Server::with(&format!("replicaof 127.0.0.1 {}", primary.port));
    eventually("the replica is in step", || {
        primary.command("INCR writes");
        replica.try_query::<u64>("GET writes").ok() == Some(primary.query("GET writes"))
    });
    let sentinel = Server::with(&format!(
        "sentinel monitor Main 127.0.0.1 {} 1\nsentinel down-after-milliseconds Main 1000\n",
        primary.port,
    ));
    eventually("Sentinel knows the replica", || {
        let replicas: Vec<std::collections::HashMap<String, String>> =
            sentinel.query("SENTINEL REPLICAS Main");
        replicas.iter().any(|replica| replica["master-link-status"] == "ok")
    });
    [primary, replica, sentinel]
}

fn through(sentinel: &Server) -> RedisStore {
    let missing = Server::stopped("");
    RedisStore::sentinel([missing.url(), sentinel.url()], "redis://Main")
}

/// Replication does not wait, so a failover can lose the last moment's charges and settlements.
fn assert_nearly_balances(load: Load, lost_requests: i64) {
    for (charged, served) in load.stop() {
        assert!(
            (served - 3 * lost_requests..=served + 4 * 7).contains(&charged),
            "{charged} for {served}"
        );
    }
}

#[test]
#[ignore = "needs redis-server"]
fn sentinel_failover_after_the_primary_dies() {
    let _turn = turn();
    let [mut primary, replica, sentinel] = watched_pair();
    let load = Load::start(through(&sentinel));
    primary.kill();
    load.fails_closed();
    load.recovers();
    assert_eq!(replica.query::<InfoDict>("INFO").get("role"), Some("master".to_owned()));
    // A server sends its replica each write before it answers, and loopback loses nothing.
    assert_nearly_balances(load, 4);
}

#[test]
#[ignore = "needs redis-server"]
fn sentinel_failover_is_followed_while_the_old_primary_still_answers() {
    let _turn = turn();
    let [primary, replica, sentinel] = watched_pair();
    let load = Load::start(through(&sentinel));
    let before = load.paid();
    sentinel.command("SENTINEL FAILOVER Main");
    // Sentinel closes the replica's connections as it promotes it.
    eventually("the replica is in use", || {
        replica
            .try_query::<String>("INFO commandstats")
            .is_ok_and(|calls| calls.contains("evalsha"))
    });
    assert_eq!(primary.query::<InfoDict>("INFO").get("role"), Some("master".to_owned()));
    let meanwhile = load.paid() - before;
    load.recovers();
    assert_nearly_balances(load, meanwhile as i64 + 4);
}

#[test]
#[ignore = "needs redis-server"]
fn planned_failover_loses_no_acknowledged_top_up_even_of_an_instance_that_stops_at_once() {
    let _turn = turn();
    let [primary, replica, sentinel] = watched_pair();
    let [steady, brief] =
        [(); 2].map(|()| limiter(connected(through(&sentinel)), None, Credits::new()));
    let is_primary = |server: &Server| {
        server
            .try_query::<InfoDict>("INFO")
            .is_ok_and(|it| it.get("role") == Some("master".to_owned()))
    };
    let is_done = AtomicBool::new(false);
    let acknowledged = std::thread::scope(|scope| {
        let top_ups = scope.spawn(|| {
            let ids = (0..).take_while(|_| !is_done.load(SeqCst));
            ids.filter(|id: &u64| block_on(steady.top_up("a", &id.to_string(), 1)).is_ok()).count()
        });
        sentinel.command("SENTINEL FAILOVER Main");
        eventually("the replica is promoted", || is_primary(&replica));
        eventually("it is topped up", || block_on(brief.top_up("b", "only", 7)).is_ok());
        assert!(is_primary(&primary));
        drop(brief);
        is_done.store(true, SeqCst);
        top_ups.join().unwrap() as u64
    });
    eventually("all is sent", || block_on(steady.store().flush()).is_ok());
    let direct = limiter(patient(&replica), None, Credits::new());
    assert!(remaining(&direct, "a") >= acknowledged && acknowledged > 100, "{acknowledged}");
    assert_eq!(remaining(&direct, "b"), 7);
}

#[test]
#[ignore = "needs redis-server"]
fn frozen_first_sentinel_is_passed_over() {
    let _turn = turn();
    let primary = Server::start();
    let sentinels = [(); 2]
        .map(|()| Server::with(&format!("sentinel monitor Main 127.0.0.1 {} 1", primary.port)));
    sentinels[0].signal(Signal::STOP);
    let start = std::time::Instant::now();
    let store = RedisStore::sentinel(sentinels.iter().map(Server::url), "redis://Main");
    block_on(Store::from(store.deadline(MINUTE)).ready()).unwrap();
    assert!(start.elapsed() < 2 * SECOND);
}

#[test]
#[ignore = "needs redis-server"]
fn demoted_primary_is_left_until_it_is_promoted_again() {
    let _turn = turn();
    let (server, nobody) = (Server::start(), Server::stopped(""));
    let load = Load::start(RedisStore::new(server.url()));
    server.command(&format!("REPLICAOF 127.0.0.1 {}", nobody.port));
    load.fails_closed();
    await_log("it is a replica");
    server.command("REPLICAOF NO ONE");
    load.recovers();
    load.balances();
}

#[test]
#[ignore = "needs redis-server"]
fn cluster_slot_migration_under_load_goes_unnoticed() {
    let _turn = turn();
    let nodes = cluster();
    let load = Load::start(RedisStore::cluster([nodes[0].url()]).deadline(MINUTE));
    assert!(nodes.iter().all(|node| node.query::<u64>("DBSIZE") > 5));

    let [from, to, _] = &nodes;
    let [from_id, to_id] = [from, to].map(|node| node.query::<String>("CLUSTER MYID"));
    let slot_of = |key: &String| from.query::<u16>(&format!("CLUSTER KEYSLOT {key}"));
    let slots: std::collections::BTreeSet<_> =
        from.query::<Vec<String>>("KEYS *").iter().map(slot_of).collect();
    for slot in &slots {
        to.command(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"));
        from.command(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
    }
    load.recovers();
    // The script has to be loaded again on the way, too.
    to.flush_scripts();
    for key in from.query::<Vec<String>>("KEYS *") {
        from.command(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port));
    }
    load.recovers();
    assert!(to.calls("asking") > 0);
    for slot in &slots {
        for node in [to, from] {
            node.command(&format!("CLUSTER SETSLOT {slot} NODE {to_id}"));
        }
    }
    load.recovers();

    assert_eq!((from.query::<u64>("DBSIZE"), load.unavailable()), (0, 0));
    load.balances();
}

#[test]
#[ignore = "needs redis-server"]
fn frozen_cluster_node_takes_only_its_own_keys_with_it() {
    let _turn = turn();
    let nodes = cluster();
    let urls = || nodes.iter().map(Server::url);
    let load = Load::start(RedisStore::cluster(urls()));
    let caps =
        limiter(connected(RedisStore::cluster(urls()).deadline(SECOND)), None, UsageCap::daily(10));

    nodes[0].signal(Signal::STOP);
    load.fails_closed();
    let causes = (0..90_u64).filter_map(|key| block_on(caps.check(key)).err()).map(|it| it.cause());
    let causes: Vec<_> = causes.collect();
    assert!((15..45).contains(&causes.len()) && causes.iter().all(|&it| it == Cause::Unavailable));
    nodes[0].signal(Signal::CONT);
    load.recovers();
    load.balances();
}

#[test]
#[ignore = "needs redis-server"]
fn server_runs_a_function_and_falls_back_on_the_script_when_it_turns_that_away() {
    let _turn = turn();
    let faults = ["FUNCTION FLUSH", "ACL SETUSER default -fcall", "CONFIG SET maxmemory 1"];
    for (fault, is_shard) in faults.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let [node] = if is_shard { cluster_with([String::new()]) } else { [Server::start()] };
        if node.is_version_6() {
            return;
        }
        let store = || match is_shard {
            true => connected(RedisStore::cluster([node.url()]).deadline(MINUTE)),
            false => connected(patient(&node)),
        };
        let [one, other] = [(); 2].map(|()| limiter(store(), None, FixedWindow::new(10, HOUR)));
        let scripts = node.calls("evalsha");
        assert_eq!([&one, &other, &one].map(|it| passes(it, "a", 2)), [2; 3]);
        assert_eq!(node.calls("evalsha"), scripts);

        node.command(fault);
        assert_eq!(remaining(&one, "a"), 4, "{fault}");
        node.command("CONFIG SET maxmemory 0");
        assert_eq!([&one, &other].map(|it| passes(it, "a", 3)), [3, 1], "{fault}");
    }
}

#[test]
#[ignore = "needs redis-server"]
fn shard_that_has_no_functions_runs_the_script() {
    let _turn = turn();
    let has_them = !Server::start().is_version_6();
    for command in ["FCALL", "FUNCTION"] {
        let config = has_them.then(|| format!("rename-command {command} \"\""));
        let [node] = cluster_with([config.unwrap_or_default()]);
        let store = connected(RedisStore::cluster([node.url()]).deadline(MINUTE));
        let scripts = node.calls("evalsha");
        assert_eq!(passes(&limiter(store, None, FixedWindow::new(3, HOUR)), "a", 5), 3);
        assert!(node.calls("evalsha") > scripts, "{command}");
    }
}
