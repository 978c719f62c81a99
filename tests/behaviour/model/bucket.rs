use std::num::NonZeroU32;

use governor::{
    Quota, RateLimiter,
    clock::{Clock, FakeRelativeClock},
};
use proptest::prelude::*;
use tower_quota::{ManualClock, TokenBucket};

use super::{Model, Step, micros, replay, seeded, steps};
use crate::support::*;

/// Keeps no level. It asks of every interval that ends now how far it is over the rate.
#[derive(Clone)]
struct EveryInterval {
    count: i128,
    period: i128,
    burst: i128,
    /// Times and amounts, in tokens times the period. Refunds are negative.
    events: Vec<(u64, i128)>,
}

impl EveryInterval {
    fn missing(&self, now: u64) -> i128 {
        let over_the_rate = |start: usize| {
            let taken: i128 = self.events[start..].iter().map(|&(_, amount)| amount).sum();
            taken - self.count * i128::from(now - self.events[start].0)
        };
        (0..self.events.len()).map(over_the_rate).max().unwrap_or(0).max(0)
    }
}

fn div_up(amount: i128, divisor: i128) -> u64 {
    ((amount.max(0) + divisor - 1) / divisor) as u64
}

impl Model for EveryInterval {
    fn wait(&self, now: u64, cost: u64) -> Option<(u64, u64)> {
        let wait =
            div_up(self.missing(now) + (i128::from(cost) - self.burst) * self.period, self.count);
        (i128::from(cost) <= self.burst).then_some((wait, wait))
    }

    fn used(&self, now: u64) -> (u64, u64) {
        let used = div_up(self.missing(now), self.period);
        (used, used)
    }

    fn charge(&mut self, now: u64, cost: u64) {
        self.events.push((now, i128::from(cost) * self.period));
    }

    fn refund(&mut self, now: u64, charged_at: u64) {
        let refilled = self.count * i128::from(now - charged_at);
        self.events.push((now, -(self.period - refilled).max(0)));
    }
}

fn timelines() -> impl Strategy<Value = (u64, u64, u64, Vec<Step>)> {
    let count = prop_oneof![1..30_u64, Just(700), Just(300_000_000)];
    let period = prop::sample::select(vec![1_000, 999_983, 1_000_000, 60_000_000, 86_400_000_000]);
    (count, period, 1..12_u64).prop_flat_map(|(count, period, burst)| {
        let token = period / count;
        (
            Just(count),
            Just(period),
            Just(burst),
            steps(vec![0, token / 2, token, 3 * token], burst + 1, 100),
        )
    })
}

fn even_timelines() -> impl Strategy<Value = (u32, u64, u32, Vec<Step>)> {
    (1..50_u32, 1..100_000_u64, 1..12_u32).prop_flat_map(|(count, token, burst)| {
        (
            Just(count),
            Just(token),
            Just(burst),
            steps(vec![0, token, 3 * token], u64::from(burst) + 1, 150),
        )
    })
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn bucket_admits_exactly_what_no_interval_forbids((count, period, burst, steps) in timelines()) {
        let model = EveryInterval { count: count.into(), period: period.into(), burst: burst.into(), events: Vec::new() };
        replay(TokenBucket::new(count, micros(period)).burst(burst), model, &steps);
    }

    #[test]
    fn bucket_agrees_with_governor((count, token, burst, steps) in even_timelines()) {
        let (clock, their_clock) = (ManualClock::new(), FakeRelativeClock::default());
        let ours = limiter(&clock, TokenBucket::new(count.into(), micros(token) * count).burst(burst.into()));
        let quota = Quota::with_period(micros(token)).unwrap().allow_burst(NonZeroU32::new(burst).unwrap());
        let theirs = RateLimiter::hashmap_with_clock(quota, their_clock.clone());
        for step in steps {
            match step {
                Step::Pass(time) => {
                    clock.advance(micros(time));
                    their_clock.advance(micros(time));
                }
                Step::Check { key, cost: cost @ 1.. } => {
                    let expected = match theirs.check_key_n(&key, NonZeroU32::new(cost as u32).unwrap()) {
                        Ok(decision) => decision.map_err(|not_until| Some(not_until.wait_time_from(their_clock.now()))),
                        Err(_) => Err(None),
                    };
                    prop_assert_eq!(at_once(ours.check_n(key, cost)).map(drop).map_err(|refusal| refusal.retry_after()), expected);
                }
                _ => {}
            }
        }
    }
}
