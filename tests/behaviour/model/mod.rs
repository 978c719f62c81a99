//! Each limit and the lockout, held to a naive model over arbitrary timelines.
//!
//! The models keep every event and work everything out afresh. Times are in microseconds.

mod bucket;
mod ledger;
mod lockout;
mod paid_api;
pub(crate) mod scopes;
mod truthfulness;
mod window;

use std::{collections::VecDeque, time::Duration};

use futures_util::{FutureExt, future::LocalBoxFuture};
use proptest::{prelude::*, test_runner::RngSeed};
use tower::{Layer, Service};
use tower_quota::{Limit, Limiter, ManualClock, RateLimitLayer, SlidingWindow};

use crate::support::*;

pub(crate) fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        // Each step on Redis is a round trip, so the suite takes fewer cases there.
        cases: if is_on_redis() { cases.div_ceil(4) } else { cases },
        rng_seed: RngSeed::Fixed(0x51_07A),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn micros(time: u64) -> Duration {
    Duration::from_micros(time)
}

const KEYS: [&str; 2] = ["a", "b"];

#[derive(Clone, Copy, Debug)]
enum Step {
    Pass(u64),
    Check {
        key: usize,
        cost: u64,
    },
    /// A request that is charged, and that an inner Layer will refuse.
    Doomed {
        key: usize,
    },
    /// The refusal of the oldest doomed request comes back.
    Refund,
}

/// Steps whose times fall on, just before and just after multiples of `units`.
fn steps(units: Vec<u64>, max_cost: u64, max_len: usize) -> impl Strategy<Value = Vec<Step>> {
    let unit = prop::sample::select(units);
    let near = (unit.clone(), 0..3_u64).prop_map(|(unit, off)| (unit + off).saturating_sub(1));
    let key = || prop_oneof![4 => Just(0_usize), 1 => Just(1)];
    let step = prop_oneof![
        3 => near.prop_map(Step::Pass),
        3 => unit.prop_flat_map(|unit| 0..=unit).prop_map(Step::Pass),
        6 => key().prop_map(|key| Step::Check { key, cost: 1 }),
        2 => (key(), 0..=max_cost).prop_map(|(key, cost)| Step::Check { key, cost }),
        1 => key().prop_map(|key| Step::Doomed { key }),
        1 => Just(Step::Refund),
    ];
    prop::collection::vec(step, 1..max_len)
}

/// What a key's limit ought to say. Each key has a model of its own, so they are independent.
trait Model: Clone {
    /// The least and the most that the wait for `cost` may be; `None` if it can never fit.
    fn wait(&self, now: u64, cost: u64) -> Option<(u64, u64)>;
    /// The least and the most that may be in use.
    fn used(&self, now: u64) -> (u64, u64);
    fn charge(&mut self, now: u64, cost: u64);
    fn refund(&mut self, now: u64, charged_at: u64);
}

struct Replay<M> {
    clock: ManualClock,
    now: u64,
    layer: RateLimitLayer,
    limiter: Limiter,
    models: [M; 2],
    doomed: VecDeque<(usize, u64, LocalBoxFuture<'static, ()>)>,
}

/// Plays `steps`, and checks every decision and the usage after every step.
fn replay(limit: impl Into<Limit>, model: impl Model, steps: &[Step]) {
    let clock = ManualClock::new();
    let layer = limits(&clock, limit).build().unwrap();
    let refuser = limits(&clock, SlidingWindow::new(0, SECOND)).build().unwrap();
    let models = [model.clone(), model];
    let mut replay =
        Replay { now: 0, limiter: layer.limiter(), clock, layer, models, doomed: VecDeque::new() };
    for &step in steps {
        replay.play(step, &refuser);
        for key in 0..KEYS.len() {
            let (used, (least, most)) = (replay.used(key), replay.models[key].used(replay.now));
            assert!(
                (least..=most).contains(&used),
                "{used} used, not {least} to {most}, after {step:?}"
            );
        }
    }
}

impl<M: Model> Replay<M> {
    fn used(&self, key: usize) -> u64 {
        at_once(self.limiter.usage(KEYS[key])).unwrap()[0].used()
    }

    fn play(&mut self, step: Step, refuser: &RateLimitLayer) {
        match step {
            Step::Pass(time) => {
                self.clock.advance(micros(time));
                self.now += time;
            }
            Step::Check { key, cost } => {
                let wait = match at_once(self.limiter.check_n(KEYS[key], cost)) {
                    Ok(_) => Some(0),
                    Err(refusal) => refusal.retry_after().map(|wait| wait.as_micros() as u64),
                };
                match (wait, self.models[key].wait(self.now, cost)) {
                    (None, None) => {}
                    (Some(wait), Some((least, most))) if (least..=most).contains(&wait) => {}
                    (wait, expected) => panic!("waits {wait:?}, not {expected:?}, at {}", self.now),
                }
                if wait == Some(0) {
                    self.models[key].charge(self.now, cost);
                }
            }
            Step::Doomed { key } => {
                let before = self.used(key);
                let response = (&self.layer, refuser).layer(Api::default()).call(keyed(KEYS[key]));
                if self.used(key) > before {
                    self.models[key].charge(self.now, 1);
                    self.doomed.push_back((key, self.now, Box::pin(response.map(drop))));
                }
            }
            Step::Refund => {
                if let Some((key, charged_at, response)) = self.doomed.pop_front() {
                    at_once(response);
                    self.models[key].refund(self.now, charged_at);
                }
            }
        }
    }
}
