//! Work that must stay cheap when a window or the store is full, or two threads contend.

use std::{
    thread,
    time::{Duration, Instant},
};

use tower_quota::{Limiter, ManualClock, MemoryStore, SlidingWindow};

use crate::{
    HOUR, Row,
    harness::{Callers, Contender, at_once},
    our_bucket, our_window,
};

/// Calls that fill a window, when each costs the same share of its limit.
const FILLING_CALLS: u64 = 10_000;

/// One key, whose window is full of hits spread over the hour.
struct FullWindow {
    limiter: Limiter,
    clock: ManualClock,
    calls: u64,
    cost: u64,
}

impl FullWindow {
    fn new(limit: u64) -> Self {
        let (clock, calls) = (ManualClock::new(), limit.min(FILLING_CALLS));
        let limiter = Limiter::builder()
            .limit(SlidingWindow::new(limit, HOUR))
            .clock(&clock)
            .build()
            .unwrap();
        let window = Self { limiter, clock, calls, cost: limit / calls };
        window.fill();
        window
    }

    fn fill(&self) {
        (0..self.calls).for_each(|_| self.slide());
    }

    /// Slightly under the limit's rate, so that the oldest hits have always left.
    fn slide(&self) {
        self.clock.advance((HOUR + Duration::from_secs(2)) / self.calls as u32);
        at_once(self.limiter.check_n("key", self.cost)).unwrap();
    }
}

fn ours_alone(ours: Contender) -> Row {
    Row { baseline: None, ours, peers: vec![] }
}

fn repeating(mut call: impl FnMut() + 'static) -> Row {
    ours_alone(Contender::new(move |calls| {
        let start = Instant::now();
        (0..calls).for_each(|_| call());
        start.elapsed()
    }))
}

pub(crate) fn sliding(limit: u64) -> Row {
    let window = FullWindow::new(limit);
    repeating(move || window.slide())
}

/// The wait for half the limit is found in the middle of the log.
pub(crate) fn weighted_refusal(limit: u64) -> Row {
    let window = FullWindow::new(limit);
    repeating(move || assert!(at_once(window.limiter.check_n("key", limit / 2)).is_err()))
}

pub(crate) fn all_expiring(limit: u64) -> Row {
    let window = FullWindow::new(limit);
    // Refilling takes too long to do for every call, so one call stands for the round.
    ours_alone(Contender::new(move |calls| {
        window.fill();
        window.clock.advance(HOUR);
        let start = Instant::now();
        at_once(window.limiter.check_n("key", window.cost)).unwrap();
        start.elapsed() * calls as u32
    }))
}

pub(crate) fn flood() -> Row {
    let store = MemoryStore::new().max_keys(100_000);
    let limiter = Limiter::builder().limit(our_window()).store(store).build().unwrap();
    let mut keys = 0_u64..;
    let mut call = move || _ = at_once(limiter.check(keys.next().unwrap())).unwrap();
    (0..100_000).for_each(|_| call());
    repeating(call)
}

pub(crate) fn on_two_threads(
    callers: &Callers,
    check: impl Fn(&String) -> bool + Sync + 'static,
) -> Contender {
    let keys: Vec<String> = callers.keys().collect();
    Contender::new(move |calls| {
        let run = |skip| {
            let start = Instant::now();
            assert!(keys.iter().cycle().skip(skip).take(calls).all(&check));
            start.elapsed()
        };
        thread::scope(|scope| {
            let other = scope.spawn(|| run(keys.len() / 2));
            (run(0) + other.join().unwrap()) / 2
        })
    })
}

pub(crate) fn two_threads(callers: &Callers) -> Row {
    let ours = Limiter::builder().limit(our_bucket()).build().unwrap();
    let (usual, fastest) = crate::peers::governors();
    Row {
        baseline: None,
        ours: on_two_threads(callers, move |key| at_once(ours.check(key)).is_ok()),
        peers: vec![
            ("governor", on_two_threads(callers, usual)),
            ("governor with foldhash", on_two_threads(callers, fastest)),
        ],
    }
}
