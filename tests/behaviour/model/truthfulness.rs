//! The headers are tested by acting on them: the timeline is played again, and then the claim tried.

use std::time::Duration;

use proptest::prelude::*;
use tower::Layer;
use tower_quota::{Key, Limit, ManualClock, RateLimitLayer, SlidingWindow, TokenBucket};

use super::seeded;
use crate::support::*;

fn any_limit() -> impl Strategy<Value = (bool, u64, u64, u64)> {
    (any::<bool>(), 1..6_u64, prop_oneof![200..9_000_u64, Just(1_000), Just(3_600_000)], 1..6_u64)
}

fn layer(clock: &ManualClock, limits: &[(bool, u64, u64, u64)]) -> RateLimitLayer {
    let mut builder = RateLimitLayer::builder(Key::global()).clock(clock).in_store();
    for (&(is_window, count, millis, burst), name) in limits.iter().zip(["a", "b", "c"]) {
        let period = Duration::from_millis(millis);
        builder = builder.limit(if is_window {
            Limit::from(SlidingWindow::new(count, period).name(name))
        } else {
            TokenBucket::new(count, period).burst(burst).name(name).into()
        });
    }
    builder.build().unwrap()
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn remaining_reset_and_retry_after_come_true(
        outer in prop::collection::vec(any_limit(), 1..=3),
        inner in prop::collection::vec(any_limit(), 1..=2),
        is_stacked: bool,
        gaps in prop::collection::vec(prop_oneof![Just(0), Just(1_000), 0..1_500_u64], 1..25),
    ) {
        // The last reply, and how many pass if the caller then waits until `until` says.
        let play = |until: &dyn Fn(Duration) -> Duration| {
            let clock = ManualClock::new();
            let roomy = [(true, 1_000, 1, 1)];
            let inner = layer(&clock, if is_stacked { &inner } else { &roomy });
            let api = (layer(&clock, &outer), inner).layer(Api::default());
            let reply = gaps.iter().map(|&gap| {
                clock.advance(Duration::from_millis(gap));
                api.ask(request())
            }).fold(None, |_, reply| Some(reply)).unwrap();
            let now = Duration::from_millis(gaps.iter().sum());
            clock.advance(until(now).saturating_sub(now));
            (reply, api.admits(8, request()) as u64)
        };

        let (reply, passes_now) = play(&|now| now);
        let (_, remaining, reset) = reply.trio().unwrap();
        prop_assert_eq!(remaining, passes_now);

        // A Layer that refuses cannot know what one inside it would have said.
        let is_whole_truth = reply.status == 200 || !is_stacked;
        let reset = Duration::from_secs(reset);
        prop_assert!(play(&|_| reset).1 > remaining || !is_whole_truth);
        prop_assert_eq!(play(&|_| reset - SECOND).1, remaining);

        prop_assert_eq!(reply.retry_after().is_some(), reply.status == 429);
        if let Some(wait) = reply.retry_after().map(Duration::from_secs) {
            prop_assert!(play(&|now| now + wait).1 > 0 || !is_whole_truth);
            prop_assert_eq!(play(&|now| now + wait - SECOND).1, 0);
        }
    }
}
