//! The `on_usage` hook.

use std::sync::OnceLock;

use tower_quota::{FixedWindow, Key, UsageCap};

use super::*;

fn brief(events: Vec<UsageEvent>) -> Vec<String> {
    let brief = |it: &UsageEvent| {
        format!(
            "{} {} {}..{}/{}",
            it.account(),
            it.limit_name(),
            it.used_before(),
            it.used_after(),
            it.limit()
        )
    };
    events.iter().map(brief).collect()
}

#[test]
fn each_final_charge_is_one_event_and_a_refund_or_reservation_is_none() {
    let (heard, limit) =
        (Heard::default(), UsageCap::monthly(10).name("included").metered().then(Credits::new()));
    let layer = limits(&ManualClock::new(), limit).limit(FixedWindow::new(99, HOUR));
    let layer = layer.limit(UsageCap::daily(99).shadow()).on_usage(heard.hook()).build().unwrap();
    let limiter = layer.limiter();
    at_once(limiter.top_up("a", "first", 20)).unwrap();
    start(&layer).finish(500);
    let request = start(&layer);
    request.reserve(25).unwrap();
    assert!(heard.take(&limiter).is_empty());

    request.meter.add(12);
    request.finish(200);
    passes(&limiter, "a", 2);
    let (shadow, events): (Vec<_>, Vec<_>) =
        heard.take(&limiter).into_iter().partition(UsageEvent::is_shadow);
    assert_eq!([&shadow, &events].map(|it| it.iter().map(UsageEvent::units).sum::<u64>()), [3, 14]);
    assert_eq!(
        brief(events),
        ["a included 0..10/10", "a credits 0..2/20", "a credits 2..3/20", "a credits 3..4/20"]
    );
}

#[test]
fn event_names_the_whole_account_its_scope_and_unit_but_its_debug_does_not() {
    let (heard, account) = (Heard::default(), "é".repeat(200));
    let layer = limits(&ManualClock::new(), UsageCap::daily(9).each("user").unit("cents"));
    let layer = layer.scope("user", Key::header("x-user")).unit("cents", |_| 3);
    let layer = layer.on_usage(heard.hook()).build().unwrap();
    InFlight::start(&layer, keyed(&account).header("x-user", "ann")).unwrap().finish(200);
    let mut events = heard.take(&layer.limiter());
    passes(&layer.limiter().scope("user", 7), &account, 1);
    events.extend(heard.take(&layer.limiter()));
    let seen: Vec<_> =
        events.iter().map(|it| (it.account(), it.scope("user"), it.unit(), it.units())).collect();
    assert_eq!(
        seen,
        [(&*account, Some("ann"), Some("cents"), 3), (&*account, Some("7"), Some("cents"), 1)]
    );
    assert!(!format!("{events:?}").contains('é'));
}

#[test]
fn hook_can_use_the_limiter_and_its_panic_harms_nothing() {
    static LIMITER: OnceLock<Limiter> = OnceLock::new();
    let layer = limits(&ManualClock::new(), Credits::new()).on_usage(|event| {
        if event.used_after() == event.limit() {
            let limiter = LIMITER.get().unwrap();
            let top_up = async {
                (limiter.top_up("a", "automatic", 5).await, limiter.store().flush().await)
            };
            // Another thread would wait for ever for a lock that was held.
            let done =
                std::thread::scope(|scope| scope.spawn(|| at_once(limiter.usage("a"))).join());
            assert!(done.is_ok() && at_once(top_up).0.is_ok());
        }
        std::panic::resume_unwind(Box::new("in the hook"));
    });
    let limiter = LIMITER.get_or_init(|| layer.build().unwrap().limiter());
    at_once(limiter.top_up("a", "first", 3)).unwrap();
    assert_eq!(passes(limiter, "a", 3), 3);
    at_once(limiter.store().flush()).unwrap();
    assert_eq!((passes(limiter, "a", 9), balance(limiter)), (5, 0));
}

#[test]
fn threads_together_cross_each_level_once() {
    let heard = Heard::default();
    let limiter = limits(&ManualClock::new(), UsageCap::monthly(900))
        .on_usage(heard.hook())
        .build()
        .unwrap()
        .limiter();
    std::thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(|| passes(&limiter, "a", 300))))
    });
    let mut levels: Vec<_> =
        heard.take(&limiter).iter().map(|it| (it.used_before(), it.used_after())).collect();
    levels.sort_unstable();
    assert_eq!(levels, (0..900).map(|level| (level, level + 1)).collect::<Vec<_>>());
}
