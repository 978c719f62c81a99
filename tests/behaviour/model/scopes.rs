//! Several scopes and units in one decision, with counts that change from one request to the next.

use std::collections::HashMap;

use futures_executor::block_on;
use proptest::{prelude::*, test_runner::TestRunner};
use tower::{Layer, ServiceExt};
use tower_quota::{
    Cause, FixedWindow, Key, Limiter, ManualClock, MemoryStore, RateLimitLayer, SlidingWindow,
    Store, TokenBucket, UsageCap,
};

use super::seeded;
use crate::support::*;

/// The name and the usual count of each limit.
const LIMITS: [(&str, u64); 5] =
    [("org", 12), ("pair", 3), ("fixed", 90), ("bucket", 40), ("cap", 600)];

#[derive(Clone, Copy, Debug)]
struct Call {
    seconds_later: u64,
    org: u64,
    key: u64,
    model: u64,
    tokens: u64,
    /// A limit, and the count that this call brings for it.
    count: Option<(usize, u64)>,
    way: Way,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Layer,
    Handle,
    Cancelled,
}

/// A store without enough room may refuse early, but must never admit what it should not.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Room {
    Enough,
    TooLittle,
}

impl Call {
    /// Returns whose allowance the call spends under a limit, its cost there and the limit's count.
    fn under(&self, limit: usize) -> ((usize, [u64; 3]), u64, u64) {
        let Self { org, key, model, tokens, .. } = *self;
        let (owner, cost) = match limit {
            0 => ([org, 0, 0], 1),
            1 => ([org, key, model], 1),
            2 | 4 => ([org, 0, model], tokens),
            _ => ([org, key, 0], tokens),
        };
        let count = self.count.filter(|count| count.0 == limit).map_or(LIMITS[limit].1, |it| it.1);
        ((limit, owner), cost, count)
    }

    fn handle(&self, limiter: &Limiter) -> Limiter {
        let handle =
            limiter.scope("model", self.model).scope("key", self.key).cost("tokens", self.tokens);
        self.count.map_or(handle.clone(), |(limit, count)| handle.count(LIMITS[limit].0, count))
    }
}

fn layer(store: Store, clock: &ManualClock) -> RateLimitLayer {
    let [org, pair, fixed, bucket, cap] = LIMITS;
    RateLimitLayer::builder(Key::extension(|call: &Call| call.org.into()))
        .scope("key", Key::extension(|call: &Call| call.key.into()))
        .scope("model", Key::extension(|call: &Call| call.model.into()))
        .unit("tokens", |request| request.extensions().get::<Call>().unwrap().tokens)
        .limit(SlidingWindow::new(org.1, MINUTE).name(org.0))
        .limit(SlidingWindow::new(pair.1, MINUTE).name(pair.0).each("key").each("model"))
        .limit(FixedWindow::new(fixed.1, MINUTE).name(fixed.0).each("model").unit("tokens"))
        .limit(TokenBucket::new(bucket.1, 10 * SECOND).name(bucket.0).each("key").unit("tokens"))
        .limit(UsageCap::daily(cap.1).name(cap.0).each("model").unit("tokens"))
        .count_by(|request, name| {
            let (limit, count) = request.extensions().get::<Call>()?.count?;
            (LIMITS[limit].0 == name).then_some(count)
        })
        .clock(clock)
        .name("suite")
        .store(store)
        .build()
        .unwrap()
}

/// Returns the least and the most that may be in use after `hits`, which are seconds and units.
///
/// A bucket drains at some rate between the lowest and the highest that it has met.
fn in_use(
    limit: usize,
    hits: &[(u64, u64)],
    now: u64,
    rates: (u64, u64),
    room: Room,
) -> (u64, u64) {
    let since = |start| hits.iter().filter(|hit| hit.0 >= start).map(|hit| hit.1).sum::<u64>();
    let tenths_left = |rate: u64| {
        let drain = |(at, left): (u64, u64), &(time, units): &(u64, u64)| {
            (time, left.saturating_sub((time - at) * rate) + units * 10)
        };
        drain(hits.iter().fold((0, 0), drain), &(now, 0)).1
    };
    let minute_ago = (now + 1).saturating_sub(60);
    let used = match limit {
        0 | 1 => since(minute_ago),
        // A fixed window that was forgotten opens again, so a minute can lie across any two.
        2 if room == Room::TooLittle => since(now).max(since(minute_ago).saturating_sub(rates.1)),
        2 => {
            let opened = hits
                .iter()
                .map(|hit| hit.0)
                .reduce(|at, hit| if hit >= at + 60 { hit } else { at });
            opened.filter(|at| now < at + 60).map_or(0, since)
        }
        3 => return (tenths_left(rates.1).div_ceil(10), tenths_left(rates.0).div_ceil(10)),
        _ => since(now - now % 86_400),
    };
    (used, used)
}

fn play(store: Store, room: Room, calls: &[Call]) {
    let clock = ManualClock::new();
    let layer = layer(store, &clock);
    let (api, limiter) = (layer.layer(Api::default()), layer.limiter());
    let (mut now, mut hits, mut rates) = (0, HashMap::<_, Vec<_>>::new(), HashMap::new());
    for call in calls {
        clock.advance(SECOND * call.seconds_later as u32);
        now += call.seconds_later;
        let (mut may_fit, mut must_fit) = (true, room == Room::Enough);
        let usage = block_on(call.handle(&limiter).usage(call.org)).unwrap();
        for (limit, allowance) in usage.iter().enumerate() {
            let (owner, cost, count) = call.under(limit);
            let rates = rates.entry(owner).or_insert((count, count));
            *rates = (rates.0.min(count), rates.1.max(count));
            let (least, most) = in_use(limit, hits.entry(owner).or_default(), now, *rates, room);
            let most = if room == Room::Enough { most } else { u64::MAX };
            assert!(
                (least..=most).contains(&allowance.used()),
                "{allowance:?}, not {least} to {most}"
            );
            assert_eq!(allowance.limit(), count);
            may_fit &= least + cost <= count;
            must_fit &= most.saturating_add(cost) <= count;
        }
        let is_admitted = if call.way == Way::Layer {
            block_on(api.clone().oneshot(request().extension(*call))).unwrap().status() == 200
        } else {
            let permit = block_on(call.handle(&limiter).check(call.org));
            assert!(!permit.as_ref().is_err_and(|it| it.cause() == Cause::Misconfigured));
            permit.map(|permit| (call.way == Way::Cancelled).then(|| permit.cancel())).is_ok()
        };
        assert!(if is_admitted { may_fit } else { !must_fit }, "{call:?} at {now}: {usage:?}");
        if is_admitted && call.way != Way::Cancelled {
            for (owner, cost, _) in (0..LIMITS.len()).map(|limit| call.under(limit)) {
                hits.entry(owner).or_default().push((now, cost));
            }
        }
    }
}

pub(crate) fn check_on(cases: u32, room: Room, new_store: impl Fn() -> Store) {
    let seconds = prop_oneof![20 => Just(0), 8 => 0..8_u64, 2 => 55..62_u64, 1 => Just(43_200)];
    let count = (0..LIMITS.len(), 0..5_u64)
        .prop_map(|(limit, halves)| (limit, LIMITS[limit].1 * halves / 2));
    let way = prop::sample::select(vec![Way::Layer, Way::Layer, Way::Handle, Way::Cancelled]);
    let call = (
        seconds,
        (0..2_u64, 0..3_u64, 0..3_u64),
        1..30_u64,
        prop::option::weighted(0.3, count),
        way,
    )
        .prop_map(|(seconds_later, (org, key, model), tokens, count, way)| Call {
            seconds_later,
            org,
            key,
            model,
            tokens,
            count,
            way,
        });
    let calls = prop::collection::vec(call, 1..200);
    let outcome = TestRunner::new(seeded(cases)).run(&calls, |calls| {
        play(new_store(), room, &calls);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn scopes_units_and_changing_counts_agree_with_a_log_of_every_call() {
    check_on(60, Room::Enough, new_store);
}

#[cfg(feature = "persist")]
#[test]
fn file_agrees_too() {
    let (folder, files) = (tempfile::tempdir().unwrap(), std::cell::Cell::new(0));
    check_on(10, Room::Enough, || {
        let name = files.replace(files.get() + 1).to_string();
        tower_quota::FileStore::open(folder.path().join(name)).unwrap().into()
    });
}

/// The calls need 38 entries.
#[test]
fn nobody_exceeds_a_limit_in_a_store_that_is_far_too_small() {
    for keys in [8, 12, 20] {
        check_on(60, Room::TooLittle, || MemoryStore::new().max_keys(keys).into());
    }
}
