//! Several instances on one server, and how seldom they ask it.

use std::{env, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::join_all, stream};
use tokio::sync::Semaphore;
use tower::{Layer, limit::ConcurrencyLimitLayer, service_fn};
use tower_quota::{
    Cause, ClientIp, Concurrency, Credits, Key, LockoutLayer, RateLimitLayer, SlidingWindow,
    TokenBucket,
};

use super::*;
use crate::{
    servers::{Caller, Protocol, examples::two_tier, serve_axum},
    support::{Api, slow_auth},
};

const NEWS_TIME: Duration = Duration::from_millis(250);
const CHILD_URL: &str = "TOWER_QUOTA_TEST_CHILD_URL";

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Runtime::new().unwrap()
}

fn guard(server: &Server, clock: &ManualClock) -> LockoutLayer {
    let lockout = LockoutLayer::builder(ClientIp::peer()).clock(clock);
    lockout.name("auth").store(connected(patient(server))).build().unwrap()
}

#[test]
#[ignore = "needs redis-server"]
fn two_tier_processes_share_10_000_calls_and_a_lockout() {
    let runtime = runtime();
    if let Ok(url) = env::var(CHILD_URL) {
        let app = two_tier::app(RedisStore::new(url).deadline(MINUTE).into()).unwrap();
        return report_and_wait(runtime.block_on(serve_axum(app)));
    }
    let _turn = turn();
    let server = Server::start();
    let name = "redis::instances::two_tier_processes_share_10_000_calls_and_a_lockout";
    let mut children = [(); 2].map(|()| child(name, CHILD_URL, &server.url()));
    let addresses: [SocketAddr; 2] =
        children.each_mut().map(|child| child.report().parse().unwrap());
    let callers = addresses.map(|address| Caller::new(address, Protocol::Http1));
    let send = |turn: usize, key: &'static str| {
        let caller = callers[turn % 2].clone();
        runtime.spawn(async move { caller.send(keyed(key).to("GET /v1/balance")).await })
    };

    let replies = stream::iter(0..12_000).map(|turn| send(turn, "demo-a")).buffer_unordered(64);
    let replies: Vec<_> = block_on(replies.map(Result::unwrap).collect());
    assert_eq!(slow_auth::count(&replies, 429), 2_000);
    let admitted = replies.iter().filter(|reply| reply.status == 200);
    let mut remaining: Vec<_> = admitted.map(|reply| reply.remaining().unwrap()).collect();
    remaining.sort_unstable();
    assert!(remaining.into_iter().eq(0..10_000));

    for turn in 0..10 {
        assert_eq!(block_on(send(turn, "wrong")).unwrap().status, 401);
    }
    for turn in 0..2 {
        eventually("the lock holds", || block_on(send(turn, "demo-b")).unwrap().status == 429);
    }
}

#[test]
#[ignore = "needs redis-server"]
fn of_200_parallel_requests_to_two_instances_25_pass_and_overlap() {
    let _turn = turn();
    let server = Server::start();
    let (arrived, may_leave) = (Api::default(), Arc::new(Semaphore::new(0)));
    let handler = service_fn(|request: Req| {
        let (response, may_leave) = (arrived.answer(&request), Arc::clone(&may_leave));
        if arrived.calls() == 25 {
            may_leave.close();
        }
        async move {
            may_leave.acquire().await.map(drop).unwrap_or(());
            Ok::<_, ()>(response)
        }
    });
    let instances = [(); 2].map(|()| {
        let limits = RateLimitLayer::builder(Key::global()).limit(SlidingWindow::new(25, HOUR));
        limits.name("api").store(patient(&server)).build().unwrap().layer(handler)
    });
    let requests = (0..200).map(|turn| instances[turn % 2].clone().oneshot(keyed("a")));
    let replies = block_on(join_all(requests));
    assert_eq!(replies.iter().flatten().filter(|reply| reply.status() == 200).count(), 25);
}

#[test]
#[ignore = "needs redis-server"]
fn locks_and_lifts_reach_another_instance_in_250_ms() {
    let _turn = turn();
    let (server, clock) = (Server::start(), ManualClock::new());
    let [here, there] = [(); 2].map(|()| guard(&server, &clock));
    let api = there.layer(Api::default());
    assert_eq!(ask(&api, keyed("valid")).status, 200);

    block_on(here.locks().set(ip("192.0.2.1"), HOUR)).unwrap();
    clock.advance(NEWS_TIME);
    assert_eq!(ask(&api, keyed("valid")).retry_after(), Some(3_600));
    let listed = block_on(there.locks().list()).unwrap();
    assert_eq!((listed.len(), listed[0].remaining), (1, HOUR - NEWS_TIME));

    block_on(here.locks().lift(ip("192.0.2.1"))).unwrap();
    clock.advance(NEWS_TIME);
    assert_eq!(ask(&api, keyed("valid")).status, 200);
    assert_eq!(block_on(there.locks().list()).unwrap(), []);
}

#[test]
#[ignore = "needs redis-server"]
fn list_has_every_lock_however_many_pages_it_takes() {
    let _turn = turn();
    let (server, clock) = (Server::start(), ManualClock::new());
    let [here, there] = [(); 2].map(|()| guard(&server, &clock).locks());
    let addresses = || (0..1_500).map(|n| ip(&format!("10.0.{}.{}", n / 256, n % 256)));
    block_on(join_all(addresses().map(|address| here.set(address, HOUR))));
    block_on(here.store().flush()).unwrap();
    let listed = block_on(there.list()).unwrap();
    assert!(listed.iter().map(|lock| lock.address.ip().unwrap()).eq(addresses()));
}

#[test]
#[ignore = "needs redis-server"]
fn resets_and_top_ups_reach_another_instance_in_250_ms() {
    let _turn = turn();
    let (server, clock) = (Server::start(), ManualClock::new());
    let [here, there] =
        [(); 2].map(|()| limiter(patient(&server), Some(&clock), SlidingWindow::new(2, HOUR)));
    assert_eq!(passes(&there, "a", 5), 2);
    block_on(here.reset("a")).unwrap();
    clock.advance(NEWS_TIME);
    assert_eq!(passes(&there, "a", 5), 2);

    let [here, there] = [(); 2].map(|()| limiter(patient(&server), Some(&clock), Credits::new()));
    assert_eq!(passes(&there, "a", 5), 0);
    assert!(block_on(here.top_up("a", "invoice", 3)).unwrap().is_new);
    clock.advance(NEWS_TIME);
    assert_eq!(passes(&there, "a", 5), 3);
    assert!(!block_on(there.top_up("a", "invoice", 3)).unwrap().is_new);
}

#[test]
#[ignore = "needs redis-server"]
fn slot_freed_on_one_instance_is_free_on_another_at_once() {
    let _turn = turn();
    let (server, clock) = (Server::start(), ManualClock::new());
    let [here, there] =
        [(); 2].map(|()| limiter(patient(&server), Some(&clock), Concurrency::new(1)));
    let permit = block_on(here.check("a")).unwrap();
    assert_eq!(block_on(there.check("a")).unwrap_err().cause(), Cause::Concurrency);
    drop(permit);
    block_on(here.store().flush()).unwrap();
    assert_eq!(passes(&there, "a", 3), 3);
}

#[test]
#[ignore = "needs redis-server"]
fn slots_outlive_a_long_request_but_not_a_killed_instance() {
    let slots = |url: String| {
        limiter(RedisStore::new(url).deadline(MINUTE).lease(SECOND), None, Concurrency::new(5))
    };
    if let Ok(url) = env::var(CHILD_URL) {
        let limiter = slots(url);
        let permits = [(); 3].map(|()| block_on(limiter.check("a")).unwrap());
        return report_and_wait(permits.len());
    }
    let _turn = turn();
    let server = Server::start();
    let name = "redis::instances::slots_outlive_a_long_request_but_not_a_killed_instance";
    let mut other = child(name, CHILD_URL, &server.url());
    assert_eq!(other.report(), "3");
    let limiter = slots(server.url());
    let _own = block_on(limiter.check("a")).unwrap();

    // The key is busy for three leases.
    let start = std::time::Instant::now();
    while start.elapsed() < 3 * SECOND {
        let _last = block_on(limiter.check("a")).unwrap();
        assert!(block_on(limiter.check("a")).is_err());
    }
    drop(other);
    eventually("the dead instance's slots are free", || {
        passes(&limiter, "a", 10) == 10 && remaining(&limiter, "a") == 4
    });
}

#[test]
#[ignore = "needs redis-server"]
fn request_that_hangs_up_while_redis_answers_keeps_no_slot_and_no_credit() {
    let _turn = turn();
    let server = Server::start();
    let limiter = Limiter::builder().limit(Credits::new()).limit(Concurrency::new(500));
    let limiter = limiter.name("api").store(patient(&server)).build().unwrap();
    block_on(limiter.top_up("a", "invoice", 1_000)).unwrap();

    // Some are dropped before their answer comes, and some after.
    let mut checks: Vec<_> = (0..200).map(|_| Box::pin(limiter.check("a"))).collect();
    server.signal(rustix::process::Signal::STOP);
    checks.iter_mut().for_each(|check| assert!(check.now_or_never().is_none()));
    checks.truncate(100);
    server.signal(rustix::process::Signal::CONT);
    block_on(limiter.store().flush()).unwrap();
    drop(checks);

    let usage = block_on(limiter.usage("a")).unwrap();
    assert_eq!((usage[0].remaining(), usage[1].used()), (1_000, 0));
}

#[test]
#[ignore = "needs redis-server"]
fn dropping_the_store_sends_what_is_left() {
    let _turn = turn();
    let server = Server::start();
    let credits = || limiter(patient(&server), None, Credits::new().metered());
    let limiter = credits();
    block_on(limiter.top_up("a", "invoice", 1_000)).unwrap();
    let permits = [(); 300].map(|()| block_on(limiter.check("a")).unwrap());
    permits.iter().for_each(|permit| permit.meter().add(3));
    drop((limiter, permits));
    assert_eq!(remaining(&credits(), "a"), 100);
}

#[test]
#[ignore = "needs redis-server"]
fn lone_request_is_one_call_and_a_crowd_shares_them() {
    let _turn = turn();
    let server = Server::start();
    let limiter = Limiter::builder()
        .limit(SlidingWindow::new(10_000, HOUR))
        .limit(TokenBucket::new(10_000, MINUTE))
        .limit(tower_quota::UsageCap::monthly(10_000));
    let limiter = limiter.name("api").store(connected(patient(&server))).build().unwrap();
    block_on(limiter.store().flush()).unwrap();

    // Each request's settlement goes with the next request, unless a timer finds it first.
    let before = server.script_calls();
    assert_eq!(passes(&limiter, "a", 100), 100);
    assert!((100..103).contains(&(server.script_calls() - before)));

    server.signal(rustix::process::Signal::STOP);
    let mut crowd: Vec<_> = (0..2_000_u64).map(|key| Box::pin(limiter.check(key))).collect();
    crowd.iter_mut().for_each(|check| assert!(check.now_or_never().is_none()));
    server.signal(rustix::process::Signal::CONT);
    assert!(block_on(join_all(crowd)).iter().all(Result::is_ok));
    // The slower a server has seemed, the more small calls may go before the rest must wait and share.
    assert!(server.script_calls() - before < 100 + 100);
}

#[test]
#[ignore = "needs redis-server"]
fn flood_from_a_refused_key_a_locked_address_or_a_clean_one_asks_a_few_times_a_second() {
    let _turn = turn();
    let (server, clock) = (Server::start(), ManualClock::new());
    let layer = |limit: Limit| {
        let limits = RateLimitLayer::builder(Key::global()).limit(limit).cost_by(|_| 50_000);
        let limits = limits.name("api").clock(&clock).store(connected(patient(&server)));
        let api = limits.build().unwrap().layer(Api::default());
        assert_eq!(ask(&api, keyed("a")).status, 200);
        api
    };
    let (window, bucket) = (
        layer(SlidingWindow::new(60_000, MINUTE).into()),
        layer(TokenBucket::new(60_000, MINUTE).into()),
    );
    let guard = guard(&server, &clock);
    block_on(guard.locks().set(ip("192.0.2.1"), HOUR)).unwrap();
    // The lock is put on the list in the background, and reading the list waits for that.
    assert_eq!(block_on(guard.locks().list()).unwrap().len(), 1);
    let guarded = guard.layer(Api::default());

    // Two seconds, with eight requests at once in each millisecond.
    let calls_for = |burst: &dyn Fn() -> Vec<u16>, status| {
        // Until one request has been refused, each may make a call of its own.
        assert_eq!(burst(), [status; 8]);
        let before = server.script_calls();
        for _ in 0..2_000 {
            clock.advance(Duration::from_millis(1));
            assert_eq!(burst(), [status; 8]);
        }
        server.script_calls() - before
    };
    macro_rules! burst {
        ($service:expr, $peer:expr) => {
            &|| {
                let calls = (0..8).map(|_| $service.clone().oneshot(keyed("a").peer($peer)));
                block_on(join_all(calls)).iter().flatten().map(|it| it.status().as_u16()).collect()
            }
        };
    }
    assert!(calls_for(burst!(window, "192.0.2.1"), 429) <= 10);
    assert!(calls_for(burst!(bucket, "192.0.2.1"), 429) <= 10);
    assert!(calls_for(burst!(guarded, "192.0.2.1"), 429) <= 10);
    assert!(calls_for(burst!(guarded, "192.0.2.2"), 200) <= 10);
}

#[test]
#[ignore = "needs redis-server"]
fn of_a_thousand_parallel_guesses_only_the_threshold_reach_auth() {
    let _turn = turn();
    let (server, runtime) = (Server::start(), runtime());
    let keys = |kind| (0..1_000).map(move |n| keyed(format!("{kind}-{n}")));
    for delay in [0, 0, 0, 50] {
        server.command("FLUSHALL");
        let auth = Api::default();
        let api = guard(&server, &ManualClock::new())
            .layer(slow_auth::slow(&auth, Duration::from_millis(delay)));
        if delay == 0 {
            let replies = runtime.block_on(slow_auth::all(&api, keys("valid")));
            assert_eq!(slow_auth::count(&replies, 200), 1_000);
        }
        let before = auth.calls();
        let replies = runtime.block_on(slow_auth::all(&api, keys("wrong")));
        assert_eq!((auth.calls() - before, slow_auth::count(&replies, 429)), (10, 990));
    }
}

#[test]
#[ignore = "needs redis-server"]
fn layers_keep_the_readiness_contract_while_they_wait() {
    let _turn = turn();
    let (server, clock) = (Server::start(), ManualClock::new());
    let limits = RateLimitLayer::builder(Key::global()).limit(SlidingWindow::new(20, HOUR));
    let limits = limits.name("api").store(patient(&server)).build().unwrap();
    let one_at_a_time = || ConcurrencyLimitLayer::new(1);
    let api =
        (guard(&server, &clock), one_at_a_time(), limits, one_at_a_time()).layer(Api::default());
    let requests = (0..50).map(|n| api.clone().oneshot(keyed("a").peer(&format!("192.0.2.{n}"))));
    let replies = block_on(join_all(requests));
    assert_eq!(replies.iter().flatten().filter(|reply| reply.status() == 200).count(), 20);
}

#[test]
#[ignore = "needs redis-server"]
fn guesses_that_take_turns_on_two_instances_gain_nothing() {
    let _turn = turn();
    let (server, clock) = (Server::start(), ManualClock::new());
    let guards = [(); 2].map(|()| guard(&server, &clock));
    let is_judged = |guard: &LockoutLayer| {
        let status = ask(&guard.layer(Api::default()), keyed("wrong")).status;
        block_on(guard.locks().store().flush()).unwrap();
        status == 401
    };
    assert_eq!(guards.iter().cycle().take(30).filter(|guard| is_judged(guard)).count(), 10);
}

#[test]
#[ignore = "needs redis-server"]
fn slot_is_not_free_before_its_request_has_been_paid_for() {
    let _turn = turn();
    let server = Server::start();
    let limiter = Limiter::builder().limit(Concurrency::new(1)).limit(Credits::new().metered());
    let limiter = limiter.name("api").store(connected(patient(&server))).build().unwrap();
    block_on(limiter.top_up("a", "invoice", 5)).unwrap();
    let permit = block_on(limiter.check("a")).unwrap();
    permit.meter().add(5);

    // While a call about the key is under way, another request comes and then the first one ends.
    server.command("CLIENT PAUSE 300");
    let (mut under_way, mut next) = (pin!(limiter.usage("a")), pin!(limiter.check("a")));
    assert!(under_way.as_mut().now_or_never().is_none());
    std::thread::sleep(SECOND / 20);
    assert!(next.as_mut().now_or_never().is_none());
    drop(permit);
    assert!(block_on(next).is_err(), "it was admitted on credits that were spent");
}

#[test]
#[ignore = "needs redis-server, git, curl and python3"]
fn real_clients_are_never_refused() {
    let _turn = turn();
    let server = Server::start();
    crate::lockout::sockets::run_real_clients(|| connected(patient(&server)));
}

#[test]
#[ignore = "needs redis-server"]
fn responses_are_withheld_without_waiting_for_redis() {
    let _turn = turn();
    let server = Server::start();
    let mut api = guard(&server, &ManualClock::new()).layer(Api::default());
    assert_eq!(ask(&api, keyed("valid")).status, 200);
    let guess = || crate::support::request().header("x-status", "401");
    let calls: Vec<_> = (0..50).map(|_| api.call(guess())).collect();

    server.signal(rustix::process::Signal::STOP);
    let statuses = calls.into_iter().map(|call| call.now_or_never().unwrap().unwrap().status());
    assert!(statuses.eq([401; 10].into_iter().chain([503; 40])));
    server.signal(rustix::process::Signal::CONT);
    assert_eq!(ask(&api, keyed("valid")).retry_after(), Some(300));
}
