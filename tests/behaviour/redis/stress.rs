//! Bursts, stalls and flaps give no second allowance, and money is not lost quietly.

use std::{thread, time::Instant};

use futures_util::future::join_all;
use rustix::process::Signal;
use tower::Layer;
use tower_quota::{
    Cause, ClientIp, Credits, FixedWindow, Key, LockoutLayer, Plan, Policy, RateLimitLayer,
    SlidingWindow, TokenBucket,
};

use super::{
    outages::DURABLE,
    proxy::{Proxy, far_from},
    topologies::watched_pair,
    *,
};
use crate::support::{Api, MILLISECOND};

/// Waits until each of `count` instances of the Layer has had time to count the others.
fn await_fleet(server: &Server, count: u64) {
    eventually("all are listed", || {
        server.query::<u64>("ZCARD tower-quota:1:api:{instances}") > count
    });
    thread::sleep(3 * SECOND / 2);
}

#[test]
#[ignore = "needs redis-server"]
fn burst_at_a_distant_server_is_not_taken_for_an_outage() {
    let (_turn, server) = (turn(), Server::start());
    let store = connected(RedisStore::new(far_from(&server, 5 * MILLISECOND)));
    let [window, credits] = [SlidingWindow::new(4_500, HOUR).into(), Credits::new().into()]
        .map(|limit: Limit| limiter(store.clone(), None, limit));
    block_on(credits.top_up("paying", "first", 5)).unwrap();

    let costs = || (0..20_000).map(|call| 1 + call % 2);
    let outcomes = block_on(join_all(costs().map(|cost| window.check_n("a", cost))));
    assert_eq!(costs().zip(outcomes).filter(|it| it.1.is_ok()).map(|it| it.0).sum::<u64>(), 4_500);

    let others = join_all((0..5_000_u64).map(|key| window.check(key)));
    let (others, spent, paying) =
        block_on(futures_util::future::join3(others, window.check("a"), credits.check("paying")));
    assert!(others.iter().all(Result::is_ok) && spent.is_err() && paying.is_ok());
    assert!(!log().contains("unavailable"), "{}", log());
}

#[test]
#[ignore = "needs redis-server"]
fn usage_under_thousands_of_routes_is_answered() {
    let (_turn, server) = (turn(), Server::start());
    let routes = (0..5_000)
        .fold(Plan::new(), |plan, n| plan.route(format!("/{n}"), FixedWindow::new(9, HOUR)));
    let limiter = Limiter::builder().policy(Policy::new(routes)).name("api");
    let limiter = limiter.store(connected(RedisStore::new(server.url()))).build().unwrap();
    assert_eq!(passes(&limiter.route("/4321"), "a", 2), 2);
    for usage in block_on(join_all((0..20).map(|_| limiter.usage("a")))) {
        assert_eq!(usage.unwrap().iter().position(|it| it.used() == 2), Some(4_321));
    }
}

#[test]
#[ignore = "needs redis-server"]
fn past_the_backlog_requests_get_503() {
    let (_turn, server) = (turn(), Server::start());
    let limiter = limiter(connected(patient(&server)), None, FixedWindow::new(9, HOUR));
    server.signal(Signal::STOP);
    // Callers who hang up keep their place.
    let mut answers = (0..101_000_u64)
        .filter_map(|key| futures_util::FutureExt::now_or_never(limiter.check(key)));
    assert!(answers.all(|answer| answer.unwrap_err().cause() == Cause::Unavailable));
    assert!(block_on(limiter.usage("a")).unwrap_err().to_string().contains("too many"));
    server.signal(Signal::CONT);
    block_on(limiter.store().flush()).unwrap();
    assert_eq!(passes(&limiter, "a", 20), 9);
    assert!((99_990..100_010).contains(&server.query::<u64>("DBSIZE")));
}

#[test]
#[ignore = "needs redis-server"]
fn honest_request_waits_for_one_round_trip_from_a_new_address_and_on_a_busy_key() {
    let (_turn, server, trip) = (turn(), Server::start(), 60 * MILLISECOND);
    let store = connected(RedisStore::new(far_from(&server, trip)).deadline(MINUTE));
    let lockout =
        LockoutLayer::builder(ClientIp::peer()).name("auth").store(store.clone()).build().unwrap();
    let limits = RateLimitLayer::builder(Key::global()).limit(tower_quota::UsageCap::daily(9_999));
    let api = (lockout, limits.name("api").store(store).build().unwrap()).layer(Api::default());
    let waits = |caller: u64| {
        let wait = |n| {
            thread::sleep((caller as u32 + 1) * MILLISECOND);
            let start = Instant::now();
            assert_eq!(ask(&api, keyed("valid").peer(&format!("10.0.{caller}.{n}"))).status, 200);
            start.elapsed()
        };
        (0..15).map(wait).collect::<Vec<_>>()
    };
    let mut waits: Vec<_> = thread::scope(|scope| {
        let callers: Vec<_> = (0..8).map(|caller| scope.spawn(move || waits(caller))).collect();
        callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
    });
    waits.sort_unstable();
    assert!(waits[waits.len() / 2] < trip * 3 / 2, "{waits:?}");
}

#[test]
#[ignore = "needs redis-server"]
fn lock_from_another_instance_holds_whether_or_not_the_list_is_too_long_to_keep() {
    let (_turn, server) = (turn(), Server::start());
    let [here, there] = [(); 2].map(|()| {
        LockoutLayer::builder(ClientIp::peer())
            .name("auth")
            .store(patient(&server))
            .build()
            .unwrap()
    });
    let (api, locks) = (there.layer(Api::default()), here.locks());
    for count in [1, 2_000] {
        let addresses: Vec<_> =
            (0..count).map(|n| format!("10.{}.{}.{}", count % 7, n / 256, n % 256)).collect();
        block_on(join_all(addresses.iter().map(|address| locks.set(ip(address), HOUR))));
        block_on(locks.store().flush()).unwrap();
        thread::sleep(250 * MILLISECOND);
        assert!(
            addresses.iter().all(|address| ask(&api, keyed("valid").peer(address)).status == 429)
        );
        assert_eq!(ask(&api, keyed("valid")).status, 200);
    }
}

#[test]
#[ignore = "needs redis-server"]
fn stall_gives_nothing_back_and_what_it_admits_is_charged_afterwards() {
    let (_turn, server) = (turn(), Server::start());
    let store = connected(RedisStore::new(server.url()));
    let limits: [Limit; 3] = [
        SlidingWindow::new(100, HOUR).into(),
        TokenBucket::new(100, 999 * HOUR).into(),
        FixedWindow::new(100, HOUR).into(),
    ];
    let limiters = limits.map(|limit| limiter(store.clone(), None, limit));
    let passes = |key, tries| limiters.each_ref().map(|limiter| passes(limiter, key, tries));
    assert_eq!([passes("spent", 100), passes("half", 50)], [[100; 3], [50; 3]]);
    server.signal(Signal::STOP);
    assert_eq!(
        [passes("spent", 100), passes("half", 100), passes("new", 30)],
        [[0; 3], [50; 3], [30; 3]]
    );
    server.signal(Signal::CONT);
    await_recovery(&store);
    assert_eq!([passes("half", 100), passes("new", 100)], [[0; 3], [70; 3]]);
}

#[test]
#[ignore = "needs redis-server"]
fn long_outage_is_charged_only_what_still_counts() {
    let (_turn, mut server, clock) = (turn(), Server::with(DURABLE), ManualClock::new());
    let store = connected(patient(&server));
    let limits: [Limit; 2] =
        [SlidingWindow::new(10, MINUTE).into(), TokenBucket::new(10, MINUTE).into()];
    let limiters = limits.map(|limit| limiter(store.clone(), Some(&clock), limit));
    server.kill();
    await_outage(&store);
    for admitted in [10; 60].into_iter().chain([4]) {
        clock.advance(MINUTE);
        assert!(limiters.iter().all(|limiter| passes(limiter, "a", admitted) == admitted));
    }
    server.run();
    await_recovery(&store);
    assert_eq!(limiters.each_ref().map(|limiter| passes(limiter, "a", 20)), [6; 2]);
}

#[test]
#[ignore = "needs redis-server"]
fn instances_find_their_number_and_share_what_is_left() {
    let (_turn, mut server) = (turn(), Server::start());
    let fleet = [(); 3].map(|()| limiter(patient(&server), None, SlidingWindow::new(1_000, HOUR)));
    await_fleet(&server, 3);
    for (key, used) in [("most", 999), ("some", 400)] {
        assert!(fleet.iter().cycle().take(used).all(|limiter| passes(limiter, key, 1) == 1));
    }
    server.kill();
    let in_all = |key| fleet.iter().map(|limiter| passes(limiter, key, 2_000)).sum::<usize>();
    assert_eq!([999 + in_all("most"), 400 + in_all("some"), in_all("new")], [1_002; 3]);
}

#[test]
#[ignore = "needs redis-server"]
fn three_instances_keep_within_2_percent_through_a_stall_ten_flaps_and_a_failover() {
    let _turn = turn();
    let [mut primary, _replica, sentinel] = watched_pair();
    let store = || connected(RedisStore::sentinel([sentinel.url()], "redis://Main"));
    let fleet = [(); 3].map(|()| limiter(store(), None, SlidingWindow::new(1_000, HOUR)));
    await_fleet(&primary, 3);
    let admitted: usize = thread::scope(|scope| {
        let callers = fleet.each_ref().map(|limiter| {
            scope.spawn(|| {
                (0..700)
                    .map(|_| thread::sleep(15 * MILLISECOND))
                    .filter(|()| passes(limiter, "a", 1) == 1)
                    .count()
            })
        });
        thread::sleep(SECOND / 2);
        primary.signal(Signal::STOP);
        thread::sleep(SECOND / 2);
        primary.signal(Signal::CONT);
        for _ in 0..10 {
            thread::sleep(SECOND / 4);
            primary.command("CLIENT KILL TYPE normal");
        }
        thread::sleep(SECOND / 2);
        primary.kill();
        callers.map(|caller| caller.join().unwrap()).iter().sum()
    });
    println!("{admitted} admitted");
    assert!((980..=1_020).contains(&admitted), "{admitted}");
}

#[test]
#[ignore = "needs redis-server"]
fn failures_from_before_an_outage_still_count_in_it() {
    let (_turn, mut server) = (turn(), Server::start());
    let store = connected(patient(&server));
    let api = LockoutLayer::builder(ClientIp::peer())
        .name("auth")
        .store(store.clone())
        .build()
        .unwrap()
        .layer(Api::default());
    let verdicts = |tries| (0..tries).filter(|_| ask(&api, keyed("wrong")).status == 401).count();
    assert_eq!(verdicts(7), 7);
    block_on(store.flush()).unwrap();
    server.kill();
    await_outage(&store);
    assert_eq!(verdicts(20), 3);
}

#[test]
#[ignore = "needs redis-server"]
fn exit_in_an_outage_waits_its_second_and_logs_each_amount_that_is_left() {
    let (_turn, server) = (turn(), Server::start());
    let proxy = Proxy::to(&server);
    for comes_back in [true, false] {
        let limiter = limiter(
            connected(RedisStore::new(proxy.url()).deadline(MINUTE)),
            None,
            Credits::new().metered(),
        );
        let keys = ["a", "b"]
            .map(|key| (limiter.digest(key), block_on(limiter.top_up(key, "first", 900)).unwrap()));
        let permits = ["a", "b"].map(|key| block_on(limiter.check(key)).unwrap());
        proxy.set_cut(true);
        await_outage(limiter.store());
        permits.into_iter().zip([41, 42]).for_each(|(permit, units)| permit.meter().add(units));
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(SECOND / 5);
                proxy.set_cut(!comes_back);
            });
            drop(limiter);
        });
        for ((digest, _), units) in keys.into_iter().zip([41, 42]) {
            let entry = format!(r#"{{{digest}}}" limit="credits" kind="usage" amount={units}"#);
            assert_eq!(log().contains(&entry), !comes_back, "{}", log());
        }
    }
    assert_eq!(remaining(&limiter(patient(&server), None, Credits::new()), "b"), 900 - 42 - 1);
}

#[test]
#[ignore = "needs redis-server"]
fn server_that_comes_back_empty_is_an_error_and_gets_the_last_top_ups_again() {
    let (_turn, mut server) = (turn(), Server::start());
    let limiter = limiter(connected(patient(&server)), None, Credits::new());
    block_on(limiter.top_up("a", "first", 5)).unwrap();
    await_fleet(&server, 1);
    assert!(!log().contains("empty"));
    server.kill();
    server.run();
    await_log("has come back empty");
    assert_eq!(remaining(&limiter, "a"), 5);
}

#[test]
#[ignore = "needs redis-server"]
fn store_recovers_though_the_log_panics() {
    let (_turn, mut server) = (turn(), Server::with(DURABLE));
    let store = connected(patient(&server));
    let limiter = limiter(store.clone(), None, Credits::new());
    IS_LOG_CLOSED.store(true, SeqCst);
    server.kill();
    await_outage(&store);
    server.run();
    await_recovery(&store);
    IS_LOG_CLOSED.store(false, SeqCst);
    assert!(block_on(limiter.top_up("a", "first", 5)).unwrap().is_new);
}
