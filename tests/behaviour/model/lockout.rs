use std::time::Duration;

use proptest::prelude::*;
use tower::Layer;
use tower_quota::ManualClock;

use super::seeded;
use crate::support::*;

const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];

/// Longer than the window's slack, so that the model can be exact.
const TICK: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
enum Step {
    Pass(u32),
    Call { address: usize, status: u16 },
    Lift { address: usize },
}

/// Times are in ticks.
#[derive(Clone, Default)]
struct Record {
    failures: Vec<u32>,
    /// When the last earned lock ends, and how long it was.
    lock: Option<(u32, u32)>,
}

fn any_step() -> impl Strategy<Value = Step> {
    let status = prop::sample::select(vec![401, 401, 401, 200, 403, 500]);
    prop_oneof![
        8 => (0..6_u32).prop_map(Step::Pass),
        20 => (0..2_usize, status).prop_map(|(address, status)| Step::Call { address, status }),
        1 => (0..2_usize).prop_map(|address| Step::Lift { address }),
    ]
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn lockout_agrees_with_a_list_of_every_failure(
        threshold in 1..6_usize,
        window in 1..16_u32,
        cooldown in 1..10_u32,
        cap_over_cooldown in prop::option::of(0..30_u32),
        steps in prop::collection::vec(any_step(), 1..200),
    ) {
        let clock = ManualClock::new();
        let cap = cap_over_cooldown.map(|extra| cooldown + extra);
        let mut builder = lockout(&clock, 1).failures(threshold as u64, window * TICK).cooldown(cooldown * TICK);
        if let Some(cap) = cap {
            builder = builder.double_cooldown_up_to(cap * TICK);
        }
        let layer = builder.build().unwrap();
        let api = layer.layer(Api::default());

        let (mut now, mut records) = (0, [Record::default(), Record::default()]);
        for step in steps {
            match step {
                Step::Pass(ticks) => {
                    clock.advance(ticks * TICK);
                    now += ticks;
                }
                Step::Lift { address } => {
                    at_once(layer.locks().lift(ip(ADDRESSES[address]))).unwrap();
                    records[address] = Record::default();
                }
                Step::Call { address, status } => {
                    let record = &mut records[address];
                    let reply = api.ask(keyed(status.to_string()).peer(ADDRESSES[address]).header("x-status", status.to_string()));
                    if let Some((end, _)) = record.lock.filter(|&(end, _)| end > now) {
                        prop_assert_eq!((reply.status, reply.retry_after()), (429, Some((end - now).div_ceil(4).into())));
                        continue;
                    }
                    prop_assert_eq!(reply.status, status);
                    if status == 401 {
                        record.failures.push(now);
                    }
                    if record.failures.iter().filter(|&&at| at + window > now).count() == threshold {
                        let length = match (record.lock, cap) {
                            (Some((end, length)), Some(cap)) if now - end < cap => (2 * length).min(cap),
                            _ => cooldown,
                        };
                        *record = Record { failures: Vec::new(), lock: Some((now + length, length)) };
                    }
                }
            }
        }
    }
}
