//! Windows that open at a key's first hit.

use std::time::Duration;

use tower::Layer;
use tower_quota::{FixedWindow, ManualClock};

use crate::support::{in_flight::InFlight, *};

#[test]
fn window_opens_at_each_keys_first_hit_and_resets_at_once() {
    let clock = ManualClock::new();
    let api = limited(limits(&clock, FixedWindow::new(3, MINUTE)));
    clock.advance(10 * SECOND);
    assert_eq!(api.ask(keyed("a")).trio(), Some((3, 2, 70)));
    clock.advance(30 * SECOND);
    assert_eq!(api.ask(keyed("b")).trio(), Some((3, 2, 100)));
    assert_eq!(api.admits(5, keyed("a")), 2);
    assert_eq!(api.ask(keyed("a")).retry_after(), Some(30));

    clock.advance(30 * SECOND - Duration::from_micros(1));
    assert_eq!(api.admits(5, keyed("a")), 0);
    clock.advance(Duration::from_micros(1));
    assert_eq!((api.admits(5, keyed("a")), api.admits(5, keyed("b"))), (3, 2));
}

#[test]
fn refused_request_opens_no_window() {
    let clock = ManualClock::new();
    let outer = limits(&clock, FixedWindow::new(3, MINUTE)).build().unwrap();
    assert_eq!(
        outer.layer(limited(limits(&clock, FixedWindow::new(0, MINUTE)))).status(keyed("a")),
        429
    );
    clock.advance(50 * SECOND);
    assert_eq!(outer.layer(Api::default()).ask(keyed("a")).trio(), Some((3, 2, 110)));
}

#[test]
fn late_refund_adds_nothing_to_a_newer_window() {
    let clock = ManualClock::new();
    let layer = limits(&clock, FixedWindow::new(2, MINUTE).refund_on([500])).build().unwrap();
    let slow = InFlight::start(&layer, keyed("a")).unwrap();
    clock.advance(MINUTE);
    assert_eq!(passes(&layer.limiter(), "a", 5), 2);
    slow.finish(500);
    assert_eq!(passes(&layer.limiter(), "a", 5), 0);
}
