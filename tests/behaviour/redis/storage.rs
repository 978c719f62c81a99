//! What is in Redis: its size, its expiry, its format, and what happens when it is damaged.

use std::{assert_matches, collections::BTreeMap, time::Duration};

use tower::Layer;
use tower_quota::{
    Cause, ClientIp, Concurrency, Credits, FixedWindow, LockoutLayer, SlidingWindow, TokenBucket,
    UsageCap,
};

use super::*;
use crate::support::Api;

const KEY: &str = "s3cr3t-key";

type Hash = BTreeMap<String, Vec<u8>>;

fn keys(server: &Server) -> Vec<String> {
    let mut keys: Vec<String> = server.query("KEYS *");
    keys.sort();
    keys
}

fn name(limiter: &Limiter, key: &str) -> String {
    format!("tower-quota:1:api:{{{}}}", limiter.digest(key))
}

#[test]
#[ignore = "needs redis-server"]
fn full_window_of_10_000_takes_at_most_32_kib_and_is_never_copied() {
    let _turn = turn();
    let server = Server::start();
    // Spread evenly, and in as many batches as there can be.
    for (burst, pause) in [(1, 360), (3, 1_000)] {
        server.command("FLUSHALL");
        let clock = ManualClock::new();
        let limiter = limiter(patient(&server), Some(&clock), SlidingWindow::new(10_000, HOUR));
        for _ in 0..13_000 / burst {
            passes(&limiter, "a", burst);
            clock.advance(Duration::from_millis(pause));
        }
        passes(&limiter, "a", 10);
        assert_eq!(remaining(&limiter, "a"), 0);
        let bytes: u64 = server.query(&format!("MEMORY USAGE {} SAMPLES 0", name(&limiter, "a")));
        println!("{bytes} bytes");
        assert!(bytes <= 32 << 10, "{bytes}");

        let fields: u64 = server.query(&format!("HLEN {}", name(&limiter, "a")));
        let reads = |act: &dyn Fn()| {
            let before = server.calls("hget");
            act();
            server.calls("hget") - before
        };
        assert!(fields > 35);
        assert!(reads(&|| assert!(block_on(limiter.check_n("a", 7_000)).is_err())) <= 10);
        clock.advance(HOUR / 2);
        assert!(reads(&|| assert_eq!(passes(&limiter, "a", 1), 1)) <= 11);
        clock.advance(HOUR);
        assert_eq!(reads(&|| assert_eq!(passes(&limiter, "a", 1), 1)), 1);
        assert_eq!(server.query::<u64>(&format!("HLEN {}", name(&limiter, "a"))), 1);
    }
}

/// Something of everything that is stored.
fn everything(store: &Store, clock: &ManualClock) -> (Limiter, LockoutLayer) {
    let limiter = Limiter::builder()
        .limit(SlidingWindow::new(1_000, HOUR))
        .limit(TokenBucket::new(7, HOUR).burst(1_000).name("burst"))
        .limit(FixedWindow::new(1_000, HOUR))
        .limit(UsageCap::monthly(1_000))
        .limit(Credits::new())
        .limit(Concurrency::new(1_000));
    let lockout =
        LockoutLayer::builder(ClientIp::peer()).failures(2, MINUTE).double_cooldown_up_to(HOUR);
    (
        limiter.name("api").store(store.clone()).clock(clock).build().unwrap(),
        lockout.name("auth").store(store.clone()).clock(clock).build().unwrap(),
    )
}

fn write_everything(server: &Server) {
    let (store, clock) = (connected(patient(server)), ManualClock::new());
    let (limiter, lockout) = everything(&store, &clock);
    block_on(limiter.top_up(KEY, "invoice-1", 1_000)).unwrap();
    for _ in 0..100 {
        assert_eq!(passes(&limiter, KEY, 2), 2);
        clock.advance(2 * SECOND);
    }
    let api = lockout.layer(Api::default());
    for address in ["192.0.2.1", "192.0.2.1", "192.0.2.2"] {
        assert_eq!(ask(&api, keyed("wrong").peer(address)).status, 401);
    }
    block_on(lockout.locks().list()).unwrap();
}

fn assert_has_everything(server: &Server) {
    let clock = ManualClock::new();
    clock.advance(200 * SECOND);
    let (limiter, lockout) = everything(&connected(patient(server)), &clock);
    let used =
        || block_on(limiter.usage(KEY)).unwrap().iter().map(|it| it.used()).collect::<Vec<_>>();
    assert_eq!(used(), [200, 200, 200, 200, 200, 0]);
    assert!(!block_on(limiter.top_up(KEY, "invoice-1", 1_000)).unwrap().is_new);

    let api = lockout.layer(Api::default());
    let waits = |address| [(); 3].map(|()| ask(&api, keyed("wrong").peer(address)).retry_after());
    assert_eq!(block_on(lockout.locks().list()).unwrap()[0].address, ip("192.0.2.1").into());
    assert_eq!(waits("192.0.2.2"), [None, Some(300), Some(300)]);
    clock.advance(300 * SECOND);
    assert_eq!(waits("192.0.2.1"), [None, None, Some(600)]);
    clock.advance(HOUR - 320 * SECOND);
    assert_eq!(used(), [18, 193, 0, 200, 200, 0]);
    assert_eq!(passes(&limiter, KEY, 1), 1);
}

#[test]
#[ignore = "needs redis-server"]
fn state_of_format_1_opens_whole() {
    let _turn = turn();
    let server = Server::start();
    write_everything(&server);
    assert_has_everything(&server);

    // The fixture is a dump from Redis 7, which an older server cannot load.
    if !server.is_version_6() {
        restore(&server, include_str!("../fixtures/redis-format-1.txt"));
        assert_has_everything(&server);
    }
}

#[test]
#[cfg(feature = "persist")]
#[ignore = "needs redis-server"]
fn state_with_bills_opens_whole() {
    use crate::money::stored::{assert_has_the_bills, write_bills};

    let (_turn, server) = (turn(), Server::start());
    write_bills(&connected(patient(&server)));
    assert_has_the_bills(&connected(patient(&server)));
    restore(&server, include_str!("../fixtures/redis-format-1-bills.txt"));
    assert_has_the_bills(&connected(patient(&server)));
}

/// Each line of `fixture` is a key and what `DUMP` gave for it, in hexadecimal.
fn restore(server: &Server, fixture: &str) {
    server.command("FLUSHALL");
    for line in fixture.lines() {
        let (key, dump) = line.split_once(' ').unwrap();
        let mut restore = redis::cmd("RESTORE");
        restore.arg(key).arg(0).arg(const_hex::decode(dump).unwrap());
        restore.exec(&mut server.connection().unwrap()).unwrap();
    }
}

#[test]
#[ignore = "needs redis-server"]
fn redis_holds_no_credential_and_only_a_balance_lasts_for_ever() {
    let _turn = turn();
    let server = Server::start();
    write_everything(&server);
    let (limiter, _) = everything(&connected(patient(&server)), &ManualClock::new());
    assert_eq!(
        (passes(&limiter, "unpaid", 1), block_on(limiter.check_n("free", 0)).is_ok()),
        (0, true)
    );
    block_on(limiter.reset("unknown")).unwrap();

    // Two of them list the Layer's names and instances.
    eventually("the instances are listed", || keys(&server).len() == 7);
    for key in keys(&server) {
        assert!(key.starts_with("tower-quota:1:") && !key.contains("s3cr3t"));
        let ttl: i64 = server.query(&format!("TTL {key}"));
        assert_eq!(ttl == -1, key == name(&limiter, KEY), "{key}");
    }
    let hash: Hash = server.query(&format!("HGETALL {}", name(&limiter, KEY)));
    let bytes: Vec<u8> = hash
        .into_iter()
        .flat_map(|(field, value)| field.into_bytes().into_iter().chain(value))
        .collect();
    assert!(!bytes.windows(6).any(|text| text == b"s3cr3t" || text == b"invoic"));
}

#[test]
#[ignore = "needs redis-server"]
fn key_lives_as_long_as_its_longest_limit_and_little_longer() {
    let _turn = turn();
    let server = Server::start();
    let store = connected(patient(&server));
    let ttl = |limit: Limit, key| {
        let limiter = limiter(store.clone(), None, limit);
        assert_eq!(passes(&limiter, key, 2), 2);
        server.query::<u64>(&format!("TTL {}", name(&limiter, key)))
    };
    assert!((3_590..4_100).contains(&ttl(SlidingWindow::new(9, HOUR).into(), "a")));
    assert!((3_590..4_100).contains(&ttl(FixedWindow::new(9, SECOND).into(), "a")));
    assert!((3_590..4_100).contains(&ttl(FixedWindow::new(9, HOUR).into(), "b")));
    assert!((7_190..8_200).contains(&ttl(TokenBucket::new(1, HOUR).burst(9).into(), "c")));
    assert!((1..15).contains(&ttl(Concurrency::new(9).into(), "d")));
    assert!((32 * 86_400..35 * 86_400).contains(&ttl(UsageCap::daily(9).into(), "e")));
}

#[test]
#[ignore = "needs redis-server"]
fn damaged_key_is_reported_and_left_alone_while_others_are_served() {
    let _turn = turn();
    let server = Server::start();
    let store = connected(patient(&server));
    let credits = limiter(store.clone(), None, Credits::new());
    let window = limiter(store, None, SlidingWindow::new(2, HOUR));
    block_on(credits.top_up("sound", "invoice", 100)).unwrap();

    for (key, damage) in [
        ("string", "SET {} 100"),
        ("list", "RPUSH {} 100"),
        ("short", "HSET {} credits 100 window-3600s 1"),
        (
            "newer",
            "HSET {} credits Pxxxxxxxxxxxxxxxxxxxxxxxxxxxx window-3600s Wxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx",
        ),
    ] {
        let name = name(&credits, key);
        server.command(&damage.replace("{}", &name));
        let (sound, damaged) =
            block_on(futures_util::future::join(credits.check("sound"), credits.check(key)));
        assert!(sound.is_ok());
        assert_eq!(damaged.unwrap_err().cause(), Cause::Unavailable);
        assert!(
            block_on(credits.top_up(key, "invoice", 5)).unwrap_err().to_string().contains(&name)
        );
        assert!(block_on(window.usage(key)).unwrap_err().to_string().contains(&name));
        assert_eq!(passes(&window, key, 5), 2);

        let (read, kept) = match key {
            "string" => ("GET {}", "100"),
            "list" => ("LINDEX {} 0", "100"),
            _ => ("HGET {} credits", damage.split(' ').nth(3).unwrap()),
        };
        assert_eq!(server.query::<String>(&read.replace("{}", &name)), kept);
        assert_eq!(server.query::<i64>(&format!("TTL {name}")), -1);
    }
    await_log(&format!("Redis failed on the key {}", name(&credits, "string")));
    assert_eq!(remaining(&credits, "sound"), 96);

    server.command(&format!("DEL {}", name(&credits, "string")));
    assert_eq!(block_on(credits.top_up("string", "invoice", 5)).unwrap().balance, 5);
}

#[test]
#[ignore = "needs redis-server"]
fn window_with_impossible_numbers_fails_no_other_key_and_stalls_no_server() {
    let _turn = turn();
    let (server, clock) = (Server::start(), ManualClock::new());
    let store = connected(patient(&server).on_outage(tower_quota::Outage::RefuseAll));
    let window = limiter(store, Some(&clock), SlidingWindow::new(100, HOUR));
    let cases = [
        // Half a microsecond between two batches, as a MessagePack float.
        ("fraction", "window-3600s#1", 16..21, vec![0xca, 0x3f, 0, 0, 0]),
        // The numbers of the first and last chunk, too large for Lua to count on from.
        ("endless", "window-3600s", 50..64, vec![0x7f; 14]),
    ];
    for (key, field, place, bytes) in cases {
        for _ in 0..4 {
            assert_eq!(passes(&window, key, 1), 1);
            clock.advance(2 * SECOND);
        }
        let mut value: Vec<u8> = server.query(&format!("HGET {} {field}", name(&window, key)));
        value.splice(place, bytes);
        let mut write = redis::cmd("HSET");
        write.arg(name(&window, key)).arg(field).arg(value);
        write.exec(&mut server.connection().unwrap()).unwrap();

        let calls = [window.check_n(key, 98), window.check_n("sound", 1), window.check_n(key, 0)];
        let outcomes = block_on(futures_util::future::join_all(calls));
        assert_eq!(outcomes[0].as_ref().unwrap_err().cause(), Cause::Unavailable);
        assert!(outcomes[1].is_ok());
        await_log(&format!("Redis failed on the key {}", name(&window, key)));
    }
    assert!(!log().contains("is unavailable"));
}

#[test]
#[ignore = "needs redis-server"]
fn idle_customer_keeps_only_its_balance() {
    let (_turn, server, clock) = (turn(), Server::start(), ManualClock::new());
    let (limiter, _) = everything(&connected(patient(&server)), &clock);
    block_on(limiter.top_up(KEY, "invoice-1", 1_000)).unwrap();
    for _ in 0..300 {
        assert_eq!(passes(&limiter, KEY, 1), 1);
        clock.advance(2 * SECOND);
    }
    let rates = || {
        let fields: Vec<String> = server.query(&format!("HKEYS {}", name(&limiter, KEY)));
        fields.iter().filter(|field| field.contains("-3600s")).count()
    };
    assert!(rates() > 5);
    clock.advance(200 * HOUR);
    eventually("the windows and the bucket are gone", || rates() == 0);
    assert_eq!(block_on(limiter.usage(KEY)).unwrap()[4].remaining(), 700);
}

#[test]
#[ignore = "needs redis-server"]
fn hash_that_has_lost_its_expiry_gets_it_back_unless_it_has_a_balance() {
    let (_turn, server, clock) = (turn(), Server::start(), ManualClock::new());
    let store = connected(patient(&server));
    let [window, cap, credits] =
        [SlidingWindow::new(9, HOUR).into(), UsageCap::daily(9).into(), Credits::new().into()]
            .map(|limit: Limit| limiter(store.clone(), Some(&clock), limit));
    let keys = ["plain", "capped", "paid"];
    assert_eq!(keys.map(|key| passes(&window, key, 1)), [1; 3]);
    assert_eq!(passes(&cap, "capped", 1), 1);
    block_on(credits.top_up("paid", "first", 5)).unwrap();
    let hours_left = keys.map(|key| {
        server.command(&format!("PERSIST {}", name(&window, key)));
        clock.advance(3 * HOUR);
        assert_eq!(passes(&window, key, 1), 1);
        server.query::<i64>(&format!("TTL {}", name(&window, key))).div_euclid(3_600)
    });
    assert_matches!(hours_left, [1..3, 760..900, -1]);
}
