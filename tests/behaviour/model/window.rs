use proptest::prelude::*;
use tower_quota::SlidingWindow;

use super::{Model, Step, micros, replay, seeded, steps};

#[derive(Clone)]
struct EveryHit {
    limit: u64,
    window: u64,
    /// The time and the units of each.
    hits: Vec<(u64, u64)>,
    /// The time of every charge, refunded or not.
    charges: Vec<u64>,
}

fn slack(window: u64) -> u64 {
    (window / 3_600).max(1_000)
}

impl EveryHit {
    /// The earliest and latest that a hit may come back. It is late only by waiting for another
    /// that came within the slack.
    fn comes_back(&self, hit: u64) -> (u64, u64) {
        let company = self.charges.partition_point(|&other| other <= hit + slack(self.window));
        (hit + self.window, self.charges[company - 1] + self.window)
    }

    fn wait_by(&self, now: u64, cost: u64, pick: fn((u64, u64)) -> u64) -> u64 {
        let mut held = cost;
        for &(hit, units) in self.hits.iter().rev() {
            held += units;
            if held > self.limit {
                return pick(self.comes_back(hit)).saturating_sub(now);
            }
        }
        0
    }
}

impl Model for EveryHit {
    fn wait(&self, now: u64, cost: u64) -> Option<(u64, u64)> {
        let (least, most) =
            (self.wait_by(now, cost, |times| times.0), self.wait_by(now, cost, |times| times.1));
        assert!(most <= self.window);
        (cost <= self.limit).then_some((least, most))
    }

    fn used(&self, now: u64) -> (u64, u64) {
        self.hits.iter().fold((0, 0), |(least, most), &(hit, units)| {
            let (earliest, latest) = self.comes_back(hit);
            (least + units * u64::from(earliest > now), most + units * u64::from(latest > now))
        })
    }

    fn charge(&mut self, now: u64, cost: u64) {
        self.hits.push((now, cost));
        self.charges.push(now);
    }

    fn refund(&mut self, now: u64, charged_at: u64) {
        if charged_at + self.window > now {
            self.hits
                .iter_mut()
                .find(|&&mut (hit, units)| hit == charged_at && units > 0)
                .unwrap()
                .1 -= 1;
        }
    }
}

fn check(limit: u64, window: u64, steps: &[Step]) {
    let model = EveryHit { limit, window, hits: Vec::new(), charges: Vec::new() };
    replay(SlidingWindow::new(limit, micros(window)), model, steps);
}

fn short_timelines() -> impl Strategy<Value = (u64, u64, Vec<Step>)> {
    let window =
        prop::sample::select(vec![300, 50_000, 1_000_000, 3_600_000_000, 2_592_000_000_000]);
    (1..12_u64, window).prop_flat_map(|(limit, window)| {
        let units = vec![0, slack(window), slack(window) / 2, window / 4, window / 2, window];
        (Just(limit), Just(window), steps(units, limit + 1, 120))
    })
}

/// Hundreds of hits in the window at once, with costs of every size, which then slide out.
fn long_timelines() -> impl Strategy<Value = (u64, Vec<Step>)> {
    let sizes = prop::sample::select(vec![
        (100, 3),
        (2_000, 200),
        (900_000_000_000_000, 70_000_000_000_000),
    ]);
    sizes.prop_flat_map(|(limit, max_cost)| {
        (Just(limit), steps(vec![20_000, 400_000, 900_000], max_cost, 1_500))
    })
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn window_agrees_with_a_log_of_every_hit((limit, window, steps) in short_timelines()) {
        check(limit, window, &steps);
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn busy_window_agrees_with_a_log_of_every_hit((limit, steps) in long_timelines()) {
        check(limit, 60_000_000, &steps);
    }
}
