//! Caps and credits across instances, through outages and kills, and what streams cost the server.

use std::{cell::Cell, sync::mpsc, thread, time::Instant};

use tower_quota::{Cause, Credits, Outage, UsageCap};

use super::{proxy::Proxy, *};
use crate::{
    money::{
        books::{Subject, check_on},
        kills::Kills,
    },
    support::MILLISECOND,
};

#[test]
#[ignore = "needs redis-server"]
fn books_balance_in_every_outage_mode() {
    let _turn = turn();
    let server = Server::start();
    thread::scope(|scope| {
        for outage in [Outage::CountLocally, Outage::AllowAll, Outage::RefuseAll] {
            let proxy = Proxy::to(&server);
            scope.spawn(move || {
                let was_out = Cell::new(false);
                let set_outage = |store: &Store, is_out| {
                    // A store that has yet to notice the cut would look as if it had recovered.
                    if was_out.replace(is_out) && !is_out {
                        await_outage(store);
                    }
                    proxy.set_cut(is_out);
                    if !is_out {
                        await_recovery(store);
                    }
                };
                let stores = Cell::new(0);
                check_on(60, || {
                    proxy.set_cut(false);
                    was_out.set(false);
                    let prefix = format!("{outage:?}-{}", stores.replace(stores.get() + 1));
                    let store = RedisStore::new(proxy.url()).deadline(MINUTE).on_outage(outage);
                    Subject {
                        store: connected(store.prefix(prefix)),
                        set_outage: Some(&set_outage),
                    }
                });
            });
        }
    });
}

#[test]
#[ignore = "needs redis-server"]
fn fifty_kills_bill_the_work_and_no_reservation() {
    let kills = Kills {
        name: "redis::money::fifty_kills_bill_the_work_and_no_reservation",
        open: |url| RedisStore::new(url).lease(SECOND).deadline(MINUTE).into(),
        lease: SECOND,
    };
    if !kills.is_child() {
        let (_turn, server) = (turn(), Server::start());
        kills.run([(); 5].map(|()| server.url()));
    }
}

fn prepaid(store: RedisStore, amount: u64) -> Limiter {
    let limiter = limiter(connected(store), None, Credits::new().metered());
    block_on(limiter.top_up("a", "first", amount)).unwrap();
    limiter
}

#[test]
#[ignore = "needs redis-server"]
fn flush_stores_the_work_of_an_open_stream_and_a_live_reservation_outlasts_its_lease() {
    let (_turn, server) = (turn(), Server::start());
    let [one, other] = [(); 2].map(|()| prepaid(patient(&server).lease(SECOND), 100_000));
    let stream = block_on(one.check("a")).unwrap();
    stream.meter().add(30_000);
    block_on(one.store().flush()).unwrap();
    assert_eq!(remaining(&other, "a"), 70_000);

    block_on(stream.meter().reserve(50_000)).unwrap();
    thread::sleep(2 * SECOND);
    assert_eq!(remaining(&other, "a"), 20_000);
}

#[test]
#[ignore = "needs redis-server"]
fn stream_that_adds_each_token_makes_at_most_five_calls_a_second() {
    let (_turn, server) = (turn(), Server::start());
    let [limiter, other] = [(); 2].map(|()| prepaid(patient(&server), 100_000));
    let stream = block_on(limiter.check("a")).unwrap();
    let (before, start) = (server.script_calls(), Instant::now());
    for _ in 0..3_000 {
        stream.meter().add(1);
        thread::sleep(MILLISECOND);
    }
    let calls = server.script_calls() - before;
    assert!(calls > 0 && calls as f64 <= 5.0 * start.elapsed().as_secs_f64(), "{calls}");
    eventually("all of it is stored", || remaining(&other, "a") == 97_000);
}

#[test]
#[ignore = "needs redis-server"]
fn stream_that_charges_each_token_seldom_waits_and_lets_go_of_what_it_took_ahead() {
    let (_turn, server) = (turn(), Server::start());
    let [limiter, other] = [(); 2].map(|()| prepaid(patient(&server), 5_000));
    let meter = block_on(limiter.check("a")).unwrap().meter();
    let mut waits = 0;
    let mut charge = || {
        let mut charge = Box::pin(meter.charge(1));
        futures_util::FutureExt::now_or_never(&mut charge).unwrap_or_else(|| {
            waits += 1;
            block_on(charge)
        })
    };
    (0..1_000).for_each(|_| charge().unwrap());
    eventually("the rest is free for others", || remaining(&other, "a") == 4_000);
    assert_eq!((0..9_000).take_while(|_| charge().is_ok()).count(), 4_000);
    assert!(waits < 70, "{waits}");
}

#[test]
#[ignore = "needs redis-server"]
fn reset_on_one_instance_forgives_what_another_has_yet_to_settle() {
    let (_turn, server, clock) = (turn(), Server::start(), ManualClock::new());
    let [one, other] =
        [(); 2].map(|()| limiter(patient(&server), Some(&clock), UsageCap::daily(5)));
    assert_eq!(passes(&one, "a", 5), 5);
    block_on(other.reset("a")).unwrap();
    assert_eq!(passes(&one, "a", 9), 5);
}

#[test]
#[ignore = "needs redis-server"]
fn hook_that_blocks_stalls_no_request_and_can_spawn_a_task() {
    let (_turn, server) = (turn(), Server::start());
    let (runtime, gate) =
        (tokio::runtime::Runtime::new().unwrap(), std::sync::Arc::new(Mutex::new(())));
    let ((spawned, tasks), hooks_gate) = (mpsc::channel(), gate.clone());
    let limiter = Limiter::builder().limit(UsageCap::daily(500)).on_usage(move |event| {
        let (_open, spawned) = (hooks_gate.lock(), spawned.clone());
        tokio::spawn(async move { spawned.send(event.units()) });
    });
    let limiter = limiter.name("api").store(patient(&server)).build().unwrap();
    let (closed, _entered) = (gate.lock(), runtime.enter());
    assert_eq!(passes(&limiter, "a", 600), 500);
    drop(closed);
    assert_eq!((0..500).map(|_| tasks.recv_timeout(MINUTE).unwrap()).sum::<u64>(), 500);
}

#[test]
#[ignore = "needs redis-server"]
fn instance_that_starts_with_a_renamed_balance_is_refused_with_the_fix() {
    let (_turn, server) = (turn(), Server::start());
    drop(prepaid(patient(&server), 5_000));
    let paid = || Credits::new().name("paid");
    let renamed = limiter(patient(&server), None, paid());
    assert_eq!(block_on(renamed.check("a")).unwrap_err().cause(), Cause::Unavailable);
    let fix = r#"`.stored_as("credits")`"#;
    assert!(block_on(renamed.top_up("a", "second", 5)).unwrap_err().to_string().contains(fix));
    assert!(block_on(renamed.store().ready()).unwrap_err().to_string().contains(fix));
    await_log(fix);

    let fixed = tower_quota::Plan::new().limit(paid().stored_as("credits"));
    renamed.replace(tower_quota::Policy::new(fixed)).unwrap();
    assert_eq!((passes(&renamed, "a", 1), remaining(&renamed, "a")), (1, 4_999));
}
