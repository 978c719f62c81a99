//! The slowest calls, while a store grows, sweeps and evicts.
//!
//! The machine also stalls by itself, at random. So each scene is played three times with the same
//! calls, and the figure is the least of the three maxima.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tower_quota::{Limit, Limiter, ManualClock, MemoryStore, SlidingWindow, TokenBucket, UsageCap};

const HOUR: Duration = Duration::from_hours(1);

struct Scene {
    limiter: Limiter,
    clock: ManualClock,
    /// Checks the caller with this number.
    check: fn(&Limiter, u64) -> bool,
    /// In nanoseconds.
    times: Vec<u32>,
}

impl Scene {
    fn new(limit: impl Into<Limit>, store: MemoryStore) -> Self {
        let clock = ManualClock::new();
        let limiter = Limiter::builder().limit(limit).clock(&clock).store(store).build().unwrap();
        let check = |limiter: &Limiter, key| limiter.check(key).now_or_never().unwrap().is_ok();
        Self { limiter, clock, check, times: Vec::new() }
    }

    /// Returns how many were admitted.
    fn call(&mut self, keys: impl Iterator<Item = u64>, pause: Duration) -> usize {
        let call = |&key: &u64| {
            self.clock.advance(pause);
            let start = Instant::now();
            let is_admitted = (self.check)(&self.limiter, key);
            self.times.push(start.elapsed().as_nanos() as u32);
            is_admitted
        };
        keys.filter(call).count()
    }
}

fn growing() -> Scene {
    let mut scene = Scene::new(TokenBucket::new(10, HOUR), MemoryStore::new());
    assert_eq!(scene.call(0..1_900_000, Duration::ZERO), 1_900_000);
    scene
}

fn a_million_in_a_scope(check: fn(&Limiter, u64) -> bool) -> Scene {
    let limit = TokenBucket::new(10, HOUR).each("user");
    let mut scene = Scene { check, ..Scene::new(limit, MemoryStore::new()) };
    for _ in 0..2 {
        assert_eq!(scene.call(0..1_000_000, Duration::ZERO), 1_000_000);
    }
    scene
}

fn many_keys() -> Scene {
    a_million_in_a_scope(|limiter, key| {
        limiter.scope("user", 1_u64).check(key).now_or_never().unwrap().is_ok()
    })
}

fn many_scope_values() -> Scene {
    a_million_in_a_scope(|limiter, user| {
        limiter.scope("user", user).check(1_u64).now_or_never().unwrap().is_ok()
    })
}

fn evicting() -> Scene {
    let mut scene = Scene::new(SlidingWindow::new(10, HOUR), MemoryStore::new());
    assert_eq!(scene.call(0..3_000_000, Duration::ZERO), 3_000_000);
    assert!(scene.limiter.store().stats().evictions >= 1_000_000);
    scene
}

/// Each key has a log of its own to free.
fn expiring() -> Scene {
    let mut scene = Scene::new(SlidingWindow::new(10, HOUR), MemoryStore::new().max_bytes(1 << 30));
    for _ in 0..2 {
        scene.call(0..1_900_000, Duration::ZERO);
        scene.clock.advance(HOUR / 100);
    }
    scene.clock.advance(HOUR);
    scene.times.clear();
    scene.call(std::iter::repeat_n(0, 5_000), HOUR / 3_600);
    assert_eq!(scene.limiter.store().stats().keys, 1);
    scene
}

/// Making a window coarser reads its log.
fn coarsening_logs() -> Scene {
    let mut scene = Scene::new(SlidingWindow::new(10, HOUR), MemoryStore::new());
    for start in (0..1_500_000).step_by(100_000) {
        for _ in 0..2 {
            scene.call(start..start + 100_000, Duration::ZERO);
            scene.clock.advance(HOUR / 1_000);
        }
    }
    assert!(scene.limiter.store().stats().bytes > 250 << 20);
    scene
}

fn full_of_caps() -> Scene {
    let mut scene = Scene::new(UsageCap::monthly(10), MemoryStore::new());
    // The bound on bytes comes first, and caps may take nine tenths of it.
    assert!((1_490_000..1_500_000).contains(&scene.call(0..1_900_000, Duration::ZERO)));
    scene
}

fn main() {
    let scenes: [(_, fn() -> _); 7] = [
        ("1,000,000 keys with one scope value each", many_keys),
        ("One key with 1,000,000 scope values", many_scope_values),
        ("Growing to 1,900,000 keys", growing),
        ("3,000,000 new keys into room for 2,000,000", evicting),
        ("1,500,000 windows with logs into 256 MiB", coarsening_logs),
        ("1,900,000 windows expiring together", expiring),
        ("New keys into a store that is full of caps", full_of_caps),
    ];
    println!("| Work | Mean | 99.99% of calls | Slowest call |\n|---|--:|--:|--:|");
    for (name, play) in scenes {
        let sorted = |()| {
            let mut times = play().times;
            times.sort_unstable();
            times
        };
        let times =
            [(); 3].map(sorted).into_iter().min_by_key(|times| times.last().copied()).unwrap();
        let micros =
            |share: f64| f64::from(times[((times.len() - 1) as f64 * share) as usize]) / 1e3;
        let mean = times.iter().copied().map(f64::from).sum::<f64>() / times.len() as f64 / 1e3;
        println!("| {name} | {mean:.1} µs | {:.0} µs | {:.0} µs |", micros(0.9999), micros(1.0));
    }
}
