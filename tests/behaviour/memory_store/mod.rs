//! The memory store stays within its bounds, and forgets the right keys.

mod bounds;
mod eviction;
mod pinned;

use std::{net::IpAddr, time::Duration};

use tower::Layer;
use tower_quota::{
    Cause, Concurrency, Credits, FixedWindow, Limit, Limiter, ManualClock, MemoryStore, Plan,
    Policy, SlidingWindow, Store, TokenBucket, TopUpError, UsageCap,
};

use crate::support::*;

fn room_for(keys: usize) -> Store {
    MemoryStore::new().max_keys(keys).into()
}

fn limiter_in(store: &Store, clock: &ManualClock, limit: impl Into<Limit>) -> Limiter {
    Limiter::builder().limit(limit).clock(clock).store(store.clone()).build().unwrap()
}

fn ten_an_hour(clock: &ManualClock, store: &Store) -> Limiter {
    limiter_in(store, clock, SlidingWindow::new(10, HOUR))
}

fn use_each(limiter: &Limiter, prefix: &str, keys: usize, times: usize) {
    (0..keys).for_each(|n| assert_eq!(passes(limiter, &format!("{prefix}-{n}"), times), times));
}

#[test]
fn layers_on_one_store_share_usage_only_by_name() {
    let (clock, store) = (ManualClock::new(), room_for(100));
    let builder = |limit| Limiter::builder().limit(limit).clock(&clock).store(store.clone());
    let hourly = |count| SlidingWindow::new(count, HOUR);
    for _ in 0..2 {
        assert_eq!(passes(&builder(hourly(10)).build().unwrap(), "a", 50), 10);
    }
    let named = |name, limit| builder(limit).name(name).build().unwrap();
    assert_eq!(passes(&named("api", hourly(10)), "a", 50), 10);
    assert_eq!(passes(&named("api", hourly(10)), "a", 50), 0);
    assert_eq!(passes(&named("other", hourly(10)), "a", 50), 10);

    // A new count keeps the usage, and a new period starts afresh.
    assert_eq!(passes(&named("api", hourly(20)), "a", 50), 10);
    assert_eq!(passes(&named("api", SlidingWindow::new(20, MINUTE)), "a", 50), 20);
    let lowered = at_once(named("api", hourly(5)).usage("a")).unwrap();
    assert_eq!(
        (lowered[0].used(), lowered[0].remaining(), lowered[0].reset_after()),
        (20, 0, Some(HOUR))
    );
}
