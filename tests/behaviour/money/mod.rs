//! Nothing is minted, dodged or billed in error, and there is enough to invoice from.

pub(crate) mod books;
mod endings;
mod events;
#[cfg(all(unix, any(feature = "persist", feature = "redis")))]
pub(crate) mod kills;
mod mistakes;
mod overage;
mod periods;
#[cfg(feature = "persist")]
pub(crate) mod stored;

use std::sync::{Arc, Mutex};

use tower_quota::{Credits, Limit, Limiter, ManualClock, RateLimitLayer, UsageEvent};

use crate::support::{in_flight::InFlight, *};

/// A Layer whose key `a` has had a top-up of `amount`.
fn funded(limit: impl Into<Limit>, amount: u64) -> RateLimitLayer {
    let layer = limits(&ManualClock::new(), limit).build().unwrap();
    at_once(layer.limiter().top_up("a", "first", amount)).unwrap();
    layer
}

fn prepaid(amount: u64) -> RateLimitLayer {
    funded(Credits::new().metered(), amount)
}

fn start(layer: &RateLimitLayer) -> InFlight {
    InFlight::start(layer, keyed("a")).unwrap()
}

/// The balance of the key `a`, whose credits are its last limit.
fn balance(limiter: &Limiter) -> i64 {
    let credits = at_once(limiter.usage("a")).unwrap().pop().unwrap();
    credits.remaining() as i64 - credits.overdraft() as i64
}

/// Keeps what an `on_usage` hook hears.
#[derive(Clone, Default)]
struct Heard(Arc<Mutex<Vec<UsageEvent>>>);

impl Heard {
    fn hook(&self) -> impl Fn(UsageEvent) + Send + Sync + use<> {
        let heard = self.clone();
        move |event| heard.0.lock().unwrap().push(event)
    }

    fn take(&self, limiter: &Limiter) -> Vec<UsageEvent> {
        at_once(limiter.store().flush()).unwrap();
        std::mem::take(&mut self.0.lock().unwrap())
    }
}
