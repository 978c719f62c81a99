//! A usage file and Redis state that have been damaged.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    sync::{LazyLock, Mutex},
};

use futures_executor::block_on;
use tower_quota::{
    Concurrency, Credits, FileStore, FixedWindow, Limiter, ManualClock, Outage, RedisStore,
    SlidingWindow, Store, TokenBucket, UsageCap,
};

use crate::{Target, server::Server, support::*};

/// Each three bytes of an input are a place, and the bits to flip there.
const SEEDS: &[&[u8]] = &[b"\0\0\0\x01\x09\0", b"\x03\x10\x01\x07\x00\x80"];

pub(crate) const FILE: Target = Target { seeds: SEEDS, run: file_works_or_is_left_alone };
pub(crate) const REDIS: Target = Target { seeds: SEEDS, run: damaged_key_spoils_no_other };

fn limiter(store: impl Into<Store>, clock: &ManualClock) -> Limiter {
    let builder = Limiter::builder()
        .limit(UsageCap::monthly(5).metered().then(Credits::new()))
        .limit(SlidingWindow::new(100, HOUR))
        .limit(TokenBucket::new(100, HOUR))
        .limit(FixedWindow::new(100, HOUR))
        .limit(Concurrency::new(5));
    builder.name("fuzz").store(store).clock(clock).build().unwrap()
}

/// Returns how many of three requests were admitted.
fn spend(limiter: &Limiter, clock: &ManualClock, key: &str) -> usize {
    _ = block_on(limiter.top_up(key, "first", 100));
    let request = |_: &u8| {
        clock.advance(2 * SECOND);
        block_on(limiter.check(key)).map(|permit| permit.meter().add(3)).is_ok()
    };
    let admitted = (0..3).filter(request).count();
    _ = block_on(limiter.usage(key));
    admitted
}

fn file_works_or_is_left_alone(input: &[u8]) {
    /// The file, and the places in it that are not padding.
    static SOUND: LazyLock<(Vec<u8>, Vec<usize>)> = LazyLock::new(|| {
        let packed = include_bytes!("../behaviour/fixtures/usage-format-1-bills.db.gz");
        let mut bytes = Vec::new();
        flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut bytes).unwrap();
        let places = (0..bytes.len()).filter(|&at| !matches!(bytes[at], 0 | 0xff)).collect();
        (bytes, places)
    });
    let (mut bytes, places) = (SOUND.0.clone(), &SOUND.1);
    for &[high, low, bits] in input.as_chunks().0 {
        bytes[places[usize::from(u16::from_be_bytes([high, low])) % places.len()]] ^= bits;
    }
    let folder = tempfile::tempdir().unwrap();
    let (path, clock) = (folder.path().join("usage.db"), ManualClock::new());
    fs::write(&path, &bytes).unwrap();
    match FileStore::open(&path) {
        Ok(store) => assert_eq!(spend(&limiter(store, &clock), &clock, "new"), 3),
        Err(_) => assert!(fs::read(&path).unwrap() == bytes),
    }
}

static SERVER: Mutex<Option<(Server, Store, ManualClock, u64)>> = Mutex::new(None);

/// A static is never dropped.
#[cfg(not(libfuzzer))]
pub(crate) fn stop_redis() {
    SERVER.lock().unwrap().take();
}

fn damaged_key_spoils_no_other(input: &[u8]) {
    let mut running = SERVER.lock().unwrap();
    let (server, store, clock, round) = running.get_or_insert_with(|| {
        let server = Server::start();
        let store = RedisStore::new(server.url()).deadline(MINUTE).on_outage(Outage::RefuseAll);
        (server, store.into(), ManualClock::new(), 0)
    });
    *round += 1;
    let (limiter, [key, other]) =
        (limiter(store.clone(), clock), ["key", "other"].map(|name| format!("{name}-{round}")));
    assert_eq!(spend(&limiter, clock, &key), 3);

    let name = format!("tower-quota:1:fuzz:{{{}}}", limiter.digest(&key));
    let fields = server.query::<BTreeMap<String, Vec<u8>>>(&format!("HGETALL {name}"));
    let mut fields: Vec<_> = fields.into_iter().filter(|(_, value)| !value.is_empty()).collect();
    for &[field, place, bits] in input.as_chunks().0 {
        let field = usize::from(field) % fields.len();
        let value = &mut fields[field].1;
        let place = usize::from(place) % value.len();
        value[place] ^= bits;
    }
    redis::cmd("HSET").arg(&name).arg(fields).exec(&mut server.connection().unwrap()).unwrap();

    spend(&limiter, clock, &key);
    assert_eq!(spend(&limiter, clock, &other), 3);
    // Whatever could not be settled on the damaged key goes through once it is gone.
    server.command(&format!("DEL {name}"));
}
