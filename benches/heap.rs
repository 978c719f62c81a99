//! The heap that each limiter keeps. A program of its own, since counting slows the allocator.

use std::{num::NonZeroU32, time::Duration};

use futures_util::FutureExt;
use rate_net::{Algorithm, Eviction, RateLimiter};
use tower_quota::{Limit, Limiter, ManualClock, SlidingWindow, TokenBucket};

const HOUR: Duration = Duration::from_hours(1);
const KEYS: u32 = 1_000_000;
const LIMIT: u32 = 10_000;

/// The bytes that are still in use after `calls` calls, each of which must be admitted.
fn kept(calls: u32, key: fn(u32) -> u32, check: impl Fn(&String) -> bool) -> i64 {
    let keys = (0..calls).map(|call| format!("{:040}", key(call)));
    allocation_counter::measure(|| assert!({ keys }.all(|key| check(&key)))).bytes_current
}

fn ours(limit: impl Into<Limit>, pause: Duration) -> impl Fn(&String) -> bool {
    let clock = ManualClock::new();
    let limiter = Limiter::builder().limit(limit).clock(&clock).build().unwrap();
    move |key| {
        clock.advance(pause);
        limiter.check(key).now_or_never().unwrap().is_ok()
    }
}

fn rate_net(algorithm: Algorithm) -> impl Fn(&String) -> bool {
    let limiter = RateLimiter::builder().algorithm(algorithm).quota(LIMIT, HOUR);
    let limiter = limiter.eviction(Eviction::unbounded()).build();
    move |key| limiter.check(key.as_str()).is_allow()
}

fn main() {
    let row = |name: &str, ours: i64, peer: &str, theirs: i64| {
        println!("| {name} | {ours} B | {peer} {theirs} B | {:.2} |", theirs as f64 / ours as f64);
    };
    let each = |check: &dyn Fn(&String) -> bool| kept(KEYS, |call| call, check) / i64::from(KEYS);
    let governor =
        governor::RateLimiter::keyed(governor::Quota::per_hour(NonZeroU32::new(LIMIT).unwrap()));
    let window = || SlidingWindow::new(LIMIT.into(), HOUR);

    println!("| Heap | tower-quota | Peer | Peer's ÷ ours |\n|---|---|---|---|");
    let bucket = each(&ours(TokenBucket::new(LIMIT.into(), HOUR), Duration::ZERO));
    row(
        "Each of 1,000,000 buckets",
        bucket,
        "governor",
        each(&|key| governor.check_key(key).is_ok()),
    );
    row("Each of 1,000,000 buckets", bucket, "rate-net", each(&rate_net(Algorithm::TokenBucket)));
    let log = each(&rate_net(Algorithm::SlidingWindowLog));
    row(
        "Each of 1,000,000 windows with one hit",
        each(&ours(window(), Duration::ZERO)),
        "rate-net",
        log,
    );
    // A log of every hit is the same size however they are spread.
    let (full, log) = (ours(window(), HOUR / LIMIT), rate_net(Algorithm::SlidingWindowLog));
    row(
        "A window of 10,000 hits over the hour",
        kept(LIMIT, |_| 0, full),
        "rate-net",
        kept(LIMIT, |_| 0, log),
    );
}
