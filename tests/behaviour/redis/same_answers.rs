//! Redis decides as memory does.

use std::{env, process::Command, time::Duration};

use proptest::{prelude::*, test_runner::TestRunner};
use tower_quota::{
    FixedWindow, MemoryStore, Outage, Permit, Plan, Policy, SlidingWindow, TokenBucket, UsageCap,
};

use super::*;
use crate::{
    model::seeded,
    support::{MAX_COUNT, REDIS_URL_VARIABLE},
};

const SUITE: [&str; 21] = [
    "client_ip::",
    "concurrency::",
    "credits::",
    "fixed_window::",
    "handle::",
    "headers::",
    "keys::",
    "limits::",
    "lockout::",
    "metering::",
    "model::",
    "money::",
    "overrides::",
    "plans::",
    "refusals::",
    "routes::",
    "scopes::",
    "settlement::",
    "shadow::",
    "stacking::",
    "usage_cap::",
];

#[test]
#[ignore = "needs redis-server"]
fn suite_that_memory_passes_is_passed_by_redis() {
    let _turn = turn();
    let server = Server::start();
    let mut suite = Command::new(env::current_exe().unwrap());
    let run = suite.args(SUITE).env(REDIS_URL_VARIABLE, server.url()).output().unwrap();
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stdout));
    assert!(server.script_calls() > 100_000, "the suite did not use Redis");
}

/// Costs and times are thousandths of the limit and of the period.
#[derive(Clone, Debug)]
enum Step {
    Pass(u64),
    Check(u64),
    /// So many checks, a little more than a window's slack apart, each kept open.
    Trickle(u64),
    /// Ends some open work at this cost.
    Settle {
        which: usize,
        cost: u64,
    },
    Reset,
    Rescale(u64),
}

#[derive(Clone, Debug)]
struct Setting {
    kind: u8,
    count: u64,
    period: u64,
}

impl Setting {
    fn policy(&self, count: u64) -> Policy {
        let period = Duration::from_micros(self.period);
        let limit: Limit = match self.kind {
            0 => SlidingWindow::new(count, period).metered().into(),
            1 => TokenBucket::new(count, period).metered().into(),
            2 => FixedWindow::new(count, period).metered().into(),
            _ => UsageCap::daily(count).time_zone("America/Havana").metered().into(),
        };
        Policy::new(Plan::new().limit(limit))
    }
}

fn thousandths(parts: u64, whole: u64) -> u64 {
    (u128::from(parts) * u128::from(whole)).div_ceil(1_000) as u64
}

/// Gives back every decision and every standing, to the microsecond.
fn play(store: Store, setting: &Setting, steps: &[Step]) -> Vec<String> {
    let clock = ManualClock::new();
    let limiter = Limiter::builder().policy(setting.policy(setting.count)).clock(&clock);
    let limiter = limiter.name("api").store(store).build().unwrap();
    let (mut open, mut record) = (Vec::<Permit>::new(), Vec::new());
    for step in steps {
        let mut check = |cost| match block_on(limiter.check_n("key", cost)) {
            Ok(permit) => open.push(permit),
            Err(refusal) => record.push(format!("{refusal:?}")),
        };
        match *step {
            Step::Pass(time) => {
                clock.advance(Duration::from_micros(thousandths(time, setting.period)))
            }
            Step::Check(cost) => check(thousandths(cost, setting.count)),
            Step::Trickle(count) => (0..count).for_each(|_| {
                clock.advance(Duration::from_micros(setting.period / 3_000 + 1));
                check(setting.count.div_ceil(700));
            }),
            Step::Settle { .. } if open.is_empty() => {}
            Step::Settle { which, cost } => {
                open.remove(which % open.len()).meter().add(thousandths(cost, setting.count));
            }
            Step::Reset => block_on(limiter.reset("key")).unwrap(),
            Step::Rescale(size) => {
                limiter.replace(setting.policy(thousandths(size, setting.count))).unwrap()
            }
        }
        record.push(format!("{step:?}: {:?}", block_on(limiter.usage("key")).unwrap()));
    }
    record
}

/// The models cannot follow numbers this large or logs this long, but memory can.
#[test]
#[ignore = "needs redis-server"]
fn huge_limits_long_logs_refunds_and_new_counts_agree_to_the_microsecond() {
    let _turn = turn();
    let server = Server::start();
    let setting = (
        prop::sample::select(vec![0, 0, 0, 1, 1, 2, 3]),
        prop_oneof![1..2_000_u64, 1..MAX_COUNT / 2, Just(MAX_COUNT / 2)],
        prop_oneof![1..5_000_000_u64, Just(3_600_000_000), 1..366 * 86_400_000_000_u64],
    );
    let step = prop_oneof![
        4 => prop_oneof![0..5_u64, 0..300_u64, 900..1_100_u64].prop_map(Step::Pass),
        6 => prop_oneof![0..3_u64, 0..1_100_u64].prop_map(Step::Check),
        2 => (1..250_u64).prop_map(Step::Trickle),
        5 => (0..999_usize, prop_oneof![3 => 0..2_u64, 1 => 0..300_u64]).prop_map(|(which, cost)| Step::Settle { which, cost }),
        1 => prop_oneof![4 => (500..2_000_u64).prop_map(Step::Rescale), 1 => Just(Step::Reset)],
    ];
    let outcome = TestRunner::new(seeded(150)).run(
        &(setting, prop::collection::vec(step, 1..50)),
        |((kind, count, period), steps)| {
            server.command("FLUSHALL");
            let setting = Setting { kind, count, period };
            let in_memory = play(MemoryStore::new().into(), &setting, &steps);
            let store = patient(&server).on_outage(Outage::RefuseAll);
            let in_redis = play(store.into(), &setting, &steps);
            for (expected, answer) in in_memory.iter().zip(&in_redis) {
                prop_assert_eq!(expected, answer);
            }
            Ok(())
        },
    );
    outcome.unwrap();
}
