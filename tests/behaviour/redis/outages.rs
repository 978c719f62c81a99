//! A server that is absent, dead, frozen, full or cut off.

use futures_util::FutureExt;
use rustix::process::Signal;
use tower::Layer;
use tower_quota::{
    Cause, ClientIp, Concurrency, Credits, FixedWindow, Key, LockoutLayer, Outage, RateLimitLayer,
    SlidingWindow, TokenBucket, UsageCap,
};

use super::{
    load::Load,
    proxy::{Proxy, Trap},
    *,
};
use crate::support::Api;

/// A killed server keeps what it has answered for.
pub(super) const DURABLE: &str =
    "appendonly yes\nappendfsync always\nno-appendfsync-on-rewrite yes";

/// A store whose server is not there.
fn absent(server: &Server, settings: impl FnOnce(RedisStore) -> RedisStore) -> Store {
    let store = Store::from(settings(patient(server)));
    await_outage(&store);
    store
}

fn guard(store: &Store, clock: &ManualClock) -> LockoutLayer {
    let lockout = LockoutLayer::builder(ClientIp::peer()).clock(clock);
    lockout.name("auth").store(store.clone()).build().unwrap()
}

#[test]
#[ignore = "needs redis-server"]
fn absent_at_start_up_under_load() {
    let _turn = turn();
    let mut server = Server::stopped("");
    let load = Load::unprepared(RedisStore::new(server.url()));
    await_log(&format!("Redis at 127.0.0.1:{} is unavailable", server.port));
    server.run();
    load.prepare();
    await_log("is back");
    load.balances();
}

#[test]
#[ignore = "needs redis-server"]
fn killed_again_and_again_under_load() {
    let _turn = turn();
    let mut server = Server::with(DURABLE);
    let load = Load::start(RedisStore::new(server.url()));
    for _ in 0..8 {
        server.kill();
        load.fails_closed();
        server.run();
        load.recovers();
    }
    load.balances();
}

#[test]
#[ignore = "needs redis-server"]
fn frozen_under_load() {
    let _turn = turn();
    let server = Server::start();
    let load = Load::start(RedisStore::new(server.url()));
    for _ in 0..5 {
        server.signal(Signal::STOP);
        load.fails_closed();
        server.signal(Signal::CONT);
        load.recovers();
    }
    await_log("no answer within 100ms");
    load.balances();
}

#[test]
#[ignore = "needs redis-server"]
fn out_of_memory_under_load() {
    let _turn = turn();
    let server = Server::start();
    let load = Load::start(RedisStore::new(server.url()));
    for _ in 0..3 {
        server.command("CONFIG SET maxmemory 1");
        load.fails_closed();
        server.command("CONFIG SET maxmemory 0");
        load.recovers();
    }
    await_log("OOM");
    load.balances();
}

#[test]
#[ignore = "needs redis-server"]
fn script_flush_under_load_goes_unnoticed() {
    let _turn = turn();
    let server = Server::start();
    let load = Load::start(patient(&server));
    for _ in 0..10 {
        server.flush_scripts();
        load.goes_on();
    }
    assert_eq!(load.unavailable(), 0);
    load.balances();

    let limiter = limiter(patient(&server), None, FixedWindow::new(10, HOUR));
    assert_eq!(passes(&limiter, "a", 1), 1);
    server.flush_scripts();
    assert_eq!((passes(&limiter, "a", 1), remaining(&limiter, "a")), (1, 8));
}

#[test]
#[ignore = "needs redis-server"]
fn replies_dropped_under_load() {
    let _turn = turn();
    let server = Server::start();
    let proxy = Proxy::to(&server);
    let load = Load::start(RedisStore::new(proxy.url()));
    for step in ["credits", "spend", "hold"].repeat(2) {
        for trap in [Trap::DropReply(step), Trap::Silence(step)] {
            proxy.set(trap);
            eventually("a reply is lost", || proxy.has_sprung());
            load.recovers();
        }
    }
    assert!(load.unavailable() > 0);
    load.balances();
}

#[test]
#[ignore = "needs redis-server"]
fn lost_charge_is_cancelled_and_lost_settlement_applies_once_even_if_they_come_late() {
    let _turn = turn();
    let server = Server::start();
    let proxy = Proxy::to(&server);
    let store = connected(RedisStore::new(proxy.url()).deadline(MINUTE).lease(SECOND));
    let limiter = Limiter::builder()
        .limit(Credits::new().metered())
        .limit(UsageCap::monthly(1_000).metered());
    let limiter =
        limiter.name("api").store(store.clone()).clock(&ManualClock::new()).build().unwrap();
    block_on(limiter.top_up("a", "invoice", 1_000)).unwrap();
    let settled = |trap| {
        eventually("the call is lost", || proxy.has_sprung());
        eventually("all is settled", || block_on(store.flush()).is_ok());
        if let Trap::Hold(_) = trap {
            proxy.release();
        }
        await_recovery(&store);
        let usage = block_on(limiter.usage("a")).unwrap();
        assert_eq!(usage[0].remaining(), usage[1].remaining());
        usage[0].remaining()
    };

    for trap in [Trap::DropReply("charge"), Trap::Hold("charge")] {
        proxy.set(trap);
        assert_eq!(block_on(limiter.check_n("a", 7)).unwrap_err().cause(), Cause::Unavailable);
        // One that comes late holds its cost for a lease, and is never billed.
        assert!(settled(trap) == 1_000 || matches!(trap, Trap::Hold(_)));
        eventually("nothing is held", || settled(Trap::DropReply("")) == 1_000);
    }
    let mut balance = 1_000;
    for cost in [4, 25] {
        for trap in [Trap::DropReply("spend"), Trap::Hold("spend")] {
            let permit = block_on(limiter.check_n("a", 10)).unwrap();
            proxy.set(trap);
            permit.meter().add(cost);
            drop(permit);
            balance -= cost;
            assert_eq!(settled(trap), balance);
        }
    }

    // The call that lets go of a lost charge is itself delayed, until after another is lost.
    proxy.set(Trap::DropReply("charge"));
    proxy.set(Trap::Hold("tower-quota"));
    assert!(block_on(limiter.check("a")).is_err());
    assert_eq!(settled(Trap::DropReply("charge")), balance);
    let permit = block_on(limiter.check_n("a", 10)).unwrap();
    proxy.release_after(Trap::DropReply("spend"));
    permit.meter().add(25);
    drop(permit);
    assert_eq!(settled(Trap::DropReply("spend")), balance - 25);
}

#[test]
#[ignore = "needs redis-server"]
fn request_whose_reply_is_lost_counts_twice_at_most_and_one_that_is_only_late_once() {
    let _turn = turn();
    let server = Server::start();
    let proxy = Proxy::to(&server);
    let store = connected(RedisStore::new(proxy.url()));
    let limiter = limiter(store.clone(), None, FixedWindow::new(10, HOUR));
    let left = || {
        eventually("all is settled", || {
            block_on(store.flush()).is_ok() && block_on(store.ready()).is_ok()
        });
        remaining(&limiter, "a")
    };
    for (pause, expected) in [(300, 9), (2_500, 8)] {
        server.signal(Signal::STOP);
        assert_eq!(passes(&limiter, "a", 1), 1);
        std::thread::sleep(pause * crate::support::MILLISECOND);
        server.signal(Signal::CONT);
        assert_eq!(left(), expected);
    }
    proxy.set(Trap::DropReply("charge"));
    assert_eq!((passes(&limiter, "a", 1), left()), (1, 6));
}

#[test]
#[ignore = "needs redis-server"]
fn silent_server_is_waited_for_once_and_then_not_at_all() {
    let _turn = turn();
    let server = Server::start();
    let [early, late] = [true, false].map(|is_early| {
        let store = RedisStore::new(server.url());
        let store = if is_early { connected(store) } else { store.into() };
        server.signal(Signal::STOP);
        limiter(store, None, FixedWindow::new(10, HOUR))
    });
    for limiter in [early, late] {
        assert_eq!(passes(&limiter, "a", 1), 1);
        eventually("nothing waits", || limiter.check("b").now_or_never().is_some());
        assert_eq!(
            (0..20).filter(|_| limiter.check("a").now_or_never().unwrap().is_ok()).count(),
            9
        );
    }
}

#[test]
#[ignore = "needs redis-server"]
fn each_outage_goes_on_from_the_last_standing() {
    let _turn = turn();
    let (mut server, clock) = (Server::with(DURABLE), ManualClock::new());
    let store = connected(patient(&server));
    let limits: [Limit; 3] = [
        SlidingWindow::new(10, HOUR).into(),
        TokenBucket::new(10, 10 * HOUR).into(),
        FixedWindow::new(10, HOUR).into(),
    ];
    let limiters = limits.map(|limit| limiter(store.clone(), Some(&clock), limit));
    let passes = |key, tries| limiters.each_ref().map(|limiter| passes(limiter, key, tries));
    assert_eq!((passes("spent", 11), passes("fresh", 3)), ([10; 3], [3; 3]));

    for expected in [6, 1, 0] {
        server.kill();
        await_outage(&store);
        clock.advance(MINUTE);
        assert_eq!((passes("spent", 1), passes("fresh", 6)), ([0; 3], [expected; 3]));
        server.run();
        await_recovery(&store);
    }
    server.kill();
    await_outage(&store);
    for limiter in &limiters {
        assert_eq!(block_on(limiter.check("spent")).unwrap_err().retry_after(), Some(57 * MINUTE));
    }
    clock.advance(57 * MINUTE);
    assert_eq!(passes("spent", 1), [1; 3]);
}

#[test]
#[ignore = "needs redis-server"]
fn hit_that_took_the_place_of_an_expired_one_still_counts_in_an_outage() {
    let (_turn, mut server, clock) = (turn(), Server::start(), ManualClock::new());
    let store = connected(patient(&server));
    let limiter = limiter(store.clone(), Some(&clock), SlidingWindow::new(2, MINUTE));
    for pause in [0, 2, 58] {
        clock.advance(pause * SECOND);
        assert_eq!(passes(&limiter, "a", 1), 1);
    }
    server.kill();
    await_outage(&store);
    clock.advance(10 * SECOND);
    assert_eq!(passes(&limiter, "a", 5), 1);
}

#[test]
#[ignore = "needs redis-server"]
fn failures_before_during_and_after_an_outage_add_up() {
    let (_turn, mut server, clock) = (turn(), Server::with(DURABLE), ManualClock::new());
    let store = connected(patient(&server));
    let api = guard(&store, &clock).layer(Api::default());
    let verdicts = |guesses: std::ops::Range<u8>| {
        guesses.filter(|n| ask(&api, keyed(format!("wrong-{n}"))).status == 401).count()
    };
    assert_eq!(verdicts(0..3), 3);
    block_on(store.flush()).unwrap();
    server.kill();
    await_outage(&store);
    assert_eq!(verdicts(3..7), 4);
    server.run();
    await_recovery(&store);
    assert_eq!(verdicts(7..30), 3);
}

#[test]
#[ignore = "needs redis-server"]
fn lock_earned_in_an_outage_holds_everywhere_afterwards_until_it_is_lifted() {
    let _turn = turn();
    let (mut server, clock) = (Server::stopped(""), ManualClock::new());
    let store = absent(&server, |store| store.instances(5));
    let api = guard(&store, &clock).layer(Api::default());
    assert_eq!((0..20).filter(|_| ask(&api, keyed("wrong")).status == 401).count(), 10);

    clock.advance(MINUTE);
    server.run();
    await_recovery(&store);
    assert_eq!(ask(&api, keyed("valid")).retry_after(), Some(240));
    let elsewhere = guard(&connected(patient(&server)), &clock);
    assert_eq!(ask(&elsewhere.layer(Api::default()), keyed("valid")).retry_after(), Some(240));

    block_on(elsewhere.locks().lift(ip("192.0.2.1"))).unwrap();
    clock.advance(SECOND);
    assert_eq!(ask(&api, keyed("valid")).status, 200);
}

#[test]
fn instance_that_counts_alone_allows_its_share() {
    let server = Server::stopped("");
    let (store, clock) = (absent(&server, |store| store.instances(3)), ManualClock::new());
    let limiter = |limit: Limit| limiter(store.clone(), Some(&clock), limit);
    let window = limiter(SlidingWindow::new(10, HOUR).into());
    let bucket = limiter(TokenBucket::new(30, MINUTE).burst(9).into());
    assert_eq!((passes(&window, "a", 10), passes(&bucket, "a", 10)), (4, 3));
    clock.advance(12 * SECOND);
    assert_eq!(passes(&bucket, "a", 10), 2);

    let slots = limiter(Concurrency::new(3).into());
    let held = block_on(slots.check("a")).unwrap();
    assert_eq!(passes(&slots, "a", 1), 0);
    drop(held);
    assert_eq!(passes(&slots, "a", 5), 5);

    // A cost that is more than a share passes once.
    let cause = |cost| block_on(window.check_n("b", cost)).err().map(|it| it.cause());
    assert_eq!(
        [5, 1, 11].map(cause),
        [None, Some(Cause::RateLimit), Some(Cause::CostExceedsLimit)]
    );
}

#[test]
fn caps_and_credits_fail_closed_unless_they_are_shadows() {
    let store = absent(&Server::stopped(""), |store| store);
    let api = |limit: Limit| {
        let limits =
            RateLimitLayer::builder(Key::global()).limit(FixedWindow::new(1, HOUR)).limit(limit);
        limits.name("api").store(store.clone()).build().unwrap().layer(Api::default())
    };
    for limit in [UsageCap::daily(5).into(), Credits::new().into()] {
        let reply = ask(&api(limit), keyed("a"));
        assert_eq!(
            (reply.refusal(), reply.retry_after()),
            ((503, "LIMITER_UNAVAILABLE".into()), Some(1))
        );
    }
    let on_trial = api(Credits::new().shadow().into());
    assert_eq!([(); 2].map(|()| ask(&on_trial, keyed("a")).status), [200, 429]);

    let credits = limiter(store.clone(), None, Credits::new());
    assert!(block_on(credits.usage("a")).unwrap_err().to_string().contains("is unavailable"));
    assert!(block_on(credits.top_up("a", "invoice", 1)).is_err());
    assert!(block_on(credits.reset("a")).is_err());
}

#[test]
fn refuse_all_answers_503_but_shadows_refuse_nothing() {
    let (server, clock) = (Server::stopped(""), ManualClock::new());
    let store = absent(&server, |store| store.on_outage(Outage::RefuseAll));
    let window = SlidingWindow::new(10, HOUR);
    let refusal =
        block_on(limiter(store.clone(), Some(&clock), window.clone()).check("a")).unwrap_err();
    assert_eq!(refusal.cause(), Cause::Unavailable);
    assert_eq!(ask(&guard(&store, &clock).layer(Api::default()), keyed("a")).status, 503);

    assert_eq!(passes(&limiter(store.clone(), Some(&clock), window.shadow()), "a", 20), 20);
    let on_trial = LockoutLayer::builder(ClientIp::peer()).shadow().clock(&clock);
    let on_trial = on_trial.name("auth").store(store).build().unwrap();
    assert_eq!(ask(&on_trial.layer(Api::default()), keyed("a")).status, 200);
}

#[test]
#[ignore = "needs redis-server"]
fn allow_all_admits_everything_and_charges_credits_afterwards() {
    let _turn = turn();
    let (mut server, clock) = (Server::stopped(""), ManualClock::new());
    let store = absent(&server, |store| store.on_outage(Outage::AllowAll));
    let limits = RateLimitLayer::builder(Key::header("x-api-key")).limit(Credits::new());
    let limits = limits.limit(SlidingWindow::new(1, HOUR)).name("api").clock(&clock);
    let limits = limits.store(store.clone()).build().unwrap();
    let api = (guard(&store, &clock), &limits).layer(Api::default());
    for _ in 0..20 {
        assert_eq!(ask(&api, keyed("wrong")).status, 401);
        let reply = ask(&api, keyed("a"));
        assert_eq!((reply.status, reply.remaining()), (200, None));
    }
    // More than are kept apart.
    assert_eq!(passes(&limits.limiter(), "busy", 260_000), 260_000);

    server.run();
    await_recovery(&store);
    let overdraft = |key| block_on(limits.limiter().usage(key)).unwrap()[0].overdraft();
    assert_eq!(["a", "wrong", "busy"].map(overdraft), [20, 0, 260_000]);
}

#[test]
#[ignore = "needs redis-server"]
fn slots_held_through_a_restart_that_lost_them_are_counted_again() {
    let _turn = turn();
    let mut server = Server::start();
    let here = limiter(patient(&server), None, Concurrency::new(5));
    let _permits = [(); 3].map(|()| block_on(here.check("a")).unwrap());
    server.kill();
    server.run();
    let there = limiter(patient(&server), None, Concurrency::new(5));
    eventually("the slots are held", || remaining(&there, "a") == 2);
}

#[test]
#[ignore = "needs redis-server"]
fn allow_all_mints_nothing_however_much_is_reserved() {
    let _turn = turn();
    let mut server = Server::with(DURABLE);
    let store = connected(patient(&server).on_outage(Outage::AllowAll));
    let limiter = limiter(store.clone(), None, Credits::new().metered());
    let cases = [(1 << 60, 1), (4_000_000_000_000_000, 1), (1 << 60, 3), (u64::MAX, 5)];
    for is_back_first in [false, true] {
        let key = |case| format!("{case:?} {is_back_first}");
        for case in cases {
            block_on(limiter.top_up(key(case), "first", 100)).unwrap();
        }
        server.kill();
        await_outage(&store);
        let mut permits = Vec::new();
        for case @ (units, at_once) in cases {
            for _ in 0..at_once {
                let permit = block_on(limiter.check(key(case))).unwrap();
                block_on(permit.meter().reserve(units)).unwrap();
                permit.meter().add(10);
                permits.push(permit);
            }
        }
        permits.retain(|_| is_back_first);
        server.run();
        await_recovery(&store);
        block_on(store.flush()).unwrap();
        drop(permits);
        assert_eq!(cases.map(|case| remaining(&limiter, &key(case))), [90, 90, 70, 50]);
    }
}

#[test]
#[ignore = "needs redis-server"]
fn allow_all_charges_only_what_was_used_though_the_month_ends_meanwhile() {
    let _turn = turn();
    let (mut server, clock) = (Server::stopped(""), ManualClock::new());
    let store = absent(&server, |store| store.on_outage(Outage::AllowAll));
    let limiter = limiter(store.clone(), Some(&clock), UsageCap::monthly(1_000).metered());
    for _ in 0..130_000 {
        let permit = block_on(limiter.check_n("a", 100)).unwrap();
        permit.meter().add(2);
    }
    clock.advance(40 * 24 * HOUR);
    drop(block_on(limiter.check("a")));
    server.run();
    await_recovery(&store);
    let usage = &block_on(limiter.usage("a")).unwrap()[0];
    assert_eq!((usage.previous_used(), usage.used()), (Some(260_000), 1));
}

#[test]
#[ignore = "needs redis-server"]
fn server_that_refuses_only_writes_stops_no_lock_and_leaves_no_work_behind() {
    let _turn = turn();
    for refusal in ["maxmemory 1", "min-replicas-to-write 1"] {
        let (server, clock) = (Server::start(), ManualClock::new());
        // Before Redis 7, scripts write however few replicas there are.
        if refusal.contains("replicas") && server.is_version_6() {
            continue;
        }
        let store = connected(patient(&server).on_outage(Outage::RefuseAll));
        server.command(&format!("CONFIG SET {refusal}"));
        for limit in [Limit::from(Concurrency::new(5)), UsageCap::daily(5).into()] {
            let limiter = limiter(store.clone(), Some(&clock), limit);
            assert!((0..100_u64).all(|key| block_on(limiter.check(key)).is_err()));
            block_on(store.flush()).unwrap();
        }

        let api = guard(&store, &clock).layer(Api::default());
        assert_eq!(
            (0..30).filter(|n| ask(&api, keyed(format!("wrong-{n}"))).status == 401).count(),
            10
        );
    }
}

#[test]
#[ignore = "needs redis-server"]
fn refused_key_stays_refused_when_its_last_request_settles_in_the_outage() {
    let _turn = turn();
    let mut server = Server::start();
    let store = connected(patient(&server));
    let limiter = limiter(store.clone(), None, SlidingWindow::new(1, HOUR).metered());
    let permit = block_on(limiter.check("a")).unwrap();
    assert_eq!(passes(&limiter, "a", 1), 0);
    server.kill();
    await_outage(&store);
    permit.meter().add(5);
    drop(permit);
    assert_eq!(passes(&limiter, "a", 1), 0);
}

#[test]
#[ignore = "needs redis-server"]
fn lockout_in_shadow_mode_never_waits_for_redis() {
    let _turn = turn();
    let server = Server::start();
    let lockout = LockoutLayer::builder(ClientIp::peer()).shadow().name("auth");
    let api = lockout.store(connected(patient(&server))).build().unwrap().layer(Api::default());
    server.command("CLIENT PAUSE 1000");
    assert!(futures_util::FutureExt::now_or_never(api.oneshot(keyed("valid"))).is_some());
}
