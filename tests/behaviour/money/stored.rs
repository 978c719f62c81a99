//! What billing adds to the stored formats: last period's total, overage, debits and the limits' names.

use std::fs;

use futures_executor::block_on;
use tower_quota::{Credits, FileStore, Limiter, ManualClock, SlidingWindow, Store, UsageCap};

use crate::support::*;

fn billed(store: &Store, clock: &ManualClock) -> Limiter {
    let cap = UsageCap::monthly(10).name("included").then(Credits::new());
    let builder = Limiter::builder().limit(cap).limit(SlidingWindow::new(99, HOUR));
    builder.name("api").store(store.clone()).clock(clock).build().unwrap()
}

pub(crate) fn write_bills(store: &Store) {
    let clock = ManualClock::new();
    let limiter = billed(store, &clock);
    block_on(limiter.top_up("a", "invoice", 100)).unwrap();
    block_on(limiter.debit("a", "chargeback", 20)).unwrap();
    assert!((0..15).all(|_| block_on(limiter.check("a")).is_ok()));
    block_on(store.flush()).unwrap();
    clock.advance(31 * DAY);
    assert!((0..3).all(|_| block_on(limiter.check("a")).is_ok()));
    block_on(store.flush()).unwrap();
}

pub(crate) fn assert_has_the_bills(store: &Store) {
    let clock = ManualClock::new();
    clock.advance(31 * DAY);
    let limiter = billed(store, &clock);
    let usage = block_on(limiter.usage("a")).unwrap();
    assert_eq!(usage.iter().map(|it| it.remaining()).collect::<Vec<_>>(), [7, 75, 96]);
    assert_eq!(usage[0].previous_used(), Some(10));
    assert!(!block_on(limiter.debit("a", "chargeback", 20)).unwrap().is_new);
}

#[test]
fn file_with_bills_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    let open = |name| Store::from(FileStore::open(folder.path().join(name)).unwrap());
    write_bills(&open("new"));
    assert_has_the_bills(&open("new"));

    let packed = include_bytes!("../fixtures/usage-format-1-bills.db.gz");
    let mut file = fs::File::create(folder.path().join("old")).unwrap();
    std::io::copy(&mut flate2::read::GzDecoder::new(&packed[..]), &mut file).unwrap();
    assert_has_the_bills(&open("old"));
}
